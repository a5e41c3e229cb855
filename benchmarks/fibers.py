"""Time `solve_fiber` against policy iteration on HiGHS and, unconstrained, against quantecon.

The MDPs have S states, A = 16 actions, 8 successors, signatures of rank 6 and discount 0.99. Each
time is the minimum of several runs, from the input arrays to the state values, and excludes
compilation.
"""

import argparse
import time
import tracemalloc

import highspy
import numpy as np
from quantecon.markov import DiscreteDP
from scipy import sparse
from scipy.sparse import linalg

from playalike import Semantics, World, solve_fiber

ACTION_COUNT, SUCCESSOR_COUNT, SITUATION_COUNT, INTENT_COUNT, DISCOUNT = 16, 8, 3, 2, 0.99
INTENT = np.arange(ACTION_COUNT) % INTENT_COUNT
STATES_PER_PROGRAM = 50


def build_transitions(probabilities, targets):
    """Return the (S·A, S) CSR matrix of `probabilities` and `targets`, both (S, A, 8)."""
    indptr = np.arange(0, probabilities.size + 1, SUCCESSOR_COUNT, dtype=np.int32)
    csr_arrays = (probabilities.ravel(), targets.astype(np.int32).ravel(), indptr)
    return sparse.csr_array(csr_arrays, shape=(len(indptr) - 1, len(probabilities)))


