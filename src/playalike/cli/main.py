"""The Typer application. Commands import their workflows lazily, so that `--help` is fast."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from playalike.cli import diagnosis, games, identification
from playalike.cli.options import (
    PLAIN_HELP_OPTIONS,
    AgentDirectory,
    Logs,
    Player,
    Scheduler,
    Seed,
    Style,
    Workers,
)
from playalike.cli.terminal import EXIT_FAILURE, print_table, print_text, run_job
from playalike.core.errors import InputError
from playalike.core.storage.directories import DirectoryKind, check_directory, write_files
from playalike.core.storage.files import check_replaceable, replace_file

if TYPE_CHECKING:
    from playalike.workflows.roster import Member

app = typer.Typer(
    help="From a player's logs, build an agent that plays like them, only better, and certify it.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    **PLAIN_HELP_OPTIONS,
)

_MAX_LISTED_PLAYERS = 50
_FRONTIER_OUTPUT = DirectoryKind(
    {"frontier.csv": rb"method,budget,gain", "frontier.svg": rb"<svg .*matplotlib\.axis"}
)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print_text(f"playalike {version('playalike')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool,
        Option(
            "--version", callback=_show_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    pass


@app.command()
def sample() -> None:
    """Write sample files to try the other commands on.

    Creates simulated logs (rallies.csv), a style file (style.toml) and a query for `identify`
    (visitor.csv) in the current directory.
    """
    logs, style, query = Path("rallies.csv"), Path("style.toml"), Path("visitor.csv")
    with run_job():
        from playalike.data.sample import (
            SAMPLE_STYLE_TOML,
            simulate_query_logs,
            simulate_sample_logs,
        )

        texts = {
            logs: simulate_sample_logs().write_csv(),
            style: SAMPLE_STYLE_TOML,
            query: simulate_query_logs().write_csv(),
        }
        for path in texts:
            check_replaceable(path, None)
        for path, text in texts.items():
            with replace_file(path, None) as temporary:
                temporary.write_text(text, encoding="utf-8")
    print_text(f"Wrote {logs}, {style} and {query}. Now run:")
    print_text(f"  playalike improve {logs} --style {style} --player red --out out/red")


@app.command()
def init(
    logs: Logs,
    out: Annotated[Path, Option(metavar="FILE", help="Style file to create.")] = Path("style.toml"),
    encoding: Annotated[
        str, Option(help="Encoding of text logs, such as utf-16 or windows-1252.")
    ] = "utf-8",
) -> None:
    """Draft a style file for LOGS, and list their players."""
    with run_job():
        from playalike.data.style_template import draft_style

        template = draft_style(logs, encoding)
        with replace_file(out, None) as temporary:
            temporary.write_text(template.text, encoding="utf-8")
    players = list(template.players.items())
    if players:
        print_text(f"Players ({len(players):,}):")
        print_table(
            [(name, f"{step_count:,} steps") for name, step_count in players[:_MAX_LISTED_PLAYERS]]
        )
    if len(players) > _MAX_LISTED_PLAYERS:
        print_text(f"  and {len(players) - _MAX_LISTED_PLAYERS:,} more")
    player_arguments = ["--player", players[0][0]] if players else []
    print_text(f"Wrote {out}. Check its state, action, situation and intent, and then run:")
    print_text(
        "  "
        + shlex.join(
            [
                "playalike",
                "improve",
                *map(str, logs),
                "--style",
                str(out),
                *player_arguments,
                "--out",
                "out",
            ]
        )
    )


@app.command()
def improve(
    logs: Logs,
    style: Style,
    out: Annotated[
        Path, Option(metavar="DIR", help="Output directory. An existing agent in it is replaced.")
    ],
    player: Player = None,
    drift: Annotated[
        float, Option(help="Drift budget: maximum distance from the player's style, from 0 to 1.")
    ] = 0.05,
    seed: Seed = 0,
    all_players: Annotated[
        bool,
        Option("--all-players", help="Build one agent per player, in subdirectories of --out."),
    ] = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Build a better agent in a player's style.

    Writes the agent, a certificate of its gain and drift, and an HTML report to --out.
    """
    with run_job():
        if (all_players and player) or (not all_players and (workers or scheduler)):
            raise InputError(
                "Conflicting options: --player cannot be combined with --all-players, and "
                "--workers and --scheduler require --all-players."
            )
    if all_players:
        with run_job() as progress:
            from playalike.workflows.roster import improve_roster

            executor_options: dict[str, Any] = {"workers": workers, "scheduler": scheduler}
            members = improve_roster(
                logs, style, out, drift, seed, progress=progress, **executor_options
            )
        _print_roster(members, out)
        return
    with run_job() as progress:
        from playalike.evaluation.certificate import Certificate
        from playalike.workflows.improve import improve_from_logs

        improve_from_logs(logs, style, player, drift, seed, out=out, progress=progress)
        # The saved certificate also includes any earlier audits of the same agent.
        certificate = Certificate.read(out / "certificate.json")
    print_text(f"{certificate.verdict.capitalize()}. {certificate.sentence()}")
    if certificate.reason:
        print_text(certificate.reason)
    else:
        print_table(
            [
                ("gain", f"{certificate.gain} {certificate.unit}"),
                ("drift", f"{certificate.drift} of a budget of {certificate.budget:g}"),
                ("estimator", str(certificate.evaluation and certificate.evaluation.estimator)),
            ]
        )
    print_text(f"Report: {out / 'report.html'}")


