"""Finite-horizon policy evaluation in a fitted world, under the game's exact time limit.

The optimizer approximates a time limit by a discount. An evaluation cannot: that would model the
end of each episode as random, and would omit the remaining time from every TD error.
"""

from dataclasses import dataclass

import numpy as np

from playalike.core.arrays import Floats, sum_by_index
from playalike.tabular.estimation.model import Model
from playalike.tabular.mdp.values import compute_occupancy, compute_state_values

# Backward induction stops at convergence, or at these limits. Longer horizons reuse its last row.
_MAX_TABLE_SIZE = 2e7
_OPERATION_BUDGET = 5e8
_MIN_ITERATIONS = 8
_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Critic:
    """A policy's value tables. Row h is for h steps to go. Without a time limit, there is one row.

    Attributes:
        state_values: (H + 1, S + 1).
        action_values: (H + 1, P), where row h is the backup of row h - 1 of `state_values`.
        occupancy: (S + 1,) the expected number of steps in each state, per episode.
        value: the expected return of an episode.
    """

    state_values: Floats
    action_values: Floats
    occupancy: Floats
    value: float


def fit_critic(model: Model, policy: Floats, survival: Floats | None) -> Critic:
    """Evaluate an (S + 1, A) `policy` in `model.world`.

    `survival` has shape (T,), and holds the probability that the time limit allows each step. It is
    None if there is no time limit.
    """
    index, world, transitions = model.index, model.world, model.transitions.rows
    rewards, probability = index.gather_from_table(world.rewards), index.gather_from_table(policy)
    if survival is None:
        values = compute_state_values(world, policy)
        action_values = rewards + transitions @ values
        return Critic(
            values[None],
            action_values[None],
            compute_occupancy(world, policy),
            float(world.start @ values),
        )

    state_table: list[Floats] = [np.zeros(index.terminal_state + 1)]
    action_table: list[Floats] = [np.zeros(index.pair_count)]
    max_iterations = max(_MIN_ITERATIONS, int(_OPERATION_BUDGET / transitions.nnz))
    for _ in range(
        min(
            len(survival),
            max_iterations,
            max(_MIN_ITERATIONS, int(_MAX_TABLE_SIZE / index.pair_count)),
        )
    ):
        action_table.append(rewards + transitions @ state_table[-1])
        state_table.append(
            sum_by_index(index.state, probability * action_table[-1], index.terminal_state + 1)
        )
        # Where no episode terminates, values grow by a constant, which cancels in a TD error.
        change = (state_table[-1] - state_table[-2])[: None if index.is_episodic else -1]
        if np.ptp(change) <= _TOLERANCE * np.abs(rewards).max():
            break
    occupancy = _compute_occupancy(model, policy, survival, max_iterations)
    value = float(occupancy[index.state] @ (probability * rewards))
    return Critic(np.array(state_table), np.array(action_table), occupancy, value)


def _compute_occupancy(
    model: Model, policy: Floats, survival: Floats, max_iterations: int
) -> Floats:
    """Return the (S + 1,) sum of the state distributions over time, weighted by `survival`.

    After convergence or `max_iterations`, the mean of the last two approximates all later ones.
    """
    world = model.world
    transposed_chain = world.chain(policy).T.tocsr()
    distribution, occupancy = world.start, np.zeros(world.n_states)
    for step, weight in enumerate(survival):
        occupancy += weight * distribution
        previous, distribution = distribution, transposed_chain @ distribution
        if step >= max_iterations or np.abs(distribution - previous).sum() < _TOLERANCE / len(
            survival
        ):
            occupancy += survival[step + 1 :].sum() * (previous + distribution) / 2
            break
    return occupancy * ~world.terminal
