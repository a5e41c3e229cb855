"""The predictive fiber: the policies that preserve a source's path distribution at all horizons.

U is the predictive-state basis of the source π0: it spans the probabilities of all finite futures,
as functions of the state. With M the path operators, an action distribution p is in the fiber of
state s if (M^p[c, q'] U)(s) = (M^π0[c, q'] U)(s) for every symbol (c, q'). On the event clock, with
N the silent transitions and W = (I - N0)^-1 M0 U for the source, the condition is
N^p W + M^p U = W, and the expected waits are bounded.

U is constant on the blocks of the source's partition refinement, so it is computed on the quotient.
If it would be too large, the block indicators replace it, which gives a smaller fiber and the same
path distribution.

Neither the closure of U nor the constraints enumerate the symbols. They use a few random linear
combinations (probes), which have the same span with probability 1.
"""

from dataclasses import dataclass
from typing import Any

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
    scale_rows,
)
from playalike.core.limits import MAX_SLOWDOWN
from playalike.core.linear_programs import (
    build_wait_constraints,
    check_program_size,
    restrict_programs,
    stack_programs,
)
from playalike.core.parallel import run_over_ranges
from playalike.core.partition_refinement import (
    refine_partition,
    select_state_rows,
    sum_block_columns,
)
from playalike.core.reachability import mark_reaching_states
from playalike.core.simplex import Programs
from playalike.tabular.fibers.policy_iteration import Dynamics
from playalike.tabular.fibers.signatures import split_by_clock
from playalike.tabular.fibers.solve import find_vertices, solve_constrained
from playalike.tabular.mdp.semantics import Semantics
from playalike.tabular.mdp.world import World

_PROBABILITY_TOLERANCE = 1e-13
_MIN_SINGULAR_VALUE = 1e-10
_CLOSURE_PROBE_COUNT = 32
_OVERSAMPLING = 4
_MAX_BASIS_ENTRIES = 10_000_000
_CLOSURE_OPERATION_BUDGET = 2e10
_CHUNK_ENTRIES = 2_000_000


@dataclass(frozen=True, eq=False)
class SourceFibers:
    """The constraints of the predictive fiber of `source`, in each state."""

    world: World
    source: Floats
    equalities: Programs  # orthonormal rows
    wait_constraints: Programs  # the limits on the expected steps to the next event

    def build_programs(self) -> Programs:
        """Return the equality and wait constraints together."""
        return stack_programs([self.equalities, self.wait_constraints])[0]

    def find_best_policy(self) -> Floats:
        """Return the optimal (S, A) policy. It equals `source` in the states that gain nothing."""
        world = self.world
        # States from which the source may not terminate are unreachable, so they are not optimized.
        chain = world.chain(self.source)
        is_fixed = world.terminal.copy()
        if world.discount == 1:
            is_fixed |= mark_reaching_states(chain, ~mark_reaching_states(chain, world.terminal))
        programs = restrict_programs(self.build_programs(), ~is_fixed)
        iteration = solve_constrained(Dynamics.from_world(world), programs, find_vertices(programs))
        action_values = world.compute_action_values(iteration.values)
        advantage = ((iteration.optimum.point - self.source) * action_values).sum(axis=1)
        is_fixed |= advantage <= 1e-12 * np.abs(action_values).max(axis=1)
        return np.where(is_fixed[:, None], self.source, iteration.optimum.point)


