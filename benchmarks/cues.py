"""Simulated logs whose state is Markov, and logs whose outcomes depend on the history."""

import numpy as np
import polars as pl
from simulated import sample_rows

COLUMNS = {"player": "player", "episode": "episode", "state": ["seen"], "action": ["move"]}
COLUMNS |= {"reward": "reward", "terminated": "over"}
STYLE = {"columns": COLUMNS, "style": {"situation": [], "intent": ["move"], "horizon": 10}}
MAZE_STYLE = {
    "columns": COLUMNS | {"state": ["place", "sign"]},
    "style": {"situation": ["place"], "intent": ["move"]},
}


class Maze:
    """A T-maze: a sign at the start indicates the rewarded turn, and the corridor has no cue.

    `lengths` is the inclusive range of the corridor's length. `reliability` is the probability that
    the sign is correct.
    """

    def __init__(self, lengths=(3, 8), reliability=1.0):
        self.lengths, self.reliability = lengths, reliability

    def run_episode(self, select_action, rng):
        """Return the rows of one episode. `select_action` maps a state (place, sign) to a move."""
        sign = str(rng.choice(["left", "right"]))
        goal = sign if rng.random() < self.reliability else {"left": "right", "right": "left"}[sign]
        corridor = [("corridor", "none")] * rng.integers(*self.lengths, endpoint=True)
        rows = [
            (*state, select_action(state), 0, False, goal) for state in [("start", sign), *corridor]
        ]
        move = select_action(("junction", "none"))
        return [*rows, ("junction", "none", move, int(move == goal), True, goal)]

    def simulate_logs(self, episode_count, rng):
        """Return logs of a source that turns at random. The column `goal` is the rewarded side."""

        def select_action(state):
            return str(rng.choice(["left", "right"])) if state[0] == "junction" else "ahead"

        rows = [
            ("mouse", episode, *row)
            for episode in range(episode_count)
            for row in self.run_episode(select_action, rng)
        ]
        column_names = ["player", "episode", "place", "sign", "move", "reward", "over", "goal"]
        return pl.DataFrame(rows, column_names, orient="row")

    def measure_returns(self, agent, episode_count, rng):
        """Return the (episode_count,) returns of `agent` in new episodes."""
        rewards = []
        for _ in range(episode_count):
            agent.reset(int(rng.integers(2**32)))
            rewards.append(self.run_episode(agent.act, rng)[-1][3])
        return np.array(rewards)


def simulate_markov_logs(rng, step_count=None, state_count=None, cue=None):
    """Return logs of a random MDP whose players differ in behavior policy and in skill.

    The MDPs vary in size, sparsity, self-loop probability, termination and truncation. `step_count`
    (approximate) and `state_count` are drawn log-uniformly if they are None. `cue` is (lag,
    channel, strength), and breaks the Markov property: with probability `strength`, the parity of
    the state `lag` steps earlier determines the channel, which is "action", "next state" or
    "reward".
    """
    step_count = step_count or int(np.exp(rng.uniform(np.log(300), np.log(20_000))))
    state_count = state_count or int(np.exp(rng.uniform(np.log(3), np.log(300))))
    action_count, player_count, successor_count = (
        rng.integers(2, 6),
        rng.integers(1, 9),
        min(state_count, rng.integers(2, 9)),
    )
    successors = np.array(
        [
            rng.choice(state_count, successor_count, replace=False)
            for _ in range(state_count * action_count)
        ]
    )
    successors = successors.reshape(state_count, action_count, successor_count)
    concentration, self_loop_probability = (
        rng.choice([0.3, 1, 3]),
        rng.choice([0, 0, 0.5, 0.9]) * (cue is None),
    )
    transitions = rng.dirichlet(
        np.full(successor_count, concentration), (player_count, state_count, action_count)
    )
    policies = rng.dirichlet(np.full(action_count, concentration), (player_count, state_count))
    reward_probability = rng.beta(
        rng.choice([0.1, 1]), 1, (player_count, state_count, action_count)
    )
    is_noisy, mean_length = (
        rng.random() < 0.3,
        rng.choice([30, 100, 400] if cue else [2, 5, 20, 100, 1_000]),
    )
    termination_probability = (
        rng.exponential(1 / mean_length, state_count).clip(max=0.9)
        * (rng.random() < 0.6)
        * (cue is None)
    )
    time_limit = 1 + rng.geometric(
        1 / mean_length,
        max(1, round(step_count / mean_length * (2 if termination_probability.any() else 1))),
    )
    if rng.random() < 0.3:
        time_limit[:] = mean_length
    episode = np.arange(len(time_limit))
    episode_player = rng.choice(
        player_count, len(time_limit), p=rng.dirichlet(np.full(player_count, 2))
    )
    state_history, columns = [rng.integers(state_count, size=len(time_limit))], []
    while len(episode):
        player, state, active_count = (
            episode_player[episode],
            state_history[-1][episode],
            len(episode),
        )
        parity, is_cued = (
            np.zeros(active_count, int),
            dict.fromkeys(("action", "next state", "reward"), False),
        )
        if cue and len(state_history) > cue[0]:
            parity, is_cued[cue[1]] = (
                state_history[-1 - cue[0]][episode] % 2,
                rng.random(active_count) < cue[2],
            )
        action = np.where(is_cued["action"], parity, sample_rows(policies[player, state], rng))
        successor_index = np.where(
            is_cued["next state"], parity, sample_rows(transitions[player, state, action], rng)
        )
        next_state = np.where(
            rng.random(active_count) < self_loop_probability,
            state,
            successors[state, action, successor_index],
        )
        is_rewarded = rng.random(active_count) < reward_probability[player, state, action]
        reward = np.where(is_cued["reward"], action % 2 == parity, is_rewarded)
        is_terminated = rng.random(active_count) < termination_probability[next_state]
        columns.append(
            [
                player,
                episode,
                state,
                action,
                reward + is_noisy * rng.normal(size=active_count) / 3,
                is_terminated,
            ]
        )
        state_history.append(np.zeros(len(time_limit), int))
        state_history[-1][episode] = next_state
        del state_history[: -2 - (cue[0] if cue else 0)]
        episode = episode[~is_terminated & (len(columns) < time_limit[episode])]
    column_names = ["player", "episode", "seen", "move", "reward", "over"]
    return pl.DataFrame(
        dict(zip(column_names, map(np.concatenate, zip(*columns, strict=True)), strict=True))
    )
