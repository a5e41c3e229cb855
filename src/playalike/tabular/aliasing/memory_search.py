"""Greedy forward selection of memory registers, by penalized held-out log likelihood.

A register is informative in a state if its likelihood gain there, over all channels, exceeds the
penalties. A selected register is active in every state where it has a detectable gain, is retained
on the paths to those states, and is reset everywhere else.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from playalike.core.arrays import (
    Floats,
    Ints,
    Mask,
    factorize_columns,
    find_first_indices,
    sum_by_index,
)
from playalike.core.parallel import map_in_threads
from playalike.core.reachability import mark_reaching_states
from playalike.data.dataset import Dataset
from playalike.data.time_limit import mark_time_limit
from playalike.evaluation.folds import assign_folds
from playalike.tabular.aliasing.history_features import (
    MAX_FEATURE_VALUES,
    Register,
    iterate_registers,
)
from playalike.tabular.aliasing.likelihood import Likelihood
from playalike.tabular.aliasing.transition_sample import CHANNELS, TransitionSample

_MAX_STEPS = 500_000
_MAX_REGISTERS = 3
_SHORTLIST_SIZE = 8
_MAX_SIMPLIFICATIONS = 300
# Penalties, in nats. Splitting a state divides the data on its actions, so a weak feature does net
# harm. The action channel's penalty is higher, because it says nothing about the action values.
(
    _PENALTY_PER_STEP,
    _ACTION_PENALTY_PER_STEP,
    _PENALTY_PER_STATE,
    _PENALTY_PER_ADDED_STATE,
    _PENALTY_PER_REGISTER,
) = 0.03, 0.08, 6.0, 0.5, 12.0
_ACTIVE_GAIN_THRESHOLD = 3.0


@dataclass(frozen=True, eq=False)
class MemoryComponent:
    """One register of a memory, and the states in which it is active."""

    register: Register
    is_active: Mask  # (S,). In other states, the value is at most retained for later

    def run_automaton(self, sample: TransitionSample) -> tuple[Ints, Ints]:
        """Return the (N,) values before and after each step.

        The value is reset in the states from which it cannot propagate to an active state.
        """
        after = self.register.run_automaton(sample, np.ones(len(sample), bool))[1]
        pair, state_count = sample.encode_conditions("reward"), len(self.is_active)
        is_propagating = (
            sum_by_index(pair, after != after[find_first_indices(pair)][pair])[pair] > 0
        )
        is_propagating &= ~np.roll(sample.is_episode_start, -1)
        edges = sample.state[is_propagating], np.roll(sample.state, -1)[is_propagating]
        adjacency = sparse.csr_array(
            (np.ones(is_propagating.sum()), edges), (state_count, state_count)
        )
        return self.register.run_automaton(
            sample, mark_reaching_states(adjacency, self.is_active)[sample.state]
        )


def learn_memory(dataset: Dataset, player: int | None, seed: int) -> list[MemoryComponent]:
    """Select up to `_MAX_REGISTERS` registers. Given a `player`, only their actions are predicted.

    A register counts as informative in a state only if it is so in the training steps of every
    fold. `seed` determines the folds and the subsample of episodes.
    """
    max_added_states = dataset.space.max_state_count - len(dataset.space.states)
    sample, is_target = (
        TransitionSample.from_dataset(mark_time_limit(dataset)),
        (dataset.player == player) | (player is None),
    )
    rows = sample.sample_episodes(_MAX_STEPS, np.random.default_rng([seed, 4]), is_target)
    sample, is_target = sample[rows], is_target[rows]
    candidates = list(iterate_registers(sample))
    components: list[MemoryComponent] = []
    for _ in range(_MAX_REGISTERS):
        search = _RegisterSearch(sample, is_target, components, max_added_states // 2)
        if (register := search.select_register(candidates)) is None:
            break
        # The folds are assigned this late because most logs never reach this line.
        folds = assign_folds(dataset, player, np.random.default_rng(seed))
        fold = folds.fold[folds.unit[rows]]
        fold_scorers = (
            _RegisterScorer(sample, is_target, search.memory_state, fold != index)
            for index in np.unique(fold)
        )
        is_informative = np.all(
            [fold_scorer.compute_net_gains(register) > 0 for fold_scorer in fold_scorers], axis=0
        )
        if search.score_register(register, is_informative) <= _PENALTY_PER_REGISTER:
            break
        # The threshold for activity is lower: an agent that shifts the register's distribution
        # would have unmeasured drift in any state where its effect is not modeled.
        components.append(MemoryComponent(register, search.scorer.mark_active_states(register)))

    # Backward elimination: a later register can make an earlier one partly or fully redundant.
    for index, component in reversed(list(enumerate(components[:-1]))):
        del components[index]
        scorer = _RegisterSearch(sample, is_target, components, max_added_states).scorer
        if scorer.compute_net_gains(component.register).any():
            components.insert(
                index,
                MemoryComponent(component.register, scorer.mark_active_states(component.register)),
            )
    return components


class _RegisterScorer:
    """A register's likelihood gains on all channels, over the steps in `is_selected`.

    The action channel uses only the steps that are also in `is_target`.
    """

    def __init__(
        self, sample: TransitionSample, is_target: Mask, memory_state: Ints, is_selected: Mask
    ) -> None:
        self._sample, self._likelihoods, self._penalties = sample, [], []
        for channel in CHANNELS:
            is_included = is_selected & (is_target | (channel != "action"))
            penalty = _ACTION_PENALTY_PER_STEP if channel == "action" else _PENALTY_PER_STEP
            self._likelihoods.append(Likelihood(sample, channel, is_included, memory_state))
            self._penalties.append(
                penalty * sum_by_index(sample.state, is_included, len(sample.space.states))
            )

    def compute_net_gains(self, register: Register) -> Floats:
        """Return the (S,) gains in nats, net of the step and state penalties and at least 0."""
        channel_gains = (self._compute_gains(register) - self._penalties).clip(min=0)
        return (channel_gains.sum(axis=0) - _PENALTY_PER_STATE).clip(min=0)

    def mark_active_states(self, register: Register) -> Mask:
        """Return the (S,) mask of the states in which `register` has a detectable gain."""
        return self._compute_gains(register).clip(min=0).sum(axis=0) > _ACTIVE_GAIN_THRESHOLD

    def _compute_gains(self, register: Register) -> Floats:
        values = register(self._sample)
        return np.array([likelihood.compute_gains(values) for likelihood in self._likelihoods])


class _RegisterSearch:
    """One round of forward selection: finds the best register to add to `components`."""

    def __init__(
        self,
        sample: TransitionSample,
        is_target: Mask,
        components: list[MemoryComponent],
        max_added_states: int,
    ) -> None:
        self._sample, self._max_added_states = sample, max_added_states
        self.memory_state = factorize_columns(
            np.zeros(len(sample), int),
            *(component.run_automaton(sample)[0] for component in components),
        )
        self.scorer = _RegisterScorer(
            sample, is_target, self.memory_state, np.ones(len(sample), bool)
        )

    def select_register(self, candidates: list[Register]) -> Register | None:
        """Return the best candidate, simplified greedily while its score does not decrease."""
        net_gains = np.array(
            map_in_threads(
                lambda register: self.scorer.compute_net_gains(register).sum(), candidates
            )
        )
        order = np.argsort(-net_gains.round(6), kind="stable")[:_SHORTLIST_SIZE]
        shortlist = [
            candidates[index] for index in order if net_gains[index] > _PENALTY_PER_REGISTER
        ]
        best_register, best_score, remaining_budget = None, -np.inf, _MAX_SIMPLIFICATIONS
        while shortlist and remaining_budget > 0:
            scores = np.round(map_in_threads(self.score_register, shortlist), 6)
            if scores.max() < best_score:
                break
            best_register, best_score = shortlist[int(scores.argmax())], scores.max()
            shortlist = list(best_register.iterate_simplifications())
            remaining_budget -= len(shortlist)
        return best_register

    def score_register(self, register: Register, is_informative: Mask | None = None) -> float:
        """Return the net gain in the informative states, minus the penalty for the added states.

        `is_informative` has shape (S,), and by default marks the positive net gains. The score is
        -inf if it marks no state, or if the memory would be too large.
        """
        sample, net_gains = self._sample, self.scorer.compute_net_gains(register)
        is_informative = net_gains > 0 if is_informative is None else is_informative
        if not is_informative.any():
            return -np.inf
        new_memory_state = factorize_columns(
            self.memory_state, MemoryComponent(register, is_informative).run_automaton(sample)[0]
        )
        new_max_node, old_max_node = (
            int(factorize_columns(sample.state, memory_state).max())
            for memory_state in (new_memory_state, self.memory_state)
        )
        if (
            new_memory_state.max() >= 2 * MAX_FEATURE_VALUES
            or new_max_node - sample.state.max() > self._max_added_states
        ):
            return -np.inf
        return float(net_gains[is_informative].sum()) - _PENALTY_PER_ADDED_STATE * (
            new_max_node - old_max_node
        )
