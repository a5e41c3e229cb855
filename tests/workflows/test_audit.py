import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cloudpickle
import games
import gymnasium
import pytest
from games import STYLE, Doors, compute_true_gain
from paths import STORED
from typer.testing import CliRunner

import playalike
from playalike.cli.main import app

cloudpickle.register_pickle_by_value(games)
SINGLE_WORKER = {"workers": 1}


def test_audit_covers_true_gain_and_verify_recomputes_it(agent):
    audit = playalike.audit(agent, Doors, 2000, **SINGLE_WORKER)
    assert audit.passed
    assert 0 < audit.gain.low < compute_true_gain(agent) < audit.gain.high
    assert (audit.gain.basis, audit.drift.basis, audit.drift.low) == ("audited", "audited", 0)
    assert playalike.verify(agent).certificate.audit == audit
    assert playalike.verify(agent)
    fields = json.loads((agent / "certificate.json").read_text())
    fields["audit"]["gain"]["low"] += 0.01
    (agent / "certificate.json").write_text(json.dumps(fields))
    assert "not those of its episodes" in playalike.verify(agent).failures[0]


def run_command(*arguments):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments])
    return result.exit_code, result.output


def test_audit_is_inconclusive_with_few_pairs_and_passes_with_default(agent):
    small_audit = playalike.audit(agent, partial(Doors, pull=0.02, edge=0.6), 60, **SINGLE_WORKER)
    assert (small_audit.outcome, small_audit.passed, small_audit.gain.low > 0) == (
        "inconclusive",
        False,
        True,
    )
    default_audit = playalike.audit(agent, partial(Doors, pull=0.02), **SINGLE_WORKER)
    assert (default_audit.outcome, default_audit.drift.high <= 0.05) == ("passed", True)
    assert playalike.verify(agent).certificate.list_audits() == [small_audit, default_audit]


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (partial(Doors, edge=0), "below the certified"),
        (partial(Doors, pull=1), "past the budget"),
        (partial(Doors, pull=1, length=16), "past the budget"),
    ],
)
def test_contradiction_refutes_certificate_in_verify_report_and_export(
    agent, tmp_path, game, message
):
    audit = playalike.audit(agent, game, **SINGLE_WORKER)
    assert (audit.outcome, message in audit.contradiction) == ("failed", True)
    verification = playalike.verify(agent)
    assert verification.certificate.verdict == "refuted"
    assert verification.failures == (f'The verdict is "refuted". {audit.contradiction}',)
    page = (agent / "report.html").read_text(encoding="utf-8")
    assert ("refuted</title>" in page, message in page, "more per episode" in page) == (
        True,
        True,
        False,
    )
    exit_code, output = run_command("export", agent, "--out", tmp_path / "export.json")
    assert (exit_code, "--force" in output, (tmp_path / "export.json").exists()) == (2, True, False)
    assert run_command("export", agent, "--out", tmp_path / "export.json", "--force")[0] == 0
    assert json.loads((tmp_path / "export.json").read_text())["verdict"] == "refuted"


def test_refutation_persists_after_later_audits_edits_and_rebuild(doors_directory, agent):
    playalike.audit(agent, partial(Doors, edge=0), 200, **SINGLE_WORKER)
    assert playalike.audit(agent, Doors, 500, **SINGLE_WORKER).pairs == 500
    fields = json.loads((agent / "certificate.json").read_text())
    assert fields["verdict"] == "refuted"
    for edit in ({}, {"audit": None, "earlier_audits": []}):
        (agent / "certificate.json").write_text(
            json.dumps(fields | edit | {"verdict": "improved", "reason": None})
        )
        assert not playalike.verify(agent)
    playalike.improve_from_logs(doors_directory / "logs.csv", STYLE, out=agent)
    assert playalike.verify(agent).certificate.verdict == "refuted"
    playalike.improve_from_logs(doors_directory / "logs.csv", STYLE, drift=0, out=agent)
    assert playalike.verify(agent)


def test_audits_pool_episodes_and_share_alpha(agent):
    results = [playalike.audit(agent, Doors, 50, seed, **SINGLE_WORKER) for seed in (0, 1, 1, 2)]
    assert [result.pairs for result in results] == [50, 100, 100, 150]
    assert [result.risk for result in results] == pytest.approx(
        [0.05 / 2, 0.05 / 6, 0.05 / 6, 0.05 / 12]
    )
    assert playalike.audit(agent, Doors, 80, 1, **SINGLE_WORKER).pairs == 180
    assert len(playalike.verify(agent).certificate.list_audits()) == 4


