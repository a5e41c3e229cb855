"""Gain at equal drift in known MDPs: `improve` against piKL and mixing with the optimal policy."""

import argparse
import time
from importlib.util import find_spec
from pathlib import Path

import gymnasium
import numpy as np

import playalike
from playalike import Semantics, World

ICU_STYLES = {
    "SOFA 4/6/8/10; fluid?, vasopressor?": ((4, 6, 8, 10), lambda f, v: 2 * (f > 0) + (v > 0)),
    "SOFA 8; vasopressor?": ((8,), lambda f, v: v > 0),
    "SOFA 5/7/9; three levels of each": ((5, 7, 9), lambda f, v: 3 * ((f + 1) // 2) + (v + 1) // 2),
    "SOFA 3 to 12; fluid level": (range(3, 13), lambda f, v: f),
}


def load_icu_sepsis(sofa_edges, encode_intent):
    """Return the world, semantics, clinicians' policy and horizon of ICU-Sepsis.

    The MDP is by Choudhary, Gupta and Thomas (2024). `sofa_edges` bin the SOFA score into
    situations, and `encode_intent` maps the fluid and vasopressor levels, 0 to 4, to an intent.
    """
    data = np.load(Path(find_spec("icu_sepsis").origin).parent / "envs/assets/dynamics.npz")
    transitions, is_terminal = data["tx_mat"], np.arange(len(data["d_0"])) >= 713
    rewards = (transitions * data["r_mat"]).sum(axis=2)
    situation = np.where(is_terminal, -1, np.digitize(data["sofa_scores"], sofa_edges))
    semantics = Semantics(situation, encode_intent(*np.divmod(np.arange(25), 5)))
    return (
        World(transitions, rewards, data["d_0"], 1, is_terminal),
        semantics,
        data["expert_policy"],
        200,
    )


def build_epsilon_greedy_policy(world, epsilon):
    """Return the optimal policy, mixed with the uniform policy with weight `epsilon`."""
    return (1 - epsilon) * playalike.solve_unconstrained(world).policy + epsilon / world.n_actions


def build_taxi():
    world = World.from_gymnasium(gymnasium.make("Taxi-v4"))
    is_aboard = np.arange(500) // 4 % 5 == 4
    return (
        world,
        Semantics(is_aboard, [0, 0, 0, 0, 1, 1]),
        build_epsilon_greedy_policy(world, 0.3),
        50,
    )


def build_frozen_lake():
    world = World.from_gymnasium(gymnasium.make("FrozenLake-v1", map_name="8x8"))
    row, column = np.divmod(np.arange(64), 8)
    quadrant = np.where(world.terminal, -1, 2 * (row // 4) + column // 4)
    return world, Semantics(quadrant, [0, 1, 0, 1]), build_epsilon_greedy_policy(world, 0.3), 100


def build_arena():
    game = playalike.arena()
    return game.world, game.semantics, game.source, 20


WORLDS = {f"ICU: {name}": lambda s=style: load_icu_sepsis(*s) for name, style in ICU_STYLES.items()}
WORLDS |= {"arena": build_arena, "Taxi": build_taxi, "FrozenLake": build_frozen_lake}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="run only the worlds whose names contain one of these"
    )
    name_filters = parser.parse_args().names or [""]
    playalike.improve(*build_arena()[:3])  # Compile the kernels before timing.
    for name, build_problem in WORLDS.items():
        if not any(substring in name for substring in name_filters):
            continue
        world, semantics, source, horizon = build_problem()
        for budget in (0.02, 0.05):
            problem, start_time = (world, semantics, source, budget, horizon), time.perf_counter()
            result = playalike.improve(*problem)
            seconds = time.perf_counter() - start_time
            baselines = playalike.frontier(*problem, methods=["piKL", "mixing"])
            best_baseline = max(baselines.points, key=lambda point: point.gain.estimate)
            print(
                f"{name:<42} drift {result.drift.estimate:.4f} of {budget}: gain "
                f"{result.gain.estimate:.4f} in {seconds:4.1f} s; {best_baseline.method} "
                f"{best_baseline.gain.estimate:.4f} at {best_baseline.drift.estimate:.4f}; "
                f"ratio {result.gain.estimate / best_baseline.gain.estimate:.2f}",
                flush=True,
            )
