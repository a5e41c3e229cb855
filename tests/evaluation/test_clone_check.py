"""Specification tests of the clone, exercised through `improve_from_logs`."""

import numpy as np
import polars as pl
import pytest

import playalike

COLUMNS = {name: name for name in ("episode", "state", "action", "reward")} | {"terminated": "done"}
STYLE = {"columns": COLUMNS, "style": {"situation": [], "intent": [], "memory": 0}}


def build_logs(state, action, reward, **columns):
    """Return logs from (episodes, steps) arrays."""
    episode, step = np.indices(action.shape)
    arrays = {"episode": episode, "state": state, "action": action * 1, "reward": reward * 1.0}
    arrays |= {"done": step == action.shape[1] - 1} | columns
    return pl.DataFrame(
        {name: np.broadcast_to(array, action.shape).ravel() for name, array in arrays.items()}
    )


def get_assumption_test(outcome, name):
    return next(test for test in outcome.certificate.evaluation.tests if test.name == name)


def test_clone_check_rejects_unseen_states_and_log_loss_is_held_out(tmp_path):
    rng = np.random.default_rng(0)
    action = rng.integers(5, size=(500, 8))
    board = (
        np.cumsum(action * 5 ** np.arange(8), axis=1)
        - action * 5 ** np.arange(8)
        + 5**8 * np.arange(8)
    )
    logs = build_logs(board, action, rng.normal(size=action.shape))
    outcome = playalike.improve_from_logs(logs, STYLE, out=tmp_path)
    certificate = outcome.certificate
    assert (outcome.verdict, certificate.evaluation.estimator) == ("unchanged", None)
    assert "state without data" in certificate.reason
    assert 0.4 < certificate.clone.unseen_state_share < 0.6
    assert np.log(5) - 0.02 < certificate.clone.log_loss < np.log(5) + 0.1
    assert "no agent was proposed" in (tmp_path / "report.html").read_text()
    assert playalike.verify(tmp_path, logs).failures == ()
    with pytest.raises(playalike.InputError, match="No gain can be estimated"):
        playalike.frontier_from_logs(logs, STYLE)


def simulate_balancing(rng, observes_measurement):
    """Simulate keeping a position near 0. Its single bin hides the optimal push direction."""
    position, rows = np.zeros(400), []
    for _ in range(60):
        is_right_push = rng.random(400) < np.where(
            observes_measurement, 0.2 + 0.6 * (position < 0), 0.5
        )
        rows.append((position, is_right_push, -np.abs(position + is_right_push - 0.5)))
        position = 0.9 * position + is_right_push - 0.5 + rng.normal(size=400) / 4
    return build_logs(*np.transpose(rows, (1, 2, 0))).with_columns(pl.col("action").cast(int))


def test_clone_check_names_measurement_that_predicts_actions(fast_config):
    style, rng = STYLE | {"bins": {"state": [-5, 5]}}, np.random.default_rng(0)
    observed_outcome, unobserved_outcome = (
        playalike.improve_from_logs(simulate_balancing(rng, observes_position), style)
        for observes_position in (True, False)
    )
    assert observed_outcome.certificate.evaluation.estimator is None
    assert 'unbinned value of "state"' in observed_outcome.certificate.reason
    assert "finer [bins]" in observed_outcome.certificate.reason
    assert unobserved_outcome.certificate.evaluation.estimator == "per-decision doubly robust"


def test_binned_measurement_confounds_one_step_episodes(fast_config):
    rng = np.random.default_rng(0)
    distance = rng.random((20_000, 1))
    is_shot = rng.random(distance.shape) > distance
    logs = build_logs(distance, is_shot, rng.random(distance.shape) > distance)
    outcome = playalike.improve_from_logs(logs, STYLE | {"bins": {"state": [0.9]}})
    assert outcome.verdict == "unchanged"
    assert 'unbinned value of "state"' in outcome.certificate.reason


def test_function_of_action_is_not_treated_as_confounder(fast_config):
    rng = np.random.default_rng(0)
    state, pitch = rng.integers(4, size=(2, 8000, 1))
    family = np.where(
        rng.random(pitch.shape) < 0.005, "", np.where(pitch < 2, "fastball", "breaking")
    )
    logs = build_logs(
        state, pitch, rng.random(pitch.shape) < 0.3 + 0.3 * (pitch < 2), family=family
    )
    outcome = playalike.improve_from_logs(logs, STYLE)
    assert (outcome.verdict, outcome.certificate.adjusted_gain) == ("improved", {})


def test_history_dependent_player_is_improved_in_markov_game(fast_config):
    rng = np.random.default_rng(0)
    action = np.cumsum(rng.random((600, 30)) < 0.15, axis=1) % 2 ^ rng.integers(2, size=(600, 1))
    logs = build_logs(
        rng.integers(3, size=action.shape), action, 0.3 * action + rng.normal(size=action.shape)
    )
    outcome = playalike.improve_from_logs(logs, STYLE)
    assert not get_assumption_test(outcome, "choices by history").passed
    assert (outcome.verdict, outcome.certificate.evaluation.estimator) == (
        "improved",
        "one-step TD",
    )


def test_clone_value_is_unbiased_with_sparse_rewards(fast_config):
    rng = np.random.default_rng(0)
    state, action = (
        rng.integers(60, size=(40_000, 1)),
        rng.choice(8, (40_000, 1), p=[0.13] * 7 + [0.09]),
    )
    is_goal = rng.random(action.shape) < (action == 7) * rng.beta(0.5, 4, 60)[state]
    outcome = playalike.improve_from_logs(build_logs(state, action, is_goal), STYLE)
    assert outcome.certificate.source_value == pytest.approx(is_goal.mean(), rel=0.03)
    assert get_assumption_test(outcome, "clone value").passed


def test_improve_from_logs_recovers_gain_in_fixed_length_game():
    rng = np.random.default_rng(1)
    state, action = rng.integers(5, size=(2000, 10)), rng.integers(4, size=(2000, 10))
    logs = build_logs(state, action, rng.random(action.shape) < 0.3 + 0.2 * (action % 2))
    outcome = playalike.improve_from_logs(
        logs, STYLE | {"style": {"situation": ["state"], "intent": []}}
    )
    gain = sum(
        sign * 0.4 * probability * (int(label) % 2)
        for sign, agent in ((1, outcome.agent), (-1, outcome.agent.clone()))
        for value in range(5)
        for label, probability in agent.probabilities(value).items()
    )
    assert (outcome.certificate.memory, outcome.certificate.sample.time_limit) == ([], 10)
    assert max(0.7, outcome.gain.low) <= gain <= outcome.gain.high
