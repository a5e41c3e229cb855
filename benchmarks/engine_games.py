"""Gymnasium environments with binned states and scripted players, evaluated on new rollouts.

A scripted policy observes either the continuous measurements, as a person would, or only the bins
of the logged state. Drift is estimated by the held-out advantage of a bigram classifier that shares
no code with the package.
"""

from bisect import bisect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from math import log

import gymnasium
import numpy as np
import polars as pl

FIRST_EVALUATION_SEED = 10**8


@dataclass(frozen=True)
class Engine:
    """A Gymnasium environment, its behavior policy, and its logging configuration.

    Attributes:
        scripted_policy: maps the list of measurements to an action.
        bins: the bin edges of each measurement, or None for a discrete measurement.
        uses_bins: whether `scripted_policy` receives bin centers instead of measurements.
        epsilon: the probability of a uniformly random action.
        episode_count: the number of logged episodes.
        evaluation_pair_count: the number of paired clone and agent rollouts in `measure_agent`.
        observe: maps an observation to the list of measurements.
        situation: the indices of the measurements that the observer sees.
    """

    env: str
    scripted_policy: Callable
    bins: list
    uses_bins: bool
    epsilon: float
    episode_count: int
    evaluation_pair_count: int
    observe: Callable = lambda observation: [float(value) for value in observation]
    situation: tuple = (0,)
    clock: str = "step"
    horizon: int = 10

    @property
    def style(self):
        names = [f"x{index}" for index in range(len(self.bins))]
        columns = {name: name for name in ("episode", "action", "reward", "terminated")}
        contract = {"situation": [names[index] for index in self.situation], "intent": []}
        return {
            "columns": columns | {"state": names},
            "style": contract | {"clock": self.clock, "horizon": self.horizon},
            "bins": {name: edges for name, edges in zip(names, self.bins, strict=True) if edges},
        }

    def record_logs(self, seed):
        env, rng, rows = gymnasium.make(self.env), np.random.default_rng(seed), []

        def select_action(values):
            if rng.random() < self.epsilon:
                return int(rng.integers(env.action_space.n))
            return self.scripted_policy(
                list(map(_snap_to_bin, values, self.bins, strict=True))
                if self.uses_bins
                else values
            )

        for episode in range(self.episode_count):
            steps = self._play_episode(env, select_action, seed * self.episode_count + episode)
            rows += [(episode, *values, *outcome) for values, *outcome in steps]
        names = ["episode", *self.style["columns"]["state"], "action", "reward", "terminated"]
        return pl.DataFrame(rows, names, orient="row")

    def measure_agent(self, agent, seed):
        """Return the gain and drift on new rollouts, then twice the standard error of each."""
        env, players, returns, paths = (
            gymnasium.make(self.env),
            (agent.clone(), agent),
            [],
            ([], []),
        )
        first_seed = FIRST_EVALUATION_SEED + seed * self.evaluation_pair_count
        for game_seed in range(first_seed, first_seed + self.evaluation_pair_count):
            for player, player_paths in zip(players, paths, strict=True):
                player.reset(game_seed + FIRST_EVALUATION_SEED)
                steps = self._play_episode(
                    env, lambda values, player=player: int(player.act(values)), game_seed
                )
                returns.append(sum(reward for *_, reward, _ in steps))
                player_paths.append(self._observe_path(steps))
        gains = np.diff(np.reshape(returns, (-1, 2)))
        drift, drift_error = _measure_advantage(*paths)
        return gains.mean(), drift, 2 * gains.std() / len(gains) ** 0.5, 2 * drift_error

    def _play_episode(self, env, select_action, seed):
        values, steps = self.observe(env.reset(seed=seed)[0]), []
        while True:
            observation, reward, terminated, truncated, _ = env.step(
                action := select_action(values)
            )
            steps.append((values, action, float(reward), bool(terminated)))
            if terminated or truncated:
                return steps
            values = self.observe(observation)

    def _observe_path(self, steps):
        path = [
            tuple(_snap_to_bin(values[i], self.bins[i]) for i in self.situation)
            for values, *_ in steps
        ]
        if self.clock == "event":
            path = path[:1] + [new for old, new in pairwise(path) if new != old]
        return (path + ["end"] * steps[-1][-1])[: self.horizon + 1]


def _snap_to_bin(value, edges):
    """Return the center of the bin that contains `value`, or `value` if there are no `edges`."""
    if not edges:
        return value
    width = (edges[-1] - edges[0]) / max(1, len(edges) - 1) or 1
    limits, index = [edges[0] - width, *edges, edges[-1] + width], bisect(edges, value)
    return (limits[index] + limits[index + 1]) / 2


