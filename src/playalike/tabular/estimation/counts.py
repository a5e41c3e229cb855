"""Sufficient statistics of the legal steps, from which the tabular models are fitted."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from playalike.core.arrays import (
    Floats,
    Ints,
    Mask,
    factorize_columns,
    find_first_indices,
    sum_by_index,
)
from playalike.data.dataset import TRUNCATED, Dataset
from playalike.evaluation.folds import Folds


@dataclass(frozen=True)
class Counts:
    """One entry per (block, player, state-action pair, next state). Arrays have shape (C,)."""

    unit: Ints  # see `Folds`
    block: Ints  # see `Folds`
    player: Ints
    is_target_player: Mask  # the target is the player to improve
    state_action: Ints  # index among the logged pairs
    next_state: Ints  # a state index, S for termination, or TRUNCATED
    step_count: Floats
    reward: Floats  # the mean
    sum_of_squares: Floats  # of the rewards, about that mean
    sibling_count: Ints  # untruncated steps with the same block, player and pair, these included

    def __getitem__(self, selection: Mask | Ints) -> Counts:
        rows = np.flatnonzero(selection) if selection.dtype == bool else selection
        return Counts(*(getattr(self, field.name)[rows] for field in fields(self)))

    def sum_by_state_action(self, values: Any, pair_count: int) -> Floats:
        """Return (pair_count,) sums of `values`, a scalar or (C,), weighted by `step_count`."""
        return sum_by_index(self.state_action, self.step_count * values, pair_count)

    def broadcast_matching_sums(self, keys: tuple[Ints, ...], values: Any = 1) -> Floats:
        """Return, per entry, the step-weighted sum of `values` over entries with equal `keys`."""
        group = factorize_columns(*keys)
        return sum_by_index(group, self.step_count * values, len(group))[group]


def count_transitions(dataset: Dataset, folds: Folds, player: int) -> Counts:
    """Aggregate the legal steps of `dataset`, with `player` as the target player."""
    legal_rows = np.flatnonzero(dataset.is_legal)
    pair, next_state, reward = (
        dataset.state_action[legal_rows],
        dataset.next_state[legal_rows],
        dataset.reward[legal_rows],
    )
    sibling_group = factorize_columns(folds.block[legal_rows], dataset.player[legal_rows], pair)
    entry = factorize_columns(sibling_group, next_state - TRUNCATED)
    first_indices = find_first_indices(entry)
    step_count = np.bincount(entry).astype(np.float64)
    mean_reward = np.bincount(entry, reward) / step_count
    first_rows = legal_rows[first_indices]
    return Counts(
        unit=folds.unit[first_rows].astype(np.int32),
        block=folds.block[first_rows].astype(np.int32),
        player=dataset.player[first_rows].astype(np.int32),
        is_target_player=dataset.player[first_rows] == player,
        state_action=pair[first_indices],
        next_state=next_state[first_indices].astype(np.int32),
        step_count=step_count,
        reward=mean_reward,
        sum_of_squares=sum_by_index(entry, (reward - mean_reward[entry]) ** 2),
        sibling_count=sum_by_index(sibling_group, next_state != TRUNCATED).astype(np.int32)[
            sibling_group[first_indices]
        ],
    )
