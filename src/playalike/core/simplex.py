"""A batched primal simplex method: one small linear program per state, with warm starts.

Each of the S states has the program max c·x subject to x ≥ 0 and A x = b, where some rows may be
A x ≤ b instead. Its condensed tableau T satisfies basic = x - T nonbasic. Variables 0 to N - 1 are
the columns of A, and variable N + i is the slack of row i. The slack of an equality is an
artificial variable: phase 1 drives it to zero, and phase 2 keeps it there.

The point x is only updated along columns of T, and never solved for. A nearly singular basis
therefore degrades the accuracy of T, which is rebuilt, but not feasibility.
"""

from typing import NamedTuple

import numpy as np

from playalike.core.arrays import Floats, Ints, Mask, jit_compile, jit_compile_inline
from playalike.core.errors import NotConvergedError
from playalike.core.parallel import run_over_ranges

_HARRIS_TOLERANCE = 1e-10  # the bound violation that a step may cause to obtain a larger pivot
_FEASIBILITY_TOLERANCE = 1e-9
_MIN_ROW_NORM = 1e-6  # limits row scaling, because smaller entries may be rounding errors
_MAX_PIVOT_GROWTH = 1e4  # T is rebuilt when `Tableaux.pivot_growth` exceeds this
_MAX_PIVOTS_PER_VARIABLE = 50


class Programs(NamedTuple):
    """The constraint rows of all programs, sorted by state. States without rows are skipped."""

    bounds: Ints  # (S + 1,): state s has rows bounds[s] to bounds[s + 1] - 1
    matrix: Floats  # (rows, N): A, whose first columns are the actions
    target: Floats  # (rows,): b, which is non-negative
    is_inequality: Mask  # (rows,)

    def get_row_states(self) -> Ints:
        """Return the state of each row, shape (rows,)."""
        return np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))


class Tableaux(NamedTuple):
    """The mutable simplex state of all programs."""

    table: Floats  # (rows, N): T
    point: Floats  # (rows,): the values of the basic variables
    basic: Ints  # (rows,): the variable of each row of T
    nonbasic: Ints  # (S, N): the variable of each column of T
    scale: Floats  # (rows,): the equilibration factor of each row of A
    pivot_growth: Floats  # (S,): the sum of max(|pivot|, 1 / |pivot|) since T was built
    margin: Floats  # (S,): minus the largest reduced cost. `run_simplex` skips a state if positive.


class Optimum(NamedTuple):
    """The primal and dual solutions of all programs, with residuals against the original data."""

    point: Floats  # (S, N)
    duals: Floats  # (rows,)
    residuals: Floats  # (3, S): primal infeasibility, dual infeasibility, duality gap


def find_feasible_tableaux(programs: Programs) -> tuple[Tableaux, Mask]:
    """Run phase 1. Return tableaux at feasible vertices, and a mask of the infeasible states."""
    state_count, (row_count, width) = len(programs.bounds) - 1, programs.matrix.shape
    tableaux = Tableaux(
        np.empty((row_count, width)),
        np.empty(row_count),
        np.empty(row_count, np.int32),
        np.empty((state_count, width), np.int32),
        np.empty(row_count),
        np.zeros(state_count),
        np.zeros(state_count),
    )
    is_infeasible = np.zeros(state_count, bool)
    check_convergence(
        run_over_ranges(
            _run_phase_one,
            state_count,
            10 * programs.matrix.size,
            programs,
            tableaux,
            is_infeasible,
        )
    )
    return tableaux, is_infeasible


def maximize_programs(
    programs: Programs, tableaux: Tableaux, costs: Floats, action_count: int
) -> Optimum:
    """Run phase 2 for the objectives `costs`, shape (S, N), updating `tableaux` in place."""
    tableaux.margin[:] = 0
    tolerances = 1e-13 * np.abs(costs).max(axis=1)
    arguments = (programs, tableaux, costs, tolerances, np.empty(len(costs), bool), False)
    check_convergence(
        run_over_ranges(run_simplex, len(costs), 10 * programs.matrix.size, *arguments)
    )
    return extract_optimum(programs, tableaux, costs, action_count)


def extract_optimum(
    programs: Programs, tableaux: Tableaux, costs: Floats, action_count: int
) -> Optimum:
    """Return the current solutions, scaled so that the first `action_count` variables sum to 1."""
    optimum = Optimum(
        np.empty_like(costs), np.zeros(len(programs.target)), np.zeros((3, len(costs)))
    )
    run_over_ranges(
        _fill_optimum,
        len(costs),
        3 * programs.matrix.size,
        programs,
        tableaux,
        costs,
        action_count,
        optimum,
    )
    return optimum


def check_convergence(failed_states: list[int]) -> None:
    """Raise `NotConvergedError` unless each `run_simplex` result in `failed_states` is -1."""
    if max(failed_states) >= 0:
        raise NotConvergedError(
            f"The linear program of state {max(failed_states)} reached its pivot limit. Its "
            "actions may differ only by rounding errors. Round the transitions, or merge those "
            "actions."
        )


