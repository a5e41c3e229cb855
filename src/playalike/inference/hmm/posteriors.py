"""Likelihoods, filtering and smoothing over a catalog of hidden Markov models.

There are H hypotheses, K hidden states, M symbols and n events. Let T be the transition matrix,
e_t the likelihood of event t in each hidden state, and M_t = diag(e_t) T. The likelihood of events
0 to n - 1 is start · M_0 ⋯ M_{n-1} · 1.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from playalike.core.arrays import Floats, freeze_array
from playalike.core.parallel import run_over_ranges
from playalike.inference.hmm import traces
from playalike.inference.hmm.catalog import validate_catalog
from playalike.inference.hmm.event_sequence import (
    BACKWARD,
    FORWARD,
    EventSequence,
    compute_posterior,
)


@dataclass(frozen=True, repr=False, eq=False)
class Beliefs:
    """Posteriors at each of n events, given the events up to it (filtered) or all (smoothed)."""

    hypotheses: Floats  # (n, H)
    states: Floats  # (n, H, K), conditional on the hypothesis; zeros if it is impossible
    log_likelihood: Floats  # (H,) of all the events

    def __repr__(self) -> str:
        return "Beliefs({:,} events, {} hypotheses, {} hidden states)".format(*self.states.shape)


def log_likelihood(
    start: ArrayLike,
    transition: ArrayLike,
    emission: ArrayLike | None = None,
    symbols: ArrayLike | None = None,
    *,
    log_emissions: ArrayLike | None = None,
) -> Floats:
    """Return the (H,) log-likelihood of the events. It is exactly -inf if they are impossible.

    Args:
        start: (H, K) distribution of the first event's hidden state.
        transition: (H, K, K) distribution of the next hidden state, given the current one.
        emission: (H, K, M) distribution of the symbol in each hidden state.
        symbols: (n,) integers from 0 to M - 1.
        log_emissions: (n, H, K) log-likelihood of each event. Replaces `emission` and `symbols`.
    """
    sequence = EventSequence.from_events(
        validate_catalog(start, transition, emission), symbols, log_emissions
    )
    if not (event_count := len(sequence.events)):
        return np.zeros(len(sequence.catalog.start))
    # A forward and a backward sweep meet at the middle event, so one hypothesis can use two cores.
    middle = event_count // 2
    first, stop = np.c_[[0, middle + 1]], np.c_[[middle, event_count]]
    half_vectors = sequence.run_sweep(
        sequence.get_boundary_vectors(), np.c_[[FORWARD, BACKWARD]], first, stop
    )
    emission_row = sequence.events[middle]
    log_joint = half_vectors.sum(axis=0) + sequence.emissions.log[emission_row]
    return np.logaddexp.reduce(log_joint, axis=1) + sequence.emissions.shift[emission_row]


def filtered(
    start: ArrayLike,
    transition: ArrayLike,
    emission: ArrayLike | None = None,
    symbols: ArrayLike | None = None,
    *,
    log_emissions: ArrayLike | None = None,
    prior: ArrayLike | None = None,
) -> Beliefs:
    """Return the posteriors at each event, given the events up to and including it.

    `prior` has shape (H,), and is uniform by default. The other arguments are those of
    `log_likelihood`.
    """
    sequence = EventSequence.from_events(
        validate_catalog(start, transition, emission), symbols, log_emissions
    )
    states, log_likelihood_increments, total_log_likelihood = _compute_beliefs(sequence, [FORWARD])
    hypotheses = compute_posterior(log_likelihood_increments.cumsum(axis=0), prior, "Event {} is")
    return Beliefs(freeze_array(hypotheses), states, total_log_likelihood)


def smoothed(
    start: ArrayLike,
    transition: ArrayLike,
    emission: ArrayLike | None = None,
    symbols: ArrayLike | None = None,
    *,
    log_emissions: ArrayLike | None = None,
    prior: ArrayLike | None = None,
) -> Beliefs:
    """Return the posteriors at each event, given all events. Arguments are as in `filtered`."""
    sequence = EventSequence.from_events(
        validate_catalog(start, transition, emission), symbols, log_emissions
    )
    states, _, total_log_likelihood = _compute_beliefs(sequence, [FORWARD, BACKWARD])
    hypotheses = compute_posterior(total_log_likelihood, prior, "The events are")
    return Beliefs(np.broadcast_to(hypotheses, states.shape[:2]), states, total_log_likelihood)


def _compute_beliefs(
    sequence: EventSequence, directions: list[int]
) -> tuple[Floats, Floats, Floats]:
    """Return state posteriors (n, H, K), log-likelihood increments (n, H) and totals (H,)."""
    trace, events = sequence.allocate_trace(len(directions)), freeze_array(sequence.events.view())
    final_vectors = sequence.run_sweep(
        sequence.get_boundary_vectors()[directions], np.c_[directions], 0, len(events), trace
    )
    states = np.empty((len(events), *sequence.catalog.start.shape))
    log_likelihood_increments = np.empty(states.shape[:2])
    kernel_arguments = (trace, sequence.emissions, events, states, log_likelihood_increments)
    run_over_ranges(traces.write_posteriors, len(events), states.size, *kernel_arguments)
    return (
        freeze_array(states),
        log_likelihood_increments,
        freeze_array(np.logaddexp.reduce(final_vectors[FORWARD], axis=1)),
    )
