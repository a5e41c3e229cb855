"""Partition refinement: the coarsest probabilistic bisimulation that refines a labeling.

`transitions` stacks K operators (for example, one per action) on S states: it has shape (S*K, S),
and row s*K + a is P(·|s, a). A partition `blocks`, shape (S,), holds each state's block index. Two
states share a block only if Σ_{s' in B} P(s'|s, a) is equal for every operator a and block B.

Random projections over a few steps separate most states at once. Any remaining differences are
resolved by splitter-based refinement, in which the largest part of a split block is not queued
again: O(m log n) for m transitions and n states (Valmari and Franceschinis, 2010).
"""

import numpy as np
from scipy import sparse

from playalike.core.arrays import (
    CsrRows,
    Floats,
    Ints,
    Sparse,
    factorize_columns,
    find_first_indices,
    jit_compile,
    jit_compile_in_order,
)
from playalike.core.parallel import run_over_ranges

_LOOKAHEAD_STEPS = 5
_MAX_PROJECTION_ROUNDS = 6  # of random projection, before splitter-based refinement


def refine_partition(transitions: Sparse, labels: Ints, tolerance: float) -> tuple[Ints, float]:
    """Return the coarsest stable refinement of integer `labels`, and its largest block gap.

    Rows of `transitions` sum to at most 1. Probabilities within `tolerance` count as equal.
    """
    blocks, rng = _renumber_blocks(labels), np.random.default_rng(0)
    for _ in range(_MAX_PROJECTION_ROUNDS):
        previous_max, blocks = (
            blocks.max(),
            _split_by_projection(transitions, blocks, tolerance, rng),
        )
        if (gap := find_largest_block_gap(transitions, blocks, stop_gap=tolerance)[0]) <= tolerance:
            return blocks, gap
        if blocks.max() <= 1.1 * previous_max:
            break
    csc, operator_count = (
        sparse.csc_array(transitions),
        transitions.shape[0] // transitions.shape[1],
    )
    blocks = blocks.astype(np.int64)
    _refine_by_splitters(
        csc.indptr, csc.indices, csc.data, operator_count, tolerance, blocks, np.argsort(blocks)
    )
    blocks = _renumber_blocks(blocks)
    return blocks, find_largest_block_gap(transitions, blocks)[0]


def _renumber_blocks(blocks: Ints) -> Ints:
    """Renumber the blocks in the order of their first states."""
    return factorize_columns(find_first_indices(blocks))[blocks]


def _split_by_projection(
    transitions: Sparse, blocks: Ints, tolerance: float, rng: np.random.Generator
) -> Ints:
    """Separate states whose expectations of a random function of the block differ.

    A difference counts only if it exceeds the worst-case error from `tolerance` and rounding.
    """
    state_count, operator_count = len(blocks), transitions.shape[0] // len(blocks)
    values, next_values = rng.random(int(blocks.max()) + 1)[blocks], np.empty(state_count)
    for _ in range(_LOOKAHEAD_STEPS):
        weights = rng.dirichlet(np.full(operator_count + 1, 4))
        run_over_ranges(
            _apply_operator_mixture,
            state_count,
            transitions.nnz,
            *CsrRows.from_sparse(transitions),
            weights,
            values,
            next_values,
        )
        values, next_values = next_values, values
    # Each entry may have an error of `tolerance`, at each step and for both compared states.
    max_row_entries = np.diff(transitions.indptr).max()
    error_bound = 2 * _LOOKAHEAD_STEPS * max_row_entries * (tolerance + 1e-15) + 8 * np.spacing(
        2.0 * blocks.max()
    )
    values += 2 * blocks
    order, new_blocks = np.argsort(values), np.empty_like(blocks)
    new_blocks[order] = np.cumsum(np.diff(values[order], prepend=-np.inf) > error_bound) - 1
    return _renumber_blocks(new_blocks) if error_bound < 1 else blocks


def sum_block_columns(transitions: Sparse, blocks: Ints) -> Sparse:
    """Return each row's probability of entering each block, shape (row_count, block_count)."""
    return transitions @ sparse.csr_array(
        (np.ones(len(blocks)), blocks, np.arange(len(blocks) + 1))
    )


def select_state_rows(transitions: Sparse, states: Ints, state_count: int) -> Sparse:
    """Return the K rows of each of `states`, from a matrix with `state_count` * K rows."""
    operator_count = transitions.shape[0] // state_count
    return transitions[(states[:, None] * operator_count + np.arange(operator_count)).ravel()]


def find_largest_block_gap(
    transitions: Sparse, blocks: Ints, stop_gap: float = np.inf
) -> tuple[float, int, int]:
    """Compare each state's block transition probabilities with those of its block's first state.

    Return the largest absolute difference (the block gap), its row and its target block. The
    search stops early once a difference exceeds `stop_gap`.
    """
    arguments = (
        *CsrRows.from_sparse(transitions),
        blocks.astype(np.uint32),
        find_first_indices(blocks),
        stop_gap,
    )
    return max(run_over_ranges(_find_gap_in_range, len(blocks), transitions.nnz, *arguments))


@jit_compile_in_order
def _apply_operator_mixture(
    start: int,
    stop: int,
    indptr: Ints,
    columns: Ints,
    probabilities: Floats,
    weights: Floats,
    values: Floats,
    out: Floats,
) -> None:
    """Set `out` to (weights[K] I + Σ_a weights[a] P_a) `values`, for states in [start, stop)."""
    operator_count = len(weights) - 1
    for state in range(start, stop):
        total = weights[operator_count] * values[state]
        for operator in range(operator_count):
            for entry in range(
                indptr[state * operator_count + operator],
                indptr[state * operator_count + operator + 1],
            ):
                total += weights[operator] * probabilities[entry] * values[columns[entry]]
        out[state] = total


