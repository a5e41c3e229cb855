"""A fitted MDP and a clone for one player, estimated from a subset of the counts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from playalike.core.arrays import Sparse, broadcast_group_sums, divide_or_zero, find_first_indices
from playalike.tabular.estimation.advantages import Advantages, TDErrorModel, fit_advantages
from playalike.tabular.estimation.clone import Clone
from playalike.tabular.estimation.counts import Counts
from playalike.tabular.estimation.state_action_index import StateActionIndex
from playalike.tabular.estimation.transitions import PseudoCounts, TransitionModel, Transitions
from playalike.tabular.mdp.values import compute_state_values
from playalike.tabular.mdp.world import World
from playalike.tabular.optimization.problem import ModelUncertainty, Problem


@dataclass(frozen=True, eq=False)
class Model:
    """The target player's model: dynamics pooled over all players, at the skill of `player`."""

    index: StateActionIndex
    clone: Clone
    transitions: Transitions
    td_model: TDErrorModel
    advantages: Advantages
    player: int

    @cached_property
    def world(self) -> World:
        """The fitted world, whose values are in `Dataset.reward_unit`."""
        return self.build_world(self.transitions.rows)

    def build_world(self, transition_rows: Sparse) -> World:
        """Return a world with the (P, S + 1) `transition_rows` and the fitted mean TD errors.

        The rewards are solved for from those two. So smoothing the transitions, which drift needs,
        does not shrink the differences between action values, which gain needs.
        """
        index, values = self.index, self.td_model.values
        skill_effect = self.advantages.skill[self.player] * self.advantages.variance
        rewards = (
            values[index.state]
            + self.advantages.mean
            + skill_effect
            - index.discount * (transition_rows @ values)
        )
        return index.build_world(transition_rows, index.scale * rewards)

    def build_problem(self, max_discount: float = 1.0) -> Problem:
        """Return the problem of improving the clone, with a discount of at most `max_discount`.

        Actions that have no data, or are sometimes illegal, are pinned to the clone's probability.
        """
        index, advantages = self.index, self.advantages
        is_ever_illegal = index.gather_from_table(index.space.is_ever_illegal)
        has_data = (
            index.gather_from_table(
                broadcast_group_sums(
                    index.observation_index, index.scatter_to_table(advantages.effective_count)
                )
            )
            > 0
        )
        step_counts = np.where(advantages.effective_count > 0, advantages.effective_count, has_data)
        uncertainty = ModelUncertainty(
            step_counts=index.scatter_to_table(advantages.effective_count),
            support=index.scatter_to_table(self.transitions.support),
            variance=index.scatter_to_table(
                index.scale**2 * divide_or_zero(advantages.variance, step_counts)
            ),
            is_pinned=index.scatter_to_table(~has_data | is_ever_illegal),
            tied_row=index.scatter_to_table(
                np.flatnonzero(index.space.is_logged)[find_first_indices(index.tied_rows)][
                    index.tied_rows
                ]
            ),
        )
        world = self.world.cap_discount(max_discount)
        return Problem(
            world,
            index.semantics,
            self.clone.policy,
            index.horizon,
            uncertainty,
            index.observation_index,
        )


def fit_model(
    index: StateActionIndex,
    counts: Counts,
    pseudo_counts: PseudoCounts,
    clone: Clone,
    player: int,
    player_count: int,
) -> Model:
    """Fit the model of `player` to `counts`, with `pseudo_counts` as the transitions' prior.

    The transitions are estimated twice: unweighted, for the state values that define the TD errors,
    and then reweighted to the player's skill.
    """
    transition_model = TransitionModel(index, counts, pseudo_counts)
    transitions = transition_model.estimate_transitions()
    step_counts, reward_sums = (
        counts.sum_by_state_action(1, index.pair_count),
        counts.sum_by_state_action(counts.reward, index.pair_count),
    )
    state_mean_reward = divide_or_zero(
        np.bincount(index.state, reward_sums), np.bincount(index.state, step_counts)
    )[index.state]
    pooled_world = index.build_world(
        transitions.rows,
        np.where(step_counts > 0, divide_or_zero(reward_sums, step_counts), state_mean_reward),
    )
    values = compute_state_values(pooled_world, clone.policy)
    td_model = TDErrorModel(values, index.discount * (transitions.rows @ values))
    td_error = td_model.compute_td_errors(index, counts)
    advantages = fit_advantages(index, counts, td_error, clone.policy, player_count)
    transitions = transition_model.estimate_transitions(
        advantages.compute_skill_weights(counts, td_error, player)
    )
    return Model(index, clone, transitions.tie_rows(index), td_model, advantages, player)
