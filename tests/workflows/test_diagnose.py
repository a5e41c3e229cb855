import itertools
import json

import numpy as np
import polars as pl
import pytest
from cues import MAZE_STYLE, STYLE, Maze, simulate_markov_logs
from diagnosis import STYLE_FILE, compute_null_p_value
from scipy import special
from typer.testing import CliRunner

import playalike
from playalike import InputError, diagnose
from playalike.cli.main import app
from playalike.tabular.aliasing.split_sample_test import _sum_pairs


@pytest.mark.slow
def test_diagnose_controls_false_positive_rate():
    """If the true false positive rate were 5%, these bounds would fail about 1 run in 30."""
    p_values = np.array([compute_null_p_value(seed) for seed in range(60)])
    assert (p_values <= 0.05).sum() <= 6
    assert (p_values <= 0.3).sum() <= 25


@pytest.mark.parametrize(("lag", "channel"), [(1, "action"), (3, "next state"), (10, "reward")])
def test_diagnose_identifies_channel_and_lag(lag, channel):
    diagnosis = diagnose(
        simulate_markov_logs(np.random.default_rng(0), 20_000, 8, (lag, channel, 0.3)), STYLE
    )
    finding = diagnosis.findings[0]
    assert diagnosis.p_value < 1e-3
    assert (finding.channel, np.argmax(finding.by_lag) + 1) == (channel, lag)
    assert finding.cue.startswith(f"seen {lag} step")
    assert 0.01 < diagnosis.effect < 0.5


def test_sum_pairs_matches_brute_force_total_and_permutation_variance():
    rng, step_count = np.random.default_rng(0), 6
    outcome, predictions = np.array([0, 1, 1, 2, 0, 0]), rng.normal(size=(step_count, 3))

    def compute_variance_and_total(outcome, unit):
        unit_sums = np.zeros(step_count)
        arrays = (
            np.zeros(step_count, int),
            unit,
            np.array(outcome),
            np.arange(step_count),
            predictions,
        )
        return _sum_pairs(*arrays, np.array([0.5]), unit_sums)[0], unit_sums.sum() / 2

    unit, y = np.array([0, 0, 1, 2, 2, 2]), np.eye(3)[outcome]
    pairs = [(s, t) for s, t in itertools.combinations(range(step_count), 2) if unit[s] != unit[t]]
    expected = sum((predictions[s] - predictions[t]) @ (y[s] - y[t]) for s, t in pairs)
    assert compute_variance_and_total(outcome, unit)[1] == pytest.approx(0.5 * expected)
    variances, totals = np.transpose(
        [
            compute_variance_and_total(permutation, np.arange(step_count))
            for permutation in itertools.permutations(outcome)
        ]
    )
    assert (totals.mean(), totals.var()) == pytest.approx((0, variances[0]))


def simulate_cue_logs(seed, player_count, compute_reward):
    """Simulate three-step episodes: a cue, a blank and a choice. Cue frequencies vary by player."""
    rng, episode_count = np.random.default_rng(seed), 3_000
    player = rng.integers(player_count, size=episode_count)
    cue = rng.random(episode_count) < special.expit(4 * (player - (player_count - 1) / 2))
    move = rng.integers(2, size=episode_count)
    reward = compute_reward(player, cue, move) + rng.normal(size=episode_count) / 4
    shared_columns = {"player": player, "episode": np.arange(episode_count), "hint": cue}
    steps = [
        shared_columns
        | {"seen": np.where(cue, "up", "down"), "move": 0, "reward": 0.0, "over": False},
        shared_columns | {"seen": "blank", "move": 0, "reward": 0.0, "over": False},
        shared_columns | {"seen": "choice", "move": move, "reward": reward, "over": True},
    ]
    return pl.concat([pl.DataFrame(step) for step in steps], how="vertical_relaxed")


def test_diagnose_does_not_report_player_differences_as_aliasing():
    logs = simulate_cue_logs(0, 2, lambda player, cue, move: player == move)
    assert not diagnose(logs, STYLE).aliased
    assert diagnose(logs.with_columns(player=0), STYLE).aliased


