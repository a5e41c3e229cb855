"""The optimal policy under a kernel contract, with its dual certificate of optimality."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from playalike.core import validation
from playalike.core.arrays import Floats, Ints, Sparse, sum_by_index
from playalike.tabular.fibers.signatures import OTHER_SYMBOL


@dataclass(frozen=True)
class Residuals:
    """The violation of each optimality condition, as a maximum over states."""

    primal: float  # primal feasibility: the policy is in the fiber
    dual: float  # dual feasibility: no action value exceeds its dual bound
    objective: float  # the duality gap: the primal and dual objectives are equal
    bellman: float  # the Bellman residual: the values are those of the policy

    @property
    def step_loss(self) -> float:
        """An upper bound on the one-step gain of any action distribution in the fibers."""
        return self.dual + self.objective + 2 * self.bellman


@dataclass(frozen=True, eq=False)
class Duals:
    """Dual variables that certify optimality.

    They bound the value of action a in state s by offset(s) + Σ_worlds y_s·D_s[:, a], where D_s is
    the signature and y is `symbols`. On the event clock the bound also includes
    wait(s) (1 + Σ_{silent s'} P(s'|s, a) τ(s')) / τ(s), where τ is `FiberSolution.waits`.
    """

    symbols: tuple[Sparse, ...]  # y: (S, C·Q) for the world, and then for each rival
    offset: Floats  # (S,)
    wait: Floats  # (S,)


@dataclass(frozen=True, repr=False, eq=False)
class FiberSolution:
    """An (S, A) policy that is optimal within the fibers, and its (S,) values.

    No policy within the fibers, with any memory, exceeds `values` by more than `distance_bound` in
    any state, and `values` is within the same bound of the true values of `policy`. At discount 1
    the bound depends on the episode length, so it is infinite unless an exact kernel on the step
    clock determines that length.
    """

    policy: Floats
    values: Floats
    value: float  # from the start distribution
    residuals: Residuals
    distance_bound: float
    duals: Duals
    zeta: float
    waits: Floats | None  # (S,) τ: on the event clock, the limit on the expected steps to an event
    sweeps: int

    def drift_bound(self, horizon: int) -> float:
        """Return 1 - (1 - ζ)^horizon, a bound on the drift from the kernel's Markov chain."""
        return 1 - (1 - self.zeta) ** validation.validate_integer("horizon", horizon, 0)

    def __repr__(self) -> str:
        return (
            f"FiberSolution(value {self.value:.6g}, within {self.distance_bound:.2g} of the "
            f"optimum, primal residual {self.residuals.primal:.2g}, {self.sweeps} sweeps)"
        )


def arrange_duals(
    duals: Floats, state: Ints, symbol: Ints, shape: tuple[int, ...]
) -> tuple[Sparse, Floats]:
    """Arrange the duals of signature rows as a sparse (S, C·Q) matrix.

    `state` and `symbol` identify each row, and `shape` is (S, C, Q). The dual of each state's
    `OTHER_SYMBOL` row is subtracted from its other duals, and is also returned, with shape (S,).
    """
    is_other, state_count = symbol == OTHER_SYMBOL, shape[0]
    shift = sum_by_index(state[is_other], duals[is_other], state_count)
    if is_other.any():
        duals, state, symbol = (
            (duals - shift[state])[~is_other],
            state[~is_other],
            symbol[~is_other],
        )
    row_bounds = np.append(0, np.cumsum(np.bincount(state, minlength=state_count)))
    return sparse.csr_array(
        (duals, symbol, row_bounds), shape=(state_count, shape[1] * shape[2])
    ), shift
