"""Minimal memories of a set of candidate worlds that support exact updates by later evidence.

There are W worlds, each with a target label t. Evidence is an event E, a set of worlds, and it
reduces the candidate set V to V ∩ E. A memory must give the remaining targets t(V) after any
sequence of admissible events. t(V) alone is insufficient for that, and V is often redundant.
"""

from collections.abc import Hashable, Iterable

import numpy as np
from numpy.typing import ArrayLike

from playalike.core import validation
from playalike.core.arrays import Ints, Mask, factorize_columns, find_first_indices
from playalike.core.errors import InputError
from playalike.core.limits import MAX_EVENTS, MAX_SIGNATURES

type Signature = tuple[frozenset[Hashable], ...]


class CorrectionMemory:
    """Stores the signature Σ(V): the target set t(V ∩ E) for each admissible event E.

    Args:
        target: (W,) target label of each world.
        events: masks of shape (W,). Their intersections and the full space are admissible too.

    Candidate sets are also masks of shape (W,). Any exact memory has at least one state for each
    distinct signature.
    """

    def __init__(self, target: ArrayLike, events: Iterable[ArrayLike]) -> None:
        target_names, self._target_codes = validation.encode_labels("target", target, {1: "(W,)"})
        self._target_names, world_count = target_names.tolist(), len(self._target_codes)
        event_bitsets = [
            _pack_bitset(_validate_world_mask(f"events[{index}]", event_mask, world_count))
            for index, event_mask in enumerate(events)
        ]
        # A dict serves as an ordered set, so that the full space has index 0.
        closure = {2**world_count - 1: None}
        for event in event_bitsets:
            closure |= dict.fromkeys([event & other_event for other_event in closure])
            if len(closure) > MAX_EVENTS:
                raise InputError(
                    f"The {len(event_bitsets):,} events have over {MAX_EVENTS:,} intersections, "
                    "which is the limit. Pass fewer events or, if they are unions of the cells of "
                    "a partition, use OccupancyMemory."
                )
        self._index_by_event = {event: index for index, event in enumerate(closure)}
        self._target_bitsets = [
            _pack_bitset(self._target_codes == code) for code in range(len(target_names))
        ]

    def remember(self, candidates: ArrayLike) -> Signature:
        """Return the signature of `candidates`, a mask of shape (W,)."""
        candidate_bitset = _pack_bitset(
            _validate_world_mask("candidates", candidates, len(self._target_codes))
        )
        candidates_by_target = [
            (name, candidate_bitset & target_bitset)
            for name, target_bitset in zip(self._target_names, self._target_bitsets, strict=True)
        ]
        return tuple(
            frozenset(name for name, bitset in candidates_by_target if bitset & event)
            for event in self._index_by_event
        )

    def update(self, memory: Signature, event: ArrayLike) -> Signature:
        """Return the signature after an admissible `event`, computed from `memory` alone."""
        event_bitset = _pack_bitset(_validate_world_mask("event", event, len(self._target_codes)))
        if event_bitset not in self._index_by_event:
            _raise_inadmissible_event("an intersection of the admissible events")
        return tuple(
            memory[self._index_by_event[event_bitset & next_event]]
            for next_event in self._index_by_event
        )

    def targets(self, memory: Signature) -> frozenset[Hashable]:
        """Return the targets that are still possible. An empty set means a contradiction."""
        return memory[0]

    def count(self) -> int:
        """Return the number of distinct signatures, by enumeration."""
        world_count, signature_count = len(self._target_codes), 1
        is_in_event = np.array(
            [_unpack_bitset(event, world_count) for event in self._index_by_event]
        ).T
        # A signature is one set of events for each target, and the sets vary independently.
        for code in range(len(self._target_names)):
            unions, memberships = (
                {0},
                set(map(_pack_bitset, is_in_event[self._target_codes == code])),
            )
            for membership in memberships:
                unions |= {union | membership for union in unions}
                if len(unions) > MAX_SIGNATURES:
                    raise InputError(
                        f"Target {self._target_names[code]!r} has up to 2^{len(memberships)} "
                        f"signatures, and count enumerates at most {MAX_SIGNATURES:,}. Pass fewer "
                        "events."
                    )
            signature_count *= len(unions)
        return signature_count

    def __repr__(self) -> str:
        return (
            f"CorrectionMemory({len(self._target_codes)} worlds, "
            f"{len(self._index_by_event)} events)"
        )


class OccupancyMemory:
    """Stores one bit for each existing (cell, target) pair, for events that are unions of cells.

    Args:
        target: (W,) target label of each world.
        cell: (W,) label of each world's cell in a partition of the worlds.

    A memory state is an integer bitset of `bits` bits, the minimum for an exact memory.
    """

    def __init__(self, target: ArrayLike, cell: ArrayLike) -> None:
        target_names, target_codes = validation.encode_labels("target", target, {1: "(W,)"})
        self._cell_codes = validation.encode_labels("cell", cell, {1: "(W,)"})[1]
        if len(self._cell_codes) != len(target_codes):
            raise InputError(
                f"cell has {len(self._cell_codes)} labels; expected {len(target_codes)}, as in "
                "target. Pass one label for each world."
            )
        self._pair_codes: Ints = factorize_columns(self._cell_codes, target_codes)
        self._pair_targets = target_names[target_codes[find_first_indices(self._pair_codes)]]
        self.bits = len(self._pair_targets)

    def remember(self, candidates: ArrayLike) -> int:
        """Return the bitset of the pairs that occur in `candidates`, a mask of shape (W,)."""
        return _pack_bitset(
            np.bincount(
                self._pair_codes,
                _validate_world_mask("candidates", candidates, len(self._pair_codes)),
            )
            > 0
        )

    def update(self, memory: int, event: ArrayLike) -> int:
        """Return the bitset after `event`, a union of cells, computed from `memory` alone."""
        is_in_event = _validate_world_mask("event", event, len(self._pair_codes))
        if (
            is_in_event != is_in_event[find_first_indices(self._cell_codes)[self._cell_codes]]
        ).any():
            _raise_inadmissible_event("a union of cells")
        return memory & self.remember(is_in_event)

    def targets(self, memory: int) -> frozenset[Hashable]:
        """Return the targets that are still possible. An empty set means a contradiction."""
        return frozenset(self._pair_targets[_unpack_bitset(memory, self.bits)].tolist())

    def __repr__(self) -> str:
        return f"OccupancyMemory({len(self._pair_codes)} worlds, {self.bits} bits)"


def _raise_inadmissible_event(expected: str) -> None:
    raise InputError(
        f"event is not {expected}, so this memory cannot be corrected by it. Construct a memory "
        "in which the event is admissible, and call remember again."
    )


def _validate_world_mask(name: str, mask: ArrayLike, world_count: int) -> Mask:
    return validation.validate_mask(name, mask, (world_count,), default=True)


def _pack_bitset(mask: Mask) -> int:
    """Return the integer whose bit i is `mask[i]`."""
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


def _unpack_bitset(bitset: int, bit_count: int) -> Mask:
    packed_bytes = np.frombuffer(bitset.to_bytes(bit_count // 8 + 1, "little"), np.uint8)
    return np.unpackbits(packed_bytes, count=bit_count, bitorder="little").astype(bool)
