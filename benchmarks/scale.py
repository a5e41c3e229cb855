"""Time and peak memory of `playalike improve` on large logs, from CSV file to agent directory."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import polars as pl
from scipy import special
from simulated import sample_rows

STATE_COUNT, ZONE_COUNT, KIND_COUNT, AIM_COUNT, SUCCESSOR_COUNT, PLAYER_COUNT, GROUP_COUNT = (
    10_000,
    10,
    3,
    3,
    8,
    20,
    500,
)
TERMINATION_PROBABILITY = 0.05
STYLE = """
[columns]
player = "player"
episode = "episode"
step = "step"
group = "group"
state = ["zone", "spot"]
action = ["kind", "aim"]
reward = "reward"
terminated = "terminated"

[style]
situation = ["zone"]
intent = ["kind"]
horizon = 20
"""


def write_logs(path, step_count, states=STATE_COUNT):
    """Write about `step_count` steps of a sparse MDP with `states` states to a CSV file.

    Each action leads to one of 8 successors, or terminates the episode with a reward of 1 or -1.
    """
    rng, action_count = np.random.default_rng(0), KIND_COUNT * AIM_COUNT
    successors = rng.integers(states, size=(states, action_count, SUCCESSOR_COUNT))
    win_probability = special.expit(
        rng.normal(size=(states, action_count)) + rng.normal(size=action_count) / 2
    )
    policies = special.softmax(rng.normal(size=(PLAYER_COUNT, states, action_count)) / 2, axis=-1)
    episode, frames = np.arange(round(step_count * TERMINATION_PROBABILITY)), []
    state = rng.integers(states, size=len(episode))
    while active_count := len(episode):
        group = episode % GROUP_COUNT
        player = (group + episode // GROUP_COUNT % 2) % PLAYER_COUNT
        action, is_terminated = (
            sample_rows(policies[player, state], rng),
            rng.random(active_count) < TERMINATION_PROBABILITY,
        )
        columns = {"player": player, "group": group, "episode": episode, "step": len(frames)}
        columns |= {"zone": state % ZONE_COUNT, "spot": state // ZONE_COUNT}
        columns |= {
            "kind": action // AIM_COUNT,
            "aim": action % AIM_COUNT,
            "terminated": is_terminated,
        }
        reward = is_terminated * np.where(
            rng.random(active_count) < win_probability[state, action], 1, -1
        )
        frames.append(pl.DataFrame(columns | {"reward": reward}))
        next_state = successors[state, action, rng.integers(SUCCESSOR_COUNT, size=active_count)]
        episode, state = episode[~is_terminated], next_state[~is_terminated]
    pl.concat(frames).sort("episode", "step").write_csv(path)


def measure_improve_command(directory, step_count):
    """Return the elapsed seconds, the peak RSS in gigabytes, and the standard output of one run."""
    # On Linux a child inherits its parent's peak RSS, so the logs are built in another process.
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        pool.submit(write_logs, directory / "logs.csv", step_count).result()
    (directory / "style.toml").write_text(STYLE)
    command = [Path(sys.executable).with_name("playalike"), "improve", "logs.csv", "--player", "0"]
    command += ["--style", "style.toml", "--out", "out"]
    start_time = time.perf_counter()
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True) as process:
        output, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    if status:
        sys.exit(f"playalike improve failed on {step_count:,} steps.")
    return time.perf_counter() - start_time, usage.ru_maxrss * 1024 / 1e9, output


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="*", default=[1_000_000, 10_000_000])
    for step_count in parser.parse_args().steps:
        with tempfile.TemporaryDirectory() as directory:
            seconds, gigabytes, output = measure_improve_command(Path(directory), step_count)
        print(
            f"{step_count:,} steps, {STATE_COUNT:,} states: "
            f"{seconds:.0f} s, {gigabytes:.2f} GB\n{output}"
        )
