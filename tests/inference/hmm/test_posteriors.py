from fractions import Fraction

import numpy as np
import oracles
import pytest
from numpy.testing import assert_allclose
from scipy import special

from playalike import Catalog, InputError, baum_welch, filtered, log_likelihood, smoothed

# (sharpness, zeros) arguments of `oracles.draw_catalog`.
CATALOG_OPTIONS = [(1, 0), (3, 0.5), (200, 0), (700, 0.4)]


def sample_symbols(catalog, length, rng):
    start, transition, emission = (table[0] for table in catalog)
    state, symbols = rng.choice(len(start), p=start), []
    for _ in range(length):
        symbols.append(rng.choice(emission.shape[1], p=emission[state]))
        state = rng.choice(len(start), p=transition[state])
    return symbols


@pytest.mark.parametrize("state_count", [1, 2, 4, 5, 9, 16, 17, 40])
@pytest.mark.parametrize(("sharpness", "zeros"), CATALOG_OPTIONS)
def test_log_likelihood_matches_log_space_recursion(state_count, sharpness, zeros):
    rng = np.random.default_rng(state_count)
    for length in (0, 1, 2, 3, 400):
        start, transition, emission = oracles.draw_catalog(rng, 3, state_count, 4, sharpness, zeros)
        symbols = rng.integers(4, size=length)
        log_emissions = oracles.compute_log_emissions(emission, symbols)
        expected = oracles.compute_log_likelihood(start, transition, log_emissions)
        assert_allclose(
            log_likelihood(start, transition, emission, symbols), expected, 1e-12, 1e-12
        )
        actual = log_likelihood(start, transition, log_emissions=5 * log_emissions + 900)
        assert_allclose(
            actual,
            oracles.compute_log_likelihood(start, transition, 5 * log_emissions + 900),
            1e-11,
            1e-9,
        )


def test_log_likelihood_matches_rational_arithmetic():
    start, symbols = np.array([Fraction(1, 3), Fraction(2, 3)]), [0, 1, 1, 0, 1] * 300
    transition = np.array([[9, 1], [3, 7]], object) * Fraction(1, 10)
    emission = np.array([[1, 3], [4, 0]], object) * Fraction(1, 4)
    vector = start
    for symbol in symbols:
        vector = (vector * emission[:, symbol]) @ transition
    exact = vector.sum()
    expected = np.log(float(exact * 2**2000)) - 2000 * np.log(2)
    assert_allclose(log_likelihood([start], [transition], [emission], symbols), expected, 1e-14)


@pytest.mark.parametrize("seed", range(40))
def test_filtered_and_smoothed_match_enumeration(seed):
    rng = np.random.default_rng(seed)
    start, transition, _ = oracles.draw_catalog(rng, 2, 3, 4, *CATALOG_OPTIONS[seed % 4])
    log_emissions, prior = (
        rng.normal(size=(6, 2, 3)) * [1, 60, 2000][seed % 3],
        np.array([0.3, 0.7]),
    )
    filtered_beliefs = filtered(start, transition, log_emissions=log_emissions, prior=prior)
    smoothed_beliefs = smoothed(start, transition, log_emissions=log_emissions, prior=prior)
    for event in range(6):
        for beliefs, event_count in ((filtered_beliefs, event + 1), (smoothed_beliefs, 6)):
            enumerations = [
                oracles.enumerate_hidden_paths(
                    start[h], transition[h], log_emissions[:event_count, h]
                )
                for h in (0, 1)
            ]
            states = [
                np.bincount(paths[:, event], weights, 3) for paths, weights, _ in enumerations
            ]
            assert_allclose(beliefs.states[event], states, atol=1e-10)
            hypotheses = special.softmax(np.log(prior) + [total for *_, total in enumerations])
            assert_allclose(beliefs.hypotheses[event], hypotheses, atol=1e-10)


def test_deterministic_cycle_avoids_nan_and_reports_impossible_event():
    start, cyclic_transition = np.eye(6)[:1], np.roll(np.eye(6), 1, axis=1)[None]
    sharp_emission, symbols = np.eye(6)[None] + 1e-300, np.arange(6000) % 6
    symbols[3000] = 5
    assert_allclose(
        log_likelihood(start, cyclic_transition, sharp_emission, symbols), np.log(1e-300)
    )
    assert_allclose(smoothed(start, cyclic_transition, sharp_emission, symbols).states[3000], start)
    assert log_likelihood(start, cyclic_transition, np.eye(6)[None], symbols) == -np.inf
    with pytest.raises(InputError, match="Event 3000 is impossible under every hypothesis"):
        filtered(start, cyclic_transition, np.eye(6)[None], symbols)