def _measure_advantage(clone_paths, agent_paths):
    """Return the classifier's advantage and its standard error.

    The classifier is a likelihood ratio of smoothed bigram models, cross-fitted on two folds. Its
    expected advantage is a lower bound on the total variation.
    """
    differences = []
    for training_fold, test_fold in ((0, 1), (1, 0)):
        bigrams = [
            Counter(pair for path in paths[training_fold::2] for pair in pairwise(path))
            for paths in (clone_paths, agent_paths)
        ]
        contexts = [Counter(first for first, _ in counts.elements()) for counts in bigrams]
        log_ratios = Counter()
        for pair, count in (bigrams[0] + bigrams[1]).items():
            prior = 50 * count / (contexts[0][pair[0]] + contexts[1][pair[0]])
            clone, agent = (
                (bigrams[side][pair] + prior) / (contexts[side][pair[0]] + 50) for side in (0, 1)
            )
            log_ratios[pair] = log(agent / clone)
        for pair in zip(clone_paths[test_fold::2], agent_paths[test_fold::2], strict=True):
            clone, agent = (
                sum(log_ratios[bigram] for bigram in pairwise(path)) > 0 for path in pair
            )
            differences.append(agent - clone)
    return float(np.mean(differences)), float(np.std(differences) / len(differences) ** 0.5)


def balance_pole(values):
    _, _, angle, angular_velocity = values
    return int(angle + 0.15 * angular_velocity > 0)


def rock_car(values):
    return 2 if values[1] > 0 else 0


def swing_acrobot(values):
    return 2 if values[3] - values[2] / 2 > 0 else 0


def land_lander(values):
    x, y, velocity_x, velocity_y, angle, angular_velocity, has_contact = values
    angle_error = float(np.clip(0.5 * x + velocity_x, -0.4, 0.4)) - angle - angular_velocity
    descent_error = -0.1 - 0.3 * max(y, 0) - velocity_y
    if has_contact:
        return 0
    if descent_error > abs(angle_error) / 2:
        return 2
    return 0 if abs(angle_error) < 0.08 else 1 if angle_error > 0 else 3


def cross_lake(values):
    return (0, 3, 3, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 1, 0)[4 * values[0] + values[1]]


def drive_taxi(values):
    row, column, target, is_aboard = values
    target_row, target_column = _TAXI_STANDS[target]
    if column != target_column:
        return (2 if column < target_column else 3) if row == 2 else int(row > 2)
    return int(row > target_row) if row != target_row else 4 + is_aboard


def observe_taxi(observation):
    position, passenger, destination = np.unravel_index(observation, (25, 5, 4))
    return [
        *divmod(int(position), 5),
        int(destination if passenger == 4 else passenger),
        int(passenger == 4),
    ]


def play_blackjack(values):
    return int(values[0] < 19)


def observe_acrobot(observation):
    return [float(observation[index]) for index in (1, 3, 4, 5)]


def observe_lander(observation):
    return [*map(float, observation[:6]), int(observation[6] or observation[7])]


_TAXI_STANDS = ((0, 0), (0, 4), (4, 0), (4, 3))
_POLE_BINS = [[-0.3, 0.3], [-0.4, 0.4], [-0.06, 0, 0.06], [-0.5, 0, 0.5]]
_CAR_BINS = [[-0.9, -0.6, -0.3, 0.1], [-0.02, 0, 0.02]]
_ACROBOT_BINS = [[-0.4, 0.4], [0.0], [-1, 0, 1], [-2, 0, 2]]
_LANDER_BINS = [
    [-0.15, 0.15],
    [0.2, 0.6, 1],
    [-0.15, 0, 0.15],
    [-0.4, -0.25, -0.1],
    [-0.1, 0, 0.1],
    [-0.1, 0, 0.1],
    None,
]
GAMES = {
    "CartPole, measurements": Engine(
        "CartPole-v1", balance_pole, _POLE_BINS, False, 0.5, 1000, 4000
    ),
    "CartPole, bins": Engine("CartPole-v1", balance_pole, _POLE_BINS, True, 0.5, 1000, 4000),
    "MountainCar, bins": Engine(
        "MountainCar-v0", rock_car, _CAR_BINS, True, 0.3, 600, 3000, clock="event"
    ),
    "Acrobot, bins": Engine(
        "Acrobot-v1",
        swing_acrobot,
        _ACROBOT_BINS,
        True,
        0.4,
        600,
        1500,
        observe_acrobot,
        clock="event",
    ),
    "LunarLander, measurements": Engine(
        "LunarLander-v3",
        land_lander,
        _LANDER_BINS,
        False,
        0.15,
        300,
        1000,
        observe_lander,
        (0, 1),
        "event",
    ),
    "LunarLander, bins": Engine(
        "LunarLander-v3",
        land_lander,
        _LANDER_BINS,
        True,
        0.3,
        500,
        1000,
        observe_lander,
        (0, 1),
        "event",
    ),
    "FrozenLake": Engine(
        "FrozenLake-v1",
        cross_lake,
        [None] * 2,
        True,
        0.3,
        2000,
        8000,
        lambda position: list(divmod(position, 4)),
    ),
    "Taxi": Engine(
        "Taxi-v4", drive_taxi, [None] * 4, True, 0.2, 2000, 10_000, observe_taxi, (1, 3), "event"
    ),
    "Blackjack": Engine(
        "Blackjack-v1",
        play_blackjack,
        [[12, 15, 17, 19], [4, 7], None],
        True,
        0.3,
        20_000,
        40_000,
        list,
        (1,),
    ),
}
