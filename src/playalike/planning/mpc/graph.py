"""Tensor graphs, and the probability that their random paths cover a box of controls.

A graph has M layers of N control points of dimension d. A path selects one point in each layer, and
is interpolated to H controls. If controls are convex combinations of points, a path whose points
lie in a box stays in the box. So with q_m the fraction of layer m's points inside, at least one of
n random paths is inside with probability at least 1 - (1 - Π q_m)^n, where the product is over the
active layers.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from playalike.core import validation
from playalike.core.arrays import Floats, Ints, freeze_array
from playalike.core.errors import InputError
from playalike.core.limits import MAX_ENUMERATED_CONTROLS, MAX_GRAPH_POINTS
from playalike.planning.mpc.box import Box
from playalike.planning.mpc.curves import Curve, Interpolation, Spacing

_CONTROL_VALUES_PER_BATCH = 2**18


@dataclass(frozen=True, eq=False)
class Coverage:
    """The probability that at least one of n random paths has all its controls in a box.

    It describes only the proposals, and not which one a planner selects.
    """

    fractions: Floats  # (M,): the fraction of each layer's points with every coordinate in the box
    bound: float | None  # the lower bound, or None if it does not apply
    status: Literal["exact", "lower bound", "does not apply"]
    probability: float | None  # exact, by enumeration, or None if there are too many paths


class TensorGraph:
    """Layers of control points, and a spline that interpolates one point from each layer.

    Args:
        points: (M, N, d), for M layers of N control points.
        horizon: H, the number of controls along a path.
        interpolation: "linear", "bspline", or "akima", which can overshoot the points.
        spacing: "even", or "strided" for step h at h / ceil(H / (M - 1)) along the layers.
    """

    def __init__(
        self,
        points: ArrayLike,
        horizon: int,
        interpolation: Interpolation = "linear",
        spacing: Spacing = "even",
    ) -> None:
        self.points = freeze_array(validation.validate_finite_array("points", points))
        if self.points.ndim != 3 or not self.points.size:
            raise InputError(
                f"points has shape {self.points.shape}. Pass a nonempty array of shape "
                "(layers, points, d)."
            )
        self._curve = Curve(len(self.points), horizon, interpolation, spacing)

    @classmethod
    def on_grid(
        cls,
        low: ArrayLike,
        high: ArrayLike,
        horizon: int,
        layers: int = 3,
        points: int = 16,
        interpolation: Interpolation = "linear",
        spacing: Spacing = "even",
        seed: int = 0,
    ) -> TensorGraph:
        """Sample a graph whose layers are Latin hypercubes on an even grid from `low` to `high`."""
        grid = build_even_grid(Box.from_bounds(low, high), Curve(layers, horizon).layers, points)
        grid = np.random.default_rng(validation.validate_integer("seed", seed, 0)).permuted(
            grid, axis=1
        )
        return cls(grid, horizon, interpolation, spacing)

    @property
    def weights(self) -> Floats | None:
        """Φ, shape (H, M): the weight of each layer in each control. None for an Akima spline."""
        return self._curve.weights

    def controls(self, paths: ArrayLike) -> Floats:
        """Return the controls, shape (n, H, d), of `paths`: point indices of shape (n, M)."""
        point_indices, (layer_count, point_count, _) = np.asarray(paths), self.points.shape
        if (
            point_indices.shape[1:] != (layer_count,)
            or not np.isin(point_indices, np.arange(point_count)).all()
        ):
            raise InputError(
                f"paths has shape {point_indices.shape}; expected shape (n, {layer_count}), with "
                f"indices from 0 to {point_count - 1}. Pass one point index for each layer."
            )
        return interpolate_paths(
            self._curve, self.points, point_indices.T.astype(np.intp)
        ).transpose(2, 0, 1)

    def sample(self, paths: int, seed: int = 0) -> Floats:
        """Return the controls, shape (`paths`, H, d), of uniformly random paths."""
        rng, shape = (
            np.random.default_rng(validation.validate_integer("seed", seed, 0)),
            self.points.shape,
        )
        return self.controls(
            rng.integers(shape[1], size=(validation.validate_integer("paths", paths, 1), shape[0]))
        )

    def coverage(self, low: ArrayLike, high: ArrayLike, paths: int = 1) -> Coverage:
        """Return the probability that any of `paths` random paths stays in a box, and its bound."""
        box, paths = Box.from_bounds(low, high), validation.validate_integer("paths", paths, 0)
        if len(box.low) not in (1, control_size := self.points.shape[2]):
            raise InputError(
                f"low and high have {len(box.low)} coordinates; expected {control_size}. Pass "
                "scalars, or one bound for each coordinate of a control."
            )
        fractions, path_fraction = (
            box.mark_inside(self.points).mean(axis=1),
            self._compute_path_fraction(box),
        )
        probability = (
            None if path_fraction is None else _compute_hit_probability(path_fraction, paths)
        )
        if self.weights is None:
            return Coverage(fractions, None, "does not apply", probability)
        is_active = self._curve.active_layers
        single_path_bound = float(fractions[is_active].prod())
        # If a layer's point is itself a control, a path is inside only if that point is inside.
        is_tight = (self.weights == 1).any(axis=0) | ~is_active | (fractions == 1)
        status: Literal["exact", "lower bound"] = "exact" if is_tight.all() else "lower bound"
        return Coverage(
            fractions, _compute_hit_probability(single_path_bound, paths), status, probability
        )

    def _compute_path_fraction(self, box: Box) -> float | None:
        """Return the fraction of all paths inside `box`, or None if too many to enumerate."""
        _, point_count, control_size = self.points.shape
        is_active, path_size = self._curve.active_layers, self._curve.horizon * control_size
        path_count, batch_size = (
            point_count ** int(is_active.sum()),
            1 + _CONTROL_VALUES_PER_BATCH // path_size,
        )
        if path_count * path_size > MAX_ENUMERATED_CONTROLS:
            return None
        # A path's index has one digit, in base `point_count`, for each active layer.
        strides, inside_count = point_count ** (np.cumsum(is_active) - is_active)[:, None], 0
        for start in range(0, path_count, batch_size):
            point_indices = (
                np.arange(start, min(path_count, start + batch_size)) // strides % point_count
            )
            controls = interpolate_paths(self._curve, self.points, point_indices).transpose(0, 2, 1)
            inside_count += int(box.mark_inside(controls).all(axis=0).sum())
        return inside_count / path_count

    def __repr__(self) -> str:
        (layer_count, point_count, _), curve = self.points.shape, self._curve
        return (
            f"TensorGraph({layer_count} layers of {point_count}, "
            f"{curve.horizon} {curve.interpolation} steps)"
        )


def build_even_grid(box: Box, layer_count: int, point_count: int) -> Floats:
    """Return evenly spaced points, shape (M, N, d), from `box.low` to `box.high` inclusive.

    Permuting axis 1 independently for each layer and coordinate gives Latin hypercubes.
    """
    point_count = validation.validate_integer("points", point_count, 2, MAX_GRAPH_POINTS)
    return np.tile(np.linspace(box.low, box.high, point_count), (layer_count, 1, 1))


def interpolate_paths(curve: Curve, points: Floats, point_indices: Ints) -> Floats:
    """Return controls, shape (H, d, n), for `point_indices`, (M, n), into `points`, (M, N, d)."""
    return curve.interpolate_points(
        points[np.arange(len(points))[:, None], point_indices].transpose(0, 2, 1)
    )


def _compute_hit_probability(probability: float, trial_count: int) -> float:
    """Return 1 - (1 - `probability`)^`trial_count`, without cancellation for small values."""
    return (
        float(trial_count > 0)
        if probability == 1
        else abs(float(np.expm1(trial_count * np.log1p(-probability))))
    )
