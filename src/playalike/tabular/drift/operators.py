"""A policy's path distribution, as the sparse observable operators of a hidden Markov model.

With the situation map φ and the intent map χ, the operator of intent c and next situation q' is
M[c, q'](s, s') = Σ_a π(a|s) 1{χ(s, a) = c} P(s'|s, a) 1{φ(s') = q'}. A path's probability is a
product of these operators. On the event clock, the transitions that keep the situation form the
silent matrix N, each operator becomes (I - N)^-1 M, and "no further event" is an additional
terminal outcome.

Every entry is linear in the policy, so the sparsity pattern is built once, and each policy only
supplies its values.
"""

import copy

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from playalike.core.arrays import (
    Floats,
    Ints,
    Mask,
    Sparse,
    factorize_columns,
    find_first_indices,
    sum_by_index,
)
from playalike.core.reachability import mark_reaching_states
from playalike.tabular.drift.forward_recursion import Layout, PathOperator
from playalike.tabular.mdp.semantics import Semantics
from playalike.tabular.mdp.world import World

_PIVOT_TOLERANCE, _LEAK_PROBABILITY = 1e-15, 1e-13


class Operators:
    """The sparsity pattern of the path operators of `world`.

    It covers the policies whose support is within the (S, A) mask `is_used`.
    """

    def __init__(self, world: World, semantics: Semantics, is_used: Mask) -> None:
        intents = semantics.get_intent_table(world).ravel()
        self._is_event_clock = semantics.clock == "event"
        self._shape = is_used.shape
        pair_index = np.repeat(np.arange(is_used.size), np.diff(world.transitions.indptr))
        entry = np.flatnonzero(is_used.ravel()[pair_index])
        pair_index = pair_index[entry]
        origin, target, intent = (
            pair_index // is_used.shape[1],
            world.transitions.indices[entry],
            intents[pair_index],
        )

        # One extra absorbing state, in its own situation, represents "no further event".
        no_event_state = world.n_states
        observation = semantics.encode_observations(world)
        situation = factorize_columns(np.append(observation, observation.max() + 1))
        is_silent = self._is_event_clock & (situation[origin] == situation[target])
        self._position = _compute_state_positions(situation, origin[is_silent], target[is_silent])
        if self._is_event_clock:
            nonterminal_states = np.flatnonzero(~world.terminal)
            origin = np.append(origin, nonterminal_states)
            target = np.append(target, np.full(len(nonterminal_states), no_event_state))
            intent = np.append(np.where(is_silent, 0, intent), np.zeros_like(nonterminal_states))
            is_silent = np.append(is_silent, np.zeros(len(nonterminal_states), bool))

        # Silent symbols sort last, so the visible symbols are a prefix.
        symbol = factorize_columns(is_silent * 1, situation[origin], intent, situation[target])
        segment = factorize_columns(symbol, self._position[origin])
        edge = factorize_columns(segment, self._position[target])
        edge_entry = find_first_indices(edge)
        self._origin, self._target = (
            self._position[origin[edge_entry]],
            self._position[target[edge_entry]],
        )
        self._is_silent = is_silent[edge_entry]
        self._no_event_edges = np.flatnonzero(target[edge_entry] == no_event_state)
        self.layout = _build_layout(
            np.sort(situation),
            symbol[edge_entry],
            segment[edge_entry],
            self._origin,
            self._target,
            self._is_silent,
        )
        order = np.argsort(edge[: len(entry)], kind="stable")
        self._entry = entry[order]
        self._policy_to_edges = sparse.csr_array(
            (
                world.transitions.data[self._entry],
                pair_index[order].astype(np.int32),
                _compute_offsets(edge[order], len(edge_entry)).astype(np.int32),
            ),
            shape=(len(edge_entry), is_used.size),
        )

    def replace_probabilities(self, probabilities: Floats) -> Operators:
        """Return a copy of these operators with `probabilities` in place of `transitions.data`."""
        operators = copy.copy(self)
        pattern = (self._policy_to_edges.indices, self._policy_to_edges.indptr)
        operators._policy_to_edges = sparse.csr_array(
            (probabilities[self._entry], *pattern), self._policy_to_edges.shape
        )
        return operators

    def reorder_states(self, start: Floats) -> Floats:
        """Return the (S,) distribution `start` in the state order of `layout`."""
        return sum_by_index(self._position[:-1], start, len(self._position))

    def build_operator(self, policy: Floats) -> PathOperator:
        """Return the entries of the pattern for the (S, A) `policy`."""
        size = len(self._position)
        weight = self._policy_to_edges @ policy.ravel()
        factors = self._factorize_silent_chain(weight) if self._is_event_clock else _EMPTY_FACTORS
        mass = np.add.reduceat(weight, self.layout.edges[:-1].astype(np.intp))
        visible_segments = self.layout.state_segment
        return PathOperator(
            weight,
            mass,
            sum_by_index(self.layout.state[visible_segments], mass[visible_segments], size),
            *factors,
        )

    def compute_policy_gradient(self, edge_gradient: Floats) -> Floats:
        """Convert a gradient by edge weights to one by the (S, A) policy, by the chain rule."""
        return (self._policy_to_edges.T @ edge_gradient).reshape(self._shape)

    def _factorize_silent_chain(
        self, weight: Floats, leak: float = 0.0
    ) -> tuple[Ints, Ints, Ints, Floats]:
        """Return the LU factors of I - N, as the `factor_*` fields of `PathOperator`.

        `weight` is modified in place: a state that cannot reach an event moves to the "no further
        event" state, and every other non-terminal state does so with weight `leak`.
        """
        size, is_silent = len(self._position), self._is_silent
        silent_entries = (weight[is_silent], (self._origin[is_silent], self._target[is_silent]))
        has_event = sum_by_index(self._origin, weight * ~is_silent, size) > 0
        is_stalled = ~mark_reaching_states(
            sparse.csr_array(silent_entries, shape=(size, size)), has_event
        )
        weight[is_stalled[self._origin]] = 0
        weight[self._no_event_edges] = np.maximum(
            is_stalled[self._origin[self._no_event_edges]], leak
        )

        # Summing the outflow avoids the cancellation in 1 - N(s, s), so long waits stay accurate.
        is_off_diagonal = self._origin != self._target
        diagonal = sum_by_index(self._origin, weight * is_off_diagonal, size)
        is_silent_off_diagonal = is_silent & is_off_diagonal
        off_diagonal_entries = (
            weight[is_silent_off_diagonal],
            (self._origin[is_silent_off_diagonal], self._target[is_silent_off_diagonal]),
        )
        system = sparse.diags_array(np.where(diagonal > 0, diagonal, 1.0)) - sparse.csc_array(
            off_diagonal_entries, shape=(size, size)
        )
        try:
            factor = _factorize_lu(system, "NATURAL")
            has_valid_pivots = (factor.U.diagonal() > _PIVOT_TOLERANCE * diagonal).all()
        except RuntimeError:
            has_valid_pivots = False
        if not (has_valid_pivots or leak):
            # A cycle's exit probability was lost to rounding. Treat so long a wait as no event.
            weight[self._no_event_edges] = 0
            return self._factorize_silent_chain(weight, _LEAK_PROBABILITY)
        lu_matrix = sparse.csr_array(sparse.tril(factor.L, -1) + factor.U)
        lu_matrix.sort_indices()
        rows = np.repeat(np.arange(size), np.diff(lu_matrix.indptr))
        pivots = np.flatnonzero(lu_matrix.indices == rows)
        return (
            _cast_to_uint32(lu_matrix.indptr),
            _cast_to_uint32(pivots),
            _cast_to_uint32(lu_matrix.indices),
            lu_matrix.data,
        )


