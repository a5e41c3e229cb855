"""Policy iteration with the constrained Bellman operator (T v)(s) = max_{p in F(s)} p·Q_v(s).

F(s) is the feasible set of the linear program of state s, and Q_v are the action values of v.

Each sweep warm-starts every state's simplex method, and rewrites the rows of the transition matrix
where the policy changed. Policy evaluation is inexact, with a tolerance proportional to the last
sweep's Bellman residual. The stopping test is on the residual of a sweep over all states, not on a
stable policy, so ties cannot cause cycling.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from playalike.core.arrays import (
    CsrRows,
    Floats,
    Ints,
    Mask,
    Sparse,
    divide_or_zero,
    freeze_array,
    jit_compile,
    jit_compile_in_order,
    sum_by_index,
    view_unsigned,
)
from playalike.core.errors import InputError, NotConvergedError
from playalike.core.parallel import run_over_ranges
from playalike.core.reachability import mark_reaching_states
from playalike.core.simplex import (
    Optimum,
    Programs,
    Tableaux,
    check_convergence,
    extract_optimum,
    run_simplex,
)
from playalike.tabular.mdp.values import Resolvent
from playalike.tabular.mdp.world import World

MAX_SWEEPS = 10_000
_RELATIVE_TOLERANCE = 1e-13  # relative to the largest value or reward
_FORCING_TERM = 0.01  # the maximum fraction of a sweep's residual that evaluation leaves
_BATCH_SIZE = 128  # states whose transitions stay in the CPU cache from backup to rewrite
_SLOW_RATIO = 0.7  # an evaluation step is slow if it leaves more of the residual


class Dynamics(NamedTuple):
    """The fields of a `World` that the solver uses. Transition rows may sum to less than 1."""

    transitions: Sparse
    rewards: Floats
    allowed: Mask
    discount: float

    @classmethod
    def from_world(cls, world: World) -> Dynamics:
        """Return the dynamics of `world`."""
        return cls(world.transitions, world.rewards, world.allowed, world.discount)


@dataclass(frozen=True)
class SharedChain:
    """A Markov chain K on blocks of states, which is the same for all feasible policies.

    The error components that are constant on blocks decay slowest under iteration. A coarse-grid
    correction with K removes them in one step.
    """

    block: Ints  # (S,): the block of each state
    block_sizes: Floats  # the number of states in each block
    correction_matrix: Floats  # γK (I - γK)^-1

    @classmethod
    def from_blocks(cls, block: Ints, discounted_chain: Floats) -> SharedChain:
        """Build from each state's `block` and the matrix γK."""
        correction_matrix = np.linalg.solve(
            np.eye(len(discounted_chain)) - discounted_chain, discounted_chain
        )
        return cls(block, sum_by_index(block, None), correction_matrix)

    def compute_correction(self, residual: Floats) -> Floats:
        """Return each state's γK (I - γK)^-1 m, where m are the block means of `residual`."""
        if len(self.block_sizes) == 1:
            return self.correction_matrix[0] * (residual.sum() / len(residual))
        return (
            self.correction_matrix
            @ divide_or_zero(sum_by_index(self.block, residual), self.block_sizes)
        )[self.block]


@dataclass(frozen=True)
class IterationResult:
    """The (S,) values V, and the programs' optimum for the advantages Q(s, a) - V(s)."""

    values: Floats
    optimum: Optimum
    bellman_residuals: Floats  # (S,): the Bellman residual T V - V
    sweep_count: int


