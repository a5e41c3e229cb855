"""The optimizer's objective: the value, minus two penalties if the world is fitted.

The first penalty is proportional to the standard error of the gain. The second applies to excess
occupancy: many more steps in a state than the source or the logs have. A fitted world models a
state only at its logged visit rate, so it may reward indefinitely a wait that the real game would
soon stop rewarding.
"""

import numpy as np

from playalike.core.arrays import Floats, divide_or_zero, normalize_rows
from playalike.tabular.mdp.values import (
    LOOSE_TOLERANCE,
    build_resolvent,
    compute_advantages,
    compute_occupancy,
)
from playalike.tabular.optimization.problem import Problem

# In standard errors of the gain. The objective then approximates the lower confidence limit, which
# determines the verdict.
_STANDARD_ERROR_PENALTY = 2.0
# Occupancy up to this multiple of the source's, or of the logged one, is not penalized.
_OCCUPANCY_LIMIT_FACTOR = 1.5
# In standard deviations of one step's outcome, per unit of log(occupancy / occupancy limit).
_OCCUPANCY_PENALTY = 5.0


class Objective:
    """The penalized value of a policy.

    `scale`, shape (S, 1), is the approximate maximum advantage or penalty of one decision in each
    state.
    """

    def __init__(self, problem: Problem) -> None:
        self._world, self._uncertainty = problem.discounted_world, problem.uncertainty
        self.scale = np.full((problem.world.n_states, 1), problem.mean_best_advantage)
        if (uncertainty := problem.uncertainty) is not None:
            occupancy = compute_occupancy(self._world, problem.source)
            logged_occupancy = normalize_rows(uncertainty.step_counts.sum(axis=1)) * occupancy.sum()
            self._source_pair_occupancy = occupancy[:, None] * problem.source
            self._occupancy_limit = (
                _OCCUPANCY_LIMIT_FACTOR * np.maximum(occupancy, logged_occupancy)[:, None]
            )
            step_variance, step_counts = (
                uncertainty.variance * uncertainty.step_counts,
                uncertainty.step_counts,
            )
            state_variance = (normalize_rows(step_counts) * step_variance).sum(
                axis=1, keepdims=True
            )
            standard_deviation = np.sqrt(
                state_variance.clip(min=np.average(step_variance, weights=step_counts))
            )
            self._occupancy_penalty = _OCCUPANCY_PENALTY * standard_deviation
            self.scale = np.maximum(self.scale, self._occupancy_penalty)

    def compute_gradient(self, policy: Floats) -> tuple[Floats, Floats]:
        """Return the (S, A) gradient with respect to `policy`, and its (S, 1) occupancy."""
        world, penalty = self._world, np.zeros_like(policy)
        resolvent = build_resolvent(world, policy)
        occupancy = resolvent.solve_left(world.start, LOOSE_TOLERANCE).clip(min=0)[:, None]
        if self._uncertainty is not None:
            occupancy_change, variance = (
                occupancy * policy - self._source_pair_occupancy,
                self._uncertainty.variance,
            )
            penalty += _STANDARD_ERROR_PENALTY * divide_or_zero(
                occupancy_change * variance, np.sqrt((occupancy_change**2 * variance).sum())
            )
            penalty += self._occupancy_penalty * np.log(
                divide_or_zero(occupancy, self._occupancy_limit).clip(min=1)
            )
        values = resolvent.solve_right(
            (policy * (world.rewards - penalty)).sum(axis=1), LOOSE_TOLERANCE
        )
        return occupancy * (compute_advantages(world, policy, values) - penalty), occupancy
