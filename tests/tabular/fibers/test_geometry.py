"""Zero-drift improvement of sources that are not Markov in their situations."""

import numpy as np
import oracles
import pytest
from scipy import sparse

import playalike
from playalike import Semantics, World, improve, nullspace_step, optimality, solve_fiber
from playalike.tabular.fibers import predictive

CLOCKS = ["step", "event"]


def solve_state_values(world, policy):
    chain = np.einsum("sa,sat->st", policy, oracles.densify_transitions(world))
    system = np.eye(world.n_states) - world.discount * chain
    return np.linalg.solve(system, (policy * world.rewards).sum(axis=1))


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("discount", [0.9, 1])
def test_improve_at_zero_drift_preserves_path_distribution(clock, discount):
    improved_count = 0
    for seed in range(25):
        world, semantics, source, _ = oracles.draw_problem(
            seed, 4, 14, clock, discount == 1 or seed % 2, discount
        )
        result = improve(world, semantics, source, drift=0)
        gain = oracles.compute_value(world, result.policy) - oracles.compute_value(world, source)
        assert result.gain.estimate == pytest.approx(gain, abs=1e-9)
        assert oracles.compute_drift(world, semantics, source, result.policy, 5) < 1e-8
        improved_count += result.verdict == "improved"
    assert improved_count >= 22


def test_improve_at_zero_drift_distinguishes_actions_with_equal_signatures():
    # Both actions lead to situation 1, but to states whose futures differ.
    transitions = np.eye(4)[[[1, 2], [0, 0], [3, 3], [3, 3]]]
    world = World(transitions, [[0, 1], [0, 0], [0, 0], [0, 0]], [1, 0, 0, 0])
    semantics, source = Semantics([0, 1, 1, 2], [0, 0]), np.full((4, 2), 0.5)
    assert improve(world, semantics, source, drift=0).verdict == "unchanged"


def test_improve_at_zero_drift_matches_kernel_optimum():
    for seed in range(30):
        world, semantics, kernel, source = oracles.draw_kernel_problem(seed, episodic=seed % 2)
        expected_value = oracles.solve_fiber_program(world, semantics, kernel)
        assert oracles.compute_value(
            world, improve(world, semantics, source, 0).policy
        ) == pytest.approx(expected_value)


def build_mixture_problem():
    """State 3's future is the mean of those of states 1 and 2, which no partition can express."""
    transitions = np.zeros((6, 3, 6))
    transitions[0, [0, 1, 2], [1, 2, 3]] = 1
    transitions[1, :, 4] = transitions[2, :, 5] = transitions[4:, :, 0] = 1
    transitions[3, :, 4:] = 0.5
    rewards = np.zeros((6, 3))
    rewards[0, 2] = 1
    world = World(transitions, rewards, np.eye(6)[0], 0.9)
    return world, Semantics([0, 1, 1, 1, 2, 3], [0, 0, 0]), np.full((6, 3), 1 / 3)


def test_predictive_fiber_is_larger_than_refined_fiber(monkeypatch):
    np.testing.assert_allclose(
        improve(*build_mixture_problem(), drift=0).policy[0], [0, 0, 1], atol=1e-12
    )
    monkeypatch.setattr(predictive, "_MAX_BASIS_ENTRIES", 0)
    assert improve(*build_mixture_problem(), drift=0).verdict == "unchanged"


@pytest.mark.parametrize("clock", CLOCKS)
def test_refinement_fallback_preserves_path_distribution(clock, monkeypatch):
    monkeypatch.setattr(predictive, "_MAX_BASIS_ENTRIES", 0)
    for seed in range(10):
        world, semantics, source, _ = oracles.draw_problem(seed, 4, 14, clock)
        result = improve(world, semantics, source, drift=0)
        assert result.verdict == "improved"
        assert oracles.compute_drift(world, semantics, source, result.policy, 5) < 1e-8


def test_large_world_has_same_gain_as_its_quotient():
    game, copy_count = playalike.arena(2), 3000
    ring = sparse.csr_array(
        (np.ones(copy_count), (np.arange(copy_count), (np.arange(copy_count) + 1) % copy_count))
    )
    world = World(
        sparse.kron(ring, game.world.transitions),
        np.tile(game.world.rewards, (copy_count, 1)),
        np.full(6 * copy_count, 1 / (6 * copy_count)),
        game.world.discount,
    )
    semantics = Semantics(np.tile(game.semantics.situation, copy_count), game.semantics.intent)
    large_result = improve(world, semantics, np.tile(game.source, (copy_count, 1)), drift=0)
    small_result = improve(game.world, game.semantics, game.source, drift=0)
    assert large_result.gain.estimate == pytest.approx(small_result.gain.estimate)
    assert large_result.gain.estimate > 0.01


