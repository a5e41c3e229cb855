"""Writes preserve unrelated files, and are atomic under SIGKILL and concurrent writers."""

import json
import os
import subprocess
import sys

import gymnasium
import polars as pl
import pytest
from bandits import BANDIT_STYLE, simulate_bandit
from paths import ROOT

import playalike
from playalike import InputError
from playalike.core.storage.npz import write_arrays
from playalike.data.table import read_table
from playalike.runtime.directory import read_agent_files

requires_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Two different outcomes, and the directory that stores them in subdirectories 0 and 1."""
    directory = tmp_path_factory.mktemp("agents")
    return [
        playalike.improve_from_logs(
            simulate_bandit(seed=seed), BANDIT_STYLE, out=directory / str(seed)
        )
        for seed in range(2)
    ], directory


def run_scenario(name, *paths):
    command = [sys.executable, ROOT / "tests/support/storage_scenarios.py", name, *paths]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


AGENT_FILE_NAMES = ["agent.json", "certificate.json", "evidence", "policy.csv", "report.html"]


@requires_fork
def test_save_is_atomic_under_200_kills(outcomes, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    counts = run_scenario("kill_saves", outcomes[1], tmp_path)
    assert counts["whole"] == 200
    assert min(counts["before commit"], counts["after commit"]) >= 5
    outcomes[0][0].save(tmp_path)
    assert list_file_names(tmp_path) == sorted([*AGENT_FILE_NAMES, "notes.txt"])
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert playalike.verify(tmp_path)


@requires_fork
def test_200_concurrent_saves_keep_all_files_and_give_consistent_reads(outcomes, tmp_path):
    counts = run_scenario("race_saves", outcomes[1], tmp_path)
    assert counts["saves"] == len(list(tmp_path.glob("note-*"))) == 200
    assert counts["whole"] == counts["reads"] > 0
    assert playalike.verify(tmp_path)


@requires_fork
def test_two_recorders_append_complete_episodes_under_200_kills(tmp_path):
    acknowledged_count = run_scenario("kill_recorders", path := tmp_path / "logs.csv")
    playalike.record(gymnasium.make("FrozenLake-v1"), path).close()
    episodes = (
        pl.read_csv(path)
        .group_by("episode")
        .agg(pl.len(), pl.col("player").n_unique(), pl.col("terminated").sum())
    )
    assert episodes.drop("episode").unique().rows() == [(300, 1, 1)]
    assert len(episodes) >= acknowledged_count > 0
    assert list_file_names(tmp_path) == ["logs.csv"]


@requires_fork
def test_read_table_truncates_torn_episode(tmp_path):
    assert run_scenario("tear_episode", path := tmp_path / "logs.csv") == {"is torn": True}
    assert len(read_table(path)) == 300


def test_save_does_not_move_or_copy_unrelated_files(outcomes, tmp_path):
    with (tmp_path / "run.log").open("w", buffering=1) as log:
        for outcome in outcomes[0]:
            outcome.save(tmp_path)
            print("saved", file=log)
    assert (tmp_path / "run.log").read_text() == "saved\nsaved\n"


def test_save_keeps_permissions_and_syncs_every_file(outcomes, tmp_path, monkeypatch):
    outcomes[0][0].save(tmp_path)
    modes = {tmp_path: 0o700, tmp_path / "evidence": 0o750, tmp_path / "policy.csv": 0o600}
    for path, mode in modes.items():
        path.chmod(mode)
    synced_inodes = set()
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: synced_inodes.add(os.fstat(descriptor).st_ino)
    )
    outcomes[0][1].save(tmp_path)
    assert {path: path.stat().st_mode & 0o777 for path in modes} == modes
    assert {path.stat().st_ino for path in [tmp_path, *tmp_path.rglob("*")]} <= synced_inodes
    assert read_agent_files(tmp_path) == read_agent_files(outcomes[1] / "1")


@pytest.mark.parametrize("name", ["agent.json", "report.html", "policy.csv", "evidence/mine.npz"])
def test_save_does_not_overwrite_unrelated_files(outcomes, tmp_path, name):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text('{"name": "mine"}')
    with pytest.raises(InputError, match="already exists"):
        outcomes[0][0].save(tmp_path)
    assert [file.read_text() for file in tmp_path.rglob("*") if file.is_file()] == [
        '{"name": "mine"}'
    ]


def test_export_overwrites_only_previous_export(outcomes, tmp_path):
    agent = outcomes[0][0].agent
    simulate_bandit(5).write_csv(logs := tmp_path / "logs.csv")
    for path in (logs, outcomes[1] / "0/agent.json"):
        original_bytes = path.read_bytes()
        with pytest.raises(InputError, match="not an earlier output of this kind"):
            agent.export(path)
        assert path.read_bytes() == original_bytes
    agent.export(export_path := tmp_path / "export.json")
    first_export = export_path.read_text()
    agent.clone().export(export_path)
    assert export_path.read_text() != first_export


def test_write_arrays_overwrites_only_archive_with_same_leading_keys(tmp_path):
    for strength in (0.5, 1):
        write_arrays(tmp_path / "skills.npz", {"format": 1, "strength": strength})
    with pytest.raises(InputError, match="not an earlier output of this kind"):
        write_arrays(tmp_path / "skills.npz", {"format": 1, "settings": "{}"})


def test_diagnose_does_not_overwrite_agent_report(outcomes):
    with pytest.raises(InputError, match=r"report\.html already exists"):
        playalike.diagnose(simulate_bandit(), BANDIT_STYLE, out=outcomes[1] / "0")
