"""Antithetic Gaussian proposals around a plan, with white or time-correlated noise.

A batch has n candidates, each a sequence of H controls of dimension d.
"""

import math

import numpy as np
from scipy import special

from playalike.core.arrays import Floats, jit_compile
from playalike.planning.mpc.box import Box

_MAX_KNOTS, _STEPS_PER_KNOT = 10, 4
# The scales multiply the standard deviation. Two thirds of the smooth proposals use the maximum, to
# escape local optima. The rest decay geometrically to the minimum, to refine the plan.
_MAX_SCALE, _MIN_SCALE, _MAX_SCALE_FRACTION = 4.0, 1 / 16, 2 / 3
# Inverse transform sampling from a 12-bit table is five times faster than exact normal sampling.
_NORMAL_QUANTILES = special.ndtri((np.arange(2**12) + 0.5) / 2**12)


def fill_antithetic_samples(
    mean: Floats,
    standard_deviation: Floats,
    box: Box,
    batch: Floats,
    candidate_slice: slice,
    rng: np.random.Generator,
    smooth: bool,
) -> None:
    """Fill `candidate_slice` of `batch`, shape (H, d, n), with samples that are clipped to `box`.

    `mean` and `standard_deviation` have shape (H, d). Antithetic pairs reduce the variance of the
    refit. With `smooth`, the noise is interpolated between a few knots, and its scale varies.
    """
    horizon, control_size = mean.shape
    knot_count = min(_MAX_KNOTS, 1 - -horizon // _STEPS_PER_KNOT) if smooth else horizon
    shape = (knot_count, control_size, -(-(candidate_slice.stop - candidate_slice.start) // 2))
    quantile_indices = rng.bit_generator.random_raw(-(-math.prod(shape) // 4)).view(np.uint16) >> 4
    noise = _NORMAL_QUANTILES.take(quantile_indices[: math.prod(shape)]).reshape(shape)
    _write_antithetic_pairs(
        mean,
        standard_deviation,
        box.low,
        box.high,
        noise,
        smooth,
        batch,
        candidate_slice.start,
        candidate_slice.stop,
    )


@jit_compile
def _write_antithetic_pairs(
    mean: Floats,
    standard_deviation: Floats,
    low: Floats,
    high: Floats,
    noise: Floats,
    is_multiscale: bool,
    batch: Floats,
    start: int,
    stop: int,
) -> None:
    """Write `mean` ± scaled noise to `batch[..., start:stop]`, in one pass.

    `noise` has shape (knot_count, d, pair_count), and is interpolated linearly over time.
    """
    knot_count, control_size, pair_count = noise.shape
    scales = np.full(pair_count, _MAX_SCALE if is_multiscale else 1.0)
    max_scale_count = int(_MAX_SCALE_FRACTION * pair_count + 1)
    for pair in range(max_scale_count, pair_count * is_multiscale):
        scales[pair] *= (_MIN_SCALE / _MAX_SCALE) ** (
            (pair - max_scale_count + 1) / (pair_count - max_scale_count)
        )
    offsets = np.empty(pair_count)
    for step in range(len(mean)):
        position = step * (knot_count - 1) / max(1, len(mean) - 1)
        knot, fraction = int(position), position % 1
        for axis in range(control_size):
            left_noise, right_noise = noise[knot, axis], noise[min(knot + 1, knot_count - 1), axis]
            center, sigma, minimum, maximum = (
                mean[step, axis],
                standard_deviation[step, axis],
                low[axis],
                high[axis],
            )
            samples, antithetic_samples = (
                batch[step, axis, start:],
                batch[step, axis, start + pair_count :],
            )
            for pair in range(pair_count):
                offsets[pair] = (
                    sigma
                    * scales[pair]
                    * ((1 - fraction) * left_noise[pair] + fraction * right_noise[pair])
                )
                samples[pair] = min(max(center + offsets[pair], minimum), maximum)
            for pair in range(stop - start - pair_count):
                antithetic_samples[pair] = min(max(center - offsets[pair], minimum), maximum)
