"""Validation of row-stochastic matrices. One compiled pass checks, normalizes and copies rows."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from playalike.core import validation
from playalike.core.arrays import (
    Floats,
    Ints,
    Mask,
    Sparse,
    freeze_array,
    jit_compile,
    view_unsigned,
)
from playalike.core.errors import InputError
from playalike.core.parallel import run_over_ranges

# The error that one entry, rounded to six digits or stored as float32, can add to a row sum.
_TOLERANCE_PER_ENTRY = 1e-6


def convert_transition_table(transitions: ArrayLike | Sparse) -> Sparse:
    """Return `transitions`, shape (S, A, S) or (S*A, S), as a CSR matrix of shape (S*A, S).

    The rows are not validated, and the result may share memory with a sparse input.
    """
    table: Sparse = transitions
    if not sparse.issparse(table):
        table = validation.validate_finite_array("transitions", table)
    shape = table.shape
    if table.ndim == 3 and shape[0] == shape[2] > 0:
        table = table.reshape((-1, shape[2]))
    if table.ndim != 2 or 0 in shape or table.shape[0] % table.shape[1]:
        raise InputError(
            f"transitions has shape {shape}; expected shape (S, A, S), or a sparse matrix "
            "of shape (S*A, S) with row s*A + a."
        )
    return sparse.csr_array(table, dtype=np.float64)


def validate_transition_rows(table: Sparse, is_required: Mask) -> Sparse:
    """Apply `validate_sparse_rows` to shape (S*A, S). Errors name the state and the action."""
    action_count = table.shape[0] // table.shape[1]
    template = "transitions: the row of state {}, action {}"
    return validate_sparse_rows(
        table, is_required, lambda row: template.format(*divmod(row, action_count))
    )


def validate_sparse_rows(
    table: Sparse, is_required: Mask, describe_row: Callable[[int], str]
) -> Sparse:
    """Check that the rows of the CSR `table` in `is_required` are probability distributions.

    Return a copy in which those rows are normalized and the others are empty. `describe_row` maps
    a row index to its location in an error message.
    """
    index_dtype = np.int32 if max(table.nnz, *table.shape) < 2**31 else np.int64
    csr_arrays = (
        table.indptr.astype(index_dtype),
        table.indices.astype(index_dtype, copy=False),
        table.data,
    )
    columns, data, has_zeros = _validate_csr(*csr_arrays, table.shape[1], is_required, describe_row)
    result = sparse.csr_array((data, columns, csr_arrays[0]), shape=table.shape)
    if has_zeros:
        result.eliminate_zeros()
    # Sorting the indices costs more than a solve. SciPy sorts them on demand, in place, so the
    # data of an unsorted matrix must stay writable.
    if result.has_canonical_format:
        freeze_array(result.data)
    return result


def validate_dense_rows(
    table: Floats, is_required: Mask, describe_row: Callable[[int], str]
) -> Floats:
    """Validate a dense 2-D `table` like `validate_sparse_rows`. Unrequired rows become zero."""
    row_count, width = table.shape
    index_dtype = np.int32 if table.size < 2**31 else np.int64
    indptr, columns = (
        width * np.arange(row_count + 1, dtype=index_dtype),
        np.arange(width, dtype=index_dtype),
    )
    data = _validate_csr(
        indptr, np.tile(columns, row_count), table.ravel(), width, is_required, describe_row
    )[1]
    return data.reshape(table.shape)


def validate_distributions(
    name: str, value: ArrayLike, shape: tuple[int, ...] | None = None
) -> Floats:
    """Return a normalized, read-only copy of `value`, whose last axis must hold distributions."""
    table = validation.validate_finite_array(name, value, shape)
    if not table.ndim or not table.shape[-1]:
        raise InputError(
            f"{name} has shape {table.shape}; expected distributions along a non-empty last axis."
        )
    rows = table.reshape(-1, table.shape[-1])

    def describe_row(row: int) -> str:
        return f"{name}{[int(index) for index in np.unravel_index(row, table.shape[:-1])] or ''}"

    return freeze_array(
        validate_dense_rows(rows, np.ones(len(rows), bool), describe_row).reshape(table.shape)
    )


def _validate_csr(
    indptr: Ints,
    columns: Ints,
    data: Floats,
    width: int,
    is_required: Mask,
    describe_row: Callable[[int], str],
) -> tuple[Ints, Floats, bool]:
    """Return copies of `columns` and the normalized `data`, and whether any entry is zero."""
    copies = np.empty_like(columns), np.empty_like(data)
    inputs = (
        freeze_array(array.view()) for array in (view_unsigned(indptr), columns, data, is_required)
    )
    results = run_over_ranges(
        _copy_normalized_rows, len(is_required), len(data), *inputs, width, *copies
    )
    for row, _ in results:
        if row >= 0:
            entries = slice(indptr[row], indptr[row + 1])
            raise InputError(
                f"{describe_row(row)} {_describe_row_error(columns[entries], data[entries], width)}"
            )
    return *copies, any(has_zeros for _, has_zeros in results)


def _describe_row_error(columns: Ints, values: Floats, width: int) -> str:
    for column, value in zip(columns, values, strict=True):
        if not 0 <= column < width:
            return f"has the column index {column}; expected an index from 0 to {width - 1}."
        if not value >= 0:
            description = f"holds {value:g} at index {column}"
            return f"{description}; expected a probability from 0 to 1."
    return f"sums to {values.sum():.7g}; expected 1. Normalize it, or correct its entries."


@jit_compile
def _copy_normalized_rows(
    start: int,
    stop: int,
    indptr: Ints,
    columns: Ints,
    data: Floats,
    is_required: Mask,
    width: int,
    out_columns: Ints,
    out_data: Floats,
) -> tuple[int, bool]:
    """Return the first invalid row in [start, stop) or -1, and whether the copy has a zero."""
    has_zeros = False
    for row in range(start, stop):
        begin, end = indptr[row], indptr[row + 1]
        if not is_required[row]:
            out_columns[begin:end], out_data[begin:end] = 0, 0
            has_zeros |= end > begin
            continue
        total, is_valid = 0.0, True
        for entry in range(begin, end):
            value, column = data[entry], columns[entry]
            total += value
            is_valid &= (value >= 0) & (column >= 0) & (column < width)
            has_zeros |= value == 0
        if not (
            is_valid and abs(total - 1) <= _TOLERANCE_PER_ENTRY * min(max(end - begin, 10), 1000)
        ):
            return row, has_zeros
        for entry in range(begin, end):
            out_columns[entry], out_data[entry] = columns[entry], data[entry] / total
    return -1, has_zeros
