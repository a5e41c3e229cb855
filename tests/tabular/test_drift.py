import numpy as np
import oracles
import pytest
from scipy import sparse, stats

from playalike import Semantics, World, measure_drift
from playalike.core.intervals import estimate_bounded_mean
from playalike.tabular.drift.measure import PathDistributions
from playalike.tabular.drift.operators import Operators

CLOCKS = ["step", "event"]


def build_distributions(world, semantics, source, policy, horizon):
    operators = Operators(world, semantics, world.allowed)
    return PathDistributions(
        operators, operators.build_operator(source), operators.build_operator(policy), horizon
    )


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("episodic", [False, True])
def test_measure_drift_matches_enumeration(clock, episodic):
    for seed in range(25):
        problem = oracles.draw_problem(seed, 3 + seed % 4, clock=clock, episodic=episodic)
        drift = measure_drift(*problem, horizon=4)
        assert drift.basis == "exact"
        assert drift.estimate == pytest.approx(oracles.compute_drift(*problem, 4), abs=1e-8)


@pytest.mark.parametrize("clock", CLOCKS)
def test_sampled_intervals_cover_exact_drift(clock):
    miss_count, errors = 0, []
    for seed in range(200):
        problem = oracles.draw_problem(seed % 20, clock=clock, episodic=seed % 2 == 0)
        distributions, start = build_distributions(*problem, horizon=5), problem[0].start
        exact_drift = distributions.compute_exact_drift(start)
        drift = estimate_bounded_mean(
            *distributions.sample_drift_terms(start, np.random.default_rng(seed), 1000)
        )
        miss_count += not drift.low - 1e-12 <= exact_drift <= drift.high + 1e-12
        errors.append(drift.estimate - exact_drift)
    assert miss_count <= 10
    assert abs(np.mean(errors)) < 4 * stats.sem(errors)


@pytest.mark.parametrize("horizon", [1, 2, 5, 12, 40])
def test_measure_drift_detects_transition_change_under_equal_intents(horizon):
    # The intent always equals the situation; the action decides how often that switches.
    transitions = np.array([[[0.9, 0.1], [0.1, 0.9]], [[0.1, 0.9], [0.9, 0.1]]])
    world = World(transitions, np.zeros((2, 2)), [0.5, 0.5])
    semantics = Semantics([0, 1], [[0, 0], [1, 1]])
    drift = measure_drift(world, semantics, [[1, 0], [1, 0]], [[0, 1], [0, 1]], horizon)
    switch_counts = np.arange(horizon + 1)
    source_pmf, policy_pmf = (stats.binom.pmf(switch_counts, horizon, rate) for rate in (0.1, 0.9))
    assert drift.low - 1e-12 <= np.abs(source_pmf - policy_pmf).sum() / 2 <= drift.high + 1e-12
    assert drift.high - drift.low < 1e-3


def build_waiting_world():
    transitions = np.array([[[1, 0], [0, 1]], [[1, 0], [1, 0]]])
    return World(transitions, np.zeros((2, 2)), [1, 0])


@pytest.mark.parametrize("exit_probability", [0.9, 1e-15])
def test_wait_length_adds_drift_only_on_step_clock(exit_probability):
    source, policy = [[0.5, 0.5], [1, 0]], [[1 - exit_probability, exit_probability], [1, 0]]
    event_drift = measure_drift(
        build_waiting_world(), Semantics([0, 1], [0, 1], "event"), source, policy
    )
    step_drift = measure_drift(build_waiting_world(), Semantics([0, 1], [0, 1]), source, policy)
    assert event_drift.estimate < 1e-12
    assert step_drift.low > 0.5


def test_measure_drift_counts_no_further_event_as_outcome():
    semantics = Semantics([0, 1], [0, 1], "event")
    drift = measure_drift(build_waiting_world(), semantics, [[0.5, 0.5], [1, 0]], [[1, 0], [1, 0]])
    assert drift.estimate == pytest.approx(1)


