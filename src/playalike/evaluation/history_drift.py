"""The drift that a Markov model omits when the history weakly predicts the next situation.

A symbol is a triple (situation, intent, next situation). To first order, a policy change shifts the
frequency of each later symbol by its covariance with that symbol's residual. Shifts m at
frequencies p give χ² = Σ m² / p, and drift ≈ sqrt(χ² / 2π).
"""

import numpy as np
from scipy import sparse

from playalike.core.arrays import (
    Floats,
    broadcast_group_means,
    divide_or_zero,
    factorize_columns,
    find_first_indices,
    scale_rows,
    sum_by_index,
)
from playalike.core.intervals import Estimate
from playalike.evaluation.inputs import HeldOutSteps, sum_previous
from playalike.evaluation.scores import Statistic

_MAX_LAG = 4
_GROUP_COUNT = 20
# Added to each symbol's count, to suppress the contribution of rare symbols to χ².
_PSEUDO_COUNT = 10.0
# An observer that conditions on each symbol's context has a larger advantage than frequencies give.
_CONTEXT_FACTOR = 1.25


def add_history_drift(
    modeled_drift: Estimate, steps: HeldOutSteps, change_weight: Floats
) -> Estimate:
    """Return `modeled_drift`, from a Markov model, plus the drift that the history mediates.

    `change_weight`, shape (N,), is `Comparison.change_weight` for the N `steps`.
    """
    chi_square = _estimate_chi_square(steps, change_weight)
    limits = np.array([chi_square.estimate, chi_square.estimate + chi_square.compute_half_width()])
    estimate, high = (_CONTEXT_FACTOR * np.sqrt(limits.clip(min=0) / (2 * np.pi))).tolist()
    # The upper limit covers both orthogonal and parallel components.
    upper_limit = max(float(np.hypot(modeled_drift.high, high)), modeled_drift.estimate + estimate)
    return Estimate(
        float(np.hypot(modeled_drift.estimate, estimate)),
        modeled_drift.low,
        min(1.0, upper_limit),
        "held-out",
    )


def _estimate_chi_square(steps: HeldOutSteps, change_weight: Floats) -> Statistic:
    """Estimate the χ² divergence of one path, with a jackknife standard error.

    The estimate is a U-statistic over disjoint groups of clusters, and so is unbiased.
    """
    rows = np.flatnonzero(steps.next_situation >= 0)
    weight = sum_previous(change_weight, steps.history_length, _MAX_LAG)[rows]
    group = factorize_columns(steps.cluster[rows]) % _GROUP_COUNT
    state_action = factorize_columns(steps.state[rows], steps.action[rows])
    symbol = factorize_columns(
        steps.situation[rows], steps.intent[rows], steps.next_situation[rows]
    )
    counts = sparse.csr_array((np.ones(len(rows)), (state_action, symbol)))
    expected = sparse.csr_array((weight, (group, state_action))) @ scale_rows(
        counts, 1 / counts.sum(axis=1)
    )
    first_row = rows[find_first_indices(symbol)]
    is_visible = steps.is_visible[first_row]
    shifts = (sparse.csr_array((weight, (group, symbol))) - expected).toarray()[:, is_visible]
    symbol_counts, situation = (
        sum_by_index(symbol, None)[is_visible],
        steps.situation[first_row][is_visible],
    )
    # On the event clock, more events of all kinds in a situation are only a change of pace.
    shifts -= symbol_counts * np.array(
        [broadcast_group_means(situation, row / symbol_counts, symbol_counts) for row in shifts]
    )

    episode_count = steps.is_episode_start.sum()
    path_fraction = min(
        1.0, float(divide_or_zero(steps.horizon * episode_count, symbol_counts.sum()))
    )
    products = (
        shifts * (path_fraction * episode_count / (symbol_counts + _PSEUDO_COUNT))
    ) @ shifts.T
    np.fill_diagonal(products, 0)
    group_count = len(products)
    if group_count < 4:
        return Statistic(0.0, 0.0, 1.0)
    jackknife_estimates = (
        (products.sum() - 2 * products.sum(axis=1))
        * group_count**2
        / ((group_count - 1) * (group_count - 2))
    )
    return Statistic(
        float(products.sum() * group_count / (group_count - 1)),
        float(np.sqrt((group_count - 1) * jackknife_estimates.var())),
        group_count - 1,
    )
