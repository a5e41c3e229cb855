import json
import random
import shutil
import subprocess

import gymnasium
import numpy as np
import polars as pl
import pytest
from cues import MAZE_STYLE
from games import Doors
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from paths import ROOT, STORED

import playalike
from playalike.core.labels import Labels
from playalike.data.table import read_table
from playalike.runtime.agent import derive_agent_seed
from playalike.runtime.policy_table import PolicyTable


class CounterEnv(gymnasium.Env):
    """Counts its steps. An episode terminates if `length` is even, and is truncated if odd."""

    observation_space = spaces.Dict(count=spaces.Discrete(9), ball=spaces.Box(0, 9, (2,)))
    action_space = spaces.Discrete(100)

    def __init__(self, length=2):
        self.length = length

    def build_observation(self):
        return {"count": self.count, "ball": np.float32([self.length, 0.1])}

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.build_observation(), {}

    def step(self, action):
        self.count += 1
        is_last_step = self.count == self.length
        return (
            self.build_observation(),
            float(action),
            is_last_step and not self.length % 2,
            is_last_step and self.length % 2 == 1,
            {},
        )


def make_uniform_agent(states, actions, columns=("observation",)):
    """Return an agent with the uniform policy over `actions` in each of `states`."""
    labels = Labels(columns, tuple(states)), Labels(tuple("abc"[: len(actions[0])]), tuple(actions))
    uniform_policy = np.full((len(states), len(actions)), 1 / len(actions))
    return playalike.Agent(
        PolicyTable.from_arrays(*labels, None, uniform_policy > 0, uniform_policy, uniform_policy),
        (),
        [1] * len(states),
    )


@pytest.mark.parametrize("mode", AutoresetMode)
def test_record_omits_transitions_across_resets(mode, tmp_path):
    vector_env = SyncVectorEnv(
        [lambda length=length: CounterEnv(length) for length in (1, 2, 3)], autoreset_mode=mode
    )
    env, step_count = playalike.record(vector_env, tmp_path / "logs.csv"), 0
    observations = env.reset()[0]
    for _ in range(12):
        # The action echoes the observation, which exposes a row that mixes two steps.
        observations, rewards, terminated, truncated, _ = env.step(observations["count"] + 10)
        step_count += np.count_nonzero(rewards)
        if mode == AutoresetMode.DISABLED and (terminated | truncated).any():
            observations = env.reset(options={"reset_mask": terminated | truncated})[0]
    env.close()
    logs = pl.read_csv(tmp_path / "logs.csv")
    assert len(logs) == step_count
    for step, count, action, reward, length, terminated, truncated in logs[
        ["step", "count", "action", "reward", "ball_0", "terminated", "truncated"]
    ].rows():
        assert step == count == action - 10 == reward - 10
        assert (terminated, truncated) == (step == 1 and length == 2, step + 1 == length != 2)


def test_record_appends_and_marks_interrupted_episodes_truncated(tmp_path):
    for player in ("=1+1", "b"):
        env = playalike.record(CounterEnv(4), tmp_path / "logs.csv", player)
        for _ in range(2):
            env.reset()
            env.step(1)
        env.close()
    logs = pl.read_csv(tmp_path / "logs.csv")
    assert logs["episode", "truncated"].rows() == [(episode, True) for episode in range(4)]
    assert logs["player"][0] == "'=1+1"
    assert read_table(tmp_path / "logs.csv").get_column("player").labels.to_list() == ["=1+1", "b"]


def test_record_rejects_file_with_other_columns_without_writing(tmp_path):
    (path := tmp_path / "logs.csv").write_text("episode,x\n1,2\n")
    env = playalike.record(CounterEnv(1), path)
    env.reset()
    with pytest.raises(ValueError, match="has the columns episode, x"):
        env.step(0)
    assert path.read_text() == "episode,x\n1,2\n"


@pytest.mark.filterwarnings("ignore")
def test_read_minari_matches_recording(tmp_path, monkeypatch):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    collector = minari.DataCollector(gymnasium.make("Blackjack-v1"))
    env = playalike.record(collector, tmp_path / "logs.csv")
    for seed in range(10):
        env.reset(seed=seed)
        while not env.step(seed % 2)[2]:
            pass
    dataset = collector.create_dataset("cards-v0")
    recorded = pl.read_csv(tmp_path / "logs.csv").drop("player")
    assert playalike.read_minari(dataset).equals(recorded)
    assert len(read_table(tmp_path / "cards-v0")) == len(recorded)
    assert playalike.read_minari(dataset, lambda observation: {"sum": observation[0]})[
        "sum"
    ].equals(recorded["observation_0"])


@pytest.mark.parametrize(
    ("space", "labels", "expected"),
    [
        (spaces.Discrete(3, start=-1), ("-1",), -1),
        (spaces.MultiDiscrete([2, 3]), ("1", "2"), [1, 2]),
        (spaces.Box(-1, 1, (1,)), ("0.5",), [0.5]),
        (spaces.Dict(a=spaces.Discrete(2), b=spaces.Text(4)), ("1", "up"), {"a": 1, "b": "up"}),
    ],
)
def test_seat_decodes_labels_into_action_space(space, labels, expected):
    env = Doors()
    env.action_space = space
    np.testing.assert_equal(
        playalike.Seat(make_uniform_agent([("0",)], [labels]), env).act(0), expected
    )


