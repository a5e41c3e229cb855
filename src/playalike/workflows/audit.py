"""The `playalike audit` workflow: a group sequential test of a certificate on fresh rollouts."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from os import PathLike
from pathlib import Path

import numpy as np

from playalike.core import validation
from playalike.core.errors import InputError
from playalike.core.limits import MAX_PAIRS
from playalike.core.progress import Progress, Stage, ignore_progress
from playalike.core.storage.directories import check_directory, read_directory, update_directory
from playalike.core.storage.files import hold_lock, report_write_errors
from playalike.core.workers import WorkerPool
from playalike.evaluation.certificate import Audit, Certificate
from playalike.runtime.agent import load
from playalike.runtime.directory import AGENT_DIRECTORY, compute_policy_digest
from playalike.runtime.engines.game import Game, GameLike
from playalike.tabular.evidence import TabularEvidence
from playalike.workflows.auditing.history import AuditHistory, AuditRun, compute_agent_digest
from playalike.workflows.auditing.paired_rollouts import (
    PairedRollouts,
    RolloutBatch,
    collect_rollouts,
)
from playalike.workflows.auditing.path_encoder import PathEncoder
from playalike.workflows.auditing.statistics import Auditor, add_audits
from playalike.workflows.auditing.stored_audits import add_missing_audits, write_verdict

_FIRST_SEED, _MAX_SEED = 2**30, 1000
# By default an audit doubles its pair count until the outcome is conclusive, within these limits.
_INITIAL_PAIR_COUNT, _MAX_LOOKS, _MAX_STEPS = 1000, 8, 20_000_000
_REPLAYED_PAIRS = 20


def audit(
    folder: str | PathLike[str],
    game: GameLike,
    pairs: int | None = None,
    seed: int = 0,
    *,
    incumbent: str | PathLike[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> Audit:
    """Play an agent and an incumbent on the same fresh seeds. Add the result to its certificate.

    Earlier audits in the same game are pooled with this one. An audit that contradicts the
    certificate changes its verdict to "refuted".

    Args:
        folder: an output directory of `improve`.
        game: a Gymnasium id, a function that makes an environment, or a `Game`.
        pairs: the number of episode pairs with this `seed`. By default it doubles until the outcome
            is conclusive, up to 128,000.
        seed: from 0 to 1,000. Different values give disjoint episodes.
        incumbent: another agent's directory. By default the incumbent is the clone. Drift is always
            measured from the clone.
        workers: the number of processes, by default one per core.
        scheduler: the address of a Dask cluster to use instead of local processes.
        progress: called with a stage's name and its completed fraction.
    """
    pairs = None if pairs is None else validation.validate_integer("pairs", pairs, 2, MAX_PAIRS)
    seed = validation.validate_integer("seed", seed, 0, _MAX_SEED)
    with open_audit_session(
        Path(folder), Game.from_game_like(game), Path(incumbent) if incumbent else None, progress
    ) as session:
        return session.run_audit(
            pairs, seed, workers, scheduler, lambda result: result.outcome != "inconclusive"
        )


@contextmanager
def open_audit_session(
    agent_directory: Path, game: Game, incumbent: Path | None, progress: Progress
) -> Iterator[AuditSession]:
    """Yield a session under a lock. Audits of one agent share an alpha, so they run serially."""
    load(agent_directory)
    check_directory(agent_directory, AGENT_DIRECTORY)
    with ExitStack() as stack:
        with report_write_errors(agent_directory):
            stack.enter_context(hold_lock(agent_directory / ".playalike-audit-lock"))
        yield read_directory(
            agent_directory,
            AGENT_DIRECTORY,
            lambda: AuditSession(agent_directory, game, incumbent, progress),
        )


class AuditSession:
    """Audits one agent in one game against `incumbent` or, if that is None, against its clone."""

    def __init__(
        self, agent_directory: Path, game: Game, incumbent: Path | None, progress: Progress
    ) -> None:
        agent, incumbents = load(agent_directory), [load(incumbent)] if incumbent else []
        self._directory, self._progress = agent_directory, progress
        self._version = self._read_version()
        evidence, self._history = (
            TabularEvidence.read_files(agent_directory / "evidence"),
            AuditHistory(agent_directory, agent),
        )
        certificate = add_missing_audits(Auditor(self._version[1], evidence), self._history.runs)
        self._auditor = Auditor(certificate, evidence)
        self._paired_rollouts = PairedRollouts(
            game.make_portable(),
            [agent, agent.clone(), *incumbents],
            PathEncoder(certificate, *evidence.list_observed_codes()),
        )
        self._game_name = game.name
        self._incumbent_name = incumbent.resolve().name if incumbent else "the clone"
        self._incumbent_digest = compute_agent_digest(incumbents[0]) if incumbents else ""

    def run_audit(
        self,
        pair_count: int | None,
        seed: int,
        workers: int | None,
        scheduler: str | None,
        is_decided: Callable[[Audit], bool],
    ) -> Audit:
        """Play up to `pair_count` pairs with `seed` or, if it is None, until `is_decided`."""
        runs, certificate = self._history.runs, self._auditor.certificate
        with WorkerPool(self._paired_rollouts, workers, scheduler) as pool:
            series = self._find_series(pool)
            series_indices = [index for index, run in enumerate(runs) if run.series == series]
            stored_pair_count = sum(
                len(runs[index].rollouts.returns)
                for index in series_indices
                if runs[index].seed == seed
            )
            if stored_pair_count:
                latest_audit = certificate.list_audits()[series_indices[-1] - len(runs)]
                if stored_pair_count >= (pair_count or MAX_PAIRS) or (
                    pair_count is None and is_decided(latest_audit)
                ):
                    if certificate != self._version[1]:
                        self._save_result(certificate, None)
                    return latest_audit
            identifiers = self._game_name, self._incumbent_name, self._incumbent_digest
            for rollouts in self._play_batches(
                pool, _list_seeds(seed)[stored_pair_count:pair_count], pair_count is None
            ):
                run = AuditRun(
                    rollouts, series, *identifiers, seed, 1 if pair_count else _MAX_LOOKS
                )
                if is_decided(result := self._auditor.compute_audit([*runs, run])):
                    break
        self._save_result(add_audits(certificate, [result]), run)
        return result

    def _read_version(self) -> tuple[str | None, Certificate]:
        return compute_policy_digest(self._directory), Certificate.read(
            self._directory / "certificate.json"
        )

    def _save_result(self, certificate: Certificate, run: AuditRun | None) -> None:
        with update_directory(self._directory, AGENT_DIRECTORY) as staging_directory:
            if self._read_version() != self._version:
                raise InputError(
                    f"The agent in {self._directory} was replaced during its audit, so the result "
                    "is not recorded. Audit the new agent."
                )
            if run:
                self._history.append_run(run, staging_directory)
            write_verdict(self._directory, staging_directory, certificate)

    def _play_batches(
        self, pool: WorkerPool, seeds: range, is_sequential: bool
    ) -> Iterator[RolloutBatch]:
        """Yield the cumulative rollouts after each batch."""
        batches: list[RolloutBatch] = []
        pair_count, target_count = (
            0,
            min(len(seeds), _INITIAL_PAIR_COUNT) if is_sequential else len(seeds),
        )
        while target_count > pair_count and len(batches) < _MAX_LOOKS:
            stage = Stage(self._progress, f"Auditing {target_count:,} pairs")
            batches.append(
                collect_rollouts(
                    pool, seeds[pair_count:target_count], partial(stage.report_progress, 0)
                )
            )
            yield (rollouts := RolloutBatch.concatenate(batches))
            max_pair_count = int(_MAX_STEPS * target_count / rollouts.step_counts.sum())
            pair_count, target_count = (
                target_count,
                min(
                    len(seeds),
                    2 * target_count,
                    max_pair_count if max_pair_count > 1.2 * target_count else 0,
                ),
            )

    def _find_series(self, pool: WorkerPool) -> int:
        """Return the index of the series with this game and incumbent, or a new index.

        A name does not identify a game, so a series' first episodes are replayed and compared.
        """
        first_runs = {run.series: run for run in reversed(self._history.runs)}
        replay_seeds = cache(lambda seeds: collect_rollouts(pool, seeds))
        for series, run in first_runs.items():
            if (run.game, run.incumbent_digest) == (self._game_name, self._incumbent_digest):
                replayed_rollouts = replay_seeds(
                    _list_seeds(run.seed)[: min(_REPLAYED_PAIRS, len(run.rollouts.returns))]
                )
                if all(
                    np.array_equal(actual, stored[: len(actual)])
                    for actual, stored in zip(replayed_rollouts, run.rollouts, strict=True)
                ):
                    return series
        return len(first_runs)


def _list_seeds(seed: int) -> range:
    return range(_FIRST_SEED + MAX_PAIRS * seed, _FIRST_SEED + MAX_PAIRS * (seed + 1))
