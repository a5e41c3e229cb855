"""An independent check of a fiber solution by weak duality, using none of the solver's code."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from playalike.core.arrays import Floats, Sparse
from playalike.tabular.fibers.solution import FiberSolution, Residuals
from playalike.tabular.mdp.semantics import Semantics
from playalike.tabular.mdp.world import World


@dataclass(frozen=True)
class FiberCheck:
    """The recomputed residuals and bound. Its truth value is true if `failures` is empty."""

    residuals: Residuals
    distance_bound: float
    failures: tuple[str, ...]

    def __bool__(self) -> bool:
        return not self.failures


def check_fiber(
    world: World,
    semantics: Semantics,
    kernel: ArrayLike,
    solution: FiberSolution,
    *,
    rivals: Sequence[World] = (),
    tolerance: float = 1e-8,
) -> FiberCheck:
    """Check that `solution` satisfies the constraints, and that its duals certify optimality.

    `tolerance` is absolute for the primal residual, and relative to the largest value or reward for
    the other residuals.
    """
    policy, values, duals, zeta = solution.policy, solution.values, solution.duals, solution.zeta
    is_nonterminal, (state_count, action_count) = ~world.terminal, policy.shape
    kernel_rows = np.asarray(kernel, dtype=float).reshape(len(semantics.situation_labels), -1)
    kernel_rows = kernel_rows / kernel_rows.sum(axis=1, keepdims=True).clip(min=1e-300)
    targets = (
        sparse.diags_array(is_nonterminal * 1.0)
        @ sparse.csr_array(kernel_rows)[semantics.situation]
    )
    pair_state = np.repeat(np.arange(state_count), action_count)
    policy_matrix = sparse.csr_array((policy.ravel(), (pair_state, np.arange(policy.size))))
    disallowed_probability = np.abs(policy[~world.allowed]).max(initial=0)
    violations = [
        -policy.min(),
        disallowed_probability,
        np.abs(policy.sum(axis=1) - is_nonterminal).max(),
    ]

    # For any action distribution in the fiber, the mean `dual_bound` is at most `dual_objective`.
    dual_bound, dual_objective = np.repeat(duals.offset, action_count), duals.offset.copy()
    for candidate, symbol_duals in zip((world, *rivals), duals.symbols, strict=True):
        signatures, silent = _build_signatures(candidate, semantics, kernel_rows.shape[1])
        signatures = signatures + sparse.diags_array(silent.sum(axis=1)) @ targets[pair_state]
        violations.append((abs(policy_matrix @ signatures - targets).sum(axis=1) / 2).max() - zeta)
        dual_bound += (signatures * symbol_duals[pair_state]).sum(axis=1)
        dual_range = (symbol_duals.max(axis=1) - symbol_duals.min(axis=1)).toarray().ravel()
        dual_objective += (targets * symbol_duals).sum(axis=1) + zeta * dual_range
    if solution.waits is not None:
        wait_coefficients = (1 + silent @ solution.waits) / solution.waits[pair_state].clip(min=1)
        violations.append((policy_matrix @ wait_coefficients).max() - 1)
        dual_bound += duals.wait.clip(min=0)[pair_state] * wait_coefficients
        dual_objective += duals.wait.clip(min=0)

    action_values = world.rewards.ravel() + world.discount * (world.transitions @ values)
    residuals = Residuals(
        primal=float(np.max(violations)),
        dual=float((action_values - dual_bound)[world.allowed.ravel()].max(initial=0)),
        objective=float(
            np.abs(dual_objective - policy_matrix @ action_values)[is_nonterminal].max(initial=0)
        ),
        bellman=float(np.abs(policy_matrix @ action_values - values).max()),
    )
    scale = max(np.abs(values).max(), np.abs(policy * world.rewards).max())
    failures = [
        f"The {name} residual is {residual:.3g}."
        for name, residual in vars(residuals).items()
        if not residual <= tolerance * (1 if name == "primal" else scale)
    ]
    if (solution.waits is None) == (semantics.clock == "event"):
        failures.append("The solution is for the other clock.")
    effective_horizon = _compute_max_expected_steps(world, semantics, kernel_rows, zeta)
    bound = effective_horizon * max(residuals.step_loss, 1e-300)
    if not bound <= solution.distance_bound + effective_horizon * tolerance * scale / 100 + 1e-290:
        failures.append(f"The duals bound the distance by {bound:.3g}, and by no less.")
    return FiberCheck(residuals, bound, tuple(failures))


def _build_signatures(
    world: World, semantics: Semantics, symbol_count: int
) -> tuple[Sparse, Sparse]:
    """Return the (S*A, C·Q) symbol probabilities, and the (S*A, S) silent transitions."""
    transitions, situation = sparse.coo_array(world.transitions), semantics.situation
    is_silent = situation[transitions.row // world.n_actions] == situation[transitions.col]
    is_silent &= semantics.clock == "event"
    intent = np.broadcast_to(semantics.intent, world.rewards.shape).ravel()[transitions.row]
    symbol = intent * len(semantics.situation_labels) + situation[transitions.col]
    return (
        sparse.csr_array(
            (transitions.data * ~is_silent, (transitions.row, symbol)),
            (transitions.shape[0], symbol_count),
        ),
        sparse.csr_array((transitions.data * is_silent, transitions.coords), transitions.shape),
    )


def _compute_max_expected_steps(
    world: World, semantics: Semantics, kernel_rows: Floats, zeta: float
) -> float:
    """Bound the expected discounted number of steps, for any policy within the fibers."""
    if zeta or semantics.clock == "event":
        return 1 / (1 - world.discount) if world.discount < 1 else np.inf
    nonterminal_situations = np.unique(semantics.situation[~world.terminal])
    transitions = kernel_rows.reshape(len(kernel_rows), -1, len(kernel_rows)).sum(axis=1)[
        np.ix_(nonterminal_situations, nonterminal_situations)
    ]
    expected_steps = np.linalg.solve(
        np.eye(len(nonterminal_situations)) - world.discount * transitions,
        np.ones(len(nonterminal_situations)),
    )
    return float(expected_steps.max(initial=1))
