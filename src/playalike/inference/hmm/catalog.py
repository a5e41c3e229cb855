"""A catalog of H hypotheses, each a hidden Markov model with K hidden states and M symbols."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from playalike.core import validation
from playalike.core.arrays import Floats
from playalike.core.errors import InputError
from playalike.core.limits import MAX_HIDDEN_STATES
from playalike.core.sparse_rows import validate_distributions


class Catalog(NamedTuple):
    """The stacked parameters of H hidden Markov models.

    It unpacks into arguments, as in `log_likelihood(*catalog, symbols)`.
    """

    start: Floats  # (H, K): the distribution of the first event's hidden state
    transition: Floats  # (H, K, K)
    emission: Floats | None  # (H, K, M), or None if `log_emissions` are given instead

    @classmethod
    def joined(cls, catalogs: Iterable[Catalog]) -> Catalog:
        """Concatenate `catalogs` along the hypothesis axis, in order."""
        try:
            start, transition, emission = zip(*catalogs, strict=True)
            joined_emission = (
                None if all(table is None for table in emission) else np.concatenate(emission)
            )
            return cls(np.concatenate(start), np.concatenate(transition), joined_emission)
        except TypeError, ValueError:
            raise InputError(
                "catalogs differ in shape; expected the same numbers of hidden states and symbols."
            ) from None

    def apart(self) -> list[Catalog]:
        """Split the catalog into H catalogs of one hypothesis each."""
        start, transition, emission = self
        return [
            Catalog(start[[h]], transition[[h]], None if emission is None else emission[[h]])
            for h in range(len(start))
        ]

    @property
    def digest(self) -> str:
        """The SHA-256 hash of the tables. It detects changes, but does not authenticate."""
        digest = hashlib.sha256()
        for table in self:
            if table is not None:
                digest.update(repr(np.shape(table)).encode() + np.asarray(table, "<f8").tobytes())
        return digest.hexdigest()


def validate_catalog(
    start: ArrayLike, transition: ArrayLike, emission: ArrayLike | None
) -> Catalog:
    """Check that the shapes agree, and return copies with each distribution renormalized."""
    start_array = validation.validate_finite_array("start", start)
    if start_array.ndim != 2 or not start_array.size:
        raise InputError(
            f"start has shape {start_array.shape}; expected (H, K). "
            "For one hypothesis, pass start[None]."
        )
    validation.validate_integer(
        "The number of hidden states", start_array.shape[1], 1, MAX_HIDDEN_STATES
    )
    valid_transition = validate_distributions(
        "transition", transition, (*start_array.shape, start_array.shape[1])
    )
    if emission is None:
        return Catalog(
            validate_distributions("start", start_array, start_array.shape), valid_transition, None
        )
    symbol_count = max([1, *validation.validate_finite_array("emission", emission).shape[-1:]])
    return Catalog(
        validate_distributions("start", start_array, start_array.shape),
        valid_transition,
        validate_distributions("emission", emission, (*start_array.shape, symbol_count)),
    )


def validate_log_array(name: str, value: ArrayLike, shape: tuple[int, ...]) -> Floats:
    """Return `value` as a float array without nan or +inf. `name` is used in error messages.

    A leading -1 in `shape` matches any length.
    """
    try:
        log_values = np.asarray(value, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not an array of numbers: {error}") from None
    if log_values.shape != tuple(
        log_values.shape[0] if size < 0 and log_values.ndim else size for size in shape
    ):
        expected_shape = str(shape).replace("-1", "n")
        raise InputError(f"{name} has shape {log_values.shape}; expected shape {expected_shape}.")
    if not (log_values < np.inf).all():
        index = np.argwhere(~(log_values < np.inf))[0].tolist()
        raise InputError(
            f"{name}{index} is {log_values[tuple(index)]}; expected a finite number or -inf."
        )
    return log_values
