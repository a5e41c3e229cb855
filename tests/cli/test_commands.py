import contextlib
import io
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from typer.testing import CliRunner

from playalike.cli.main import app
from playalike.tabular.evidence import TabularEvidence

STYLE = """
[columns]
player = "player"
episode = "episode"
step = "step"
group = "group"
state = ["zone", "spot"]
action = ["kind", "aim"]
reward = "reward"
terminated = "terminated"

[style]
situation = ["zone"]
intent = ["kind"]
horizon = 10
"""
IMPROVE_COMMAND = "improve logs.csv --style style.toml --player 0 --out agent"


def run_command(command):
    return CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def working_directory(rally, agent_directory, monkeypatch):
    """A working directory with logs, a style file and an existing agent."""
    monkeypatch.chdir(agent_directory.parent)
    rally[1].write_csv("logs.csv")
    Path("style.toml").write_text(STYLE)


def test_piped_improve_prints_report_path_without_progress_and_keeps_unrelated_files(
    agent_directory,
):
    (agent_directory / "notes.txt").write_text("mine")
    original_files, result = read_files(agent_directory), run_command(IMPROVE_COMMAND)
    assert (result.exit_code, result.stderr) == (0, "")
    assert result.stdout.startswith("Improved. The agent earns")
    assert result.stdout.endswith(f"Report: {Path('agent/report.html')}\n")
    assert read_files(agent_directory) == original_files


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_verify_shows_progress_bars_on_terminal():
    master_fd, slave_fd = os.openpty()
    command = [sys.executable, "-c", "from playalike.cli.main import app; app()", "verify", "agent"]
    with subprocess.Popen(
        command, stdout=slave_fd, stderr=slave_fd, env=os.environ | {"TERM": "xterm"}
    ):
        os.close(slave_fd)
        output = io.BytesIO()
        with contextlib.suppress(OSError), os.fdopen(master_fd, "rb", buffering=0) as terminal:
            shutil.copyfileobj(terminal, output)
    assert "Recomputing the figures" in output.getvalue().decode()


def test_verify_exits_with_0_1_or_2(agent_directory):
    assert run_command("verify agent").exit_code == 0
    pl.read_csv(agent_directory / "policy.csv").with_columns(agent="source").write_csv(
        agent_directory / "policy.csv"
    )
    assert run_command("verify agent").exit_code == 1
    assert run_command("verify nowhere").exit_code == 2


@pytest.mark.parametrize(
    ("target", "old", "new", "message"),
    [
        ("logs.csv", "reward", "points", 'no column "reward"'),
        ("logs.csv", ",0,false", ",x,false", 'reward is "x"'),
        ("logs.csv", "\n0,0,1,0,", "\n0,0,0,0,", "is repeated from row 2"),
        ("style.toml", 'situation = ["zone"]', 'situation = ["aim"]', "a function of the state"),
        ("command", "--player 0", "--player Green", 'no player "Green"'),
        ("command", "--player 0", "", "several players"),
        ("command", "--out", "--drift 5 --out", "from 0 to 1"),
        ("command", "logs.csv", "nothing.csv", "nothing.csv"),
        ("command", "--out agent", "--out agent/policy.csv/x", "is not a writable directory"),
        ("command", "--out agent", "--out logs.csv", "is not a writable directory"),
    ],
)
def test_improve_exits_with_2_on_invalid_input_and_keeps_existing_agent(target, old, new, message):
    if target != "command":
        Path(target).write_text(Path(target).read_text().replace(old, new, 1))
    original_files = read_files(Path())
    result = run_command(
        IMPROVE_COMMAND.replace(old, new) if target == "command" else IMPROVE_COMMAND
    )
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert read_files(Path()) == original_files


def test_improve_keeps_existing_agent_when_disk_is_full(monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(TabularEvidence, "write_files", raise_disk_full)
    original_files, result = read_files(Path()), run_command(IMPROVE_COMMAND + " --seed 1")
    assert result.exit_code == 2
    assert "No space left" in result.stderr
    assert read_files(Path()) == original_files


def test_init_lists_players_and_prints_runnable_command(rally):
    rally[1].rename({"kind": "shot"}).write_csv("logs.csv")
    assert run_command("init logs.csv").exit_code == 2
    Path("style.toml").unlink()
    output = run_command("init logs.csv").stdout
    assert output.startswith("Players (8):")
    assert run_command(output.splitlines()[-1].replace("playalike", "")).exit_code == 0


def test_frontier_writes_table_and_plot():
    result = run_command("frontier logs.csv --style style.toml --player 0 --drift 0.05")
    table = pl.read_csv("frontier/frontier.csv").sort("gain", descending=True)
    assert result.exit_code == 0
    assert table["method"][0] == "playalike"
    assert set(table["method"][1:]) == {"piKL", "SPIBB", "mixing", "cloning"}
    assert table.filter(budget=0.05)["drift"].is_between(0.03, 0.055).all()
    assert "piKL" in Path("frontier/frontier.svg").read_text(encoding="utf-8")