def test_termination_is_observable_under_shared_situation_label():
    transitions = np.array([[[1, 0], [0, 1]], [[0, 0], [0, 0]]])
    world = World(transitions, np.zeros((2, 2)), [1, 0], terminal=[False, True])
    source, policy = [[0.5, 0.5], [0, 0]], [[0.8, 0.2], [0, 0]]
    drift = measure_drift(world, Semantics(["x", "x"], [0, 0]), source, policy, horizon=1)
    assert drift.estimate == pytest.approx(0.3)


@pytest.mark.parametrize("clock", CLOCKS)
def test_drift_gradient_matches_finite_differences(clock):
    for seed in range(4):
        world, semantics, source, policy = oracles.draw_problem(seed, clock=clock, episodic=True)
        policy = 0.7 * policy + 0.1
        direction = source - policy

        def compute_smoothed_drift(agent, world=world, semantics=semantics, source=source):
            source_paths, agent_paths = (
                oracles.enumerate_paths(world, semantics, table, 3) for table in (source, agent)
            )
            p, q = np.array(
                [
                    (source_paths.get(path, 0), agent_paths.get(path, 0))
                    for path in {*source_paths, *agent_paths}
                ]
            ).T
            return (np.hypot(q - p, 0.1 * (p + q)) - 0.1 * (p + q)).sum() / 2

        expected = (
            compute_smoothed_drift(policy + 1e-5 * direction)
            - compute_smoothed_drift(policy - 1e-5 * direction)
        ) / 2e-5
        distributions = build_distributions(world, semantics, source, policy, 3)
        _, gradient = distributions.estimate_gradient(
            world.start, np.random.default_rng(0), 400_000, 0.1
        )
        assert (gradient * direction).sum() == pytest.approx(expected, rel=0.02, abs=1e-4)


def test_measure_drift_is_deterministic_for_fixed_seed():
    problem = oracles.draw_problem(1)
    first, same_seed, other_seed = (
        measure_drift(*problem, 30, seed, paths=6000) for seed in (0, 0, 1)
    )
    assert first.basis == "sampled"
    assert first == same_seed != other_seed


@pytest.mark.parametrize("clock", CLOCKS)
def test_measure_drift_handles_sparse_ring_of_100_000_states(clock):
    state_count = 100_000
    states = np.arange(state_count)
    targets = np.stack([states, (states + 1) % state_count], axis=1).ravel()
    transitions = sparse.csr_array(
        (np.ones(2 * state_count), (np.arange(2 * state_count), targets))
    )
    world = World(transitions, np.zeros((state_count, 2)), states == 0)
    source, policy = np.full((state_count, 2), 0.5), np.tile([0.4, 0.6], (state_count, 1))
    drift = measure_drift(world, Semantics(states // 50, [0, 1], clock), source, policy, 1)
    assert drift.estimate == pytest.approx(0.1 if clock == "step" else 0, abs=1e-12)


@pytest.mark.parametrize("horizon", [0, -1, 2.5, 10**9])
def test_measure_drift_rejects_invalid_horizon(horizon):
    with pytest.raises(ValueError, match="horizon is"):
        measure_drift(*oracles.draw_problem(0), horizon=horizon)


@pytest.mark.parametrize("exit_probability", [1e-17, 1e-200])
def test_cycle_with_exit_probability_below_rounding_has_no_event(exit_probability):
    # Action 0 swaps two states of one situation, and action 1 leaves it.
    world = World(np.eye(3)[[[1, 2], [0, 2], [0, 0]]], np.zeros((3, 2)), [1, 0, 0])
    semantics = Semantics([0, 0, 1], [0, 0], clock="event")
    policy = np.tile([1, exit_probability], (3, 1))
    drift = measure_drift(world, semantics, np.full((3, 2), 0.5), policy, horizon=2)
    assert drift.estimate == pytest.approx(1, abs=1e-3)
