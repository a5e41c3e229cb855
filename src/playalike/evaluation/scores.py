"""Cluster-robust inference from per-step scores, whose sum corrects a model's estimate."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from playalike.core.arrays import Floats, Ints, normalize_rows, sum_by_index
from playalike.core.intervals import ALPHA, Estimate, compute_half_width
from playalike.evaluation.inputs import Comparison


@dataclass(frozen=True)
class Statistic:
    """An estimate with a Student t distribution."""

    estimate: float
    standard_error: float
    degrees_of_freedom: float

    def compute_half_width(self, alpha: float = ALPHA) -> float:
        """Return the half width of the two-sided interval at level 1 - `alpha`."""
        return float(compute_half_width(self.standard_error, self.degrees_of_freedom, alpha))

    def compute_interval(self) -> Estimate:
        """Return the 95% interval."""
        half_width = self.compute_half_width()
        return Estimate(
            self.estimate, self.estimate - half_width, self.estimate + half_width, "held-out"
        )

    def compute_p_value(self, tolerance: float = 0.0) -> float:
        """Return the two-sided p-value of the null hypothesis |true value| <= `tolerance`."""
        excess = max(0.0, abs(self.estimate) - tolerance)
        return float(
            2 * special.stdtr(self.degrees_of_freedom, -excess / (self.standard_error + 1e-300))
        )

    def add(self, other: Statistic) -> Statistic:
        """Return the sum with an independent statistic, with Satterthwaite's degrees of freedom."""
        variances = np.array([self.standard_error, other.standard_error]) ** 2
        inverse_degrees_of_freedom = normalize_rows(variances) ** 2 @ [
            1 / self.degrees_of_freedom,
            1 / other.degrees_of_freedom,
        ]
        return Statistic(
            self.estimate + other.estimate,
            float(variances.sum()) ** 0.5,
            1 / max(float(inverse_degrees_of_freedom), 1e-9),
        )


def sum_scores(scores: Floats, cluster: Ints) -> Statistic:
    """Return the sum of `scores`, with a cluster-robust standard error.

    The degrees of freedom are Satterthwaite's, so they are low if a few clusters dominate.
    """
    sums = sum_by_index(cluster, scores)[np.bincount(cluster) > 0]
    if len(sums) < 2:
        return Statistic(float(sums.sum()), abs(float(sums.sum())), 1.0)
    squares = (sums - sums.mean()) ** 2 * len(sums) / (len(sums) - 1)
    concentration = max(float((normalize_rows(squares) ** 2).sum()), 1e-12)
    degrees_of_freedom = np.clip(3 / concentration - 2, 1, len(sums) - 1)
    return Statistic(float(sums.sum()), float(squares.sum()) ** 0.5, float(degrees_of_freedom))


def summarize_gain(
    comparison: Comparison, scores: Floats, one_step_scores: Floats, cluster: Ints
) -> Statistic:
    """Return the direct gain plus the sum of `scores`.

    Each fold's agent is optimized on the other folds' one-step TD errors. So the part of the
    variance of `one_step_scores` that is due to the agents' training noise is counted twice.
    """
    total, one_step = sum_scores(scores, cluster), sum_scores(one_step_scores, cluster)
    variance = total.standard_error**2 + comparison.noise_fraction * one_step.standard_error**2
    return Statistic(
        comparison.direct_gain + total.estimate, variance**0.5, total.degrees_of_freedom
    )
