"""The `playalike improve --all-players` workflow: one agent for each player in the logs."""

import csv
import hashlib
import io
import json
import re
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from os import PathLike
from pathlib import Path

from playalike.core import validation
from playalike.core.errors import InputError
from playalike.core.labels import escape_formula
from playalike.core.parallel import limit_blas_threads
from playalike.core.progress import Progress, Stage, ignore_progress
from playalike.core.storage.directories import DirectoryKind, check_directory, write_files
from playalike.core.workers import WorkerPool
from playalike.data.dataset import read_dataset
from playalike.data.style import StyleLike, read_style
from playalike.data.table import Logs
from playalike.evaluation.certificate import Certificate
from playalike.runtime.directory import compute_policy_digest, read_agent_files, write_agent_files
from playalike.tabular.cross_fit import PopulationFit
from playalike.workflows.auditing.stored_audits import replace_agent
from playalike.workflows.improve import run_improvement

_ROSTER_FILE = "roster.csv"
_HEADER = ("player", "folder", "verdict", "gain", "gain_low", "gain_high", "drift_high", "reason")
# Maps each completed player's directory name to a digest of the job and of its agent.
_CHECKPOINT_FILE = ".playalike-roster.json"
_ROSTER_DIRECTORY = DirectoryKind(
    {_ROSTER_FILE: rb"(\xef\xbb\xbf)?player\W+folder\W+verdict", _CHECKPOINT_FILE: rb"\{"}
)


@dataclass(frozen=True)
class Member:
    """One player's output directory, with their certificate or, if their job failed, the error."""

    player: str
    folder: Path
    certificate: Certificate | None
    error: str | None = None


@limit_blas_threads()
def improve_roster(
    logs: Logs,
    style: StyleLike,
    out: str | PathLike[str],
    drift: float = 0.05,
    seed: int = 0,
    *,
    players: Iterable[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> list[Member]:
    """Build each player's agent in a subdirectory of `out`, and list them in `out/roster.csv`.

    The arguments are those of `improve_from_logs` and `audit`, and `players` selects a subset by
    name. Each agent is written as soon as it is built, and one player's failure does not stop the
    others. Rerunning the same job builds only the missing agents.
    """
    budget, seed = (
        validation.validate_unit_interval("drift", drift),
        validation.validate_integer("seed", seed, 0),
    )
    style, out = read_style(style), Path(out)
    if style.columns.player is None:
        raise InputError(
            "The style has no columns.player, which a roster requires. Set it to the name of the "
            "column that identifies the player."
        )
    check_directory(out, _ROSTER_DIRECTORY)
    progress("Fitting the shared world", 0)
    dataset = read_dataset(logs, style)
    player_names = dataset.players
    job_key = (
        f"{version('playalike')} {dataset.compute_digest()} {style.model_dump_json()} "
        f"{budget} {seed}"
    )
    roster = _Roster(out, job_key)
    selected_players = (
        range(len(player_names)) if players is None else map(dataset.find_player_index, players)
    )
    pending_players = [
        player
        for player in dict.fromkeys(selected_players)
        if not roster.resume_member(player_names[player])
    ]
    if pending_players:
        population_fit = PopulationFit.from_dataset(dataset, seed)
        progress("Fitting the shared world", 1)
        stage = Stage(progress, "Improving the players")
        with WorkerPool((population_fit, budget), workers, scheduler) as pool:
            roster.write_list()
            for completed_count, (player, files) in enumerate(
                pool.map_unordered(_build_files, pending_players), 1
            ):
                roster.save_member(player_names[player], files)
                roster.write_list()
                stage.report_progress(0, completed_count / len(pending_players))
    else:
        roster.write_list()
    return list(roster.members.values())


class _Roster:
    """The current members of one job. A member with no certificate and no error is pending."""

    def __init__(self, directory: Path, job_key: str) -> None:
        self._directory, self._job_key = directory, job_key
        self.members: dict[str, Member] = {}
        self._digests: dict[str, str] = {}
        with suppress(OSError, ValueError):
            self._digests = json.loads((directory / _CHECKPOINT_FILE).read_bytes())

    def resume_member(self, player: str) -> bool:
        """Add `player`, and return whether an earlier run of this job has built their agent."""
        directory, certificate = self._directory / build_directory_name(player), None
        if self._digests.get(directory.name) == self._compute_digest(directory):
            with suppress(InputError):
                certificate = Certificate.read(directory / "certificate.json")
        self.members[player] = Member(player, directory, certificate)
        return certificate is not None

    def save_member(self, player: str, files: dict[str, bytes] | str | Exception) -> None:
        """Write the agent of `player` or, if `files` is an error or its message, record that."""
        directory = self.members[player].folder
        try:
            if not isinstance(files, dict):
                raise InputError(str(files))
            with replace_agent(directory) as staging_directory:
                write_agent_files(staging_directory, files)
            self.members[player] = Member(
                player, directory, Certificate.read(directory / "certificate.json")
            )
            self._digests[directory.name] = self._compute_digest(directory)
        except InputError as error:
            self.members[player] = Member(player, directory, None, str(error))

    def write_list(self) -> None:
        """Write roster.csv and the checkpoint."""
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        writer.writerows([_HEADER, *map(_format_row, self.members.values())])
        write_files(
            self._directory,
            _ROSTER_DIRECTORY,
            {
                _ROSTER_FILE: text.getvalue(),
                _CHECKPOINT_FILE: json.dumps(self._digests, sort_keys=True),
            },
        )

    def _compute_digest(self, directory: Path) -> str:
        has_files = all(
            (directory / name).exists() for name in ("report.html", "evidence/whole.npz")
        )
        return hashlib.sha256(
            f"{self._job_key} {compute_policy_digest(directory)} {has_files}".encode()
        ).hexdigest()[:32]


def build_directory_name(player: str) -> str:
    """Return a portable directory name for `player`, distinct even if case is ignored."""
    slug = re.sub(r"[^\w-]+", "-", player.lower()).strip("-")[:40]
    if slug and slug == player and not re.fullmatch(r"con|prn|aux|nul|(com|lpt)\d", slug):
        return slug
    return f"{slug or 'player'}.{hashlib.sha256(player.encode()).hexdigest()[:8]}"


def _build_files(job: tuple[PopulationFit, float], player: int) -> dict[str, bytes] | str:
    """Return the agent's files or an error message. A worker may not share the file system."""
    population_fit, budget = job
    try:
        with tempfile.TemporaryDirectory() as temporary_directory:
            run_improvement(population_fit.fit_player(player), budget).save(temporary_directory)
            return read_agent_files(Path(temporary_directory))
    except Exception as error:  # No error may stop the other players' jobs.
        return str(error) if isinstance(error, InputError) else repr(error)


def _format_row(member: Member) -> list[object]:
    names = [escape_formula(member.player), member.folder.name]
    if (certificate := member.certificate) is None:
        return [
            *names,
            "failed" if member.error else "pending",
            "",
            "",
            "",
            "",
            escape_formula(member.error or ""),
        ]
    gain = certificate.gain
    return [
        *names,
        certificate.verdict,
        gain.estimate,
        gain.low,
        gain.high,
        certificate.max_drift,
        certificate.reason,
    ]
