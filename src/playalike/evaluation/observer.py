"""Drift estimated by a classifier two-sample test between two distributions of paths.

The advantage of an observer (a classifier) is its true positive rate minus its false positive rate.
The optimal observer's advantage is the total variation. The observers here are n-gram classifiers
of several orders and prior precisions, each cross-validated by cluster. No sample bounds the total
variation from above unless paths repeat, so the upper limit bounds only these observers.

A classifier trained on few paths understates the drift. If its weights are a signal of norm s plus
noise of variance v, its advantage is s² / sqrt(s² + v) on held-out paths, and sqrt(s² + v) on its
training paths. The geometric mean of the two is s, so the upper limit of the low orders uses that.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import special

from playalike.core.arrays import (
    Floats,
    Ints,
    divide_or_zero,
    factorize_columns,
    find_first_indices,
    sum_by_index,
)
from playalike.core.intervals import Basis, Estimate

# Pads a path after its last symbol. Situation and intent codes start at 1.
PADDING = 0

_FOLD_COUNT = 5
_MAX_ORDER = 3
# The precisions of the Gaussian prior on a longer context's increment to the log odds ratio.
_PRIOR_PRECISIONS = (2.0, 30.0, 500.0)
_MAX_CORRECTED_ORDER = 1
_MAX_LOG_ODDS = 3.0


@dataclass(frozen=True)
class WeightedPaths:
    """A sample of n paths of up to T steps, weighted to represent two distributions.

    Attributes:
        symbols: (n, 2 T + 1) situation, intent, situation, ..., padded with `PADDING`.
        cluster: (n,) the cluster index. Paths of different clusters are independent.
        weights: (2, n) each path's weight under the clone and under the agent, of order 1.
    """

    symbols: Ints
    cluster: Ints
    weights: Floats

    def __getitem__(self, rows: Ints) -> WeightedPaths:
        return WeightedPaths(self.symbols[rows], self.cluster[rows], self.weights[:, rows])


def split_into_windows(symbols: Ints, lengths: Ints, horizon: int) -> tuple[Ints, Ints, Ints]:
    """Split episodes into consecutive windows of `horizon` visible steps.

    Args:
        symbols: the concatenated episodes, each as situation, intent, situation, ...
        lengths: the number of symbols in each episode, which is odd.
        horizon: the maximum number of intents in a window.

    Returns:
        The (n, 2 T + 1) windows, each window's episode, and its index within that episode.
    """
    step_counts = lengths // 2
    horizon = int(np.clip(step_counts.max(), 1, horizon))
    window_counts = (-(-step_counts // horizon)).clip(min=1)
    episode = np.repeat(np.arange(len(lengths)), window_counts)
    index = np.arange(len(episode)) - (np.cumsum(window_counts) - window_counts)[episode]
    offset = 2 * horizon * index[:, None] + np.arange(2 * horizon + 1)
    position = ((np.cumsum(lengths) - lengths)[episode, None] + offset).clip(max=len(symbols) - 1)
    return np.where(offset < lengths[episode, None], symbols[position], PADDING), episode, index


def estimate_observer_advantage(
    paths: WeightedPaths, critical_value: float, basis: Basis
) -> Estimate:
    """Return the maximum held-out advantage, with limits at `critical_value` standard errors."""
    cluster = factorize_columns(paths.cluster)
    cluster_count = int(cluster.max()) + 1
    if cluster_count < 2 * _FOLD_COUNT or not paths.weights.any(axis=1).all():
        return Estimate(0.0, 0.0, 1.0, basis)
    fold = cluster % _FOLD_COUNT
    path_code = factorize_columns(*paths.symbols.T)
    # Equal paths of one fold get the same prediction, so each is classified once.
    unique_index = factorize_columns(path_code, fold)
    first_row = find_first_indices(unique_index)
    unique_weights = np.array(
        [sum_by_index(unique_index, policy_weights) for policy_weights in paths.weights]
    )
    probabilities = paths.weights / paths.weights.sum(axis=1, keepdims=True)
    difference = probabilities[1] - probabilities[0]
    # The variance of a random classifier is a lower bound, so small samples get wide intervals.
    min_variance = (sum_by_index(factorize_columns(cluster, path_code), difference) ** 2).sum() / 4
    small_sample_term = critical_value**2 / (2 * cluster_count)

    advantages, lower_limits, upper_limits = [], [], []
    for order, held_out_predictions, in_sample_predictions in _classify_paths(
        paths.symbols[first_row], fold[first_row], unique_weights
    ):
        agent_prediction = held_out_predictions[unique_index]
        rates = probabilities @ agent_prediction
        residuals = probabilities * (agent_prediction - rates[:, None])
        variance = max(
            (sum_by_index(cluster, residuals[1] - residuals[0]) ** 2).sum(), min_variance
        )
        advantage, half_width = (
            rates[1] - rates[0],
            critical_value * variance**0.5 + small_sample_term,
        )
        upper_limit = max(advantage, 0) + half_width
        if order <= _MAX_CORRECTED_ORDER:
            training_advantage = max(0, difference @ in_sample_predictions[unique_index])
            upper_limit = max(
                upper_limit, (max(0, advantage + half_width) * training_advantage) ** 0.5
            )
        advantages.append(advantage)
        # The extra margin corrects for maximizing over several correlated classifiers.
        lower_limits.append(advantage - half_width - variance**0.5 / 2)
        upper_limits.append(upper_limit)
    estimate, low, high = np.clip(
        [max(advantages), max(lower_limits), max(upper_limits)], 0, 1
    ).tolist()
    return Estimate(estimate, low, high, basis)


def _classify_paths(
    symbols: Ints, fold: Ints, weights: Floats
) -> Iterator[tuple[int, Floats, Floats]]:
    """Yield each classifier's order, and its (n,) held-out and in-sample labels (1 = agent)."""
    situations = symbols[:, ::2]
    path, position = np.nonzero(situations != PADDING)
    token = factorize_columns(
        symbols[path, (2 * position - 1).clip(min=0)] * (position > 0), situations[path, position]
    )
    # Column f is trained without fold f, and the last column on all folds.
    log_odds = np.zeros((len(_PRIOR_PRECISIONS), 1, _FOLD_COUNT + 1))
    parent, token_fold = np.zeros_like(token), fold[path]
    token_weights = weights[:, path]
    for order, context in enumerate(_list_contexts(token, situations[path, position], position)):
        event = factorize_columns(context, token)
        first_token = find_first_indices(event)
        event_context = context[first_token]
        counts = _count_by_fold(event, token_fold, token_weights)
        context_counts = _count_by_fold(context, token_fold, token_weights)[:, event_context]
        parent_log_odds = log_odds[:, parent[first_token]]
        context_log_odds = np.log((context_counts[1] + 0.5) / (context_counts[0] + 0.5))
        expected_fraction, total_counts = (
            special.expit(context_log_odds + parent_log_odds),
            counts.sum(axis=0),
        )
        precision = total_counts * expected_fraction * (1 - expected_fraction)
        newton_step = divide_or_zero(
            counts[1] - total_counts * expected_fraction,
            precision + np.reshape(_PRIOR_PRECISIONS, (-1, 1, 1)),
        )
        log_odds, parent = parent_log_odds + newton_step.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS), event
        for table in log_odds:
            held_out, in_sample = (
                1.0 * (sum_by_index(path, table[event, column], len(symbols)) > 1e-12)
                for column in (token_fold, _FOLD_COUNT)
            )
            yield order, held_out, in_sample


