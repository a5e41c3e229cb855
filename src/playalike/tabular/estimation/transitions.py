"""Dirichlet-multinomial estimates of the transitions, with priors pooled from similar pairs.

Each state-action pair has its counts, plus pseudo-counts from the pairs that share a column with
it. The weights of each pooling group, and of other players' steps, maximize held-out likelihood. In
a deterministic game, the pseudo-counts are nearly 0.

A row is fitted in two factors: the next situation, and the next state given that situation. Drift
depends most on the first. It has few outcomes, so it usually needs far less smoothing than a full
row, and smoothing it as much would hide the observable differences between actions.

In shapes, S is the number of nonterminal states, P of pairs, and C of entries in `counts`.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from playalike.core.arrays import (
    Floats,
    Ints,
    Mask,
    Sparse,
    divide_or_zero,
    factorize_columns,
    scale_rows,
    sum_by_index,
)
from playalike.data.dataset import TRUNCATED
from playalike.tabular.estimation.counts import Counts
from playalike.tabular.estimation.pooling_weights import (
    compute_pooling_weights,
    select_prior_sample_size,
)
from playalike.tabular.estimation.state_action_index import StateActionIndex

_MAX_TUNING_ENTRIES = 30_000
_MAX_PRIOR_NONZEROS = 2e6
_MIN_ROW_FRACTION = 1e-3
_SMOOTHING_FLOOR = 1e-4
_SCALE_FACTORS = 2.0 ** np.arange(7)
_LOG_LIKELIHOOD_THRESHOLD = 2.0
# A symbol that never occurs is treated as impossible if its expected count exceeds this.
_STRUCTURAL_ZERO_THRESHOLD = 10
# Rare pairs are often atypical, so pseudo-counts add at most this many steps to their support.
_MAX_RARE_PRIOR_SUPPORT = 10.0
# Well above this step count, a pair's own data have validated the prior, and that limit approaches
# the pair's step count.
_VALIDATION_STEP_COUNT = 300.0


class PseudoCounts(NamedTuple):
    """The Dirichlet priors of both factors, as (P, S + 1) matrices. All players share them."""

    by_state: Sparse
    by_situation: Sparse  # only the first columns are used, one per situation


@dataclass(frozen=True)
class Transitions:
    """Estimated transitions, with one row per state-action pair."""

    rows: Sparse  # (P, S + 1) probabilities of the next state
    support: Floats  # (P,) effective sample size of each row's next situation, in steps
    pooling_weights: Floats  # (P,) weight of another player's step

    def compute_step_weights(self, counts: Counts) -> Floats:
        """Return the (C,) weight of one step of each entry, which is 1 for the target player."""
        return np.where(counts.is_target_player, 1, self.pooling_weights[counts.state_action])

    def tie_rows(self, index: StateActionIndex) -> Transitions:
        """Average the rows with equal `index.tied_rows`, so that noise cannot distinguish them."""
        tied_rows, pairs = index.tied_rows, np.arange(index.pair_count)
        if tied_rows.max() + 1 == index.pair_count:
            return self
        support = sum_by_index(tied_rows, self.support)[tied_rows]
        pooling_matrix = sparse.csr_array((self.support / support, (tied_rows, pairs)))
        rows = index.restore_memory(
            (pooling_matrix @ index.remove_memory(self.rows))[tied_rows], pairs
        )
        return replace(self, rows=rows.sorted_indices(), support=support)


def compute_pseudo_counts(index: StateActionIndex, counts: Counts) -> PseudoCounts:
    """Return the pseudo-counts that each pair gets from the other pairs in its pooling groups."""
    by_state = _fit_pseudo_counts(index, counts, is_by_situation=False)
    total_counts = sum_transition_counts(index, counts, counts.next_state != TRUNCATED)
    by_state = _remove_impossible_symbols(index, total_counts, by_state)
    return PseudoCounts(
        _prune_entries(by_state, _MIN_ROW_FRACTION * (total_counts + by_state).sum(axis=1)),
        _fit_pseudo_counts(index, _coarsen_counts(index, counts), is_by_situation=True),
    )


class TransitionModel:
    """The posterior of the target player's transitions, given counts and their pseudo-counts."""

    def __init__(
        self, index: StateActionIndex, counts: Counts, pseudo_counts: PseudoCounts
    ) -> None:
        self._index = index
        self._factors = [
            (factor_counts, prior, _fit_pooling_weights(index, factor_counts, prior))
            for factor_counts, prior in zip(
                (counts, _coarsen_counts(index, counts)), pseudo_counts, strict=True
            )
        ]

    def estimate_transitions(self, entry_weights: Floats | float = 1.0) -> Transitions:
        """Return the posterior mean, with the counts multiplied by (C,) `entry_weights`."""
        index = self._index
        by_state, by_situation = (
            sum_transition_counts(
                index,
                counts,
                entry_weights * np.where(counts.is_target_player, 1, weights[counts.state_action]),
            )
            + scale_rows(prior, weights)
            for counts, prior, weights in self._factors
        )
        rows = _add_exit_transitions(index, _match_situation_totals(index, by_state, by_situation))
        counts, _, pooling_weights = self._factors[1]
        row_sums, step_counts = (
            rows.sum(axis=1),
            counts.sum_by_state_action(counts.next_state != TRUNCATED, index.pair_count),
        )
        max_prior_support = np.maximum(
            _MAX_RARE_PRIOR_SUPPORT, step_counts**2 / (step_counts + _VALIDATION_STEP_COUNT)
        )
        support = np.minimum(row_sums, step_counts + max_prior_support)
        return Transitions(scale_rows(rows, 1 / row_sums), support, pooling_weights)


