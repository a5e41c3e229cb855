"""Stacking, restriction and relaxation of the constraints of per-state linear programs.

S is the number of states, A of actions and N of variables. See `simplex` for the program form.
"""

from collections.abc import Sequence

import numpy as np

from playalike.core.arrays import Floats, Ints, Mask, Sparse, divide_or_zero
from playalike.core.errors import InputError
from playalike.core.limits import MAX_FIBER_ENTRIES
from playalike.core.simplex import Programs


def stack_programs(parts: Sequence[Programs]) -> tuple[Programs, list[Ints]]:
    """Concatenate the constraints of `parts` for each state, padding narrower ones with zeros.

    Also return, for each part, the indices of its rows in the result.
    """
    if len(parts) == 1:
        return parts[0], [np.arange(len(parts[0].target))]
    bounds = np.sum([part.bounds for part in parts], axis=0)
    row_count, width = int(bounds[-1]), max(part.matrix.shape[1] for part in parts)
    check_program_size(row_count, width)
    stacked = Programs(
        bounds, np.zeros((row_count, width)), np.zeros(row_count), np.zeros(row_count, bool)
    )
    next_rows, rows_by_part = bounds[:-1].copy(), []
    for part in parts:
        rows = np.arange(len(part.target)) + (next_rows - part.bounds[:-1])[part.get_row_states()]
        stacked.matrix[rows, : part.matrix.shape[1]] = part.matrix
        stacked.target[rows], stacked.is_inequality[rows] = part.target, part.is_inequality
        next_rows += np.diff(part.bounds)
        rows_by_part.append(rows)
    return stacked, rows_by_part


def build_single_constraints(
    is_constrained: Mask, matrix: Floats, target: Floats | float, is_inequality: bool
) -> Programs:
    """Return one constraint per state in `is_constrained`: its row of `matrix`, shape (S, N)."""
    targets = np.broadcast_to(target, is_constrained.shape)[is_constrained].astype(np.float64)
    bounds = np.append(0, np.cumsum(is_constrained))
    return Programs(
        bounds, matrix[is_constrained].astype(float), targets, np.full(len(targets), is_inequality)
    )


def restrict_programs(programs: Programs, is_selected: Mask) -> Programs:
    """Keep only the constraints of the states in `is_selected`, shape (S,)."""
    is_kept, bounds = (
        is_selected[programs.get_row_states()],
        np.append(0, np.cumsum(np.diff(programs.bounds) * is_selected)),
    )
    return Programs(
        bounds, programs.matrix[is_kept], programs.target[is_kept], programs.is_inequality[is_kept]
    )


def relax_programs(
    parts: Sequence[Programs], is_allowed: Mask, zeta: float | None
) -> tuple[Programs, list[Ints]]:
    """Relax each part's D p = target to a total variation distance of at most ζ.

    p is the action distribution, with support in `is_allowed`, shape (S, A). Each row gets a
    variable for its excess over the target, and a part's excesses sum to at most ζ. If `zeta` is
    None, ζ is the last variable. The row indices are as in `stack_programs`: those of the relaxed
    parts, then of their ζ budgets, then of Σp = 1.
    """
    action_count, max_rows = is_allowed.shape[1], int(np.diff(parts[0].bounds).max())
    width, has_rows = (
        action_count + max_rows * len(parts) + (zeta is None),
        np.diff(parts[0].bounds) > 0,
    )
    check_program_size(len(parts) * len(parts[0].target), width)
    relaxed_parts, budgets = [], []
    for part_index, part in enumerate(parts):
        rows, states = np.arange(len(part.target)), part.get_row_states()
        excess_columns = action_count + part_index * max_rows + rows - part.bounds[states]
        matrix, budget = np.zeros((len(rows), width)), np.zeros((len(has_rows), width))
        matrix[:, :action_count], matrix[rows, excess_columns], budget[states, excess_columns] = (
            part.matrix,
            -1,
            1,
        )
        if zeta is None:
            budget[:, -1] = -1
        relaxed_parts.append(Programs(part.bounds, matrix, part.target, np.ones(len(rows), bool)))
        budgets.append(build_single_constraints(has_rows, budget, zeta or 0.0, is_inequality=True))
    return stack_programs(
        [
            *relaxed_parts,
            *budgets,
            build_single_constraints(has_rows, is_allowed * 1.0, 1.0, is_inequality=False),
        ]
    )


def build_wait_constraints(silent_transitions: Sparse, max_waits: Floats) -> Programs:
    """Return the constraints 1 + Q τ ≤ τ, divided by τ, for the states with τ > 0.

    Q is `silent_transitions`, shape (S*A, S), which emit no event, averaged over the policy. τ is
    `max_waits`, shape (S,). The expected time to the next event is then at most τ ticks.
    """
    next_wait_ratios = divide_or_zero(
        (silent_transitions @ max_waits).reshape(len(max_waits), -1), max_waits[:, None]
    )
    return build_single_constraints(
        max_waits > 0, next_wait_ratios, 1 - divide_or_zero(1, max_waits), is_inequality=True
    )


def check_program_size(row_count: int, variable_count: int) -> None:
    """Raise `InputError` if the constraint matrix would exceed `MAX_FIBER_ENTRIES` entries."""
    if row_count * variable_count > MAX_FIBER_ENTRIES:
        raise InputError(
            f"The fibers need {row_count:,} constraints × {variable_count:,} variables; expected "
            f"at most {MAX_FIBER_ENTRIES:,} entries. Declare fewer situations or intents."
        )
