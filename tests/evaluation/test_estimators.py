"""Gain and drift estimators and their specification tests, on synthetic steps and predictions."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from playalike.core.intervals import Estimate
from playalike.evaluation import estimators
from playalike.evaluation.clone_check import check_clone
from playalike.evaluation.dependence import DependenceTests
from playalike.evaluation.history_drift import add_history_drift
from playalike.evaluation.inputs import Comparison, HeldOutSteps, Predictions, sum_previous
from playalike.evaluation.pooling import estimate_player_effect
from playalike.evaluation.prequential import center_on_earlier_units
from playalike.evaluation.scores import sum_scores
from playalike.evaluation.selection import assess_gain
from playalike.evaluation.weighted_drift import estimate_weighted_drift

EPISODE_LENGTH = 4
ZERO_DRIFT = Estimate(0.0, 0.0, 0.0, "held-out")


def build_steps(actions, situations=None, player=None):
    """Return single-state episodes, from (episodes, EPISODE_LENGTH) actions and next situations."""
    episode, step = np.indices(actions.shape).reshape(2, -1)
    zeros, all_true = np.zeros(actions.size, int), np.ones(actions.size, bool)
    player = zeros if player is None else player[episode]
    return HeldOutSteps(
        is_episode_start=step == 0,
        follows_previous=step > 0,
        cluster=episode,
        block=episode,
        player=player,
        is_target=player == 0,
        is_on_policy=player == 0,
        state=zeros,
        action=actions.ravel(),
        situation=zeros,
        intent=zeros,
        next_situation=zeros if situations is None else situations.ravel(),
        is_visible=all_true,
        horizon=EPISODE_LENGTH,
        on_policy_weight=1 / np.count_nonzero(player[step == 0] == 0),
    )


def compare_policies(steps, rewards, probability, modeled_effect):
    """Compare a Bernoulli(`probability`) policy with a Bernoulli(0.5) clone.

    In the model, action 1 earns `modeled_effect` more than action 0.
    """
    action_values = modeled_effect * (steps.action - 0.5)

    def predict_policy(action_probability):
        return Predictions(
            value=EPISODE_LENGTH * modeled_effect * (action_probability - 0.5),
            probability=np.where(steps.action, action_probability, 1 - action_probability),
            state_weight=EPISODE_LENGTH / np.bincount(steps.action)[steps.action],
            td_error=rewards.ravel() - action_values,
            advantage=action_values - modeled_effect * (action_probability - 0.5),
            start_error=np.zeros(len(steps)),
        )

    return Comparison(predict_policy(0.5), predict_policy(probability), 0.0, 0.0)


def assess_bernoulli_policy(actions, rewards, modeled_effect, probability=0.8, situations=None):
    steps = build_steps(actions, situations)

    def compare_at_step_size(step_size):
        return compare_policies(
            steps, rewards, 0.5 + step_size * (probability - 0.5), modeled_effect
        )

    clone = compare_at_step_size(1).clone
    tests = DependenceTests(steps, clone.td_error, clone.advantage)
    clone_check = check_clone(
        steps, tests, clone.td_error, clone.advantage, np.zeros(len(steps), bool), []
    )
    return assess_gain(
        steps, compare_at_step_size, clone_check, clone_check.outcome_dependence, ZERO_DRIFT, 0.05
    )


def compute_immediate_rewards(actions):
    return 0.3 * actions


def compute_delayed_cost_rewards(actions):
    return 0.3 * actions - 0.6 * np.pad(actions, ((0, 0), (1, 0)))[:, :-1]


def compute_repeat_penalty_rewards(actions):
    """Penalize repeated actions: a second-order effect, as no single action shifts a later mean."""
    signs = 2 * actions - 1
    return 0.3 * actions - 0.5 * signs * np.pad(signs, ((0, 0), (1, 0)))[:, :-1]


def compute_true_gain(reward_function, probability):
    actions = np.array(list(itertools.product((0, 1), repeat=EPISODE_LENGTH)))
    probabilities = np.where(actions, probability, 1 - probability).prod(axis=1)
    return (probabilities - 0.5**EPISODE_LENGTH) @ reward_function(actions).sum(axis=1)


@pytest.mark.parametrize(
    ("reward_function", "unbiased_estimators"),
    [
        (compute_immediate_rewards, {"one-step", "multi-step", "per-decision"}),
        (compute_delayed_cost_rewards, {"multi-step", "per-decision"}),
        (compute_repeat_penalty_rewards, {"per-decision"}),
    ],
)
def test_estimator_is_exact_only_if_its_assumption_holds(reward_function, unbiased_estimators):
    actions = np.array(list(itertools.product((0, 1), repeat=EPISODE_LENGTH)))
    steps = build_steps(actions)
    comparison = compare_policies(steps, reward_function(actions), 0.8, modeled_effect=1.0)
    weights = estimators.compute_importance_weights(
        steps, comparison.clone.probability, comparison.agent.probability
    )
    scores = {
        "one-step": estimators.compute_one_step_scores(comparison),
        "multi-step": estimators.compute_multi_step_scores(steps, comparison),
        "per-decision": estimators.compute_per_decision_scores(steps, comparison, weights.weight),
    }
    expected = pytest.approx(compute_true_gain(reward_function, 0.8))
    assert {
        name for name in scores if comparison.direct_gain + scores[name].sum() == expected
    } == unbiased_estimators


@pytest.mark.parametrize(
    ("reward_function", "estimator"),
    [
        (compute_immediate_rewards, "one-step TD"),
        (compute_delayed_cost_rewards, "per-decision doubly robust"),
        (compute_repeat_penalty_rewards, "per-decision doubly robust"),
    ],
)
def test_selected_estimator_covers_true_gain(reward_function, estimator):
    selected_estimators, is_covered = [], []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        actions = rng.integers(2, size=(1000, EPISODE_LENGTH))
        result = assess_bernoulli_policy(
            actions, reward_function(actions) + rng.normal(size=actions.shape), 0.3
        )
        gain = compute_true_gain(reward_function, 0.5 + 0.3 * result.evaluation.step_size)
        selected_estimators.append(result.evaluation.estimator)
        is_covered.append(result.gain.low <= gain <= result.gain.high)
    assert selected_estimators.count(estimator) >= 54
    assert sum(is_covered) >= 53


def test_assess_gain_limits_false_positives_with_noisy_delayed_cost():
    """The Markov tests have low power here, so the confirmation by returns must reject the gain."""
    false_positive_count = naive_false_positive_count = 0
    for seed in range(100):
        rng = np.random.default_rng(seed)
        actions = rng.integers(2, size=(400, EPISODE_LENGTH))
        rewards = 0.3 * actions
        rewards[:, -1] += rng.normal(size=len(actions)) * 3 - rewards.sum(axis=1)
        comparison = compare_policies(steps := build_steps(actions), rewards, 0.8, 0.3)
        naive_correction = sum_scores(estimators.compute_one_step_scores(comparison), steps.cluster)
        naive_false_positive_count += (
            comparison.direct_gain + naive_correction.compute_interval().low > 0
        )
        false_positive_count += assess_bernoulli_policy(actions, rewards, 0.3).gain.low > 0
    assert false_positive_count <= 8
    assert naive_false_positive_count >= 40


def test_negative_control_detects_unlogged_persistent_confounder():
    rng = np.random.default_rng(0)
    confounder = rng.integers(2, size=(4000, 1))
    actions = (rng.random((4000, EPISODE_LENGTH)) < 0.42 + 0.16 * confounder) * 1
    result = assess_bernoulli_policy(actions, confounder + rng.normal(size=actions.shape), 0.16)
    assert 0 < result.gain.low < result.confounding_bias


def test_dependence_tests_control_false_positives_in_autocorrelated_chains():
    false_positive_count = 0
    for seed in range(40):
        rng = np.random.default_rng(seed)
        actions, noise = rng.integers(2, size=(60, 50)), rng.normal(size=(60, 50))
        state = (np.cumsum(noise > 1, axis=1) - (noise > 1)).ravel() % 8
        steps = replace(build_steps(actions), state=state)
        tests = DependenceTests(steps, noise.ravel() + state, np.zeros(len(steps)))
        false_positive_count += tests.test_td_errors(noise.ravel() + state).is_significant
        false_positive_count += tests.test_actions().is_significant
    assert false_positive_count <= 1


def test_dependence_test_names_the_lag_and_measures_the_effect():
    rng = np.random.default_rng(0)
    actions = rng.integers(2, size=(500, 40))
    errors = (rng.normal(size=actions.shape) + 0.4 * (np.roll(actions, 7, axis=1) - 0.5)).ravel()
    result = DependenceTests(build_steps(actions), errors, 0 * errors).test_td_errors(errors)
    assert result.feature == "the action 7 steps back"
    assert result.effect == pytest.approx(0.04 / 1.04 * 33 / 40, rel=0.25)


def test_helmert_residuals_match_their_definition():
    rng = np.random.default_rng(0)
    stratum, unit = np.divmod(np.sort(rng.integers(30, size=100)), 10)
    values = rng.normal(size=(100, 2)).astype(np.float32)
    is_earlier = (stratum[:, None] == stratum) & (unit[:, None] > unit)
    counts = is_earlier.sum(axis=1, keepdims=True)
    expected = (values - is_earlier @ values / counts.clip(min=1)) * np.sqrt(counts / (counts + 1))
    center_on_earlier_units(stratum, unit, values)
    np.testing.assert_allclose(values, expected, atol=1e-5)


def test_sums_of_previous_steps_stop_at_the_window_and_at_the_episode_start():
    history_length = np.array([0, 1, 2, 3, 0, 1])
    assert sum_previous(np.arange(1.0, 7), history_length, 2).tolist() == [0, 1, 3, 5, 0, 5]


@pytest.mark.parametrize("effect_std", [0.0, 0.02, 0.3])
def test_pooled_interval_covers_target_player_gain(effect_std):
    is_covered = []
    for seed in range(100):
        rng = np.random.default_rng(seed)
        actions, player = rng.integers(2, size=(4000, EPISODE_LENGTH)), np.arange(4000) % 8
        effects, steps = 0.3 + effect_std * rng.normal(size=8), build_steps(actions, player=player)
        rewards = effects[player, None] * (actions - 0.5) + rng.normal(size=actions.shape) / 2
        comparison = compare_policies(steps, rewards, 0.8, 0.3)
        scores = estimators.compute_one_step_scores(comparison)
        gain = sum_scores(scores, steps.cluster).add(
            estimate_player_effect(steps, comparison, scores)
        )
        error = comparison.direct_gain + gain.estimate - EPISODE_LENGTH * 0.3 * effects[0]
        is_covered.append(abs(error) <= gain.compute_half_width())
    assert sum(is_covered) >= 89


def simulate_delayed_situations(rng, strength, episode_count=20_000):
    """Simulate a non-Markov game, in which the previous action shifts the next situation.

    Return the actions, the next situations, and the true drift of a Bernoulli(0.8) policy.
    """
    actions = rng.integers(2, size=(episode_count, EPISODE_LENGTH))
    shift = strength * np.pad(actions - 0.5, ((0, 0), (1, 0)))[:, :-1]
    paths = np.array(list(itertools.product((0, 1), repeat=EPISODE_LENGTH - 1)))
    drift = (
        np.abs(
            (0.5 + strength * 0.3 * (2 * paths - 1)).prod(axis=1) - 0.5 ** (EPISODE_LENGTH - 1)
        ).sum()
        / 2
    )
    return actions, (rng.random(actions.shape) < 0.5 + shift) * 1, drift


@pytest.mark.parametrize("strength", [0.0, 0.1, 0.3])
def test_drift_estimators_recover_history_mediated_drift(strength):
    actions, situations, drift = simulate_delayed_situations(np.random.default_rng(0), strength)
    steps = build_steps(actions, situations)
    comparison = compare_policies(steps, np.zeros(actions.shape), 0.8, 0.0)
    for estimate in (
        add_history_drift(ZERO_DRIFT, steps, comparison.change_weight),
        estimate_weighted_drift(steps, 2 * comparison.agent.probability),
    ):
        assert estimate.estimate == pytest.approx(drift, abs=0.01 + 0.2 * drift)
        assert 0.85 * drift <= estimate.high <= drift + 0.04


@pytest.mark.parametrize("strength", [0.2, 0.6])
def test_step_size_shrinks_until_history_mediated_drift_is_within_budget(strength):
    rng = np.random.default_rng(0)
    actions, situations, drift = simulate_delayed_situations(rng, strength)
    result = assess_bernoulli_policy(
        actions,
        compute_immediate_rewards(actions) + rng.normal(size=actions.shape),
        0.3,
        0.8,
        situations,
    )
    assert drift > 0.08
    assert 0.02 < drift * result.evaluation.step_size < 0.055
    assert result.corrected_drift.high <= 0.05
    assert result.gain.low > 0