@pytest.mark.parametrize(
    ("compute_reward", "kind"),
    [
        (lambda player, cue, move: cue + move / 2, "different futures"),
        (lambda player, cue, move: 1.0 * cue, "different futures"),
        (lambda player, cue, move: cue == move, "different best actions"),
    ],
)
def test_diagnose_distinguishes_different_futures_from_different_best_actions(compute_reward, kind):
    diagnosis = diagnose(simulate_cue_logs(0, 1, compute_reward), STYLE)
    [state] = diagnosis.states
    assert (state.state, state.kind) == ({"seen": "choice"}, kind)
    assert {history.label for history in state.histories} == {"up", "down"}
    assert (diagnosis.checks.ablation.low > 0) == (kind == "different best actions")


@pytest.fixture(scope="module")
def maze_diagnosis():
    rng = np.random.default_rng(0)
    logs = Maze(reliability=0.85).simulate_logs(2_000, rng)
    is_win, noise = pl.col("reward") == 1, pl.Series(rng.random(len(logs)))
    logs = logs.with_columns(
        first_sign=pl.col("sign").first().over("episode"),
        won=is_win,
        cheered=is_win ^ (noise < 0.15),
        winner=is_win.any().over("episode"),
        next_place=pl.col("place").shift(-1).over("episode").fill_null("out"),
        row_id=pl.int_range(len(logs)),
        noise=noise,
    )
    return diagnose(logs, MAZE_STYLE)


def test_diagnose_describes_aliased_maze_state_with_log_labels(maze_diagnosis):
    aliased_state = maze_diagnosis.states[0]
    assert (aliased_state.state["place"], aliased_state.kind) == (
        "junction",
        "different best actions",
    )
    assert {history.label: history.best_action["move"] for history in aliased_state.histories} == {
        "left": "left",
        "right": "right",
    }
    assert maze_diagnosis.effect == pytest.approx(0.7**2, abs=0.06)
    assert "sign" in " ".join(maze_diagnosis.memory)


def test_diagnose_reports_omitted_variables_and_excludes_outcome_columns(maze_diagnosis):
    assert {variable.column for variable in maze_diagnosis.columns} == {"goal", "first_sign"}


def test_diagnose_excludes_outcome_column_determined_by_cue():
    logs = simulate_cue_logs(0, 1, lambda player, cue, move: 100.0 * cue)
    logs = logs.with_columns(reward=(pl.col("reward") > 50) * 1, scored=pl.col("reward") > 50)
    assert [variable.column for variable in diagnose(logs, STYLE).columns] == ["hint"]


def test_diagnose_runs_memory_checks_on_logs(maze_diagnosis):
    checks = maze_diagnosis.checks
    assert checks.uncertainty.log_loss == pytest.approx((np.log(2), 0.423), abs=0.04)
    assert (checks.probe.accuracy[0].estimate, checks.probe.horizon) == (1, 1)
    assert checks.ablation.low < 0.35 < checks.ablation.high