def _coarsen_counts(index: StateActionIndex, counts: Counts) -> Counts:
    """Replace each entry's next state by its situation. Equal entries are not merged."""
    return replace(
        counts, next_state=np.append(index.semantics.situation, TRUNCATED)[counts.next_state]
    )


def _match_situation_totals(
    index: StateActionIndex, by_state: Sparse, by_situation: Sparse
) -> Sparse:
    """Rescale the entries of `by_state`, so that each situation's sum is that of `by_situation`."""
    if not by_state.nnz:
        return by_state
    pair = np.repeat(np.arange(index.pair_count), np.diff(by_state.indptr))
    situation = index.semantics.situation[by_state.indices]
    key = factorize_columns(pair, situation)
    scaled = by_state.copy()
    scaled.data *= divide_or_zero(
        by_situation[pair, situation], sum_by_index(key, by_state.data)[key]
    )
    # A pair with no steps and no situation pseudo-counts keeps its row.
    return scaled + scale_rows(by_state, 1.0 * (scaled.sum(axis=1) == 0))


def _fit_pseudo_counts(index: StateActionIndex, counts: Counts, is_by_situation: bool) -> Sparse:
    """Return one factor's (P, S + 1) prior: a weighted sum over `index.pooling_groups`."""
    has_outcome = counts.next_state != TRUNCATED
    total_counts = sum_transition_counts(index, counts, has_outcome)
    base_counts = total_counts if is_by_situation else index.remove_memory(total_counts)
    priors = [
        _PooledPrior(None if is_by_situation else index, base_counts, group)
        for group in index.pooling_groups
    ]
    outcome_count = (
        int(index.semantics.situation.max() if is_by_situation else index.terminal_state) + 1
    )
    sample_rows = _subsample_indices(has_outcome)
    sibling_hits = counts.step_count
    if is_by_situation:
        sibling_hits = counts.broadcast_matching_sums(
            (counts.block, counts.player, counts.state_action, counts.next_state + 1)
        )
    strengths = _fit_prior_strengths(
        total_counts, priors, counts[sample_rows], sibling_hits[sample_rows], outcome_count
    )
    pseudo_counts = sparse.csr_array(total_counts.shape)
    for prior, strength in zip(priors, strengths, strict=True):
        # The first prior, pooled by state, is always included, in case a pair has no steps.
        if strength > 0.02 or prior is priors[0]:
            pseudo_counts += max(strength, _SMOOTHING_FLOOR) * prior.compute_frequencies(
                np.arange(index.pair_count)
            )
    return pseudo_counts


def _fit_pooling_weights(index: StateActionIndex, counts: Counts, pseudo_counts: Sparse) -> Floats:
    """Return, for each pair, the weight of another player's step and of a pseudo-count."""
    target_counts, other_counts = (
        sum_transition_counts(index, counts, counts.is_target_player),
        sum_transition_counts(index, counts, ~counts.is_target_player) + pseudo_counts,
    )
    is_tested = counts.is_target_player & (counts.next_state != TRUNCATED)
    return compute_pooling_weights(
        other_counts.sum(axis=1),
        _fit_prior_sample_size(counts[is_tested], target_counts, other_counts),
    )


