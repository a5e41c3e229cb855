"""The compiled forward recursion: a depth-first traversal of the prefix tree of paths.

Each node is a path prefix. It stores the forward vectors of two path distributions, P for the
source and Q for the agent, jointly normalized so that their masses p and q sum to 1. Paths are
enumerated, or sampled from the mixture (P + Q) / 2, under which drift is the mean of |q - p| over
the leaves. Samples with a common prefix share its computation. The gradient is accumulated in
reverse mode while the traversal backtracks.

On the event clock, N is the matrix of silent transitions, which do not change the situation.
"""

from typing import NamedTuple

import numpy as np

from playalike.core.arrays import Floats, Ints, jit_compile_in_order, jit_compile_inline

# A prefix with min(p, q) below this is a leaf, because its continuation cannot change |q - p|.
_MIN_PREFIX_MASS = 1e-14
# The size limit of each cache of rows of (I - N)^-1.
_MAX_CACHE_ENTRIES = 4_000_000
_DENSE_SPEEDUP = 5  # the cost of a sparse entry, relative to a dense one


class Layout(NamedTuple):
    """The sparsity pattern of the path operators. States are ordered by situation.

    A symbol is a triple (situation q, intent c, next situation q'). A segment is one state's row of
    a symbol's operator, and an edge is one entry of that row. Fields with plural names are offset
    arrays, like `indptr` of a CSR matrix.
    """

    states: Ints  # the state range of each situation
    symbols: Ints  # the range of visible symbols of each situation; empty if it is terminal
    silent_symbol: Ints  # the silent symbol of each situation, or -1
    arrival: Ints  # the next situation q' of each symbol
    segments: Ints  # the segment range of each symbol
    state: Ints  # the origin state of each segment
    symbol: Ints  # the symbol of each segment
    edges: Ints  # the edge range of each segment
    target: Ints  # the next state of each edge, relative to the first state of q'
    state_segments: Ints  # the range of each state in `state_segment`
    state_segment: Ints  # the visible segments, ordered by origin state


class PathOperator(NamedTuple):
    """One policy's entries and, on the event clock, the LU factors of I - N as one CSR matrix."""

    weight: Floats  # the probability of each edge
    mass: Floats  # the total probability of each segment
    exit: Floats  # the probability of a visible step from each state
    factor_rows: Ints  # the CSR row offsets; empty on the step clock
    factor_pivot: Ints  # the index of the diagonal entry of each row
    factor_column: Ints
    factor_value: Floats


