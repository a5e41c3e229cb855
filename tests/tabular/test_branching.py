import itertools
from collections import Counter

import numpy as np
import oracles
import pytest
from scipy import special

import playalike
from playalike import BranchingAgent, Catalog, InputError, Semantics, World, posterior_error

HORIZON = 4
# Two players and two worlds. The posterior correlates each player with one world.
BRANCHES = list(itertools.product("AB", ("dry", "wet")))
POSTERIOR = np.array([0.45, 0.05, 0.05, 0.45])
SEMANTICS = Semantics([0, 1], [0, 1])


def build_world(weather):
    """With probability 0.9 the next state is the action, or its opposite if `weather` is "wet"."""
    transitions = np.array([[0.9, 0.1], [0.1, 0.9]])[:: 1 if weather == "dry" else -1]
    return World([transitions, transitions], [[0, 1], [0, 1]], [1, 0], 0.9)


def solve_branch(player, weather, zeta=0.0):
    source = np.tile([0.85, 0.15] if player == "A" else [0.15, 0.85], (2, 1))
    kernel = playalike.kernel_of(build_world(weather), SEMANTICS, source)
    return playalike.solve_fiber(build_world(weather), SEMANTICS, kernel, zeta)


def compute_step_probabilities(zeta=0.0):
    """Return the probabilities of (action, next state), shape (branches, S, A, S)."""
    return np.array(
        [
            solve_branch(*branch, zeta).policy[..., None]
            * oracles.densify_transitions(build_world(branch[1]))
            for branch in BRANCHES
        ]
    )


def enumerate_mixture(weights, step_probabilities):
    """Return the probability of each path, for a mixture whose component is fixed per path."""
    paths = itertools.product(itertools.product(range(2), repeat=2), repeat=HORIZON)
    probabilities = {}
    for path in paths:
        actions, states = np.array(path).T
        probabilities[path] = weights @ step_probabilities[
            :, [0, *states[:-1]], actions, states
        ].prod(axis=1)
    return probabilities


def compute_total_variation(first, second):
    return sum(abs(first[path] - second.get(path, 0)) for path in first) / 2


def test_branching_agent_matches_mixture_unlike_resampling_or_marginals():
    exact, rng = (
        enumerate_mixture(POSTERIOR, compute_step_probabilities()),
        np.random.default_rng(0),
    )
    agent = BranchingAgent({branch: solve_branch(*branch) for branch in BRANCHES}, POSTERIOR)
    transitions = {
        weather: oracles.densify_transitions(build_world(weather)) for weather in ("dry", "wet")
    }
    empirical = Counter()
    agent.reset(seed=0)
    for _ in range(20_000):
        agent.reset()
        state, path = 0, ()
        for _ in range(HORIZON):
            action = agent.act(state)
            state = int(rng.random() < transitions[agent.branch[1]][state, action, 1])
            path += ((action, state),)
        empirical[path] += 1 / 20_000
    resampled = enumerate_mixture(
        np.ones(1), np.tensordot(POSTERIOR, compute_step_probabilities(), 1)[None]
    )
    marginal = enumerate_mixture(np.full(4, 0.25), compute_step_probabilities())
    assert compute_total_variation(exact, empirical) < 0.04
    assert (
        min(compute_total_variation(exact, resampled), compute_total_variation(exact, marginal))
        > 0.3
    )


@pytest.mark.parametrize("zeta", [0, 0.02])
def test_certificate_bounds_true_drift(zeta):
    stored = POSTERIOR + np.array([-0.03, 0.03, 0, 0])
    agent = BranchingAgent({branch: solve_branch(*branch, zeta) for branch in BRANCHES}, stored)
    bound = agent.certificate(HORIZON, posterior_error=0.03).drift_bound
    assert bound == pytest.approx(1 - 0.97 * (1 - zeta) ** HORIZON)
    assert (
        bound / 3
        < compute_total_variation(
            enumerate_mixture(POSTERIOR, compute_step_probabilities()),
            enumerate_mixture(stored, compute_step_probabilities(zeta)),
        )
        <= bound
    )
    assert agent.certificate(2, 0, zeta=[0.5, 0.2]).drift_bound == pytest.approx(0.6)


@pytest.mark.parametrize("seed", range(20))
def test_posterior_error_bound_holds_after_rare_outcome(seed):
    rng = np.random.default_rng(seed)
    start, transition, _ = oracles.draw_catalog(rng, 4, 3, zeros=0.3)
    exact = Catalog(start, transition, oracles.draw_catalog(rng, 4, 3)[2])
    noisy = [table * np.exp(rng.uniform(-0.02, 0.02, table.shape)) for table in exact]
    stored = Catalog(*(table / table.sum(axis=-1, keepdims=True) for table in noisy))
    symbols = rng.integers(4, size=rng.integers(1, 12))
    log_likelihoods = [
        oracles.compute_log_likelihood(
            *catalog[:2], oracles.compute_log_emissions(catalog[2], symbols)
        )
        for catalog in (exact, stored)
    ]
    # The worst-case evidence keeps only the two hypotheses whose errors differ most.
    error = log_likelihoods[1] - log_likelihoods[0]
    worst_log_weights = np.where(
        np.isin(error, [error.min(), error.max()]), -690 - log_likelihoods[0] - error / 2, -np.inf
    )
    for log_weights in (0, worst_log_weights):
        first, second = (
            special.softmax(log_likelihood + log_weights) for log_likelihood in log_likelihoods
        )
        assert np.abs(first - second).sum() / 2 <= posterior_error(exact, stored, symbols) < 0.4


def test_posterior_error_bound_is_nearly_tight():
    def build_coin_catalog(bias):
        emission = [[[0.01 * bias, 1 - 0.01 * bias]], [[0.01 / bias, 1 - 0.01 / bias]]]
        return Catalog(np.ones((2, 1)), np.ones((2, 1, 1)), np.array(emission))

    log_likelihoods = playalike.log_likelihood(*build_coin_catalog(1.01), [0] * 10)
    error = special.softmax(log_likelihoods - log_likelihoods[[0, 0]] + [-0.0995, 0])[
        0
    ] - special.expit(-0.0995)
    assert error == pytest.approx(
        posterior_error(build_coin_catalog(1), build_coin_catalog(1.01), [0] * 10), rel=1e-3
    )


def test_posterior_error_rejects_different_supports():
    exact = Catalog([[1]], [[[1]]], np.array([[[1 - 1e-50, 1e-50]]]))
    stored = exact._replace(emission=exact.emission.astype(np.float32))
    with pytest.raises(InputError, match=r"emission\[0, 0, 1\] is 1e-50 in exact and 0 in stored"):
        posterior_error(exact, stored, [0])


def test_branching_agent_accepts_agents_from_logs(saved_outcome):
    agents = {name: playalike.load(saved_outcome[1]) for name in ("0", "1")}
    agent, runs = BranchingAgent(agents, {"1": 0.75, "0": 0.25, None: 0}), []
    for seed in [*range(300), 0]:
        agent.reset(seed)
        runs.append((agent.branch, [agent.act((0, 0)) for _ in range(9)]))
    assert runs[0] == runs[-1]
    assert np.mean([branch == "1" for branch, _ in runs]) == pytest.approx(0.75, abs=0.07)
    with pytest.raises(InputError, match="zeta is required"):
        agent.certificate(10, 0)
    with pytest.raises(InputError, match="posterior has the key None"):
        BranchingAgent(agents, {"1": 0.9, None: 0.1})