def sum_transition_counts(index: StateActionIndex, counts: Counts, weight: Floats | Mask) -> Sparse:
    """Return the (P, S + 1) counts of the untruncated steps, weighted by the (C,) `weight`."""
    entries = np.flatnonzero(weight * (counts.next_state != TRUNCATED))
    coordinates = (counts.state_action[entries], counts.next_state[entries])
    return sparse.csr_array(
        (counts.step_count[entries] * weight[entries], coordinates),
        shape=(index.pair_count, index.terminal_state + 1),
    )


def _remove_impossible_symbols(
    index: StateActionIndex, total_counts: Sparse, pseudo_counts: Sparse
) -> Sparse:
    """Zero, in place, the `pseudo_counts` of symbols that the logs show to be impossible.

    A symbol is a (situation, intent, next situation). If a "wait" action got pseudo-counts for the
    outcome of a "pick up" action in the same state, then waiting less would count as drift.
    """
    situation, intent = index.semantics.situation, index.gather_from_table(index.semantics.intent)
    entries = sparse.coo_array(sparse.vstack([pseudo_counts, total_counts]))
    is_prior, pair = entries.row < index.pair_count, entries.row % index.pair_count
    context = factorize_columns(situation[index.state], intent)
    symbol = factorize_columns(context[pair], situation[entries.col])
    # The expected count of each symbol, if every logged step were drawn from its pair's prior.
    scale = divide_or_zero(total_counts.sum(axis=1), pseudo_counts.sum(axis=1))
    expected = sum_by_index(symbol, entries.data * scale[pair] * is_prior)
    is_impossible = (expected > _STRUCTURAL_ZERO_THRESHOLD) & (sum_by_index(symbol, ~is_prior) == 0)
    pseudo_counts.data[is_impossible[symbol[is_prior]]] = 0
    return pseudo_counts


def _add_exit_transitions(index: StateActionIndex, counts: Sparse) -> Sparse:
    """Add an exit to the pairs with no (P, S + 1) `counts`, and to those in closed classes.

    A closed class is a set of states that the logs enter and never leave. The exit leads to the
    terminal state or, if no episode terminates, to the most visited state. Under a time limit, a
    closed class with at least `index.mean_length` steps gets no exit.
    """
    state_count, step_counts = index.terminal_state + 1, counts.sum(axis=1)
    origin = np.repeat(index.state, np.diff(counts.indptr))
    adjacency = sparse.csr_array(
        (counts.data, (origin, counts.indices)), shape=(state_count, state_count)
    )
    component_count, component = csgraph.connected_components(adjacency, connection="strong")
    is_open = (
        sum_by_index(
            component[origin], component[origin] != component[counts.indices], component_count
        )
        > 0
    )
    is_rare = sum_by_index(component[index.state], step_counts, component_count) < index.mean_length
    needs_exit = (~is_open & (is_rare | (index.discount == 1)))[component[index.state]]
    pairs = np.flatnonzero(needs_exit | (step_counts == 0))
    exit_state = (
        index.terminal_state
        if index.is_episodic
        else np.argmax(sum_by_index(index.state, step_counts, state_count))
    )
    exit_counts = np.maximum(1, step_counts[pairs] / index.mean_length)
    return counts + sparse.csr_array(
        (exit_counts, (pairs, np.full_like(pairs, exit_state))), counts.shape
    )


class _PooledPrior:
    """Transition counts summed over each group of pairs, and pruned so that rows stay sparse."""

    def __init__(self, index: StateActionIndex | None, counts: Sparse, group: Ints) -> None:
        """Pool the P rows of `counts` by `group`. Given an `index`, columns are base states."""
        self._index, self._counts, self._group = index, counts, group
        pooled_counts = (
            sparse.csr_array((np.ones(len(group)), (group, np.arange(len(group))))) @ counts
        )
        self._group_totals = pooled_counts.sum(axis=1)
        min_fraction = np.clip(len(group) / _MAX_PRIOR_NONZEROS, _MIN_ROW_FRACTION, 0.2)
        self._pooled_counts = _prune_entries(pooled_counts, min_fraction * self._group_totals)

    def compute_frequencies(self, pairs: Ints) -> Sparse:
        """Return, for each of `pairs`, its group's counts minus its own, over the group's total."""
        group = self._group[pairs]
        other_counts = (self._pooled_counts[group] - self._counts[pairs]).maximum(0)
        frequencies = scale_rows(other_counts, divide_or_zero(1, self._group_totals[group]))
        return self._index.restore_memory(frequencies, pairs) if self._index else frequencies


