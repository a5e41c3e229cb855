"""Empty fibers: the distance to feasibility, and a separating hyperplane that proves it."""

import numpy as np

from playalike.core.arrays import Floats, Ints, Mask, Sparse
from playalike.core.errors import InputError
from playalike.core.linear_programs import relax_programs, restrict_programs
from playalike.core.simplex import find_feasible_tableaux, maximize_programs
from playalike.tabular.fibers.signatures import Signatures
from playalike.tabular.fibers.solution import arrange_duals

# A kernel within this total variation of a feasible one is treated as its rounded form.
_FEASIBILITY_TOLERANCE = 1e-9


class EmptyFiberError(InputError):
    """In some state, no action distribution produces the kernel's row.

    Attributes:
        state: the state that is farthest from feasibility.
        zeta: its minimum total variation from the kernel's row. At this ζ, no fiber is empty.
        direction: (C, Q) weights y in [0, 1], with y·K(·|φ(s)) - max_a y·D_s[:, a] = ζ. With
            rival worlds the shape is (worlds, C, Q), and both terms are summed over worlds.
        least_zeta: (S,) the minimum feasible ζ of each state with an empty fiber, otherwise 0.
    """

    def __init__(self, least_zeta: Floats, direction: Floats) -> None:
        self.least_zeta, self.direction = least_zeta, direction
        self.state, self.zeta = int(least_zeta.argmax()), float(least_zeta.max())
        super().__init__(
            f"The fiber of state {self.state} is empty: its minimum total variation from the "
            f"kernel is {self.zeta:.6g}, the largest of any state. Of {len(least_zeta):,} states, "
            f"{np.count_nonzero(least_zeta):,} have an empty fiber. Correct the kernel or, "
            f"on the step clock, pass zeta={_format_rounded_up(self.zeta)}."
        )

    def __reduce__(self) -> tuple[type, tuple[Floats, Floats]]:
        return type(self), (self.least_zeta, self.direction)


def resolve_empty_fibers(
    signatures: list[Signatures], allowed: Mask, is_empty: Mask, zeta: float, shape: tuple[int, ...]
) -> None:
    """Raise `EmptyFiberError`, unless the fibers are empty only because of rounding.

    In that case, move their targets in place toward the nearest feasible ones. `signatures` has one
    entry per world, `is_empty` has shape (S,), and `shape` is (C, Q).
    """
    programs, row_indices = relax_programs(
        [restrict_programs(signature.programs, is_empty) for signature in signatures], allowed, None
    )
    costs = np.zeros((len(is_empty), programs.matrix.shape[1]))
    costs[:, -1] = -1
    nearest = maximize_programs(
        programs, find_feasible_tableaux(programs)[0], costs, allowed.shape[1]
    )
    min_zeta, is_empty_row = nearest.point[:, -1], is_empty[signatures[0].programs.get_row_states()]
    state: Ints = signatures[0].programs.get_row_states()[is_empty_row]
    if min_zeta.max() > zeta + _FEASIBILITY_TOLERANCE:
        duals = [nearest.duals[rows] for rows in row_indices[: len(signatures)]]
        dual_tables: list[Sparse] = [
            arrange_duals(
                world_duals, state, signatures[0].symbol[is_empty_row], (len(is_empty), *shape)
            )[0]
            for world_duals in duals
        ]
        state_duals = np.array(
            [table[[min_zeta.argmax()]].toarray().reshape(shape) for table in dual_tables]
        )
        direction = state_duals.max(axis=(1, 2), keepdims=True) - state_duals
        min_zeta = min_zeta * (min_zeta > zeta + _FEASIBILITY_TOLERANCE)
        raise EmptyFiberError(min_zeta, direction if len(signatures) > 1 else direction[0])
    for _, matrix, target, _ in (signature.programs for signature in signatures):
        achieved_target = (matrix[is_empty_row] * nearest.point[state, : allowed.shape[1]]).sum(
            axis=1
        )
        retained_fraction = np.minimum(1, zeta / (min_zeta[state] + _FEASIBILITY_TOLERANCE))
        target[is_empty_row] = achieved_target + retained_fraction * (
            target[is_empty_row] - achieved_target
        )


def _format_rounded_up(zeta: float) -> str:
    """Format `zeta`, rounded up to three significant digits."""
    unit = 10.0 ** (np.floor(np.log10(zeta)) - 2)
    return f"{np.ceil(zeta / unit - 1e-9) * unit:.3g}"
