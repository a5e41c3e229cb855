"""Minimum graph coloring: DSATUR and clique bounds, and a SAT solver to close the gap between them.

A graph on V vertices is a symmetric adjacency mask of shape (V, V).
"""

import time
from threading import Timer

import numpy as np

from playalike.core.arrays import Ints, Mask, factorize_columns
from playalike.core.extras import import_extra

_CLIQUE_SEED_COUNT = 20
_MAX_CLAUSES = 5_000_000


def find_minimum_coloring(graph: Mask, timeout_seconds: float) -> tuple[Ints, int]:
    """Return the best coloring, shape (V,), and a proved lower bound on the chromatic number.

    The coloring is always proper. It is minimal if its color count equals the lower bound.
    """
    deadline, colors, clique = (
        time.monotonic() + timeout_seconds,
        _compute_dsatur_coloring(graph),
        _find_greedy_clique(graph),
    )
    lower_bound, is_descending = len(clique), True
    # Colors start at 0, so `colors.max()` is one less than the current color count.
    while lower_bound <= (reduced_count := int(colors.max())):
        color_count, remaining_seconds = (
            reduced_count if is_descending else lower_bound,
            deadline - time.monotonic(),
        )
        # Once an attempt to remove a color is undecided, the remaining time raises the lower bound.
        can_switch_direction = is_descending and lower_bound < reduced_count
        solution = _solve_coloring_sat(
            graph,
            clique,
            color_count,
            remaining_seconds / 2 if can_switch_direction else remaining_seconds,
        )
        if solution is None and not can_switch_direction:
            break
        if solution is None:
            is_descending = False
        elif len(solution):
            colors = factorize_columns(solution)
        else:
            lower_bound = color_count + 1
    return colors, lower_bound


def _compute_dsatur_coloring(graph: Mask) -> Ints:
    """Color vertices greedily by saturation degree, then by degree (DSATUR; Brélaz, 1979)."""
    vertex_count, degrees = len(graph), graph.sum(axis=1)
    colors, priorities = np.zeros(vertex_count, np.int64), degrees.copy()
    is_forbidden = np.zeros((vertex_count, vertex_count), bool)  # indexed by [color, vertex]
    for _ in range(vertex_count):
        vertex = priorities.argmax()
        colors[vertex] = color = is_forbidden[:, vertex].argmin()
        priorities += vertex_count * (graph[vertex] & ~is_forbidden[color])
        is_forbidden[color] |= graph[vertex]
        priorities[vertex] = -2 * vertex_count**2
    return colors


def _find_greedy_clique(graph: Mask) -> list[int]:
    """Grow a maximal clique from each of the highest-degree vertices, and return the largest."""
    degree_order = np.argsort(-graph.sum(axis=1), kind="stable")
    largest_clique: list[int] = []
    for seed_vertex in degree_order[:_CLIQUE_SEED_COUNT].tolist():
        clique, is_candidate = [seed_vertex], graph[seed_vertex].copy()
        for vertex in degree_order.tolist():
            if is_candidate[vertex]:
                clique.append(vertex)
                is_candidate &= graph[vertex]
        largest_clique = max(largest_clique, clique, key=len)
    return largest_clique


def _solve_coloring_sat(
    graph: Mask, clique: list[int], color_count: int, timeout_seconds: float
) -> Ints | None:
    """Return a coloring with at most `color_count` colors, or an empty array if none exists.

    Return None if undecided: on a timeout, or if the formula would exceed `_MAX_CLAUSES`.
    """
    if timeout_seconds <= 0 or np.count_nonzero(graph) // 2 * color_count > _MAX_CLAUSES:
        return None
    deadline = time.monotonic() + timeout_seconds
    # `literals[v, c]` is true if vertex v has color c. Each row is also an at-least-one clause.
    literals = np.arange(1, len(graph) * color_count + 1).reshape(-1, color_count)
    with import_extra("pysat.solvers", "contracts").Glucose42(
        bootstrap_with=literals.tolist()
    ) as solver:
        # Fixing the colors of `clique` breaks the symmetry under color permutations.
        solver.append_formula(
            [[int(literals[vertex, color])] for color, vertex in enumerate(clique)]
        )
        edges = np.argwhere(np.triu(graph))
        for color in range(color_count):
            if time.monotonic() > deadline:
                return None
            solver.append_formula((-literals[edges, color]).tolist())
        timer = Timer(deadline - time.monotonic(), solver.interrupt)
        timer.start()
        try:
            is_satisfiable = solver.solve_limited(expect_interrupt=True)
        finally:
            timer.cancel()
            timer.join()
        if is_satisfiable:
            return (np.reshape(solver.get_model(), literals.shape) > 0).argmax(axis=1)
        return None if is_satisfiable is None else np.zeros(0, np.int64)
