"""Paired rollouts: several agents play the same seeds, on local or remote workers."""

import copy
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from playalike.core.arrays import Floats, Ints, Mask
from playalike.core.errors import InputError
from playalike.core.workers import ProgressCallback, WorkerPool
from playalike.runtime.engines.game import Game, play_episode
from playalike.runtime.protocols import RuntimeAgent
from playalike.workflows.auditing.path_encoder import PathEncoder


class RolloutBatch(NamedTuple):
    """The episodes of several agents on the same seeds.

    Observable paths are recorded only for the first two agents, and only if there is an observer.

    Attributes:
        returns, step_counts, fallback_counts: (seeds, agents).
        symbol_counts, is_truncated: (seeds, 2) each path's length, and whether it is truncated.
        symbols: the concatenated paths, ordered by seed and then by agent.
    """

    returns: Floats
    step_counts: Ints
    fallback_counts: Ints
    symbol_counts: Ints
    is_truncated: Mask
    symbols: Ints

    @classmethod
    def concatenate(cls, batches: list[RolloutBatch]) -> RolloutBatch:
        """Concatenate `batches` along the seed axis."""
        return cls(*map(np.concatenate, zip(*batches, strict=True)))


@dataclass(frozen=True)
class PairedRollouts:
    """The job that is sent to each worker: a game, its agents and an optional path encoder."""

    game: Game
    agents: Sequence[RuntimeAgent]
    observer: PathEncoder | None = None

    def play_seeds(self, seeds: range) -> RolloutBatch:
        """Play each seed once with each agent."""
        results, paths, truncations = [], [], []
        with closing(self.game.make_env()) as env:
            # A worker's threads share this object, so each copies the agents and their memory.
            seats = [self.game.build_seat(copy.copy(agent), env) for agent in self.agents]
            for seed in seeds:
                for seat in seats:
                    seat.agent.fallbacks = 0
                    episode = play_episode(seat, env, seed)
                    if not np.isfinite(episode_return := sum(episode.rewards)):
                        raise InputError(
                            f"With seed {seed}, the episode's rewards sum to {episode_return}; "
                            "expected a finite number. Correct the game's rewards."
                        )
                    results.append((episode_return, len(episode.rewards), seat.agent.fallbacks))
                    if self.observer and seat in seats[:2]:
                        symbols, is_truncated = self.observer.encode_episode(episode)
                        paths.append(symbols)
                        truncations.append(is_truncated)
        columns = [*zip(*results, strict=True), list(map(len, paths)), truncations]
        returns, step_counts, fallback_counts, symbol_counts, truncation_mask = (
            np.reshape(column, (len(seeds), -1)) for column in columns
        )
        return RolloutBatch(
            returns,
            step_counts,
            fallback_counts,
            symbol_counts,
            truncation_mask,
            np.fromiter(chain(*paths), np.int32),
        )


def collect_rollouts(
    pool: WorkerPool, seeds: range, report_progress: ProgressCallback = lambda fraction: None
) -> RolloutBatch:
    """Distribute `seeds` over `pool`, whose job is a `PairedRollouts`, and join the results."""
    return RolloutBatch.concatenate(
        pool.map_seed_ranges(PairedRollouts.play_seeds, seeds, report_progress)
    )
