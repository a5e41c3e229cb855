"""Small Gymnasium environments whose true values are known."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

import playalike

STYLE = {
    "columns": {
        "player": "player",
        "episode": "episode",
        "step": "step",
        "state": ["observation"],
        "action": ["action"],
        "reward": "reward",
        "terminated": "terminated",
    },
    "style": {"situation": ["observation"], "intent": [], "horizon": 4, "memory": 0},
}


class Doors(gymnasium.Env):
    """An episode of `length` steps through 3 uniformly random rooms, each with doors 10 to 12.

    The correct door is 10 + room. The reward is 1 with probability 0.4, plus `edge` for the correct
    door. With probability `pull`, the correct door leads to room 0, which causes observable drift.
    If `length` exceeds 4, `pull` applies only after the first 4 steps, the horizon of `STYLE`.
    """

    observation_space, action_space = Discrete(3), Discrete(3, start=10)

    def __init__(self, edge=0.5, pull=0.0, length=4):
        self.edge, self.pull, self.length = edge, pull, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room, self.steps_left = int(self.np_random.integers(3)), self.length
        return self.room, {}

    def step(self, action):
        is_correct, (reward_draw, pull_draw, room_draw) = (
            action - 10 == self.room,
            self.np_random.random(3),
        )
        is_pulled = (
            is_correct
            and pull_draw < self.pull
            and (self.length == 4 or self.length - self.steps_left >= 4)
        )
        self.room, self.steps_left = int(3 * room_draw) * (not is_pulled), self.steps_left - 1
        return (
            self.room,
            float(reward_draw < 0.4 + self.edge * is_correct),
            not self.steps_left,
            False,
            {},
        )


def record_random_play(env, episode_count):
    """Run a uniformly random policy in `env`, a recording wrapper of `Doors`, and close it."""
    rng = np.random.default_rng(0)
    for seed in range(episode_count):
        env.reset(seed=seed)
        while not any(env.step(10 + int(rng.integers(3)))[2:4]):
            pass
    env.close()


def compute_true_gain(agent_directory):
    """Return the saved agent's exact gain in `Doors()`: 4 steps, an edge of 0.5, and 3 rooms."""
    table = playalike.load(agent_directory).table
    rows = table.list_labeled_rows()
    return (
        4
        * 0.5
        * sum(
            agent_probability - source_probability
            for ((room,), _, (door,)), (source_probability, agent_probability) in rows
            if int(door) - 10 == int(room)
        )
        / 3
    )


class Ledge(gymnasium.Env):
    """A one-dimensional control task that terminates when the position exceeds 13.

    The reward peaks at position 10. It depends on the position before the action, so an action
    affects the reward one step later.
    """

    observation_space, action_space = Box(-100, 100, (1,)), Box(-1, 3, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(6, 12)
        return np.float32([self.position]), {}

    def step(self, action):
        reward = 400 - 100 * abs(self.position - 10)
        self.position += float(action[0]) - 1
        return np.float32([self.position]), reward, self.position > 13, False, {}


def make_ledge_env():
    return gymnasium.wrappers.TimeLimit(Ledge(), 10)
