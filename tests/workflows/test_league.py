"""Promotion and evolution in a league, and detection of corrupt leagues."""

import shutil
import sqlite3
from contextlib import closing
from functools import partial

import numpy as np
import polars as pl
import pytest
from games import STYLE, Doors, compute_true_gain

import playalike
from playalike import InputError

SINGLE_WORKER = {"workers": 1}
RETURN_RANGE = (0, 4)


def test_promote_accepts_better_agent_once(agent, tmp_path):
    promotion = playalike.promote(agent, Doors, tmp_path / "league", RETURN_RANGE, **SINGLE_WORKER)
    assert (promotion.promoted, promotion.entry.risk) == (True, 0.025)
    assert promotion.entry.pairs < 200
    assert playalike.verify(tmp_path / "league/incumbent")
    assert (
        playalike.promote(agent, Doors, tmp_path / "league", RETURN_RANGE, **SINGLE_WORKER).entry
        is None
    )


def test_promote_rejects_and_refutes_candidate_with_excess_drift(agent, tmp_path):
    first_promotion = playalike.promote(
        agent, partial(Doors, pull=1), tmp_path / "league", RETURN_RANGE, **SINGLE_WORKER
    )
    assert (first_promotion.promoted, first_promotion.entry) == (False, None)
    second_promotion = playalike.promote(
        agent, Doors, tmp_path / "other", RETURN_RANGE, **SINGLE_WORKER
    )
    assert (
        second_promotion.promoted,
        second_promotion.reason.startswith("Its certificate is refuted"),
    ) == (False, True)


def test_promote_rejects_gain_below_minimum(agent, tmp_path):
    league = tmp_path / "league"
    promotion = playalike.promote(
        agent, Doors, league, RETURN_RANGE, minimum_gain=2, **SINGLE_WORKER
    )
    assert (promotion.promoted, promotion.entry.number) == (False, 1)
    assert not (league / "incumbent").exists()


def test_out_of_range_return_raises_and_spends_alpha(agent, tmp_path):
    with pytest.raises(ValueError, match="earned 4, outside 0 to 3"):
        playalike.promote(agent, Doors, tmp_path / "league", (0, 3), **SINGLE_WORKER)
    assert (
        playalike.promote(
            agent, Doors, tmp_path / "league", RETURN_RANGE, **SINGLE_WORKER
        ).entry.number
        == 2
    )


def test_interrupted_promotion_resumes_without_spending_alpha(agent, tmp_path):
    def interrupt_test(stage, fraction):
        if stage == "Testing" and fraction > 0:
            raise KeyboardInterrupt

    run_promotion = partial(
        playalike.promote,
        agent,
        Doors,
        returns=RETURN_RANGE,
        pairs=300,
        test="fixed",
        **SINGLE_WORKER,
    )
    with pytest.raises(KeyboardInterrupt):
        run_promotion(tmp_path / "league", progress=interrupt_test)
    resumed_entry, uninterrupted_entry = (
        run_promotion(tmp_path / name).entry for name in ("league", "other")
    )
    assert (resumed_entry.number, resumed_entry.pairs, resumed_entry.mean) == (
        1,
        300,
        uninterrupted_entry.mean,
    )


def test_league_rejects_candidate_with_different_source(agent, agent_directory, tmp_path):
    playalike.promote(agent, Doors, tmp_path / "league", RETURN_RANGE, **SINGLE_WORKER)
    with pytest.raises(ValueError, match="drift could accumulate"):
        playalike.promote(
            shutil.copytree(agent_directory, tmp_path / "x"),
            Doors,
            tmp_path / "league",
            RETURN_RANGE,
        )