def test_rollout_error_exceeds_one_step_error_on_cyclic_chain():
    rng, step = np.random.default_rng(0), np.arange(20_000)
    state = np.cumsum(rng.random(20_000) < 0.9) % 50
    logs = pl.DataFrame(
        {"player": 0, "episode": step // 40, "seen": state, "move": 0, "reward": 0, "over": False}
    )
    result = diagnose(logs, STYLE).checks.horizon
    assert result.one_step.mean() == pytest.approx(2 * 0.9 * 0.1, abs=0.03)
    assert result.gap.low > 0.4


@pytest.mark.slow
def test_diagnose_excludes_badminton_outcome_columns(badminton):
    diagnosis = diagnose(*badminton)
    assert "incoming_shot" in [variable.column for variable in diagnosis.columns]
    assert not any(name in diagnosis.to_json() for name in ("outcome", "landing_area"))


@pytest.mark.parametrize("row_count", [1, 2, 7, 40])
def test_diagnose_reports_no_aliasing_for_tiny_logs(maze_logs, row_count, tmp_path):
    assert not diagnose(maze_logs.head(row_count), MAZE_STYLE, out=tmp_path).aliased


def test_diagnose_command_prints_verdict_and_writes_escaped_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logs = simulate_cue_logs(0, 2, lambda player, cue, move: (cue == move) * player)
    logs.with_columns(pl.col("seen").replace("up", "<script>$x$\x1b")).write_csv("logs.csv")
    (tmp_path / "style.toml").write_text(STYLE_FILE)

    def run_command(*arguments):
        return CliRunner().invoke(
            app, ["diagnose", "logs.csv", "--style", "style.toml", *arguments]
        )

    result = run_command("--out", "out")
    assert (result.exit_code, result.output.splitlines()[0]) == (
        0,
        "The state is not enough: history predicts the reward.",
    )
    assert "\x1b" not in result.output
    page = (tmp_path / "out/report.html").read_text()
    assert (page.count("<svg"), "<script>" in page, "&lt;script&gt;" in page) == (3, False, True)
    assert run_command("--json").stdout == (tmp_path / "out/diagnosis.json").read_text()
    assert [
        json.loads(run_command("--json", "--player", player).output)["aliased"] for player in "01"
    ] == [
        False,
        True,
    ]
    assert run_command("--player", "2").exit_code == 2


def test_memory_horizon_returns_first_step_below_threshold():
    steps = np.arange(51)
    assert playalike.memory_horizon(0.5 + 0.5 * 0.94**steps) == 27
    assert playalike.memory_horizon(0.5 + 0.5 * 0.999**steps) is None


@pytest.mark.parametrize("dtype", [float, int])
def test_probe_memory_estimates_horizon_of_decaying_cue(dtype):
    rng = np.random.default_rng(0)
    cue = rng.choice([-1, 1], (4_000, 1))
    is_kept = (rng.random((4_000, 34)) < [1] + 33 * [0.94]).cumprod(axis=1)
    states = np.where(is_kept, cue, rng.choice([-1, 1], cue.shape)).astype(dtype)
    result = playalike.probe_memory(states, cue[:, 0])
    assert 24 <= result.horizon <= 30
    assert result.accuracy[10].low < 0.5 + 0.5 * 0.94**10 < result.accuracy[10].high + 0.005


def test_probe_memory_does_not_overfit_noise():
    rng = np.random.default_rng(0)
    result = playalike.probe_memory(rng.normal(size=(200, 1, 300)), rng.integers(2, size=200))
    assert result.accuracy[0].low < 0.5


def test_horizon_gap_detects_point_forecast_of_bimodal_future():
    actual = np.random.default_rng(0).choice([-1.0, 1.0], (500, 1)) * np.arange(1, 5)
    one_step = np.hstack([np.zeros((500, 1)), actual[:, :-1]])
    result = playalike.horizon_gap(one_step, 0 * actual, actual)
    assert (result.one_step.tolist(), result.rollout.tolist()) == ([1] * 4, [1, 4, 9, 16])
    assert result.gap.estimate == 15


def test_conditional_uncertainty_rewards_only_correct_confidence():
    outcomes = np.random.default_rng(0).integers(2, size=400)
    uniform, confident = np.full((400, 2), 0.5), 0.1 + 0.8 * np.eye(2)[outcomes]
    correct, incorrect = (
        playalike.conditional_uncertainty(uniform, forecast, outcomes)
        for forecast in (confident, confident[::-1])
    )
    assert correct.entropy == pytest.approx(incorrect.entropy)
    assert incorrect.gain.high < 0 < correct.gain.estimate == pytest.approx(np.log(1.8))


def test_memory_ablation_interval_accounts_for_variance_between_runs():
    rng = np.random.default_rng(0)
    differences = rng.normal(size=(400, 5, 1)) + rng.normal(size=(400, 5, 50))
    estimates = [playalike.memory_ablation(returns, 0 * returns) for returns in differences]
    assert 0.92 < np.mean([estimate.low < 0 < estimate.high for estimate in estimates]) < 0.98


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: playalike.horizon_gap(np.ones((3, 2)), np.ones(3), np.ones((3, 2))),
            "rollout has",
        ),
        (
            lambda: playalike.conditional_uncertainty([[1, 1]], [[1, 0]], [0]),
            "reactive.* sums to 2",
        ),
        (lambda: playalike.conditional_uncertainty([[1, 0]], [[1, 0]], [2]), "outcomes"),
        (lambda: playalike.probe_memory(np.ones((4, 2)), [0, 1, 0, 1]), "at least 10 episodes"),
        (lambda: playalike.memory_ablation([1, 2], [1]), "reactive has shape"),
    ],
)
def test_memory_checks_reject_invalid_arrays(call, message):
    with pytest.raises(InputError, match=message):
        call()
