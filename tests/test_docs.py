"""Run the examples in the README and in each page of docs/, in order, on simulated logs."""

import doctest
import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from paths import ROOT
from typer.testing import CliRunner

import playalike
from playalike.cli.main import app

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LABELS = {
    "player": ["red", *(f"player {number}" for number in range(1, 8))],
    "zone": ["net", "mid", "rear"],
    "spot": ["left", "right", "centre", "wide", "body", "deep"],
    "kind": ["lift", "smash"],
    "aim": ["cross", "straight", "middle", "short"],
}
COLUMN_RENAMES = {"group": "match", "episode": "rally", "zone": "depth", "spot": "side"}
COLUMN_RENAMES |= {"kind": "shot", "aim": "direction", "terminated": "done"}


def read_page(page):
    return page.read_text(encoding="utf-8")


def extract_code_blocks(page):
    """Return the (language, code) pair of each fenced code block in `page`."""
    return re.findall(r"^```(\w+)\n(.*?)^```", read_page(page), re.DOTALL | re.MULTILINE)


# Maps a page to the page that continues its examples. Both run in one test, in that order.
CONTINUATION_PAGES = {"games.md": "audits.md"}


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name not in CONTINUATION_PAGES.values()],
    ids=lambda p: p.name,
)
def test_page_examples_run(page, rally, maze_logs, tmp_path, monkeypatch, fast_config):
    monkeypatch.chdir(tmp_path)
    labeled_columns = {name: pl.Series(labels)[rally[1][name]] for name, labels in LABELS.items()}
    logs = rally[1].with_columns(**labeled_columns).rename(COLUMN_RENAMES)
    logs.write_csv("rallies.csv")
    visitor_logs = logs.filter(player="red").sort("rally", "step").head(300)
    visitor_logs.with_columns(player=pl.lit("guest")).write_csv("visitor.csv")
    maze_logs.write_csv("maze.csv")
    Path("maze.toml").write_text(dict(extract_code_blocks(ROOT / "docs/memory.md"))["toml"])
    Path("doors.pomdp").write_text(
        dict(extract_code_blocks(ROOT / "docs/hidden-states.md"))["pomdp"]
    )
    style_text, namespace = dict(extract_code_blocks(ROOT / "docs/logs.md"))["toml"], {}
    continuation_blocks = (
        extract_code_blocks(page.with_name(CONTINUATION_PAGES[page.name]))
        if page.name in CONTINUATION_PAGES
        else []
    )
    if continuation_blocks:
        shutil.copytree(ROOT / "examples", "examples")
        logs.filter(pl.col("player") == "red", pl.col("rally") < 20).write_csv("rallies.csv")
    for language, code in extract_code_blocks(page) + continuation_blocks:
        for command in re.findall(r"^playalike (.*)", code * (language == "sh"), re.MULTILINE):
            Path("style.toml").unlink(missing_ok=True)
            if command.startswith("sample"):
                Path("rallies.csv").unlink(), Path("visitor.csv").unlink()
            elif not command.startswith("init"):
                Path("style.toml").write_text(style_text)
            result = CliRunner().invoke(app, shlex.split(command, comments=True))
            assert result.exit_code == 0, result.output
        if language == "pycon":
            example = doctest.DocTestParser().get_doctest(code, namespace, page.name, None, 0)
            runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
            assert runner.run(example, clear_globs=False).failed == 0
            namespace = example.globs


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_page(page)):
        if not path.endswith(".md") and path:
            assert (page.parent / path).exists()
            continue
        headings = re.findall(
            r"^#+ (.*)", read_page(page.parent / (path or page.name)), re.MULTILINE
        )
        assert anchor in {
            "",
            *(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings),
        }


def test_every_public_name_is_documented():
    reference = read_page(ROOT / "docs/reference.md")
    for name in playalike.__all__:
        assert f"`{name}`" in reference
        docstring = getattr(playalike, name).__doc__
        assert docstring
        assert not docstring.startswith(f"{name}(")  # A dataclass without one gets its signature.


def test_arena_example_prints_documented_values(capsys):
    runpy.run_path(str(ROOT / "examples/arena.py"), run_name="__main__")
    rows = [line.rsplit(maxsplit=2) for line in capsys.readouterr().out.splitlines()[1:]]
    drifts = [float(drift) for *_, drift in rows]
    assert max(drifts[:3]) < 1e-12 < 0.1 < min(drifts[3:])
    for name, value, _ in rows:
        assert f"| {name} | {value} |" in read_page(ROOT / "docs/benchmarks.md")


def test_who_example_matches_replay_and_needs_calibration():
    run_trial, rng = (
        runpy.run_path(str(ROOT / "examples/who.py"))["run_trial"],
        np.random.default_rng(0),
    )
    errors, is_correct_before, is_correct_after = np.array(
        [run_trial(32, rng) for _ in range(200)]
    ).T
    assert errors.max() < 1e-12
    assert is_correct_before.mean() < 0.62 < 0.98 < is_correct_after.mean()