@jit_compile
def _run_phase_one(
    start: int, stop: int, programs: Programs, tableaux: Tableaux, is_infeasible: Mask
) -> int:
    """Build equilibrated tableaux with the slack basis, and minimize the artificial variables."""
    bounds, matrix, target, is_inequality = programs
    table, point, basic, nonbasic, scale = tableaux[:5]
    width = matrix.shape[1]
    for state in range(start, stop):
        for column in range(width):
            nonbasic[state, column] = column
        for row in range(bounds[state], bounds[state + 1]):
            row_norm = _MIN_ROW_NORM
            for column in range(width):
                row_norm = max(row_norm, abs(matrix[row, column]))
            factor = 1 / row_norm
            for column in range(width):
                table[row, column] = matrix[row, column] * factor
            scale[row], point[row] = factor, target[row] * factor
            basic[row] = width + row - bounds[state]
    failed_state = run_simplex(
        start, stop, programs, tableaux, np.empty((0, 0)), np.empty(0), is_infeasible, True
    )
    for state in range(start, stop):
        infeasibility = 0.0
        for row in range(bounds[state], bounds[state + 1]):
            if basic[row] >= width and not is_inequality[bounds[state] + basic[row] - width]:
                infeasibility += point[row]
                point[row] = 0
        is_infeasible[state] = infeasibility > _FEASIBILITY_TOLERANCE
    return failed_state


@jit_compile
def run_simplex(
    start: int,
    stop: int,
    programs: Programs,
    tableaux: Tableaux,
    costs: Floats,
    tolerances: Floats,
    has_pivoted: Mask,
    is_phase_one: bool,
) -> int:
    """Pivot each state in [start, stop) until no reduced cost exceeds its entry of `tolerances`.

    `costs` has shape (S, N). `tolerances` and the output `has_pivoted` have shape (S,). Phase 1
    ignores `costs` and `tolerances`, and minimizes the sum of the artificial variables. Return the
    first state that reaches the pivot limit or has no leaving variable, or -1.
    """
    bounds, _, _, is_inequality = programs
    table, point, basic, nonbasic, _, pivot_growth, margin = tableaux
    width = table.shape[1]
    reduced_costs = np.empty(width)
    for state in range(start, stop):
        begin, end = bounds[state], bounds[state + 1]
        variable_count = width + end - begin
        tolerance = _FEASIBILITY_TOLERANCE / 10 if is_phase_one else tolerances[state]
        pivot_count, degenerate_count, has_reduced_costs = 0, 0, False
        while end > begin and margin[state] <= 0:
            if not has_reduced_costs:
                for column in range(width):
                    variable = nonbasic[state, column]
                    if variable < width:
                        reduced_costs[column] = 0.0 if is_phase_one else costs[state, variable]
                    else:
                        reduced_costs[column] = (
                            0.0 if is_inequality[begin + variable - width] else -np.inf
                        )
                for row in range(begin, end):
                    if basic[row] < width:
                        cost = 0.0 if is_phase_one else costs[state, basic[row]]
                    else:
                        cost = (
                            -1.0
                            if is_phase_one and not is_inequality[begin + basic[row] - width]
                            else 0.0
                        )
                    for column in range(width):
                        reduced_costs[column] -= cost * table[row, column]
                has_reduced_costs = True

            entering, max_reduced_cost = -1, -np.inf
            for column in range(width):
                if reduced_costs[column] > max_reduced_cost:
                    entering, max_reduced_cost = column, reduced_costs[column]
            if max_reduced_cost <= tolerance:
                margin[state] = 0 if is_phase_one else -max_reduced_cost
                break
            # After many degenerate pivots, Bland's rule (lowest index first) prevents cycling.
            uses_bland_rule = degenerate_count > variable_count
            if uses_bland_rule:
                for column in range(width):
                    has_lower_index = nonbasic[state, column] < nonbasic[state, entering]
                    if reduced_costs[column] > tolerance and has_lower_index:
                        entering = column

            # Harris's ratio test: among rows with a nearly minimal ratio, take the largest pivot.
            max_step = np.inf
            for row in range(begin, end):
                coefficient = table[row, entering]
                if (
                    basic[row] >= width
                    and not is_phase_one
                    and not is_inequality[begin + basic[row] - width]
                ):
                    coefficient = abs(coefficient)
                max_step = min(
                    max_step, (point[row] + _HARRIS_TOLERANCE) / max(coefficient, 1e-300)
                )
            leaving, best_merit = -1, 0.0
            for row in range(begin, end):
                coefficient = table[row, entering]
                if (
                    basic[row] >= width
                    and not is_phase_one
                    and not is_inequality[begin + basic[row] - width]
                ):
                    coefficient = abs(coefficient)
                if coefficient > 0 and point[row] <= max_step * coefficient:
                    merit = (
                        2.0 * variable_count - basic[row]
                        if uses_bland_rule and coefficient > 1e-9
                        else coefficient
                    )
                    if merit > best_merit:
                        leaving, best_merit = row, merit
            pivot_count += 1
            if leaving < 0 or pivot_count > _MAX_PIVOTS_PER_VARIABLE * variable_count:
                return state

            pivot, leaving_variable = table[leaving, entering], basic[leaving]
            step = point[leaving] / pivot
            degenerate_count = degenerate_count + 1 if step <= _HARRIS_TOLERANCE else 0
            for row in range(begin, end):
                is_artificial = (
                    basic[row] >= width and not is_inequality[begin + basic[row] - width]
                )
                if is_phase_one or not is_artificial:
                    point[row] = max(0.0, point[row] - step * table[row, entering])
            point[leaving] = step
            _pivot_tableau(table, begin, end, leaving, entering)
            basic[leaving], nonbasic[state, entering] = nonbasic[state, entering], leaving_variable
            entering_cost, reduced_costs[entering] = reduced_costs[entering], 0.0
            for column in range(width):
                reduced_costs[column] -= entering_cost * table[leaving, column]
            if leaving_variable >= width and not is_inequality[begin + leaving_variable - width]:
                reduced_costs[entering] = -np.inf

            pivot_growth[state] += max(abs(pivot), 1 / abs(pivot))
            if pivot_growth[state] > _MAX_PIVOT_GROWTH:
                _rebuild_tableau(state, programs, tableaux)
                pivot_growth[state], has_reduced_costs = 0, False
        has_pivoted[state] = pivot_count > 0
    return -1


