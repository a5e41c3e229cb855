import json
import shlex
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import polars as pl
import pytest
from casts import STYLE, STYLE_FILE, Population
from paths import STORED
from typer.testing import CliRunner

from playalike import Archive, InputError, identify
from playalike.cli.main import app

POPULATION = Population(seed=0, spread=0.5)
CATALOG = POPULATION.simulate_matches(range(4), 3, 200)
FIRST_SEGMENT, SECOND_SEGMENT, OTHER_PLAYER_SEGMENT = (
    POPULATION.simulate_matches([player], 1, 40).drop("player") for player in (1, 1, 3)
)
WRITER_SCRIPT = """
import sys, playalike
archive = playalike.Archive("case.db")
print("ready", flush=True)
sys.stdin.readline()
for index in range(int(sys.argv[2])):
    change = archive.revise("first", person=f"{sys.argv[1]}-{index}")
    sys.stdout.write(f"{change.number} {change.person}\\n")
    sys.stdout.flush()
"""


@pytest.fixture
def archive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    archive = Archive("case.db")
    archive.add("first", FIRST_SEGMENT, STYLE)
    return archive


def build_expected_rankings(identification):
    return {
        name: pytest.approx(suspect.ranking) for name, suspect in identification.suspects.items()
    }


def check_who_matches_identify(archive, query, catalog=CATALOG, style=STYLE):
    actual_rankings = {
        name: suspect.ranking for name, suspect in archive.who(catalog, style).suspects.items()
    }
    return actual_rankings == build_expected_rankings(identify(catalog, style, query))


def test_who_matches_identify_after_each_revision(archive):
    archive.add("second", OTHER_PLAYER_SEGMENT, STYLE)
    assert check_who_matches_identify(archive, pl.concat([FIRST_SEGMENT, OTHER_PLAYER_SEGMENT]))
    archive.revise("second", SECOND_SEGMENT, STYLE)
    assert check_who_matches_identify(archive, pl.concat([FIRST_SEGMENT, SECOND_SEGMENT]))
    archive.retract("first")
    assert check_who_matches_identify(archive, SECOND_SEGMENT)
    archive.revise("first", person="guest")
    labeled_segments = [
        FIRST_SEGMENT.with_columns(player=pl.lit("guest")),
        SECOND_SEGMENT.with_columns(player=pl.lit("unknown")),
    ]
    assert check_who_matches_identify(archive, pl.concat(labeled_segments))
    assert [change.action for change in archive.history("first")] == ["add", "retract", "revise"]


def test_who_recalibrates_only_for_changed_catalog(archive):
    def collect_stages(catalog):
        stage_names = set()
        archive.who(catalog, STYLE, progress=lambda stage, _: stage_names.add(stage))
        return stage_names

    changed_catalog = CATALOG.clone()
    changed_catalog[0, "aim"] = 1 - changed_catalog[0, "aim"]
    assert [bool(collect_stages(catalog)) for catalog in (CATALOG, CATALOG, changed_catalog)] == [
        True,
        False,
        True,
    ]
    coarser_style = STYLE | {"columns": STYLE["columns"] | {"action": ["shot"]}}
    assert check_who_matches_identify(archive, FIRST_SEGMENT, changed_catalog, coarser_style)


@pytest.mark.parametrize(
    ("apply_change", "message"),
    [
        (lambda archive: archive.add("first", SECOND_SEGMENT, STYLE), "already"),
        (lambda archive: archive.add("again", FIRST_SEGMENT, STYLE), "would count twice"),
        (lambda archive: archive.add(" ", SECOND_SEGMENT, STYLE), "source is ' '"),
        (lambda archive: archive.revise("frist", person="x"), 'Did you mean "first"'),
        (lambda archive: archive.revise("first"), "Nothing would change"),
        (lambda archive: archive.revise("first", SECOND_SEGMENT), "requires a style"),
        (
            lambda archive: archive.revise("first", SECOND_SEGMENT.drop("aim"), STYLE),
            'no column "aim"',
        ),
        (lambda archive: archive.retract("'; DROP TABLE changes; --"), "has no source"),
    ],
)
def test_rejected_change_leaves_file_unchanged(archive, apply_change, message):
    original_bytes = archive.path.read_bytes()
    with pytest.raises(InputError, match=message):
        apply_change(archive)
    assert archive.path.read_bytes() == original_bytes


