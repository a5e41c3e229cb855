import pickle
from dataclasses import replace

import numpy as np
import oracles
import pytest
from scipy import sparse

import playalike
from playalike import Semantics, World, check_fiber, solve_fiber
from playalike.core import simplex
from playalike.tabular.mdp.values import compute_state_values


def compute_value_scale(world, solution):
    return max(np.abs(solution.values).max(), np.abs(world.rewards).max())


@pytest.mark.parametrize("zeta", [0, 0.05])
@pytest.mark.parametrize("kind", ["plain", "degenerate", "rank deficient", "badly scaled"])
def test_solve_fiber_matches_highs(kind, zeta):
    for seed in range(60):
        discount = 1 if seed % 6 == 0 and not zeta else 0.9
        world, semantics, kernel, _ = oracles.draw_kernel_problem(
            seed, kind, seed % 3 == 0, discount
        )
        solution = solve_fiber(world, semantics, kernel, zeta)
        tolerance = (1e-6 if kind == "badly scaled" else 1e-9) * compute_value_scale(
            world, solution
        )
        expected_value = oracles.solve_fiber_program(world, semantics, kernel, zeta)
        assert solution.value == pytest.approx(expected_value, abs=tolerance, rel=0), seed
        assert solution.value == pytest.approx(
            oracles.compute_value(world, solution.policy), abs=tolerance
        )
        assert solution.distance_bound <= tolerance
        assert check_fiber(world, semantics, kernel, solution), seed


def test_nearly_singular_fibers_give_feasible_policy_and_valid_bound():
    for seed in range(100):
        world, semantics, kernel, source = oracles.draw_kernel_problem(seed, "nearly singular")
        solution = solve_fiber(world, semantics, kernel)
        assert check_fiber(world, semantics, kernel, solution).residuals.primal < 1e-9
        assert solution.value + solution.distance_bound + 1e-6 >= oracles.compute_value(
            world, source
        )
        assert solution.value <= oracles.solve_fiber_program(world, semantics, kernel, 1e-7) + 1e-6


def test_simplex_solves_beale_cycling_example():
    matrix = np.array([[0.25, -8, -1, 9], [0.5, -12, -0.5, 3], [0, 0, 1, 0]])
    programs = simplex.Programs(np.array([0, 3]), matrix, np.array([0.0, 0, 1]), np.ones(3, bool))
    tableaux, _ = simplex.find_feasible_tableaux(programs)
    optimum = simplex.maximize_programs(programs, tableaux, np.array([[0.75, -20, 0.5, -6]]), 4)
    assert optimum.duals @ programs.target == pytest.approx(1.25)


def test_solve_fiber_raises_at_max_sweeps():
    game = playalike.arena()
    with pytest.raises(playalike.NotConvergedError, match="limit of 1 sweeps"):
        solve_fiber(game.world, game.semantics, game.kernel, max_sweeps=1)


def test_signatures_and_kernels_match_their_definitions():
    world, semantics, kernel, source = oracles.draw_kernel_problem(7)
    for state, expected in enumerate(oracles.compute_signatures(world, semantics)):
        actual = playalike.signature(world, semantics, state)
        np.testing.assert_allclose(actual.reshape(expected.shape), expected)
    np.testing.assert_allclose(playalike.kernel_of(world, semantics, source), kernel)


