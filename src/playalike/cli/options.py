"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

PLAIN_HELP_OPTIONS: dict[str, Any] = {"no_args_is_help": True, "rich_markup_mode": None}

Logs = Annotated[
    list[Path],
    Argument(
        help="Log files, directories or glob patterns (CSV, TSV, Parquet, JSON, Arrow, Excel)."
    ),
]
Style = Annotated[
    Path, Option(metavar="FILE", help="Style file. Create one with `playalike init`.")
]
Player = Annotated[
    str | None,
    Option(metavar="NAME", help="Player to model. Required if the logs have several players."),
]
Seed = Annotated[int, Option(help="Random seed. The same seed produces the same output.")]
Json = Annotated[bool, Option("--json", help="Print the full result as JSON.")]
Report = Annotated[
    Path | None, Option(metavar="DIR", help="Write an HTML report with plots to this directory.")
]
NobodyPrior = Annotated[
    float | None,
    Option(
        help="Prior probability that a person is none of the players in LOGS. "
        "[default: the same as for each player]"
    ),
]
AgentDirectory = Annotated[
    Path, Argument(metavar="DIR", help="Agent directory written by `playalike improve`.")
]
Workers = Annotated[
    int | None, Option(help="Number of worker processes. [default: one per CPU core]")
]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run on the Dask scheduler at this address.")
]