def _cast_to_uint32(values: Ints) -> Ints:
    # Unsigned indices let the compiled kernels skip the check for negative indices.
    return np.asarray(values).astype(np.uint32)


_EMPTY_INDICES = _cast_to_uint32(np.arange(0))
_EMPTY_FACTORS = (_EMPTY_INDICES, _EMPTY_INDICES, _EMPTY_INDICES, np.zeros(0))


def _factorize_lu(system: Sparse, ordering: str) -> linalg.SuperLU:
    # An M-matrix needs no pivoting, so the factors stay block diagonal by situation.
    options = {"SymmetricMode": True}
    return linalg.splu(sparse.csc_array(system), ordering, diag_pivot_thresh=0, options=options)


def _compute_state_positions(situation: Ints, origin: Ints, target: Ints) -> Ints:
    """Return each state's position: by situation, then in a fill-reducing order for I - N."""
    size = len(situation)
    rank = np.arange(size)
    if len(origin):
        adjacency = sparse.csr_array((np.ones(len(origin)), (origin, target)), shape=(size, size))
        rank = _factorize_lu(
            sparse.diags_array(adjacency.sum(axis=1) + 1) - adjacency, "MMD_AT_PLUS_A"
        ).perm_c
    return factorize_columns(situation, rank)


def _compute_offsets(sorted_codes: Ints, size: int) -> Ints:
    """Return the (size + 1,) offsets at which each code starts in `sorted_codes`."""
    return np.searchsorted(sorted_codes, np.arange(size + 1))


def _build_layout(
    situation: Ints, symbol: Ints, segment: Ints, origin: Ints, target: Ints, is_silent: Mask
) -> Layout:
    """Index sorted edges by situation, symbol and state.

    `situation` is indexed by state position. The other arrays have one entry per edge.
    """
    situation_count = int(situation[-1]) + 1
    state_bounds = _compute_offsets(situation, situation_count)
    symbol_edge, segment_edge = find_first_indices(symbol), find_first_indices(segment)
    visible_symbol_edges = symbol_edge[~is_silent[symbol_edge]]
    silent_symbol = np.full(situation_count, -1)
    silent_symbol[situation[origin[is_silent]]] = symbol[is_silent]
    visible_origin = origin[segment_edge[~is_silent[segment_edge]]]
    state_order = np.argsort(visible_origin, kind="stable")
    return Layout(
        states=state_bounds,
        symbols=_compute_offsets(situation[origin[visible_symbol_edges]], situation_count),
        silent_symbol=silent_symbol,
        arrival=situation[target[symbol_edge]],
        segments=_cast_to_uint32(_compute_offsets(symbol[segment_edge], len(symbol_edge))),
        state=_cast_to_uint32(origin[segment_edge]),
        symbol=symbol[segment_edge],
        edges=_cast_to_uint32(np.append(segment_edge, len(segment))),
        target=_cast_to_uint32(target - state_bounds[situation[target]]),
        state_segments=_compute_offsets(visible_origin[state_order], len(situation)),
        state_segment=state_order,
    )
