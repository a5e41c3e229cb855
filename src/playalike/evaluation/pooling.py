"""A random-effects correction from the gain pooled over all players to the target player's gain.

Each player's steps give an estimate of that player's gain. The gains are modeled as normal with
standard deviation τ, and the posterior is integrated over τ. With few players τ is weakly
identified, so its prior matters: it is heavy-tailed, with a scale that is a small fraction of the
total absolute advantage of the policy change.
"""

import numpy as np
from scipy import special

from playalike.core.arrays import Floats, normalize_rows, sum_by_index
from playalike.evaluation.inputs import Comparison, HeldOutSteps
from playalike.evaluation.scores import Statistic, sum_scores

# The half-t prior of τ: its scale, as a fraction of the sum of |change_weight × advantage|, and
# its degrees of freedom.
_PRIOR_SCALE, _PRIOR_DEGREES_OF_FREEDOM = 0.06, 2.0
_TAU_GRID = np.geomspace(1e-2, 1e3, 80)


def estimate_player_effect(
    steps: HeldOutSteps, comparison: Comparison, scores: Floats
) -> Statistic:
    """Return the target player's correction to the sum of (N,) `scores`, with its added error."""
    weight, target_player = comparison.change_weight, steps.player[np.argmax(steps.is_target)]
    weight_fractions, sampling_variance = (
        normalize_rows(sum_by_index(steps.player, abs(weight))),
        sum_scores(scores, steps.cluster).standard_error ** 2,
    )
    scale = _PRIOR_SCALE * float(np.abs(weight * comparison.clone.advantage).sum())
    is_other = (weight_fractions > 1e-12) & (np.arange(len(weight_fractions)) != target_player)
    if not (is_other.any() and scale > 0 and sampling_variance > 0):
        return Statistic(0.0, 0.0, np.inf)
    # In units of `scale`. A target player with no changed step gets a very large variance.
    divisor = scale * weight_fractions.clip(min=1e-12)
    estimates = sum_by_index(steps.player, scores) / divisor
    variances = (
        sampling_variance
        * normalize_rows(sum_by_index(steps.player, weight**2)).clip(min=1e-12)
        / divisor**2
    )
    is_used = is_other | (np.arange(len(weight_fractions)) == target_player)
    posterior = _compute_posterior(estimates[is_used], variances[is_used])

    target_fraction, other_fractions = (
        weight_fractions[target_player],
        normalize_rows(weight_fractions[is_other]),
    )
    difference = estimates[target_player] - other_fractions @ estimates[is_other]
    target_variance, other_variance = (
        variances[target_player],
        other_fractions**2 @ variances[is_other],
    )
    effect_variance = _TAU_GRID**2 * (1 + other_fractions @ other_fractions)
    # The best linear predictor moves toward the target player's estimate, never away from it.
    covariance = (
        (1 - target_fraction) * (other_variance + effect_variance)
        - target_fraction * target_variance
    ).clip(min=0)
    slope = covariance / (target_variance + other_variance + effect_variance)
    shifts, shift = slope * difference, float(posterior @ slope * difference)
    added_variance = posterior @ (
        (1 - target_fraction) ** 2 * effect_variance - slope * covariance + (shifts - shift) ** 2
    )
    return Statistic(scale * shift, scale * float(max(0, added_variance)) ** 0.5, np.inf)


def _compute_posterior(estimates: Floats, variances: Floats) -> Floats:
    """Return the posterior of τ on the logarithmic grid, with a flat prior on the mean."""
    precision = 1 / (_TAU_GRID[:, None] ** 2 + variances)
    mean = precision @ estimates / precision.sum(axis=1)
    deviance = (precision * (estimates - mean[:, None]) ** 2 - np.log(precision)).sum(axis=1)
    degrees = _PRIOR_DEGREES_OF_FREEDOM
    log_prior = np.log(_TAU_GRID) - (degrees + 1) / 2 * np.log1p(_TAU_GRID**2 / degrees)
    return special.softmax(log_prior - (deviance + np.log(precision.sum(axis=1))) / 2)