def _print_roster(members: list[Member], out: Path) -> None:
    rows = [
        (member.player, certificate.verdict, str(certificate.gain))
        if (certificate := member.certificate)
        else (member.player, "failed", member.error or "")
        for member in members
    ]
    print_table([("player", "verdict", "gain"), *rows[:_MAX_LISTED_PLAYERS]])
    failure_count = sum(member.certificate is None for member in members)
    print_text(
        f"{len(members):,} players, {failure_count:,} failed. The list: {out / 'roster.csv'}"
    )
    if failure_count:
        raise typer.Exit(EXIT_FAILURE)


@app.command()
def verify(
    folder: AgentDirectory,
    logs: Annotated[
        list[Path] | None,
        Option(metavar="PATH", help="Also refit the agent from these logs, and compare."),
    ] = None,
) -> None:
    """Check an agent's certificate by recomputing its results.

    Exits with status 1 if the results do not match, or if an audit refuted the certificate.
    """
    with run_job() as progress:
        from playalike.workflows.verify import verify

        verification = verify(folder, logs or None, progress=progress)
    basis = "logs" if logs else "evidence"
    if verification:
        print_text(f"Verified: the policy and the figures follow from the {basis}.")
    else:
        print_text("\n  ".join(["Failed.", *verification.failures]))
    if verification.unchecked:
        print_text(f"Unchecked: {', '.join(verification.unchecked)}.")
    for warning in verification.warnings:
        print_text(f"Warning: {warning}")
    if not verification:
        raise typer.Exit(EXIT_FAILURE)


@app.command()
def frontier(
    logs: Logs,
    style: Style,
    player: Player = None,
    drift: Annotated[
        list[float] | None,
        Option(help="Drift budget, from 0 to 1. Repeatable. [default: 0.01 0.02 0.05 0.1]"),
    ] = None,
    seed: Seed = 0,
    out: Annotated[
        Path, Option(metavar="DIR", help="Output directory for frontier.csv and frontier.svg.")
    ] = Path("frontier"),
) -> None:
    """Compare gain versus drift with the baseline methods.

    Writes a table and a plot to --out.
    """
    with run_job() as progress:
        from playalike.workflows.frontier import DEFAULT_BUDGETS, frontier_from_logs
        from playalike.workflows.reports.plots import plot_frontier

        check_directory(out, _FRONTIER_OUTPUT)
        result = frontier_from_logs(
            logs, style, player, drift or DEFAULT_BUDGETS, seed, progress=progress
        )
        texts = {"frontier.csv": result.table().write_csv(), "frontier.svg": plot_frontier(result)}
        write_files(out, _FRONTIER_OUTPUT, texts)
    rows = [
        (point.method, f"{point.budget:g}", str(point.gain), str(point.drift))
        for point in result.points
    ]
    print_table([("method", "budget", f"gain, in {result.unit}", "drift"), *rows])
    print_text(f"Table: {out / 'frontier.csv'}\nPlot: {out / 'frontier.svg'}")


app.command()(diagnosis.diagnose)
app.command()(identification.identify)
for command in (games.record, games.play, games.export, games.audit, games.promote, games.evolve):
    app.command()(command)
app.add_typer(identification.archive, name="archive")