def test_impossible_hypothesis_has_zero_posterior():
    beliefs = filtered([[1], [1]], np.ones((2, 1, 1)), [[[1, 0]], [[0.5, 0.5]]], [0, 1, 0])
    assert_allclose(beliefs.hypotheses[:, 0], [2 / 3, 0, 0])
    assert beliefs.states[:, 0, 0].tolist() == [1, 0, 0]
    assert beliefs.log_likelihood[0] == -np.inf


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"symbols": [0, -1]}, r"symbols\[1\] is -1. Give symbols from 0 to 1"),
        ({"symbols": [2]}, r"symbols\[0\] is 2"),
        ({"symbols": [0.5]}, "whole numbers"),
        ({"symbols": [[0], [1, 1]]}, "one sequence"),
        ({"symbols": None}, "either emission and symbols"),
        ({"start": [1.0]}, r"start\[None\]"),
        ({"transition": [[[2.0]]]}, r"transition\[0, 0\] sums to 2"),
        ({"emission": [[[1.5, -0.5]]]}, r"emission\[0, 0\] holds -0.5"),
        ({"emission": [[0.5, 0.5]]}, r"Give it shape \(1, 1, 2\)"),
        ({"emission": None, "symbols": None, "log_emissions": [[[np.nan]]]}, r"\[0, 0, 0\] is nan"),
        ({"emission": None, "symbols": None, "log_emissions": [0.0]}, r"shape \(n, 1, 1\)"),
    ],
)
def test_log_likelihood_rejects_invalid_input(overrides, message):
    arguments = {"start": [[1]], "transition": [[[1]]], "emission": [[[0.5, 0.5]]], "symbols": [0]}
    with pytest.raises(InputError, match=message):
        log_likelihood(**arguments | overrides)


@pytest.mark.parametrize("seed", range(24))
def test_baum_welch_iteration_matches_enumerated_counts(seed):
    rng = np.random.default_rng(seed)
    start, transition, _ = oracles.draw_catalog(rng, 1, 3, 2, *CATALOG_OPTIONS[seed % 4])
    emission = oracles.draw_catalog(rng, 1, 3, 2, [1, 600][seed % 3 > 0])[2]
    sequences = [rng.integers(2, size=length) for length in (1, 6, 0, 3, 7)]
    counts = [np.zeros(3), np.zeros((3, 3)), np.zeros((3, 2))]
    for symbols in filter(len, sequences):
        log_emissions = oracles.compute_log_emissions(emission, symbols)[:, 0]
        paths, weights, _ = oracles.enumerate_hidden_paths(start[0], transition[0], log_emissions)
        np.add.at(counts[0], paths[:, 0], weights)
        np.add.at(counts[1], (paths[:, :-1], paths[:, 1:]), weights[:, None])
        np.add.at(counts[2], (paths, symbols), weights[:, None])
    initial_catalog = Catalog(start, transition, emission)
    fit = baum_welch(sequences, initial_catalog, pseudocount=0.5, max_iterations=1)
    for table, initial_table, count in zip(fit.catalog, initial_catalog, counts, strict=True):
        expected = (count + 0.5) * (initial_table > 0)
        assert_allclose(table, expected / expected.sum(axis=-1, keepdims=True), atol=1e-10)


def test_baum_welch_recovers_true_parameters():
    rng = np.random.default_rng(0)
    true_catalog = Catalog(
        np.array([[0.8, 0.2]]),
        np.array([[[0.95, 0.05], [0.1, 0.9]]]),
        np.array([[[0.7, 0.2, 0.1], [0.1, 0.2, 0.7]]]),
    )
    sequences = [sample_symbols(true_catalog, rng.integers(1, 100), rng) for _ in range(400)]
    fit = baum_welch(sequences, 2, n_symbols=4)
    order = np.argsort(-fit.catalog.emission[0, :, 0])
    assert fit.converged
    assert np.diff(fit.log_likelihoods).min() > -1e-3
    assert_allclose(
        fit.catalog.transition[0][order][:, order], true_catalog.transition[0], atol=0.02
    )
    assert_allclose(fit.catalog.emission[0, order, :3], true_catalog.emission[0], atol=0.03)
    assert np.isfinite(log_likelihood(*Catalog.joined([fit.catalog] * 2), [3])).tolist() == [1, 1]
    assert "not converged" in repr(baum_welch(sequences, 2, max_iterations=2))
