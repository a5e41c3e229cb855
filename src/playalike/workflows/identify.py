"""The `playalike identify` workflow: the posterior over catalog players for a query."""

from os import PathLike
from pathlib import Path

import numpy as np

from playalike.core import validation
from playalike.core.errors import InputError
from playalike.core.parallel import limit_blas_threads
from playalike.core.progress import Progress, ignore_progress
from playalike.core.storage.directories import DirectoryKind, check_directory, write_files
from playalike.data.action_log import ActionLog, read_action_log, read_query
from playalike.data.style import Style, StyleLike, read_style
from playalike.data.table import Logs
from playalike.inference.identification.calibration import Calibration
from playalike.inference.identification.candidate_scoring import CandidateScorer
from playalike.inference.identification.results import Identification, Suspect

_OUTPUT_KIND = DirectoryKind.describe_report("identification.json", "queries")
_MAX_CHECKPOINTS = 150  # step counts at which one person's posterior is stored
_POSTERIOR_ENTRY_BUDGET = 5_000_000  # people × checkpoints × players; limits the checkpoints
_MAX_PAIRS = 20_000_000  # people × players


def identify(
    logs: Logs,
    style: StyleLike,
    query: Logs,
    *,
    nobody: float | None = None,
    out: str | PathLike[str] | None = None,
    progress: Progress = ignore_progress,
) -> Identification:
    """Estimate which player in `logs`, if any, produced each person's steps in `query`.

    Args:
        logs: the catalog, as a path or a data frame, with at least two players.
        style: a path or a dictionary. Its state and action columns are the evidence.
        query: the steps of unknown people. Its player column, if any, only groups them by person.
        nobody: the prior probability of a person outside the catalog. Defaults to that of one
            player, 1 / (player_count + 1).
        out: the output directory for the report and the rankings.
        progress: called with the name of a stage and its completed fraction.
    """
    style = read_style(style)
    return run_identification(logs, style, read_query(query, style), nobody, out, progress)


@limit_blas_threads()
def run_identification(
    logs: Logs,
    style: Style,
    query: ActionLog,
    nobody_prior: float | None,
    output_directory: str | PathLike[str] | None,
    progress: Progress,
    cached_calibration: Calibration | None = None,
) -> Identification:
    """Identify a parsed `query`. `cached_calibration` is reused if the catalog digest matches."""
    if nobody_prior is not None:
        validation.validate_unit_interval("nobody", nobody_prior)
    if output_directory is not None:
        check_directory(Path(output_directory), _OUTPUT_KIND)
    query = query.select_rows(np.argsort(query.player.codes, kind="stable"))
    scorer = CandidateScorer(style.columns, read_action_log(logs, style), query)
    players, step_counts = (*scorer.players, None), np.bincount(query.player.codes)
    if (pair_count := len(step_counts) * len(players)) > _MAX_PAIRS:
        raise InputError(
            f"{query.table.name} has {len(step_counts):,} people; expected at most "
            f"{_MAX_PAIRS // len(players):,} for this catalog. Split the query."
        )
    calibration = (
        cached_calibration
        if cached_calibration and cached_calibration.digest == scorer.digest
        else scorer.fit_calibration(progress)
    )

    checkpoint_count, query_ends = (
        int(np.clip(_POSTERIOR_ENTRY_BUDGET // pair_count, 1, _MAX_CHECKPOINTS)),
        np.cumsum(step_counts),
    )
    checkpoint_steps = [
        np.unique(-(-step_count * np.arange(1, checkpoint_count + 1) // checkpoint_count))
        for step_count in step_counts
    ]
    checkpoints = np.concatenate(
        [
            steps + query_start
            for steps, query_start in zip(checkpoint_steps, query_ends - step_counts, strict=True)
        ]
    )
    nobody_prior = 1 / len(players) if nobody_prior is None else float(nobody_prior)
    evidence = scorer.compute_scores(calibration, checkpoints, query_ends)
    posteriors = calibration.compute_posterior(
        evidence, np.concatenate(checkpoint_steps), nobody_prior
    )
    suspect_fields = zip(
        query.player.labels,
        checkpoint_steps,
        np.split(posteriors, np.cumsum(list(map(len, checkpoint_steps)))[:-1]),
        np.bincount(query.player.codes, scorer.is_unseen).astype(int).tolist(),
        strict=True,
    )
    suspects = {fields[0]: Suspect(fields[0], players, *fields[1:]) for fields in suspect_fields}
    identification = Identification(suspects, nobody_prior, calibration)
    if output_directory is not None:
        from playalike.workflows.reports.pages import (
            render_identification,  # Matplotlib is slow to import.
        )

        file_contents = {
            _OUTPUT_KIND.marker: identification.to_json() + "\n",
            "report.html": render_identification(identification),
        }
        write_files(Path(output_directory), _OUTPUT_KIND, file_contents)
    return identification
