import json

import numpy as np
import oracles
import polars as pl
import pytest
import scale
from simulated import STYLE, Rally

import playalike
from playalike import InputError


def test_certificate_holds_in_true_world(rally, saved_outcome):
    game, outcome = rally[0], saved_outcome[0]
    world, semantics, clone, agent = game.build_ground_truth(outcome)
    true_gain = oracles.compute_value(world, agent) - oracles.compute_value(world, clone)
    assert outcome.verdict == "improved"
    assert 0 < outcome.gain.low <= true_gain <= outcome.gain.high
    assert 0.025 <= playalike.measure_drift(world, semantics, clone, agent, 10).estimate <= 0.05


def test_agent_directory_has_expected_layout(saved_outcome):
    outcome, agent_directory = saved_outcome
    certificate = json.loads((agent_directory / "certificate.json").read_text())
    assert (certificate["format"], certificate["unit"]) == (4, "reward per episode")
    assert certificate["gain"] == vars(outcome.gain) | {"basis": "held-out"}
    assert certificate["evaluation"]["estimator"] == "one-step TD"
    assert {test["name"] for test in certificate["evaluation"]["tests"]} >= {
        "Markov outcomes",
        "clone value",
    }
    table = pl.read_csv(agent_directory / "policy.csv")
    assert table.columns == ["zone", "spot", "memory", "kind", "aim", "source", "agent"]
    sums = table.group_by("zone", "spot").agg(pl.col("source", "agent").sum())
    np.testing.assert_allclose(sums["source", "agent"], 1)


