"""Compiled kernels for the forward recursion of a hidden Markov model: a ← (a ∘ e_t) T.

T is the (K, K) transition matrix, and e_t the likelihood of event t in each hidden state. With T
transposed and the events reversed, the same kernel computes the backward recursion.

While every nonzero entry of a is within a factor `MIN_LINEAR_VALUE` of the largest, the entries
share one scale factor, and a step is one vector-matrix product in linear space. Otherwise the step
is taken in log space, so a state with relative probability e^-2000 does not underflow, and a later
event can make it dominant again. Zeros are exact in both representations.
"""

import math
from typing import NamedTuple

import numpy as np

from playalike.core.arrays import (
    Floats,
    Ints,
    jit_compile_helper,
    jit_compile_in_order,
    jit_compile_inline,
)
from playalike.inference.hmm.simd import allocate_aligned_zeros, multiply_weighted

MIN_LINEAR_VALUE = 1e-70
# Smaller nonzero factors are clipped to this, so that products never underflow. The clipping
# affects only results below `MIN_LINEAR_VALUE`, which are recomputed in log space.
MIN_FACTOR = 1e-110
_LOG_MIN_LINEAR_VALUE, _LOG_MIN_FACTOR = math.log(MIN_LINEAR_VALUE), math.log(MIN_FACTOR)
_NEGLIGIBLE_LOG_RATIO = -40.0  # a term this far below the largest is below float64 precision


class TransitionTables(NamedTuple):
    """The transition matrices of H hypotheses: T at index 0, and its transpose at index 1."""

    probability: Floats  # (2, H, K, K), zero-padded to `get_padded_shape`
    log: Floats  # (2, H, K, K)


class EmissionTables(NamedTuple):
    """The likelihoods of R distinct events in each hidden state, divided by e^`shift`."""

    probability: Floats  # (R, H, K), zero-padded on the last axis
    log: Floats  # (R, H, K)
    shift: Floats  # (R, H): integer-valued, so that their sums are exact


@jit_compile_in_order
def run_sweeps(
    first_index: int,
    stop_index: int,
    transitions: TransitionTables,
    emissions: EmissionTables,
    events: Ints,
    tasks: Ints,
    vectors: Floats,
    trace: Floats,
) -> None:
    """Run the recursion for the tasks [`first_index`, `stop_index`), updating `vectors` in place.

    A row of `tasks` is (is_backward, hypothesis, first event, stop event), and the same row of
    `vectors` is its (K,) log vector. A non-empty `trace`, shape (direction_count, H, n, K),
    receives the unnormalized vector before each event's emission, in the encoding of
    `encode_probability`.
    """
    state_count, padded_width = vectors.shape[1], transitions.probability.shape[3]
    scratch, ones = (
        allocate_aligned_zeros(2 * padded_width).reshape((2, padded_width)),
        np.ones(padded_width),
    )
    for task in range(first_index, stop_index):
        is_backward, hypothesis, begin, end = tasks[task]
        event, stop, stride = (end - 1, begin - 1, -1) if is_backward else (begin, end, 1)
        matrix, log_matrix = (
            transitions.probability[is_backward, hypothesis],
            transitions.log[is_backward, hypothesis],
        )
        trace_rows = trace[is_backward, hypothesis] if trace.size else np.empty((0, state_count))
        log_vector, log_scale = vectors[task], 0.0
        while event != stop:
            maximum, needs_log_space = _subtract_maximum(log_vector)
            log_scale += maximum
            if not needs_log_space:
                for state in range(state_count):
                    scratch[0, state] = math.exp(log_vector[state])
                event, log_scale_change = _run_linear_steps(
                    matrix,
                    emissions,
                    hypothesis,
                    events,
                    event,
                    stop,
                    stride,
                    scratch,
                    log_vector,
                    trace_rows,
                )
                log_scale += log_scale_change
                if event == stop:
                    break
                log_scale += _subtract_maximum(log_vector)[0]
            for state in range(state_count):
                if len(trace_rows):
                    trace_rows[event, state] = encode_probability(log_vector[state])
                log_vector[state] += emissions.log[events[event], hypothesis, state]
            log_scale += emissions.shift[events[event], hypothesis]
            _multiply_log_vector(log_vector, matrix, log_matrix, scratch, ones)
            event += stride
        log_vector += log_scale


@jit_compile_in_order
def multiply_in_place(
    first_index: int, stop_index: int, left: Floats, right: Floats, padded_template: Floats
) -> None:
    """Set `left[i]` to `left[i] @ right[i]` in log space, for i in [`first_index`, `stop_index`).

    `left[i]` has shape (row_count, K) and `right[i]` has shape (K, K). Only the shape of
    `padded_template` is read, which must be `get_padded_shape(K)`.
    """
    state_count, padded_width = right.shape[1], padded_template.shape[1]
    matrix = allocate_aligned_zeros(padded_template.size).reshape(padded_template.shape)
    scratch, ones = (
        allocate_aligned_zeros(2 * padded_width).reshape((2, padded_width)),
        np.ones(padded_width),
    )
    log_matrix, column_maxima, log_vector = (
        np.empty((state_count, state_count)),
        np.empty(state_count),
        np.empty(state_count),
    )
    for pair in range(first_index, stop_index):
        for column in range(state_count):
            for row in range(state_count):
                log_vector[row] = right[pair, row, column]
            column_maxima[column] = _subtract_maximum(log_vector)[0]
            for row in range(state_count):
                log_matrix[row, column], matrix[row, column] = (
                    log_vector[row],
                    _exp_or_zero(log_vector[row]),
                )
        for row in range(left.shape[1]):
            _multiply_log_vector(left[pair, row], matrix, log_matrix, scratch, ones)
            for column in range(state_count):
                left[pair, row, column] += column_maxima[column]


