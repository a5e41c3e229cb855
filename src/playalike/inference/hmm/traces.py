"""Compiled kernels that turn forward-backward traces into posteriors and expected counts.

A trace has shape (direction_count, H, n, K), for H hypotheses, n events and K hidden states. It
holds the unnormalized forward and backward vectors before each event's emission, in the encoding
of `encode_probability`. R is the number of rows in the emission tables.
"""

from typing import NamedTuple

import numpy as np

from playalike.core.arrays import Floats, Ints, Mask, jit_compile, jit_compile_helper
from playalike.inference.hmm.forward import (
    EmissionTables,
    decode_log,
    encode_probability,
    normalize_log_weights,
)

# Above this relative mass, the trace entries that are stored as logarithms are negligible.
_MIN_RELATIVE_MASS = 1e-20
_BATCH_SIZE = 256  # events whose outer products are summed in one matrix product


@jit_compile_helper
def write_posteriors(
    first: int,
    stop: int,
    trace: Floats,
    emissions: EmissionTables,
    events: Ints,
    states: Floats,
    increments: Floats,
) -> None:
    """Write the hidden-state posteriors of the events [`first`, `stop`) to `states` (n, H, K).

    They are smoothed if `trace` has both directions, and filtered otherwise. When filtering,
    `increments` (n, H) receives each event's log-likelihood given the earlier events.
    """
    is_smoothing = len(trace) > 1
    for hypothesis in range(trace.shape[1]):
        for event in range(first, stop):
            emission_row, belief = events[event], states[event, hypothesis]
            forward, backward = trace[0, hypothesis, event], trace[-1, hypothesis, event]
            encoded_likelihood = _compute_state_posterior(
                forward, backward, is_smoothing, emissions, emission_row, hypothesis, belief
            )
            increments[event, hypothesis] = (
                decode_log(encoded_likelihood) + emissions.shift[emission_row, hypothesis]
            )


class _CountBuffers(NamedTuple):
    start_counts: Floats  # (K,)
    emission_counts: Floats  # (R, K)
    filtered: Floats  # (_BATCH_SIZE + 1, K), starting at the event before the batch
    smoothing_ratios: Floats  # (_BATCH_SIZE, K): smoothed / predicted
    log_space_counts: Floats  # (K, K): transitions at events whose ratio would be too large
    scratch: Floats  # (2, K)


@jit_compile
def compute_expected_counts(
    first: int,
    stop: int,
    trace: Floats,
    log_transition: Floats,
    emissions: EmissionTables,
    events: Ints,
    is_sequence_start: Mask,
) -> tuple[Floats, Floats, Floats]:
    """Return the expected start (K,), transition (K, K) and emission (R, K) counts (E-step).

    The counts cover the events [`first`, `stop`) under hypothesis 0. The posterior probability of a
    transition from i to j is filtered(i) T(i, j) smoothed(j) / predicted(j).
    """
    state_count, emission_row_count = trace.shape[3], len(emissions.shift)
    start_counts, emission_counts, log_space_counts = (
        np.zeros(state_count),
        np.zeros((emission_row_count, state_count)),
        np.zeros((state_count, state_count)),
    )
    filtered, smoothing_ratios = (
        np.zeros((_BATCH_SIZE + 1, state_count)),
        np.zeros((_BATCH_SIZE, state_count)),
    )
    buffers = _CountBuffers(
        start_counts,
        emission_counts,
        filtered,
        smoothing_ratios,
        log_space_counts,
        np.empty((2, state_count)),
    )
    outer_product_sum = np.zeros((state_count, state_count))
    for begin in range(first, stop, _BATCH_SIZE):
        end = min(begin + _BATCH_SIZE, stop)
        _accumulate_counts(
            begin,
            end,
            trace[0, 0],
            trace[1, 0],
            log_transition,
            emissions,
            events,
            is_sequence_start,
            buffers,
        )
        outer_product_sum += filtered[: end - begin].T @ smoothing_ratios[: end - begin]
    return (
        start_counts,
        outer_product_sum * np.exp(log_transition) + log_space_counts,
        emission_counts,
    )


