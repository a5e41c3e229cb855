"""A k-means partition of a continuous state space into regions, each with its own linear program.

There are R regions, and a state has dimension k.
"""

from dataclasses import dataclass

import numpy as np
from scipy.cluster.vq import vq

from playalike.core.arrays import Floats, Ints, factorize_columns, sum_by_index
from playalike.planning.skills.game import Rng

# The distance between adjacent situation labels, in standard deviations. It exceeds the distance
# between any two states of one situation.
_SITUATION_SEPARATION = 1e3
_LLOYD_ITERATIONS = 6


@dataclass(frozen=True, eq=False)
class Regions:
    """Voronoi regions: a state is assigned to the nearest center that has the same situation."""

    centers: Floats  # (R, k)
    situations: Ints  # (R,)
    scale: Floats  # (k,): the inverse standard deviation, or 0 for a constant coordinate

    @classmethod
    def from_states(cls, states: Floats, situations: Ints, region_count: int, rng: Rng) -> Regions:
        """Cluster `states`, shape (n, k), into about `region_count` regions by Lloyd's algorithm.

        Regions are allocated in proportion to the square root of each situation's frequency in
        `situations`, shape (n,), with at least one for each situation that occurs.
        """
        state_counts = np.bincount(situations)
        center_counts = np.ceil(
            region_count * np.sqrt(state_counts) / np.sqrt(state_counts).sum()
        ).astype(int)
        initial_indices = np.concatenate(
            [
                rng.permutation(np.flatnonzero(situations == situation))[:center_count]
                for situation, center_count in enumerate(center_counts)
            ]
        )
        centered_states = states - states.mean(axis=0)
        std = np.where(np.ptp(states, axis=0) > 0, centered_states.std(axis=0), np.inf)
        regions = cls(states[initial_indices], situations[initial_indices], 1 / std)
        for _ in range(_LLOYD_ITERATIONS):
            region_indices = factorize_columns(regions.assign_regions(states, situations))
            sums = [sum_by_index(region_indices, column) for column in (*states.T, situations)]
            *centers, labels = np.array(sums) / np.bincount(region_indices)
            regions = cls(np.transpose(centers), labels.round().astype(int), regions.scale)
        return regions.select_regions(np.unique(regions.assign_regions(states, situations)))

    def __len__(self) -> int:
        return len(self.centers)

    def select_regions(self, indices: Ints) -> Regions:
        """Return only the regions at `indices`."""
        return Regions(self.centers[indices], self.situations[indices], self.scale)

    def assign_regions(self, states: Floats, situations: Ints) -> Ints:
        """Return the region index, shape (n,), of each of `states`, shape (n, k).

        A state whose situation has no region is assigned to a region of another situation.
        """
        centers = self._embed_states(self.centers, self.situations)
        return vq(self._embed_states(states, situations), centers, check_finite=False)[0]

    def _embed_states(self, states: Floats, situations: Ints) -> Floats:
        """Return the scaled states with a coordinate for the situation, shape (n, k + 1)."""
        scaled_states = (states - self.centers[0]) * self.scale
        return np.column_stack([scaled_states, _SITUATION_SEPARATION * situations])
