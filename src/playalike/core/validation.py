"""Argument validation. Each function raises an `InputError` that names the parameter `name`."""

from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from playalike.core.arrays import Floats, Ints, Mask, freeze_array
from playalike.core.errors import InputError


def validate_float_array(
    name: str, value: ArrayLike, shape: tuple[int, ...] | None = None
) -> Floats:
    """Return a C-contiguous float64 copy of `value`, which must have `shape` if that is given."""
    try:
        # `asarray` comes first, because some libraries' tensors reject NumPy's `copy` argument.
        array = np.array(np.asarray(value), dtype=np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not an array of numbers: {error}") from None
    if shape is not None and array.shape != shape:
        raise InputError(f"{name} has shape {array.shape}. Give it shape {shape}.")
    return array


def validate_finite_array(
    name: str, value: ArrayLike, shape: tuple[int, ...] | None = None
) -> Floats:
    """Apply `validate_float_array`, and also reject NaN and infinite entries."""
    array = validate_float_array(name, value, shape)
    if not np.isfinite(array).all():
        index = np.argwhere(~np.isfinite(array))[0].tolist()
        raise InputError(f"{name}{index or ''} is {array[tuple(index)]}; expected a finite number.")
    return array


def validate_mask(
    name: str, value: ArrayLike | None, shape: tuple[int, ...], default: bool
) -> Mask:
    """Return a boolean copy of `value` with `shape`, or a mask full of `default` for None."""
    if value is None:
        return np.full(shape, default)
    array = np.asarray(value)
    if array.shape != shape or (array.dtype != bool and not np.isin(array, (0, 1)).all()):
        raise InputError(
            f"{name} has shape {array.shape} and dtype {array.dtype}; expected a boolean mask of "
            f"shape {shape}, not a list of indices."
        )
    return array.astype(bool)


def encode_labels(name: str, value: ArrayLike, shapes: dict[int, str]) -> tuple[NDArray[Any], Ints]:
    """Return the sorted distinct labels of `value`, and each entry's index into them.

    `shapes` maps each accepted number of dimensions to its description in error messages.
    """
    try:
        array = np.asarray(value)
        labels, codes = np.unique(array, return_inverse=True)
    except TypeError, ValueError:
        raise InputError(
            f"{name} has labels of mixed types; expected only numbers or only strings."
        ) from None
    if array.ndim not in shapes:
        expected = " or ".join(shapes.values())
        raise InputError(f"{name} has shape {array.shape}; expected labels of shape {expected}.")
    if array.dtype.kind == "f" and np.isnan(array).any():
        index = np.argwhere(np.isnan(array))[0].tolist()
        raise InputError(f"{name}{index} is nan; expected a label.")
    return freeze_array(labels), freeze_array(codes.reshape(array.shape))


def validate_choice[Choice: str](name: str, value: Choice, choices: tuple[str, ...]) -> Choice:
    """Return `value`, which must be one of `choices`."""
    if value not in choices:
        expected = " or ".join(f'"{choice}"' for choice in choices)
        raise InputError(f"{name} is {value!r}; expected {expected}.")
    return value


def validate_unit_interval(name: str, value: object) -> float:
    """Return `value` as a float in [0, 1]."""
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise InputError(f"{name} is {value!r}; expected a number from 0 to 1.")
    return float(value)


def validate_non_negative(name: str, value: object) -> float:
    """Return `value` as a finite, non-negative float."""
    if not isinstance(value, Real) or not 0 <= float(value) < np.inf:
        raise InputError(f"{name} is {value!r}; expected a finite number of at least 0.")
    return float(value)


def validate_integer(name: str, value: object, minimum: int, maximum: int | None = None) -> int:
    """Return `value` as an int from `minimum` to `maximum`, inclusive."""
    if not isinstance(value, Integral) or not minimum <= int(value) <= (
        np.inf if maximum is None else maximum
    ):
        bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum:,}"
        raise InputError(f"{name} is {value!r}; expected an integer {bounds}.")
    return int(value)


def validate_symbols(name: str, value: ArrayLike, symbol_count: int) -> Ints:
    """Return `value` as a 1-D int64 array in [0, symbol_count), copying only if necessary."""
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.zeros((0, 0))
    if array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        raise InputError(
            f"{name} has shape {array.shape} and dtype {array.dtype}; "
            "expected one sequence of whole numbers."
        )
    symbols = np.ascontiguousarray(array, np.int64)
    # In the unsigned view, negative symbols also exceed the upper bound.
    if symbols.view(np.uint64).max(initial=0) >= symbol_count:
        index = int(np.argmax(symbols.view(np.uint64) >= symbol_count))
        raise InputError(
            f"{name}[{index}] is {array[index]}. Give symbols from 0 to {symbol_count - 1}."
        )
    return symbols
