"""The Baum-Welch algorithm: fitting a hidden Markov model to sequences of varying length.

A *mode* is one of the K hidden states, and M is the number of symbols.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from playalike.core import validation
from playalike.core.arrays import Floats, Ints, Mask, freeze_array, normalize_rows
from playalike.core.errors import InputError
from playalike.core.limits import MAX_HIDDEN_STATES, MAX_SYMBOLS
from playalike.core.parallel import limit_blas_threads, map_in_threads
from playalike.core.validation import validate_symbols
from playalike.inference.hmm.catalog import Catalog, validate_catalog
from playalike.inference.hmm.event_sequence import BACKWARD, FORWARD, EventSequence
from playalike.inference.hmm.traces import compute_expected_counts

# Events per shard of the E-step. It is fixed, so that rounding is independent of the core count.
_SHARD_SIZE = 2**13


@dataclass(frozen=True, repr=False, eq=False)
class ModeFit:
    """A fitted hidden Markov model, as a catalog of one hypothesis."""

    catalog: Catalog
    log_likelihoods: Floats  # in-sample: at the initial parameters, and after each iteration
    converged: bool

    def __repr__(self) -> str:
        return (
            f"ModeFit({self.catalog.start.shape[1]} modes, in-sample log-likelihood "
            f"{self.log_likelihoods[-1]:.6g}, {'' if self.converged else 'not '}converged after "
            f"{len(self.log_likelihoods) - 1} iterations)"
        )


@limit_blas_threads()
def baum_welch(
    sequences: Iterable[ArrayLike],
    modes: int | Catalog,
    *,
    n_symbols: int | None = None,
    pseudocount: float = 0.01,
    restarts: int = 4,
    max_iterations: int = 500,
    tolerance: float = 1e-6,
    seed: int = 0,
) -> ModeFit:
    """Fit a hidden Markov model by expectation-maximization, which finds a local optimum.

    Args:
        sequences: sequences of symbols. Each starts independently from the start distribution.
        modes: the number of hidden states, or a catalog of initial parameters, whose zeros are
            preserved.
        n_symbols: M. Defaults to the largest symbol plus one.
        pseudocount: added to every expected count, so that unobserved symbols remain possible.
        restarts: the number of random initializations. The most likely fit is returned.
        max_iterations: if it is reached before convergence, `converged` is false.
        tolerance: the change in log-likelihood per event below which the fit has converged.
        seed: seeds the random initializations.
    """
    if isinstance(modes, tuple):
        initial_catalogs = validate_catalog(*modes)
        if initial_catalogs.emission is None:
            raise InputError(
                "modes.emission is None; expected initial values for all three tables."
            )
        symbols, bounds = _concatenate_sequences(sequences, initial_catalogs.emission.shape[2])
    else:
        symbol_limit = MAX_SYMBOLS if n_symbols is None else n_symbols
        symbols, bounds = _concatenate_sequences(
            sequences, validation.validate_integer("n_symbols", symbol_limit, 1, MAX_SYMBOLS)
        )
        initial_catalogs = _sample_initial_catalogs(
            np.bincount(symbols, minlength=n_symbols or 0),
            validation.validate_integer("restarts", restarts, 1),
            validation.validate_integer("modes", modes, 1, MAX_HIDDEN_STATES),
            np.random.default_rng(validation.validate_integer("seed", seed, 0)),
        )
    options = (
        validation.validate_non_negative("pseudocount", pseudocount),
        validation.validate_integer("max_iterations", max_iterations, 1),
        validation.validate_non_negative("tolerance", tolerance),
    )
    fits = (
        _run_em(initial_catalog, symbols, bounds, *options)
        for initial_catalog in initial_catalogs.apart()
    )
    return max(fits, key=lambda fit: fit.log_likelihoods[-1])


def _concatenate_sequences(sequences: Iterable[ArrayLike], symbol_count: int) -> tuple[Ints, Ints]:
    """Return the concatenated symbols, and the boundary offsets of the non-empty sequences."""
    arrays = [
        validate_symbols(f"sequences[{index}]", symbols, symbol_count)
        for index, symbols in enumerate(sequences)
    ]
    if not any(map(len, arrays)):
        raise InputError("sequences contains no symbols; expected a list of sequences of integers.")
    return freeze_array(np.concatenate(arrays)), np.unique(np.cumsum([0, *map(len, arrays)]))


def _sample_initial_catalogs(
    symbol_counts: Ints, restart_count: int, mode_count: int, rng: np.random.Generator
) -> Catalog:
    """Return a catalog with one random initialization per restart.

    Self-transitions have probability at least 1/2. Each mode's emissions are the empirical
    `symbol_counts`, shape (M,), with independent multiplicative noise.
    """
    transition = (
        np.eye(mode_count) + rng.dirichlet(np.ones(mode_count), (restart_count, mode_count))
    ) / 2
    emission = normalize_rows(
        (symbol_counts + 0.5) * rng.gamma(2, size=(restart_count, mode_count, len(symbol_counts)))
    )
    return Catalog(np.full((restart_count, mode_count), 1 / mode_count), transition, emission)


def _run_em(
    initial_catalog: Catalog,
    symbols: Ints,
    bounds: Ints,
    pseudocount: float,
    max_iterations: int,
    tolerance: float,
) -> ModeFit:
    sequence, log_likelihoods = EventSequence.from_valid_symbols(initial_catalog, symbols), []
    trace, is_sequence_start = sequence.allocate_trace(2), np.zeros(len(symbols), bool)
    is_sequence_start[bounds[:-1]] = True
    directions = np.array([FORWARD, BACKWARD])[:, None, None]
    while True:
        final_vectors = sequence.run_sweep(
            sequence.get_boundary_vectors()[:, None],
            directions,
            bounds[:-1, None],
            bounds[1:, None],
            trace,
        )
        log_likelihoods.append(np.logaddexp.reduce(final_vectors[FORWARD], axis=-1).sum())
        if log_likelihoods[-1] == -np.inf:
            raise InputError(
                "A sequence has probability 0 under the initial parameters in modes. "
                "Pass tables with fewer zeros."
            )
        has_converged = len(log_likelihoods) > 1 and abs(
            log_likelihoods[-1] - log_likelihoods[-2]
        ) < tolerance * len(symbols)
        if has_converged or len(log_likelihoods) > max_iterations:
            return ModeFit(
                sequence.catalog, freeze_array(np.array(log_likelihoods)), bool(has_converged)
            )
        sequence = EventSequence.from_valid_symbols(
            _update_parameters(sequence, trace, is_sequence_start, pseudocount), symbols
        )


def _update_parameters(
    sequence: EventSequence, trace: Floats, is_sequence_start: Mask, pseudocount: float
) -> Catalog:
    """Sum the expected counts from `trace`, and return the re-estimated catalog (M-step)."""
    event_count, log_transition = len(sequence.events), sequence.transitions.log[FORWARD, 0]
    kernel_arguments = (
        trace,
        log_transition,
        sequence.emissions,
        sequence.events,
        is_sequence_start,
    )
    shard_size = max(_SHARD_SIZE, len(sequence.emissions.shift))
    shard_counts = map_in_threads(
        lambda first: compute_expected_counts(
            first, min(event_count, first + shard_size), *kernel_arguments
        ),
        range(0, event_count, shard_size),
    )
    start_counts, transition_counts, emission_counts = (
        np.sum(counts, axis=0) for counts in zip(*shard_counts, strict=True)
    )

    def update_table(old_table: Any, counts: Floats) -> Floats:
        new_table = normalize_rows((counts + pseudocount) * (old_table > 0))
        # A mode that is never visited keeps its rows.
        return freeze_array(np.where(new_table.any(axis=-1, keepdims=True), new_table, old_table))

    return Catalog(
        *map(
            update_table,
            sequence.catalog,
            (start_counts, transition_counts, emission_counts[:-1].T),
            strict=True,
        )
    )