def test_repeated_audits_report_no_false_gain(agent):
    class NoiseRewardDoors(Doors):
        def step(self, action):
            room, _, *flags_and_info = super().step(action)
            return room, self.np_random.normal(size=3)[action - 10] * 10, *flags_and_info

    results = [
        playalike.audit(agent, NoiseRewardDoors, 30, seed, **SINGLE_WORKER) for seed in range(25)
    ]
    assert all(result.gain.low < 0 for result in results)
    assert results[-1].pairs == 750


def test_audit_measures_drift_from_clone_for_any_incumbent(agent):
    audit = playalike.audit(agent, partial(Doors, pull=1), 1000, incumbent=agent, **SINGLE_WORKER)
    assert audit.gain.estimate == 0 < 0.05 < audit.drift.low


def test_audit_is_independent_of_executor(agent, scheduler, tmp_path):
    options = (SINGLE_WORKER, {"workers": 2}, {"scheduler": scheduler})
    first, *others = (
        playalike.audit(shutil.copytree(agent, tmp_path / str(index)), Doors, 150, **option)
        for index, option in enumerate(options)
    )
    assert others == [first, first]


def test_audit_preserves_legacy_audit(tmp_path):
    class OneStepGame(gymnasium.Env):
        observation_space, action_space = gymnasium.spaces.Dict(), gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return {"speed": 1.5, "seat": "a"}, {}

        def step(self, action):
            return {}, -float(action), True, False, {}

    directory = shutil.copytree(STORED / "folder-3", tmp_path / "old")
    legacy_audit = playalike.verify(directory).certificate.audit
    audit = playalike.audit(directory, OneStepGame, 200, **SINGLE_WORKER)
    verification = playalike.verify(directory)
    assert verification.certificate.list_audits() == [legacy_audit, audit]
    assert verification.failures == (f'The verdict is "refuted". {audit.contradiction}',)
    assert "known faults" in verification.warnings[0]


def test_audit_raises_if_agent_is_replaced(agent, saved_outcome):
    def replace_agent(stage, fraction):
        if fraction == 1:
            saved_outcome[0].save(agent)

    with pytest.raises(playalike.InputError, match="was replaced during its audit"):
        playalike.audit(agent, Doors, 10, progress=replace_agent, **SINGLE_WORKER)
    assert playalike.verify(agent).certificate == saved_outcome[0].certificate


def test_concurrent_audits_are_both_recorded(agent):
    with ThreadPoolExecutor() as pool:
        audits = list(
            pool.map(partial(playalike.audit, agent, Doors, 200, **SINGLE_WORKER), [0, 1])
        )
    assert sorted(audit.pairs for audit in audits) == [200, 400]
    assert len(playalike.verify(agent).certificate.list_audits()) == 2


def test_audit_and_play_commands_report_failure_and_invalid_input(agent, tmp_path):
    (tmp_path / "idle_game.py").write_text("import games\ndef make(): return games.Doors(edge=0)")
    exit_code, output = run_command(
        "audit", agent, "--env", tmp_path / "idle_game.py:make", "--workers", 1
    )
    assert (exit_code, output.split(",")[0]) == (1, "Failed")
    assert {"player", "clone", "agent"} <= {line.split()[0] for line in output.splitlines()}
    for arguments, message in [
        (("--env", "Nowhere-v0"), "Nowhere-v0 cannot be made"),
        (("--env", "Taxi-v4"), 'action "10" is not in'),
        (("--env", tmp_path / "idle_game.py:mak"), 'Did you mean "make"'),
        (("--env", "Taxi-v4", "--observe", "observe"), "file.py:function"),
    ]:
        exit_code, output = run_command("play", agent, *arguments)
        assert (exit_code, message in output) == (2, True)


def test_record_command_appends_new_episodes(tmp_path):
    (tmp_path / "first_door.py").write_text(
        "import games\nmake = games.Doors\ndef act(_): return 10"
    )
    for name, episode_count in (("twice", 20), ("twice", 20), ("once", 40)):
        game_options = (
            "--env",
            tmp_path / "first_door.py:make",
            "--policy",
            tmp_path / "first_door.py:act",
        )
        assert (
            run_command(
                "record",
                *game_options,
                "--episodes",
                episode_count,
                "--out",
                tmp_path / f"{name}.csv",
            )[0]
            == 0
        )
    assert (tmp_path / "twice.csv").read_text() == (tmp_path / "once.csv").read_text()


def test_audit_fails_without_gain(agent):
    result = playalike.audit(agent, partial(Doors, edge=0), 200, **SINGLE_WORKER)
    assert (result.passed, result.gain.estimate) == (False, 0)


def test_audit_fails_with_excess_drift_despite_gain(agent):
    result = playalike.audit(agent, partial(Doors, pull=1), 1000, **SINGLE_WORKER)
    assert not result.passed
    assert min(result.gain.low, result.drift.low) > 0.05