@jit_compile_in_order
def traverse_paths(
    layout: Layout,
    source: PathOperator,
    agent: PathOperator,
    start: Floats,
    horizon: int,
    sample_count: int,
    rng: np.random.Generator,
    smoothing: float,
    gradient: Floats,
    differences: Floats,
    weights: Floats,
) -> int:
    """Write |q - p| of each leaf to `differences`, and its weight to `weights`.

    Return the leaf count, or -1 if it exceeds `len(differences)`. `start` is the distribution of
    the first state, in the order of `layout`.

    If `sample_count` is 0, all paths are enumerated and a weight is a probability. Otherwise a
    weight is a number of samples. If `smoothing` ε is positive, the gradient of
    Σ weight (sqrt((q - p)² + ε²) - ε) with respect to `agent.weight` is added to `gradient`.
    """
    state_bounds, symbol_bounds = layout.states, layout.symbols
    max_state_count = np.diff(state_bounds).max()
    forward = np.empty((horizon + 1, 2, max_state_count))
    backward = np.empty((horizon + 1 if smoothing > 0 else 0, max_state_count))
    scratch = np.empty(2 * max_state_count)
    # For each policy, the rows of (I - N)^-1 computed so far. The other rows are zero.
    uses_cache = len(source.factor_rows) > 0 and len(start) * max_state_count <= _MAX_CACHE_ENTRIES
    row_cache = np.zeros((2, len(start) * uses_cache, max_state_count))
    # Row d has the number of samples not yet traversed for each child of the node at depth d.
    pending_counts = np.zeros((horizon + 1, max(1, np.diff(symbol_bounds).max())), np.int64)
    situation = np.empty(horizon + 1, np.int64)
    child_index = np.empty(horizon + 1, np.int64)
    scale = np.empty(horizon + 1)
    probability = np.empty(horizon + 1)

    leaf_count = 0
    remaining_samples, remaining_mass = sample_count, start.sum()
    for root in range(len(state_bounds) - 1):
        mass = start[state_bounds[root] : state_bounds[root + 1]].sum()
        if mass == 0:
            continue
        root_probability = float(mass / max(remaining_mass, mass)) + 1e-12
        node_sample_count = (
            _sample_binomial(remaining_samples, root_probability, rng) if sample_count else 1
        )
        remaining_samples, remaining_mass = (
            remaining_samples - node_sample_count,
            remaining_mass - mass,
        )
        if node_sample_count == 0:
            continue
        for state in range(state_bounds[root], state_bounds[root + 1]):
            forward[0, 0, state - state_bounds[root]] = start[state] / (2 * mass)
            forward[0, 1, state - state_bounds[root]] = start[state] / (2 * mass)
        situation[0], probability[0] = root, mass
        depth, p, q, is_first_visit = 0, 0.5, 0.5, True

        while depth >= 0:
            node_situation = situation[depth]
            first_state, end_state = state_bounds[node_situation], state_bounds[node_situation + 1]
            child_count = symbol_bounds[node_situation + 1] - symbol_bounds[node_situation]
            is_leaf = is_first_visit and (
                depth == horizon or child_count == 0 or min(p, q) < _MIN_PREFIX_MASS
            )
            if is_leaf:
                if leaf_count == len(differences):
                    return -1
                differences[leaf_count], weights[leaf_count] = (
                    abs(q - p),
                    node_sample_count if sample_count else probability[depth],
                )
                if smoothing > 0:
                    smooth_difference = np.sqrt((q - p) ** 2 + smoothing**2)
                    derivative = smooth_difference - smoothing + 2 * p * (q - p) / smooth_difference
                    backward[depth, : end_state - first_state] = weights[leaf_count] * derivative
                leaf_count += 1
            else:
                if is_first_visit:
                    if len(source.factor_rows):
                        _solve_left_cached(
                            source, first_state, end_state, forward[depth, 0], row_cache[0], scratch
                        )
                        _solve_left_cached(
                            agent, first_state, end_state, forward[depth, 1], row_cache[1], scratch
                        )
                    if sample_count:
                        node_forward, symbol_counts = forward[depth], pending_counts[depth]
                        _sample_symbols(
                            layout,
                            source,
                            agent,
                            node_situation,
                            node_forward,
                            node_sample_count,
                            rng,
                            scratch,
                            symbol_counts,
                        )
                    else:
                        pending_counts[depth, :child_count] = 1
                    if smoothing > 0:
                        backward[depth, : end_state - first_state] = 0
                    child_index[depth], is_first_visit = 0, False
                while (
                    child_index[depth] < child_count
                    and pending_counts[depth, child_index[depth]] == 0
                ):
                    child_index[depth] += 1
                if child_index[depth] < child_count:
                    node_sample_count = pending_counts[depth, child_index[depth]]
                    pending_counts[depth, child_index[depth]] = 0
                    symbol = symbol_bounds[node_situation] + child_index[depth]
                    node_forward, child_forward = forward[depth], forward[depth + 1]
                    p, q, total_mass = _propagate_forward(
                        layout, source, agent, symbol, first_state, node_forward, child_forward
                    )
                    if total_mass > 0:
                        depth, is_first_visit = depth + 1, True
                        situation[depth], scale[depth] = layout.arrival[symbol], 1 / total_mass
                        probability[depth] = probability[depth - 1] * total_mass
                    continue
                if smoothing > 0 and layout.silent_symbol[node_situation] >= 0:
                    _solve_right(agent, first_state, end_state, backward[depth])
                    silent_symbol, node_adjoint = (
                        layout.silent_symbol[node_situation],
                        backward[depth],
                    )
                    # (I - N)^-1 is already applied, so only the edge gradient is needed. The output
                    # vector is discarded in `scratch`.
                    _propagate_backward(
                        layout,
                        agent,
                        silent_symbol,
                        first_state,
                        forward[depth, 1],
                        node_adjoint,
                        1.0,
                        scratch,
                        gradient,
                    )

            depth, is_first_visit = depth - 1, False
            if smoothing > 0 and depth >= 0:
                symbol, first_state = (
                    symbol_bounds[situation[depth]] + child_index[depth],
                    state_bounds[situation[depth]],
                )
                node_forward, child_adjoint, node_adjoint = (
                    forward[depth, 1],
                    backward[depth + 1],
                    backward[depth],
                )
                _propagate_backward(
                    layout,
                    agent,
                    symbol,
                    first_state,
                    node_forward,
                    child_adjoint,
                    scale[depth + 1],
                    node_adjoint,
                    gradient,
                )
    return leaf_count


