"""Small POMDPs in which an agent's gain and drift can be computed exactly.

The agent is queried only through its public methods. The true state includes the variables that the
logs omit: a step counter, a deferred penalty, a hidden mode, or the acting player.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import sparse, special
from scipy.sparse import linalg
from simulated import sample_rows

import playalike

HORIZON = 10
AIM_COUNT = 2
COLUMNS = {"episode": "episode", "step": "step", "state": ["zone", "spot"]}
COLUMNS |= {"action": ["kind", "aim"], "reward": "reward", "terminated": "terminated"}


def build_style(memory="auto", **columns):
    contract = {"situation": ["zone"], "intent": ["kind"], "horizon": HORIZON, "memory": memory}
    return {"columns": COLUMNS | columns, "style": contract}


@dataclass
class FiniteGame:
    """A POMDP with S true states and A actions. Index S is the terminal state.

    Attributes:
        transitions: (S, A, S + 1) probabilities.
        rewards: (S, A, S + 1) means. Logs add Gaussian noise with standard deviation `noise_std`.
        policy: (S, A) the behavior policy.
        start: (S,) the start distribution.
        observation: (S,) the logged state, which is zone * 2 + spot.
        is_truncating: (S,) whether an episode that ends in this state is logged as truncated.
        is_teammate: (S,) whether a teammate acts in this state, always by `policy`.
        return_scale: converts an episode's return to the unit of the certificate.
    """

    transitions: np.ndarray
    rewards: np.ndarray
    policy: np.ndarray
    start: np.ndarray
    observation: np.ndarray
    noise_std: float = 0.5
    is_truncating: np.ndarray | None = None
    is_teammate: np.ndarray | None = None
    return_scale: float = 1.0

    def simulate_logs(self, step_count, rng):
        """Return logs of complete episodes, with about `step_count` steps in total."""
        state_count = len(self.start)
        chain = np.einsum("sa,sat->st", self.policy, self.transitions[..., :state_count])
        mean_length = np.linalg.solve(np.eye(state_count) - chain.T, self.start).sum()
        episode, frames = np.arange(max(1, round(step_count / mean_length))), []
        state = rng.choice(state_count, len(episode), p=self.start)
        while len(episode):
            action = sample_rows(self.policy[state], rng)
            next_state = sample_rows(self.transitions[state, action], rng)
            reward = self.rewards[state, action, next_state] + self.noise_std * rng.normal(
                size=len(state)
            )
            is_last, zone, spot = next_state == state_count, *np.divmod(self.observation[state], 2)
            columns = {"episode": episode, "step": len(frames), "zone": zone, "spot": spot}
            columns |= {
                "kind": action // AIM_COUNT,
                "aim": action % AIM_COUNT,
                "reward": reward.round(1),
            }
            is_truncated = self.is_truncating is not None and self.is_truncating[state]
            columns["terminated"] = is_last & ~np.asarray(is_truncated)
            if self.is_teammate is not None:
                columns |= {
                    "player": np.where(self.is_teammate[state], "mate", "star"),
                    "team": "home",
                }
            frames.append(pl.DataFrame(columns))
            episode, state = episode[~is_last], next_state[~is_last]
        return pl.concat(frames).sort("episode", "step")

    def measure_agent(self, agent):
        """Return the exact gain of `agent`, and the maximum of its start and window drifts."""
        world, semantics, clone, policy = self._build_product(agent)
        (source_value, occupancy), (value, _) = (
            _solve_world(world, table) for table in (clone, policy)
        )
        window_world = playalike.World(
            world.transitions, world.rewards, occupancy / occupancy.sum(), 1, world.terminal
        )
        drifts = [
            playalike.measure_drift(start_world, semantics, clone, policy, HORIZON).estimate
            for start_world in (world, window_world)
        ]
        return self.return_scale * (value - source_value), max(drifts)

    def _remove_teammates(self):
        """Return the transitions, mean rewards and start distribution of the target player's turns.

        A teammate's steps are marginalized, as the transient states of an absorbing Markov chain.
        """
        state_count, rewards = len(self.start), (self.transitions * self.rewards).sum(axis=2)
        if self.is_teammate is None:
            return self.transitions, rewards, self.start
        is_skipped = np.append(self.is_teammate, False)
        chain = np.zeros((state_count + 1, state_count + 1))
        chain[:state_count] = np.einsum("sa,sat->st", self.policy, self.transitions)
        fundamental_matrix = np.linalg.inv(np.eye(state_count + 1) - chain * is_skipped[:, None])
        teammate_returns = fundamental_matrix[:, :state_count] @ (
            (self.policy * rewards).sum(axis=1) * self.is_teammate
        )
        absorption = fundamental_matrix * ~is_skipped
        start = (self.start @ absorption[:state_count])[:state_count]
        return (
            self.transitions @ absorption,
            rewards + self.transitions @ teammate_returns,
            start / start.sum(),
        )

    def _build_product(self, agent):
        """Return the `World` on (memory, state) pairs, its `Semantics`, and the two policies."""
        transitions, rewards, start = self._remove_teammates()
        state_count, action_count = rewards.shape
        tables, next_memory = _tabulate_agent(agent, self.observation.max() + 1, action_count)
        memory, state = np.divmod(np.arange(len(next_memory) * state_count), state_count)
        observation, terminal_state = self.observation[state], len(state)
        row, action, next_state = np.nonzero(transitions[state])
        memory_after = next_memory[memory[row], observation[row], action]
        rows = sparse.csr_array(
            (
                transitions[state[row], action, next_state],
                (
                    row * action_count + action,
                    np.where(
                        next_state == state_count,
                        terminal_state,
                        memory_after * state_count + next_state,
                    ),
                ),
            ),
            shape=((terminal_state + 1) * action_count, terminal_state + 1),
        )

        def append_terminal_row(table):
            return np.concatenate([table, np.zeros_like(table[:1])])

        world = playalike.World(
            rows,
            append_terminal_row(rewards[state]),
            append_terminal_row(start[state] * (memory == 0)),
            1,
            np.arange(terminal_state + 1) == terminal_state,
        )
        semantics = playalike.Semantics(
            append_terminal_row(observation // 2), np.arange(action_count) // AIM_COUNT
        )
        return (
            world,
            semantics,
            *(append_terminal_row(table[memory, observation]) for table in tables),
        )


def _tabulate_agent(agent, observation_count, action_count):
    """Return the clone's and agent's policies, (2, M, O, A), and the next memory, (M, O, A).

    M is the number of memory states, and O is `observation_count`.
    """
    memory_count = len(agent.controller.meanings) if agent.controller else 1
    tables = np.zeros((2, memory_count, observation_count, action_count))
    next_memory = np.zeros(tables.shape[1:], int)
    for table, player in zip(tables, (agent.clone(), agent), strict=True):
        for memory, observation in np.ndindex(table.shape[:2]):
            player.memory = memory
            for (kind, aim), probability in player.probabilities(divmod(observation, 2)).items():
                index = memory, observation, int(kind) * AIM_COUNT + int(aim)
                player.memory = memory
                player.act(divmod(observation, 2), legal=[(kind, aim)])
                table[index], next_memory[index] = probability, player.memory
    return tables, next_memory


def _solve_world(world, policy):
    """Return the undiscounted value of `policy`, and its state occupancy."""
    system = sparse.eye_array(world.n_states) - world.chain(policy)
    occupancy = (
        linalg.spsolve(sparse.csc_array(system.T), world.start).clip(min=0) * ~world.terminal
    )
    return float(occupancy @ (policy * world.rewards).sum(axis=1)), occupancy


def draw_game(rng, hidden_transitions, termination_probability=0.12, reward_std=0.25):
    """Return a random game with 6 logged states, A actions and H hidden values.

    Args:
        hidden_transitions: (H, A, H) probabilities. The hidden value starts at 0.
        termination_probability: the probability that a step ends the episode.
        reward_std: the standard deviation of the actions' mean rewards.
    """
    hidden_count, action_count = hidden_transitions.shape[:2]
    logged_transitions = special.softmax(
        rng.normal(size=(6, 1, 6)) * 0.5 + rng.normal(size=(6, action_count, 6)) * 0.4, axis=2
    )
    joint = np.einsum("hag,oap->hoagp", hidden_transitions, logged_transitions).reshape(
        6 * hidden_count, action_count, -1
    )
    transitions = np.concatenate(
        [
            joint * (1 - termination_probability),
            np.full((*joint.shape[:2], 1), termination_probability),
        ],
        axis=2,
    )
    hidden, observation = np.divmod(np.arange(len(joint)), 6)
    rewards = (reward_std * rng.normal(size=(6, action_count)))[observation, :, None] + np.zeros(
        transitions.shape
    )
    policy = special.softmax(rng.normal(size=(6, action_count)) * 0.5, axis=1)[observation]
    return FiniteGame(transitions, rewards, policy, (hidden == 0) / 6, observation)


def draw_hidden_state(rng):
    """Return a game whose opponent adapts to one aim, which changes rewards and transitions."""
    is_greedy = np.arange(4) % AIM_COUNT == 1
    adapt_probability, forget_probability = rng.uniform(0.1, 0.7), rng.uniform(0.1, 0.5)
    alert_probability = np.array(
        [adapt_probability * is_greedy, 1 - forget_probability * ~is_greedy]
    )
    game = draw_game(
        rng,
        np.stack([1 - alert_probability, alert_probability], axis=2),
        rng.choice([0.04, 0.12]),
        rng.choice([0, 0.1]),
    )
    game.rewards[:, is_greedy] += 0.3
    game.rewards[6:] -= rng.uniform(0, 1) * (0.5 + rng.random() * is_greedy)[:, None]
    zone_weights = np.exp(rng.uniform(0, 1) * np.tile(np.repeat(rng.normal(size=3), 2), 2))
    alert_transitions = game.transitions[6:, :, :-1]
    alert_transitions *= (
        zone_weights
        * alert_transitions.sum(axis=2, keepdims=True)
        / (alert_transitions * zone_weights).sum(axis=2, keepdims=True)
    )
    return game


def draw_hidden_confounder(rng):
    """Return a game in which a persistent, unlogged mode confounds the aim and the reward."""
    switch_probability = rng.uniform(0, 0.15)
    mode_transitions = np.array(
        [[1 - switch_probability, switch_probability], [switch_probability, 1 - switch_probability]]
    )
    game = draw_game(
        rng, np.repeat(mode_transitions[:, None], 4, axis=1), reward_std=rng.choice([0, 0.15])
    )
    game.start[:] = 1 / 12
    game.rewards[6:] += rng.uniform(0.3, 1)
    game.policy[6:, 1::AIM_COUNT] *= rng.uniform(2, 6)
    game.policy /= game.policy.sum(axis=1, keepdims=True)
    return game


def draw_delayed_rewards(rng):
    """Return a game in which one aim earns a bonus now, and a penalty later or at the end."""
    is_greedy, hidden_count = np.arange(4) % AIM_COUNT, 16
    is_penalized_at_end = rng.random() < 0.5
    hidden = np.arange(hidden_count)[:, None]
    next_hidden = (
        (hidden + is_greedy).clip(max=hidden_count - 1)
        if is_penalized_at_end
        else hidden % (hidden_count // 2) * 2 + is_greedy
    )
    game = draw_game(rng, np.eye(hidden_count)[next_hidden], reward_std=rng.choice([0, 0.1]))
    bonus = rng.choice([0.15, 0.5])
    penalty = bonus * rng.choice([0.5, 1, 1.5, 2])
    game.rewards += bonus * is_greedy[:, None]
    if is_penalized_at_end:
        game.rewards[..., -1] -= penalty * np.repeat(next_hidden, 6, axis=0)
    else:
        game.rewards -= penalty * np.repeat(hidden >= hidden_count // 2, 6, axis=0)[..., None]
    return game


def draw_fixed_length(rng):
    """Return a game in which an unlogged step counter terminates or truncates the episode."""
    length, can_fail = int(rng.choice([5, 10, 25])), rng.random() < 0.5
    counter_transitions = np.repeat(np.eye(length, k=1)[:, None], 4, axis=1)
    game = draw_game(
        rng, counter_transitions, termination_probability=0, reward_std=rng.choice([0, 0.15])
    )
    game.rewards += rng.choice([0.2, 1])
    if can_fail:
        game.transitions *= 1 - np.tile(rng.uniform(0, 1 / length, (6, 4, 1)), (length, 1, 1))
    if can_fail or rng.random() < 0.5:
        game.is_truncating = np.arange(6 * length) >= 6 * (length - 1)
        game.return_scale = 1 if can_fail else 1000 / length
    game.transitions[..., -1] = (1 - game.transitions.sum(axis=2)).clip(min=0).round(12)
    return game


def draw_markov_game(rng):
    """Return a fully observed game. With probability 0.5, all its actions have mean reward 0."""
    return draw_game(
        rng, np.ones((1, 4, 1)), termination_probability=0.25, reward_std=rng.choice([0, 0.2])
    )


def draw_shared_episodes(rng):
    """Return a game in which two teammates take turns. One aim shoots, and the other passes."""
    is_shot = np.arange(4) % AIM_COUNT == 1
    handover_probability = np.where(is_shot, 0.5, rng.uniform(0.6, 1))
    game = draw_game(
        rng,
        np.array(
            [
                np.c_[1 - handover_probability, handover_probability],
                np.c_[handover_probability, 1 - handover_probability],
            ]
        ),
        reward_std=0,
    )
    game.transitions[:, is_shot] *= 0.1
    game.transitions[..., -1] += 1 - game.transitions.sum(axis=2)
    game.rewards[:, is_shot, -1] = (
        rng.uniform(0, 0.6, (12, 2)) + np.repeat([0, rng.uniform(0, 0.6)], 6)[:, None]
    )
    game.start[:], game.is_teammate, game.noise_std = 1 / 12, np.arange(12) >= 6, 0.3
    return game
