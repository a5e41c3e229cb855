"""Simulated players whose behavior policies vary between players and between matches."""

import itertools
import tomllib

import numpy as np
import polars as pl
from scipy import special

STYLE_FILE = """
[columns]
player = "player"
episode = "rally"
step = "step"
group = "match"
state = ["zone"]
action = ["shot", "aim"]
reward = "reward"

[style]
situation = ["zone"]
intent = ["shot"]
"""
STYLE = tomllib.loads(STYLE_FILE)
SHOTS = np.array(["drop", "lift", "smash"])


class Population:
    """30 players with softmax policies over 6 actions (3 shots by 2 aims) in each of 4 zones.

    `spread` is the standard deviation of a player's logits about the population's logits. `form` is
    the standard deviation of a further offset, which is redrawn for each match.
    """

    def __init__(self, seed, spread, form=0.0):
        self._rng, self._match_std, self._match_ids = (
            np.random.default_rng(seed),
            form,
            itertools.count(),
        )
        self._logits = self._rng.normal(size=(4, 6)) / 2
        self._logits = self._logits + spread * self._rng.normal(size=(30, 4, 6))

    def simulate_matches(self, players, match_count, step_count):
        """Return logs of `match_count` matches of `step_count` steps for each of `players`."""
        return pl.concat(
            self._simulate_match(player, step_count)
            for player in players
            for _ in range(match_count)
        )

    def _simulate_match(self, player, step_count):
        policy = special.softmax(
            self._logits[player] + self._match_std * self._rng.normal(size=(4, 6)), 1
        )
        zone = self._rng.integers(4, size=step_count)
        shot, aim = np.divmod(self._rng.multinomial(1, policy[zone]).argmax(axis=1), 2)
        match_id = next(self._match_ids)
        rally, step = np.divmod(np.arange(step_count), 5)
        columns = {"player": f"p{player}", "match": match_id, "rally": 1000 * match_id + rally}
        columns |= {"step": step, "zone": zone, "shot": SHOTS[shot], "aim": aim, "reward": 0}
        return pl.DataFrame(columns)