@jit_compile_in_order
def _sample_binomial(trial_count: int, probability: float, rng: np.random.Generator) -> int:
    success_count = 0
    for _ in range(trial_count):
        success_count += rng.random() < probability
    return success_count


@jit_compile_inline
def _propagate_forward(
    layout: Layout,
    source: PathOperator,
    agent: PathOperator,
    symbol: int,
    first_state: int,
    node_forward: Floats,
    child_forward: Floats,
) -> tuple[float, float, float]:
    """Apply the operators of `symbol` to `node_forward`, and normalize into `child_forward`.

    Row 0 of both arrays is the source's and row 1 the agent's. Return p, q and the total mass
    before normalization.
    """
    next_situation = layout.arrival[symbol]
    state_count = layout.states[next_situation + 1] - layout.states[next_situation]
    child_forward[0, :state_count] = 0
    child_forward[1, :state_count] = 0
    p = q = 0.0
    for segment in range(layout.segments[symbol], layout.segments[symbol + 1]):
        state = layout.state[segment] - first_state
        source_forward, agent_forward = node_forward[0, state], node_forward[1, state]
        if source_forward + agent_forward == 0:
            continue
        p += source_forward * source.mass[segment]
        q += agent_forward * agent.mass[segment]
        for edge in range(layout.edges[segment], layout.edges[segment + 1]):
            target, source_weight, agent_weight = (
                layout.target[edge],
                source.weight[edge],
                agent.weight[edge],
            )
            child_forward[0, target] += source_forward * source_weight
            child_forward[1, target] += agent_forward * agent_weight
    total_mass = p + q
    if total_mass < 1e-300:
        return 0.0, 0.0, 0.0
    for state in range(state_count):
        child_forward[0, state] *= 1 / total_mass
        child_forward[1, state] *= 1 / total_mass
    return p / total_mass, q / total_mass, total_mass


@jit_compile_inline
def _propagate_backward(
    layout: Layout,
    agent: PathOperator,
    symbol: int,
    first_state: int,
    node_forward: Floats,
    child_adjoint: Floats,
    scale: float,
    node_adjoint: Floats,
    gradient: Floats,
) -> None:
    """Backpropagate `child_adjoint` through `symbol`, adding to `node_adjoint` and `gradient`."""
    for segment in range(layout.segments[symbol], layout.segments[symbol + 1]):
        state = layout.state[segment] - first_state
        scaled_forward = node_forward[state] * scale
        if scaled_forward == 0:
            continue
        adjoint_sum = 0.0
        for edge in range(layout.edges[segment], layout.edges[segment + 1]):
            target_adjoint = child_adjoint[layout.target[edge]]
            adjoint_sum += agent.weight[edge] * target_adjoint
            gradient[edge] += scaled_forward * target_adjoint
        node_adjoint[state] += adjoint_sum * scale


