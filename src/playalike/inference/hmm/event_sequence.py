"""A sequence of n events and a catalog, in the memory layout of the compiled kernels.

H is the number of hypotheses, K of hidden states, M of symbols, and R of emission table rows.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from playalike.core.arrays import Floats, Ints, compute_log, freeze_array
from playalike.core.errors import InputError
from playalike.core.limits import MAX_BELIEFS
from playalike.core.parallel import run_over_ranges
from playalike.core.sparse_rows import validate_distributions
from playalike.core.validation import validate_symbols
from playalike.inference.hmm import forward
from playalike.inference.hmm.catalog import Catalog, validate_log_array
from playalike.inference.hmm.forward import MIN_FACTOR, EmissionTables, TransitionTables
from playalike.inference.hmm.simd import allocate_aligned_zeros, get_padded_shape

FORWARD, BACKWARD = 0, 1
_NO_TRACE = np.empty((0, 0, 0, 0))
# The fixed cost of one step, in units of the cost of one matrix entry.
_STEP_OVERHEAD = 64


@dataclass
class EventSequence:
    """Event t has the likelihoods in row `events[t]` of `emissions`.

    With symbols, R = M + 1: one row per symbol, and a last row of ones for a missing observation.
    With `log_emissions`, each event has a separate row.
    """

    catalog: Catalog
    transitions: TransitionTables
    emissions: EmissionTables
    events: Ints

    @classmethod
    def from_events(
        cls, catalog: Catalog, symbols: ArrayLike | None, log_emissions: ArrayLike | None = None
    ) -> EventSequence:
        """Validate `symbols` (n,) or `log_emissions` (n, H, K) against `catalog`."""
        if catalog.emission is not None and symbols is not None and log_emissions is None:
            events = validate_symbols("symbols", symbols, catalog.emission.shape[2])
            return cls.from_valid_symbols(catalog, events)
        if catalog.emission is None and symbols is None and log_emissions is not None:
            log_likelihoods = validate_log_array(
                "log_emissions", log_emissions, (-1, *catalog.start.shape)
            )
            return cls(
                catalog,
                _build_transitions(catalog.transition),
                build_emissions(log_likelihoods),
                np.arange(len(log_likelihoods)),
            )
        raise InputError("Pass either emission and symbols, or log_emissions alone.")

    @classmethod
    def from_valid_symbols(cls, catalog: Catalog, events: Ints) -> EventSequence:
        """Build a sequence without validation. `events` must be in [0, M], where M is missing."""
        assert catalog.emission is not None
        log_likelihoods = compute_log(np.moveaxis(catalog.emission, 2, 0))
        log_likelihoods = np.concatenate([log_likelihoods, np.zeros_like(log_likelihoods[:1])])
        return cls(
            catalog,
            _build_transitions(catalog.transition),
            build_emissions(log_likelihoods),
            events,
        )

    def run_sweep(
        self,
        vectors: Floats,
        direction: ArrayLike,
        first: ArrayLike,
        stop: ArrayLike,
        trace: Floats = _NO_TRACE,
    ) -> Floats:
        """Run the forward or backward recursion over the events [`first`, `stop`).

        `vectors` are the initial log vectors, shape (..., H, K), and the final ones are returned.
        `direction` (`FORWARD` or `BACKWARD`), `first` and `stop` broadcast against the leading
        axes (..., H). A `trace` from `allocate_trace` receives the vector at each event.
        """
        hypothesis, state_count = np.arange(len(self.catalog.start)), vectors.shape[-1]
        shape = np.broadcast(vectors[..., 0], direction, hypothesis, first, stop).shape
        tasks, result = np.empty((*shape, 4), np.int64), np.empty((*shape, state_count))
        for column, values in enumerate((direction, hypothesis, first, stop)):
            tasks[..., column] = values
        result[:] = vectors
        tasks, events = tasks.reshape(-1, 4), freeze_array(self.events.view())
        cost = int((tasks[:, 3] - tasks[:, 2]).sum()) * (state_count**2 + _STEP_OVERHEAD) // 16
        kernel_arguments = (
            self.transitions,
            self.emissions,
            events,
            tasks,
            result.reshape(-1, state_count),
            trace,
        )
        run_over_ranges(forward.run_sweeps, len(tasks), cost, *kernel_arguments)
        return result

    def get_boundary_vectors(self) -> Floats:
        """Return the (2, H, K) initial log vectors of the forward and backward recursions."""
        return np.stack([compute_log(self.catalog.start), np.zeros_like(self.catalog.start)])

    def allocate_trace(self, direction_count: int) -> Floats:
        """Return an uninitialized trace of shape (`direction_count`, H, n, K)."""
        hypothesis_count, state_count = self.catalog.start.shape
        if (entry_count := hypothesis_count * len(self.events) * state_count) > MAX_BELIEFS:
            raise InputError(
                f"Events × hypotheses × hidden states is {entry_count:,}, and the limit is "
                f"{MAX_BELIEFS:,}. Pass fewer hypotheses or fewer events per call."
            )
        return np.empty((direction_count, hypothesis_count, len(self.events), state_count))


def multiply_log_matrices(left: Floats, right: Floats) -> Floats:
    """Multiply (..., row_count, K) by (..., K, K) matrices. Inputs and result are in log space."""
    state_count, result = right.shape[-1], np.array(left, order="C")
    operands = result.reshape(-1, *left.shape[-2:]), right.reshape(-1, state_count, state_count)
    run_over_ranges(
        forward.multiply_in_place,
        len(operands[0]),
        8 * right.size,
        *operands,
        np.empty(get_padded_shape(state_count)),
    )
    return result


def build_emissions(log_likelihoods: Floats) -> EmissionTables:
    """Convert (R, H, K) log-likelihoods to tables, scaled so that no likelihood exceeds 1."""
    shift = np.nan_to_num(np.ceil(log_likelihoods.max(axis=2)), neginf=0)
    shifted_logs = np.ascontiguousarray(log_likelihoods - shift[..., None])
    probability = np.zeros((*shift.shape, get_padded_shape(log_likelihoods.shape[2])[0]))
    probability[..., : log_likelihoods.shape[2]] = np.exp(shifted_logs).clip(min=MIN_FACTOR) * (
        shifted_logs > -np.inf
    )
    return EmissionTables(probability, shifted_logs, np.ascontiguousarray(shift))


def compute_posterior(
    log_likelihoods: Floats, prior: ArrayLike | None, subject_template: str
) -> Floats:
    """Apply Bayes' rule along the last axis, of length H. `prior` is uniform if None.

    `subject_template` starts the error message for an impossible row, and is formatted with the
    row's index.
    """
    if prior is not None:
        log_likelihoods = log_likelihoods + compute_log(
            validate_distributions("prior", prior, log_likelihoods.shape[-1:])
        )
    if (is_impossible := log_likelihoods.max(axis=-1) == -np.inf).any():
        raise InputError(
            f"{subject_template.format(np.argmax(is_impossible))} impossible under every "
            "hypothesis with a prior above 0. Correct the events, or add a hypothesis that "
            "allows them."
        )
    return special.softmax(log_likelihoods, axis=-1)


def _build_transitions(transition: Floats) -> TransitionTables:
    matrices, state_count = np.array([transition, transition.swapaxes(1, 2)]), transition.shape[1]
    shape = (*matrices.shape[:2], *get_padded_shape(state_count))
    probability = allocate_aligned_zeros(int(np.prod(shape))).reshape(shape)
    probability[..., :state_count, :state_count] = matrices.clip(min=MIN_FACTOR) * (matrices > 0)
    return TransitionTables(probability, compute_log(matrices))
