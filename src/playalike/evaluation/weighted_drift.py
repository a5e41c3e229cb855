"""Model-free drift from logs, by importance-weighting the player's paths to the agent's."""

import numpy as np
from scipy import special

from playalike.core.arrays import Floats, find_first_indices, sum_by_index
from playalike.core.intervals import ALPHA, Estimate, select_largest
from playalike.evaluation.inputs import HeldOutSteps
from playalike.evaluation.observer import (
    WeightedPaths,
    estimate_observer_advantage,
    split_into_windows,
)

_MAX_STEPS = 1_000_000


def estimate_weighted_drift(steps: HeldOutSteps, step_ratio: Floats) -> Estimate:
    """Return the larger of the drifts over first windows of episodes, and over all windows.

    Args:
        steps: only the first `_MAX_STEPS` on-policy steps are used.
        step_ratio: the agent's action probability divided by the clone's, at each on-policy step.
    """
    rows, step_ratio = np.flatnonzero(steps.is_on_policy)[:_MAX_STEPS], step_ratio[:_MAX_STEPS]
    is_start = ~steps.follows_previous[rows]
    episode, is_visible = np.cumsum(is_start) - 1, steps.is_visible[rows]
    # Each step emits up to three symbols: an episode's first situation, an intent and a situation.
    columns = np.column_stack(
        [steps.situation[rows], steps.intent[rows], steps.next_situation[rows]]
    )
    is_emitted = np.column_stack([is_start, is_visible, is_visible])
    lengths = 1 + 2 * np.bincount(episode[is_visible], minlength=episode[-1] + 1)
    symbols, window_episode, index = split_into_windows(
        columns[is_emitted] + 1, lengths, steps.horizon
    )

    preceding_visible_count = np.cumsum(is_visible) - is_visible
    window_index = (preceding_visible_count - preceding_visible_count[is_start][episode]) // (
        symbols.shape[1] // 2
    )
    # Steps after the last visible one of a full window belong to no window.
    is_counted = window_index < np.bincount(window_episode)[episode]
    window = (find_first_indices(window_episode)[episode] + window_index)[is_counted]
    log_weight = sum_by_index(window, np.log(step_ratio.clip(min=1e-12))[is_counted], len(symbols))
    weights = np.array([np.ones(len(symbols)), np.exp(log_weight.clip(max=100))])

    # With few episodes, each window is treated as a cluster.
    has_many_episodes = len(lengths) >= len(symbols) ** 0.5
    paths = WeightedPaths(
        symbols, window_episode if has_many_episodes else np.arange(len(symbols)), weights
    )
    samples = [paths] + [paths[np.flatnonzero(index == 0)]] * bool(
        index.any() and has_many_episodes
    )
    return select_largest(*map(_bound_drift, samples))


def _bound_drift(paths: WeightedPaths) -> Estimate:
    """Return the observer's advantage, capped by the total variation of full trajectories."""
    critical_value = float(special.ndtri(1 - ALPHA / 2))
    advantage = estimate_observer_advantage(paths, critical_value, "held-out")
    shortfall = (1 - paths.weights[1]).clip(min=0)
    bound = float(shortfall.mean() + critical_value * shortfall.std() / len(shortfall) ** 0.5)
    return Estimate(
        min(advantage.estimate, bound),
        min(advantage.low, bound),
        min(advantage.high, bound),
        "held-out",
    )
