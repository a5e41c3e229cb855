from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy import optimize

import playalike
from playalike import ContinuousGame, SkillAgent, improve_skills, slalom
from playalike.evaluation.sample_drift import estimate_sample_drift
from playalike.planning.skills.column_generation import Columns, SourceKernel, TurnProblem
from playalike.planning.skills.game import Simulator
from playalike.planning.skills.regions import Regions

FAST_OPTIONS = {"horizon": 2, "regions": 8, "rounds": 3, "runs": 100_000}


def make_darts_game(reward_function):
    """The next state is the control plus noise. The situation is its sign; above 2 is terminal."""

    def step_game(states, controls, rng):
        positions = controls + rng.normal(0, 0.05, controls.shape)
        return positions, reward_function(positions[:, 0]), positions[:, 0] > 2

    def compute_side(states, *_):
        return states[:, 0] > 0

    return ContinuousGame(
        lambda n, _: np.ones((n, 1)),
        step_game,
        -3,
        3,
        compute_side,
        lambda s, _: compute_side(s) * 0,
    )


def sample_throws(states, rng):
    return rng.choice([-1.0, 1.0, 2.5], (len(states), 1, 1), p=[0.5, 0.3, 0.2])


@pytest.fixture(scope="module")
def weaver_improvement():
    return improve_skills(slalom.GAME, slalom.WEAVER, **FAST_OPTIONS)


def run_episodes(agent, episode_count):
    """Return scores and paths, computed from the Gymnasium environment without `Simulator`."""
    env, scores, paths = gymnasium.make("Slalom-v0").unwrapped, np.zeros(episode_count), []
    for seed in range(episode_count):
        state, throttles = env.reset(seed=seed)[0], []
        agent.reset(seed)
        paths.append([np.digitize(state[0], (-0.4, 0.4))])
        for step in range(16):
            throttles.append((control := agent.act(state))[0])
            state, reward, *_ = env.step(control)
            scores[seed] += reward
            if step % 8 == 7:
                paths[-1] += [np.mean(throttles[-8:]) > 0.6, np.digitize(state[0], (-0.4, 0.4))]
    return scores, np.array(paths, int)


def test_certified_gain_and_drift_hold_in_gymnasium_environment(weaver_improvement):
    (source_scores, source_paths), (agent_scores, agent_paths) = (
        run_episodes(agent, 1500)
        for agent in (weaver_improvement.agent.source(), weaver_improvement.agent)
    )
    assert weaver_improvement.verdict == "improved"
    assert weaver_improvement.drift.high <= 0.05
    assert weaver_improvement.gain.low > 0.15 * weaver_improvement.source_value
    assert source_scores.mean() == pytest.approx(weaver_improvement.source_value, abs=0.1)
    assert (agent_scores - source_scores).mean() == pytest.approx(
        weaver_improvement.gain.estimate, abs=0.1
    )
    assert estimate_sample_drift(source_paths, agent_paths, "sampled").estimate < 0.07


def test_unconstrained_planner_has_higher_gain_and_large_drift(weaver_improvement):
    unconstrained = improve_skills(slalom.GAME, slalom.WEAVER, 1, **FAST_OPTIONS)
    assert unconstrained.drift.low > 0.5
    assert unconstrained.gain.low > weaver_improvement.gain.high


def test_improve_skills_approaches_known_optimum_of_terminating_game():
    # The optimal controls preserve each outcome's probability: just under 0, just under 2, and 3.
    improvement = improve_skills(make_darts_game(lambda x: x), sample_throws, **FAST_OPTIONS)
    assert improvement.source_value == pytest.approx(1.8 * 0.3, abs=0.02)
    optimal_value = 1.8 * (0.3 * 2 + 0.2 * 3)
    assert (
        0.85 * optimal_value
        < improvement.source_value + improvement.gain.estimate
        < 1.05 * optimal_value
    )
    assert improvement.drift.high <= 0.05


def test_improve_skills_returns_unchanged_for_constant_reward():
    improvement = improve_skills(
        make_darts_game(np.ones_like), lambda s, _: np.ones((len(s), 1, 1)), **FAST_OPTIONS
    )
    assert (improvement.verdict, improvement.gain.estimate, improvement.drift.high) == (
        "unchanged",
        0,
        0,
    )
    assert improvement.agent.act([1.0]) == [1]