@jit_compile_in_order
def _find_gap_in_range(
    start: int,
    stop: int,
    indptr: Ints,
    columns: Ints,
    probabilities: Floats,
    blocks: Ints,
    representatives: Ints,
    stop_gap: float,
) -> tuple[float, int, int]:
    operator_count, gaps, largest = (
        (len(indptr) - 1) // len(blocks),
        np.zeros(len(representatives)),
        (0.0, 0, 0),
    )
    for state in range(start, stop):
        if largest[0] > stop_gap:
            break
        representative = representatives[blocks[state]]
        for operator in range(operator_count if representative != state else 0):
            rows = (state * operator_count + operator, representative * operator_count + operator)
            for side in range(2):
                for entry in range(indptr[rows[side]], indptr[rows[side] + 1]):
                    gaps[blocks[columns[entry]]] += (1 - 2 * side) * probabilities[entry]
            for row in rows:
                for entry in range(indptr[row], indptr[row + 1]):
                    target_block = blocks[columns[entry]]
                    if abs(gaps[target_block]) > largest[0]:
                        largest = (abs(gaps[target_block]), rows[0], int(target_block))
                    gaps[target_block] = 0
    return largest


@jit_compile
def _refine_by_splitters(
    indptr: Ints,
    rows: Ints,
    probabilities: Floats,
    operator_count: int,
    tolerance: float,
    blocks: Ints,
    members: Ints,
) -> None:
    """Refine `blocks` in place, given the transitions in CSC form.

    Invariant: block b has the states members[begin[b]:end[b]], and `positions` inverts `members`.
    """
    state_count, block_count = len(blocks), blocks.max() + 1
    positions, begin, end = (
        np.empty(state_count, np.int64),
        np.zeros(state_count, np.int64),
        np.zeros(state_count, np.int64),
    )
    for index in range(state_count):
        positions[members[index]] = index
        if end[blocks[members[index]]] == 0:
            begin[blocks[members[index]]] = index
        end[blocks[members[index]]] = index + 1

    # The probability of entering the splitter: per row, and per state for the current operator.
    row_mass, keys = np.zeros(state_count * operator_count), np.zeros(state_count)
    # The rows with a transition into the splitter, as one linked list per operator.
    head, next_row = np.full(operator_count, -1), np.empty(state_count * operator_count, np.int64)
    active_operators, touched_blocks = (
        np.empty(operator_count, np.int64),
        np.empty(state_count, np.int64),
    )
    marked_counts = np.zeros(state_count, np.int64)
    worklist = list(range(block_count))

    while worklist and block_count < state_count:
        splitter, active_count = worklist.pop(), 0
        for index in range(begin[splitter], end[splitter]):
            for entry in range(indptr[members[index]], indptr[members[index] + 1]):
                row = rows[entry]
                if row_mass[row] == 0 and probabilities[entry] > 0:
                    operator = row % operator_count
                    if head[operator] < 0:
                        active_operators[active_count], active_count = operator, active_count + 1
                    next_row[row], head[operator] = head[operator], row
                row_mass[row] += probabilities[entry]

        for operator in active_operators[:active_count]:
            row, head[operator], touched_count = head[operator], -1, 0
            while row >= 0:
                state, block = row // operator_count, blocks[row // operator_count]
                if row_mass[row] > tolerance and end[block] - begin[block] > 1:
                    if marked_counts[block] == 0:
                        touched_blocks[touched_count], touched_count = block, touched_count + 1
                    # Marking a state swaps it to the front of its block.
                    front = begin[block] + marked_counts[block]
                    members[positions[state]], positions[members[front]] = (
                        members[front],
                        positions[state],
                    )
                    members[front], positions[state], keys[state] = state, front, row_mass[row]
                    marked_counts[block] += 1
                row_mass[row] = 0
                row = next_row[row]
            for block in touched_blocks[:touched_count]:
                marked_end, marked_counts[block] = begin[block] + marked_counts[block], 0
                new_block_count = _split_block(
                    block,
                    marked_end,
                    block_count,
                    tolerance,
                    keys,
                    blocks,
                    members,
                    positions,
                    begin,
                    end,
                )
                worklist.extend(range(block_count, new_block_count))
                block_count = new_block_count


@jit_compile
def _split_block(
    block: int,
    marked_end: int,
    block_count: int,
    tolerance: float,
    keys: Floats,
    blocks: Ints,
    members: Ints,
    positions: Ints,
    begin: Ints,
    end: Ints,
) -> int:
    """Split `block` at position `marked_end`, and its marked states further by `keys`.

    The largest part keeps the index `block`. Return the new block count.
    """
    start, block_end = begin[block], end[block]
    min_key, max_key = np.inf, 0.0
    for index in range(start, marked_end):
        min_key, max_key = min(min_key, keys[members[index]]), max(max_key, keys[members[index]])
    has_distinct_keys = max_key - min_key > tolerance
    if has_distinct_keys:
        members[start:marked_end] = members[start:marked_end][
            np.argsort(keys[members[start:marked_end]])
        ]
        for index in range(start, marked_end):
            positions[members[index]] = index

    end[block] = start
    while start < block_end:
        stop = block_end if start == marked_end else start + 1 if has_distinct_keys else marked_end
        while stop < marked_end and keys[members[stop]] - keys[members[stop - 1]] <= tolerance:
            stop += 1
        low, high = start, stop
        if high - low > end[block] - begin[block]:
            low, high, begin[block], end[block] = begin[block], end[block], low, high
        if high > low:
            begin[block_count], end[block_count] = low, high
            for index in range(low, high):
                blocks[members[index]] = block_count
            block_count += 1
        start = stop
    return block_count
