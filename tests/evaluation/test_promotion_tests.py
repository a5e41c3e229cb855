import math
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from paths import STORED
from promotions import NULL_SAMPLERS, find_pairs_for_power, measure_false_promotion_rate

from playalike import Ledger, pairs_needed, promotion_margin, promotion_test
from playalike.workflows.auditing.ledger import _SCHEMA


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger.sqlite")


def test_fixed_test_promotes_exactly_above_margin():
    margin = math.sqrt(2 * math.log(3 * 4 / 0.1) / 500)
    assert promotion_margin(3, 500, 0.1) == pytest.approx(margin)
    for offset, verdict in ((1e-9, "promoted"), (-1e-9, "rejected")):
        assert (
            promotion_test([0.02 + margin + offset] * 500, 3, 0.1, 0.02, "fixed").verdict == verdict
        )


def test_betting_test_stopping_time_matches_reference_implementation():
    outcomes = np.random.default_rng(0).uniform(-0.4, 1, 400)
    wealth = dict.fromkeys([0.95 / 2**k for k in range(10)], 0.1)
    pair_count = 0
    while sum(wealth.values()) < 2 * 3 / 0.05:
        wealth = {
            stake: stake_wealth * (1 + stake * (outcomes[pair_count] - 0.1) / 1.1)
            for stake, stake_wealth in wealth.items()
        }
        pair_count += 1
    assert vars(promotion_test(outcomes, 2, 0.05, 0.1)) == {
        "verdict": "promoted",
        "pairs": pair_count,
    }
    assert promotion_test(outcomes[: pair_count - 1], 2, 0.05, 0.1).verdict == "open"
    assert promotion_test(-outcomes).verdict == "rejected"


@pytest.mark.parametrize("distribution", NULL_SAMPLERS)
def test_false_promotion_rate_is_within_risk(distribution):
    assert measure_false_promotion_rate(NULL_SAMPLERS[distribution], "betting", 500, 3, 300) <= 0.05


def test_pairs_needed_matches_simulation_and_betting_needs_a_fifth_of_the_pairs():
    betting_pair_count, fixed_pair_count = find_pairs_for_power(400)
    assert betting_pair_count <= fixed_pair_count / 5
    assert pairs_needed(0.05, 0.3, test="fixed") == pytest.approx(fixed_pair_count, rel=0.05)
    assert 0.95 * betting_pair_count <= pairs_needed(0.05, 0.3) <= 1.2 * betting_pair_count
    assert pairs_needed(0.5, 0) == pytest.approx(promotion_test([0.5] * 99).pairs, abs=2)


def test_ledger_spends_alpha_before_recording_outcomes(ledger):
    entries = [ledger.begin(f"'); DROP TABLE candidates; -- {n}", 10) for n in range(3)]
    assert [entry.risk for entry in entries] == pytest.approx([0.05 / 2, 0.05 / 6, 0.05 / 12])
    assert [entry.verdict for entry in ledger.history()] == ["abandoned", "abandoned", "open"]
    assert len({seed for entry in entries for seed in entry.seeds}) == 30
    with pytest.raises(ValueError, match="candidate 1 is abandoned"):
        ledger.record(1, entries[0].seeds, [1] * 10)
    with pytest.raises(ValueError, match=r"lifetime risk 0\.05"):
        Ledger(ledger.path, 0.2)


def test_ledger_rejects_reused_or_skipped_seeds(ledger):
    ledger.begin("first", 10, first_seed=100)
    ledger.record(1, [100, 101], [0.1, 0.2])
    for seeds in ([101], [103], [102, 102], [102, 103]):
        with pytest.raises(ValueError, match="reused or skipped"):
            ledger.record(1, seeds, [0.5] * len(set(seeds) - {103} or seeds))
    with pytest.raises(ValueError, match="reserved for candidate 1"):
        ledger.begin("second", 5, first_seed=109)
    assert [(entry.pairs, entry.verdict) for entry in ledger.history()] == [(2, "open")]


@pytest.mark.parametrize("outcome", [1.01, -2, np.nan])
def test_ledger_rejects_out_of_range_outcomes(ledger, outcome):
    entry = ledger.begin("wild", 10)
    with pytest.raises(ValueError, match=r"outcomes\[1\] is"):
        ledger.record(1, entry.seeds[:2], [0, outcome])
    assert ledger.history() == [entry]


def test_ledger_decides_fixed_and_undecided_betting_tests_at_maximum_size(ledger):
    entry = ledger.begin("fixed", 100, test="fixed")
    entry = ledger.record(1, entry.seeds[:99], [1] * 99)
    assert (entry.verdict, ledger.record(1, entry.seeds, [1]).verdict) == ("open", "promoted")
    assert ledger.record(2, ledger.begin("idle", 50).seeds, [0] * 50).verdict == "rejected"


def test_spent_alpha_persists_after_sigkill(ledger):
    code = (
        "import os, sys, playalike; ledger = playalike.Ledger(sys.argv[1]);"
        "ledger.record(1, ledger.begin('killed').seeds[:2], [0.1, 0.1]); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code, ledger.path]).returncode == -signal.SIGKILL
    assert ledger.begin("next").risk == pytest.approx(0.05 / 6)
    assert ledger.history()[0].pairs == 2


def test_ledger_opens_format_1(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old")) as database:
        database.executescript((STORED / "ledger-1.sql").read_text())
    stored_ledger = Ledger(tmp_path / "old")
    assert [(entry.verdict, entry.pairs) for entry in stored_ledger.history()] == [
        ("promoted", 9),
        ("open", 2),
    ]
    assert stored_ledger.begin("new").risk == pytest.approx(0.1 / 12)


def test_ledger_enables_fullfsync(ledger):
    with _SCHEMA.open_transaction(ledger.path, "read") as database:
        assert database.execute("PRAGMA fullfsync").fetchone() == (1,)