def build_source_fibers(world: World, semantics: Semantics, source: Floats) -> SourceFibers:
    """Build the predictive fibers of the validated (S, A) policy `source`."""
    intents, rng = semantics.get_intent_table(world), np.random.default_rng(0)
    visible, silent = split_by_clock(world, semantics)
    quotient = _Quotient(world, semantics, source, visible, silent)
    bases = _compute_predictive_bases(quotient, rng)
    probe_count, block = world.n_actions + _OVERSAMPLING, quotient.block
    check_program_size(source.size, probe_count)

    columns, responses = (
        np.zeros((source.size, probe_count + 1)),
        np.zeros((quotient.size, probe_count)),
    )
    for intent, operator in enumerate(quotient.visible_operators):
        probes, pair_indices = (
            _sample_probes(quotient, bases, probe_count, rng),
            np.flatnonzero(intents == intent),
        )
        columns[pair_indices, :probe_count] = visible[pair_indices] @ probes[block]
        responses += operator @ probes
    waits = np.zeros(world.n_states)
    if silent.nnz:
        columns[:, :probe_count] += silent @ quotient.apply_resolvent(responses)[block]
        waits = MAX_SLOWDOWN * quotient.apply_resolvent(np.ones((quotient.size, 1)))[block, 0]
    columns[:, probe_count] = world.allowed.ravel()
    equalities = _build_orthonormal_constraints(
        columns.reshape(*source.shape, -1), source, world.allowed
    )
    return SourceFibers(world, source, equalities, build_wait_constraints(silent, waits))


class _Quotient:
    """The source's operators on the blocks of its refinement, which are ordered by situation."""

    def __init__(
        self, world: World, semantics: Semantics, source: Floats, visible: Sparse, silent: Sparse
    ) -> None:
        state_count, operator_count = world.n_states, len(semantics.intent_labels) + 1
        state, action = np.nonzero(source)

        def average_over_source(transitions: Sparse, operator_index: Ints | int) -> Sparse:
            coordinates = (
                state * operator_count + operator_index,
                state * world.n_actions + action,
            )
            shape = (state_count * operator_count, source.size)
            return sparse.csr_array((source[state, action], coordinates), shape=shape) @ transitions

        operators = average_over_source(
            visible, semantics.get_intent_table(world)[state, action]
        ) + average_over_source(silent, operator_count - 1)
        observation = factorize_columns(semantics.encode_observations(world))
        self.block = factorize_columns(
            observation, refine_partition(operators, observation, _PROBABILITY_TOLERANCE)[0]
        )
        representatives = find_first_indices(self.block)
        self.size, self.bounds = (
            len(representatives),
            np.append(0, np.cumsum(np.bincount(observation[representatives]))),
        )
        operators = sum_block_columns(
            select_state_rows(operators, representatives, state_count), self.block
        )
        *self.visible_operators, silent_operator = (
            operators[operator_index::operator_count] for operator_index in range(operator_count)
        )
        self.entry_count = operators.nnz

        event_probabilities: Floats = np.sum(
            [operator.sum(axis=1) for operator in self.visible_operators], axis=0
        )
        self._can_reach_event = mark_reaching_states(silent_operator, event_probabilities > 0)
        self._lu_factor = None
        if silent.nnz:
            silent_operator = scale_rows(silent_operator, self._can_reach_event * 1.0)
            silent_operator.setdiag(0)
            # Summing the outflow avoids the cancellation in 1 - N(s, s), so long waits stay
            # accurate.
            outflow = np.where(
                self._can_reach_event, event_probabilities + silent_operator.sum(axis=1), 1
            )
            self._lu_factor = linalg.splu(
                sparse.csc_array(sparse.diags_array(outflow) - silent_operator)
            )
            self.entry_count += self._lu_factor.nnz

    def apply_resolvent(self, columns: Floats) -> Floats:
        """Apply (I - N)^-1 to `columns`. Blocks that cannot reach an event get zero."""
        if self._lu_factor is None:
            return columns
        return (
            self._lu_factor.solve(columns * self._can_reach_event[:, None])
            * self._can_reach_event[:, None]
        )