def test_improve_skills_reduces_strength_to_meet_small_budget():
    improvement = improve_skills(make_darts_game(lambda x: x), sample_throws, 0.002, **FAST_OPTIONS)
    assert 0 < improvement.agent.strength < 0.5
    assert improvement.drift.high <= 0.002


@pytest.mark.parametrize("zeta", [0, 0.05])
def test_solve_master_matches_highs_and_has_optimal_duals(zeta):
    rng = np.random.default_rng(0)
    kernel = SourceKernel(np.zeros(100, int), rng.integers(4, size=100))
    columns = Columns(rng.random((6, 30)), rng.dirichlet([1, 1, 1, 1, 1e-2], (6, 30)))
    columns.signatures[:, 0] = kernel.targets[0]
    regions = Regions(np.zeros((6, 1)), np.zeros(6, int), np.ones(1))
    solution = TurnProblem(None, kernel, regions, [], None, zeta, rng).solve_master(columns)
    for values, signatures, probabilities, value, duals in zip(*columns, *solution, strict=True):
        # The variables are the probabilities, each row's excess, and the excess beyond ζ.
        constraints = np.block(
            [[signatures.T, -np.eye(5), np.zeros((5, 1))], [np.zeros(30), np.ones(5), -1]]
        )
        costs = [*-values, *[0] * 5, 20 * np.ptp(columns.values)]
        reference = optimize.linprog(
            costs, constraints, [*kernel.targets[0], zeta], [[1] * 30 + [0] * 6], [1]
        )
        assert value == pytest.approx(-reference.fun, abs=1e-7)
        reduced_costs = values - signatures @ duals
        assert reduced_costs.max() < 1e-9
        assert probabilities @ reduced_costs == pytest.approx(0, abs=1e-9)


def test_skill_agent_load_restores_agent_and_rejects_invalid_files(weaver_improvement, tmp_path):
    weaver_improvement.agent.save(tmp_path / "weaver.skills")
    loaded_agent = SkillAgent.load(tmp_path / "weaver.skills", slalom.GAME, slalom.WEAVER)
    assert (
        run_episodes(loaded_agent, 20)[0].tolist()
        == run_episodes(weaver_improvement.agent, 20)[0].tolist()
    )
    with pytest.raises(ValueError, match="for another game"):
        SkillAgent.load(tmp_path / "weaver.skills", make_darts_game(np.abs), sample_throws)
    (tmp_path / "text").write_text("no arrays")
    with pytest.raises(ValueError, match="text cannot be read"):
        SkillAgent.load(tmp_path / "text", slalom.GAME, slalom.WEAVER)


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
def test_slalom_passes_env_checker_and_has_distinct_styles():
    check_env(gymnasium.make("playalike.slalom:Slalom-v0").unwrapped)
    simulators = [Simulator(slalom.GAME, driver) for driver in (slalom.WEAVER, slalom.HUGGER)]
    paths = [
        simulator.run_rollouts(
            simulator.sample_source_skills, 2000, 5, np.random.default_rng(0)
        ).paths
        for simulator in simulators
    ]
    assert estimate_sample_drift(*paths, "sampled").low > 0.9


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"low": [2, -1]}, r"low\[0\] is 2, above"),
        ({"high": [1, np.inf]}, r"high\[1\] is inf"),
        ({"start": lambda n, _: np.zeros(n)}, r"start returned shape \(101,\)"),
        ({"source": lambda s, _: np.zeros((len(s), 2))}, r"source returned shape \(101, 2\)"),
        ({"step": lambda s, u, _: (s, s[:, 0])}, "step must return a tuple of three arrays"),
        ({"step": lambda s, u, _: (s, s, False)}, "step's rewards has shape"),
        ({"step": lambda s, u, _: (s * np.nan, s[:, 0], False)}, r"step's states\[0, 0\] is nan"),
        ({"situation": lambda s: s[:, 0]}, "situation returned labels of type float64"),
        ({"intent": lambda s, u: u[..., 0] > 0}, "intent returned shape"),
    ],
)
def test_improve_skills_rejects_invalid_bounds_and_callbacks(changes, message):
    source = changes.pop("source", slalom.WEAVER)
    with pytest.raises(playalike.InputError, match=message):
        improve_skills(replace(slalom.GAME, **changes), source, **FAST_OPTIONS)
