"""Rendering of the HTML reports from Jinja templates. User-supplied text is always escaped."""

import re
from typing import Any

import jinja2
from markupsafe import Markup

from playalike.core.intervals import format_number, format_p_value
from playalike.evaluation.certificate import Certificate
from playalike.evaluation.frontier_points import Frontier
from playalike.inference.identification.results import NOBODY, Identification, format_probability
from playalike.tabular.aliasing.diagnosis import Diagnosis
from playalike.tabular.policy_changes import Changes
from playalike.workflows.reports.plots import (
    plot_beliefs,
    plot_frontier,
    plot_horizon_gap,
    plot_lags,
    plot_probe,
)

_TOP_PLAYER_COUNT = 5
_MAX_PLOTS = 20
# User-supplied text is escaped, so it cannot contain either delimiter.
_VERDICT_BLOCK = re.compile(
    r'<span class="verdict .*?(?=<p class="soft">The <i>clone</i>)', re.DOTALL
)


def render_improvement(
    certificate: Certificate, changes: Changes, frontier: Frontier | None
) -> str:
    """Return the HTML report of one agent."""
    plot = frontier and Markup(plot_frontier(frontier, certificate.budget))
    metrics = certificate.candidate or certificate
    return _render_template(
        "improvement.html",
        certificate=certificate,
        metrics=metrics,
        changes=changes,
        frontier=frontier,
        plot=plot,
    )


def replace_verdict(page: str, certificate: Certificate) -> str:
    """Return the saved report `page` with the verdict and the latest audit of `certificate`."""
    block = _render_template("verdict.html", certificate=certificate)
    page = _VERDICT_BLOCK.sub(lambda _: block, page, count=1)
    return page.replace(": improved</title>", f": {certificate.verdict}</title>", 1)


def render_identification(identification: Identification) -> str:
    """Return the HTML report of a player identification."""
    plotted_suspects = list(identification.suspects.values())[:_MAX_PLOTS]
    plots = {
        suspect.name: Markup(plot_beliefs(suspect, _TOP_PLAYER_COUNT))
        for suspect in plotted_suspects
    }
    return _render_template(
        "identification.html",
        identification=identification,
        plots=plots,
        top_player_count=_TOP_PLAYER_COUNT,
        nobody=NOBODY,
    )


def render_diagnosis(diagnosis: Diagnosis) -> str:
    """Return the HTML report of a state aliasing diagnosis."""
    plots = {"lags": plot_lags(diagnosis.findings)} if diagnosis.findings else {}
    if diagnosis.checks.horizon:
        plots["horizon"] = plot_horizon_gap(diagnosis.checks.horizon)
    if diagnosis.checks.probe:
        plots["probe"] = plot_probe(diagnosis.checks.probe)
    return _render_template(
        "diagnosis.html",
        diagnosis=diagnosis,
        plots={name: Markup(svg) for name, svg in plots.items()},
    )


def _render_template(template_name: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("playalike.workflows.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": format_number,
        "p_value": format_p_value,
        "percent": _format_percent,
        "probability": format_probability,
        "count": "{:,}".format,
    }
    return environment.get_template(template_name).render(values)


def _format_percent(fraction: float, digits: int = 0) -> str:
    return f"{fraction:.{1 if 0 < fraction < 0.0095 else digits}%}"
