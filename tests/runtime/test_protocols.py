"""The contract of `RuntimeAgent`, for the tabular agent and for one that has no table."""

import copy
import random
from collections import Counter

import pytest
from games import Doors

import playalike
from playalike.core.labels import Labels
from playalike.runtime.engines.game import Game
from playalike.workflows.auditing.paired_rollouts import PairedRollouts


class CountingAgent:
    """Prefers the door of its room. Its memory counts the steps."""

    action_schema = Labels(("action",), (("10",), ("11",), ("12",)))
    memory, fallbacks, obeys_masks = 0, 0, False

    def reset(self, seed=None):
        self.memory, self.rng = 0, random.Random(seed)

    def probabilities(self, state, legal=None):
        actions = legal or self.action_schema.list_values()
        weights = {action: 1 + 5 * (int(action) - 10 == state["observation"]) for action in actions}
        return {action: weight / sum(weights.values()) for action, weight in weights.items()}

    def act(self, state, legal=None):
        self.memory += 1
        return self.rng.choices(*zip(*self.probabilities(state, legal).items(), strict=True))[0]


@pytest.fixture(params=["tabular", "counting"])
def runtime_agent(request, doors_directory):
    return (
        playalike.load(doors_directory / "agent") if request.param == "tabular" else CountingAgent()
    )


@pytest.mark.parametrize("legal", [None, ["10", "12"]])
def test_act_samples_from_probabilities(runtime_agent, legal):
    runtime_agent.reset(0)
    expected = runtime_agent.probabilities({"observation": 2}, legal)
    counts = Counter(runtime_agent.act({"observation": 2}, legal) for _ in range(4000))
    assert {action: counts[action] / 4000 for action in expected} == pytest.approx(
        expected, abs=0.03
    )
    assert set(counts) <= set(legal or runtime_agent.action_schema.list_values())


def test_copies_play_alike_in_paired_rollouts(runtime_agent):
    rollouts = PairedRollouts(Game(Doors), [runtime_agent, copy.copy(runtime_agent)])
    returns = rollouts.play_seeds(range(300)).returns
    assert returns[:, 0].tolist() == returns[:, 1].tolist()
    assert returns.mean() > 2.5  # Uniform play earns 2.27.