def test_seat_requires_index_order_of_named_actions():
    agent = make_uniform_agent([("0",)], [("left",)])
    assert playalike.Seat(agent, Doors(), actions=["up", "Left", "right"]).act(0) == 11
    for names in (None, ["up", "down"]):
        with pytest.raises(ValueError, match='action "left" is not in'):
            playalike.Seat(agent, Doors(), actions=names)


def test_predict_ignores_deterministic():
    seat = playalike.Seat(make_uniform_agent([("0",)], [("10",), ("11",)]), Doors())
    actions, _ = seat.predict(np.zeros(200, int), deterministic=True)
    assert 60 < (actions == 10).sum() < 140
    assert seat.predict(0)[0] in (10, 11)


def test_predict_keeps_memory_per_environment(saved_memory_outcome, maze_logs):
    state_columns, episodes = (
        MAZE_STYLE["columns"]["state"],
        maze_logs.filter(pl.len().over("episode") == pl.len().over("episode").max()).partition_by(
            "episode"
        )[:30],
    )
    states, agent, env = (
        [episode[state_columns].to_dicts() for episode in episodes],
        playalike.load(saved_memory_outcome[1]),
        Doors(),
    )
    action_names = agent.table.actions.list_values()
    seat, memory = (
        playalike.Seat(
            agent, env, observe=lambda env_index: states[env_index][step], actions=action_names
        ),
        None,
    )
    for step in range(len(states[0])):
        env_actions, memory = seat.predict(np.arange(30), memory, np.full(30, step == 0))
    for episode, env_action in zip(states, env_actions, strict=True):
        agent.reset()
        assert [agent.act(state) for state in episode][-1] == action_names[env_action - 10]
    assert len(set(env_actions)) == 2


def test_stable_baselines_evaluate_policy_accepts_seat():
    evaluation = pytest.importorskip("stable_baselines3.common.evaluation")
    seat = playalike.Seat(make_uniform_agent([("0",)], [("10",)]), Doors())
    assert evaluation.evaluate_policy(seat, Doors(), 200, warn=False)[0] == pytest.approx(
        2.27, abs=0.3
    )


def test_pettingzoo_seat_applies_action_mask():
    from pettingzoo.test.example_envs import generated_agents_env_action_mask_obs_v0 as masked

    env = masked.env()
    env.reset(seed=0)
    env.unwrapped.possible_agents = [name := env.agent_selection]
    agent = make_uniform_agent(
        [("0",)], [(str(action),) for action in range(env.action_space(name).n)]
    )
    seat, observation = (
        playalike.Seat(agent, env, name, lambda _: {"observation": 0}),
        env.observe(name),
    )
    sampled_actions = {seat.act(observation) for _ in range(500)}
    assert sampled_actions == set(np.flatnonzero(observation["action_mask"]))
    with pytest.raises(ValueError, match="name is 'nobody'"):
        playalike.Seat(agent, env, "nobody")


@pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed")
@pytest.mark.parametrize("version", [2, 3])
def test_exported_agent_in_javascript_matches_act(version, tmp_path):
    agent, rng = playalike.load(STORED / f"folder-{version}"), random.Random(1)
    agent.export(tmp_path / "export.json")
    states, actions, calls = agent.table.states, agent.table.actions, []
    for _ in range(2000):
        state = states.get_row_dict(rng.randrange(len(states))) | {
            column: rng.uniform(-1, 2) for column in agent.bins
        }
        state |= {states.columns[-1]: "unheard of"} if rng.random() < 0.1 else {}
        legal = [rng.randrange(len(actions))] if rng.random() < 0.2 else None
        calls.append((state, legal))
    agent.reset(5)
    expected = [
        [
            list(actions.extract_values(agent.act(state, legal and [actions.rows[legal[0]]]))),
            agent.memory,
            agent.fallbacks,
        ]
        for state, legal in calls
    ]
    rng.seed(derive_agent_seed(5))
    script = f"""
        import {{ readFileSync }} from "node:fs";
        import {{ Agent }} from "{(ROOT / "examples/agent.mjs").as_uri()}";
        const [file, calls, uniformDraws] = JSON.parse(readFileSync(0));
        const agent = new Agent(file, () => uniformDraws.shift());
        const results = calls.map((call) => [agent.act(...call), agent.memory, agent.fallbacks]);
        console.log(JSON.stringify(results));
    """
    script_input = [
        json.loads((tmp_path / "export.json").read_text()),
        calls,
        [rng.random() for _ in calls],
    ]
    command = ["node", "--input-type=module", "--eval", script]
    assert (
        json.loads(subprocess.check_output(command, input=json.dumps(script_input), text=True))
        == expected
    )
