"""Assignment of the logged steps to cross-validation folds, by group."""

from dataclasses import dataclass, replace

import numpy as np

from playalike.core.arrays import Ints, Mask, factorize_columns, find_first_indices
from playalike.data.dataset import Dataset

FOLD_COUNT = 5
_TARGET_BLOCK_COUNT = 20


@dataclass(frozen=True)
class Folds:
    """The unit of each step, and the fold that holds each unit out.

    A unit is a group or, if there are too few groups, a contiguous block of one.

    Attributes:
        unit: (steps,) the unit index.
        block: (steps,) equal to `unit`, unless the target player is in too few units. Their steps
            are then split into blocks, so that their clone can still be tested on held-out data.
        fold: (units,) the fold index.
        is_blocked: whether the units are contiguous blocks.
        is_player_held_out: whether the target player is in enough units and folds to be held out by
            unit.
    """

    unit: Ints
    block: Ints
    fold: Ints
    is_blocked: bool
    is_player_held_out: bool


def assign_folds(dataset: Dataset, player: int | None, rng: np.random.Generator) -> Folds:
    """Assign units to folds at random, spreading the units that contain `player` evenly."""
    is_blocked = dataset.group.max() + 1 < FOLD_COUNT
    unit = (
        _split_into_blocks(dataset, dataset.group, np.ones(len(dataset.group), bool))
        if is_blocked
        else dataset.group
    )
    has_player = np.bincount(unit, dataset.player == player) > 0
    order = np.lexsort((rng.random(len(has_player)), ~has_player))
    folds = Folds(unit, unit, np.argsort(order) % FOLD_COUNT, bool(is_blocked), True)
    return folds if player is None else split_player_blocks(folds, dataset, player)


def split_player_blocks(folds: Folds, dataset: Dataset, player: int) -> Folds:
    """Split the steps of `player` into blocks, if they span too few units or folds to hold out."""
    is_target_player = dataset.player == player
    player_unit_folds = folds.fold[np.bincount(folds.unit, is_target_player) > 0]
    if len(player_unit_folds) >= FOLD_COUNT and len(np.unique(player_unit_folds)) > FOLD_COUNT // 2:
        return folds
    return replace(
        folds,
        block=_split_into_blocks(dataset, folds.unit, is_target_player),
        is_player_held_out=False,
    )


def _split_into_blocks(dataset: Dataset, unit: Ints, is_selected: Mask) -> Ints:
    """Return each step's block index. Only selected steps are split, and no short episode is."""
    blocks_per_unit = -(-_TARGET_BLOCK_COUNT // len(np.unique(unit[is_selected])))
    # All players' steps are split at the same fractions, so that shared episodes stay together.
    run = factorize_columns(unit, dataset.player)
    run_start, run_length = find_first_indices(run)[run], np.bincount(run)[run]
    is_short = np.bincount(dataset.episode)[dataset.episode] * blocks_per_unit <= run_length
    position = np.where(
        is_short, find_first_indices(dataset.episode)[dataset.episode], np.arange(len(run))
    )
    return factorize_columns(
        unit, (position - run_start).clip(min=0) * blocks_per_unit // run_length * is_selected
    )
