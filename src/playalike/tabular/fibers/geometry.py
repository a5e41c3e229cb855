"""Projected gradient steps within a policy's fibers, and a dual certificate of optimality.

The fibers are the predictive ones. For a policy that follows a kernel K, they are
D_s p = K(·|φ(s)).
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from playalike.core import validation
from playalike.core.arrays import Floats, Mask, freeze_array, normalize_rows
from playalike.core.simplex import Programs, maximize_programs
from playalike.tabular.fibers.predictive import build_source_fibers
from playalike.tabular.fibers.solve import find_vertices
from playalike.tabular.mdp.semantics import Semantics
from playalike.tabular.mdp.values import build_resolvent, compute_advantages, compute_state_values
from playalike.tabular.mdp.world import World

_RELATIVE_TOLERANCE = 1e-9  # relative to the largest value or reward


@dataclass(frozen=True, repr=False, eq=False)
class NullspaceStep:
    """The policy π + η d, where d is the action values projected onto the fiber's null space."""

    policy: Floats  # (S, A)
    direction: Floats  # (S, A) d
    length: Floats  # (S,) η
    local_gain: Floats  # (S,) g = η |d|²
    gain: Floats  # (S,) (I - γ P)^-1 g under the new policy: the exact value increase

    def __repr__(self) -> str:
        changed_count = np.count_nonzero(self.length)
        return (
            f"NullspaceStep({changed_count} states moved, "
            f"values rise by up to {self.gain.max():.3g})"
        )


@dataclass(frozen=True, repr=False, eq=False)
class Optimality:
    """Whether a policy is optimal within its fibers, which is also this object's truth value.

    `prices` is the dual certificate: it bounds each action's advantage from above, and its mean
    under any action distribution in the fiber is at most `gaps`. In a state with a positive gap,
    `better` attains that gap.
    """

    optimal: bool
    gaps: Floats  # (S,)
    prices: Floats  # (S, A)
    better: Floats  # (S, A)

    def __bool__(self) -> bool:
        return self.optimal

    def __repr__(self) -> str:
        if self.optimal:
            return "Optimality(optimal)"
        return f"Optimality(a step in state {self.gaps.argmax()} can add {self.gaps.max():.3g})"


def nullspace_step(
    world: World, semantics: Semantics, policy: ArrayLike, fraction: float = 0.9
) -> NullspaceStep:
    """Improve `policy` at zero drift, by `fraction` of the longest feasible step.

    Only actions with positive probability are changed. So if `policy` has zeros, a zero step does
    not prove that it is optimal; use `optimality` for that.
    """
    policy = world.validate_policy("policy", policy)
    fraction = min(validation.validate_unit_interval("fraction", fraction), 1 - 1e-6)
    equalities = build_source_fibers(world, semantics, policy).equalities
    values = compute_state_values(world, policy)
    direction = project_to_nullspace(
        equalities, policy > 0, compute_advantages(world, policy, values)
    )
    direction *= np.abs(direction).max(axis=1, keepdims=True) > _compute_value_tolerance(
        world, values
    )
    max_lengths = np.divide(
        policy, -direction, out=np.full_like(policy, np.inf), where=direction < 0
    )
    length = fraction * np.nan_to_num(max_lengths.min(axis=1), posinf=0)
    new_policy = normalize_rows(policy + length[:, None] * direction)
    local_gain = length * (direction**2).sum(axis=1)
    gain = build_resolvent(world, new_policy).solve_right(local_gain)
    return NullspaceStep(*map(freeze_array, (new_policy, direction, length, local_gain, gain)))


def optimality(world: World, semantics: Semantics, policy: ArrayLike) -> Optimality:
    """Certify that `policy` is optimal within its predictive fibers, or return a better one."""
    policy = world.validate_policy("policy", policy)
    programs = build_source_fibers(world, semantics, policy).build_programs()
    values = compute_state_values(world, policy)
    advantages = compute_advantages(world, policy, values)
    optimum = maximize_programs(programs, find_vertices(programs), advantages, world.n_actions)
    rows = np.arange(len(optimum.duals))
    duals = sparse.csr_array((optimum.duals, rows, programs.bounds), (world.n_states, len(rows)))
    gaps = (duals @ programs.target).clip(min=0)
    is_improvable = gaps > _compute_value_tolerance(world, values)
    better_policy = np.where(is_improvable[:, None], optimum.point, policy)
    return Optimality(
        not is_improvable.any(), *map(freeze_array, (gaps, duals @ programs.matrix, better_policy))
    )


def project_to_nullspace(equalities: Programs, is_movable: Mask, vectors: Floats) -> Floats:
    """Project (S, A) `vectors` onto the null space of `equalities`, within `is_movable`."""
    ranks, projection = np.diff(equalities.bounds), vectors * is_movable
    for rank in np.unique(ranks[ranks > 0]):
        states = np.flatnonzero(ranks == rank)
        rows = equalities.matrix[equalities.bounds[states, None] + np.arange(rank)]
        _, singular_values, basis = np.linalg.svd(
            rows * is_movable[states, None], full_matrices=False
        )
        basis *= (singular_values > 1e-12)[..., None]
        # A second pass removes the rounding error of the first, which η would amplify.
        for _ in range(2):
            coefficients = np.einsum("sra,sa->sr", basis, projection[states])
            projection[states] -= np.einsum("sra,sr->sa", basis, coefficients)
    return projection * is_movable


def _compute_value_tolerance(world: World, values: Floats) -> float:
    return _RELATIVE_TOLERANCE * float(max(np.abs(values).max(), np.abs(world.rewards).max()))
