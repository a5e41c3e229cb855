"""False positive rate, power and time of `diagnose` on random MDPs; learned memory in a T-maze."""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from cues import MAZE_STYLE, STYLE, Maze, simulate_markov_logs

import playalike

STYLE_FILE = """
[columns]
player = "player"
episode = "episode"
state = "seen"
action = "move"
reward = "reward"
terminated = "over"

[style]
situation = []
intent = "move"
"""
POWER_RUN_COUNT = 20


def compute_null_p_value(seed):
    return playalike.diagnose(simulate_markov_logs(np.random.default_rng(seed)), STYLE).p_value


def detect_cue(cue, seed):
    """Return whether `diagnose` reports aliasing in 20,000 steps with `cue`."""
    logs = simulate_markov_logs(
        np.random.default_rng(seed), 20_000, (4, 10, 30, 100)[seed % 4], cue
    )
    return playalike.diagnose(logs, STYLE).aliased


def time_diagnose_command(step_count, state_count, cue):
    """Time `playalike diagnose` from the CSV file to the report, and return a line to print."""
    command = [Path(sys.executable).with_name("playalike"), "diagnose", "logs.csv"]
    with tempfile.TemporaryDirectory() as directory:
        logs = simulate_markov_logs(np.random.default_rng(0), step_count, state_count, cue)
        logs.write_csv(Path(directory, "logs.csv"))
        Path(directory, "style.toml").write_text(STYLE_FILE)
        start_time = time.perf_counter()
        subprocess.check_output([*command, "--style", "style.toml", "--out", "out"], cwd=directory)
        seconds = time.perf_counter() - start_time
    return f"{len(logs):,} steps, {state_count:,} states, cue {cue}: {seconds:.1f} s"


def measure_maze_win_rate(episode_count, seed):
    rng, maze = np.random.default_rng(seed), Maze()
    agent = playalike.improve_from_logs(maze.simulate_logs(episode_count, rng), MAZE_STYLE).agent
    return maze.measure_returns(agent, 4_000, rng).mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nulls", type=int, default=2_000)
    parser.add_argument("--first-seed", type=int, default=10_000)
    options = parser.parse_args()
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        seeds = range(options.first_seed, options.first_seed + options.nulls)
        p_values = np.array(list(pool.map(compute_null_p_value, seeds, chunksize=10)))
        print(*(f"p ≤ {level}: {np.mean(p_values <= level):.2%}" for level in (0.05, 0.2, 0.5)))
        for strength, channel in itertools.product((0.1, 0.3), ("reward", "next state", "action")):
            for lag in (1, 3, 10):
                detection_count = sum(
                    pool.map(
                        detect_cue,
                        itertools.repeat((lag, channel, strength)),
                        seeds[:POWER_RUN_COUNT],
                    )
                )
                print(
                    f"{channel}, {lag} back, strength {strength}: "
                    f"{detection_count} of {POWER_RUN_COUNT}",
                    flush=True,
                )
        for episode_count in (200, 500, 1_000, 4_000):
            win_rates = list(
                pool.map(measure_maze_win_rate, itertools.repeat(episode_count), seeds[:10])
            )
            print(
                f"T-maze, {episode_count:,} episodes: wins {np.mean(win_rates):.1%}, "
                f"at worst {min(win_rates):.1%}"
            )
    for case in itertools.product((100_000, 1_000_000), (100, 10_000), (None, (3, "reward", 0.3))):
        print(time_diagnose_command(*case), flush=True)
