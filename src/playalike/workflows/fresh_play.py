"""An agent's fresh episodes, encoded like the logs, and the file that stores a round of them."""

import copy
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from playalike.core.arrays import find_first_indices
from playalike.core.bins import Binner, Edges
from playalike.core.labels import Labels
from playalike.core.storage.npz import read_arrays, write_arrays
from playalike.data.dataset import TRUNCATED, DiscreteSpace, Transitions
from playalike.runtime.agent import Agent
from playalike.runtime.engines.game import Episode, Game, play_episode

FORMAT = 1


@dataclass(frozen=True)
class TransitionCollector:
    """Plays an agent in a worker. Steps whose state and action the logs lack are dropped."""

    game: Game
    agent: Agent
    space: DiscreteSpace
    bins: Edges

    def collect_transitions(self, seeds: range) -> list[Transitions]:
        """Play one episode with each seed, which is also its episode number."""
        with closing(self.game.make_env()) as env:
            seat = self.game.build_seat(copy.copy(self.agent), env)
            return [self._encode_episode(play_episode(seat, env, seed), seed) for seed in seeds]

    @cached_property
    def _base_states(self) -> Labels:
        """The logged states, before any memory splits them."""
        states = self.space.states
        return Labels(
            states.columns,
            tuple(states.rows[node] for node in find_first_indices(self.space.base_state)),
        )

    def _encode_episode(self, episode: Episode, number: int) -> Transitions:
        space, states, actions = self.space, self._base_states, self.space.actions
        binner = Binner(states.columns, self.bins)
        indices = (
            states.find_index(binner(states.extract_values(state)))
            for state in episode.states[: len(episode.actions)]
        )
        state = np.array([TRUNCATED if index is None else index for index in indices])
        if space.memory:
            nodes = space.find_nodes(state.clip(min=0), np.array(episode.memories))
            state = np.where(state == TRUNCATED, TRUNCATED, nodes)
        action = np.array(
            [actions.find_index(actions.extract_values(item)) for item in episode.actions]
        )
        next_state = np.append(state[1:], len(space.states) if episode.is_terminated else TRUNCATED)
        is_logged = (state != TRUNCATED) & space.is_logged[state, action]
        columns = np.full(len(state), number), state, action, next_state, np.array(episode.rewards)
        return Transitions(*(column[is_logged] for column in columns))


def write_transitions(path: Path, batches: list[list[Transitions]]) -> None:
    """Write the batches that `collect_transitions` returned, as one (N, 5) array."""
    rows = np.concatenate([np.column_stack(episode) for batch in batches for episode in batch])
    write_arrays(path, {"format": FORMAT, "steps": rows})


def read_transitions(paths: list[Path]) -> Transitions:
    """Read and concatenate the files that `write_transitions` wrote."""
    rows = np.concatenate([read_arrays(path, FORMAT)["steps"] for path in paths])
    episode, state, action, next_state = rows[:, :4].T.astype(np.int32)
    return Transitions(episode, state, action, next_state, rows[:, 4])
