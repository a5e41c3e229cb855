"""Revisable HMM likelihoods, from a segment tree of ordered matrix products.

Event t has the operator diag(e_t) T, where e_t holds its likelihood in each of the K hidden states
and T is the transition matrix. A leaf stores the product over one complete block of events, and an
inner node the product of its two children, in log space and for each of the H hypotheses. A
revision recomputes one leaf and its ancestors. By associativity, the result equals a full replay.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from playalike.core import validation
from playalike.core.arrays import Floats, Ints, compute_log
from playalike.core.errors import InputError
from playalike.core.sparse_rows import validate_distributions
from playalike.inference.hmm.catalog import Catalog, validate_catalog, validate_log_array
from playalike.inference.hmm.event_sequence import (
    FORWARD,
    EventSequence,
    build_emissions,
    compute_posterior,
    multiply_log_matrices,
)
from playalike.inference.hmm.forward import EmissionTables
from playalike.inference.hmm.source_index import SourceId, SourceIndex

# With blocks of this many events per hidden state, the tree takes under H·K bytes per event.
_BLOCK_SIZE_PER_STATE = 24
_MAX_BATCH_ENTRIES = 2**19


class EvidenceTree:
    """The likelihood of a sequence whose events can be appended, revised and retracted.

    The first four arguments and `log_emissions` are those of `playalike.log_likelihood`. An event
    is a symbol or, if `emission` is None, an (H, K) array of log-likelihoods.

    Args:
        sources: one id per event, either all integers or all strings. Defaults to the positions.
        block: the number of events per leaf. A smaller block gives faster revisions and a larger
            tree.
    """

    def __init__(
        self,
        start: ArrayLike,
        transition: ArrayLike,
        emission: ArrayLike | None = None,
        symbols: ArrayLike | None = None,
        *,
        log_emissions: ArrayLike | None = None,
        sources: ArrayLike | None = None,
        block: int | None = None,
    ) -> None:
        catalog = validate_catalog(start, transition, emission)
        if symbols is None and log_emissions is None:
            empty_log_emissions = np.zeros((0, *catalog.start.shape))
            symbols, log_emissions = (None, empty_log_emissions) if emission is None else ([], None)
        sequence = EventSequence.from_events(catalog, symbols, log_emissions)
        sequence.events = sequence.events.copy()
        self._sources = SourceIndex(sources, len(sequence.events))
        self._requested_block_size = (
            None if block is None else validation.validate_integer("block", block, 1)
        )
        self._build_tree(sequence)

    def __len__(self) -> int:
        return len(self._sources)

    @property
    def catalog(self) -> Catalog:
        """The catalog that the tree is built for."""
        return self._sequence.catalog

    def position(self, source: SourceId) -> int:
        """Return the index in the sequence of the event with the id `source`."""
        return self._sources.find_position(source)

    def append(self, event: ArrayLike, source: SourceId | None = None) -> SourceId:
        """Append `event` and return its source id, which defaults to its position."""
        position, valid_event, sequence = len(self), self._validate_event(event), self._sequence
        self._sources.add_source(source := position if source is None else source)
        sequence.events = _ensure_capacity(sequence.events, len(self))
        if self.catalog.emission is None:
            sequence.emissions = EmissionTables(
                *(_ensure_capacity(table, len(self)) for table in sequence.emissions)
            )
        self._write_event(position, valid_event)
        return source

    def revise(self, source: SourceId, event: ArrayLike) -> None:
        """Replace the event with the id `source`. This also restores a retracted event."""
        self._write_event(self.position(source), self._validate_event(event))

    def retract(self, source: SourceId) -> None:
        """Mark the observation of `source` as missing. Its state transition still occurs."""
        start, _, emission = self.catalog
        missing_event = np.zeros_like(start) if emission is None else emission.shape[2]
        self._write_event(self.position(source), missing_event)

    def log_likelihood(
        self,
        first: int = 0,
        stop: int | None = None,
        *,
        start: ArrayLike | None = None,
        boundary: ArrayLike | None = None,
    ) -> Floats:
        """Return the (H,) log-likelihood of the events at the positions [`first`, `stop`).

        Args:
            first: the range is treated as a separate sequence, and is not conditioned on the past.
            stop: defaults to the number of events.
            start: (H, K) distribution of the hidden state at `first`. Defaults to the catalog's.
            boundary: (H, K) weights of the hidden state after the range. Defaults to ones.
        """
        stop = (
            len(self) if stop is None else validation.validate_integer("stop", stop, 0, len(self))
        )
        first, shape = (
            validation.validate_integer("first", first, 0, stop),
            self.catalog.start.shape,
        )
        vector = compute_log(
            self.catalog.start if start is None else validate_distributions("start", start, shape)
        )
        weights = (
            np.ones(shape)
            if boundary is None
            else validation.validate_finite_array("boundary", boundary, shape)
        )
        validation.validate_non_negative("The minimum weight in boundary", float(weights.min()))

        self._update_stale_nodes()
        leaf, stop_leaf = -(-first // self._block_size), stop // self._block_size
        if leaf < stop_leaf:
            vector = self._sequence.run_sweep(vector, FORWARD, first, leaf * self._block_size)
            first = stop_leaf * self._block_size
        while leaf < stop_leaf:
            # The highest node that starts at this leaf and ends within the range.
            level = min(leaf & -leaf or stop_leaf, stop_leaf - leaf).bit_length() - 1
            vector = multiply_log_matrices(vector[:, None], self._levels[level][leaf >> level])[
                :, 0
            ]
            leaf += 1 << level
        vector = self._sequence.run_sweep(vector, FORWARD, first, stop)
        return np.logaddexp.reduce(vector + compute_log(weights), axis=1)

    def posterior(self, prior: ArrayLike | None = None) -> Floats:
        """Return the (H,) posterior over hypotheses. `prior` is uniform by default."""
        return compute_posterior(self.log_likelihood(), prior, "The events are")

    def use(self, start: ArrayLike, transition: ArrayLike, emission: ArrayLike) -> bool:
        """Switch catalogs, and return whether the digest changed.

        If it did, the tree is rebuilt from the stored symbols.
        """
        old_catalog, new_catalog = self.catalog, validate_catalog(start, transition, emission)
        if old_catalog.emission is None or new_catalog.emission is None:
            raise InputError(
                "use requires emission in both catalogs, because log_emissions are specific to "
                "one catalog. Build a new tree."
            )
        if new_catalog.digest == old_catalog.digest:
            return False
        events, symbol_count = self._sequence.events[: len(self)], new_catalog.emission.shape[2]
        is_retracted = events == old_catalog.emission.shape[2]
        if (max_symbol := events[~is_retracted].max(initial=0)) >= symbol_count:
            raise InputError(
                f"emission has {symbol_count} symbols, but the sequence contains the symbol "
                f"{max_symbol}. Pass an emission table with one column per symbol."
            )
        self._build_tree(
            EventSequence.from_valid_symbols(
                new_catalog, np.where(is_retracted, symbol_count, events)
            )
        )
        return True

    def _validate_event(self, event: Any) -> Floats | int:
        start, _, emission = self.catalog
        if emission is None:
            return validate_log_array("event", event, start.shape)
        return validation.validate_integer("symbol", event, 0, emission.shape[2] - 1)

    def _write_event(self, position: int, event: Floats | int) -> None:
        if not isinstance(event, int):
            for table, row in zip(
                self._sequence.emissions, build_emissions(event[None]), strict=True
            ):
                table[position] = row[0]
        self._sequence.events[position] = event if isinstance(event, int) else position
        if (leaf := position // self._block_size) < len(self) // self._block_size:
            self._stale_leaves.add(leaf)

    def _build_tree(self, sequence: EventSequence) -> None:
        self._sequence = sequence
        self._block_size = (
            self._requested_block_size or _BLOCK_SIZE_PER_STATE * sequence.catalog.start.shape[1]
        )
        # Level l has shape (capacity, H, K, K), with one node per complete run of 2^l leaves.
        self._levels: list[Floats] = []
        self._stale_leaves = set(range(len(self) // self._block_size))
        self._update_stale_nodes()

    def _update_stale_nodes(self) -> None:
        """Recompute the stale leaves and their ancestors."""
        shape, level = self.catalog.transition.shape, 0
        stale_nodes, leaf_count = self._stale_leaves, len(self) // self._block_size
        batch_size = max(1, _MAX_BATCH_ENTRIES // self.catalog.transition.size)
        while nodes := [node for node in stale_nodes if node < leaf_count >> level]:
            if level == len(self._levels):
                self._levels.append(np.empty((0, *shape)))
            self._levels[level] = _ensure_capacity(self._levels[level], leaf_count >> level)
            for offset in range(0, len(nodes), batch_size):
                batch = np.array(nodes[offset : offset + batch_size])
                self._levels[level][batch] = self._compute_products(level, batch)
            stale_nodes, level = {node // 2 for node in nodes}, level + 1
        self._stale_leaves.clear()

    def _compute_products(self, level: int, nodes: Ints) -> Floats:
        """Return the log products of `nodes` at `level`, shape (len(nodes), H, K, K)."""
        if level:
            children = self._levels[level - 1]
            return multiply_log_matrices(children[2 * nodes], children[2 * nodes + 1])
        log_identity = compute_log(np.eye(self.catalog.start.shape[1]))[:, None]
        first = self._block_size * nodes[:, None, None]
        return self._sequence.run_sweep(
            log_identity, FORWARD, first, first + self._block_size
        ).swapaxes(1, 2)

    def __repr__(self) -> str:
        hypothesis_count, state_count = self.catalog.start.shape
        return (
            f"EvidenceTree({len(self):,} events, {hypothesis_count} hypotheses, "
            f"{state_count} hidden states)"
        )


def _ensure_capacity(array: NDArray[Any], row_count: int) -> NDArray[Any]:
    """Return `array` if it has `row_count` rows, or else a copy that is grown geometrically."""
    if len(array) >= row_count:
        return array
    resized = np.zeros((max(row_count, len(array) * 3 // 2), *array.shape[1:]), array.dtype)
    resized[: len(array)] = array
    return resized
