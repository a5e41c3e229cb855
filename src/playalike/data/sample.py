"""Simulated badminton rallies: sample logs for the commands that need no download."""

import numpy as np
import polars as pl
from scipy import special

SAMPLE_STYLE_TOML = """\
[columns]
player = "player"
episode = "rally"
step = "step"
group = "match"
state = ["depth", "side"]
action = ["shot", "direction"]
reward = "reward"
terminated = "done"

[style]
situation = ["depth"]
intent = ["shot"]
horizon = 20
"""
_PLAYERS = ("red", "blue", "green", "amber", "violet", "grey")
_DEPTHS, _SIDES = ("net", "mid", "rear"), ("left", "centre", "right")
_SHOTS, _DIRECTIONS = ("lift", "smash"), ("cross", "straight", "middle")


def simulate_sample_logs(match_count: int = 30, rally_count: int = 40) -> pl.DataFrame:
    """Simulate `rally_count` rallies for each player of each match, with a fixed seed.

    Each stroke wins the rally (reward 1), loses it (reward -1), or leads to another state.
    """
    rng, state_count, action_count = (
        np.random.default_rng(0),
        len(_DEPTHS) * len(_SIDES),
        2 * len(_DIRECTIONS),
    )
    outcome_logits = rng.normal(0, 0.3, (state_count, action_count, state_count + 2))
    # Opposite offsets on the win and loss logits make the action affect mainly who wins the rally,
    # and only slightly whether it terminates.
    outcome_logits[..., state_count:] += 0.2 + rng.normal(
        0, 0.6, (state_count, action_count, 1)
    ) * (1, -1)
    policy_logits = rng.normal(0, 0.5, (state_count, action_count)) + rng.normal(
        0, 0.5, (len(_PLAYERS), state_count, action_count)
    )
    match, seat, rally = np.indices((match_count, 2, rally_count)).reshape(3, -1)
    player = (match + seat * (1 + match // len(_PLAYERS) % (len(_PLAYERS) - 1))) % len(_PLAYERS)
    active_rallies, state = np.arange(len(match)), rng.integers(state_count, size=len(match))
    strokes: list[pl.DataFrame] = []
    while len(active_rallies):
        action = rng.multinomial(
            1, special.softmax(policy_logits[player[active_rallies], state], axis=1)
        ).argmax(axis=1)
        next_state = rng.multinomial(
            1, special.softmax(outcome_logits[state, action], axis=1)
        ).argmax(axis=1)
        columns = {
            "player": np.take(_PLAYERS, player[active_rallies]),
            "match": match[active_rallies] + 1,
            "rally": rally[active_rallies] + 1,
            "step": len(strokes) + 1,
            "depth": np.take(_DEPTHS, state // len(_SIDES)),
            "side": np.take(_SIDES, state % len(_SIDES)),
            "shot": np.take(_SHOTS, action // len(_DIRECTIONS)),
            "direction": np.take(_DIRECTIONS, action % len(_DIRECTIONS)),
            "reward": (next_state == state_count) * 1 - (next_state == state_count + 1),
            "done": next_state >= state_count,
        }
        strokes.append(pl.DataFrame(columns))
        active_rallies, state = (
            active_rallies[next_state < state_count],
            next_state[next_state < state_count],
        )
    return pl.concat(strokes).sort("match", "player", "rally", "step")


def simulate_query_logs() -> pl.DataFrame:
    """Simulate one more match under the policy of player "red", labeled as player "guest"."""
    return (
        simulate_sample_logs(match_count=1, rally_count=150)
        .filter(player="red")
        .with_columns(player=pl.lit("guest"))
    )
