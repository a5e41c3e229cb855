"""Box constraints on a control of dimension d."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from playalike.core import validation
from playalike.core.arrays import Floats, Mask, freeze_array
from playalike.core.errors import InputError

# Interpolating between two points on a face of the box may round to a point just outside it.
_RELATIVE_TOLERANCE = 1e-14


@dataclass(frozen=True, eq=False)
class Box:
    """Finite, inclusive lower and upper bounds, each of shape (d,)."""

    low: Floats
    high: Floats

    @classmethod
    def from_bounds(cls, low: ArrayLike, high: ArrayLike) -> Box:
        """Validate `low` and `high`. A scalar is broadcast to every coordinate."""
        low, high = (
            validation.validate_finite_array("low", low),
            validation.validate_finite_array("high", high),
        )
        shapes = {low.shape, high.shape} - {()} or {(1,)}
        shape = shapes.pop()
        if shapes or len(shape) > 1 or shape == (0,):
            raise InputError(
                f"low has shape {low.shape} and high has shape {high.shape}; expected scalars or "
                "the same shape (d,). Pass one bound for each coordinate of a control."
            )
        low, high = np.full(shape, low), np.full(shape, high)
        if (low > high).any():
            index = int(np.argmax(low > high))
            raise InputError(
                f"low[{index}] is {low[index]:g}, above high[{index}], which is {high[index]:g}. "
                "Swap the two bounds."
            )
        return cls(freeze_array(low), freeze_array(high))

    @property
    def center(self) -> Floats:
        """The midpoint, shape (d,)."""
        return self.low / 2 + self.high / 2

    @property
    def radius(self) -> Floats:
        """The half-width along each coordinate, shape (d,)."""
        return self.high / 2 - self.low / 2

    def mark_inside(self, points: Floats) -> Mask:
        """Return a mask of the `points`, shape (..., d), whose coordinates are all in bounds."""
        tolerance = _RELATIVE_TOLERANCE * np.maximum(np.abs(self.low), np.abs(self.high))
        return np.all((points >= self.low - tolerance) & (points <= self.high + tolerance), axis=-1)
