"""The player identification commands: `identify` and the `archive` subcommands."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import playalike
from playalike.cli.options import PLAIN_HELP_OPTIONS, Json, Logs, NobodyPrior, Report, Style
from playalike.cli.terminal import print_table, print_text, run_job

if TYPE_CHECKING:
    from playalike.inference.identification.results import Identification
    from playalike.inference.identification.store import Change

archive = typer.Typer(
    help="Store, correct and identify logs of unknown people.", **PLAIN_HELP_OPTIONS
)

ArchiveFile = Annotated[Path, Argument(metavar="ARCHIVE", help="Archive file (SQLite).")]
SourceId = Annotated[str, Argument(help="Source ID: your name for one log segment.")]
Person = Annotated[
    str | None,
    Option(metavar="LABEL", help="Label of the segment's person. Overrides its player column."),
]

_MAX_RANKED_PLAYERS = 5


def identify(
    logs: Logs,
    style: Style,
    query: Annotated[
        list[Path], Option(metavar="LOGS", help="Logs of one or more unknown people.")
    ],
    nobody: NobodyPrior = None,
    as_json: Json = False,
    out: Report = None,
) -> None:
    """Identify who played the --query logs.

    Ranks the players in LOGS, and "nobody in the catalog", by probability.
    """
    with run_job() as progress:
        result = playalike.identify(logs, style, query, nobody=nobody, out=out, progress=progress)
    _print_identification(result, as_json, out)


@archive.command()
def add(
    file: ArchiveFile, source: SourceId, play: Logs, style: Style, person: Person = None
) -> None:
    """Add a log segment under a new source ID.

    Creates the archive if it does not exist.
    """
    with run_job():
        _print_change(playalike.Archive(file).add(source, play, style, person))


@archive.command()
def revise(
    file: ArchiveFile,
    source: SourceId,
    play: Annotated[Path | None, Argument(help="Log file with the corrected rows.")] = None,
    style: Annotated[
        Path | None, Option(metavar="FILE", help="Style file. Required with PLAY.")
    ] = None,
    person: Person = None,
) -> None:
    """Replace a source's rows, or relabel its person.

    Also restores a retracted source.
    """
    with run_job():
        _print_change(playalike.Archive(file).revise(source, play, style, person))


@archive.command()
def retract(file: ArchiveFile, source: SourceId) -> None:
    """Exclude a source from identification.

    Its rows stay in the archive, and `revise` restores it.
    """
    with run_job():
        _print_change(playalike.Archive(file).retract(source))


@archive.command()
def who(
    file: ArchiveFile,
    logs: Logs,
    style: Style,
    nobody: NobodyPrior = None,
    as_json: Json = False,
    out: Report = None,
) -> None:
    """Identify the archive's people among the players in LOGS."""
    with run_job() as progress:
        result = playalike.Archive(file).who(logs, style, nobody=nobody, out=out, progress=progress)
    _print_identification(result, as_json, out)


@archive.command()
def history(
    file: ArchiveFile,
    source: Annotated[str | None, Argument(help="Show only the changes to this source ID.")] = None,
    as_json: Json = False,
) -> None:
    """List the changes made to the archive."""
    with run_job():
        changes = playalike.Archive(file).history(source)
    if as_json:
        keys = ("number", "time", "action", "source", "person", "digest", "steps")
        print_text(
            json.dumps(
                {"changes": [{key: getattr(change, key) for key in keys} for change in changes]},
                indent=2,
            )
        )
        return
    rows = [
        (
            str(change.number),
            change.time,
            change.action,
            change.source,
            change.person or "",
            f"{change.steps:,}",
            change.digest[:12],
        )
        for change in changes
    ]
    print_table([("change", "time", "action", "source", "person", "steps", "digest"), *rows])


def _print_change(change: Change) -> None:
    verb = {"add": "Added", "revise": "Revised", "retract": "Retracted"}[change.action]
    suffix = f" of {change.person}" if change.person else ""
    print_text(
        f'{verb} "{change.source}": {change.steps:,} steps{suffix}. This is change {change.number}.'
    )


def _print_identification(result: Identification, as_json: bool, out: Path | None) -> None:
    from playalike.inference.identification.results import NOBODY, format_probability

    if as_json:
        print_text(result.to_json())
        return
    for suspect in result.suspects.values():
        print_text(f"{suspect.name}, {suspect.steps[-1]:,} steps:")
        print_table(
            [
                (player or NOBODY, format_probability(probability))
                for player, probability in suspect.leaders(_MAX_RANKED_PLAYERS).items()
            ]
        )
    scale = result.calibration.scales[-1]
    print_text(
        f"On {scale.steps:,} steps from each of {scale.sessions:,} held-out sessions, the first "
        f"name was right {scale.accuracy:.0%} of the time, and claimed {scale.confidence:.0%}."
    )
    for caveat in result.caveats():
        print_text(caveat)
    if out:
        print_text(f"Report: {out / 'report.html'}")