def _compute_predictive_bases(
    quotient: _Quotient, rng: np.random.Generator
) -> dict[int, Floats] | None:
    """Return an orthonormal basis of U for each situation in which U is rank deficient.

    Return None if the bases exceed `_MAX_BASIS_ENTRIES` or `_CLOSURE_OPERATION_BUDGET`.
    """
    block_counts, bounds = np.diff(quotient.bounds), quotient.bounds
    bases = {
        int(q): np.full((block_counts[q], 1), block_counts[q] ** -0.5)
        for q in np.flatnonzero(block_counts > 1)
    }
    operation_count, has_grown = 0.0, True
    while has_grown and bases:
        entry_count = sum(basis.size for basis in bases.values())
        probe_cost = (entry_count + 10 * quotient.size + 1000 * len(bases)) * (
            len(quotient.visible_operators) + 4
        )
        operation_count += _CLOSURE_PROBE_COUNT * (probe_cost + quotient.entry_count)
        if entry_count > _MAX_BASIS_ENTRIES or operation_count > _CLOSURE_OPERATION_BUDGET:
            return None
        probe_images: Any = sum(
            operator @ _sample_probes(quotient, bases, _CLOSURE_PROBE_COUNT, rng)
            for operator in quotient.visible_operators
        )
        responses, has_grown = quotient.apply_resolvent(probe_images), False
        for situation, basis in list(bases.items()):
            new_directions = _find_new_directions(
                basis, responses[bounds[situation] : bounds[situation + 1]]
            )
            bases[situation], has_grown = (
                np.hstack([basis, new_directions]),
                has_grown or new_directions.size > 0,
            )
            if bases[situation].shape[1] >= block_counts[situation]:
                del bases[situation]
    return bases


def _find_new_directions(basis: Floats, vectors: Floats) -> Floats:
    """Return orthonormal columns that span the part of `vectors` orthogonal to `basis`."""
    for threshold in (_MIN_SINGULAR_VALUE, 0.5):
        vectors = vectors - basis @ (basis.T @ vectors)
        directions, singular_values, _ = np.linalg.svd(vectors, full_matrices=False)
        vectors = directions[:, singular_values > threshold]
    return vectors


def _sample_probes(
    quotient: _Quotient, bases: dict[int, Floats] | None, count: int, rng: np.random.Generator
) -> Floats:
    """Sample `count` random vectors in the span of U, with entries of magnitude about 1."""
    probes = rng.standard_normal((quotient.size, count))
    for situation, basis in (bases or {}).items():
        (size, rank), first_block = basis.shape, quotient.bounds[situation]
        probes[first_block : first_block + size] = (
            basis @ probes[first_block : first_block + rank] * np.sqrt(size / rank)
        )
    return probes


def _build_orthonormal_constraints(columns: Floats, source: Floats, allowed: Mask) -> Programs:
    """Reduce `columns`, shape (S, A, probes), to a minimal orthonormal set of equality rows.

    The right-hand sides are chosen so that `source` satisfies them.
    """

    def reduce_states(first_state: int, end_state: int) -> list[tuple[Ints, Floats]]:
        chunk_results: list[tuple[Ints, Floats]] = []
        stride = _CHUNK_ENTRIES // columns[0].size + 1
        for chunk_start in range(first_state, end_state, stride):
            chunk = slice(chunk_start, min(end_state, chunk_start + stride))
            directions, singular_values, _ = np.linalg.svd(columns[chunk], full_matrices=False)
            rows = directions.transpose(0, 2, 1) * allowed[chunk, None]
            is_kept = singular_values > _MIN_SINGULAR_VALUE
            chunk_results.append((is_kept.sum(axis=1), rows[is_kept]))
        return chunk_results

    chunks = [
        result
        for part in run_over_ranges(reduce_states, len(source), columns.size)
        for result in part
    ]
    ranks, matrix = (np.concatenate(arrays) for arrays in zip(*chunks, strict=True))
    target = np.einsum("ra,ra->r", matrix, np.repeat(source, ranks, axis=0))
    matrix[target < 0] *= -1
    return Programs(
        np.append(0, np.cumsum(ranks)), matrix, abs(target), np.zeros(len(target), bool)
    )
