"""Every format reader returns all rows, or raises an error that names the cause."""

import bz2
import json
import lzma
import zipfile
from compression import zstd
from datetime import datetime, timedelta
from pathlib import Path

import polars as pl
import pytest
from typer.testing import CliRunner

from playalike import InputError
from playalike.cli.main import app
from playalike.data.dataset import TRUNCATED, read_dataset
from playalike.data.style import read_style

ROWS = [
    {
        "episode": row // 4,
        "step": row % 4,
        "zone": ["côté", "net", "rear"][row % 3],
        "action": ["lift", "drop"][row % 7 % 2],
        "reward": row % 5 / 4,
        "done": row % 4 == 3,
        "note": "ok",
    }
    for row in range(48)
]
FRAME = pl.DataFrame(ROWS)
CSV = FRAME.write_csv()
COLUMNS = {
    "episode": "episode",
    "step": "step",
    "state": "zone",
    "action": "action",
    "reward": "reward",
    "terminated": "done",
}
EXPECTED_TRANSITIONS = sorted(
    (row["zone"], row["action"], row["reward"], "terminated" if row["done"] else next_row["zone"])
    for row, next_row in zip(ROWS, [*ROWS[1:], None], strict=True)
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_transitions(logs, **tables):
    dataset = read_dataset(
        logs, read_style({"columns": COLUMNS, "style": {"situation": [], "intent": []}} | tables)
    )
    zones = dict(enumerate([*dataset.space.states.list_values(), "terminated"])) | {
        TRUNCATED: "truncated"
    }
    rows = zip(dataset.state, dataset.action, dataset.reward, dataset.next_state, strict=True)
    return sorted(
        (zones[state], dataset.space.actions.list_values()[action], reward, zones[next_state])
        for state, action, reward, next_state in rows
    )


def write_file(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def write_zip(name):
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("season/1.csv", FRAME[:20].write_csv())
        archive.writestr("season/2.jsonl", FRAME[20:].write_ndjson())
        archive.writestr("__MACOSX/season/._1.csv", b"\0\5")


WRITERS = {
    "logs.xlsx": FRAME.write_excel,
    "titled.xlsx": lambda name: FRAME.write_excel(name, position="B3"),
    "logs.feather": FRAME.write_ipc,
    "array.json": lambda name: write_file(name, json.dumps(ROWS, indent=2)),
    "one-line.json": FRAME.write_json,
    "marked.jsonl": lambda name: write_file(name, "\ufeff" + FRAME.write_ndjson() + "\n"),
    "nan.jsonl": lambda name: write_file(
        name, "\n".join(json.dumps(row | {"note": float("nan")}) for row in ROWS)
    ),
    "logs.csv.zst": lambda name: write_file(name, zstd.compress(CSV.encode())),
    "logs.csv.bz2": lambda name: write_file(name, bz2.compress(CSV.encode())),
    "logs.jsonl.xz": lambda name: write_file(name, lzma.compress(FRAME.write_ndjson().encode())),
    "logs.zip": write_zip,
    "inches.csv": lambda name: write_file(name, CSV.replace(",ok", ',missed by 5"', 1)),
    "spaced.csv": lambda name: write_file(
        name, FRAME.write_csv(quote_style="always").replace(",", ", ")
    ),
    "two-lines.csv": lambda name: write_file(name, CSV.replace(",ok", ',"one\nand two"', 1)),
    "[1].csv": lambda name: write_file(name, CSV),
    "bytes.parquet": FRAME.with_columns(image=pl.struct(data=pl.lit(b"\xff"))).write_parquet,
}


@pytest.mark.parametrize("name", WRITERS)
def test_readers_return_every_row(name):
    WRITERS[name](name)
    assert read_transitions(name) == EXPECTED_TRANSITIONS


@pytest.mark.parametrize("has_repeated_episode_labels", [False, True])
@pytest.mark.parametrize("logs", ["matches", "matches/*.csv", ["matches", "matches/0.csv"]])
def test_read_dataset_concatenates_files(logs, has_repeated_episode_labels):
    for index, part in enumerate(FRAME.iter_slices(16)):
        part = part.with_columns(pl.col("episode") % 4) if has_repeated_episode_labels else part
        write_file(f"matches/{index}.csv", part.select(part.columns[:: (-1) ** index]).write_csv())
    write_file("matches/readme.txt", "Three matches.")
    assert read_transitions(logs) == EXPECTED_TRANSITIONS


def test_episode_may_span_files():
    paths = [
        write_file("1.csv", FRAME[:18].write_csv()),
        write_file("2.csv", FRAME[18:].write_csv()),
    ]
    assert read_transitions(paths) == EXPECTED_TRANSITIONS


@pytest.mark.parametrize(
    ("second_file_text", "message"),
    [
        (FRAME[20:].drop("reward").write_csv(), r'2\.csv has no column "reward"'),
        (FRAME[20:].write_csv().replace("0.25", "x", 1), r'2\.csv, row 3: reward is "x"'),
    ],
)
def test_error_names_source_file(second_file_text, message):
    with pytest.raises(InputError, match=message):
        read_transitions(
            [write_file("1.csv", FRAME[:20].write_csv()), write_file("2.csv", second_file_text)]
        )


@pytest.mark.parametrize("encoding", ["utf-16", "windows-1252"])
def test_file_encoding_selects_text_codec(encoding):
    write_file("logs.csv", CSV.encode(encoding))
    with pytest.raises(InputError, match=r"is not UTF-8 text.*under \[file\]"):
        read_transitions("logs.csv")
    assert read_transitions("logs.csv", file={"encoding": encoding}) == EXPECTED_TRANSITIONS
    assert CliRunner().invoke(app, ["init", "logs.csv", "--encoding", encoding]).exit_code == 0
    assert read_style("style.toml").file.encoding == encoding


@pytest.mark.parametrize("separator", [",", "\t"])
def test_read_delimited_rejects_unmatched_quotes(separator):
    lines = CSV.replace(",", separator).splitlines()
    lines[5], lines[30] = lines[5].replace("ok", '"great shot'), lines[30].replace("ok", 'by 5"')
    with pytest.raises(InputError, match=r'row 6: the value of "note" starts with a quote'):
        read_transitions(write_file("logs.csv", "\n".join(lines)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("logs.csv", CSV[:-12], r"row 49: .*fewer fields"),
        ("logs.csv", CSV.replace(",ok", ',"open', 1), r"row 2: .*quote"),
        ("logs.jsonl", FRAME.write_ndjson()[:-9], r"row 48: .*not a JSON object"),
        ("logs.csv", CSV.replace("0.25", "1.500").replace("0.75", '"1,500"'), "may mark thousands"),
    ],
)
def test_read_dataset_reports_malformed_row(name, content, message):
    with pytest.raises(InputError, match=message):
        read_transitions(write_file(name, content))


@pytest.mark.parametrize(
    "format_step",
    [
        lambda row: datetime(2026, 5, 17, 23, 59) + timedelta(seconds=row**1.5),
        lambda row: (datetime(2026, 5, 17) + timedelta(seconds=row / 2)).isoformat() + "Z",
        lambda row: 1_790_000_000_000_000_000 + row,
        lambda row: f"{row * 17 // 60}:{row * 17 % 60:02}",
    ],
    ids=["date and time", "ISO 8601", "nanoseconds", "minutes and seconds"],
)
def test_step_column_sorts_rows_by_time(format_step):
    logs = FRAME.with_columns(step=pl.Series(map(format_step, range(len(FRAME))))).reverse()
    assert read_transitions(logs) == EXPECTED_TRANSITIONS
    assert read_transitions(write_file("logs.csv", logs.write_csv())) == EXPECTED_TRANSITIONS


def format_dates(date_format, start_time=datetime(2026, 5, 30, 23, 59, 45)):
    times = [start_time + timedelta(hours=7 * row, seconds=row) for row in range(len(FRAME))]
    return FRAME.with_columns(
        step=pl.Series([time.strftime(date_format) for time in times])
    ).reverse()


@pytest.mark.parametrize(
    "date_format",
    [
        "%d/%m/%Y %H:%M:%S",
        "%m/%d/%Y %I:%M %p",
        "%d.%m.%Y %H:%M",
        "%d %b %Y %H:%M:%S",
        "%B %d, %Y %H:%M",
        "%Y/%m/%d %H:%M:%S+02:00",
    ],
)
def test_step_column_accepts_unambiguous_date_formats(date_format):
    assert read_transitions(format_dates(date_format)) == EXPECTED_TRANSITIONS


def test_step_column_rejects_ambiguous_day_month_order():
    logs = FRAME.with_columns(
        step=pl.Series(["11/01/2026", "12/01/2026", "01/02/2026", "02/02/2026"] * 12)
    )
    with pytest.raises(InputError, match="may start with the day or with the month"):
        read_transitions(logs)


def test_step_column_reports_row_without_time():
    logs = format_dates("%Y-%m-%d %H:%M").write_csv() + "Total,,,,24,,\n"
    with pytest.raises(InputError, match="row 50: step is empty"):
        read_transitions(write_file("logs.csv", logs))


@pytest.mark.parametrize(
    "spelling",
    ["-1,250.5", "-1.250,5", "-1 250,5", "-1'250.5", "(1250.5)", "1,250.5-", "－１２５０．５"],
)
def test_read_numbers_accepts_unambiguous_formats(spelling):
    transitions = read_transitions(FRAME.with_columns(reward=pl.lit(spelling)))
    assert {reward for _, _, reward, _ in transitions} == {-1250.5}


@pytest.mark.parametrize(
    "pair", [("1.250.000", "1.500"), ("1,250,000", "1,500"), ("1,250.5", "1,500")]
)
def test_read_numbers_rejects_ambiguous_thousands_separator(pair):
    with pytest.raises(InputError, match="thousands"):
        read_transitions(FRAME.with_columns(reward=pl.Series(pair * 24)))


def test_step_column_rejects_number_among_times():
    logs = format_dates("%Y-%m-%d %H:%M")
    with pytest.raises(InputError, match="is not a number or a time"):
        read_transitions(logs.with_columns(logs["step"].scatter(3, "24")))


def test_missing_row_truncates_previous_step():
    previous_row, removed_row = ROWS[:2]
    expected = [
        *EXPECTED_TRANSITIONS,
        (previous_row["zone"], previous_row["action"], previous_row["reward"], "truncated"),
    ]
    expected.remove(
        (previous_row["zone"], previous_row["action"], previous_row["reward"], removed_row["zone"])
    )
    expected.remove(
        (removed_row["zone"], removed_row["action"], removed_row["reward"], ROWS[2]["zone"])
    )
    assert read_transitions(pl.DataFrame([previous_row, *ROWS[2:]])) == sorted(expected)


def test_init_rejects_non_tabular_file():
    write_file(
        "game.pgn", '[Event "Open"]\n[Site "?"]\n[Result "1-0"]\n\n1. e4 e5 2. Nf3 Nc6 1-0\n'
    )
    result = CliRunner().invoke(app, ["init", "game.pgn"])
    assert (result.exit_code, Path("style.toml").exists()) == (2, False)
    assert "is not a table of steps" in result.stderr


def test_sample_writes_query_for_readme_identify_command():
    assert CliRunner().invoke(app, ["sample"]).exit_code == 0
    command = "identify rallies.csv --style style.toml --query visitor.csv --json"
    ranking = json.loads(CliRunner().invoke(app, command).stdout)["queries"][0]["ranking"]
    assert ranking[0]["player"] == "red"
