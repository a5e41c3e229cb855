"""Target leakage and confounding: false gains that cross-validation cannot detect."""

import tomllib

import numpy as np
import polars as pl
import pytest

import playalike
from playalike import InputError
from playalike.data.dataset import read_dataset
from playalike.data.style import read_style
from playalike.evaluation.target_leakage import check_target_leakage


def simulate_poker_logs(
    seed, has_seat_effect=True, raise_reward=0.0, round_count=1, deal_count=30_000
):
    """Simulate a confounder: a late seat makes a raise more likely, and adds to the reward."""
    rng = np.random.default_rng(seed)
    hand, is_late = rng.integers(3, size=(deal_count, 1)), rng.random((deal_count, 1)) < 0.4
    is_raise = rng.random((deal_count, round_count)) < np.where(is_late, 0.7, 0.05 + 0.2 * hand)
    is_last = np.arange(round_count) == round_count - 1
    showdown = hand - 1 + 2 * is_late * has_seat_effect + rng.normal(size=(deal_count, 1))
    columns = {
        "deal": np.arange(deal_count)[:, None],
        "round": np.arange(round_count),
        "pot": is_raise.cumsum(axis=1) - is_raise,
        "hand": np.array(["weak", "fair", "strong"])[hand],
        "seat": np.where(is_late, "late", "early"),
        "move": np.where(is_raise, "raise", "call"),
        "chips": is_last * showdown + raise_reward * is_raise,
        "over": is_last,
    }
    return pl.DataFrame(
        {name: np.broadcast_to(values, is_raise.shape).ravel() for name, values in columns.items()}
    )


def make_poker_style(state=("hand",), **checks):
    columns = {"episode": "deal", "state": state, "action": "move", "reward": "chips"}
    style = {"situation": [], "intent": "move"}
    return {"columns": columns | {"terminated": "over"}, "style": style, "checks": checks}


@pytest.mark.parametrize(
    ("round_count", "state"), [(1, ["hand"]), (3, ["hand", "round"]), (3, ["hand", "round", "pot"])]
)
def test_confounded_gain_is_rejected_and_reason_names_column(round_count, state):
    logs = simulate_poker_logs(0, raise_reward=-0.05, round_count=round_count)
    outcome = playalike.improve_from_logs(
        logs if "pot" in state else logs.drop("pot"), make_poker_style(state)
    )
    candidate = outcome.certificate.candidate
    assert candidate.gain.low < 0 < 0.05 < candidate.gain.high
    assert outcome.verdict == "unchanged"
    assert 'the column "seat"' in outcome.certificate.reason


def test_confounder_in_state_removes_false_gain():
    assert (
        playalike.improve_from_logs(
            simulate_poker_logs(0), make_poker_style(("hand", "seat"))
        ).verdict
        == "unchanged"
    )


@pytest.mark.parametrize("has_seat_effect", [False, True])
def test_adjusted_interval_covers_true_gain(has_seat_effect, tmp_path):
    logs = simulate_poker_logs(1, has_seat_effect, raise_reward=1.5)
    outcome = playalike.improve_from_logs(logs, make_poker_style(), out=tmp_path)
    table = pl.read_csv(tmp_path / "policy.csv").filter(move="raise")
    assert outcome.verdict == "improved"
    assert list(outcome.certificate.adjusted_gain) == ["seat"]
    assert outcome.gain.low <= 1.5 * (table["agent"] - table["source"]).mean() <= outcome.gain.high
    assert playalike.verify(tmp_path)


def test_confounder_adjustment_is_unbiased():
    errors = []
    for seed in range(12):
        outcome = playalike.improve_from_logs(
            simulate_poker_logs(seed, raise_reward=1.5), make_poker_style()
        )
        if outcome.verdict == "improved":
            agent, clone = outcome.agent, outcome.agent.clone()
            changes = [
                agent.probabilities(hand)["raise"] - clone.probabilities(hand)["raise"]
                for hand in ("weak", "fair", "strong")
            ]
            errors.append(outcome.gain.estimate - 1.5 * np.mean(changes))
    assert len(errors) >= 10
    assert abs(np.mean(errors)) < 0.005  # The bias before the adjustment is 0.24.


def test_not_confounders_disables_adjustment():
    style = make_poker_style(not_confounders=["seat"])
    assert playalike.improve_from_logs(simulate_poker_logs(0), style).verdict == "improved"


def simulate_duel_logs(seed, terminal_actions):
    """Simulate random wins and losses. Each of `terminal_actions` terminates with reward -1."""
    rng, row_count = np.random.default_rng(seed), 20_000
    move = rng.choice(["press", "wait", "guard", *terminal_actions], row_count)
    result = rng.choice([-1, 0, 1], row_count, p=[0.1, 0.8, 0.1])
    reward = np.where(np.isin(move, terminal_actions), -1, result)
    return pl.DataFrame(
        {
            "deal": np.cumsum(np.roll(reward != 0, 1)),
            "hand": rng.integers(5, size=row_count),
            "move": move,
            "after": np.array(["lost", "on", "won"])[result + 1],
            "chips": reward,
            "over": reward != 0,
        }
    )


@pytest.mark.parametrize("terminal_actions", [["fold"], ["resign", "forfeit"]])
def test_leakage_check_accepts_terminal_actions(terminal_actions):
    assert (
        playalike.improve_from_logs(
            simulate_duel_logs(0, terminal_actions), make_poker_style()
        ).verdict
        == "improved"
    )


def test_leakage_check_detects_column_with_neutral_name():
    with pytest.raises(InputError, match='state column "after" gives away'):
        playalike.improve_from_logs(simulate_duel_logs(0, []), make_poker_style(("hand", "after")))


@pytest.mark.parametrize("role", ["state", "action"])
@pytest.mark.parametrize("column", ["outcome", "landing_area"])
def test_leakage_check_rejects_badminton_outcomes_unless_in_not_leaks(badminton, role, column):
    style = tomllib.loads(badminton[1].read_text())
    style["columns"][role].append(column)
    with pytest.raises(InputError, match=f'{role} column "{column}" gives away'):
        playalike.improve_from_logs(badminton[0], style, "Viktor AXELSEN")
    check_target_leakage(
        read_dataset(badminton[0], read_style(style | {"checks": {"not_leaks": column}}))
    )
