"""Signatures: the distribution of the observable symbol (c, q') given a state and an action.

There are Q situations q = φ(s) and C intents c = χ(s, a). The signature of state s is
D_s[(c, q'), a] = 1{χ(s, a) = c} Σ_{s': φ(s') = q'} P(s'|s, a), and its fiber under a kernel K is
{p ≥ 0: D_s p = K(·|φ(s))}. On the event clock, a silent step is represented by the next event,
whose distribution is again K(·|φ(s)).
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from playalike.core import validation
from playalike.core.arrays import (
    CsrRows,
    Floats,
    Ints,
    Mask,
    Sparse,
    jit_compile,
    normalize_rows,
    sum_by_index,
)
from playalike.core.errors import InputError
from playalike.core.linear_programs import check_program_size
from playalike.core.parallel import run_over_ranges
from playalike.core.simplex import Programs
from playalike.core.sparse_rows import validate_dense_rows
from playalike.tabular.mdp.semantics import Semantics
from playalike.tabular.mdp.values import compute_occupancy
from playalike.tabular.mdp.world import World

OTHER_SYMBOL = -1


def signature(world: World, semantics: Semantics, state: int) -> Floats:
    """Return D_s, shape (C, Q, A): the probability of (intent, next situation) for each action."""
    state, action_count = (
        validation.validate_integer("state", state, 0, world.n_states - 1),
        world.n_actions,
    )
    rows = sparse.coo_array(world.transitions[state * action_count : (state + 1) * action_count])
    probabilities = np.zeros((*_get_kernel_shape(semantics)[1:], action_count))
    intent = semantics.get_intent_table(world)[state, rows.row]
    np.add.at(probabilities, (intent, semantics.situation[rows.col], rows.row), rows.data)
    return probabilities


def kernel_of(world: World, semantics: Semantics, policy: ArrayLike) -> Floats:
    """Return the (Q, C, Q) kernel of `policy`, with states weighted by their occupancy.

    The kernel's Markov chain has the policy's path distribution only if all states of a situation
    have the same distribution of (intent, next situation).
    """
    policy, shape = world.validate_policy("policy", policy), _get_kernel_shape(semantics)
    pair_occupancy = (compute_occupancy(world, policy)[:, None] + 1e-12) * policy
    visible = sparse.coo_array(split_by_clock(world, semantics)[0])
    origin, action = np.divmod(visible.row, world.n_actions)
    intent, situation = semantics.get_intent_table(world)[origin, action], semantics.situation
    symbol = np.ravel_multi_index((situation[origin], intent, situation[visible.col]), shape)
    weights = sum_by_index(
        symbol, pair_occupancy[origin, action] * visible.data, int(np.prod(shape))
    )
    return normalize_rows(weights.reshape(shape[0], -1)).reshape(shape)


def _get_kernel_shape(semantics: Semantics) -> tuple[int, int, int]:
    """Return (Q, C, Q)."""
    situation_count = len(semantics.situation_labels)
    return situation_count, len(semantics.intent_labels), situation_count


def split_by_clock(world: World, semantics: Semantics) -> tuple[Sparse, Sparse]:
    """Split `world.transitions` into visible and silent parts, each of shape (S*A, S)."""
    transitions = world.transitions
    if semantics.clock == "step":
        return transitions, sparse.csr_array(transitions.shape)
    observation = semantics.encode_observations(world)
    is_silent = (
        np.repeat(observation, np.diff(transitions.indptr[:: world.n_actions]))
        == observation[transitions.indices]
    )
    parts = transitions.copy(), transitions.copy()
    for part, is_kept in zip(parts, (~is_silent, is_silent), strict=True):
        part.data *= is_kept
        part.eliminate_zeros()
    return parts


def validate_kernel(world: World, semantics: Semantics, kernel: ArrayLike) -> Floats:
    """Return the (Q, C, Q) `kernel` with exact row sums, and zeros for terminal situations."""
    semantics.get_intent_table(world)
    shape, labels = _get_kernel_shape(semantics), semantics.situation_labels
    is_nonterminal = sum_by_index(semantics.situation, ~world.terminal) > 0
    if (is_mixed := world.terminal & is_nonterminal[semantics.situation]).any():
        state = int(np.argmax(is_mixed))
        raise InputError(
            f"situation {labels[semantics.situation[state]]} contains terminal state {state} "
            "and non-terminal states, so a kernel cannot represent termination. Assign terminal "
            "states to a separate situation."
        )
    table = validation.validate_finite_array("kernel", kernel, shape).reshape(shape[0], -1)
    table = validate_dense_rows(
        table, is_nonterminal, lambda row: f"kernel: the row of situation {labels[row]}"
    )
    table = table.reshape(shape)
    if semantics.clock == "event" and (self_transitions := np.einsum("qcq->q", table)).any():
        raise InputError(
            f"kernel has a transition from situation {labels[np.argmax(self_transitions)]} to "
            "itself, which is not an event. Set those entries to 0, or use the step clock."
        )
    return table


@dataclass(frozen=True)
class Signatures:
    """The constraints D_s p = K(·|φ(s)) of all states, and each row's symbol index c·Q + q'.

    The symbols that have probability 0 under the kernel share one row, with index `OTHER_SYMBOL`.
    """

    programs: Programs
    symbol: Ints


def build_signatures(world: World, semantics: Semantics, kernel: Floats) -> Signatures:
    """Build the fiber constraints of a validated `kernel`."""
    situation_count, situation = len(kernel), semantics.situation
    targets = np.hstack([kernel.reshape(situation_count, -1), np.zeros((situation_count, 1))])
    has_row = targets > 0
    has_row[:, -1] = has_row.any(axis=1) & ~has_row[:, :-1].all(axis=1)
    row_offset = np.cumsum(has_row, axis=1, dtype=np.int32) - 1
    symbol_row = np.where(has_row, row_offset, row_offset[:, -1:])[:, :-1].reshape(kernel.shape)

    row_counts = has_row.sum(axis=1)
    bounds = np.append(0, np.cumsum(row_counts[situation]))
    check_program_size(int(bounds[-1]), world.n_actions)
    shift = (np.cumsum(row_counts) - row_counts)[situation] - bounds[:-1]
    entry = np.arange(bounds[-1]) + np.repeat(shift, row_counts[situation])
    symbol = np.append(np.arange(kernel[0].size), OTHER_SYMBOL)[np.nonzero(has_row)[1]][entry]
    matrix = np.empty((bounds[-1], world.n_actions))
    programs = Programs(bounds, matrix, targets[has_row][entry], np.zeros(bounds[-1], bool))

    visible, silent = split_by_clock(world, semantics)
    labels = (
        situation.astype(np.uint32),
        semantics.get_intent_table(world),
        world.allowed,
        symbol_row,
    )
    run_over_ranges(
        _fill_signature_rows,
        world.n_states,
        visible.nnz,
        CsrRows.from_sparse(visible),
        *labels,
        bounds,
        matrix,
    )
    if silent.nnz:
        silent_probabilities = silent.sum(axis=1).reshape(world.rewards.shape)
        matrix += programs.target[:, None] * silent_probabilities[programs.get_row_states()]
    return Signatures(programs, symbol)


@jit_compile
def _fill_signature_rows(
    first_state: int,
    end_state: int,
    transitions: CsrRows,
    situation: Ints,
    intent: Ints,
    allowed: Mask,
    symbol_row: Ints,
    program_bounds: Ints,
    matrix: Floats,
) -> None:
    """Write D_s into `matrix`, for the states in [first_state, end_state).

    `symbol_row[q, c, q']` is the offset of a symbol's row within the rows of one state.
    """
    bounds, column, weight = transitions
    action_count = matrix.shape[1]
    for state in range(first_state, end_state):
        first_row, state_situation = program_bounds[state], situation[state]
        for row in range(first_row, program_bounds[state + 1]):
            for action in range(action_count):
                matrix[row, action] = 0
        for action in range(action_count):
            if symbol_row.size == 1:
                matrix[first_row, action] = allowed[state, action]
                continue
            pair_index, action_intent = (
                state * action_count + action,
                np.uint64(intent[state, action]),
            )
            for entry in range(bounds[pair_index], bounds[pair_index + 1]):
                matrix_row = np.uint64(
                    first_row + symbol_row[state_situation, action_intent, situation[column[entry]]]
                )
                matrix[matrix_row, action] += weight[entry]
