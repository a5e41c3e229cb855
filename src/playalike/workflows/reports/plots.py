"""Plots for the reports, rendered as deterministic SVG text."""

import io
import warnings
from collections.abc import Mapping
from threading import Lock
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from playalike.evaluation.frontier_points import AGENT_METHOD, Frontier
from playalike.inference.identification.results import NOBODY, Suspect
from playalike.tabular.aliasing.diagnosis import Finding
from playalike.tabular.aliasing.memory_checks import HorizonGap, Probe

_MAX_NAME_LENGTH = 28
_METHOD_STYLES = {
    AGENT_METHOD: ("#0b6e4f", "o"),
    "piKL": ("#3d6cb3", "s"),
    "SPIBB": ("#b8690f", "^"),
    "mixing": ("#7a7a7a", "D"),
}
# Matplotlib's rcParams are global, and a worker may run several jobs in threads.
_RC_LOCK = Lock()
_RC_PARAMS: Any = {
    "svg.hashsalt": "playalike",
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "font.size": 11,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def plot_frontier(frontier: Frontier, budget: float | None = None) -> str:
    """Plot gain against drift, with 95% intervals."""
    with _RC_LOCK, rc_context(_RC_PARAMS):
        figure = Figure(figsize=(5.4, 3.6), layout="constrained")
        axes = figure.subplots()
        axes.axhline(0, color="#cccccc", linewidth=1)
        for method, (color, marker) in _METHOD_STYLES.items():
            if not (points := frontier.of(method)):
                continue
            drifts, gains = (
                [point.drift.estimate for point in points],
                [point.gain.estimate for point in points],
            )
            line_width = 2.2 if method == AGENT_METHOD else 1.2
            line_style: Any = {
                "color": color,
                "linewidth": line_width,
                "marker": marker,
                "label": method,
            }
            axes.plot([0, *drifts], [0, *gains], markevery=slice(1, None), **line_style)
            interval_style: Any = {"color": color, "alpha": 0.4, "linewidth": 1.2}
            axes.vlines(
                drifts,
                [point.gain.low for point in points],
                [point.gain.high for point in points],
                **interval_style,
            )
            axes.hlines(
                gains,
                [point.drift.low for point in points],
                [point.drift.high for point in points],
                **interval_style,
            )
        if budget:
            axes.axvline(budget, color="#444444", linestyle=":", linewidth=1.2, label="budget")
        axes.set(xlabel="drift", ylabel=f"gain ({frontier.unit})", xlim=(0, None))
        axes.legend(frameon=False, loc="upper left", fontsize=10)
        return _render_svg(figure)


def plot_beliefs(suspect: Suspect, player_count: int) -> str:
    """Plot the posterior of the `player_count` likeliest players, and of nobody, by step count."""
    with _RC_LOCK, rc_context(_RC_PARAMS):
        figure = Figure(figsize=(5.4, 4), layout="constrained")
        axes = figure.subplots()
        top_players = suspect.leaders(player_count)
        for player in top_players:
            options: Any = {"color": "#444444", "linestyle": ":"} if player is None else {}
            axes.plot(suspect.steps, suspect.beliefs[:, suspect.players.index(player)], **options)
        axes.set(xlabel="steps seen", ylabel="probability", xlim=(0, None), ylim=(-0.02, 1.02))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        names = [_format_legend_label(player or NOBODY) for player in top_players]
        options = {"loc": "outside lower center", "ncols": 2, "frameon": False, "fontsize": 10}
        figure.legend(axes.lines, names, **options)
        return _render_svg(figure)


def plot_lags(findings: list[Finding]) -> str:
    """Plot the maximum screening score of each channel against the lag of the history feature."""
    lines = {finding.channel: dict(enumerate(finding.by_lag, 1)) for finding in findings}
    return _plot_curves(lines, "steps back", "screening score")


def plot_horizon_gap(horizon_gap: HorizonGap) -> str:
    """Plot the open-loop and the one-step prediction error against the prediction horizon."""
    errors = {
        "running on by itself": horizon_gap.rollout,
        "from the true last state": horizon_gap.one_step,
    }
    lines = {name: dict(enumerate(error_rates, 1)) for name, error_rates in errors.items()}
    return _plot_curves(lines, "steps ahead", "states missed", is_fraction=True)


def plot_probe(probe: Probe) -> str:
    """Plot a probe's accuracy against the lag, with the majority-class baseline."""
    accuracy = dict(enumerate(interval.estimate for interval in probe.accuracy))
    lines = {"from the state": accuracy, "by guessing": dict.fromkeys(accuracy, probe.chance)}
    return _plot_curves(lines, "steps since the cue", "cues named", is_fraction=True)


def _plot_curves(
    lines: Mapping[Any, dict[int, float]], x_label: str, y_label: str, is_fraction: bool = False
) -> str:
    with _RC_LOCK, rc_context(_RC_PARAMS):
        figure = Figure(figsize=(5.4, 3.4), layout="constrained")
        axes = figure.subplots()
        for (name, points), (color, marker) in zip(
            lines.items(), _METHOD_STYLES.values(), strict=False
        ):
            axes.plot(
                *zip(*points.items(), strict=True),
                color=color,
                marker=marker,
                markersize=4,
                label=name,
            )
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if is_fraction:
            axes.set_ylim(-0.02, 1.02)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend(frameon=False, fontsize=10)
        return _render_svg(figure)


def _format_legend_label(name: str) -> str:
    name = "".join(filter(str.isprintable, name))
    return name if len(name) <= _MAX_NAME_LENGTH else name[: _MAX_NAME_LENGTH - 1] + "…"


def _render_svg(figure: Figure) -> str:
    buffer, metadata = io.StringIO(), dict.fromkeys(("Date", "Creator", "Type", "Format"))
    with warnings.catch_warnings():
        # The browser draws the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="svg", metadata=metadata)
    return buffer.getvalue()[buffer.getvalue().index("<svg") :]
