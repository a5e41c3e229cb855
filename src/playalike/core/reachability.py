"""Reachability in a transition graph."""

import numpy as np
from scipy.sparse import csgraph

from playalike.core.arrays import Mask, Sparse


def mark_reaching_states(transitions: Sparse, is_target: Mask) -> Mask:
    """Return a mask of the states that can reach a state in `is_target`, including the targets.

    The edges are the positive entries of `transitions`, shape (S, S).
    """
    if not is_target.any():
        return is_target.copy()
    distances = csgraph.dijkstra(
        (transitions > 0).T, indices=np.flatnonzero(is_target), unweighted=True, min_only=True
    )
    return np.isfinite(distances)
