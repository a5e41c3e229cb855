import numpy as np
import polars as pl
import pytest
from paths import STORED

import playalike
from playalike.data.dataset import read_dataset
from playalike.data.style import read_style


def build_style(hidden=("card",), bins=(0, 1), memory="auto"):
    columns = {"episode": "episode", "state": ["speed", "card", "seat"], "action": "bet"}
    return {
        "columns": columns | {"reward": "reward", "terminated": "done", "hidden": hidden},
        "style": {"situation": ["speed"], "intent": [], "memory": memory},
        "bins": {"Speed": bins},
    }


def simulate_bets(row_count=4000):
    """Return one-step episodes in which a bet equal to the hidden card earns 1.

    Bet 1 also earns 0.4 if speed > 1, and loses 0.4 otherwise.
    """
    rng = np.random.default_rng(0)
    speed, (card, bet) = rng.uniform(-1, 2, row_count), rng.integers(2, size=(2, row_count))
    bet[(card == 0) & (speed < 0)] = 0  # Of two aliased states, only one logs bet 1.
    reward = (bet == card) + 0.4 * bet * np.sign(speed - 1) + rng.normal(0, 0.1, row_count)
    columns = {"speed": speed, "card": card, "seat": "a", "bet": bet, "reward": reward}
    return pl.DataFrame(columns | {"episode": np.arange(row_count), "done": True})


def test_policy_is_independent_of_hidden_column(tmp_path, fast_config):
    hidden_outcome = playalike.improve_from_logs(
        simulate_bets(), build_style(), out=tmp_path / "blind"
    )
    visible_outcome = playalike.improve_from_logs(simulate_bets(), build_style(hidden=[]))
    assert 0.08 < hidden_outcome.gain.estimate < 0.3 < visible_outcome.gain.estimate
    agent = playalike.load(tmp_path / "blind")
    assert agent.table.states.columns == ("speed", "seat")
    assert agent.probabilities((1.5, "a"))["1"] > 0.9 > 0.1 > agent.probabilities((0.5, "a"))["1"]
    labels = np.array(hidden_outcome.evidence.labels[0].rows)
    for evaluation in (*hidden_outcome.evidence.folds, hidden_outcome.evidence.full_data):
        for table in (evaluation.policy[:-1], evaluation.problem.source[:-1]):
            np.testing.assert_allclose(table[labels[:, 1] == "0"], table[labels[:, 1] == "1"])
    assert playalike.verify(tmp_path / "blind", simulate_bets())


def test_dataset_and_agent_bin_values_identically():
    values = np.float32([-5, 0, 0.7, 0.69, 9])
    dataset = read_dataset(
        simulate_bets(5).with_columns(speed=values), read_style(build_style(bins=[0, 0.7]))
    )
    labels = [dataset.space.states.rows[state][0] for state in dataset.state]
    assert labels == ["below 0", "from 0 to 0.7", "from 0.7 up", "from 0 to 0.7", "from 0.7 up"]
    agent = playalike.load(STORED / "folder-3")
    assert agent.probabilities((1, "a")) == agent.probabilities(("from 1 up", "a"))
    with pytest.raises(ValueError, match="speed is 'nan', but it has bins"):
        agent.act((np.nan, "a"))


@pytest.mark.parametrize(
    ("invalid_style", "message"),
    [
        (build_style(bins=[1, 0]), r"bins.Speed is \[1.0, 0.0\]"),
        (build_style() | {"bins": {"sped": [0]}}, 'Did you mean "speed"'),
        (build_style(hidden=["bet"]), "hidden columns"),
        (build_style(memory=2), "memory would show"),
        (build_style() | {"bins": {}}, r"speed is continuous.*\[bins\]"),
    ],
)
def test_improve_from_logs_rejects_invalid_bins_and_hidden_columns(invalid_style, message):
    with pytest.raises(ValueError, match=message):
        playalike.improve_from_logs(simulate_bets(), invalid_style)


def test_verify_accepts_format_3_directory():
    verification = playalike.verify(STORED / "folder-3")
    assert verification
    assert verification.certificate.audit.gain.basis == "audited"