def draw_mixing_world(state_count, rng):
    """Return transitions with random successors, rewards, situations and a kernel.

    The uniform policy induces the kernel, so the fibers are nonempty.
    """
    next_situation = rng.dirichlet(
        np.full(SITUATION_COUNT, 8), size=(SITUATION_COUNT, INTENT_COUNT)
    )
    situation, successor_situation = (
        np.arange(state_count) % SITUATION_COUNT,
        np.arange(SUCCESSOR_COUNT) % SITUATION_COUNT,
    )
    perturbation = rng.dirichlet(
        np.ones(SITUATION_COUNT), size=(state_count, ACTION_COUNT // INTENT_COUNT, INTENT_COUNT)
    )
    perturbation -= perturbation.mean(axis=1, keepdims=True)
    mean_outcomes = next_situation[situation][:, None]
    outcomes = mean_outcomes + 0.9 * perturbation / (-perturbation / mean_outcomes).max(
        axis=(1, 3), keepdims=True
    )
    probabilities = rng.random((state_count, ACTION_COUNT, SUCCESSOR_COUNT)) + 0.1
    scale = outcomes.reshape(state_count, ACTION_COUNT, -1) / (
        probabilities @ np.eye(SITUATION_COUNT)[successor_situation]
    )
    probabilities *= scale[..., successor_situation]
    targets = (
        SITUATION_COUNT * rng.integers(state_count // SITUATION_COUNT, size=probabilities.shape)
        + successor_situation
    )
    return (
        build_transitions(probabilities, targets),
        rng.random((state_count, ACTION_COUNT)),
        situation,
        next_situation / INTENT_COUNT,
    )


def draw_ring_world(state_count, rng):
    """Return transitions and rewards on a ring, where a step moves by -3 to 4 states."""
    probabilities = rng.dirichlet(np.ones(SUCCESSOR_COUNT), size=(state_count, ACTION_COUNT))
    targets = (
        np.arange(state_count)[:, None, None] + np.arange(-3, 5) + np.zeros((ACTION_COUNT, 1), int)
    )
    return build_transitions(probabilities, targets % state_count), rng.random(
        (state_count, ACTION_COUNT)
    )


def solve_with_playalike(transitions, rewards, situation=None, kernel=None):
    state_count = len(rewards)
    world = World(transitions, rewards, np.full(state_count, 1 / state_count), DISCOUNT)
    if kernel is None:
        return solve_fiber(
            world, Semantics(np.zeros(state_count), np.zeros(ACTION_COUNT)), [[[1]]]
        ).values
    return solve_fiber(world, Semantics(situation, INTENT), kernel).values


def highs(transitions, rewards, situation, kernel):
    """Return the state values, by policy iteration on warm-started HiGHS linear programs.

    Policy evaluation uses warm-started BiCGSTAB.
    """
    state_count, rank = len(rewards), SITUATION_COUNT * INTENT_COUNT
    next_situation = transitions @ np.eye(SITUATION_COUNT)[situation]
    rows = (INTENT[:, None] * SITUATION_COUNT + np.arange(SITUATION_COUNT)).ravel()
    programs = []
    for offset in range(0, state_count, STATES_PER_PROGRAM):
        block_size = min(STATES_PER_PROGRAM, state_count - offset)
        model, solver = highspy.HighsLp(), highspy.Highs()
        model.num_col_, model.num_row_ = block_size * ACTION_COUNT, block_size * rank
        model.col_cost_ = model.col_lower_ = np.zeros(block_size * ACTION_COUNT)
        model.col_upper_ = np.full(block_size * ACTION_COUNT, np.inf)
        model.row_lower_ = model.row_upper_ = kernel[
            situation[offset : offset + block_size]
        ].ravel()
        model.a_matrix_.start_ = SITUATION_COUNT * np.arange(block_size * ACTION_COUNT + 1)
        model.a_matrix_.index_ = (rank * np.arange(block_size)[:, None] + rows).ravel()
        model.a_matrix_.value_ = next_situation[
            offset * ACTION_COUNT : (offset + block_size) * ACTION_COUNT
        ].ravel()
        options = {"output_flag": False, "presolve": "off", "dual_feasibility_tolerance": 1e-10}
        for name, value in options.items():
            solver.setOptionValue(name, value)
        solver.passModel(model)
        programs.append(
            (solver, offset * ACTION_COUNT, np.arange(block_size * ACTION_COUNT, dtype=np.int32))
        )

    values, policy = np.zeros(state_count), np.zeros(rewards.size)
    while True:
        advantages = (
            rewards.ravel() + DISCOUNT * (transitions @ values) - np.repeat(values, ACTION_COUNT)
        )
        for solver, offset, columns in programs:
            solver.changeColsCost(len(columns), columns, -advantages[offset + columns])
            solver.run()
            policy[offset + columns] = solver.getSolution().col_value
        residuals = (policy * advantages).reshape(state_count, -1).sum(axis=1)
        if np.abs(residuals).max() < 1e-10:
            return values
        support = np.flatnonzero(policy)
        policy_matrix = sparse.csr_array(
            (policy[support], (support // ACTION_COUNT, support)), (state_count, rewards.size)
        )
        system = sparse.eye_array(state_count, format="csr") - DISCOUNT * (
            policy_matrix @ transitions
        )
        values = values + linalg.bicgstab(system, residuals, rtol=1e-8, atol=1e-11)[0]


def quantecon(transitions, rewards):
    state, action = np.divmod(np.arange(rewards.size), ACTION_COUNT)
    problem = DiscreteDP(rewards.ravel(), sparse.csr_matrix(transitions), DISCOUNT, state, action)
    return problem.solve("modified_policy_iteration", epsilon=1e-8, max_iter=10_000).v


def time_call(solver, arguments, run_count):
    """Return the minimum seconds over `run_count` calls of `solver(*arguments)`, and the result."""
    times = []
    for _ in range(run_count):
        start_time = time.perf_counter()
        values = solver(*arguments)
        times.append(time.perf_counter() - start_time)
    return min(times), values


def compare_solvers(name, peer, arguments, run_count):
    (playalike_seconds, values), (peer_seconds, reference) = (
        time_call(solver, arguments, run_count) for solver in (solve_with_playalike, peer)
    )
    print(
        f"{name:<22}{len(values):>10,} states  ours {playalike_seconds:7.4f} s  "
        f"{peer.__name__} {peer_seconds:7.3f} s  ratio {peer_seconds / playalike_seconds:5.1f}  "
        f"values differ by {np.abs(values - reference).max():.0e}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--states", type=int, nargs="*", default=[1_000, 10_000, 100_000])
    parser.add_argument(
        "--largest", type=int, default=1_000_000, help="state count of the memory test; 0 skips it"
    )
    options, rng = parser.parse_args(), np.random.default_rng(0)
    for state_count in options.states:
        problem, run_count = draw_mixing_world(state_count, rng), 5 if state_count < 50_000 else 2
        compare_solvers("fibers", highs, problem, run_count)
        compare_solvers("no constraint", quantecon, problem[:2], 5)
        compare_solvers(
            "no constraint, ring", quantecon, draw_ring_world(state_count, rng), run_count
        )
    if options.largest:
        problem = draw_mixing_world(options.largest, rng)
        tracemalloc.start()
        seconds, _ = time_call(solve_with_playalike, problem, 1)
        peak_gigabytes = tracemalloc.get_traced_memory()[1] / 1e9
        print(
            f"fibers at {options.largest:,} states: {seconds:.1f} s, "
            f"{peak_gigabytes:.1f} GB at the peak"
        )