def run_policy_iteration(
    dynamics: Dynamics,
    programs: Programs,
    tableaux: Tableaux,
    shared_chain: SharedChain | None = None,
    max_sweeps: int = MAX_SWEEPS,
) -> IterationResult:
    """Find the optimal policy within the feasible `programs`. `tableaux` is updated in place.

    At discount 1 without `shared_chain`, `tableaux` must initially represent a policy that
    terminates.
    """
    iteration = _PolicyIteration(dynamics, programs, tableaux, shared_chain)
    # A policy that is greedy for inexact values may never terminate, and then has no finite value.
    needs_exact_values = dynamics.discount == 1 and shared_chain is None
    if needs_exact_values:
        iteration.improve_policy(np.inf, is_full_sweep=True)
        iteration.evaluate_policy(0)
    evaluation_residual = changed_fraction = 0.0
    for sweep in range(1, max_sweeps + 1):
        is_full_sweep = (
            needs_exact_values
            or evaluation_residual <= iteration.get_tolerance()
            or not changed_fraction
        )
        changed_fraction = iteration.improve_policy(
            100 * iteration.get_tolerance() if needs_exact_values else 0, is_full_sweep
        )
        bellman_residual = float(np.abs(iteration.gaps).max())
        if is_full_sweep and (
            bellman_residual <= iteration.get_tolerance()
            or (needs_exact_values and not changed_fraction)
        ):
            optimum = extract_optimum(
                programs, tableaux, iteration.costs, dynamics.rewards.shape[1]
            )
            return IterationResult(iteration.values, optimum, iteration.gaps, sweep)
        if needs_exact_values:
            _check_termination(iteration.copy_chain(), np.diff(programs.bounds) == 0)
        evaluation_residual = iteration.evaluate_policy(
            0 if needs_exact_values else min(_FORCING_TERM, changed_fraction) * bellman_residual
        )
    raise NotConvergedError(
        f"Policy iteration reached its limit of {max_sweeps:,} sweeps, with a Bellman residual "
        f"of {bellman_residual:.3g}. Increase max_sweeps."
    )


def _check_termination(chain: Sparse, is_terminal: Mask) -> None:
    if not (can_terminate := mark_reaching_states(chain, is_terminal)).all():
        raise InputError(
            f"discount is 1, but from state {np.argmin(can_terminate)} a policy has an "
            "unbounded return. Pass a discount below 1."
        )


class _CurrentPolicy(NamedTuple):
    """The policy that the tableaux represent."""

    chain: CsrRows  # the discounted transition matrix, padded with zero entries
    policy_rewards: Floats  # (S,): the expected reward of one step
    gaps: Floats  # (S,): the Bellman residual


