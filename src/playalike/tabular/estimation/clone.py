"""Behavior cloning: the target player's action frequencies, shrunk toward a Dirichlet prior.

The prior mean is the population's policy, tilted by the player's preference for each action label.
So a label that the player prefers elsewhere is also more probable in a state without their data.
"""

from dataclasses import dataclass

import numpy as np

from playalike.core.arrays import Floats, Mask, broadcast_group_sums, divide_or_zero, normalize_rows
from playalike.tabular.estimation.counts import Counts
from playalike.tabular.estimation.state_action_index import StateActionIndex

_PRIOR_STRENGTH_GRID = 0.01 * 2.0 ** np.arange(18)
_PREFERENCE_PSEUDO_COUNT = 5.0


@dataclass(frozen=True)
class Clone:
    """An estimated behavior policy and its components. Each array has shape (S + 1, A)."""

    policy: Floats
    population_policy: Floats  # the other players' smoothed policy
    player_counts: Floats  # the target player's step counts

    @property
    def empirical_policy(self) -> Floats:
        """The player's unsmoothed action frequencies, or `policy` in states without their data."""
        return np.where(
            self.player_counts.any(axis=1, keepdims=True),
            normalize_rows(self.player_counts),
            self.policy,
        )


def fit_clone(index: StateActionIndex, counts: Counts, support: Mask | None = None) -> Clone:
    """Fit a clone, with the prior strength that maximizes the leave-one-block-out likelihood.

    `support` is the (S + 1, A) mask of the actions that it may take, by default the logged ones.
    """
    support = (
        index.scatter_to_table(np.ones(index.pair_count, bool)) if support is None else support
    )
    target = counts[counts.is_target_player]
    target_counts = index.scatter_to_table(target.sum_by_state_action(1, index.pair_count))
    other_counts = index.scatter_to_table(
        counts.sum_by_state_action(~counts.is_target_player, index.pair_count)
    )
    population = _fit_population_policy(index, other_counts, target_counts, support)
    prior = _tilt_by_action_preferences(index, population, target_counts)

    state = index.state[target.state_action]
    action_counts = index.gather_from_table(target_counts)[
        target.state_action
    ] - target.broadcast_matching_sums((target.block, target.state_action))
    visit_counts = target_counts.sum(axis=1)[state] - target.broadcast_matching_sums(
        (target.block, state)
    )
    prior_probability = index.gather_from_table(prior)[target.state_action]
    log_likelihoods = [
        target.step_count @ np.log((action_counts + k * prior_probability) / (visit_counts + k))
        for k in _PRIOR_STRENGTH_GRID
    ]
    prior_strength = float(_PRIOR_STRENGTH_GRID[np.argmax(log_likelihoods)])
    # States that differ only in inactive memory registers share one action distribution.
    equivalence_class = (
        np.append(index.space.equivalence_class, index.space.equivalence_class.max() + 1)
        if index.space.memory
        else None
    )
    policy = normalize_rows(
        broadcast_group_sums(
            index.observation_index,
            broadcast_group_sums(equivalence_class, target_counts + prior_strength * prior)
            * support,
        )
    )
    return Clone(
        policy,
        population,
        broadcast_group_sums(index.observation_index, target_counts),
    )


def _fit_population_policy(
    index: StateActionIndex, other_counts: Floats, target_counts: Floats, support: Mask
) -> Floats:
    """Return the other players' (S + 1, A) policy, with back-off smoothing.

    Each level gets one pseudo-count from the next coarser level: the state, then the same base
    state with other memory states (if there is a memory), then the situation.
    """
    total_counts, space = other_counts + target_counts, index.space
    prior = (broadcast_group_sums(index.semantics.situation, total_counts) + 0.5) * support
    if space.memory:
        sibling_counts = (
            broadcast_group_sums(
                np.append(space.base_state, space.base_state[-1] + 1), total_counts
            )
            - total_counts
        )
        prior = sibling_counts * support + normalize_rows(prior)
    return normalize_rows(other_counts + normalize_rows(prior))


def _tilt_by_action_preferences(
    index: StateActionIndex, population: Floats, target_counts: Floats
) -> Floats:
    """Rescale `population_policy` toward the label totals of `target_counts` in each action column.

    This is two passes of iterative proportional fitting, with smoothed ratios.
    """
    prior, visit_counts = population, target_counts.sum(axis=1)
    for codes in [*index.space.action_codes] * 2:
        observed, expected = (
            np.bincount(codes, target_counts.sum(axis=0)),
            np.bincount(codes, visit_counts @ prior),
        )
        prior = normalize_rows(
            prior
            * divide_or_zero(
                observed + _PREFERENCE_PSEUDO_COUNT, expected + _PREFERENCE_PSEUDO_COUNT
            )[codes]
        )
    return prior
