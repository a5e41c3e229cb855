"""Compiled kernels of a prequential test of whether a feature predicts an outcome within strata.

The n rows are grouped into independent units, and the outcome has K columns. Each unit is predicted
from the preceding units, so under the null hypothesis the cumulative product of prediction and
residual is a martingale.
"""

import numpy as np

from playalike.core.arrays import Floats, Ints, jit_compile

# The prior sample size: a mean residual over this many steps is shrunk by half.
PRIOR_COUNT = 20.0


@jit_compile
def center_on_earlier_units(stratum: Ints, unit: Ints, values: Floats) -> None:
    """Replace (n, K) `values` by Helmert residuals. Rows are sorted by stratum, and then by unit.

    A residual is the value minus the mean of the stratum's earlier units, scaled to equal variance.
    It is 0 in the first unit of a stratum.
    """
    row_count, column_count = values.shape
    sums, means, count = np.zeros(column_count), np.zeros(column_count), 0
    earlier_count = 0
    for row in range(row_count):
        is_new_stratum = row == 0 or stratum[row] != stratum[row - 1]
        if is_new_stratum:
            sums[:], count = 0, 0
        if is_new_stratum or unit[row] != unit[row - 1]:
            earlier_count = count
            for column in range(column_count):
                means[column] = sums[column] / max(count, 1)
        scale = np.sqrt(earlier_count / (earlier_count + 1))
        for column in range(column_count):
            sums[column] += values[row, column]
            values[row, column] = (values[row, column] - means[column]) * scale
        count += 1


@jit_compile
def score_feature(
    feature: Ints, rows: Ints, context: Ints, unit: Ints, residual: Floats
) -> tuple[float, float, float]:
    """Predict (n, K) `residual` by its mean for each context and each value of `feature[rows]`.

    Rows are sorted by context, and then by unit.

    Returns:
        The standard score, the inner product of predictions and residuals, and the predictions'
        squared norm.
    """
    row_count, column_count = residual.shape
    value, max_value = np.empty_like(rows), 0
    for row in range(row_count):
        value[row] = feature[rows[row]]
        max_value = max(max_value, value[row])
    sums = np.zeros((max_value + 1, column_count), np.float32)
    counts = np.full(max_value + 1, PRIOR_COUNT, np.float32)
    inner_product = variance = squared_norm = 0.0
    context_start = start = 0
    while start < row_count:
        end, unit_product = start, 0.0
        while end < row_count and context[end] == context[start] and unit[end] == unit[start]:
            level, row_product, row_squared_norm = (
                np.uint64(value[end]),
                np.float32(0),
                np.float32(0),
            )
            for column in range(np.uint64(column_count)):
                row_product += sums[level, column] * residual[np.uint64(end), column]
                row_squared_norm += sums[level, column] * sums[level, column]
            weight = np.float32(1) / counts[level]
            unit_product += row_product * weight
            squared_norm += row_squared_norm * weight * weight
            end += 1
        inner_product, variance = inner_product + unit_product, variance + unit_product**2
        for row in range(np.uint64(start), np.uint64(end)):
            level = np.uint64(value[row])
            counts[level] += 1
            for column in range(np.uint64(column_count)):
                sums[level, column] += residual[row, column]
        if end < row_count and context[end] != context[start]:
            for row in range(np.uint64(context_start), np.uint64(end)):
                level = np.uint64(value[row])
                counts[level] = PRIOR_COUNT
                for column in range(np.uint64(column_count)):
                    sums[level, column] = 0
            context_start = end
        start = end
    return inner_product / np.sqrt(variance + 1e-300), inner_product, squared_norm
