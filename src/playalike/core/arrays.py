"""Array type aliases, Numba decorators, and array utilities for grouping and factorization."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from playalike.core import compilation

type Floats = NDArray[np.floating[Any]]
type Ints = NDArray[np.integer[Any]]
type Mask = NDArray[np.bool_]
type Sparse = Any  # scipy.sparse.csr_array, which has no type stubs
type _Kernel = Callable[..., Any]


def jit_compile[F: _Kernel](function: F) -> F:
    """Compile a kernel with Numba on first use, and cache it. The kernel releases the GIL."""
    return _build_kernel(function, {"reassoc", "contract"})


def jit_compile_in_order[F: _Kernel](function: F) -> F:
    """Compile without reassociation. For short gathered sums, scalar code is faster than SIMD."""
    return _build_kernel(function, {"contract"})


def jit_compile_helper[F: _Kernel](function: F) -> F:
    """Compile without reference counting of arrays. `function` must not allocate."""
    return _build_kernel(function, {"reassoc", "contract"}, _nrt=False)


def jit_compile_inline[F: _Kernel](function: F) -> F:
    """Compile like `jit_compile_helper`, but inlined into callers and without reassociation."""
    return _build_kernel(function, {"contract"}, forceinline=True, _nrt=False)


def _build_kernel[F: _Kernel](function: F, fastmath: set[str], **options: bool) -> F:
    import numba  # Slow to import, and the agent runtime does not need it.

    compilation.register_compile_listener()
    kernel = numba.njit(fastmath=fastmath, nogil=True, error_model="numpy", **options)(function)
    with suppress(RuntimeError):  # Without a writable cache directory, each process compiles.
        kernel.enable_caching()
    return cast(F, kernel)


def freeze_array[Array: NDArray[Any]](array: Array) -> Array:
    """Make `array` read-only in place, and return it. Do not pass a user's array."""
    array.flags.writeable = False
    return array


def view_unsigned(indices: Ints) -> Ints:
    """Return an unsigned view of `indices`, so that kernels skip negative-index wraparound."""
    return indices.view(indices.dtype.str.replace("i", "u"))


class CsrRows(NamedTuple):
    """The arrays of a CSR matrix, in a form that kernels accept."""

    bounds: Ints  # (row_count + 1,): SciPy's `indptr`
    column: Ints  # (nnz,): SciPy's `indices`
    weight: Floats  # (nnz,): SciPy's `data`

    @classmethod
    def from_sparse(cls, matrix: Sparse) -> CsrRows:
        """Return views of `matrix`. `weight` is always read-only, so kernels compile only once."""
        return cls(
            view_unsigned(matrix.indptr),
            view_unsigned(matrix.indices),
            freeze_array(matrix.data.view()),
        )


def divide_or_zero(numerator: Any, denominator: Any) -> Floats:
    """Divide elementwise with broadcasting. The result is 0 where `denominator` is 0."""
    out = np.zeros(np.broadcast_shapes(np.shape(numerator), np.shape(denominator)))
    return np.divide(numerator, denominator, out=out, where=np.asarray(denominator) != 0)


def compute_log(probabilities: Floats) -> Floats:
    """Return the natural logarithm, with -inf and no warning for 0."""
    with np.errstate(divide="ignore"):
        return np.log(probabilities)


def normalize_rows(weights: Floats) -> Floats:
    """Scale `weights` to sum to 1 along the last axis. All-zero rows remain zero."""
    return divide_or_zero(weights, weights.sum(axis=-1, keepdims=True))


def sum_by_index(index: Ints, weights: Any, size: int = 0) -> Floats:
    """Sum `weights` by `index` into at least `size` bins. If `weights` is None, count instead."""
    return np.bincount(index, weights, size).astype(np.float64, copy=False)


def broadcast_group_means(
    group: Ints, values: Floats, weights: Floats | Mask | None = None
) -> Floats:
    """Replace each of `values` by the weighted mean of its `group`. All have shape (n,)."""
    sums = sum_by_index(group, values if weights is None else values * weights)
    return divide_or_zero(sums, sum_by_index(group, weights))[group]


def broadcast_group_sums(group: Ints | None, table: NDArray[Any]) -> Floats:
    """Replace each row of `table`, shape (n, ...), by the sum over its `group`, shape (n,).

    If `group` is None, return `table` itself.
    """
    if group is None:
        return table
    sums = np.zeros((group.max() + 1, *table.shape[1:]))
    np.add.at(sums, group, table)
    return sums[group]


def compute_run_offsets(is_run_start: Mask) -> Ints:
    """Return each item's zero-based index within its run. `is_run_start[0]` must be true."""
    return np.arange(len(is_run_start)) - np.flatnonzero(is_run_start)[np.cumsum(is_run_start) - 1]


def select_varying_rows(codes: Ints) -> list[int]:
    """Return the indices of the non-constant rows of `codes`. Each row's codes must start at 0."""
    return [index for index, row in enumerate(codes) if row.any()]


def factorize_columns(*codes: Ints) -> Ints:
    """Encode the distinct tuples of non-negative `codes` as 0, 1, ..., in lexicographic order.

    Each argument and the result have shape (n,).
    """
    key = np.zeros(len(codes[0]), np.int64)
    for column in codes:
        radix = int(column.max(initial=0)) + 1
        if int(key.max(initial=0)) * radix >= 2**62:
            key = _compute_dense_ranks(key)
        key = key * radix + column
    return _compute_dense_ranks(key)


def _compute_dense_ranks(key: Ints) -> NDArray[np.int64]:
    if key.max(initial=0) > 4 * len(key):
        return np.unique(key, return_inverse=True)[1]
    return (np.cumsum(np.bincount(key) > 0) - 1)[key]


def find_first_indices(codes: Ints) -> Ints:
    """Return the first index of each code from 0 to max(codes), or len(codes) if it is absent."""
    first_indices = np.full(int(codes.max(initial=-1)) + 1, len(codes))
    np.minimum.at(first_indices, codes, np.arange(len(codes)))
    return first_indices


def scale_rows(matrix: Sparse, factors: Floats) -> Sparse:
    """Return a copy of the CSR `matrix` with row i multiplied by `factors[i]`."""
    scaled = matrix.copy()
    scaled.data *= np.repeat(factors, np.diff(matrix.indptr))
    return scaled
