"""A U-statistic test of a hypothesis, on the half of the sample that did not select it.

The training half gives each step a prediction w of its residual. Take two steps of the test half
with the same player, state and action, from different units. If the state is Markov, their one-hot
outcomes y are exchangeable, so (w - w')·(y - y') has mean zero. The statistic is a weighted sum of
that over all such pairs. Pairs within one unit are excluded, because they are biased where an
episode stays in a state.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse, special

from playalike.core.arrays import (
    Floats,
    Ints,
    Mask,
    divide_or_zero,
    factorize_columns,
    jit_compile,
    sum_by_index,
)
from playalike.evaluation.prequential import PRIOR_COUNT
from playalike.tabular.aliasing.screening import Hypothesis, compute_residuals
from playalike.tabular.aliasing.transition_sample import TransitionSample


@dataclass(frozen=True)
class PairStatistic:
    """The sum over pairs of steps, and the quantities that normalize it."""

    total: float
    standard_error: float  # of `total`
    squared_norm_sum: float  # the sum, over the same pairs, of the predictions' mean squared norm
    effect: float  # the fraction of the outcomes' variance that the predictions explain
    unit_count: int  # units with a nonzero contribution

    @property
    def score(self) -> float:
        """The total, in standard errors."""
        return float(divide_or_zero(self.total, self.standard_error))


class SplitSampleTest:
    """The predictions of `hypothesis`, fitted to the steps in `is_training`, for the other half."""

    def __init__(self, sample: TransitionSample, is_training: Mask, hypothesis: Hypothesis) -> None:
        specification, self._sample, self._is_training = (
            hypothesis.specification,
            sample,
            is_training,
        )
        self._channel, self._classes = (
            specification.channel,
            specification.encode_outcomes(sample, is_training),
        )
        rows, residuals = compute_residuals(
            sample, specification.channel, self._classes, is_training
        )
        self._key = key = factorize_columns(
            specification.encode_contexts(sample), hypothesis.feature(sample)
        )
        indicator = sparse.csr_array(
            (np.ones(len(rows)), (key[rows], np.arange(len(rows)))), (key.max() + 1, len(rows))
        )
        self._predictions = indicator @ residuals / (indicator.sum(axis=1)[:, None] + PRIOR_COUNT)

    def compute_statistic(self, *extra_strata: Ints) -> PairStatistic:
        """Sum over the pairs of test steps, which must also match in each (N,) `extra_strata`."""
        sample, is_observed = self._sample, self._sample.mark_observed(self._channel)
        stratum = factorize_columns(
            sample.player, sample.encode_conditions(self._channel), *extra_strata
        )
        # Weights from the test half would depend on its outcomes, and bias the sum.
        weight = 1 / (1 + sum_by_index(stratum, is_observed & self._is_training))
        rows = np.flatnonzero(is_observed & ~self._is_training)
        rows = rows[np.argsort(stratum[rows], kind="stable")]
        unit_sums = np.zeros(sample.unit[-1] + 1)
        arrays = stratum[rows], sample.unit[rows], self._classes[rows], self._key[rows]
        permutation_variance, mass, prediction_variance, outcome_variance = _sum_pairs(
            *arrays, self._predictions, weight, unit_sums
        )
        total, contributions = unit_sums.sum() / 2, unit_sums[unit_sums != 0]
        if len(contributions) < 2:
            return PairStatistic(0.0, 0.0, mass, 0.0, 0)
        # The jackknife is valid under any dependence within a unit, but not with rare outcomes.
        standard_error = np.sqrt(
            max(permutation_variance, len(contributions) * float(contributions.var(ddof=1)))
        )
        effect = min(
            1, float(divide_or_zero(max(0, total) ** 2, prediction_variance * outcome_variance))
        )
        return PairStatistic(total, standard_error, mass, effect, len(contributions))


def compute_combined_p_value(first: PairStatistic, second: PairStatistic) -> float:
    """Return the one-sided Student t p-value of the two halves' mean score.

    That mean has variance at most 1, whatever the correlation between the halves.
    """
    degrees_of_freedom = max(1, min(first.unit_count, second.unit_count) - 1)
    return float(special.stdtr(degrees_of_freedom, -(first.score + second.score) / 2))


@jit_compile
def _sum_pairs(
    stratum: Ints,
    unit: Ints,
    outcome: Ints,
    key: Ints,
    predictions: Floats,
    stratum_weights: Floats,
    unit_sums: Floats,
) -> tuple[float, float, float, float]:
    """Add each pair's weighted term to the entries of both its units in `unit_sums`.

    The first four arrays have one entry per step, sorted by stratum and then by unit. `key` indexes
    the rows of `predictions`, which has one column per outcome class.

    Returns:
        The total's variance under permutation of the outcomes within strata. Then the weighted sums
        over pairs of the predictions' squared norm, their variance, and the outcomes' variance.
    """
    row_count, class_count = len(stratum), predictions.shape[1]
    # Sums of w, of y and of w·y. Row 0 is for a stratum, and row 1 for one unit in it.
    w_sums, y_sums, wy_sums = np.zeros((2, class_count)), np.zeros((2, class_count)), np.zeros(2)
    permutation_variance = mass = prediction_variance = outcome_variance = 0.0
    start = 0
    while start < row_count:
        end = _sum_run(
            start, row_count, stratum, outcome, key, predictions, w_sums[0], y_sums[0], wy_sums[:1]
        )
        step_count, weight, pair_weight, unit_start = (
            end - start,
            stratum_weights[stratum[start]],
            0.0,
            start,
        )
        while unit_start < end:
            unit_end = _sum_run(
                unit_start, end, unit, outcome, key, predictions, w_sums[1], y_sums[1], wy_sums[1:]
            )
            unit_size, other_count = unit_end - unit_start, step_count - (unit_end - unit_start)
            term = other_count * wy_sums[1] + unit_size * (wy_sums[0] - wy_sums[1])
            for label in range(class_count):
                term -= w_sums[1, label] * (y_sums[0, label] - y_sums[1, label])
                term -= y_sums[1, label] * (w_sums[0, label] - w_sums[1, label])
            unit_sums[unit[unit_start]] += (
                weight * term if abs(term) > 1e-9 * unit_size * other_count and other_count else 0
            )
            pair_weight, unit_start = pair_weight + weight * unit_size * other_count, unit_end
        squared_norm = sum_of_squares = variance_sum = 0.0
        for step in range(start, end if pair_weight else start):
            mean = second_moment = 0.0
            for label in range(class_count):
                value, frequency = predictions[key[step], label], y_sums[0, label] / step_count
                deviation = value - w_sums[0, label] / step_count
                mean, second_moment = (
                    mean + frequency * deviation,
                    second_moment + frequency * deviation**2,
                )
                squared_norm, sum_of_squares = (
                    squared_norm + value**2,
                    sum_of_squares + deviation**2,
                )
            variance_sum += second_moment - mean**2
        if pair_weight:
            impurity = 1.0
            for label in range(class_count):
                impurity -= (y_sums[0, label] / step_count) ** 2
            permutation_variance += (
                pair_weight**2 * variance_sum / (step_count - 1) ** 3 * step_count
            )
            mass, prediction_variance = (
                mass + pair_weight * squared_norm / step_count,
                prediction_variance + pair_weight * sum_of_squares / (step_count - 1),
            )
            outcome_variance += pair_weight * impurity * step_count / (step_count - 1)
        start = end
    return permutation_variance, mass, prediction_variance, outcome_variance


@jit_compile
def _sum_run(
    start: int,
    stop: int,
    group: Ints,
    outcome: Ints,
    key: Ints,
    predictions: Floats,
    w_sums: Floats,
    y_sums: Floats,
    wy_sum: Floats,
) -> int:
    """Write the sums of w, y and w·y over the run of equal `group` at `start`. Return its end."""
    w_sums[:], y_sums[:], wy_sum[0], end = 0, 0, 0, start
    while end < stop and group[end] == group[start]:
        for label in range(len(w_sums)):
            w_sums[label] += predictions[key[end], label]
        y_sums[outcome[end]] += 1
        wy_sum[0] += predictions[key[end], outcome[end]]
        end += 1
    return end