def test_empty_fiber_error_reports_state_direction_and_minimum_zeta():
    for seed in range(40):
        world, semantics, source, _ = oracles.draw_problem(seed, states=6)
        kernel = playalike.kernel_of(world, semantics, source)
        if seed % 2:
            kernel = oracles.normalize_rows(
                (kernel * (kernel > 0.2)).reshape(len(kernel), -1)
            ).reshape(kernel.shape)
        signatures, targets = (
            oracles.compute_signatures(world, semantics),
            kernel[semantics.situation],
        )
        expected_zetas = [
            oracles.compute_min_zeta(signature, target.ravel())
            for signature, target in zip(signatures, targets, strict=True)
        ]
        with pytest.raises(ValueError, match="is empty") as error_info:
            solve_fiber(world, semantics, kernel)
        error = pickle.loads(pickle.dumps(error_info.value))
        np.testing.assert_allclose(error.least_zeta, expected_zetas, atol=1e-9)
        direction = error.direction.ravel()
        gap = direction @ targets[error.state].ravel() - (direction @ signatures[error.state]).max()
        assert gap == pytest.approx(error.zeta)
        assert 0 <= direction.min() <= direction.max() <= 1 + 1e-12
        assert check_fiber(
            world, semantics, kernel, solve_fiber(world, semantics, kernel, error.zeta)
        )
        with pytest.raises(playalike.EmptyFiberError):
            solve_fiber(world, semantics, kernel, 0.99 * error.zeta)


def test_solve_fiber_accepts_kernel_with_rounding_error():
    world = World([[[0.5, 0.5]], [[0.5, 0.5]]], [[1], [0]], [1, 0])
    kernel = [[[0.5 + 9e-10, 0.5 - 9e-10]]] * 2
    assert solve_fiber(world, Semantics([0, 1], [0]), kernel).policy.tolist() == [[1], [1]]


@pytest.mark.parametrize("zeta", [0.01, 0.1])
def test_relaxed_fiber_increases_value_within_drift_bound(zeta):
    for game in map(playalike.arena, range(4)):
        exact, relaxed = (
            solve_fiber(game.world, game.semantics, game.kernel, radius) for radius in (0, zeta)
        )
        drift = oracles.compute_drift(game.world, game.semantics, game.source, relaxed.policy, 3)
        assert relaxed.value > exact.value
        assert zeta / 2 < drift <= relaxed.drift_bound(3) + 1e-12


def test_check_fiber_detects_every_fault_type():
    game = playalike.arena(3)
    problem = (game.world, game.semantics, game.kernel)
    solution = solve_fiber(*problem)
    source_values = compute_state_values(game.world, game.source)
    infeasible_duals = replace(solution.duals, offset=solution.duals.offset - 1e-4)
    faults = {
        "primal": replace(solution, policy=playalike.solve_unconstrained(game.world).policy),
        "objective": replace(solution, policy=game.source, values=source_values),
        "bellman": replace(solution, values=solution.values + 1e-4),
        "dual": replace(solution, duals=infeasible_duals),
        "distance": replace(solution, distance_bound=-1e-6),
    }
    assert check_fiber(*problem, solution)
    for name, faulty_solution in faults.items():
        assert any(
            name in failure for failure in check_fiber(*problem, faulty_solution).failures
        ), name


def test_history_dependent_policy_within_fibers_has_kernel_distribution():
    game, rng = playalike.arena(5), np.random.default_rng(0)
    world, semantics, transitions = (
        game.world,
        game.semantics,
        oracles.densify_transitions(game.world),
    )
    vertices = []
    for _ in range(8):
        random_world = World(transitions, rng.normal(size=world.rewards.shape), world.start)
        vertices.append(solve_fiber(random_world, semantics, game.kernel).policy)
    assert np.ptp(vertices, axis=0).max() > 0.1

    # Each history of hidden states and actions gets its own random mixture of the vertices.
    state, probability, path = np.arange(6), world.start, semantics.situation
    expected_distribution = np.full(3, 1 / 3)
    for _ in range(3):
        mixture_weights = rng.dirichlet(np.full(len(vertices), 0.2), size=len(state))
        policy = np.einsum("hv,vha->ha", mixture_weights, np.array(vertices)[:, state])
        probability = (probability[:, None, None] * policy[..., None] * transitions[state]).ravel()
        path = (
            path[:, None, None] * 6 + semantics.intent[:, None] * 3 + semantics.situation
        ).ravel()
        state = np.arange(len(path)) % 6
        expected_distribution = (
            expected_distribution.reshape(-1, 3, 1) * game.kernel.reshape(3, 6)
        ).ravel()
    assert np.abs(np.bincount(path, probability) - expected_distribution).sum() / 2 < 1e-13


