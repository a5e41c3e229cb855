"""End-to-end tests of first-run behavior, and of labels that need escaping."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from typer.testing import CliRunner

import playalike
from playalike.cli.main import app
from playalike.data.sample import SAMPLE_STYLE_TOML, simulate_sample_logs

INJECTION_LABELS = ["<script>", "=1+1", "$x$", "[red]", "../x", "'); DROP TABLE changes; --"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_command(command, expected_exit_code=0):
    result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == expected_exit_code, result.output
    return result.stdout + result.stderr * bool(expected_exit_code)


def test_sample_does_not_overwrite_existing_file():
    Path("style.toml").write_text("mine")
    assert "style.toml already exists" in run_command("sample", 2)
    assert [path.read_text() for path in Path().iterdir()] == ["mine"]


def test_injection_labels_are_escaped_and_round_trip(fast_config):
    def replace_labels(name):
        labels = logs[name].unique().sort()
        return pl.col(name).replace(labels, INJECTION_LABELS[: len(labels)])

    logs = simulate_sample_logs()
    logs = logs.with_columns(map(replace_labels, ("player", "depth", "side", "shot", "direction")))
    logs.write_csv("logs.csv")
    logs.filter(player="<script>").head(300).write_csv("query.csv")
    Path("style.toml").write_text(SAMPLE_STYLE_TOML)
    input_arguments = "logs.csv --style style.toml"
    assert "[red]" in run_command(f"improve {input_arguments} --player [red] --out agent")
    run_command(f"diagnose {input_arguments} --player <script> --out diagnosis")
    identification = json.loads(
        run_command(f"identify {input_arguments} --query query.csv --json --out who")
    )
    assert {entry["player"] for entry in identification["queries"][0]["ranking"]} == {
        *INJECTION_LABELS,
        None,
    }
    archive = playalike.Archive("archive.sqlite")
    archive.add(INJECTION_LABELS[5], "query.csv", "style.toml", person=INJECTION_LABELS[1])
    assert [(change.source, change.person) for change in archive.history()] == [
        (INJECTION_LABELS[5], "=1+1")
    ]

    for output_directory in ("agent", "diagnosis", "who"):
        page = Path(output_directory, "report.html").read_text(encoding="utf-8")
        assert "&lt;script&gt;" in page
        assert "<script" not in page
    assert not re.search(r"(^|,)=", Path("agent/policy.csv").read_text(), re.MULTILINE)
    run_command("export agent --out agent-export.json")
    exported = json.loads(Path("agent-export.json").read_text())
    assert {label for state in exported["states"] for label in state["labels"]} == set(
        INJECTION_LABELS[:3]
    )


def test_missing_extra_error_includes_install_command(monkeypatch):
    Path("dataset").mkdir()
    Path("dataset/metadata.json").write_text('{"total_episodes": 1}')
    monkeypatch.setitem(sys.modules, "minari", None)
    assert 'pip install ".[minari]"' in run_command("init dataset", 2)


def test_cli_import_does_not_load_slow_libraries():
    code = "import sys, playalike.cli.main; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "polars", "pydantic", "numba", "gymnasium"} & set(module_names)


def test_compile_notice_is_printed_once_and_only_on_cache_miss(monkeypatch, tmp_path):
    code = (
        "from playalike.cli.terminal import run_job; import playalike\n"
        "with run_job(): playalike.TensorPlanner(lambda _, u: u[:, 0, 0], 0, 1).plan(0)"
    )
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    results = [
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True) for _ in "12"
    ]
    assert [result.stderr.count("Compiling") for result in results] == [1, 0]
