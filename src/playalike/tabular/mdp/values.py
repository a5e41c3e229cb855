"""Policy evaluation: values and occupancies, as the right and left solves with I - γ P.

P is the (S, S) transition matrix of a policy, and γ is the discount.
"""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from playalike.core.arrays import Floats, Sparse
from playalike.core.errors import InputError
from playalike.core.reachability import mark_reaching_states
from playalike.tabular.mdp.world import World

_MAX_DENSE_STATES = 300
_MAX_KRYLOV_ITERATIONS = 300
_MIN_TOLERANCE = 1e-12


# A relative residual that suffices when a later iteration corrects the error.
LOOSE_TOLERANCE = 1e-7


class Resolvent:
    """Applies (I - `matrix`)^-1 to a vector, from the left or the right.

    A rapidly mixing chain causes LU fill-in but suits Krylov methods, and a slowly mixing chain is
    the opposite. So BiCGSTAB is tried first, and sparse LU is used once it has failed. Small
    systems are solved densely.
    """

    def __init__(self, matrix: Sparse) -> None:
        self._matrix = matrix
        self._lu_factor: Any = None

    def solve_right(self, vector: Floats, tolerance: float = _MIN_TOLERANCE) -> Floats:
        """Return x with x = vector + matrix @ x, to a relative residual of `tolerance`."""
        return self._solve_system(self._matrix, vector, "N", max(tolerance, _MIN_TOLERANCE))

    def solve_left(self, vector: Floats, tolerance: float = _MIN_TOLERANCE) -> Floats:
        """Return x with x = vector + x @ matrix, to a relative residual of `tolerance`."""
        return self._solve_system(self._matrix.T, vector, "T", max(tolerance, _MIN_TOLERANCE))

    def _solve_system(
        self, matrix: Sparse, vector: Floats, transpose_flag: str, tolerance: float
    ) -> Floats:
        size, scale = len(vector), np.abs(vector).max()
        if size <= _MAX_DENSE_STATES:
            return np.linalg.solve(np.eye(size) - matrix.toarray(), vector)
        if scale == 0:
            return np.zeros(size)
        if self._lu_factor is None:
            system = linalg.LinearOperator((size, size), lambda x: x - matrix @ x, dtype=float)
            # A non-zero initial guess prevents a BiCGSTAB breakdown when `vector` is one-hot.
            x = np.random.default_rng(0).random(size) / size
            # A small system is cheap to factor, so it gets fewer iterations.
            max_iterations = min(_MAX_KRYLOV_ITERATIONS, 30 + size // 30)
            # BiCGSTAB stops on the 2-norm of the residual, so the maximum norm is checked too.
            for solver_tolerance in sorted({tolerance, _MIN_TOLERANCE}, reverse=True):
                with np.errstate(all="ignore"):
                    x, exit_code = linalg.bicgstab(
                        system,
                        vector / scale,
                        x,
                        rtol=solver_tolerance / 10,
                        maxiter=max_iterations,
                    )
                    max_residual = np.abs(system @ x - vector / scale).max()
                if max_residual <= max(
                    tolerance, _MIN_TOLERANCE * np.clip(np.abs(x).max(), 10, 1e4)
                ):
                    return x * scale
                if exit_code:
                    break
            self._lu_factor = linalg.splu(sparse.csc_array(sparse.eye_array(size) - self._matrix))
        return self._lu_factor.solve(vector, transpose_flag)


def build_resolvent(world: World, policy: Floats, policy_name: str = "the policy") -> Resolvent:
    """Return the resolvent (I - γ P)^-1 of `policy`.

    At discount 1, episodes from the start distribution must terminate; otherwise the `InputError`
    names `policy_name`. Unreachable states may be non-terminating, and are treated as if the
    episode ended after one step in them.
    """
    chain = world.chain(policy)
    if world.discount < 1:
        return Resolvent(world.discount * chain)
    has_full_support = np.array_equal(policy > 0, world.allowed)
    can_terminate = (
        ~world.endless_states if has_full_support else mark_reaching_states(chain, world.terminal)
    )
    if can_terminate.all():
        return Resolvent(chain)
    if (is_nonterminating := ~can_terminate & mark_reaching_states(chain.T, world.start > 0)).any():
        raise InputError(
            f"discount is 1, but under {policy_name} an episode in state "
            f"{np.argmax(is_nonterminating)} never ends. Make a terminal state reachable from that "
            "state, or pass a discount below 1."
        )
    return Resolvent(sparse.diags_array(can_terminate * 1.0) @ chain)


def compute_state_values(world: World, policy: Floats, policy_name: str = "the policy") -> Floats:
    """Return the (S,) expected discounted return from each state."""
    return build_resolvent(world, policy, policy_name).solve_right(
        (policy * world.rewards).sum(axis=1)
    )


def compute_start_value(world: World, policy: Floats, policy_name: str = "the policy") -> float:
    """Return the expected discounted return from the start distribution."""
    return float(world.start @ compute_state_values(world, policy, policy_name))


def compute_occupancy(world: World, policy: Floats) -> Floats:
    """Return the (S,) expected discounted number of steps taken in each state."""
    return build_resolvent(world, policy).solve_left(world.start).clip(min=0) * ~world.terminal


def compute_advantages(world: World, policy: Floats, values: Floats) -> Floats:
    """Return the (S, A) advantages Q(s, a) - Σ_b π(b|s) Q(s, b), or 0 for disallowed actions."""
    action_values = world.compute_action_values(values)
    return (action_values - (policy * action_values).sum(axis=1, keepdims=True)) * world.allowed
