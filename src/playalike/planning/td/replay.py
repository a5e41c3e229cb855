"""The replay buffer of all training transitions, with the normalization statistics of the model."""

from typing import Any

import numpy as np

from playalike.core.arrays import Floats
from playalike.planning.td.model import HORIZON, Batch


class ReplayBuffer:
    """A structured array of transitions in chronological order. The first `size` rows are filled.

    The field "following" is the next observation, and "goes_on" is 0 at termination and else 1.
    """

    def __init__(self, capacity: int, observation_size: int, action_size: int) -> None:
        observation_type = (np.float32, (observation_size,))
        vector_fields = [
            ("observation", *observation_type),
            ("action", np.float32, (action_size,)),
            ("following", *observation_type),
        ]
        scalar_fields = [("reward", np.float32), ("goes_on", np.float32), ("episode", np.int32)]
        self.rows, self.size = np.zeros(capacity, [*vector_fields, *scalar_fields]), 0
        self._observation_mean: Any = np.float32(0)
        self._observation_std: Any = np.float32(1)
        self._reward_scale = np.float32(1)

    def add_step(self, *row: object) -> None:
        """Append (observation, action, next observation, reward, is nonterminal, episode index)."""
        self.rows[self.size] = row
        self.size += 1

    def fit_normalization(self, step_count: int) -> None:
        """Fit the observation moments and the RMS reward on the first `step_count` rows."""
        rows = self.rows[:step_count]
        self._observation_mean, std = (
            rows["observation"].mean(axis=0),
            rows["observation"].std(axis=0),
        )
        self._observation_std = np.where(std > 1e-6, std, 1)
        self._reward_scale = np.sqrt(np.mean(rows["reward"] ** 2)) or np.float32(1)

    def normalize_observations(self, observations: Floats) -> Floats:
        """Return `observations`, shape (..., observation_size), standardized for the model."""
        return (observations - self._observation_mean) / self._observation_std

    def sample_batch(self, batch_size: int, rng: np.random.Generator) -> Batch:
        """Sample `batch_size` segments of `HORIZON` steps, with uniformly random first steps."""
        indices = rng.integers(self.size, size=batch_size) + np.arange(HORIZON)[:, None]
        rows = self.rows[indices.clip(max=self.size - 1)]
        return Batch(
            self.normalize_observations(rows["observation"]),
            rows["action"],
            rows["reward"] / self._reward_scale,
            self.normalize_observations(rows["following"]),
            rows["goes_on"],
            ((indices < self.size) & (rows["episode"] == rows["episode"][0])).astype(np.float32),
        )
