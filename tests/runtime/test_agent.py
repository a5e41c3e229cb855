import json
import shutil
import subprocess
import sys
from collections import Counter

import pytest
from scipy import stats

import playalike
from playalike import InputError

HEADER = {"state": ["zone", "x"], "action": ["shot"], "situation": ["zone"], "visits": [1, 3, 4]}
POLICY = """\
zone,x,memory,shot,source,agent
net,1,0,drop,0.5,0.25
net,1,0,lift,0.5,0.75
net,2,0,drop,1.0,1.0
rear,1,0,smash,1.0,1.0
"""


@pytest.fixture
def format_1_directory(tmp_path):
    """An agent directory in format 1, which every later release must load."""
    (tmp_path / "agent.json").write_text(json.dumps({"format": 1} | HEADER))
    (tmp_path / "policy.csv").write_text(POLICY)
    return tmp_path


def test_act_samples_from_policy_distribution(format_1_directory):
    agent = playalike.load(format_1_directory)
    agent.reset(0)
    counts = Counter(agent.act(("net", 1)) for _ in range(10_000))
    assert stats.chisquare([counts["drop"], counts["lift"]], [2_500, 7_500]).pvalue > 0.001


def test_seed_reproduces_actions_for_every_state_representation(format_1_directory):
    agent, action_sequences = playalike.load(format_1_directory), []
    for state in (["net", "1"], ("net", 1.0), {"x": 1, "zone": "net", "unused": None}):
        agent.reset(3)
        action_sequences.append([agent.act(state) for _ in range(50)])
    assert action_sequences[0] == action_sequences[1] == action_sequences[2]
    assert agent.fallbacks == 0


def test_unseen_state_falls_back_to_situation_mean_then_overall_mean(format_1_directory):
    agent = playalike.load(format_1_directory)
    assert agent.probabilities(("net", 9)) == {"drop": 3.25 / 4, "lift": 0.75 / 4}
    assert agent.probabilities(("mid", 1)) == {"drop": 3.25 / 8, "lift": 0.75 / 8, "smash": 0.5}
    agent.act(("mid", 1))
    assert agent.fallbacks == 1


def test_act_samples_only_legal_actions(format_1_directory):
    agent = playalike.load(format_1_directory)
    assert {agent.act(("net", 1), legal=["drop", "smash"]) for _ in range(100)} == {"drop"}
    assert agent.act(("net", 2), legal=["lift"]) == "lift"
    with pytest.raises(InputError, match="no action in the support of the agent's policy"):
        agent.act(("net", 1), legal=["serve"])


@pytest.mark.parametrize("state", ["net", {"zone": "net"}, ("net", 1, 2)])
def test_act_rejects_state_with_wrong_columns(format_1_directory, state):
    with pytest.raises(InputError, match="x"):
        playalike.load(format_1_directory).act(state)


@pytest.mark.parametrize(
    ("file_name", "old_text", "new_text", "message"),
    [
        ("policy.csv", "0.25", "0.5", r"\(net, 1\), agent sums to 1\.25"),
        ("policy.csv", "0.25", "lots", "row 2"),
        ("agent.json", '"format": 1', '"format": 4', "Upgrade playalike"),
        ("agent.json", "}", "", "is corrupt"),
    ],
)
def test_load_rejects_corrupt_files(format_1_directory, file_name, old_text, new_text, message):
    (format_1_directory / file_name).write_text(
        (format_1_directory / file_name).read_text().replace(old_text, new_text)
    )
    with pytest.raises(InputError, match=message):
        playalike.load(format_1_directory)


def test_load_restores_policy_without_evidence_directory(saved_outcome, agent_directory):
    shutil.rmtree(agent_directory / "evidence")
    assert (
        playalike.load(agent_directory).table.list_labeled_rows()
        == saved_outcome[0].agent.table.list_labeled_rows()
    )


def test_load_and_act_import_no_numerical_library(format_1_directory):
    code = "import sys, playalike; playalike.load('.').act(('net', 1)); print(*sys.modules)"
    imported_modules = subprocess.check_output(
        [sys.executable, "-c", code], cwd=format_1_directory, text=True
    ).split()
    assert not {"numpy", "numba", "polars"} & set(imported_modules)
