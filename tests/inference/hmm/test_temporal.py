import itertools

import numpy as np
import pytest

from playalike import InputError, SignModel, estimate_delay, lagged_score


def sample_signs(mean, shape, rng):
    return np.where(rng.random(shape) < (1 + mean) / 2, 1, -1)


def sample_streams(rho, shape, rng, noise=0.8):
    """Return two noisy copies of one context sequence, with θ = 1 and κ = `noise`²."""
    context = sample_signs(rho, shape, rng).cumprod(axis=-1) * sample_signs(
        0, (*shape[:-1], 1), rng
    )
    return context * sample_signs(noise, shape, rng), context * sample_signs(noise, shape, rng)


def simulate_scores(model, event_count, run_count, rng):
    first, second = sample_streams(model.rho, (run_count, event_count + model.lag), rng)
    return np.array(
        [
            lagged_score(first_run, second_run, model.lag)
            for first_run, second_run in zip(first, second, strict=True)
        ]
    )


@pytest.mark.parametrize(("lag", "event_count"), [(0, 5), (1, 5), (3, 6), (6, 3)])
def test_mean_and_variance_match_enumeration(lag, event_count):
    model = SignModel(kappa=1, rho=-0.6, lag=lag)
    increments = np.array(list(itertools.product([1, -1], repeat=event_count + lag)))
    probabilities = ((1 + model.rho * increments) / 2).prod(axis=1)
    scores = np.array(
        [lagged_score(context, context, lag) for context in increments.cumprod(axis=1)]
    )
    assert probabilities @ scores == pytest.approx(model.mean)
    assert probabilities @ (scores - model.mean) ** 2 == pytest.approx(model.variance(event_count))


def test_variance_with_overlapping_products_matches_simulation():
    model = SignModel(kappa=0.64, rho=0.9, lag=6)
    scores = simulate_scores(model, 100, 8000, np.random.default_rng(0))
    assert scores.mean() == pytest.approx(model.mean, rel=0.03)
    assert scores.var() == pytest.approx(model.variance(100), rel=0.05)
    assert scores.var() > 2 * (1 - model.mean**2) / 100


@pytest.mark.parametrize("lag", [0, 1, 4])
@pytest.mark.parametrize("error", [0.3, 0.05])
def test_events_needed_is_minimal_and_bounds_error_rate(lag, error):
    model = SignModel(kappa=0.64, rho=0.85, lag=lag)
    event_count = model.events_needed(error)
    assert model.error_bound(event_count) <= error < model.error_bound(event_count - 1)
    assert (
        np.mean(simulate_scores(model, event_count, 2000, np.random.default_rng(lag)) <= 0) <= error
    )


def test_estimate_delay_separates_reaction_from_offset_only_with_anchor():
    stimulus, noisy_copy = sample_streams(0.7, (3000,), np.random.default_rng(0))
    reaction, offset = 9, -2
    response = -np.roll(noisy_copy, reaction + offset)
    delay = estimate_delay(stimulus, response, max_lag=20)
    assert (delay.total, delay.low, delay.high, delay.reaction) == (7, 7, 7, None)
    assert "together" in str(delay)
    anchored = estimate_delay(stimulus, response, max_lag=20, anchor=(100, 100 + offset))
    assert (anchored.reaction, anchored.offset) == (reaction, offset)


@pytest.mark.parametrize(("rho", "noise"), [(0.5, 0.3), (0.9, 0.5), (0.9, 0)])
def test_delay_interval_has_nominal_coverage(rho, noise):
    pairs = zip(*sample_streams(rho, (200, 1500), np.random.default_rng(0), noise), strict=True)
    delays = [estimate_delay(first, np.roll(second, 8), max_lag=10) for first, second in pairs]
    assert np.mean([delay.low <= 8 <= delay.high for delay in delays]) >= 0.95
    assert np.mean([delay.total == 8 for delay in delays]) < 0.9


def test_temporal_functions_reject_invalid_input():
    with pytest.raises(InputError, match=r"second\[1\] is 0"):
        lagged_score([1, -1], [1, 0])
    with pytest.raises(InputError, match="No number of events"):
        SignModel(0.5, 0, lag=1).events_needed(0.05)
    with pytest.raises(InputError, match="rho is 2"):
        SignModel(0.5, 2)
    with pytest.raises(InputError, match="requires streams of at least 40 signs"):
        estimate_delay([1] * 30, [1] * 30, max_lag=10)
