"""Model-free confidence limits on the total variation between two samples of paths.

The lower limit is the advantage of a classifier that is trained on half of the paths and scored on
the other half; no classifier's advantage exceeds the total variation. The upper limit is from the
distance between the two empirical distributions, whose expectation is at least the total variation.
It is tight only if paths repeat.
"""

import numpy as np
from scipy import special

from playalike.core.arrays import (
    Floats,
    Ints,
    Mask,
    factorize_columns,
    find_first_indices,
    sum_by_index,
)
from playalike.core.intervals import ALPHA, Basis, Estimate

_MAX_NGRAM_LAG = 2


def estimate_sample_drift(first_paths: Ints, second_paths: Ints, basis: Basis) -> Estimate:
    """Estimate the total variation between the distributions of two (n, T) arrays of symbols.

    Rows must be independent within each array. Row i of one may depend on row i of the other. The
    point estimate is the classifier's advantage, so it is biased downward.
    """
    paths, sample_size = np.concatenate([first_paths, second_paths]), len(first_paths)
    path_code = factorize_columns(*paths.T)
    unique_paths, codes_by_sample = (
        paths[find_first_indices(path_code)],
        path_code.reshape(2, sample_size),
    )

    def count_paths(rows: slice) -> Floats:
        return np.array(
            [sum_by_index(codes[rows], None, len(unique_paths)) for codes in codes_by_sample]
        )

    halves, advantages, lower_limits = (slice(0, None, 2), slice(1, None, 2)), [], []
    for training_rows, test_rows in (halves, halves[::-1]):
        is_predicted_first, counts = (
            _classify_paths(unique_paths, count_paths(training_rows)),
            count_paths(test_rows),
        )
        (true_positives, false_positives), test_count = counts @ is_predicted_first, counts[0].sum()
        advantages.append((true_positives - false_positives) / max(1, test_count))
        lower_limits.append(
            _compute_rate_lower_bound(true_positives, test_count)
            + _compute_rate_lower_bound(test_count - false_positives, test_count)
            - 1
        )
    # McDiarmid's inequality applies: one pair of rows changes the distance by at most 2 / n.
    distance = np.abs(np.subtract(*count_paths(slice(None)))).sum() / (2 * sample_size)
    high = min(1.0, float(distance + np.sqrt(2 * np.log(2 / ALPHA) / sample_size)))
    low = float(np.clip(np.mean(lower_limits), 0, high))
    return Estimate(float(np.clip(np.mean(advantages), low, high)), low, high, basis)


def _compute_rate_lower_bound(success_count: float, trial_count: float) -> float:
    """Return a Clopper-Pearson lower bound. Four such bounds share the lower limit's α / 2."""
    return (
        float(special.betaincinv(success_count, trial_count - success_count + 1, ALPHA / 8))
        if success_count
        else 0.0
    )


def _classify_paths(paths: Ints, counts: Floats) -> Mask:
    """Return a mask of the (m, T) `paths` that are likelier under row 0 of the (2, m) `counts`.

    Each symbol is predicted from the empty context, then from the preceding few symbols, then from
    its full prefix. A longer context contributes to the extent that the two samples differ in it by
    more than sampling noise.
    """
    path_count, length = paths.shape
    symbol = paths.ravel()
    context: Ints = np.zeros(paths.size, np.int64)
    contexts = [context]
    for lag in range(1, _MAX_NGRAM_LAG + 1):
        lagged_symbols = np.pad(paths + 1, ((0, 0), (lag, 0)))[:, :length]
        contexts.append(context := factorize_columns(context, lagged_symbols.ravel()))
    prefix = np.zeros(paths.shape, np.int64)
    for step in range(1, length):
        prefix[:, step] = step * path_count + factorize_columns(
            prefix[:, step - 1], paths[:, step - 1]
        )
    weights, log_odds = np.repeat(counts, length, axis=1), np.zeros(paths.size)
    for context in [*contexts, prefix.ravel()]:
        log_odds += _compute_log_odds_increment(
            context, factorize_columns(context, symbol), weights, log_odds
        )
    return log_odds.reshape(paths.shape).sum(axis=1) > 0


def _compute_log_odds_increment(
    context: Ints, event: Ints, weights: Floats, log_odds: Floats
) -> Floats:
    """Return each symbol's increment to `log_odds` given `context`, with empirical Bayes shrinkage.

    `event` encodes (context, symbol), and `weights`, shape (2, symbols), has each sample's counts.
    """
    total_weights, event_count = weights.sum(axis=0), event.max() + 1
    context_log_odds = np.log(
        (sum_by_index(context, weights[0]) + 0.5) / (sum_by_index(context, weights[1]) + 0.5)
    )[context]
    probability = special.expit(context_log_odds + log_odds)
    residual = sum_by_index(event, weights[0] - total_weights * probability, event_count)
    precision = sum_by_index(event, total_weights * probability * (1 - probability), event_count)
    # A method-of-moments estimate of the variance of the true increments, in which rare and
    # frequent events have equal weight.
    prior_variance = max(0, ((residual**2 - precision) / (precision + 1)).sum())
    prior_variance /= max(1, (precision**2 / (precision + 1)).sum())
    return (prior_variance * residual / (1 + prior_variance * precision)).clip(-3, 3)[event]