def test_same_seed_writes_identical_files_from_shuffled_rows(rally, saved_outcome, tmp_path):
    playalike.improve_from_logs(rally[1].sample(fraction=1, shuffle=True), STYLE, "0", out=tmp_path)
    expected, actual = (
        {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.*")}
        for directory in (saved_outcome[1], tmp_path)
    )
    assert [name for name in expected | actual if expected[name] != actual[name]] == []


def test_fold_policy_is_independent_of_its_held_out_rewards(rally, saved_outcome):
    cross_fit = saved_outcome[0].cross_fit
    held_out_lines = cross_fit.dataset.table.lines[cross_fit.folds.fold[cross_fit.folds.unit] == 0]
    negated_logs = rally[1].with_columns(
        pl.col("reward") * (1 - 2 * pl.int_range(pl.len()).is_in(held_out_lines.tolist()))
    )
    directions = []
    for outcome in (saved_outcome[0], playalike.improve_from_logs(negated_logs, STYLE, "0")):
        differences = [
            evaluation.policy - evaluation.problem.source for evaluation in outcome.evidence.folds
        ]
        directions.append([difference / np.abs(difference).sum() for difference in differences])
    np.testing.assert_allclose(directions[0][0], directions[1][0], atol=1e-12)
    assert not np.allclose(directions[0][1], directions[1][1], atol=1e-3)


def test_source_value_includes_player_skill():
    rng = np.random.default_rng(0)
    game = Rally.draw_game(rng)
    game.skill[0] = 0.4
    outcome = playalike.improve_from_logs(game.simulate_logs(40_000, rng), STYLE, "0")
    true_value = oracles.compute_value(game.build_world(), game.pad_policy(game.policies[0]))
    game.skill[0] = 0
    unskilled_value = oracles.compute_value(game.build_world(), game.pad_policy(game.policies[0]))
    assert abs(outcome.certificate.source_value - true_value) < 0.25 * (
        true_value - unskilled_value
    )


@pytest.mark.parametrize(
    ("reward", "drift", "reason"),
    [
        (pl.lit(0), 0.05, "no headroom"),
        (pl.col("terminated") * 2.5, 0.05, "may be no gain"),
        (pl.col("terminated") * pl.int_range(pl.len()).shuffle(0).mod(2), 0.05, "may be no gain"),
        (pl.col("reward"), 0, "drift of 0"),
    ],
)
def test_unchanged_verdict_returns_clone_and_reason(rally, tmp_path, reward, drift, reason):
    logs = rally[1].with_columns(reward=reward)
    outcome = playalike.improve_from_logs(logs, STYLE, "0", drift, out=tmp_path)
    assert outcome.verdict == "unchanged"
    assert reason in outcome.certificate.reason
    assert outcome.agent.table.agent == outcome.agent.table.source
    assert playalike.verify(tmp_path)


def test_agent_excludes_unlogged_and_illegal_actions():
    rng, step_count = np.random.default_rng(0), 6_000
    state, action = rng.integers(3, size=(2, step_count))
    action[(state == 0) & (action == 2)] = 0
    logs = pl.DataFrame(
        {"state": state, "action": action, "reward": action + rng.normal(size=step_count)}
    ).with_columns(
        episode=pl.int_range(step_count),
        done=True,
        legal=pl.when(state=1).then(pl.lit("0|1")).otherwise(pl.lit("0|1|2")),
    )
    columns = {name: name for name in ("episode", "state", "action", "reward", "legal")}
    style = {
        "columns": columns | {"terminated": "done"},
        "style": {"situation": [], "intent": "action"},
    }
    outcome = playalike.improve_from_logs(logs, style)
    assert outcome.verdict == "improved"
    assert [sorted(outcome.agent.probabilities(s)) for s in range(3)] == [
        ["0", "1"],
        ["0", "1"],
        ["0", "1", "2"],
    ]


def test_single_truncated_episode_uses_block_folds_and_per_step_reward():
    rng, step_count = np.random.default_rng(0), 8_000
    state, action = rng.integers(2, size=(2, step_count))
    reward = (state == action) + rng.normal(size=step_count)
    logs = pl.DataFrame({"episode": 1, "state": state, "action": action, "reward": reward})
    columns = {name: name for name in logs.columns}
    style = {"columns": columns, "style": {"situation": [], "intent": "action"}}
    outcome = playalike.improve_from_logs(logs, style)
    match_probability = np.mean([outcome.agent.probabilities(s).get(str(s), 0) for s in range(2)])
    assert outcome.certificate.sample.held_out_by == "contiguous blocks"
    assert outcome.certificate.unit == "reward per 1,000 steps"
    assert (
        0
        < outcome.gain.low
        <= 1000 * (match_probability - np.mean(state == action))
        <= outcome.gain.high
    )


def test_output_escapes_labels_and_omits_other_player_names(rally, tmp_path):
    logs = rally[1].with_columns(
        player=pl.when(player=0).then(pl.lit("<b>Red")).otherwise(pl.format("rival{}", "player")),
        kind=pl.format("=<script>{}", "kind"),
    )
    playalike.improve_from_logs(logs, STYLE, "<b>red", out=tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "=&lt;script&gt;" in page
    assert not any(fragment in page for fragment in ("<script", "<b>Red", 'src="', 'href="http'))
    assert ",=" not in (tmp_path / "policy.csv").read_text()
    assert playalike.load(tmp_path).act([0, 0])[0].startswith("=<script>")
    for path in tmp_path.rglob("*.*"):
        assert not any(
            "rival".encode(encoding) in path.read_bytes() for encoding in ("utf-8", "utf-32-le")
        )


@pytest.mark.slow
def test_agent_outperforms_pikl_with_sparse_transitions_and_rewards(tmp_path):
    """Gradient variance is highest here, and most state-action pairs have no logged reward."""
    scale.write_logs(tmp_path / "logs.csv", 150_000, states=500)
    frontier = playalike.frontier_from_logs(tmp_path / "logs.csv", STYLE, "0", [0.05])
    [agent], [pikl] = frontier.of("playalike"), frontier.of("piKL")
    assert agent.gain.estimate > 1.5 * pikl.gain.estimate > 0


def test_improve_from_logs_rejects_too_few_steps(rally):
    with pytest.raises(InputError, match="too few usable steps"):
        playalike.improve_from_logs(rally[1].head(3), STYLE, "0")


@pytest.mark.slow
def test_improve_from_logs_improves_badminton_professional(badminton):
    outcome = playalike.improve_from_logs(*badminton, "Viktor AXELSEN")
    assert outcome.verdict == "improved"
    assert outcome.gain.low > 0.03
    assert outcome.certificate.source_value == pytest.approx(0.18, abs=0.04)
