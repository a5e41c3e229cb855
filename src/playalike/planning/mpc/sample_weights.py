"""The weights of scored candidates in the planner's Gaussian refit: elite, CEM or MPPI.

A batch has n candidates, each a sequence of H controls of dimension d. The elites are those with
the highest scores. The elite gap, the median elite score minus the lowest, is the unit of the
default temperature and of the movement penalty.
"""

from typing import Literal

import numpy as np

from playalike.core.arrays import Floats, Ints, jit_compile

Fit = Literal["elite", "cem", "mppi"]

# In elite gaps. At this temperature, a single far better candidate outweighs all the others.
_DEFAULT_TEMPERATURE = 2.0
# Only this fraction of the elites, those nearest the best, is averaged. Distant elites may pass an
# obstacle on its other side, and their mean would collide with it.
_NEAREST_ELITE_FRACTION = 0.4


def compute_sample_weights(
    batch: Floats, scores: Floats, fit: Fit, elite_count: int, temperature: float | None
) -> tuple[Floats, Floats]:
    """Return the k selected candidates, shape (H, d, k), and their normalized weights, (k,).

    `batch` has shape (H, d, n), and `scores`, shape (n,), are finite or -inf. All candidates that
    tie with the lowest elite are selected, because breaking ties would move the plan arbitrarily.
    """
    indices: Ints = np.flatnonzero(scores > -np.inf)
    selected_scores = scores[indices]
    threshold, elite_gap = _compute_elite_statistics(selected_scores, elite_count)
    if fit != "mppi":
        indices, selected_scores = (
            indices[selected_scores >= threshold],
            selected_scores[selected_scores >= threshold],
        )
    scale = _DEFAULT_TEMPERATURE * elite_gap if temperature is None else temperature
    with np.errstate(over="ignore"):
        scaled_costs = (selected_scores.max() - selected_scores) / max(scale, 1e-300)
    weights = np.ones(len(selected_scores)) if fit == "cem" else np.exp(-scaled_costs)
    candidates = batch.take(indices, axis=-1)
    if fit == "elite":
        square_distances = (
            (candidates - candidates[..., np.argmax(selected_scores), None]) ** 2
        ).sum(axis=(0, 1))
        weights *= (
            square_distances
            <= np.sort(square_distances)[int(_NEAREST_ELITE_FRACTION * len(square_distances))]
        )
    return candidates, weights / weights.sum()


def add_movement_penalty(
    scores: Floats, square_distances: Floats, elite_count: int, commitment: float
) -> Floats:
    """Penalize `scores` by `commitment` elite gaps per unit of square distance from the plan.

    Without this, a receding-horizon optimizer can postpone a costly first action at every step.
    """
    return (
        scores
        - commitment
        * _compute_elite_statistics(scores[scores > -np.inf], elite_count)[1]
        * square_distances
    )


@jit_compile
def compute_mean_square_distances(batch: Floats, plan: Floats, axis_scales: Floats) -> Floats:
    """Return each candidate's mean square distance from `plan`, shape (n,).

    `plan`, shape (h, d), is compared with the first h steps of `batch`, shape (H, d, n).
    Differences are multiplied by `axis_scales`, shape (d,).
    """
    square_distances = np.zeros(batch.shape[2])
    for step in range(plan.shape[0]):
        for axis in range(plan.shape[1]):
            controls, plan_control, scale = batch[step, axis], plan[step, axis], axis_scales[axis]
            for index in range(len(square_distances)):
                square_distances[index] += ((controls[index] - plan_control) * scale) ** 2
    return square_distances / plan.size


def _compute_elite_statistics(scores: Floats, elite_count: int) -> tuple[float, float]:
    """Return the lowest elite score, and the elite gap, which is robust to outliers."""
    elite_scores = np.sort(scores)[-elite_count:]
    return float(elite_scores[0]), float(
        elite_scores[(len(elite_scores) - 1) // 2] - elite_scores[0]
    )