class _PolicyIteration:
    """The solver's state: the value estimates, and the current policy's discounted chain."""

    def __init__(
        self,
        dynamics: Dynamics,
        programs: Programs,
        tableaux: Tableaux,
        shared_chain: SharedChain | None,
    ) -> None:
        transitions, rewards, allowed, discount = dynamics
        state_count, index_dtype = len(rewards), transitions.indices.dtype
        transition_rows = CsrRows.from_sparse(transitions)
        bounds = _allocate_chain_rows(transitions.indptr, programs.bounds).astype(index_dtype)
        self._chain = CsrRows(
            view_unsigned(bounds),
            view_unsigned(np.empty(bounds[-1], index_dtype)),
            np.empty(bounds[-1]),
        )
        self._dynamics, self._programs = (
            (transition_rows, freeze_array(rewards.view()), allowed, discount),
            (programs, tableaux),
        )
        self._scale = 0.0
        self._shared_chain, self._is_slow, self._is_first_sweep = shared_chain, False, True
        self._policy_rewards, self._has_changed = np.zeros(state_count), np.zeros(state_count, bool)
        self.values, self._last_sweep_values, self.gaps = (
            np.zeros(state_count),
            np.zeros(state_count),
            np.zeros(state_count),
        )
        # The objective coefficients: the advantages, then 0 for auxiliary variables.
        self.costs = np.empty((state_count, programs.matrix.shape[1]))
        self.costs[:, : rewards.shape[1]], self.costs[:, rewards.shape[1] :] = rewards, 0

    def get_tolerance(self) -> float:
        """Return the residual that is attributable to rounding."""
        return _RELATIVE_TOLERANCE * self._scale

    def improve_policy(self, min_gain: float, is_full_sweep: bool) -> float:
        """Update each state that gains more than `min_gain`. Return the fraction that changed.

        Unless `is_full_sweep` is true, states whose optimal vertex is unlikely to have changed are
        skipped.
        """
        margin = self._programs[1].margin
        if is_full_sweep:
            margin[:] = 0
        else:
            margin -= np.ptp(self.values - self._last_sweep_values) / 3
        self._last_sweep_values = self.values.copy()
        state_min_gain = min_gain + _RELATIVE_TOLERANCE / 10 * np.abs(self.values)
        inputs = (
            *self._dynamics,
            *self._programs,
            self.values,
            state_min_gain,
            self._is_first_sweep,
        )
        outputs = (
            self.costs,
            self._has_changed,
            _CurrentPolicy(self._chain, self._policy_rewards, self.gaps),
        )
        entry_count = len(self._dynamics[0].weight)
        check_convergence(
            run_over_ranges(_sweep_states, len(self.values), entry_count, *inputs, *outputs)
        )
        self._is_first_sweep = False
        return np.count_nonzero(self._has_changed) / len(self._has_changed)

    def evaluate_policy(self, target_residual: float) -> float:
        """Reduce the policy's Bellman residual to `target_residual`, or as far as rounding allows.

        Return its maximum norm. After three consecutive slow fixed-point steps, the solver switches
        to linear solves for the rest of the run.
        """
        residual, resolvent, previous_norm, slow_step_count = self.gaps, None, np.inf, 0
        norm = np.abs(residual).max()
        while norm > (tolerance := max(target_residual, self.get_tolerance() / 2)):
            slow_step_count = slow_step_count + 1 if norm > _SLOW_RATIO * previous_norm else 0
            if slow_step_count and resolvent is not None:
                break
            self._is_slow |= slow_step_count == 3
            if self._is_slow:
                resolvent = resolvent or Resolvent(self.copy_chain())
                self.values += resolvent.solve_right(residual, tolerance / norm / 2)
            else:
                self.values += residual
                if self._shared_chain is not None:
                    self.values += self._shared_chain.compute_correction(residual)
            arguments = (self._chain, self._policy_rewards, self.values, residual)
            range_maxima = run_over_ranges(
                _compute_residual, len(residual), len(self._chain.weight), *arguments
            )
            previous_norm, (norm, self._scale) = norm, map(max, zip(*range_maxima, strict=True))
        return float(norm)

    def copy_chain(self) -> Sparse:
        """Return a copy of the discounted (S, S) transition matrix, without its padding."""
        bounds, column, weight = self._chain
        index_dtype, state_count = bounds.dtype.str.replace("u", "i"), len(self.values)
        csr_parts = (weight, column.view(index_dtype), bounds.view(index_dtype))
        chain = sparse.csr_array(csr_parts, shape=(state_count, state_count), copy=True)
        chain.eliminate_zeros()
        return chain


@jit_compile
def _allocate_chain_rows(row_bounds: Ints, program_bounds: Ints) -> Ints:
    """Return CSR row offsets that reserve enough entries for the policy of any vertex.

    A vertex has at most one action with positive probability per constraint.
    """
    state_count = len(program_bounds) - 1
    action_count, bounds = (len(row_bounds) - 1) // state_count, np.zeros(state_count + 1, np.int64)
    for state in range(state_count):
        max_length = total_length = 0
        for pair_index in range(state * action_count, (state + 1) * action_count):
            length = row_bounds[pair_index + 1] - row_bounds[pair_index]
            max_length, total_length = max(max_length, length), total_length + length
        constraint_count = program_bounds[state + 1] - program_bounds[state]
        bounds[state + 1] = bounds[state] + min(total_length, constraint_count * max_length)
    return bounds


@jit_compile_in_order
def _sweep_states(
    first_state: int,
    end_state: int,
    transition_rows: CsrRows,
    rewards: Floats,
    allowed: Mask,
    discount: float,
    programs: Programs,
    tableaux: Tableaux,
    values: Floats,
    min_gain: Floats,
    is_first_sweep: bool,
    costs: Floats,
    has_changed: Mask,
    current_policy: _CurrentPolicy,
) -> int:
    """Improve the policy in a range of states. Return a state at its pivot limit, or -1."""
    for batch_start in range(first_state, end_state, _BATCH_SIZE):
        batch_end = min(end_state, batch_start + _BATCH_SIZE)
        if not is_first_sweep:
            _compute_advantages(
                batch_start,
                batch_end,
                transition_rows,
                rewards,
                allowed,
                discount,
                values,
                tableaux.margin,
                costs,
            )
        failed_state = run_simplex(
            batch_start, batch_end, programs, tableaux, costs, min_gain, has_changed, False
        )
        if failed_state >= 0:
            return failed_state
        if is_first_sweep:
            has_changed[batch_start:batch_end] = True
        _update_chain_rows(
            batch_start,
            batch_end,
            transition_rows,
            rewards,
            discount,
            programs,
            tableaux,
            costs,
            has_changed,
            current_policy,
        )
    return -1