@jit_compile_inline
def _sample_symbols(
    layout: Layout,
    source: PathOperator,
    agent: PathOperator,
    node_situation: int,
    node_forward: Floats,
    sample_count: int,
    rng: np.random.Generator,
    cumulative: Floats,
    symbol_counts: Ints,
) -> None:
    """Sample `sample_count` next symbols, and add them to `symbol_counts`.

    Each sample selects a policy and a hidden state, and then one of that state's segments.
    `cumulative` is a scratch buffer.
    """
    first_state = layout.states[node_situation]
    state_count = layout.states[node_situation + 1] - first_state
    total_mass = 0.0
    for state in range(state_count):
        total_mass += node_forward[0, state] * source.exit[first_state + state]
        cumulative[2 * state] = total_mass
        total_mass += node_forward[1, state] * agent.exit[first_state + state]
        cumulative[2 * state + 1] = total_mass
    for _ in range(sample_count):
        threshold, low, high = rng.random() * total_mass, 0, 2 * state_count - 1
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if cumulative[middle] > threshold else (middle + 1, high)
        state = first_state + low // 2
        mass = agent.mass if low % 2 else source.mass
        threshold = rng.random() * (agent.exit[state] if low % 2 else source.exit[state])
        index = layout.state_segments[state]
        while index + 1 < layout.state_segments[state + 1]:
            threshold -= mass[layout.state_segment[index]]
            if threshold < 0:
                break
            index += 1
        symbol_counts[
            layout.symbol[layout.state_segment[index]] - layout.symbols[node_situation]
        ] += 1


@jit_compile_inline
def _solve_left_cached(
    operator: PathOperator,
    first_state: int,
    end_state: int,
    vector: Floats,
    row_cache: Floats,
    scratch: Floats,
) -> None:
    """Compute the same result as `_solve_left`, from cached rows of (I - N)^-1 if that is cheaper.

    Events lead to few distinct states, so the same rows are needed repeatedly.
    """
    state_count, nonzero_count = end_state - first_state, 0
    for state in range(state_count):
        if vector[state] != 0:
            nonzero_count += 1
    entry_count = operator.factor_rows[end_state] - operator.factor_rows[first_state]
    if len(row_cache) == 0 or nonzero_count * state_count > _DENSE_SPEEDUP * entry_count:
        _solve_left(operator, first_state, end_state, vector)
        return
    for state in range(state_count):
        scratch[state] = 0
    for state in range(state_count):
        mass = vector[state]
        if mass != 0:
            row = row_cache[first_state + state]
            if row[state] == 0:
                row[state] = 1
                _solve_left(operator, first_state, end_state, row)
            for column in range(state_count):
                scratch[column] += mass * row[column]
    for state in range(state_count):
        vector[state] = scratch[state]


@jit_compile_inline
def _solve_left(operator: PathOperator, first_state: int, end_state: int, vector: Floats) -> None:
    """Replace the row vector x by x (I - N)^-1, the expected visits before the next event."""
    column, value, offset = operator.factor_column, operator.factor_value, np.uint32(first_state)
    for row in range(first_state, end_state):
        vector[row - first_state] /= value[operator.factor_pivot[row]]
        solved_value = vector[row - first_state]
        if solved_value != 0:
            for entry in range(
                np.uint32(operator.factor_pivot[row] + 1), operator.factor_rows[row + 1]
            ):
                vector[column[entry] - offset] -= solved_value * value[entry]
    for row in range(end_state - 1, first_state - 1, -1):
        solved_value = vector[row - first_state]
        if solved_value != 0:
            for entry in range(operator.factor_rows[row], operator.factor_pivot[row]):
                vector[column[entry] - offset] -= solved_value * value[entry]


@jit_compile_inline
def _solve_right(operator: PathOperator, first_state: int, end_state: int, vector: Floats) -> None:
    """Replace the column vector x by (I - N)^-1 x."""
    column, value, offset = operator.factor_column, operator.factor_value, np.uint32(first_state)
    for row in range(first_state, end_state):
        remainder = vector[row - first_state]
        for entry in range(operator.factor_rows[row], operator.factor_pivot[row]):
            remainder -= value[entry] * vector[column[entry] - offset]
        vector[row - first_state] = remainder
    for row in range(end_state - 1, first_state - 1, -1):
        remainder = vector[row - first_state]
        for entry in range(
            np.uint32(operator.factor_pivot[row] + 1), operator.factor_rows[row + 1]
        ):
            remainder -= value[entry] * vector[column[entry] - offset]
        vector[row - first_state] = remainder / value[operator.factor_pivot[row]]