@jit_compile_helper
def _accumulate_counts(
    first: int,
    stop: int,
    forward: Floats,
    backward: Floats,
    log_transition: Floats,
    emissions: EmissionTables,
    events: Ints,
    is_sequence_start: Mask,
    buffers: _CountBuffers,
) -> None:
    """Fill `buffers` for one batch of events, in log space where the mass is too small."""
    start_counts, emission_counts, filtered, smoothing_ratios, log_space_counts, scratch = buffers
    smoothed, state_count, one = scratch[0], np.uint64(len(start_counts)), np.uint64(1)
    _compute_state_posterior(
        forward[first - 1], backward[first - 1], False, emissions, events[first - 1], 0, filtered[0]
    )
    for event in range(np.uint64(first), np.uint64(stop)):
        row, emission_row = event - np.uint64(first), np.uint64(events[event])
        mass = forward_mass = backward_mass = filtered_mass = 0.0
        for state in range(state_count):
            alpha, beta = max(forward[event, state], 0.0), max(backward[event, state], 0.0)
            weighted = alpha * emissions.probability[emission_row, 0, state]
            mass, filtered_mass = mass + weighted * beta, filtered_mass + weighted
            forward_mass, backward_mass = forward_mass + alpha, backward_mass + beta
        if (
            mass > _MIN_RELATIVE_MASS * forward_mass * backward_mass
            and not is_sequence_start[event]
        ):
            smoothed_scale, filtered_scale = 1 / mass, 1 / filtered_mass
            for state in range(state_count):
                alpha, beta = max(forward[event, state], 0.0), max(backward[event, state], 0.0)
                likelihood = emissions.probability[emission_row, 0, state]
                emission_counts[emission_row, state] += alpha * (likelihood * beta * smoothed_scale)
                smoothing_ratios[row, state] = forward_mass * (likelihood * beta * smoothed_scale)
                filtered[row + one, state] = alpha * likelihood * filtered_scale
            continue
        _compute_state_posterior(
            forward[event], backward[event], False, emissions, events[event], 0, filtered[row + one]
        )
        _compute_state_posterior(
            forward[event], backward[event], True, emissions, events[event], 0, smoothed
        )
        for state in range(state_count):
            emission_counts[emission_row, state] += smoothed[state]
            start_counts[state] += smoothed[state] * is_sequence_start[event]
            smoothing_ratios[row, state] = 0
        if not is_sequence_start[event]:
            log_emission = emissions.log[events[event - one], 0]
            _add_transition_counts(
                forward[event - one],
                log_emission,
                log_transition,
                smoothed,
                scratch[1],
                log_space_counts,
            )


@jit_compile_helper
def _add_transition_counts(
    forward: Floats,
    log_emission: Floats,
    log_transition: Floats,
    smoothed: Floats,
    scratch: Floats,
    transition_counts: Floats,
) -> None:
    """Distribute each state's `smoothed` probability over its predecessors, in log space."""
    for target in range(len(smoothed)):
        if smoothed[target] > _MIN_RELATIVE_MASS:
            for state in range(len(smoothed)):
                scratch[state] = (
                    decode_log(forward[state]) + log_emission[state] + log_transition[state, target]
                )
            normalize_log_weights(scratch)
            for state in range(len(smoothed)):
                transition_counts[state, target] += smoothed[target] * scratch[state]


@jit_compile_helper
def _compute_state_posterior(
    forward: Floats,
    backward: Floats,
    is_smoothing: bool,
    emissions: EmissionTables,
    emission_row: int,
    hypothesis: int,
    out: Floats,
) -> float:
    """Write the distribution ∝ `forward` ∘ e (∘ `backward`, if `is_smoothing`) to `out`.

    e is the emission likelihood. Return the normalizing constant divided by the sum of `forward`,
    in the encoding of `encode_probability`.
    """
    mass = forward_mass = backward_mass = 0.0
    for state in range(len(out)):
        alpha, beta = max(forward[state], 0.0), max(backward[state], 0.0) if is_smoothing else 1.0
        out[state] = alpha * emissions.probability[emission_row, hypothesis, state] * beta
        mass, forward_mass, backward_mass = (
            mass + out[state],
            forward_mass + alpha,
            backward_mass + beta,
        )
    if mass > _MIN_RELATIVE_MASS * forward_mass * backward_mass:
        for state in range(len(out)):
            out[state] *= 1 / mass
        return mass / forward_mass
    for state in range(len(out)):
        out[state] = decode_log(forward[state]) + (
            decode_log(backward[state]) if is_smoothing else 0.0
        )
        out[state] += emissions.log[emission_row, hypothesis, state]
    log_mass = normalize_log_weights(out)
    return encode_probability(log_mass - np.log(forward_mass)) if forward_mass else 0.0
