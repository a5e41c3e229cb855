"""A vector-matrix product for small matrices, with the accumulators in SIMD registers.

It is an LLVM intrinsic, because Numba's loops keep the accumulators in memory, which is several
times slower.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from playalike.core.arrays import Floats, jit_compile, jit_compile_inline

_UNROLL_FACTOR = 4
_MAX_TILE_WIDTH = 32
_CACHE_LINE_BYTES = 64


def get_padded_shape(size: int) -> tuple[int, int]:
    """Return the zero-padded shape that `multiply_weighted` requires of a `size`² matrix."""
    tile_width = min(_MAX_TILE_WIDTH, max(_UNROLL_FACTOR, 1 << (size - 1).bit_length()))
    return size + -size % _UNROLL_FACTOR, size + -size % tile_width


@jit_compile
def allocate_aligned_zeros(size: int) -> Floats:
    """Return `size` float64 zeros, aligned to a cache line."""
    buffer = np.zeros(size + _CACHE_LINE_BYTES // 8)
    offset = -np.int64(buffer.ctypes.data) % _CACHE_LINE_BYTES // 8
    return buffer[offset : offset + size]


@jit_compile_inline
def multiply_weighted(
    vector: Floats, weights: Floats, matrix: Floats, out: Floats, threshold: float
) -> bool:
    """Write (`vector` ∘ `weights`) @ `matrix` to `out`.

    Return whether any entry is in (0, `threshold`). `matrix` must be C-contiguous with a shape from
    `get_padded_shape`, and the vectors must be padded to match.
    """
    width = matrix.shape[1]
    if width == 4:
        return _multiply_tile(vector, weights, matrix, out, threshold, 0, 4)
    if width == 8:
        return _multiply_tile(vector, weights, matrix, out, threshold, 0, 8)
    if width == 16:
        return _multiply_tile(vector, weights, matrix, out, threshold, 0, 16)
    has_small_entry = False
    for column in range(0, width, _MAX_TILE_WIDTH):
        has_small_entry |= _multiply_tile(
            vector, weights, matrix, out, threshold, column, _MAX_TILE_WIDTH
        )
    return has_small_entry


def _infer_tile_signature(
    _: Any,
    vector: Any,
    weights: Any,
    matrix: Any,
    out: Any,
    threshold: Any,
    column: Any,
    lane_count: Any,
) -> Any:
    """Type the intrinsic that computes `lane_count` columns of the product, from `column` on."""
    if not isinstance(lane_count, types.IntegerLiteral):
        return None
    return types.boolean(
        vector, weights, matrix, out, threshold, types.intp, lane_count
    ), _emit_tile


def _emit_tile(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    vector, weights, matrix, out = (
        context.make_array(array_type)(context, builder, value)
        for array_type, value in zip(signature.args[:4], arguments, strict=False)
    )
    threshold, column, lane_count = arguments[4], arguments[5], signature.args[6].literal_value
    row_count, width = cgutils.unpack_tuple(builder, matrix.shape)
    tile_type, index_type = ir.VectorType(ir.DoubleType(), lane_count), row_count.type
    zeros, fma_flags = tile_type(None), ["contract"]

    def get_tile_pointer(array: Any, element_index: Any) -> Any:
        return builder.bitcast(builder.gep(array.data, [element_index]), tile_type.as_pointer())

    def broadcast_scalar(scalar: Any) -> Any:
        first_lane = builder.insert_element(zeros, scalar, index_type(0))
        return builder.shuffle_vector(
            first_lane, zeros, ir.VectorType(ir.IntType(32), lane_count)(None)
        )

    # A narrow tile uses several accumulators, to hide the latency of dependent additions.
    accumulators = [
        cgutils.alloca_once_value(builder, zeros)
        for _ in range(min(_UNROLL_FACTOR, _MAX_TILE_WIDTH // lane_count))
    ]
    with cgutils.for_range_slice(builder, index_type(0), row_count, index_type(_UNROLL_FACTOR)) as (
        first_row,
        _,
    ):
        for offset in range(_UNROLL_FACTOR):
            row, accumulator = (
                builder.add(first_row, index_type(offset)),
                accumulators[offset % len(accumulators)],
            )
            factor = builder.fmul(
                *(builder.load(builder.gep(array.data, [row])) for array in (vector, weights))
            )
            entries = builder.load(
                get_tile_pointer(matrix, builder.add(builder.mul(row, width), column)), align=8
            )
            term = builder.fmul(broadcast_scalar(factor), entries, flags=fma_flags)
            builder.store(
                builder.fadd(builder.load(accumulator), term, flags=fma_flags), accumulator
            )

    partial_sums = [builder.load(accumulator) for accumulator in accumulators]
    while len(partial_sums) > 1:
        partial_sums = [*partial_sums[2:], builder.fadd(*partial_sums[:2])]
    builder.store(partial_sums[0], get_tile_pointer(out, column), align=8)
    has_small_entry = builder.and_(
        builder.fcmp_ordered(">", partial_sums[0], zeros),
        builder.fcmp_ordered("<", partial_sums[0], broadcast_scalar(threshold)),
    )
    return cgutils.is_true(builder, builder.bitcast(has_small_entry, ir.IntType(lane_count)))


_multiply_tile = intrinsic(prefer_literal=True)(_infer_tile_signature)
