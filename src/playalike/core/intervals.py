"""Point estimates with 95% confidence intervals: cluster-robust Student t, and betting-based."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import scipy  # Its submodules load lazily.

from playalike.core.arrays import Floats, Ints

Basis = Literal["exact", "sampled", "held-out", "audited"]

ALPHA = 0.05
_BET_FRACTIONS = 0.95 * 0.5 ** np.arange(10)


@dataclass(frozen=True)
class Estimate:
    """A point estimate, its two-sided 95% confidence interval, and how it was obtained."""

    estimate: float
    low: float
    high: float
    basis: Basis

    @classmethod
    def exact(cls, value: float) -> Estimate:
        """Return a zero-width estimate, for a `value` that is exact in a model up to rounding."""
        return cls(float(value), float(value), float(value), "exact")

    def scale_by(self, factor: float) -> Estimate:
        """Multiply the estimate and its interval by a non-negative `factor`."""
        return Estimate(factor * self.estimate, factor * self.low, factor * self.high, self.basis)

    def __float__(self) -> float:
        return self.estimate

    def __str__(self) -> str:
        if self.basis == "exact":
            return f"{format_number(self.estimate)} (exact)"
        interval = f"{format_number(self.low)} to {format_number(self.high)}"
        return f"{format_number(self.estimate)} (95%: {interval}, {self.basis})"


def select_largest(*estimates: Estimate) -> Estimate:
    """Return the fieldwise maximum of `estimates`, with the basis of the first."""
    estimate, low, high = np.max(
        [(item.estimate, item.low, item.high) for item in estimates], axis=0
    ).tolist()
    return Estimate(estimate, low, high, estimates[0].basis)


def format_number(value: float) -> str:
    """Format `value` to three significant digits, or as an integer from magnitude 1,000 up."""
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"


def format_p_value(p_value: float) -> str:
    """Format `p_value`. Below 1e-4 only a bound is shown: tail approximations are inaccurate."""
    return "<0.0001" if p_value < 1e-4 else f"{p_value:.2g}"


def compute_half_width(standard_error: Any, degrees_of_freedom: float, alpha: float = ALPHA) -> Any:
    """Return the half width of a two-sided Student t interval at level 1 - `alpha`, elementwise."""
    return scipy.special.stdtrit(degrees_of_freedom, 1 - alpha / 2) * standard_error


def estimate_clustered_mean(values: Floats, clusters: Ints, basis: Basis) -> Estimate:
    """Return the mean of `values`, shape (n,), with a cluster-robust Student t interval.

    `clusters`, shape (n,), holds cluster indices. Only different clusters must be independent.
    With fewer than two clusters, the interval is unbounded.
    """
    mean, cluster_count = float(values.mean()), int(np.count_nonzero(np.bincount(clusters)))
    if cluster_count < 2:
        return Estimate(mean, -np.inf, np.inf, basis)
    standard_error = np.linalg.norm(np.bincount(clusters, values - mean)) / len(values)
    standard_error *= np.sqrt(cluster_count / (cluster_count - 1))
    half_width = float(compute_half_width(standard_error, cluster_count - 1))
    return Estimate(mean, mean - half_width, mean + half_width, basis)


def estimate_bounded_mean(values: Floats, counts: Floats, alpha: float = ALPHA) -> Estimate:
    """Return the mean of independent samples in [0, 1], with a betting confidence interval.

    `values[i]` was sampled `counts[i]` times. A mean is rejected when the wealth from betting
    against it, averaged over fixed bet fractions, reaches 2 / `alpha`. By Ville's inequality, the
    coverage is at least 1 - `alpha` at any sample size.
    """
    low, high = (
        _compute_lower_bound(values, counts, alpha / 2),
        1 - _compute_lower_bound(1 - values, counts, alpha / 2),
    )
    return Estimate(float(np.average(values, weights=counts)), low, high, "sampled")


def compute_log_growth(values: Floats, null_mean: float) -> Floats:
    """Return the log returns of bets that the mean of non-negative `values` exceeds `null_mean`.

    The result has shape (bet_fraction_count, len(values)).
    """
    return np.log1p(np.outer(_BET_FRACTIONS, values / null_mean - 1))


def compute_log_wealth(log_growth: Floats) -> Floats:
    """Return the log wealth from an initial wealth of 1, split evenly over the bet fractions.

    `log_growth` holds cumulative log returns, with the bet fractions on axis 0.
    """
    return scipy.special.logsumexp(log_growth, axis=0) - np.log(len(_BET_FRACTIONS))


def _compute_lower_bound(values: Floats, counts: Floats, alpha: float) -> float:
    """Return the one-sided lower confidence bound: the null mean with a wealth of 1 / `alpha`."""

    def compute_excess_log_wealth(null_mean: float) -> float:
        return float(
            compute_log_wealth(compute_log_growth(values, null_mean) @ counts) + np.log(alpha)
        )

    mean = float(np.average(values, weights=counts))
    bracket_low = mean * 1e-6
    if mean <= 0 or compute_excess_log_wealth(bracket_low) <= 0:
        return 0.0
    return float(scipy.optimize.brentq(compute_excess_log_wealth, bracket_low, mean, xtol=1e-10))
