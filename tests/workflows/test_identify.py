import json
import shlex
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from casts import STYLE, STYLE_FILE, Population
from numpy.testing import assert_allclose
from scipy import stats
from typer.testing import CliRunner

from playalike import InputError, identify
from playalike.cli.main import app
from playalike.inference.identification.dirichlet_multinomial import (
    Concentrations,
    DirichletMultinomial,
)
from playalike.inference.identification.sessions import Sessions, Trials


@pytest.fixture(scope="module")
def identification_case():
    """A catalog, a query by two of its players, and their `Identification`."""
    population = Population(seed=0, spread=0.8)
    catalog, query = (
        population.simulate_matches(range(6), 4, 200),
        population.simulate_matches([1, 4], 1, 300),
    )
    return catalog, query, identify(catalog, STYLE, query)


def test_score_trials_matches_dirichlet_multinomial_without_held_out_session():
    rng, strengths = np.random.default_rng(0), Concentrations(population=7.0, player=11.0)
    session, session_player = np.repeat(np.arange(6), 50), np.array([0, 0, 0, 1, 1, 2])
    pair, counts = rng.integers(6, size=300), np.zeros((6, 2, 3))
    np.add.at(counts, (session, *np.divmod(pair, 3)), 1)
    model = DirichletMultinomial(Sessions(session, session_player, False), pair, np.arange(6) // 3)
    trials = Trials(np.array([1, 3]), np.array([55, 150]), np.array([30, 50]))
    for is_stranger in (False, True):
        scores = model.score_trials(trials, strengths, is_stranger)
        for row, (held_out_session, first, length) in enumerate(
            zip(*vars(trials).values(), strict=True)
        ):
            is_training_session = np.arange(6) != held_out_session
            population_counts = (
                counts[
                    session_player != session_player[held_out_session]
                    if is_stranger
                    else is_training_session
                ].sum(axis=0)
                + 0.5
            )
            population_counts = np.c_[population_counts, [0.5, 0.5]]  # plus one unobserved label
            trial_counts = np.c_[
                np.bincount(pair[first:][:length], minlength=6).reshape(2, 3), [0, 0]
            ]
            for player in range(4):
                player_counts = counts[is_training_session & (session_player == player)]
                player_counts = (
                    player_counts * 12 / (11 + player_counts.sum(axis=2, keepdims=True))
                ).sum(axis=0)
                pseudocounts = np.c_[
                    player_counts, [0, 0]
                ] + 7 * population_counts / population_counts.sum(axis=1, keepdims=True)
                concentration = pseudocounts / (1 + pseudocounts.sum(axis=1, keepdims=True) / 11)
                expected = stats.dirichlet_multinomial.logpmf(
                    trial_counts, concentration, trial_counts.sum(axis=1)
                )
                uniform_log_pmf = stats.multinomial.logpmf(
                    trial_counts, trial_counts.sum(axis=1), [0.25] * 4
                )
                expected -= uniform_log_pmf + trial_counts.sum(axis=1) * np.log(4)
                assert scores[row, player] == pytest.approx(expected.sum())


def test_identify_ranks_true_player_first_for_each_person(identification_case):
    catalog, query, identification = identification_case
    for name in ("p1", "p4"):
        suspect = identification.suspects[name]
        assert suspect.ranking[name] > 0.9
        assert list(suspect.ranking.values()) == sorted(suspect.ranking.values(), reverse=True)
        assert_allclose(suspect.beliefs.sum(axis=1), 1)
    # The query's player column only groups steps by person, and the reward is not required.
    swapped_query = query.with_columns(pl.col("player").replace({"p1": "p4", "p4": "p1"}))
    swapped_identification = identify(catalog, STYLE, swapped_query.drop("reward", "match"))
    assert swapped_identification.suspects["p4"].ranking == pytest.approx(
        identification.suspects["p1"].ranking
    )


def test_checkpoint_posterior_matches_query_prefix(identification_case):
    catalog, query, identification = identification_case
    prefix_identification = identify(
        catalog, STYLE, query.filter(player="p4").head(120).drop("player")
    )
    full_suspect = identification.suspects["p4"]
    assert_allclose(
        prefix_identification.suspects["unknown"].beliefs[-1],
        full_suspect.beliefs[full_suspect.steps == 120][0],
    )


@pytest.mark.parametrize("match_spread", [0, 0.3])
def test_probabilities_are_calibrated_including_nobody(match_spread):
    """With `match_spread` 0.3, the variation between matches equals that between players."""
    confidences, is_correct, nobody_probabilities, is_stranger = [], [], [], []
    for seed in range(6):
        population = Population(seed, spread=0.3, form=match_spread)
        catalog, query_players = (
            population.simulate_matches(range(8), 6, 200),
            [*range(8), *range(8), *range(8, 24)],
        )
        query = pl.concat(
            population.simulate_matches(query_players, 2, step_count).with_columns(
                player=pl.format("{} {}", "player", "match")
            )
            for step_count in (25, 150)
        )
        for name, suspect in identify(catalog, STYLE, query, nobody=0.5).suspects.items():
            true_player = name.split()[0] if name.split()[0] in suspect.players else None
            top_player, probability = next(iter(suspect.ranking.items()))
            confidences.append(probability)
            is_correct.append(top_player == true_player)
            nobody_probabilities.append(suspect.ranking[None])
            is_stranger.append(true_player is None)
    assert np.mean(confidences) == pytest.approx(np.mean(is_correct), abs=0.07)
    assert np.mean(nobody_probabilities) == pytest.approx(0.5, abs=0.08)
    assert np.corrcoef(nobody_probabilities, is_stranger)[0, 1] > 0.2


def test_identical_players_get_no_confident_posterior():
    population = Population(seed=0, spread=0, form=0.5)
    identification = identify(
        population.simulate_matches(range(6), 6, 200),
        STYLE,
        population.simulate_matches(range(6), 1, 1000),
    )
    assert max(max(suspect.ranking.values()) for suspect in identification.suspects.values()) < 0.5


def test_identify_detects_unknown_player_and_counts_unseen_labels(identification_case):
    query = Population(seed=1, spread=2).simulate_matches([0], 1, 400)
    query[3, "shot"] = "never seen"
    identification = identify(identification_case[0], STYLE, query)
    assert identification.suspects["p0"].ranking[None] > 0.9
    assert identification.caveats() == [
        "1 of the 400 steps of p0 have a label that the catalog lacks."
    ]


def test_one_group_per_player_is_split_into_blocks_with_caveat():
    population = Population(seed=0, spread=0.8)
    identification = identify(
        population.simulate_matches(range(4), 1, 800),
        STYLE,
        population.simulate_matches([2], 1, 300),
    )
    assert next(iter(identification.suspects["p2"].ranking)) == "p2"
    assert "blocks" in identification.caveats()[0]


def test_identify_is_invariant_to_spelling_and_row_order(identification_case):
    catalog, query, identification = identification_case
    query = query.with_columns(pl.col("shot").str.to_uppercase(), pl.col("zone").cast(float))
    shuffled = (frame.sample(fraction=1, shuffle=True, seed=0) for frame in (catalog, query))
    shuffled_identification = identify(next(shuffled), STYLE, next(shuffled).rename(str.title))
    assert shuffled_identification.suspects["p1"].ranking == pytest.approx(
        identification.suspects["p1"].ranking
    )


@pytest.mark.parametrize(
    ("corrupt_input", "message"),
    [
        (lambda catalog, query: (catalog.filter(player="p0"), query), "1 player"),
        (lambda catalog, query: (catalog.group_by("player").head(1), query), "too few steps"),
        (lambda catalog, query: (catalog, query.drop("aim")), '"aim", which columns.action'),
        (lambda catalog, query: (catalog, query.with_columns(aim=9)), "no label of aim"),
        (lambda catalog, query: (catalog, pl.concat([query, query])), "is repeated"),
    ],
)
def test_identify_rejects_invalid_input(identification_case, corrupt_input, message):
    catalog, query = corrupt_input(*identification_case[:2])
    with pytest.raises(InputError, match=message):
        identify(catalog, STYLE, query)


def test_identify_command_prints_json_and_escapes_player_names(
    identification_case, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    names = {"p1": "<script>$x$ 桃田", "p4": "_\x1b[31m"}
    for frame, path in zip(identification_case, ("logs.csv", "query.csv"), strict=False):
        frame.with_columns(pl.col("player").replace(names)).write_csv(path)
    Path("style.toml").write_text(STYLE_FILE)
    command = shlex.split("identify logs.csv --style style.toml --query query.csv")
    output = json.loads(CliRunner().invoke(app, [*command, "--json", "--out", "who"]).stdout)
    assert [(query["query"], query["ranking"][0]["player"]) for query in output["queries"]] == [
        (name, name) for name in names.values()
    ]
    assert None in [entry["player"] for entry in output["queries"][0]["ranking"]]
    page = Path("who/report.html").read_text(encoding="utf-8")
    assert (page.count("<svg"), page.count("<script")) == (2, 0)
    assert "_\\x1b[31m, 300 steps" in CliRunner().invoke(app, command).stdout


def test_identify_has_low_log_loss_on_held_out_badminton_matches(badminton):
    logs = pl.read_csv(badminton[0]).filter(pl.col("match").n_unique().over("player") >= 4)
    is_held_out = pl.col("match").str.ends_with("3")
    query = logs.filter(is_held_out).with_columns(player=pl.format("{}/{}", "player", "match"))
    identification = identify(logs.filter(~is_held_out), badminton[1], query)
    probabilities = [
        suspect.ranking[name.split("/")[0]] for name, suspect in identification.suspects.items()
    ]
    assert -np.log(probabilities).mean() < 1.55
