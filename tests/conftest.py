import shutil
from pathlib import Path

import games
import numpy as np
import pytest
from cues import MAZE_STYLE, Maze
from paths import ROOT
from simulated import STYLE, Rally

import playalike
from playalike.tabular import config
from playalike.tabular.optimization.problem import Problem

SHARED_DATA = ROOT.parent / "shared" / "data"


@pytest.fixture(scope="session")
def badminton():
    """The paths of the ShuttleSet logs and of their style file."""
    logs_path = SHARED_DATA / "badminton.csv.gz"
    if not logs_path.exists():
        pytest.skip("the badminton logs are not part of the repository")
    return logs_path, SHARED_DATA / "badminton.toml"


@pytest.fixture(scope="session")
def rally():
    """A simulated `Rally` game, and 30,000 logged steps of its suboptimal players."""
    rng = np.random.default_rng(1)
    game = Rally.draw_game(rng)
    return game, game.simulate_logs(30_000, rng)


@pytest.fixture(scope="session")
def saved_outcome(rally, tmp_path_factory):
    """The `Outcome` for player 0 of the `rally` logs, and the directory in which it is saved."""
    output_directory = tmp_path_factory.mktemp("saved_outcome") / "agent"
    return playalike.improve_from_logs(rally[1], STYLE, "0", out=output_directory), output_directory


@pytest.fixture
def agent_directory(saved_outcome, tmp_path):
    """A copy of the directory of `saved_outcome`, which a test may modify."""
    return Path(shutil.copytree(saved_outcome[1], tmp_path / "agent"))


@pytest.fixture(scope="session")
def pomdps():
    """The directory of the classic .pomdp models."""
    if not (SHARED_DATA / "pomdp").exists():
        pytest.skip("the classic .pomdp files are not part of the repository")
    return SHARED_DATA / "pomdp"


@pytest.fixture(scope="session")
def maze_logs():
    """Logs of 2,000 T-maze episodes, by a source that turns uniformly at random."""
    return Maze().simulate_logs(2_000, np.random.default_rng(0))


@pytest.fixture(scope="session")
def saved_memory_outcome(maze_logs, tmp_path_factory):
    """The `Outcome` for `maze_logs`, and the directory in which it is saved."""
    output_directory = tmp_path_factory.mktemp("saved_memory_outcome") / "agent"
    return playalike.improve_from_logs(
        maze_logs, MAZE_STYLE, out=output_directory
    ), output_directory


@pytest.fixture(scope="session")
def scheduler():
    """The address of a Dask cluster on the loopback interface."""
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        yield cluster.scheduler_address


@pytest.fixture
def fast_config(monkeypatch):
    """Reduce the gradient steps and sampled paths, for tests whose subject is not the optimizer."""
    monkeypatch.setattr(
        config, "DEFAULT_CONFIG", config.TabularConfig(max_ascent_steps=40, max_ascent_paths=32)
    )
    monkeypatch.setattr(
        Problem, "choose_path_count", lambda self, budget, minimum, maximum: minimum
    )


@pytest.fixture(scope="session")
def doors_directory(tmp_path_factory):
    """A directory that holds logs.csv, recorded in `Doors`, and the agent built from it."""
    directory = tmp_path_factory.mktemp("doors")
    games.record_random_play(playalike.record(games.Doors(), directory / "logs.csv"), 300)
    playalike.improve_from_logs(directory / "logs.csv", games.STYLE, out=directory / "agent")
    return directory


@pytest.fixture
def agent(doors_directory, tmp_path):
    """A copy of the agent directory in `doors_directory`, which a test may modify."""
    return shutil.copytree(doors_directory / "agent", tmp_path / "doors")
