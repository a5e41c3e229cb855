"""Terminal output for all commands: plain text, progress bars and errors without tracebacks."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from threading import Lock

import typer

from playalike.core import compilation
from playalike.core.errors import InputError
from playalike.core.extras import MissingExtraError
from playalike.core.progress import Progress, ignore_progress

EXIT_FAILURE, EXIT_BAD_INPUT = 1, 2
_COMPILE_NOTICE = "Compiling kernels. That takes up to half a minute, and only on a first run."
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def print_text(text: str, to_stderr: bool = False) -> None:
    """Print `text`, escaping the control characters that users' labels may contain."""
    typer.echo(
        _CONTROL_CHARACTER_PATTERN.sub(lambda match: repr(match[0])[1:-1], text), err=to_stderr
    )


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Print `rows` in left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print_text("  " + "  ".join(map(str.ljust, row, widths, strict=True)).rstrip())


@contextmanager
def run_job() -> Iterator[Progress]:
    """Yield a progress callback, which draws progress bars if the output is a terminal.

    On invalid input, a missing extra or `MemoryError`, print a message and exit with status 2.
    """
    compilation.compile_callbacks[:] = [lambda: print_text(_COMPILE_NOTICE, to_stderr=True)]
    try:
        with _show_progress_bars() as progress:
            yield progress
    except (InputError, MissingExtraError) as error:
        print_text(f"Error: {error}", to_stderr=True)
        raise typer.Exit(EXIT_BAD_INPUT) from None
    except MemoryError:
        print_text(
            "Error: out of memory. Use fewer rows or states, or lower --workers.", to_stderr=True
        )
        raise typer.Exit(EXIT_BAD_INPUT) from None
    finally:
        compilation.compile_callbacks.clear()


@contextmanager
def _show_progress_bars() -> Iterator[Progress]:
    if not (sys.stdout.isatty() and sys.stderr.isatty()):
        yield ignore_progress
        return
    from rich import console, progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
    )
    task_ids: dict[str, progress.TaskID] = {}
    lock = Lock()
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bars:

        def update_bar(stage: str, fraction: float) -> None:
            with lock:
                if stage not in task_ids:
                    task_ids[stage] = bars.add_task(stage, total=1)
                bars.update(task_ids[stage], completed=fraction)

        yield update_bar