@jit_compile_inline
def encode_probability(log_value: float) -> float:
    """Encode p = exp(`log_value`) as p or, if p is in (0, `MIN_LINEAR_VALUE`), as log p.

    The sign of the code distinguishes the two cases.
    """
    return log_value if -np.inf < log_value < _LOG_MIN_LINEAR_VALUE else math.exp(log_value)


@jit_compile_inline
def decode_log(code: float) -> float:
    """Return the logarithm of the probability that `encode_probability` encoded as `code`."""
    return code if code < 0 else math.log(code)


@jit_compile_helper
def normalize_log_weights(log_vector: Floats) -> float:
    """Replace `log_vector` by its softmax in place, and return its log-sum-exp."""
    maximum, total = _subtract_maximum(log_vector)[0], 0.0
    for state in range(len(log_vector)):
        log_vector[state] = math.exp(log_vector[state])
        total += log_vector[state]
    for state in range(len(log_vector)):
        log_vector[state] /= max(total, 1.0)
    return maximum + math.log(total)


@jit_compile_inline
def _exp_or_zero(log_value: float) -> float:
    return math.exp(log_value) if log_value > _LOG_MIN_FACTOR else 0.0


@jit_compile_inline
def _subtract_maximum(log_vector: Floats) -> tuple[float, bool]:
    """Subtract the maximum in place, and return (maximum, needs_log_space).

    The flag is true if a finite entry is then below `_LOG_MIN_LINEAR_VALUE`.
    """
    maximum, needs_log_space = -np.inf, False
    for state in range(len(log_vector)):
        maximum = max(maximum, log_vector[state])
    if maximum == -np.inf:
        return 0.0, False
    for state in range(len(log_vector)):
        log_vector[state] -= maximum
        needs_log_space |= -np.inf < log_vector[state] < _LOG_MIN_LINEAR_VALUE
    return maximum, needs_log_space


@jit_compile_inline
def _run_linear_steps(
    matrix: Floats,
    emissions: EmissionTables,
    hypothesis: int,
    events: Ints,
    event: int,
    stop: int,
    stride: int,
    scratch: Floats,
    log_vector: Floats,
    trace_rows: Floats,
) -> tuple[int, float]:
    """Advance `scratch[0]` in linear space until `stop`, or until a step needs log space.

    The vector is rescaled by powers of two, which is exact. Write its logarithm to `log_vector`,
    and return the next event and the logarithm of the scale factor that was removed.
    """
    vector, next_vector, state_count = scratch[0], scratch[1], len(log_vector)
    total_exponent, shift = 0, 0.0
    while event != stop:
        emission_row = np.uint64(events[event])
        if multiply_weighted(
            vector,
            emissions.probability[emission_row, hypothesis],
            matrix,
            next_vector,
            MIN_LINEAR_VALUE,
        ):
            maximum = 0.0
            for state in range(state_count):
                maximum = max(maximum, vector[state])
            if maximum >= 0.5:
                break
            exponent = math.frexp(maximum)[1]
            factor = math.ldexp(1.0, -exponent)
            for state in range(state_count):
                vector[state] *= factor
            total_exponent += exponent
            continue
        if len(trace_rows):
            for trace_column in range(np.uint64(state_count)):
                trace_rows[np.uint64(event), trace_column] = vector[trace_column]
        vector, next_vector = next_vector, vector
        shift += emissions.shift[emission_row, hypothesis]
        event += stride
    for state in range(state_count):
        log_vector[state] = math.log(vector[state])
    return event, shift + total_exponent * math.log(2)


@jit_compile_helper
def _multiply_log_vector(
    log_vector: Floats, matrix: Floats, log_matrix: Floats, scratch: Floats, ones: Floats
) -> None:
    """Multiply `log_vector` by a matrix in place.

    The product is computed in linear space. Only entries below `MIN_LINEAR_VALUE` are recomputed,
    by log-sum-exp over `log_matrix`.
    """
    state_count, maximum = len(log_vector), _subtract_maximum(log_vector)[0]
    for state in range(state_count):
        scratch[0, state] = _exp_or_zero(log_vector[state])
    multiply_weighted(scratch[0], ones, matrix, scratch[1], MIN_LINEAR_VALUE)
    for column in range(state_count):
        if scratch[1, column] >= MIN_LINEAR_VALUE:
            scratch[1, column] = math.log(scratch[1, column])
            continue
        max_term, total = -np.inf, 0.0
        for row in range(state_count):
            max_term = max(max_term, log_vector[row] + log_matrix[row, column])
        for row in range(state_count):
            term = log_vector[row] + log_matrix[row, column]
            if term > max_term + _NEGLIGIBLE_LOG_RATIO:
                total += math.exp(term - max_term)
        scratch[1, column] = max_term + math.log(max(total, 1.0))
    for state in range(state_count):
        log_vector[state] = scratch[1, state] + maximum