def test_solve_fiber_on_event_clock_has_zero_drift_and_bounded_waits():
    for seed in range(30):
        world, semantics, _, source = oracles.draw_kernel_problem(seed)
        if len(semantics.situation_labels) == 1:
            continue
        semantics = Semantics(semantics.situation, semantics.intent, "event")
        kernel = playalike.kernel_of(world, semantics, source)
        solution = solve_fiber(world, semantics, kernel)
        assert check_fiber(world, semantics, kernel, solution)
        assert oracles.compute_drift(world, semantics, source, solution.policy, 3) < 1e-9
        assert (
            oracles.compute_waits(world, semantics, solution.policy) <= solution.waits + 1e-9
        ).all()


@pytest.mark.parametrize("discount", [0.5, 0.99, 1])
def test_solve_unconstrained_matches_highs(discount):
    for seed in range(20):
        world = oracles.draw_problem(seed, episodic=discount == 1 or seed % 2, discount=discount)[0]
        trivial_semantics = Semantics(world.terminal, np.zeros(world.n_actions))
        situation_count = len(trivial_semantics.situation_labels)
        expected_value = oracles.solve_fiber_program(
            world,
            trivial_semantics,
            np.full((situation_count, 1, situation_count), 1 / situation_count),
            zeta=1,
        )
        assert playalike.solve_unconstrained(world).value == pytest.approx(expected_value)


@pytest.mark.parametrize("max_offset", [1, 2500])
def test_solve_unconstrained_satisfies_bellman_equation_in_large_worlds(max_offset):
    state_count, action_count, rng = 5000, 12, np.random.default_rng(0)
    targets = np.arange(state_count)[:, None, None] + rng.integers(
        -max_offset, max_offset + 1, (state_count, action_count, 4)
    )
    probabilities = rng.dirichlet(np.ones(4), state_count * action_count).ravel()
    transitions = sparse.csr_array(
        (probabilities, targets.ravel() % state_count, np.arange(0, probabilities.size + 1, 4))
    )
    rewards = rng.random((state_count, action_count))
    values = playalike.solve_unconstrained(
        World(transitions, rewards, np.arange(state_count) == 0)
    ).values
    expected_values = (rewards + 0.99 * (transitions @ values).reshape(rewards.shape)).max(axis=1)
    np.testing.assert_allclose(values, expected_values, atol=1e-10, rtol=0)


def test_solve_fiber_excludes_disallowed_actions():
    game = playalike.arena(1)
    allowed = np.ones((6, 10), bool)
    allowed[:, 0] = False
    world = World(
        oracles.densify_transitions(game.world),
        game.world.rewards - 1,
        game.world.start,
        0.9,
        None,
        allowed,
    )
    solution = solve_fiber(world, game.semantics, game.kernel, 0.2)
    assert not solution.policy[:, 0].any()
    assert solution.value == pytest.approx(
        oracles.solve_fiber_program(world, game.semantics, game.kernel, 0.2)
    )


def test_solvers_reject_nontermination_and_mixed_terminal_situation():
    world = World([[[1, 0], [0, 1]], [[0, 0], [0, 0]]], [[1, 0], [0, 0]], [1, 0], 1, [False, True])
    with pytest.raises(ValueError, match="from state 0 a policy has an unbounded return"):
        playalike.solve_unconstrained(world)
    with pytest.raises(ValueError, match="situation play never ends"):
        solve_fiber(world, Semantics(["play", "won"], [0, 0]), [[[1, 0]], [[0, 0]]])
    with pytest.raises(ValueError, match="terminal state 1 and non-terminal states"):
        solve_fiber(world, Semantics([0, 0], [0, 0]), [[[1]]])


def test_solve_fiber_rejects_invalid_kernel():
    game = playalike.arena()
    with pytest.raises(ValueError, match=r"situation cornered sums to 2"):
        solve_fiber(game.world, game.semantics, 2 * game.kernel)
    with pytest.raises(ValueError, match=r"Give it shape \(3, 2, 3\)"):
        solve_fiber(game.world, game.semantics, game.kernel[:2])
