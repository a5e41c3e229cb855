"""A sample of episodes, and the channels in it that the history might predict."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Literal

import numpy as np

from playalike.core.arrays import (
    Floats,
    Ints,
    Mask,
    broadcast_group_means,
    compute_run_offsets,
    divide_or_zero,
    factorize_columns,
    find_first_indices,
    sum_by_index,
)
from playalike.data.dataset import TRUNCATED, Dataset, DiscreteSpace

type Channel = Literal["next state", "ending", "reward", "action"]

CHANNELS: tuple[Channel, ...] = ("next state", "ending", "reward", "action")
CLASS_COUNT = 16
_REWARD_BIN_COUNT = 4
# Long episodes are split into blocks, so that even a single episode has held-out units.
_BLOCKS_PER_PLAYER, _MIN_BLOCK_LENGTH, _MAX_BLOCK_LENGTH = 16, 40, 250


@dataclass(frozen=True, eq=False)
class TransitionSample:
    """N steps of a `Dataset` that form prefixes of episodes. Each array has shape (N,)."""

    space: DiscreteSpace
    row: Ints  # the step's index in the dataset
    player: Ints
    state: Ints
    action: Ints
    reward: Floats
    next_state: Ints
    is_episode_start: Mask
    is_legal: Mask

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> TransitionSample:
        """Return all the steps of `dataset`, without copying its arrays."""
        arrays = (getattr(dataset, field.name) for field in fields(cls)[2:])
        return cls(dataset.space, np.arange(len(dataset.state)), *arrays)

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, rows: Ints | Mask) -> TransitionSample:
        return TransitionSample(
            self.space, *(getattr(self, field.name)[rows] for field in fields(self)[1:])
        )

    def sample_episodes(
        self, max_steps: int, rng: np.random.Generator, is_preferred: Mask | None = None
    ) -> Ints:
        """Return the sorted rows of random episodes, with the last drawn cut to fit `max_steps`.

        If the steps in the (N,) mask `is_preferred` are a minority, they are oversampled to about
        half of the result.
        """
        if len(self) <= max_steps:
            return np.arange(len(self))
        starts = np.flatnonzero(self.is_episode_start)
        sort_key, length = rng.random(len(starts)), np.diff(starts, append=len(self))
        if is_preferred is not None:
            sort_key[is_preferred[starts]] *= min(
                1, divide_or_zero(is_preferred.sum(), (~is_preferred).sum()) or 1
            )
        order = np.argsort(sort_key)
        length[order] = np.diff(np.cumsum(length[order]).clip(max=max_steps), prepend=0)
        return np.arange(max_steps) + np.repeat(starts - np.cumsum(length) + length, length)

    @cached_property
    def step_index(self) -> Ints:
        """The zero-based index of each step in its episode."""
        return compute_run_offsets(self.is_episode_start)

    @cached_property
    def unit(self) -> Ints:
        """The index of each step's episode or block. Units are assumed to be independent."""
        block_length = np.bincount(self.player)[self.player] // _BLOCKS_PER_PLAYER
        return (
            np.cumsum(
                self.step_index % block_length.clip(_MIN_BLOCK_LENGTH, _MAX_BLOCK_LENGTH) == 0
            )
            - 1
        )

    def mark_observed(self, channel: Channel) -> Mask:
        """Return the mask of the legal steps at which the outcome of `channel` is observed.

        Termination is a separate channel because a truncated step shows it, but not the next state.
        """
        has_next_state = (self.next_state != TRUNCATED) & ~self.is_terminal
        return self.is_legal & (has_next_state | (channel != "next state"))

    @property
    def is_terminal(self) -> Mask:
        """The mask of the steps that lead to the terminal state."""
        return self.next_state == len(self.space.states)

    def encode_conditions(self, channel: Channel) -> Ints:
        """Encode what a Markov model conditions on: the state, plus the action unless predicted."""
        return self.state if channel == "action" else self._state_action

    def encode_outcomes(self, channel: Channel, is_training: Mask) -> Ints:
        """Encode the outcomes of `channel` as at most `CLASS_COUNT` classes.

        Frequency ranks and reward quantiles are computed only from the steps in `is_training`.
        """
        if channel == "ending":
            return self.is_terminal.astype(np.int64)
        if channel != "reward":
            outcome = self.action if channel == "action" else self.next_state - TRUNCATED
            return rank_by_frequency(
                self.encode_conditions(channel), outcome, is_training & self.mark_observed(channel)
            )
        unique_rewards, codes = np.unique(self.reward, return_inverse=True)
        if len(unique_rewards) <= CLASS_COUNT:
            return codes
        residuals = self.reward - broadcast_group_means(
            self._state_action, self.reward, is_training
        )
        levels = np.arange(1, _REWARD_BIN_COUNT) / _REWARD_BIN_COUNT
        nonzero_residuals = residuals[is_training & ~np.isclose(residuals, 0)]
        return np.searchsorted(
            np.quantile(nonzero_residuals, levels) if len(nonzero_residuals) else [], residuals
        )

    @cached_property
    def _state_action(self) -> Ints:
        return factorize_columns(self.state, self.action)


def rank_by_frequency(context: Ints, outcome: Ints, is_training: Mask) -> Ints:
    """Return each outcome's frequency rank in its context, among the steps in `is_training`.

    Rank 0 is the most frequent. Unseen outcomes, and ranks from `CLASS_COUNT - 1`, share one class.
    """
    pair = factorize_columns(context, outcome)
    counts, pair_context = sum_by_index(pair, is_training), context[find_first_indices(pair)]
    order = np.lexsort((-counts, pair_context))
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order)) - np.searchsorted(pair_context, pair_context[order])
    distinct_counts = sum_by_index(pair_context, counts > 0).astype(np.int64)[pair_context]
    return np.minimum(rank, distinct_counts.clip(max=CLASS_COUNT - 1))[pair]