@jit_compile_inline
def _pivot_tableau(table: Floats, begin: int, end: int, leaving: int, entering: int) -> None:
    """Exchange row `leaving` with column `entering` in the tableau table[begin:end]."""
    inverse = 1 / table[leaving, entering]
    table[leaving, entering] = 1
    for column in range(table.shape[1]):
        table[leaving, column] *= inverse
    for row in range(begin, end):
        factor = table[row, entering]
        if row != leaving and factor != 0:
            table[row, entering] = 0
            for column in range(table.shape[1]):
                table[row, column] -= factor * table[leaving, column]


@jit_compile
def _rebuild_tableau(state: int, programs: Programs, tableaux: Tableaux) -> None:
    """Recompute the tableau of `state` from A for the same basis, with complete pivoting."""
    table, point, basic, nonbasic, scale = tableaux[:5]
    begin, end, width = programs.bounds[state], programs.bounds[state + 1], table.shape[1]
    values = np.full(width + end - begin, -1.0)  # A negative value denotes a nonbasic variable.
    for row in range(begin, end):
        values[basic[row]] = point[row]
    for row in range(begin, end):
        basic[row] = width + row - begin
        for column in range(width):
            nonbasic[state, column] = column
            table[row, column] = programs.matrix[row, column] * scale[row]
    while True:
        leaving, entering, max_pivot = -1, -1, 0.0
        for row in range(begin, end):
            for column in range(width if values[basic[row]] < 0 else 0):
                if values[nonbasic[state, column]] >= 0 and abs(table[row, column]) > max_pivot:
                    leaving, entering, max_pivot = row, column, abs(table[row, column])
        if leaving < 0:
            break
        _pivot_tableau(table, begin, end, leaving, entering)
        basic[leaving], nonbasic[state, entering] = nonbasic[state, entering], basic[leaving]
    for row in range(begin, end):
        point[row] = max(0.0, values[basic[row]])


@jit_compile
def _fill_optimum(
    start: int,
    stop: int,
    programs: Programs,
    tableaux: Tableaux,
    costs: Floats,
    action_count: int,
    optimum: Optimum,
) -> None:
    bounds, matrix, target, is_inequality = programs
    table, point, basic, nonbasic, scale = tableaux[:5]
    solution, duals, residuals = optimum
    width = matrix.shape[1]
    multipliers, reduced_costs = np.empty(width), np.empty(width)
    for state in range(start, stop):
        begin, end = bounds[state], bounds[state + 1]
        duality_gap, primal_residual, dual_residual = 0.0, 0.0, 0.0
        for column in range(width):
            multipliers[column], reduced_costs[column], solution[state, column] = (
                0,
                costs[state, column],
                0,
            )
        total = 0.0
        for row in range(begin, end):
            total += point[row] if basic[row] < action_count else 0
        for row in range(begin, end):
            if basic[row] < width:
                cost = costs[state, basic[row]]
                solution[state, basic[row]] = point[row] / total
                duality_gap -= cost * point[row] / total
                for column in range(width):
                    multipliers[column] += cost * table[row, column]
        for column in range(width):
            if nonbasic[state, column] >= width:
                row = begin + nonbasic[state, column] - width
                duals[row] = multipliers[column] * scale[row]
        for row in range(begin, end):
            excess, dual = -target[row], duals[row]
            for column in range(width):
                excess += matrix[row, column] * solution[state, column]
                reduced_costs[column] -= dual * matrix[row, column]
            duality_gap += dual * target[row]
            primal_residual = max(primal_residual, excess if is_inequality[row] else abs(excess))
        for column in range(width):
            dual_residual = max(dual_residual, reduced_costs[column])
        residuals[0, state], residuals[1, state], residuals[2, state] = (
            primal_residual,
            dual_residual,
            abs(duality_gap),
        )
