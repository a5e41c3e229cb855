"""Reading and validation of logs and style files."""

import gzip
import tomllib

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from playalike import InputError
from playalike.data import table
from playalike.data.dataset import TRUNCATED, read_dataset
from playalike.data.style import read_style
from playalike.data.style_template import draft_style

VALID_CSV = """\
player,episode,step,zone,spot,action,reward,done
Red,r1,1,net,left,lift,0,false
Red,r1,2,rear,left,smash,1.5,true
Red,r2,1,rear,right,drop,-1,true
Sky,r1,1,net,left,drop,0,false
Sky,r1,2,net,right,lift,0.25,false
"""
COLUMNS = {"player": "player", "episode": "episode", "step": "step", "reward": "reward"}
COLUMNS |= {"state": ["zone", "spot"], "action": ["action"], "terminated": "done"}
EXPECTED_TRANSITIONS = [
    ("Red", ("net", "left"), "lift", 0, ("rear", "left")),
    ("Red", ("rear", "left"), "smash", 1.5, "terminated"),
    ("Red", ("rear", "right"), "drop", -1, "terminated"),
    ("Sky", ("net", "left"), "drop", 0, ("net", "right")),
    ("Sky", ("net", "right"), "lift", 0.25, "truncated"),
]


def build_style(columns=(), **tables):
    contract = {"situation": ["zone"], "intent": ["action"]}
    return read_style({"columns": COLUMNS | dict(columns), "style": contract} | tables)


def read_transitions(logs, style_override=None):
    """Return the sorted (player, state, action, reward, next state) tuples of `logs`."""
    dataset = read_dataset(logs, style_override or build_style())
    states = dict(enumerate([*dataset.space.states.rows, "terminated"])) | {TRUNCATED: "truncated"}
    columns = (dataset.player, dataset.state, dataset.action, dataset.reward, dataset.next_state)
    return sorted(
        (
            dataset.players[player],
            states[state],
            *dataset.space.actions.rows[action],
            reward,
            states[next_state],
        )
        for player, state, action, reward, next_state in zip(*columns, strict=True)
    )


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="logs.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write_content


def test_read_dataset_returns_same_transitions_for_every_format(write_file, tmp_path):
    frame = pl.read_csv(write_file(VALID_CSV))
    frame.write_parquet(tmp_path / "logs.parquet")
    for logs in (
        write_file(VALID_CSV),
        write_file(gzip.compress(VALID_CSV.encode()), "logs.csv.gz"),
        write_file(VALID_CSV.replace(",", "\t"), "logs.tsv"),
        write_file(frame.write_ndjson(), "logs.jsonl"),
        tmp_path / "logs.parquet",
        frame,
        frame.lazy(),
        pd.read_csv(write_file(VALID_CSV)),
    ):
        assert read_transitions(logs) == EXPECTED_TRANSITIONS


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(
            VALID_CSV.replace(",", ";").replace(".", ","), id="semicolons, decimal commas"
        ),
        pytest.param("\ufeff" + VALID_CSV.replace("\n", "\r\n"), id="saved on Windows"),
        pytest.param("Title\r" + VALID_CSV.replace("\n", "\r"), id="saved on an old Mac"),
        pytest.param("Season 3, all rallies\n\n" + VALID_CSV, id="a title"),
        pytest.param(VALID_CSV.replace("\n", "\n,,,,,,,\n\n"), id="empty rows"),
        pytest.param(VALID_CSV.replace(",", ", "), id="spaces"),
        pytest.param(VALID_CSV.replace("zone", "Zone").replace("true", "YES"), id="letter case"),
        pytest.param(VALID_CSV.replace("-1", "−1"), id="a minus sign"),
        pytest.param(VALID_CSV.replace("true", "1").replace("false", "FALSE"), id="flags"),
    ],
)
def test_read_dataset_accepts_csv_dialects(write_file, text):
    assert read_transitions(write_file(text)) == EXPECTED_TRANSITIONS


def test_read_dataset_preserves_labels_that_resemble_nulls_or_numbers(write_file):
    text = VALID_CSV.replace("lift", "NA").replace("smash", "007").replace("drop", "none")
    with pytest.raises(InputError, match=r'row 2: action is "NA".*not_missing = \["action"\]'):
        read_transitions(write_file(text))
    transitions = read_transitions(
        write_file(text), build_style(checks={"not_missing": ["action"]})
    )
    assert [transition[2] for transition in transitions] == ["NA", "007", "none", "none", "NA"]


@pytest.mark.parametrize("variant_spelling", ["Lift", "lift.", "ｌｉｆｔ", "lift\0"])
def test_read_dataset_rejects_inconsistent_label_spellings(write_file, variant_spelling):
    with pytest.raises(InputError, match="Spell them alike"):
        read_transitions(write_file(VALID_CSV.replace("lift", variant_spelling, 1)))


def test_read_dataset_rejects_continuous_state_before_reading_all_rows(write_file, monkeypatch):
    rows = "".join(f"Red,r{index},1,{index + 0.5},left,lift,0,true\n" for index in range(3000))
    monkeypatch.setattr(table, "MAX_ROWS", 2500)  # Reading every row would exceed this limit.
    with pytest.raises(InputError, match=r"zone is continuous.*\[bins\]"):
        read_transitions(write_file(VALID_CSV + rows))


def test_read_table_skips_undeclared_free_text():
    notes = [f"a remark of some length, number {row}" for row in range(3000)]
    frame = pl.DataFrame({"x": 1, "note": notes, "named": notes})
    assert list(table.read_table(frame, ["x", "Named"]).columns) == ["x", "named"]