def test_evolve_increases_gain_and_preserves_source(doors_directory, agent, tmp_path, fast_config):
    league, proposer_budgets = tmp_path / "league", []
    run_evolution = partial(
        playalike.evolve,
        agent,
        doors_directory / "logs.csv",
        Doors,
        league,
        RETURN_RANGE,
        episodes=4000,
        **SINGLE_WORKER,
    )
    assert [promotion.promoted for promotion in run_evolution(1).values()] == [True, True]
    assert compute_true_gain(league / "incumbent") > compute_true_gain(agent) + 0.1
    assert playalike.load(league / "incumbent").table.source == playalike.load(agent).table.source
    assert playalike.verify(league / "incumbent").certificate.sample.played_steps == 16_000

    def propose_small_step(world, semantics, source, drift, horizon, seed):
        proposer_budgets.append(drift)
        return (
            0.9 * source
            + 0.1 * np.eye(3)[world.rewards.argmax(axis=1)] * source.any(axis=1)[:, None]
        )

    assert {
        round_number: promotion.promoted
        for round_number, promotion in run_evolution(2, proposers=[propose_small_step]).items()
    } == {2: False}
    assert len(proposer_budgets) == 5
    assert run_evolution(2) == {}


@pytest.fixture(scope="module")
def league_template(doors_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("league")
    (shutil.copytree(doors_directory / "agent", directory / "agent") / "notes.txt").write_text(
        "mine"
    )
    playalike.promote(
        directory / "agent", Doors, directory / "league", RETURN_RANGE, **SINGLE_WORKER
    )
    return directory / "league"


@pytest.fixture
def league(league_template, tmp_path):
    return shutil.copytree(league_template, tmp_path / "league")


def run_sql(script, league):
    with closing(sqlite3.connect(league / "ledger.sqlite")) as database:
        database.executescript(script)


def edit_policy(directory):
    table = pl.read_csv(directory / "policy.csv")
    table.with_columns(agent=pl.mean_horizontal("source", "agent")).write_csv(
        directory / "policy.csv"
    )


def test_league_does_not_copy_unrelated_files(league):
    assert not list(league.rglob("notes.txt"))


def test_league_rejects_modified_candidate(agent, league):
    edit_policy(agent)
    with pytest.raises(InputError, match=r"fails `playalike verify`.*policy\.csv differs"):
        playalike.promote(agent, Doors, league, RETURN_RANGE, **SINGLE_WORKER)
    assert len(playalike.Ledger(league / "ledger.sqlite").history()) == 1


@pytest.mark.parametrize(
    ("corrupt_league", "message"),
    [
        (lambda league: shutil.rmtree(league / "source"), "source is missing"),
        (lambda league: edit_policy(league / "source"), "fails `playalike verify`"),
        (lambda league: (league / "ledger.sqlite").unlink(), "is missing or empty"),
        (lambda league: (league / "ledger.sqlite").write_bytes(b""), "is missing or empty"),
        (partial(run_sql, "DELETE FROM candidates"), "has begun 1 tests, and lists 0"),
        (partial(run_sql, "DELETE FROM candidates; DELETE FROM sqlite_sequence"), "lists 0 tests"),
        (partial(run_sql, "UPDATE terms SET risk = 0.5"), "does not follow from the lifetime risk"),
        (partial(run_sql, "UPDATE outcomes SET outcome = 0"), "do not promote it"),
    ],
)
def test_promote_rejects_corrupt_league(agent, league, corrupt_league, message):
    corrupt_league(league)
    with pytest.raises(InputError, match=message):
        playalike.promote(agent, Doors, league, RETURN_RANGE, **SINGLE_WORKER)


def test_league_rejects_replaced_source_with_larger_budget(doors_directory, league, fast_config):
    playalike.improve_from_logs(
        doors_directory / "logs.csv", STYLE, drift=0.5, out=league / "source"
    )
    with pytest.raises(InputError, match="not the agent that started this league"):
        playalike.promote(league / "source", Doors, league, RETURN_RANGE, **SINGLE_WORKER)


def test_league_creates_missing_manifest(agent, league):
    """Release 0.3.0 wrote no manifest."""
    manifest = (league / "league.json").read_text()
    (league / "league.json").unlink()
    assert playalike.promote(agent, Doors, league, RETURN_RANGE, **SINGLE_WORKER).promoted
    assert (league / "league.json").read_text() == manifest
