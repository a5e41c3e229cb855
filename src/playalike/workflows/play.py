"""The `playalike record` and `playalike play` workflows."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from playalike.core import validation
from playalike.core.errors import wrap_user_errors
from playalike.core.intervals import Estimate, estimate_clustered_mean
from playalike.core.limits import MAX_PAIRS
from playalike.core.progress import Progress, Stage, ignore_progress
from playalike.data.spaces import read_reward
from playalike.runtime.agent import load
from playalike.runtime.engines.game import Game, GameLike, play_episode
from playalike.runtime.engines.log_file import LogFile
from playalike.runtime.engines.recording import record

# The seeds of audits and promotion tests are greater than this, so they are never in a recording.
MAX_RECORDING_SEED = 2**29


@dataclass(frozen=True)
class Scores:
    """The mean return of a set of episodes, and their counts of steps and of fallback steps."""

    mean_return: Estimate
    episodes: int
    steps: int
    fallbacks: int


def play(
    folder: str | PathLike[str],
    game: GameLike,
    episodes: int = 100,
    seed: int = 0,
    *,
    clone: bool = False,
    logs: str | PathLike[str] | None = None,
    render: bool = False,
    progress: Progress = ignore_progress,
) -> Scores:
    """Play an agent, or its clone, on consecutive seeds from `seed`. With `logs`, record them."""
    game, agent = Game.from_game_like(game), load(folder).clone() if clone else load(folder)
    seed = _skip_recorded_seeds(seed, logs) if logs else seed
    env = game.make_env(**{"render_mode": "human"} if render else {})
    env = record(env, logs, "clone" if clone else "agent", game.observe) if logs else env
    with closing(env):
        seat = game.build_seat(agent, env)
        episode_results = _run_episodes(
            lambda episode_seed: play_episode(seat, env, episode_seed).rewards,
            episodes,
            seed,
            progress,
        )
    return _summarize_episodes(episode_results, agent.fallbacks)


def record_policy(
    policy: Callable[[Any], Any],
    game: Game,
    logs: Path,
    player: str,
    episode_count: int,
    seed: int,
    progress: Progress = ignore_progress,
) -> Scores:
    """Play `policy`, a function from observation to action, and append its episodes to `logs`."""

    @wrap_user_errors("The game or the policy")
    def run_episode(seed: int) -> list[float]:
        observation, rewards = env.reset(seed=seed)[0], []
        while True:
            observation, reward, is_terminated, is_truncated, _ = env.step(policy(observation))
            rewards.append(read_reward(reward))
            if is_terminated or is_truncated:
                return rewards

    seed = _skip_recorded_seeds(seed, logs)
    with closing(record(game.make_env(), logs, player, game.observe)) as env:
        return _summarize_episodes(_run_episodes(run_episode, episode_count, seed, progress), 0)


def _skip_recorded_seeds(seed: int, logs: str | PathLike[str]) -> int:
    """Offset `seed` by the episodes already in `logs`, so that re-recording adds no duplicates."""
    return validation.validate_integer("seed", seed, 0) + LogFile(Path(logs), "").next_episode


def _run_episodes(
    run_episode: Callable[[int], list[float]], episode_count: int, seed: int, progress: Progress
) -> list[tuple[float, int]]:
    """Return (return, step count) for each episode. `run_episode` maps a seed to its rewards."""
    episode_count, stage = (
        validation.validate_integer("episodes", episode_count, 1, MAX_PAIRS),
        Stage(progress, "Playing"),
    )
    first_seed, results = (
        validation.validate_integer("seed", seed, 0, MAX_RECORDING_SEED - episode_count),
        [],
    )
    for index in range(episode_count):
        rewards = run_episode(first_seed + index)
        results.append((sum(rewards), len(rewards)))
        stage.report_progress(0, (index + 1) / episode_count)
    return results


def _summarize_episodes(episode_results: list[tuple[float, int]], fallback_count: int) -> Scores:
    returns, step_counts = np.transpose(episode_results)
    mean_return = estimate_clustered_mean(returns, np.arange(len(returns)), "sampled")
    return Scores(mean_return, len(returns), int(step_counts.sum()), fallback_count)