@pytest.mark.parametrize("step_reward", [1, -1])
def test_event_clock_allows_speedup_and_bounds_slowdown(step_reward):
    state_count = 30
    states = np.arange(state_count)
    transitions = np.eye(state_count)[
        np.stack([(states + 1) % state_count, states, (states - 1).clip(min=0)], 1)
    ]
    transitions[-1] = np.eye(state_count)[0]
    rewards = np.outer(states < state_count - 1, np.full(3, step_reward))
    world, source = (
        World(transitions, rewards, states == 0),
        np.tile([0.5, 0.3, 0.2], (state_count, 1)),
    )
    semantics = Semantics(states == state_count - 1, [0, 0, 0], "event")
    result = improve(world, semantics, source, drift=0)
    source_waits, policy_waits = (
        oracles.compute_waits(world, semantics, policy) for policy in (source, result.policy)
    )
    assert result.verdict == "improved"
    assert policy_waits[0] == pytest.approx(
        4 * source_waits[0] if step_reward > 0 else state_count - 1, rel=0.05
    )
    assert (policy_waits <= 4 * source_waits + 1e-6).all()


def test_improve_preserves_probability_of_no_further_event():
    transitions = np.eye(3)[[[1, 2, 2], [1, 2, 1], [0, 0, 0]]]
    world = World(transitions, [[0, 0, 1], [0, 5, 1], [0, 0, 0]], [1, 0, 0], 0.9)
    semantics = Semantics([0, 0, 1], [0, 0, 0], "event")
    source = np.array([[0.5, 0.5, 0], [1, 0, 0], [1, 0, 0]])
    policy = improve(world, semantics, source, drift=0).policy
    np.testing.assert_allclose(policy[:2], [[0.5, 0, 0.5], [0, 0, 1]], atol=1e-12)


@pytest.mark.parametrize("clock", CLOCKS)
def test_nullspace_step_gain_equals_value_increase(clock):
    for seed in range(20):
        world, semantics, source, _ = oracles.draw_problem(seed, 4, 14, clock)
        source = 0.5 * source + 0.5 / 14
        step = nullspace_step(world, semantics, source)
        value_increase = solve_state_values(world, step.policy) - solve_state_values(world, source)
        np.testing.assert_allclose(step.gain, value_increase, atol=1e-9)
        assert step.gain.max() > 0
        assert step.policy.min() > 0
        assert oracles.compute_drift(world, semantics, source, step.policy, 4) < 1e-8


def test_nullspace_step_direction_matches_pseudoinverse_projection():
    game = playalike.arena(4)
    world = game.world
    action_values = world.rewards + world.discount * oracles.densify_transitions(
        world
    ) @ solve_state_values(world, game.source)
    step = nullspace_step(world, game.semantics, game.source)
    for state, signature in enumerate(oracles.compute_signatures(world, game.semantics)):
        expected = (
            action_values[state] - np.linalg.pinv(signature) @ signature @ action_values[state]
        )
        np.testing.assert_allclose(step.direction[state], expected, atol=1e-12)


def test_optimality_decides_at_vertices_where_nullspace_step_is_zero():
    game = playalike.arena(6)
    world, semantics = game.world, game.semantics
    negated_world = World(world.transitions, -world.rewards, world.start, world.discount)
    best_policy, worst_policy = (
        solve_fiber(candidate, semantics, game.kernel).policy
        for candidate in (world, negated_world)
    )
    for policy in (best_policy, worst_policy):
        assert not nullspace_step(world, semantics, policy).gain.any()
    worst_result, best_result = (
        optimality(world, semantics, worst_policy),
        optimality(world, semantics, best_policy),
    )
    assert not worst_result
    assert oracles.compute_value(world, worst_result.better) > oracles.compute_value(
        world, worst_policy
    )
    assert best_result
    values = solve_state_values(world, best_policy)
    advantages = (
        world.rewards
        + world.discount * oracles.densify_transitions(world) @ values
        - values[:, None]
    )
    assert (advantages <= best_result.prices + 1e-12).all()
    np.testing.assert_allclose((best_result.prices * game.source).sum(axis=1), 0, atol=1e-12)