def _fit_prior_strengths(
    total_counts: Sparse,
    priors: list[_PooledPrior],
    sample: Counts,
    sibling_hits: Floats,
    outcome_count: int,
) -> Floats:
    """Return the weight of each of `priors`, by Minka's fixed-point iteration.

    The weights maximize the likelihood of each entry of `sample`, with its siblings left out: the
    steps with the same block, player and pair. `sibling_hits` counts those with the same outcome.
    """
    pairs, inverse = np.unique(sample.state_action, return_inverse=True)
    hits = _gather_entries(total_counts, sample) - sibling_hits
    step_counts = total_counts.sum(axis=1)[sample.state_action] - sample.sibling_count
    # The last row is a uniform prior, for outcomes that no group has. Its weight is discarded.
    probability = np.full((len(priors) + 1, len(hits)), 1 / outcome_count)
    mass = np.ones_like(probability)
    for row, prior in enumerate(priors if len(hits) else []):
        frequencies = prior.compute_frequencies(pairs)
        frequencies.sort_indices()
        probability[row], mass[row] = (
            frequencies[inverse, sample.next_state],
            frequencies.sum(axis=1)[inverse],
        )
    strengths = np.ones(len(probability))
    for _ in range(100):
        numerator = probability @ (sample.step_count / (hits + strengths @ probability))
        denominator = mass @ (sample.step_count / (step_counts + strengths @ mass))
        strengths = np.clip(strengths * divide_or_zero(numerator, denominator) ** 1.5, 1e-6, 1e3)
    # The iteration converges slowly where the likelihood is flat, as it is when a group's pairs are
    # nearly identical. So multiples of the result are tried too.
    candidates = np.append(
        strengths[:-1] * _SCALE_FACTORS[:, None],
        np.full((len(_SCALE_FACTORS), 1), strengths[-1]),
        axis=1,
    )
    log_likelihoods = (
        np.log((hits + candidates @ probability) / (step_counts + candidates @ mass))
        @ sample.step_count
    )
    return candidates[np.argmax(log_likelihoods), :-1]


def _fit_prior_sample_size(target: Counts, target_counts: Sparse, other_counts: Sparse) -> float:
    """Select the prior sample size by leave-one-unit-out prediction of the outcomes in `target`.

    Each unit is predicted from the rest of `target_counts` plus `other_counts`, both (P, S + 1).
    """
    target_hits = _gather_entries(target_counts, target) - target.broadcast_matching_sums(
        (target.unit, target.state_action, target.next_state)
    )
    target_totals = target_counts.sum(axis=1)[target.state_action] - target.broadcast_matching_sums(
        (target.unit, target.state_action)
    )
    other_hits, other_totals = (
        _gather_entries(other_counts, target),
        other_counts.sum(axis=1)[target.state_action],
    )

    def compute_log_likelihood(prior_sample_size: float) -> float:
        weight = compute_pooling_weights(other_totals, prior_sample_size)
        probability = divide_or_zero(
            target_hits + weight * other_hits, target_totals + weight * other_totals
        )
        return float(target.step_count @ np.log(probability + _SMOOTHING_FLOOR))

    return select_prior_sample_size(compute_log_likelihood, _LOG_LIKELIHOOD_THRESHOLD)


def _subsample_indices(is_selected: Mask) -> Ints:
    return np.flatnonzero(is_selected)[:: is_selected.sum() // _MAX_TUNING_ENTRIES + 1]


def _gather_entries(matrix: Sparse, counts: Counts) -> Floats:
    return (
        matrix[counts.state_action, counts.next_state] if len(counts.state_action) else np.zeros(0)
    )


def _prune_entries(matrix: Sparse, row_thresholds: Floats) -> Sparse:
    """Remove, in place, the entries of `matrix` that are below their row's threshold."""
    matrix.data[matrix.data < np.repeat(row_thresholds, np.diff(matrix.indptr))] = 0
    matrix.eliminate_zeros()
    return matrix
