"""Improve both Slalom drivers, and plot the source, the agent and the unconstrained agent.

python examples/slalom.py out/slalom.png
"""

import sys
from pathlib import Path

import gymnasium
import numpy as np
from matplotlib.figure import Figure

import playalike
from playalike import slalom

DRIVERS = {"weaver": slalom.WEAVER, "hugger": slalom.HUGGER}
PLOTTED_EPISODE_COUNT = 25


def simulate_trajectory(agent, seed):
    """Return the distances and lateral positions in one Gymnasium episode, shape (2, steps + 1)."""
    env = gymnasium.make("Slalom-v0")
    state, is_truncated = env.reset(seed=seed)[0], False
    points = [(0.0, state[0])]
    agent.reset(seed)
    while not is_truncated:
        state, reward, _, is_truncated, _ = env.step(agent.act(state))
        points.append((points[-1][0] + reward, state[0]))
    return np.transpose(points)


def plot_trajectories(axes, agent, title):
    print(title.replace("\n", ": "))
    for seed in range(PLOTTED_EPISODE_COUNT):
        distances, lateral_positions = simulate_trajectory(agent, seed)
        axes.plot(distances, lateral_positions, color="tab:blue", alpha=0.35, linewidth=1)
        axes.plot(distances[-1], lateral_positions[-1], ".", color="black")
    for line in (-slalom.LANE_LINE, slalom.LANE_LINE):
        axes.axhline(line, color="grey", linestyle=":", linewidth=1)
    axes.set_title(title, fontsize=10)


def build_figure(**options):
    """Return the figure. `options` are passed to `improve_skills`."""
    figure = Figure(figsize=(13, 5.5), layout="constrained")
    rows = figure.subplots(len(DRIVERS), 3, sharex=True, sharey=True)
    for row, (name, driver) in zip(rows, DRIVERS.items(), strict=True):
        constrained, unconstrained = (
            playalike.improve_skills(slalom.GAME, driver, budget, **options) for budget in (0.05, 1)
        )
        plot_trajectories(
            row[0], constrained.agent.source(), f"the {name}\nscore {constrained.source_value:.1f}"
        )
        for axes, label, result in zip(
            row[1:], ("agent", "unconstrained"), (constrained, unconstrained), strict=True
        ):
            relative_gain, drift = result.gain.estimate / result.source_value, result.drift
            plot_trajectories(
                axes,
                result.agent,
                f"{label}\n{relative_gain:+.0%}, drift {drift.low:.3f} to {drift.high:.3f}",
            )
    figure.supxlabel("distance in five seconds")
    figure.supylabel("place across the strip")
    return figure


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    Path(sys.argv[1]).parent.mkdir(parents=True, exist_ok=True)
    build_figure().savefig(sys.argv[1], dpi=80)
