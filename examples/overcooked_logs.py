"""Convert the Overcooked human trials into logs that playalike reads.

The trials are by Carroll et al. (2019), "On the Utility of Learning about Humans for Human-AI
Coordination", and are distributed in the `overcooked-ai` package (MIT license). This script
downloads that package with pip, and keeps the 16 pairs of cooks in the `cramped_room` layout.

    python examples/overcooked_logs.py out/overcooked.csv
"""

import ast
import hashlib
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pandas as pd

PACKAGE = "overcooked-ai==1.1.0"
# Unpickling executes code, so the archive is opened only if it has this digest.
SHA256 = "478bf319274bdb6c5bede8048ee901d088912353111ab85e9fb2bf389c6ccddf"
TRIALS_PATH = "overcooked_ai-1.1.0/src/overcooked_ai_py/data/human_data/clean_{}_trials.pickle"
DIRECTIONS = {(0, -1): "up", (0, 1): "down", (-1, 0): "left", (1, 0): "right", (0, 0): "stay"}
COOKING_TICKS = 20


def download_trials() -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as directory:
        requirements_path = Path(directory, "requirements.txt")
        requirements_path.write_text(f"{PACKAGE} --hash=sha256:{SHA256}")
        pip_arguments = [
            "download",
            "--quiet",
            "--no-deps",
            "--dest",
            directory,
            "--requirement",
            requirements_path,
        ]
        if subprocess.run([sys.executable, "-m", "pip", *pip_arguments]).returncode:
            sys.exit(f"pip could not fetch {PACKAGE}. Check the network, and try again.")
        [archive] = Path(directory).glob("*.tar.gz")
        if hashlib.sha256(archive.read_bytes()).hexdigest() != SHA256:
            sys.exit(f"{archive.name} is not the published archive.")
        with tarfile.open(archive) as tar_file:
            split_files = [
                tar_file.extractfile(TRIALS_PATH.format(split)) for split in ("train", "test")
            ]
            return pd.concat(map(pd.read_pickle, split_files))


def get_pot_status(state: dict) -> str:
    _, onion_count, cooking_ticks = state["objects"].get("2,0", {}).get("state", ("onion", 0, 0))
    if onion_count == 3:
        return "ready" if cooking_ticks >= COOKING_TICKS else "cooking"
    return ("empty", "1 onion", "2 onions")[onion_count]


def iterate_steps(ticks: pd.DataFrame):
    """Yield one log row for each cook at each tick in the `cramped_room` layout."""
    for tick in ticks[ticks.layout_name == "cramped_room"].itertuples():
        state, actions = ast.literal_eval(tick.state), ast.literal_eval(tick.joint_action)
        held_objects = [
            cook.get("held_object", {}).get("name", "nothing") for cook in state["players"]
        ]
        for seat, (cook, action) in enumerate(zip(state["players"], actions, strict=True)):
            yield {
                "cook": f"cook {tick.workerid_num}{'AB'[seat]}",
                "pair": tick.workerid_num,
                "tick": int(tick.cur_gameloop),
                "x": cook["position"][0],
                "y": cook["position"][1],
                "facing": DIRECTIONS[tuple(cook["orientation"])],
                "holding": held_objects[seat],
                "partner": held_objects[1 - seat],
                "pot": get_pot_status(state),
                "action": "interact" if action == "INTERACT" else DIRECTIONS[tuple(action)],
                "reward": tick.reward_norm,
            }


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    path = Path(sys.argv[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_suffix(".part")
    pd.DataFrame(iterate_steps(download_trials())).to_csv(partial_path, index=False)
    partial_path.replace(path)