@jit_compile_in_order
def _compute_advantages(
    first_state: int,
    end_state: int,
    transition_rows: CsrRows,
    rewards: Floats,
    allowed: Mask,
    discount: float,
    values: Floats,
    margin: Floats,
    costs: Floats,
) -> None:
    """Write the advantages under `values` to `costs`, except where `margin` is positive."""
    bounds, column, weight = transition_rows
    action_count, one = np.uint64(rewards.shape[1]), np.uint64(1)
    for state in range(np.uint64(first_state), np.uint64(end_state)):
        if margin[state] > 0:
            continue
        value, pair_index = values[state], state * action_count
        for action in range(action_count):
            next_value = 0.0
            for entry in range(bounds[pair_index + action], bounds[pair_index + action + one]):
                next_value += weight[entry] * values[column[entry]]
            advantage = rewards[state, action] + discount * next_value - value
            costs[state, action] = advantage if allowed[state, action] else 0.0


@jit_compile_in_order
def _update_chain_rows(
    first_state: int,
    end_state: int,
    transition_rows: CsrRows,
    rewards: Floats,
    discount: float,
    programs: Programs,
    tableaux: Tableaux,
    costs: Floats,
    has_changed: Mask,
    current_policy: _CurrentPolicy,
) -> None:
    """Rewrite `current_policy` from `tableaux`, in the states where `has_changed` is true."""
    bounds, column, weight = transition_rows
    (chain_bounds, chain_column, chain_weight), policy_rewards, gaps = current_policy
    program_bounds, basic, point = programs.bounds, tableaux.basic, tableaux.point
    action_count = rewards.shape[1]
    for state in range(first_state, end_state):
        if not has_changed[state]:
            continue
        gap, reward, total_probability, chain_entry = 0.0, 0.0, 0.0, np.uint64(chain_bounds[state])
        for row in range(program_bounds[state], program_bounds[state + 1]):
            total_probability += point[row] if basic[row] < action_count else 0
        for row in range(program_bounds[state], program_bounds[state + 1]):
            action, probability = basic[row], point[row] / total_probability
            if action < action_count and probability > 0:
                gap += probability * costs[state, action]
                reward += probability * rewards[state, action]
                pair_index = state * action_count + action
                for entry in range(bounds[pair_index], bounds[pair_index + 1]):
                    chain_column[chain_entry] = column[entry]
                    chain_weight[chain_entry] = discount * probability * weight[entry]
                    chain_entry += np.uint64(1)
        gaps[state], policy_rewards[state] = gap, reward
        for padding_entry in range(chain_entry, np.uint64(chain_bounds[state + 1])):
            chain_column[padding_entry], chain_weight[padding_entry] = state, 0


@jit_compile_in_order
def _compute_residual(
    first_state: int,
    end_state: int,
    chain: CsrRows,
    policy_rewards: Floats,
    values: Floats,
    residual: Floats,
) -> tuple[float, float]:
    """Write the policy's Bellman residual. Return its norm, and the largest value or reward."""
    bounds, column, weight = chain
    max_residual = scale = 0.0
    for state in range(np.uint64(first_state), np.uint64(end_state)):
        next_value = 0.0
        for entry in range(bounds[state], bounds[state + np.uint64(1)]):
            next_value += weight[entry] * values[column[entry]]
        residual[state] = policy_rewards[state] + next_value - values[state]
        max_residual = max(max_residual, abs(residual[state]))
        scale = max(scale, abs(values[state]), abs(policy_rewards[state]))
    return max_residual, scale