def _list_contexts(token: Ints, situation: Ints, position: Ints) -> Iterator[Ints]:
    """Yield each token's contexts by order: previous situation, previous tokens, full prefix."""
    context = factorize_columns((np.roll(situation, 1) + 1) * (position > 0))
    yield context
    for lag in range(1, min(_MAX_ORDER, int(position.max())) + 1):
        yield (context := factorize_columns(context, (np.roll(token, lag) + 1) * (position >= lag)))
    if position.max() > _MAX_ORDER:
        prefix, order = np.zeros_like(token), np.argsort(position, kind="stable")
        for rows in np.split(order, np.cumsum(np.bincount(position))[:-1])[1:]:
            prefix[rows] = 1 + factorize_columns(prefix[rows - 1], token[rows - 1])
        yield factorize_columns(position, prefix)


def _count_by_fold(code: Ints, fold: Ints, weights: Floats) -> Floats:
    """Return (2, codes, folds + 1) weighted counts that exclude each fold, and last the totals."""
    shape = (int(code.max()) + 1, _FOLD_COUNT + 1)
    index = code * shape[1] + fold
    fold_counts = np.array(
        [
            sum_by_index(index, policy_weights, shape[0] * shape[1]).reshape(shape)
            for policy_weights in weights
        ]
    )
    return (fold_counts.sum(axis=2, keepdims=True) - fold_counts).clip(min=0)
