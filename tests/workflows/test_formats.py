"""Stored formats: each file's keys are fixed, and the files of release 0.3.0 still open.

`stored/keys.json` lists the key paths of every file. A change to it needs a new format number and
a migration, unless it only adds a key that readers may ignore.
"""

import json
import shutil
from functools import partial

import numpy as np
import pytest
from cues import MAZE_STYLE
from games import Doors, make_ledge_env
from paths import STORED
from simulated import STYLE
from typer.testing import CliRunner

import playalike
from playalike import slalom
from playalike.cli.main import app
from playalike.core.storage.npz import read_arrays
from playalike.planning.td import model

EXPECTED_KEYS = json.loads((STORED / "keys.json").read_text())
# The values that release 0.3.0 computed from the files that it wrote.
EXPECTED_VALUES = json.loads((STORED / "expected.json").read_text())
# The keys of these JSON objects are user-defined labels or numbers, and not part of the schema.
LABEL_MAPS = {
    "adjusted_gain",
    "bins",
    "where",
    "nodes",
    "memory_after",
    "state",
    "action",
    "best_action",
}


def list_key_paths(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in list_key_paths(item, path)} or {path}
    if isinstance(value, dict) and (
        "actions" in value or path.rpartition(".")[2] not in LABEL_MAPS
    ):
        return {
            key
            for name, item in value.items()
            for key in list_key_paths(item, f"{path}.{name}".lstrip("."))
        }
    return {path}


def read_keys(path):
    if path.suffix == ".json":
        return sorted(list_key_paths(json.loads(path.read_text())))
    with np.load(path) as arrays:
        fields = [f"{name}.{field}" for name in arrays for field in arrays[name].dtype.names or ()]
        return sorted({*(name.rstrip("0123456789") for name in arrays), *fields})


@pytest.fixture(scope="module")
def written_files(saved_memory_outcome, maze_logs, doors_directory, rally, tmp_path_factory):
    """One file of each kind, by its name in keys.json."""
    directory, agent_directory = tmp_path_factory.mktemp("formats"), saved_memory_outcome[1]
    saved_memory_outcome[0].agent.export(directory / "export.json")
    playalike.diagnose(maze_logs, MAZE_STYLE, out=directory / "diagnosis")
    playalike.identify(rally[1], STYLE, rally[1].head(200), out=directory / "identification")
    playalike.Archive(directory / "case.db").add("monday", rally[1].head(200), STYLE)
    history = CliRunner().invoke(app, ["archive", "history", str(directory / "case.db"), "--json"])
    (directory / "history.json").write_text(history.stdout)
    candidate = shutil.copytree(doors_directory / "agent", directory / "candidate")
    playalike.promote(candidate, Doors, league := directory / "league", (0, 4), workers=1)
    playalike.SkillAgent.load(STORED / "skills-1.npz", slalom.GAME, slalom.WEAVER).save(
        directory / "skills.npz"
    )
    playalike.TDMTP.load(STORED / "td-checkpoint-1.npz", make_ledge_env()).save(
        directory / "td.npz"
    )
    names = ("agent.json", "evidence/labels.json", "evidence/whole.npz", "evidence/fold-1.npz")
    paths = [
        *(agent_directory / name for name in names),
        *directory.glob("*.[jn]*"),
        *directory.glob("[di]*/*.json"),
    ]
    paths += [
        league / "league.json",
        league / "incumbent/certificate.json",
        *league.glob("incumbent/evidence/audits/*/1.npz"),
    ]
    return {path.name: path for path in paths}


@pytest.mark.parametrize("name", EXPECTED_KEYS)
def test_written_file_has_expected_keys(written_files, name):
    assert written_files.keys() == EXPECTED_KEYS.keys()
    assert read_keys(written_files[name]) == EXPECTED_KEYS[name]


def test_skills_of_format_1_return_expected_controls():
    agent = playalike.SkillAgent.load(STORED / "skills-1.npz", slalom.GAME, slalom.WEAVER)
    for seed, control in enumerate(EXPECTED_VALUES["skills"]["controls"]):
        agent.reset(seed)
        assert agent.act(EXPECTED_VALUES["skills"]["state"]) == pytest.approx(control)


def test_td_checkpoint_of_format_1_predicts_expected_values_and_resumes():
    agent = playalike.TDMTP.load(STORED / "td-checkpoint-1.npz", make_ledge_env())
    assert (agent.played, agent.returns) == (
        EXPECTED_VALUES["td"]["played"],
        EXPECTED_VALUES["td"]["returns"],
    )
    networks, actions = agent._learner.networks, np.float32([[[-1]] * 3, [[1]] * 3])
    rewards, last_state = model.run_rollout(networks, np.float32([0.5]), actions, 0.97)
    values = rewards + model.compute_terminal_value(networks, *last_state)
    assert values.tolist() == pytest.approx(EXPECTED_VALUES["td"]["values"], rel=1e-3)
    agent.train(50)
    assert agent.played >= 50


def test_export_reproduces_format_1_file(tmp_path):
    playalike.load(STORED / "folder-3").export(
        path := shutil.copy(STORED / "export-1.json", tmp_path)
    )
    parse_json = partial(json.loads, parse_float=lambda text: round(float(text), 12))
    assert parse_json((tmp_path / path).read_text()) == parse_json(
        (STORED / "export-1.json").read_text()
    )


def test_evolve_rollouts_of_format_1_are_readable():
    steps = read_arrays(STORED / "play-1.npz", 1)["steps"]
    assert (steps.shape, len(np.unique(steps[:, 0]))) == ((200, 5), 50)
