"""Logs simulated in known MDPs, so that a certificate can be compared with the ground truth.

S is the number of nonterminal states (zone, spot), and A is the number of actions (kind, aim).
"""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from scipy import special

from playalike import Semantics, World
from playalike.tabular.optimization.baselines import build_mixture_path
from playalike.tabular.optimization.problem import Problem

PLAYER_COUNT = 8
GROUP_COUNT = 40
STYLE = {
    "columns": {
        "player": "player",
        "episode": "episode",
        "step": "step",
        "group": "group",
        "state": ["zone", "spot"],
        "action": ["kind", "aim"],
        "reward": "reward",
        "terminated": "terminated",
    },
    "style": {"situation": ["zone"], "intent": ["kind"], "horizon": 10},
}


@dataclass
class Rally:
    """An episodic MDP in which each stroke wins, loses or continues. Player 0 is the target.

    `logits` has shape (S, A, S + 2): the next states, then a win and a loss. `skill` is added to a
    player's win logit and subtracted from the loss logit; it has an overall part and a part per
    action. `group_effects` perturb the logits of every state-action pair.
    """

    logits: np.ndarray
    skill: np.ndarray  # (PLAYER_COUNT, A)
    group_effects: np.ndarray  # (GROUP_COUNT, S, A, S + 2)
    policies: np.ndarray  # (PLAYER_COUNT, S, A)
    spot_count: int
    aim_count: int
    alias_count: int = 1  # the number of true states that share one logged state

    @classmethod
    def draw_game(cls, rng, optimal=False, skills=0.0, groups=0.0):
        """Return a random game.

        `skills` and `groups` are the scales of the skill and group effects, in logits. If `optimal`
        is true, player 0 follows the optimal policy.
        """
        zone_count, spot_count, kind_count, aim_count = 3, rng.integers(2, 7), 2, rng.integers(2, 5)
        state_count, action_count = zone_count * spot_count, kind_count * aim_count
        logits = rng.normal(size=(1, action_count, state_count + 2)) * 0.6
        logits = logits + rng.normal(size=(state_count, 1, state_count + 2)) * 0.5
        logits += rng.normal(size=logits.shape) * rng.uniform(0.2, 0.8)
        logits[..., state_count:] += np.log(state_count / 8)
        skill = skills * (
            rng.normal(size=(PLAYER_COUNT, 1)) + rng.normal(size=(PLAYER_COUNT, action_count)) / 2
        )
        group_effects = groups * rng.normal(size=(GROUP_COUNT, *logits.shape))
        population_logits = rng.normal(size=(state_count, action_count)) * 0.7
        player_logits = (
            population_logits + rng.normal(size=(PLAYER_COUNT, state_count, action_count)) * 0.5
        )
        # Skill confounds the action: stronger players prefer the first aim, whatever its value.
        player_logits[..., ::aim_count] += 2 * skill.mean(axis=1)[:, None, None]
        game = cls(
            logits,
            skill,
            group_effects,
            special.softmax(player_logits, axis=-1),
            spot_count,
            aim_count,
        )
        if optimal:
            problem = Problem(
                game.build_world(), game.build_semantics(), game.pad_policy(game.policies[0]), 1
            )
            game.policies[0] = np.eye(action_count)[
                build_mixture_path(problem)(1)[:-1].argmax(axis=1)
            ]
        return game

    def add_echo(self, strength, rng):
        """Return a game whose outcomes also depend on the previous stroke's kind.

        The logged state omits that kind. `strength` is the standard deviation of its effect on the
        win and loss logits.
        """
        state_count, action_count = self.logits.shape[:2]
        base_state, kind = (
            np.arange(2 * state_count) // 2,
            np.arange(action_count) // self.aim_count,
        )
        base_outcome = [*base_state, state_count, state_count + 1]
        logits = self.logits[base_state][..., base_outcome]
        logits[..., -2:] += strength * rng.normal(size=(2 * state_count, action_count, 2))
        logits[..., :-2] -= 1e3 * (np.arange(2 * state_count) % 2 != kind[:, None])
        group_effects, policies = (
            self.group_effects[:, base_state][..., base_outcome],
            self.policies[:, base_state],
        )
        return replace(
            self, logits=logits, group_effects=group_effects, policies=policies, alias_count=2
        )

    def compute_probabilities(self, player, group_effects):
        """Return the outcome probabilities of `player`, shape (..., S, A, S + 2)."""
        logits = self.logits + group_effects
        logits[..., -2] += self.skill[player]
        logits[..., -1] -= self.skill[player]
        return special.softmax(logits, axis=-1)

    def build_world(self):
        """Return the `World` of player 0, averaged over 400 new groups if groups differ."""
        group_std = self.group_effects.std()
        normal_draws = np.random.default_rng(0).normal(
            size=(400 if group_std else 1, *self.logits.shape)
        )
        probabilities = self.compute_probabilities(0, group_std * normal_draws).mean(axis=0)
        transitions = np.concatenate(
            [probabilities[..., :-2], probabilities[..., -2:].sum(-1, keepdims=True)], -1
        )
        size = len(transitions) + 1
        is_terminal = np.arange(size) == size - 1
        rewards = probabilities[..., -2] - probabilities[..., -1]
        return World(
            self.pad_policy(transitions),
            self.pad_policy(rewards),
            ~is_terminal / (size - 1),
            1,
            is_terminal,
        )

    def build_semantics(self):
        state_count, action_count = self.logits.shape[:2]
        return Semantics(
            np.arange(state_count + 1) // self.alias_count // self.spot_count,
            np.arange(action_count) // self.aim_count,
        )

    @staticmethod
    def pad_policy(table):
        """Return `table` with a row of zeros appended for the terminal state."""
        return np.concatenate([table, np.zeros_like(table[:1])])

    def simulate_logs(self, step_count, rng):
        """Return logs of about `step_count` steps. Each group is a match between two players."""
        state_count, frames = len(self.logits), []
        for group, seat in np.ndindex(GROUP_COUNT, 2):
            player = (group + seat * (1 + group // PLAYER_COUNT)) % PLAYER_COUNT
            probabilities = self.compute_probabilities(player, self.group_effects[group])
            termination_rate = probabilities[..., -2:].sum(axis=-1).mean()
            episode = np.arange(max(1, round(step_count * termination_rate / (2 * GROUP_COUNT))))
            state, step = rng.integers(state_count, size=len(episode)), 0
            while len(episode):
                action = sample_rows(self.policies[player][state], rng)
                next_state = sample_rows(probabilities[state, action], rng)
                reward = (next_state == state_count) * 1 - (next_state == state_count + 1)
                ones = np.ones_like(state)
                columns = [player * ones, group * ones, episode, step * ones, state, action, reward]
                frames.append(np.array(columns))
                episode, state, step = episode[reward == 0], next_state[reward == 0], step + 1
        player, group, episode, step, state, action, reward = np.concatenate(frames, axis=1)
        state //= self.alias_count
        return pl.DataFrame(
            {"player": player, "group": group, "episode": episode, "step": step}
            | {"zone": state // self.spot_count, "spot": state % self.spot_count}
            | {"kind": action // self.aim_count, "aim": action % self.aim_count}
            | {"reward": reward, "terminated": reward != 0}
        )

    def build_ground_truth(self, outcome):
        """Return the product `World`, its `Semantics`, and the clone and candidate policies.

        A product state is a pair (candidate's memory, true state). In states that are absent from
        the logs, both policies equal the true source policy.
        """
        space, evaluation, world = (
            outcome.cross_fit.dataset.space,
            outcome.evidence.full_data,
            self.build_world(),
        )
        base_state_indices = {
            int(zone) * self.spot_count + int(spot): base
            for (zone, spot), base in zip(space.states.rows, space.base_state, strict=True)
        }
        action_indices = [int(kind) * self.aim_count + int(aim) for kind, aim in space.actions.rows]
        memory_count, memory_updates = (
            len(space.memory.meanings) if space.memory else 1,
            np.zeros(space.is_logged.shape, int),
        )
        memory_updates[space.is_logged] = space.memory.after if space.memory else 0
        memory, state = np.divmod(np.arange(memory_count * world.n_states), world.n_states)
        base = np.array([base_state_indices.get(index // self.alias_count, -1) for index in state])
        logged_indices = np.flatnonzero(base >= 0)
        node = (
            space.find_nodes(base[logged_indices], memory[logged_indices])
            if space.memory
            else base[logged_indices]
        )

        def scatter_rows(table, defaults):
            defaults[logged_indices] = 0
            defaults[np.ix_(logged_indices, action_indices)] = table[node]
            return defaults

        next_memory = scatter_rows(
            memory_updates, np.repeat(memory[:, None], world.n_actions, axis=1)
        )
        transitions = world.transitions.toarray().reshape(*world.rewards.shape, -1)[state][
            ..., state
        ]
        start, semantics = world.start[state] * (memory == 0), self.build_semantics()
        return (
            World(
                transitions * (next_memory[..., None] == memory),
                world.rewards[state],
                start,
                1,
                world.terminal[state],
            ),
            Semantics(semantics.situation[state], semantics.intent),
            *(
                scatter_rows(policy, self.pad_policy(self.policies[0])[state])
                for policy in (evaluation.problem.source, evaluation.policy)
            ),
        )


def sample_rows(probabilities, rng):
    """Sample one column index from each row of `probabilities`, by inverse transform sampling."""
    indices = (probabilities.cumsum(axis=1) < rng.random((len(probabilities), 1))).sum(axis=1)
    return indices.clip(max=probabilities.shape[1] - 1)
