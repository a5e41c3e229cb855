"""A bound on the posterior error that results from storing a catalog inexactly.

If every entry of factor t is within a ratio e^±ε_t of the exact one, each likelihood is within
e^±E, with E = Σ ε_t. The posterior is then within tanh(E / 2) in total variation. The bound is
invariant under multiplying both posteriors by a common likelihood, however rare its outcome.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from playalike.core.arrays import Floats, compute_log
from playalike.core.errors import InputError
from playalike.core.validation import validate_symbols
from playalike.inference.hmm.catalog import Catalog, validate_catalog


def posterior_error(exact: Catalog, stored: Catalog, symbols: ArrayLike) -> float:
    """Bound the total variation between the posteriors of two catalogs, given `symbols`.

    The bound holds for any prior, and after any further evidence with the same likelihood under
    both. It excludes floating-point rounding. If the supports of `exact` and `stored` differ, no
    such bound exists, and `InputError` is raised.
    """
    exact, stored = validate_catalog(*exact), validate_catalog(*stored)
    start, transition, emission = map(
        _compute_log_ratios, Catalog._fields, exact, stored, strict=True
    )
    symbols = validate_symbols("symbols", symbols, emission.shape[2])
    # An entry of a factor is e(i) T(i, j), and where that is zero it has no error.
    extremes = np.array([np.nanmin(transition, axis=2), np.nanmax(transition, axis=2)])
    symbol_errors = np.nan_to_num(np.abs(emission + extremes[..., None])).max(axis=(0, 1, 2))
    return math.tanh((np.nanmax(np.abs(start)) + symbol_errors[symbols].sum()) / 2)


def _compute_log_ratios(name: str, exact: Floats | None, stored: Floats | None) -> Floats:
    """Return log(stored / exact), with nan where both are zero."""
    if exact is None or stored is None or exact.shape != stored.shape:
        raise InputError(
            f"{name} is missing or differs in shape; expected one shape in exact and stored."
        )
    if (is_support_mismatch := (exact > 0) != (stored > 0)).any():
        index = tuple(np.argwhere(is_support_mismatch)[0].tolist())
        raise InputError(
            f"{name}{list(index)} is {exact[index]:g} in exact and {stored[index]:g} in stored. "
            "No bound holds if the supports differ. Store an entry as 0 only if it is exactly 0, "
            "and keep every exact 0."
        )
    return compute_log(np.where(exact > 0, stored, np.nan)) - compute_log(exact)
