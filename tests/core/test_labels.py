"""Label canonicalization is consistent across the reader, the agent, options and the export."""

import json
import shutil
import subprocess
from decimal import Decimal

import polars as pl
import pytest
from bandits import BANDIT_STYLE, simulate_bandit
from hypothesis import given, settings
from hypothesis import strategies as st
from paths import ROOT

import playalike
from playalike import InputError
from playalike.core.labels import canonicalize_label
from playalike.data.dataset import read_dataset
from playalike.data.style import read_style

RUNTIME_URI = (ROOT / "examples/agent.mjs").as_uri()
EQUIVALENT_PAIRS = [
    ("1", "1.0"),
    ("true", "1"),
    ("False", "0.00"),
    ("-0.0", "0"),
    ("1e+22", str(10**22)),
    ("1.5e3", "1500"),
    ("1e-05", ".00001"),
    ("−2", "-2"),
    ("+10", "10."),
    ("é", "e\u0301"),
]
DISTINCT_PAIRS = [
    ("11_2", "1_12"),
    ("007", "7"),
    ("1e3", "1000"),
    (str(2**53), str(2**53 + 1)),
    ("inf", "Infinity"),
    ("١", "1"),
    ("1.e3", "1000"),
    ("1e+999", "2e+999"),
]
numerals = st.from_regex(r"-?(0|[1-9][0-9]{0,25})(\.[0-9]{1,4})?(e[+-][0-9]{1,2})?", fullmatch=True)


def run_node(script, argument):
    if not shutil.which("node"):
        pytest.skip("Node.js is not installed")
    program = f"""
        import * as runtime from "{RUNTIME_URI}";
        const input = {json.dumps(argument)};
        console.log(JSON.stringify({script}));
    """
    return json.loads(
        subprocess.run(
            ["node", "--input-type=module"],
            input=program,
            capture_output=True,
            text=True,
            check=True,
        ).stdout
    )


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(numerals)
def test_canonicalize_label_returns_exact_decimal_value(numeral):
    expected = format(Decimal(numeral), "f")
    expected = expected.rstrip("0").rstrip(".") if "." in expected else expected
    assert canonicalize_label(numeral) == (expected if Decimal(numeral) else "0")


def test_canonicalize_label_merges_only_equivalent_spellings():
    assert all(
        canonicalize_label(first) == canonicalize_label(second)
        for first, second in EQUIVALENT_PAIRS
    )
    assert all(
        canonicalize_label(first) != canonicalize_label(second) for first, second in DISTINCT_PAIRS
    )


def test_javascript_canonicalization_matches_python():
    labels = [label for pair in EQUIVALENT_PAIRS + DISTINCT_PAIRS for label in pair] + [
        "100",
        "0.50",
        " a b ",
        ".",
        "-",
        "",
    ]
    assert run_node("input.map(runtime.canonicalizeLabel)", labels) == list(
        map(canonicalize_label, labels)
    )


@pytest.mark.parametrize("column", ["state", "action", "player"])
@pytest.mark.parametrize("spelling", ["1.0", "true"])
def test_read_dataset_merges_equivalent_numerals(column, spelling):
    clean_logs = simulate_bandit(200).with_columns(player=pl.col("episode") % 2).cast(pl.String)
    is_respelled = (pl.col(column) == "1") & (pl.int_range(200) > 100)
    mixed_logs = clean_logs.with_columns(
        pl.when(is_respelled).then(pl.lit(spelling)).otherwise(column).alias(column)
    )
    style = read_style(BANDIT_STYLE | {"columns": BANDIT_STYLE["columns"] | {"player": "player"}})
    expected, dataset = (read_dataset(logs, style) for logs in (clean_logs, mixed_logs))
    assert (dataset.players, dataset.space.states, dataset.space.actions) == (
        expected.players,
        expected.space.states,
        expected.space.actions,
    )
    assert dataset.state_action.tolist() == expected.state_action.tolist()


def test_read_dataset_distinguishes_identifiers_beyond_float_precision():
    logs = simulate_bandit(300).with_columns(
        player=2**53 + (pl.col("episode") % 3 == 0).cast(pl.Int64)
    )
    style = BANDIT_STYLE | {"columns": BANDIT_STYLE["columns"] | {"player": "player"}}
    dataset = read_dataset(logs, read_style(style))
    assert (dataset.player == dataset.find_player_index(f"{2**53 + 1}.0")).sum() == 100
    assert (
        len(read_dataset(logs, read_style(style | {"where": {"player": 2**53 + 1}})).player) == 100
    )


@pytest.fixture(scope="module")
def agent():
    """An agent that plays action i in the state with the i-th label."""
    labels = ["0.0", "1_12", "True", str(2**53), "Net post"]
    logs = simulate_bandit(500).with_columns(action=pl.col("episode") % 5)
    logs = logs.with_columns(state=pl.col("action").replace_strict(dict(enumerate(labels))))
    return playalike.improve_from_logs(logs, BANDIT_STYLE).agent


KNOWN_STATES, UNKNOWN_STATES = (
    [0, "1_12", True, str(2**53), "net  POST"],
    ["11_2", str(2**53 + 1), "00"],
)


def test_agent_matches_only_equivalent_labels(agent):
    assert [agent.act(state) for state in KNOWN_STATES] == list("01234")
    assert agent.fallbacks == 0
    for state in UNKNOWN_STATES:
        agent.act(state)
    assert agent.fallbacks == len(UNKNOWN_STATES)


def test_exported_agent_matches_only_equivalent_labels(agent, tmp_path):
    agent.export(path := tmp_path / "agent.json")
    script = """input.states.map((state) => {
        const agent = new runtime.Agent(input.file);
        return [agent.act({ state })[0], agent.fallbacks];
    })"""
    results = run_node(
        script, {"file": json.loads(path.read_text()), "states": KNOWN_STATES + UNKNOWN_STATES}
    )
    assert results[:5] == [[action, 0] for action in "01234"]
    assert [fallback_count for _, fallback_count in results[5:]] == [1] * len(UNKNOWN_STATES)


@pytest.mark.parametrize("label", ["NA", "NaN", "#N/A"])
def test_read_dataset_rejects_missing_value_marker_as_action(label):
    logs = simulate_bandit(100).with_columns(pl.col("action").cast(pl.String).replace("1", label))
    with pytest.raises(InputError, match=f'action is "{label}".*not_missing'):
        read_dataset(logs, read_style(BANDIT_STYLE))
