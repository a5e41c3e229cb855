import polars as pl
import pytest
from bandits import BANDIT_STYLE, simulate_bandit
from simulated import STYLE

import playalike
from playalike.workflows import roster
from playalike.workflows.roster import build_directory_name

PLAYER_NAMES = {0: "../x", 1: "=1+1", 2: "outlaw"}


@pytest.fixture(scope="module")
def logs(rally):
    """Logs of three players, one of whom has no legal steps."""
    subset = rally[1].filter(pl.col("player") < 3, pl.col("episode") < 40)
    legal = pl.when(pl.col("player") == 2).then(pl.lit("none")).otherwise(pl.lit(""))
    subset = subset.filter(
        (pl.col("player") != 2) | (pl.col("group") == 2) & (pl.col("episode") == 0)
    )
    return subset.with_columns(player=pl.col("player").replace_strict(PLAYER_NAMES), legal=legal)


def read_files(agent_directory):
    return {
        path.relative_to(agent_directory): path.read_bytes()
        for path in agent_directory.rglob("*")
        if path.is_file()
    }


def test_roster_is_identical_on_cluster_and_isolates_failed_player(logs, scheduler, tmp_path):
    style = STYLE | {"columns": STYLE["columns"] | {"legal": "legal"}}
    members = playalike.improve_roster(logs, style, tmp_path / "here", workers=1)
    playalike.improve_roster(logs, style, tmp_path / "there", scheduler=scheduler)
    assert read_files(tmp_path / "here") == read_files(tmp_path / "there")
    assert [(member.player, member.error is None) for member in members] == [
        ("../x", True),
        ("=1+1", True),
        ("outlaw", False),
    ]
    roster_table = pl.read_csv(tmp_path / "here/roster.csv")
    assert roster_table["player"].to_list() == ["../x", "'=1+1", "outlaw"]
    assert "too few usable steps" in roster_table["reason"][2]
    assert members[0].folder.parent == tmp_path / "here"
    assert playalike.verify(members[0].folder, logs)


def test_interrupted_roster_lists_completed_players_and_resumes(tmp_path, monkeypatch, fast_config):
    logs = simulate_bandit(900).with_columns(player=pl.col("episode") % 3)
    style = BANDIT_STYLE | {"columns": BANDIT_STYLE["columns"] | {"player": "player"}}
    built_players, build_files = [], roster._build_files

    def interrupt_third_build(job, player):
        built_players.append(player)
        if built_players == [0, 1, 2]:
            raise KeyboardInterrupt
        return build_files(job, player)

    monkeypatch.setattr(roster, "_build_files", interrupt_third_build)
    with pytest.raises(KeyboardInterrupt):
        playalike.improve_roster(logs, style, tmp_path, workers=1)
    assert pl.read_csv(tmp_path / "roster.csv")["verdict"].to_list() == [
        "improved",
        "improved",
        "pending",
    ]
    assert all(
        member.certificate for member in playalike.improve_roster(logs, style, tmp_path, workers=1)
    )
    assert built_players[3:] == [2]
    for other_logs, drift in ((logs, 0.1), (logs.with_columns(-pl.col("reward")), 0.1)):
        playalike.improve_roster(other_logs, style, tmp_path, drift, players=["1"], workers=1)
    assert built_players[4:] == [1, 1]


def test_directory_names_are_portable_and_distinct():
    names = ["red", "Red", "RED", "../x", "..", "", "con", "a/b", "a b", "a-b", "é", "x" * 300]
    directory_names = [build_directory_name(name) for name in names]
    assert len({name.lower() for name in directory_names}) == len(names)
    assert directory_names[0] == "red"
    assert not any(
        set(name) & set("/\\ ") or name[0] == "." or len(name) > 60 for name in directory_names
    )
