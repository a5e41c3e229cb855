"""The optimal policy subject to a given kernel, by constrained policy iteration."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from playalike.core import validation
from playalike.core.arrays import Floats, Ints, divide_or_zero, freeze_array
from playalike.core.errors import InputError, NotConvergedError
from playalike.core.limits import MAX_SLOWDOWN
from playalike.core.linear_programs import build_wait_constraints, relax_programs, stack_programs
from playalike.core.parallel import limit_blas_threads
from playalike.core.reachability import mark_reaching_states
from playalike.core.simplex import Programs, Tableaux, find_feasible_tableaux
from playalike.tabular.fibers.infeasibility import resolve_empty_fibers
from playalike.tabular.fibers.policy_iteration import (
    MAX_SWEEPS,
    Dynamics,
    IterationResult,
    SharedChain,
    run_policy_iteration,
)
from playalike.tabular.fibers.signatures import (
    Signatures,
    build_signatures,
    split_by_clock,
    validate_kernel,
)
from playalike.tabular.fibers.solution import Duals, FiberSolution, Residuals, arrange_duals
from playalike.tabular.mdp.semantics import Semantics
from playalike.tabular.mdp.world import World

_MAX_EXPECTED_STEPS = 1e6


@limit_blas_threads()
def solve_fiber(
    world: World,
    semantics: Semantics,
    kernel: ArrayLike,
    zeta: float = 0.0,
    *,
    rivals: Sequence[World] = (),
    max_sweeps: int = MAX_SWEEPS,
) -> FiberSolution:
    """Return the optimal policy whose symbols follow K(c, q'|q) in every state.

    Its paths therefore have the distribution of the Markov chain K.

    Args:
        world: supplies the transitions and rewards that define value.
        semantics: on the event clock, the kernel describes events. The expected wait for one
            may be at most four times the minimum over feasible policies.
        kernel: (Q, C, Q), in sorted label order. Rows of terminal situations are ignored.
        zeta: the maximum total variation between a state's row and the kernel's.
        rivals: other candidates for the true world. The constraints hold in all of them.
        max_sweeps: reaching this many sweeps of policy iteration raises `NotConvergedError`.

    Raises:
        EmptyFiberError: with the state, a separating direction and the minimum feasible ζ.
    """
    kernel, zeta = (
        validate_kernel(world, semantics, kernel),
        validation.validate_unit_interval("zeta", zeta),
    )
    max_sweeps, is_event_clock = (
        validation.validate_integer("max_sweeps", max_sweeps, 1),
        semantics.clock == "event",
    )
    if is_event_clock and (zeta or rivals):
        raise InputError(
            'semantics.clock is "event", but zeta and rivals require the step clock. '
            'Pass clock="step", or omit zeta and rivals.'
        )
    signatures = [
        build_signatures(candidate, semantics, kernel)
        for candidate in (world, *_validate_rivals(world, rivals))
    ]
    programs, row_indices, tableaux = _build_feasible_programs(
        world, signatures, zeta, kernel.shape[1:]
    )

    waits = shared_chain = None
    if is_event_clock:
        silent = split_by_clock(world, semantics)[1]
        min_waits = _minimize_expected_steps(
            Dynamics.from_world(world)._replace(transitions=silent), programs, tableaux
        )
        waits = freeze_array(MAX_SLOWDOWN * min_waits)
        programs, row_indices = stack_programs([programs, build_wait_constraints(silent, waits)])
        tableaux = find_vertices(programs)
    elif zeta == 0:
        shared_chain = _build_situation_chain(world, semantics, kernel)
    iteration = solve_constrained(
        Dynamics.from_world(world), programs, tableaux, shared_chain, max_sweeps
    )

    primal, dual, objective = iteration.optimum.residuals.max(axis=1).tolist()
    residuals = Residuals(primal, dual, objective, _compute_bellman_residual(iteration))
    effective_horizon = (
        1 + shared_chain.correction_matrix.sum(axis=1).max()
        if shared_chain
        else divide_or_zero(1, 1 - world.discount) or np.inf
    )
    return FiberSolution(
        policy=freeze_array(np.ascontiguousarray(iteration.optimum.point[:, : world.n_actions])),
        values=freeze_array(iteration.values),
        value=float(world.start @ iteration.values),
        residuals=residuals,
        distance_bound=float(effective_horizon * residuals.step_loss),
        duals=_build_duals(iteration, signatures, row_indices, kernel.shape, zeta, waits),
        zeta=zeta,
        waits=waits,
        sweeps=iteration.sweep_count,
    )


def solve_unconstrained(world: World) -> FiberSolution:
    """Return the optimal policy, as the fiber optimum for semantics that constrain nothing."""
    trivial_semantics = Semantics(world.terminal, np.zeros(world.n_actions))
    situation_count = len(trivial_semantics.situation_labels)
    # Termination is always observable, so with terminal states ζ = 1 removes its constraint.
    return solve_fiber(
        world,
        trivial_semantics,
        np.full((situation_count, 1, situation_count), 1 / situation_count),
        zeta=situation_count - 1,
    )


def solve_constrained(
    dynamics: Dynamics,
    programs: Programs,
    tableaux: Tableaux,
    shared_chain: SharedChain | None = None,
    max_sweeps: int = MAX_SWEEPS,
) -> IterationResult:
    """Run policy iteration. At discount 1, start from the policy with the shortest episodes."""
    if dynamics.discount == 1 and shared_chain is None:
        _minimize_expected_steps(dynamics, programs, tableaux)
    return run_policy_iteration(dynamics, programs, tableaux, shared_chain, max_sweeps)


def find_vertices(programs: Programs) -> Tableaux:
    """Find a vertex of each of `programs`, which must be known to be feasible."""
    tableaux, is_empty = find_feasible_tableaux(programs)
    if is_empty.any():
        raise NotConvergedError(
            f"The fiber of state {np.argmax(is_empty)} is feasible, but rounding error prevented "
            "the simplex method from finding a vertex."
        )
    return tableaux


def _validate_rivals(world: World, rivals: Sequence[World]) -> Sequence[World]:
    for index, rival in enumerate(rivals):
        if not np.array_equal(rival.allowed, world.allowed):
            raise InputError(
                f"rivals[{index}] is {rival}; expected the same states, terminal states and "
                "allowed actions as world. Correct it, or remove it from rivals."
            )
    return rivals


def _build_feasible_programs(
    world: World, signatures: list[Signatures], zeta: float, shape: tuple[int, ...]
) -> tuple[Programs, list[Ints], Tableaux]:
    """Return the combined programs, the row indices of each part, and feasible tableaux."""

    def combine_programs() -> tuple[Programs, list[Ints]]:
        world_programs = [signature.programs for signature in signatures]
        return (
            relax_programs(world_programs, world.allowed, zeta)
            if zeta
            else stack_programs(world_programs)
        )

    programs, row_indices = combine_programs()
    tableaux, is_empty = find_feasible_tableaux(programs)
    if is_empty.any():
        resolve_empty_fibers(signatures, world.allowed, is_empty, zeta, shape)
        programs, row_indices = combine_programs()
        tableaux = find_vertices(programs)
    return programs, row_indices, tableaux


def _minimize_expected_steps(dynamics: Dynamics, programs: Programs, tableaux: Tableaux) -> Floats:
    """Pivot `tableaux` to the policy with the fewest expected steps, and return those, shape (S,).

    The rows of `dynamics.transitions` may sum to less than 1, and the remainder is termination.
    """
    step_cost_dynamics = dynamics._replace(
        rewards=-1.0 * dynamics.allowed, discount=1 - 0.1 / _MAX_EXPECTED_STEPS
    )
    expected_steps = -run_policy_iteration(step_cost_dynamics, programs, tableaux).values
    if expected_steps.max() > _MAX_EXPECTED_STEPS:
        raise InputError(
            f"From state {expected_steps.argmax()}, no policy within the fibers reaches a terminal "
            f"state or, on the event clock, the next event within {_MAX_EXPECTED_STEPS:,.0f} "
            "expected steps. Correct the kernel, or that state's actions."
        )
    return expected_steps.clip(min=0)


def _build_situation_chain(world: World, semantics: Semantics, kernel: Floats) -> SharedChain:
    transitions = kernel.sum(axis=1)
    is_terminal = ~transitions.any(axis=1)
    if (
        world.discount == 1
        and not (
            can_terminate := mark_reaching_states(sparse.csr_array(transitions), is_terminal)
        ).all()
    ):
        raise InputError(
            f"discount is 1, but under the kernel an episode in situation "
            f"{semantics.situation_labels[np.argmin(can_terminate)]} never ends. Make a terminal "
            "situation reachable from it, or pass a discount below 1."
        )
    return SharedChain.from_blocks(semantics.situation, world.discount * transitions * ~is_terminal)


def _compute_bellman_residual(iteration: IterationResult) -> float:
    # The added term bounds the rounding error of `gaps`.
    return float(
        np.abs(iteration.bellman_residuals).max() + 4 * np.spacing(np.abs(iteration.values).max())
    )


def _build_duals(
    iteration: IterationResult,
    signatures: list[Signatures],
    row_indices: list[Ints],
    shape: tuple[int, ...],
    zeta: float,
    waits: Floats | None,
) -> Duals:
    duals, state_count = iteration.optimum.duals, len(iteration.values)
    state, has_constraints = (
        signatures[0].programs.get_row_states(),
        np.diff(signatures[0].programs.bounds) > 0,
    )
    symbol_duals, shifts = zip(
        *(
            arrange_duals(duals[rows], state, signatures[0].symbol, (state_count, *shape[1:]))
            for rows in row_indices[: len(signatures)]
        ),
        strict=True,
    )
    offset, wait = iteration.values + sum(shifts), np.zeros(state_count)
    if zeta:
        offset[has_constraints] += duals[row_indices[-1]]
    if waits is not None:
        wait[waits > 0] = duals[row_indices[-1]].clip(min=0)
        offset -= divide_or_zero(wait, waits)
    return Duals(symbol_duals, offset, wait)
