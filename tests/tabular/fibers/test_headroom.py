import numpy as np
import oracles
import pytest

import playalike
from playalike import Semantics, World, headroom, plausible_worlds, solve_fiber


def replace_rewards(world, rewards):
    return World(world.transitions, rewards, world.start, world.discount)


def test_headroom_ranks_and_gain_match_definitions():
    game = playalike.arena(0)
    result = headroom(game.world, game.semantics, game.source)
    ranks = np.linalg.matrix_rank(oracles.compute_signatures(game.world, game.semantics))
    optimal_value = oracles.solve_fiber_program(game.world, game.semantics, game.kernel)
    assert result.table()["rank"].to_list() == ranks.tolist()
    assert result.free.tolist() == (10 - ranks).tolist()
    assert result.reward_varies.all()
    assert not result.path_determines_reward
    assert result.gain == pytest.approx(
        optimal_value - oracles.compute_value(game.world, game.source)
    )
    assert result.gain < result.unconstrained_gain


def test_headroom_detects_path_determined_reward():
    game = playalike.arena(1)
    symbol_rewards = np.random.default_rng(0).random((3, 6))[game.semantics.situation]
    rewards = np.einsum(
        "sk,ska->sa", symbol_rewards, oracles.compute_signatures(game.world, game.semantics)
    )
    problem = (replace_rewards(game.world, rewards), game.semantics, game.source)
    result = headroom(*problem)
    assert result.path_determines_reward
    assert result.free.all()
    assert not result.reward_varies.any()
    assert result.gain == 0 < result.unconstrained_gain
    assert "path determines the reward" in playalike.improve(*problem, drift=0).reason


def test_headroom_reports_costliest_style_component():
    # Only the intent "c" has a reward, and transitions do not depend on the action.
    world = World(np.full((2, 3, 2), 0.5), [[0, 0, 1], [0, 0, 1]], [1, 0], 0.5)
    result = headroom(world, Semantics(["x", "y"], ["a", "b", "c"]), [[0.6, 0.3, 0.1]] * 2)
    assert result.costs["the intents"] == pytest.approx(1.8)
    assert result.costs["the situations"] == 0
    assert "The costliest part of the style is the intents" in repr(result)
    assert 'distinction is telling the intent "a" from "c": it costs 1.2' in repr(result)


def build_candidate_worlds(second_action_reward):
    """Return the true world, whose two actions have equal transitions, and a rival world."""
    rewards = [[0, second_action_reward]] * 2
    true_world = World(np.full((2, 2, 2), 0.5), rewards, [1, 0], 0.9)
    return true_world, World([[[0.8, 0.2], [0.2, 0.8]]] * 2, rewards, [1, 0], 0.9)


def sample_steps(world, step_count, rng):
    state, action = rng.integers(2, size=(2, step_count))
    return np.stack(
        [
            state,
            action,
            rng.random(step_count) < oracles.densify_transitions(world)[state, action, 1],
        ],
        1,
    )


@pytest.mark.parametrize(("second_action_reward", "gain"), [(1, 5), (0, 0)])
def test_eliminating_rival_enlarges_fiber_and_gains_only_if_reward_varies(
    second_action_reward, gain
):
    true_world, rival = build_candidate_worlds(second_action_reward)
    contract = (Semantics([0, 1], [0, 0]), np.full((2, 1, 2), 0.5))
    robust_solution = solve_fiber(true_world, *contract, rivals=[rival])
    assert playalike.check_fiber(true_world, *contract, robust_solution, rivals=[rival])
    np.testing.assert_allclose(robust_solution.policy, 0.5)

    world, *rivals = plausible_worlds(
        [rival, true_world], sample_steps(true_world, 100, np.random.default_rng(0))
    )
    calibrated_solution = solve_fiber(world, *contract, rivals=rivals)
    assert (world, rivals) == (true_world, [])
    assert calibrated_solution.value - robust_solution.value == pytest.approx(gain, abs=1e-9)
    assert not playalike.check_fiber(rival, *contract, calibrated_solution)


def test_plausible_worlds_eliminates_true_world_with_probability_below_risk():
    worlds, rng = build_candidate_worlds(1), np.random.default_rng(0)
    is_eliminated = [
        worlds[0] not in plausible_worlds(worlds, sample_steps(worlds[0], 8, rng), 0.2)
        for _ in range(400)
    ]
    assert 0 < np.mean(is_eliminated) <= 0.2


@pytest.mark.parametrize("zeta", [0.15, 0.3])
def test_solve_fiber_with_rivals_and_zeta_matches_highs(zeta):
    game, rng = playalike.arena(0), np.random.default_rng(0)
    transitions = 0.8 * oracles.densify_transitions(game.world) + 0.2 * rng.dirichlet(
        np.ones(6), (6, 10)
    )
    rivals = [World(transitions, game.world.rewards, game.world.start)]
    problem = (game.world, game.semantics, game.kernel)
    solution = solve_fiber(*problem, zeta, rivals=rivals)
    assert solution.value == pytest.approx(oracles.solve_fiber_program(*problem, zeta, rivals))
    assert playalike.check_fiber(*problem, solution, rivals=rivals)
    with pytest.raises(playalike.EmptyFiberError):
        solve_fiber(*problem, rivals=rivals)


def test_plausible_worlds_rejects_negative_index():
    with pytest.raises(ValueError, match=r"steps\[1\]"):
        plausible_worlds(build_candidate_worlds(1), [[0, 0, 1], [0, -1, 1]])
