"""The observer's confidence limits, on distributions of paths with known total variation."""

import numpy as np
import pytest

from playalike.evaluation.observer import (
    WeightedPaths,
    estimate_observer_advantage,
    split_into_windows,
)

HORIZON, CRITICAL_VALUE = 10, 1.96


def sample_paths(chain, path_count, rng):
    states = np.zeros((path_count, HORIZON + 1), int)
    for step in range(HORIZON):
        states[:, step + 1] = (
            chain[states[:, step]].cumsum(axis=1) < rng.random((path_count, 1))
        ).sum(axis=1)
    return states


def compute_true_drift(clone_chain, agent_chain):
    states = sample_paths(clone_chain, 100_000, np.random.default_rng(0))
    return (
        (1 - (agent_chain / clone_chain)[states[:, :-1], states[:, 1:]].prod(axis=1))
        .clip(min=0)
        .mean()
    )


def draw_chains(state_count, strength):
    rng = np.random.default_rng(0)
    clone_chain = rng.dirichlet(np.full(state_count, 5), state_count)
    agent_chain = clone_chain * np.exp(strength * rng.normal(size=clone_chain.shape))
    return clone_chain, agent_chain / agent_chain.sum(axis=1, keepdims=True)


def estimate_chain_drift(chains, path_count, seed):
    rng = np.random.default_rng(seed)
    symbols = np.ones((2 * path_count, 2 * HORIZON + 1), int)
    symbols[:, ::2] += np.concatenate([sample_paths(chain, path_count, rng) for chain in chains])
    paths = WeightedPaths(
        symbols, np.tile(np.arange(path_count), 2), np.repeat(np.eye(2), path_count, axis=1)
    )
    return estimate_observer_advantage(paths, CRITICAL_VALUE, "audited")


@pytest.mark.parametrize(("state_count", "path_count"), [(3, 20), (3, 2000), (12, 300), (12, 3000)])
def test_upper_limit_exceeds_budget_when_true_drift_does(state_count, path_count):
    chains = draw_chains(state_count, 0.12 if state_count == 3 else 0.06)
    drift, estimates = (
        compute_true_drift(*chains),
        [estimate_chain_drift(chains, path_count, seed) for seed in range(20)],
    )
    assert 0.06 < drift < 0.1
    assert all(estimate.high > 0.05 for estimate in estimates)
    assert sum(estimate.low <= drift <= estimate.high for estimate in estimates) >= 18


def test_large_sample_bounds_small_drift_below_budget():
    chains = draw_chains(6, 0.02)
    assert compute_true_drift(*chains) < estimate_chain_drift(chains, 30_000, 0).high < 0.05


def test_large_sample_bounds_large_drift_above_budget():
    chains = draw_chains(12, 0.1)
    assert 0.05 < estimate_chain_drift(chains, 8000, 0).low < compute_true_drift(*chains)


def test_observer_detects_dependence_at_lag_three():
    rng, path_count = np.random.default_rng(0), 1000
    situations = rng.integers(2, size=(2 * path_count, 7))
    situations[path_count:, 5] = situations[path_count:, 2]
    symbols = np.ones((2 * path_count, 13), int)
    symbols[:, ::2] += situations
    paths = WeightedPaths(
        symbols, np.arange(2 * path_count), np.repeat(np.eye(2), path_count, axis=1)
    )
    assert estimate_observer_advantage(paths, CRITICAL_VALUE, "audited").estimate == pytest.approx(
        0.5, abs=0.06
    )


def test_cut_windows_covers_episodes_and_shares_boundary_situations():
    windows, episode, index = split_into_windows(np.arange(1, 14), np.array([7, 1, 5]), 2)
    assert windows.tolist() == [
        [1, 2, 3, 4, 5],
        [5, 6, 7, 0, 0],
        [8, 0, 0, 0, 0],
        [9, 10, 11, 12, 13],
    ]
    assert (episode.tolist(), index.tolist()) == ([0, 0, 1, 2], [0, 1, 0, 0])