def test_read_dataset_normalizes_no_break_spaces(write_file):
    text = VALID_CSV.replace("drop", "drop\u00a0shot", 1).replace("drop,", "drop shot,")
    actions = read_dataset(write_file(text), build_style()).space.actions
    assert actions.rows == (("drop shot",), ("lift",), ("smash",))
    assert actions.find_index(("drop\u00a0shot",)) == 0


@settings(derandomize=True, deadline=None, max_examples=20, database=None)
@given(st.permutations(range(5)))
def test_read_dataset_is_invariant_to_row_order(order):
    assert read_transitions(pl.read_csv(VALID_CSV.encode())[order]) == EXPECTED_TRANSITIONS


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("reward", "rewards", r'no column "reward", which columns\.reward names.*"rewards"'),
        ("1.5", "n/a", r'row 3: reward is "n/a", which is not a number\. Fill one in'),
        ("1.5", "inf", r'row 3: reward is "inf"'),
        ("1.5", '"1,500"', r'row 3: reward is "1,500", and elsewhere "0.25".*thousands'),
        ("Red,r1,2", "Red,r1,1", r'row 3: step 1 of episode "r1" is repeated from row 2'),
        ("lift,0,false", "lift,0,true", r'row 2: done is true, but episode "r1" goes on in row 3'),
        ("-1,true", "-1,maybe", r'row 4: done is "maybe"'),
        ("smash", "", r"row 3: action is empty"),
        ("smash", "Lift", r'row 3: action is "Lift", and elsewhere "lift"'),
        ("smash", "smash,hard", r"more fields than its header"),
        ("spot,action", "spot,spot", r'two columns named "spot"'),
    ],
)
def test_read_dataset_reports_invalid_row(write_file, old, new, message):
    with pytest.raises(InputError, match=message):
        read_transitions(write_file(VALID_CSV.replace(old, new)))


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (b"", "logs.csv", r"logs\.csv"),
        (VALID_CSV.splitlines()[0], "logs.csv", "has no rows"),
        (VALID_CSV.encode("utf-16"), "logs.csv", "Save it as UTF-8"),
        (gzip.compress(VALID_CSV.encode())[:-20], "logs.csv.gz", "cannot be read"),
        (b"PK", "logs.xlsx", "cannot be read as workbook"),
        (b"not parquet", "logs.parquet", "cannot be read"),
    ],
)
def test_read_dataset_reports_invalid_file(write_file, content, name, message):
    with pytest.raises(InputError, match=message):
        read_transitions(write_file(content, name))


def test_read_dataset_rejects_situation_not_determined_by_state(write_file):
    with pytest.raises(InputError, match=r'row \d: zone is .*add "zone" to columns\.state'):
        read_transitions(write_file(VALID_CSV), build_style({"state": ["spot"]}))


def test_read_dataset_rejects_continuous_state_and_too_many_rows(write_file, monkeypatch):
    frame = pl.read_csv(VALID_CSV.encode())[[2] * 300].with_columns(
        episode=np.arange(300), spot=np.arange(300) / 7
    )
    with pytest.raises(InputError, match="spot is continuous"):
        read_transitions(frame)
    monkeypatch.setattr(table, "MAX_ROWS", 4)
    with pytest.raises(InputError, match="over 4 rows"):
        read_transitions(write_file(VALID_CSV))


def test_where_filters_rows_and_truncates_step_before_excluded_row(write_file):
    transitions = read_transitions(
        write_file(VALID_CSV), build_style(where={"zone": "net", "player": ["red"]})
    )
    assert transitions == [("Red", ("net", "left"), "lift", 0, "truncated")]


def test_is_logged_excludes_illegal_steps():
    legal = pl.Series(["lift|drop", "smash", "drop, lift", "lift", ""])
    dataset = read_dataset(
        pl.read_csv(VALID_CSV.encode()).with_columns(ok=legal), build_style({"legal": "ok"})
    )
    state, drop_action = (
        dataset.space.states.find_index(("net", "left")),
        dataset.space.actions.find_index(("drop",)),
    )
    assert (dataset.is_legal.sum(), dataset.space.is_logged[state, drop_action]) == (4, False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[columns]\nstat = 1", r'unknown key "stat".*"state"'),
        ("[style]\nsituation = []\nintent = []", r"columns is missing"),
        ("[style]\nhorizon = 0", r"style\.horizon is 0"),
        ("[style]\nsituation = [“zone”]", r"line 2.*straight quotes"),
    ],
)
def test_read_style_reports_invalid_style(write_file, text, message):
    with pytest.raises(InputError, match=message):
        read_style(write_file(text, "style.toml"))


def test_draft_style_infers_columns_and_escapes_names(write_file):
    template = draft_style(write_file(VALID_CSV.replace("zone", '"zo""ne\\"')))
    columns = read_style(tomllib.loads(template.text)).columns
    assert (columns.state, columns.action, columns.terminated) == (
        ('zo"ne\\',),
        ("action",),
        "done",
    )
    assert template.players == {"Red": 3, "Sky": 2}


def test_selected_rows_keep_their_legal_actions_and_lose_cut_transitions():
    logs = pl.read_csv(VALID_CSV.encode()).with_columns(
        ok=pl.Series(["lift|drop", "smash", "drop", "drop|lift", ""])
    )
    dataset = read_dataset(logs, build_style({"legal": "ok"}))
    is_selected = dataset.reward != 1.5  # The second step of the first episode.
    selection = dataset.select_rows(is_selected)
    assert (
        selection.mark_legal_actions().tolist()
        == dataset.mark_legal_actions()[is_selected].tolist()
    )
    assert sorted(selection.mark_legal_actions().sum(axis=1)) == [1, 2, 2, 3]
    assert (selection.next_state[0], dataset.next_state[0]) == (TRUNCATED, dataset.state[1])
    assert selection.read_numeric_column("Reward").tolist() == selection.reward.tolist()
