"""The `diagnose` command, which tests the logged state for the Markov property."""

from textwrap import indent
from typing import Annotated

from typer import Option

import playalike
from playalike.cli.options import Json, Logs, Report, Seed, Style
from playalike.cli.terminal import print_table, print_text, run_job

_MAX_LISTED_STATES = 5


def diagnose(
    logs: Logs,
    style: Style,
    player: Annotated[
        str | None, Option(metavar="NAME", help="Test only this player. [default: all players]")
    ] = None,
    seed: Seed = 0,
    as_json: Json = False,
    out: Report = None,
) -> None:
    """Test whether history matters beyond the logged state.

    Lists the most affected states, and the unused columns or memory that would help.
    """
    with run_job() as progress:
        diagnosis = playalike.diagnose(logs, style, player, seed, out=out, progress=progress)
    if as_json:
        print_text(diagnosis.to_json())
        return
    from playalike.core.intervals import format_p_value

    print_text(diagnosis.sentence())
    rows = [
        (
            finding.channel,
            format_p_value(finding.p_value),
            f"{finding.effect:.1%}",
            finding.cue or "",
        )
        for finding in diagnosis.findings
    ]
    if rows:
        print_table([("predicting", "p-value", "explained", "mostly by"), *rows])
    if diagnosis.states:
        print_text("The worst states:")
        print_text(indent("\n".join(map(str, diagnosis.states[:_MAX_LISTED_STATES])), "  "))
    if diagnosis.columns:
        print_text("Unused columns that would help, if they are known before the action:")
        print_table(
            [
                (candidate.column, f"removes {candidate.removes:.0%} for the {candidate.channel}")
                for candidate in diagnosis.columns
            ]
        )
    if diagnosis.memory:
        print_text(f"A small memory helps: {', and '.join(diagnosis.memory)}.")
    if out is not None:
        print_text(f"Report: {out / 'report.html'}")