def test_archive_rejects_other_files_without_modifying_them(archive):
    FIRST_SEGMENT.write_csv("logs.csv")
    shutil.copy("case.db", "newer.db")
    for path, statement in (
        ("own.db", "CREATE TABLE t (x)"),
        ("newer.db", "PRAGMA user_version = 2"),
    ):
        with closing(sqlite3.connect(path)) as database:
            database.execute(statement)
    for path, message in {
        "logs.csv": "not a database",
        "own.db": "another",
        "newer.db": "Upgrade",
    }.items():
        original_bytes = Path(path).read_bytes()
        with pytest.raises(InputError, match=message):
            Archive(path).add("second", SECOND_SEGMENT, STYLE)
        assert Path(path).read_bytes() == original_bytes
    with pytest.raises(InputError, match="is no archive"):
        Archive("missing.db").history()
    assert not Path("missing.db").exists()


def test_who_detects_digest_mismatch(archive):
    with closing(sqlite3.connect("case.db")) as database, database:
        database.execute("UPDATE stretches SET play = replace(play, 'drop', 'lift')")
    with pytest.raises(InputError, match="no longer matches its digest"):
        archive.who(CATALOG, STYLE)


def test_concurrent_writers_lose_no_acknowledged_change_when_killed(archive):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    revision_counts = {"a": "40", "b": "40", "c": "1000000", "d": "1000000"}
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT, *arguments], **pipes)
        for arguments in revision_counts.items()
    ]
    acknowledged = []
    try:
        assert [writer.stdout.readline() for writer in writers] == ["ready\n"] * 4
        for writer in writers[:3]:
            print(file=writer.stdin, flush=True)
        for writer, delay in zip(writers[2:], (0.05, 0.013), strict=True):
            print(file=writer.stdin, flush=True)
            acknowledged.append(writer.stdout.readline())
            time.sleep(delay)
            writer.kill()
        assert [writer.wait() for writer in writers[:2]] == [0, 0]
    finally:
        for writer in writers:
            writer.kill()
            with writer:
                acknowledged += writer.stdout.readlines()
    persisted = {f"{change.number} {change.person}\n" for change in archive.history()[1:]}
    assert set(acknowledged) <= persisted
    assert 82 <= len(acknowledged) <= len(persisted) <= len(acknowledged) + 2
    assert len(archive.who(CATALOG, STYLE).suspects) == 1


def test_archive_reads_format_1(tmp_path):
    with closing(sqlite3.connect(tmp_path / "case.db")) as database:
        database.executescript((STORED / "archive-1.sql").read_text())
    archive = Archive(tmp_path / "case.db")
    assert [change.action for change in archive.history()] == ["add", "add", "revise", "retract"]
    [suspect] = archive.who(CATALOG, STYLE).suspects.values()
    assert (suspect.name, suspect.steps[-1]) == ("guest", 10)


def test_archive_commands_edit_and_query_archive(archive):
    def run_command(command):
        return CliRunner().invoke(app, ["archive", *shlex.split(command)], catch_exceptions=False)

    Path("style.toml").write_text(STYLE_FILE)
    CATALOG.write_csv("logs.csv")
    OTHER_PLAYER_SEGMENT.write_csv("play.csv")
    assert (
        "Added"
        in run_command("add case.db '=1+1' play.csv --style style.toml --person ghost").stdout
    )
    assert "change 3" in run_command("retract case.db first").stdout
    [query] = json.loads(run_command("who case.db logs.csv --style style.toml --json").stdout)[
        "queries"
    ]
    assert (query["query"], query["ranking"][0]["player"]) == ("ghost", "p3")
    assert (
        json.loads(run_command("history case.db --json").stdout)["changes"][1]["source"] == "=1+1"
    )
    assert run_command("revise case.db missing --person x").exit_code == 2
