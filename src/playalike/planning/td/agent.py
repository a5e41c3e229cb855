"""Online training: each step plans in the model, acts, and takes one gradient step on the model."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import ArrayLike

from playalike.core import validation
from playalike.core.arrays import Floats
from playalike.core.errors import InputError
from playalike.core.limits import MAX_TD_STEPS
from playalike.core.progress import Progress, Stage, ignore_progress
from playalike.core.storage.npz import read_arrays, write_arrays
from playalike.planning.mpc.box import Box
from playalike.planning.mpc.planner import TensorPlanner
from playalike.planning.td import model
from playalike.planning.td.replay import ReplayBuffer

FORMAT = 1
_MAX_WARMUP_STEPS = 1000  # with uniformly random actions
_BATCH_SIZE = 128
_PLANNER_SAMPLES, _PLANNER_ITERATIONS = 128, 3
_INITIAL_EXPLORATION_STD = 0.3  # decays linearly to zero at the end of training


class TDMTP:
    """Learns a latent model of a Gymnasium task with continuous actions, and plans in that model.

    The planner uses three layers over three steps, with strided spacing.

    Args:
        env: with `Box` observations and bounded `Box` actions.
        steps: the total number of training steps. The tensor share decays to zero at half of it.
        seed: the same seed gives the same training, with or without resuming from a checkpoint.
        tensor_share: the initial fraction of graph paths. Zero gives the baseline without them.
        discount: the discount factor per step.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        steps: int = 10_000,
        seed: int = 0,
        *,
        tensor_share: float = 0.25,
        discount: float = 0.97,
    ) -> None:
        observation_space, action_space = env.observation_space, env.action_space
        if not isinstance(observation_space, gymnasium.spaces.Box) or not isinstance(
            action_space, gymnasium.spaces.Box
        ):
            raise InputError(
                f"env has observations {observation_space} and actions {action_space}; expected a "
                "Box for both. Pass an environment with continuous spaces."
            )
        self._env, self._box = (
            env,
            Box.from_bounds(action_space.low.ravel(), action_space.high.ravel()),
        )
        self._total_steps = validation.validate_integer("steps", steps, 10, MAX_TD_STEPS)
        self._seed, self._discount = (
            validation.validate_integer("seed", seed, 0),
            validation.validate_unit_interval("discount", discount),
        )
        self._initial_tensor_share = validation.validate_unit_interval("tensor_share", tensor_share)
        self._warmup_steps = min(_MAX_WARMUP_STEPS, steps // 5)
        space_sizes = observation_space.low.size, action_space.low.size
        self._replay = ReplayBuffer(steps, *space_sizes)
        self._learner = model.initialize_learner(*space_sizes, np.random.default_rng(seed))
        self._planner = TensorPlanner(
            lambda observation, actions: model.run_rollout(
                self._learner.networks, observation, actions, self._discount
            ),
            -np.ones(space_sizes[1]),
            np.ones(space_sizes[1]),
            model.HORIZON,
            _PLANNER_SAMPLES,
            _PLANNER_ITERATIONS,
            seed,
            tensor_share=tensor_share,
            smooth_share=0,
            commitment=0,
            fade=steps // 2,
            spacing="strided",
            elites=_PLANNER_SAMPLES // 8,
            policy=self._sample_policy_proposals,
            policy_share=min(0.1, 1 - tensor_share),
            terminal_value=lambda final_states: model.compute_terminal_value(
                self._learner.networks, *final_states
            ),
        )
        self.returns: list[float] = []

    @property
    def played(self) -> int:
        """The number of completed training steps."""
        return self._replay.size

    @property
    def tensor_share(self) -> float:
        """The fraction of graph paths at the current training step."""
        self._planner.plans = self.played
        return self._planner.tensor_share

    def train(
        self,
        until: int | None = None,
        *,
        checkpoint: str | PathLike[str] | None = None,
        progress: Progress = ignore_progress,
    ) -> None:
        """Run complete episodes until `played` reaches `until`, which defaults to `steps`.

        Each episode's total reward is appended to `returns`. If `checkpoint` is given, that file is
        saved after each episode.
        """
        target_steps = (
            self._total_steps
            if until is None
            else validation.validate_integer("until", until, 0, self._total_steps)
        )
        stage = Stage(progress, "Training")
        while self.played < target_steps:
            self._train_episode()
            if checkpoint is not None:
                self.save(checkpoint)
            stage.report_progress(0, min(1, self.played / target_steps))

    def reset(self, seed: int | None = None) -> None:
        """Start an episode. A `seed` makes the actions reproducible."""
        self._planner.reset(seed)

    def act(self, observation: ArrayLike) -> Floats:
        """Return the planner's action for `observation`, without exploration noise."""
        return self._rescale_action(self._plan_action(self._validate_observation(observation)))

    def save(self, path: str | PathLike[str]) -> None:
        """Write a checkpoint for acting or resuming, as plain arrays in NumPy's .npz format."""
        settings = {
            "steps": self._total_steps,
            "seed": self._seed,
            "tensor_share": self._initial_tensor_share,
            "discount": self._discount,
        }
        leaves = model.jax.tree.leaves(self._learner)
        arrays = {"format": FORMAT, "settings": json.dumps(settings), "returns": self.returns}
        arrays |= {f"learner-{index}": leaf for index, leaf in enumerate(leaves)}
        write_arrays(Path(path), arrays | {"replay": self._replay.rows[: self.played]})

    @classmethod
    def load(cls, path: str | PathLike[str], env: gymnasium.Env[Any, Any]) -> TDMTP:
        """Read a checkpoint from `save`. `train` then resumes at the saved step."""
        arrays = read_arrays(Path(path), FORMAT)
        agent, rows = cls(env, **json.loads(arrays["settings"].item())), arrays["replay"]
        if rows.dtype != agent._replay.rows.dtype:
            raise InputError(
                f"{path} is for other observations or actions than those of env. Pass the "
                "environment that it was trained in."
            )
        agent._replay.rows[: len(rows)], agent._replay.size = rows, len(rows)
        if agent.played >= agent._warmup_steps:
            agent._replay.fit_normalization(agent._warmup_steps)
        structure = model.jax.tree.structure(agent._learner)
        leaves = (
            model.jnp.array(arrays[f"learner-{index}"]) for index in range(structure.num_leaves)
        )
        agent._learner, agent.returns = structure.unflatten(leaves), arrays["returns"].tolist()
        return agent

    def _train_episode(self) -> None:
        """Run one episode. It is seeded by its index, so checkpoints need no generator state."""
        replay, episode_index = self._replay, len(self.returns)
        rng, total_reward, is_done = np.random.default_rng([self._seed, episode_index]), 0.0, False
        self.reset(int(rng.integers(2**31)))
        observation = self._validate_observation(self._env.reset(seed=int(rng.integers(2**31)))[0])
        while not is_done and self.played < self._total_steps:
            action = rng.uniform(-1, 1, len(self._box.low))
            if self.played >= self._warmup_steps:
                exploration_std = _INITIAL_EXPLORATION_STD * (1 - self.played / self._total_steps)
                action = rng.normal(self._plan_action(observation), exploration_std).clip(-1, 1)
            raw_observation, raw_reward, is_terminated, is_truncated, _ = self._env.step(
                self._rescale_action(action)
            )
            next_observation, is_done = (
                self._validate_observation(raw_observation),
                is_terminated or is_truncated,
            )
            reward = float(validation.validate_finite_array("env's reward", float(raw_reward), ()))
            replay.add_step(
                observation, action, next_observation, reward, not is_terminated, episode_index
            )
            observation, total_reward = next_observation, total_reward + reward
            if self.played == self._warmup_steps:
                replay.fit_normalization(self._warmup_steps)
            # Before the first plan, the model gets one update for each warmup step.
            update_count = (
                self.played
                if self.played == self._warmup_steps
                else self.played > self._warmup_steps
            )
            for _ in range(update_count):
                self._learner = model.update_learner(
                    self._learner, replay.sample_batch(_BATCH_SIZE, rng), self._discount
                )
        self.returns.append(total_reward)

    def _plan_action(self, observation: Floats) -> Floats:
        """Return an action in [-1, 1] for a flat, unnormalized `observation`."""
        self._planner.plans = self.played
        return self._planner.plan(self._replay.normalize_observations(observation))

    def _sample_policy_proposals(
        self, observation: Floats, count: int, rng: np.random.Generator
    ) -> Floats:
        noise = rng.standard_normal((count, model.HORIZON, len(self._box.low)))
        return model.propose_actions(self._learner.networks, observation, noise)

    def _validate_observation(self, observation: ArrayLike) -> Floats:
        """Return `observation` as a flat float32 array."""
        shape = self._env.observation_space.shape
        return (
            validation.validate_finite_array("observation", observation, shape)
            .astype(np.float32)
            .ravel()
        )

    def _rescale_action(self, action: Floats) -> Floats:
        """Map `action` from [-1, 1] to the bounds, dtype and shape of the action space."""
        space, box = self._env.action_space, self._box
        scaled_action = (box.center + box.radius * action).clip(box.low, box.high)
        return scaled_action.astype(space.dtype).reshape(space.shape or ())

    def __repr__(self) -> str:
        return f"TDMTP({self.played:,} of {self._total_steps:,} steps played)"
