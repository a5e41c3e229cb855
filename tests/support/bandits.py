"""Logs of a contextual bandit (one-step episodes), for tests that need a cheap, valid input."""

import numpy as np
import polars as pl

BANDIT_STYLE = {
    "columns": {
        "episode": "episode",
        "state": "state",
        "action": "action",
        "reward": "reward",
        "terminated": "done",
    },
    "style": {"situation": [], "intent": []},
}


def simulate_bandit(row_count=2000, seed=0):
    """Return `row_count` uniformly random steps in 3 states, with reward = action + N(0, 1)."""
    rng = np.random.default_rng(seed)
    state, action = rng.integers(3, size=row_count), rng.integers(2, size=row_count)
    reward = action + rng.normal(size=row_count).round(2)
    return pl.DataFrame(
        {
            "episode": range(row_count),
            "state": state,
            "action": action,
            "reward": reward,
            "done": True,
        }
    )
