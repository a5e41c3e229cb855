from importlib.util import find_spec

import numpy as np
import oracles
import pytest
from known_worlds import ICU_STYLES, load_icu_sepsis
from scipy import special

import playalike
from playalike import Semantics, World


@pytest.mark.parametrize("clock", ["step", "event"])
@pytest.mark.parametrize("discount", [0.9, 1])
def test_improve_reports_exact_gain_and_meets_budget(clock, discount):
    for seed in range(3):
        world, semantics, source, _ = oracles.draw_problem(seed, 5, 3, clock, True, discount)
        result = playalike.improve(world, semantics, source, 0.05, 3, seed)
        gain = oracles.compute_value(world, result.policy) - oracles.compute_value(world, source)
        drift = oracles.compute_drift(world, semantics, source, result.policy, 3)
        assert result.gain.estimate == pytest.approx(gain, abs=1e-8)
        assert gain > 0
        assert result.drift.low - 1e-9 <= drift <= result.drift.high + 1e-9 <= 0.05 + 1e-9


def test_improve_meets_budget_in_late_windows():
    """The only rewarded decision follows a chain of five states, beyond the horizon of 3."""
    transitions = np.tile(np.eye(6)[[1, 2, 3, 4, 5, 5], None], (1, 2, 1))
    rewards = np.outer(np.arange(6) == 5, [0, 1])
    world, source = World(transitions, rewards, np.eye(6)[0]), np.full((6, 2), 0.5)
    semantics = Semantics(np.zeros(6), [0, 1])
    result = playalike.improve(world, semantics, source, 0.05, 3)
    late_drift = oracles.compute_drift(world, semantics, source, result.policy, 3, np.eye(6)[5])
    assert result.gain.estimate > 2
    assert late_drift == pytest.approx(0.05, abs=0.005)


@pytest.mark.parametrize("reward", [0, 3.7])
@pytest.mark.parametrize("drift", [0, 0.05])
def test_improve_reports_no_headroom_for_constant_rewards(reward, drift):
    world, semantics, source, _ = oracles.draw_problem(0)
    constant_world = World(world.transitions, np.full_like(source, reward), world.start)
    result = playalike.improve(constant_world, semantics, source, drift)
    assert result.verdict == "unchanged"
    assert "no headroom" in result.reason
    np.testing.assert_allclose(result.policy, source)


def test_improve_returns_optimal_source_unchanged():
    world, semantics, *_ = oracles.draw_problem(1)
    optimal_policy = playalike.solve_unconstrained(world).policy
    assert playalike.improve(world, semantics, optimal_policy).verdict == "unchanged"


def test_improve_excludes_disallowed_actions():
    world, semantics, source, _ = oracles.draw_problem(2)
    restricted_world = World(world.transitions, world.rewards, world.start, 0.9, allowed=source > 0)
    result = playalike.improve(restricted_world, semantics, source, 0.2, 3)
    assert result.verdict == "improved"
    assert not result.policy[source == 0].any()


@pytest.mark.slow
def test_improve_is_deterministic_for_fixed_seed():
    world, semantics, source, _ = oracles.draw_problem(3)
    first, second = (playalike.improve(world, semantics, source, seed=7) for _ in range(2))
    assert np.array_equal(first.policy, second.policy)
    assert first.drift == second.drift


def test_improve_rejects_unnormalized_source():
    world, semantics, source, _ = oracles.draw_problem(0)
    source[3] *= 2
    with pytest.raises(ValueError, match=r"source: the row of state 3.* 2"):
        playalike.improve(world, semantics, source)


def test_frontier_baselines_meet_budget_and_gain_less_than_agent():
    game = playalike.arena()
    frontier = playalike.frontier(game.world, game.semantics, game.source, [0.05], horizon=4)
    [agent], [mixing], [pikl] = (frontier.of(name) for name in ("playalike", "mixing", "piKL"))
    for point in (mixing, pikl):
        drift = oracles.compute_drift(game.world, game.semantics, game.source, point.policy, 4)
        assert 0.045 <= drift <= 0.05
        assert 0 < 2 * point.gain.estimate < agent.gain.estimate


def test_pikl_is_fixed_point_of_regularized_bellman_equation():
    game = playalike.arena()
    world, source = game.world, game.source
    [point] = playalike.frontier(world, game.semantics, source, [0.2], methods="piKL").of("piKL")
    chain = np.einsum("sa,sat->st", point.policy, oracles.densify_transitions(world))
    successor_matrix = (
        world.discount
        * oracles.densify_transitions(world)
        @ np.linalg.inv(np.eye(6) - world.discount * chain)
    )
    action_values = world.rewards + successor_matrix @ (point.policy * world.rewards).sum(axis=1)
    kl_cost = successor_matrix @ special.rel_entr(point.policy, source).sum(axis=1)
    # Q = action_values - λ kl_cost must equal λ log(π / π0), up to a constant in each state.
    q, tilt = (
        table - table[:, :1] for table in (action_values, kl_cost + np.log(point.policy / source))
    )
    np.testing.assert_allclose(q, tilt * (q * tilt).sum() / (tilt**2).sum(), atol=1e-4)


def estimate_drift_by_filtering(world, semantics, source, policy, horizon, path_count):
    """Estimate E[(1 - q / p)+] on paths of `source`, and return it with its standard error.

    p and q are a path's probabilities under `source` and `policy`, from the forward filter.
    """
    rng, transitions = np.random.default_rng(0), oracles.densify_transitions(world)
    observation = 2 * semantics.situation + world.terminal
    intents = np.eye(len(semantics.intent_labels))[semantics.intent]
    operators = np.einsum("psa,ac,sat->cpst", [source, policy], intents, transitions, optimize=True)

    def sample_rows(rows):
        return (rows.cumsum(axis=1) < rng.random((len(rows), 1)) * (1 - 1e-12)).sum(axis=1)

    state = sample_rows(np.tile(world.start, (path_count, 1)))
    beliefs = np.array([world.start * (observation == observation[state, None])] * 2)
    for _ in range(horizon):
        active_paths = np.flatnonzero(~world.terminal[state])
        action = sample_rows(source[state[active_paths]])
        state[active_paths] = sample_rows(transitions[state[active_paths], action])
        for intent, operator in enumerate(operators):
            rows = active_paths[semantics.intent[action] == intent]
            beliefs[:, rows] = (
                beliefs[:, rows] @ operator * (observation == observation[state[rows], None])
            )
        beliefs /= beliefs[0].sum(axis=1, keepdims=True)
    shortfall = (1 - beliefs[1].sum(axis=1)).clip(min=0)
    return shortfall.mean(), shortfall.std() / np.sqrt(path_count)


@pytest.mark.skipif(not find_spec("icu_sepsis"), reason="icu-sepsis is not installed")
@pytest.mark.slow
def test_improve_on_icu_sepsis_reaches_gain_within_budget():
    world, semantics, source, horizon = load_icu_sepsis(*next(iter(ICU_STYLES.values())))
    result = playalike.improve(world, semantics, source, 0.05, horizon)
    assert oracles.compute_value(world, source) == pytest.approx(0.7818, abs=1e-4)
    assert (
        oracles.compute_value(world, result.policy) - oracles.compute_value(world, source) >= 0.07
    )
    drift, standard_error = estimate_drift_by_filtering(
        world, semantics, source, result.policy, horizon, 6_000
    )
    assert drift == pytest.approx(result.drift.estimate, abs=3 * standard_error)
    assert drift <= 0.05 + 2 * standard_error < 0.053
