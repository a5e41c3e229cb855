"""The structure shared by all worlds that are fitted to one dataset. It does not depend on rewards.

The P logged state-action pairs ("pairs") are indexed in order of state, and then action. There are
S nonterminal states and A actions.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from playalike.core.arrays import (
    Floats,
    Ints,
    Sparse,
    compute_run_offsets,
    factorize_columns,
    find_first_indices,
    normalize_rows,
)
from playalike.core.partition_refinement import sum_block_columns
from playalike.data.dataset import STEPS_PER_REWARD_UNIT, TRUNCATED, Dataset, DiscreteSpace
from playalike.tabular.mdp.semantics import Semantics
from playalike.tabular.mdp.world import World

# The weight of all players' start distribution, in episodes of the target player.
_START_PRIOR_COUNT = 5.0


@dataclass(frozen=True, eq=False)
class StateActionIndex:
    """The states, the pairs, the start distribution and the unit of value. State S is terminal."""

    space: DiscreteSpace
    semantics: Semantics
    horizon: int
    start: Floats  # (S + 1,)
    is_episodic: bool
    mean_length: float  # steps per episode
    time_limit: int | None  # in steps
    # 1 minus the fraction of steps that are truncated at the time limit or, if no episode
    # terminates, at the end of any episode.
    discount: float

    @classmethod
    def from_dataset(cls, dataset: Dataset, player: int) -> StateActionIndex:
        """Index `dataset`, with the start distribution of `player` shrunk toward all players'."""
        space, contract = dataset.space, dataset.style.style
        state_count = len(space.states) + 1
        start_counts = np.bincount(
            dataset.state[dataset.is_episode_start], minlength=state_count
        ).astype(np.float64)
        target_start_counts = np.bincount(
            dataset.state[dataset.is_episode_start & (dataset.player == player)],
            minlength=state_count,
        )
        semantics = Semantics(
            np.append(space.situation, space.situation.max() + 1),
            np.vstack([space.intent, space.intent[:1]]),
            contract.clock,
        )
        is_truncated = np.roll(dataset.is_episode_start, -1) & (dataset.next_state == TRUNCATED)
        if dataset.is_episodic:
            is_truncated &= compute_run_offsets(dataset.is_episode_start) + 1 == dataset.time_limit
        return cls(
            space,
            semantics,
            min(contract.horizon, dataset.time_limit or contract.horizon),
            normalize_rows(target_start_counts + _START_PRIOR_COUNT * normalize_rows(start_counts)),
            is_episodic=dataset.is_episodic,
            mean_length=len(dataset.state) / start_counts.sum(),
            time_limit=dataset.time_limit,
            discount=1 - float(is_truncated.mean()),
        )

    @property
    def scale(self) -> float:
        """The factor that converts a discounted return to `Dataset.reward_unit`."""
        return 1.0 if self.is_episodic else STEPS_PER_REWARD_UNIT / self.mean_length

    @property
    def terminal_state(self) -> int:
        """The index S of the terminal state."""
        return len(self.space.states)

    @cached_property
    def state(self) -> Ints:
        """The (P,) state of each pair."""
        return np.nonzero(self.space.is_logged)[0]

    @cached_property
    def action(self) -> Ints:
        """The (P,) action of each pair."""
        return np.nonzero(self.space.is_logged)[1]

    @property
    def pair_count(self) -> int:
        """The number P of logged state-action pairs."""
        return len(self.state)

    @cached_property
    def pooling_groups(self) -> list[Ints]:
        """Partitions of the pairs by shared columns: by state first, and then from coarse to fine.

        Each is a (P,) array of group indices.
        """
        space = self.space
        constant = np.zeros(self.pair_count, np.int64)
        state_keys = [constant, space.situation[self.state], *space.state_codes[:, self.state]]
        action_keys = [space.intent[self.state, self.action], *space.action_codes[:, self.action]]
        candidates = [self.state]
        for state_key in [*state_keys, self.state]:
            candidates += [
                factorize_columns(state_key, action_key)
                for action_key in [*action_keys, self.action]
            ]
        # Labeling each group by its first pair makes equal partitions equal arrays.
        distinct = {find_first_indices(group)[group].tobytes(): group for group in candidates[::-1]}
        nontrivial = [group for group in distinct.values() if group.max() + 1 < self.pair_count]
        coarse_to_fine = sorted(
            (group for group in nontrivial[::-1] if group is not self.state), key=np.max
        )
        return [self.state, *coarse_to_fine]

    def scatter_to_table(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return an (S + 1, A) table with the (P,) `values` at the pairs, and zeros elsewhere."""
        table = np.zeros((self.terminal_state + 1, len(self.space.actions)), values.dtype)
        table[self.state, self.action] = values
        return table

    def gather_from_table(self, table: NDArray[Any]) -> NDArray[Any]:
        """Return the (P,) entries of an (S + 1, A) `table` at the pairs."""
        return table[self.state, self.action]

    def remove_memory(self, transitions: Sparse) -> Sparse:
        """Sum the S + 1 columns of `transitions` by base state. The terminal state stays last."""
        if self.space.memory is None:
            return transitions
        return sum_block_columns(
            transitions, np.append(self.space.base_state, self.space.base_state[-1] + 1)
        )

    def restore_memory(self, transitions: Sparse, pairs: Ints) -> Sparse:
        """Invert `remove_memory` for `transitions`, which has one row for each of `pairs`.

        The inverse is unique, because a pair determines the next memory state.
        """
        if self.space.memory is None:
            return transitions
        is_nonterminal, next_state = (
            transitions.indices <= self.space.base_state[-1],
            np.full(transitions.nnz, self.terminal_state),
        )
        next_memory = np.repeat(self._next_memory[pairs], np.diff(transitions.indptr))
        next_state[is_nonterminal] = self.space.find_nodes(
            transitions.indices[is_nonterminal], next_memory[is_nonterminal]
        )
        csr_arrays = (
            transitions.data,
            next_state.astype(transitions.indices.dtype),
            transitions.indptr,
        )
        return sparse.csr_array(csr_arrays, shape=(len(pairs), self.terminal_state + 1))

    @cached_property
    def tied_rows(self) -> Ints:
        """The (P,) index of each pair's (equivalence class, action). Equal ones share dynamics."""
        return factorize_columns(self.space.equivalence_class[self.state], self.action)

    @cached_property
    def observation_index(self) -> Ints | None:
        """The (S + 1,) index of each state's observation, or None if no column is hidden."""
        observation = self.space.observation_index
        return None if observation is None else np.append(observation, observation.max() + 1)

    @cached_property
    def _next_memory(self) -> Ints:
        return np.array(self.space.memory.after if self.space.memory else [], np.int64)

    def build_world(self, transitions: Sparse, rewards: Floats) -> World:
        """Build a world from (P, S + 1) `transitions` and (P,) `rewards`."""
        indptr = np.append(0, np.cumsum(self.scatter_to_table(np.diff(transitions.indptr))))
        rows = sparse.csr_array(
            (transitions.data, transitions.indices, indptr.astype(transitions.indices.dtype)),
            shape=(len(indptr) - 1, self.terminal_state + 1),
        )
        is_terminal, is_allowed = (
            np.arange(self.terminal_state + 1) == self.terminal_state,
            self.scatter_to_table(np.ones(self.pair_count)),
        )
        return World(
            rows, self.scatter_to_table(rewards), self.start, self.discount, is_terminal, is_allowed
        )
