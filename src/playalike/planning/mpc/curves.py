"""Spline interpolation from M control points, one in each layer of a graph, to H controls."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

import numpy as np
from scipy import interpolate

from playalike.core import validation
from playalike.core.arrays import Floats, Mask, freeze_array
from playalike.core.limits import MAX_HORIZON, MAX_LAYERS

Interpolation = Literal["linear", "bspline", "akima"]
Spacing = Literal["even", "strided"]

_MAX_SPLINE_DEGREE = 3


@dataclass(frozen=True)
class Curve:
    """An interpolation method, and the positions of H = `horizon` steps along M = `layers` layers.

    With even spacing, the first and last steps are at the first and last layers. With strided
    spacing, step h is at h / ceil(H / (M - 1)), which may end before the last layer.
    """

    layers: int
    horizon: int
    interpolation: Interpolation = "linear"
    spacing: Spacing = "even"

    def __post_init__(self) -> None:
        validation.validate_integer("layers", self.layers, 2, MAX_LAYERS)
        validation.validate_integer("horizon", self.horizon, 1, MAX_HORIZON)
        validation.validate_choice("interpolation", self.interpolation, get_args(Interpolation))
        validation.validate_choice("spacing", self.spacing, get_args(Spacing))

    @cached_property
    def weights(self) -> Floats | None:
        """The row-stochastic design matrix Φ, shape (H, M). None for Akima, which is nonlinear."""
        if self.interpolation == "akima":
            return None
        last_layer = self.layers - 1
        degree = 1 if self.interpolation == "linear" else min(_MAX_SPLINE_DEGREE, last_layer)
        knots = np.pad(np.linspace(0, last_layer, self.layers - degree + 1), degree, "edge")
        return freeze_array(
            interpolate.BSpline.design_matrix(self._step_positions, knots, degree).toarray()
        )

    @cached_property
    def active_layers(self) -> Mask:
        """A mask, shape (M,), of the layers that can affect a control."""
        return np.ones(self.layers, bool) if self.weights is None else self.weights.any(axis=0)

    def interpolate_points(self, points: Floats) -> Floats:
        """Interpolate `points`, shape (M, ...), to controls of shape (H, ...)."""
        flat_points = points.reshape(self.layers, -1)
        if self.weights is None:
            interpolator = interpolate.Akima1DInterpolator(
                np.arange(self.layers), flat_points, method="makima"
            )
            controls = interpolator(self._step_positions)
        else:
            controls = self.weights @ flat_points
        return controls.reshape(self.horizon, *points.shape[1:])

    @cached_property
    def _step_positions(self) -> Floats:
        """The position in [0, M - 1] of each step, shape (H,)."""
        steps, segment_count = np.arange(self.horizon), self.layers - 1
        if self.spacing == "strided":
            return steps / -(-self.horizon // segment_count)
        return steps * segment_count / max(1, self.horizon - 1)
