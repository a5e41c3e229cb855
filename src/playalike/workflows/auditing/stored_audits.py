"""Synchronization of an agent's certificate and report with its stored audits."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playalike.core.storage.directories import update_directory
from playalike.evaluation.certificate import Certificate
from playalike.runtime.agent import load
from playalike.runtime.directory import AGENT_DIRECTORY
from playalike.tabular.evidence import TabularEvidence
from playalike.workflows.auditing.history import AuditHistory, AuditRun
from playalike.workflows.auditing.statistics import Auditor, add_audits


@contextmanager
def replace_agent(directory: Path) -> Iterator[Path]:
    """Yield a staging directory whose agent replaces the one in `directory` on exit.

    If the same agent is rebuilt, its stored audits are applied to the new certificate.
    """
    with update_directory(directory, AGENT_DIRECTORY) as staging_directory:
        yield staging_directory
        if (directory / "evidence/audits").exists() and (
            runs := AuditHistory(directory, load(staging_directory)).runs
        ):
            auditor = Auditor(
                Certificate.read(staging_directory / "certificate.json"),
                TabularEvidence.read_files(staging_directory / "evidence"),
            )
            write_verdict(staging_directory, staging_directory, add_missing_audits(auditor, runs))


def add_missing_audits(auditor: Auditor, runs: list[AuditRun]) -> Certificate:
    """Return the auditor's certificate, with the result of each of `runs` that it lacks."""
    listed_count = sum(audit.outcome is not None for audit in auditor.certificate.list_audits())
    missing_audits = [
        auditor.compute_audit(runs[: index + 1]) for index in range(listed_count, len(runs))
    ]
    return add_audits(auditor.certificate, missing_audits)


def write_verdict(directory: Path, staging_directory: Path, certificate: Certificate) -> None:
    """Stage `certificate`, and the report in `directory` with its verdict and audits updated."""
    from playalike.workflows.reports.pages import replace_verdict  # Matplotlib is slow to import.

    if (report_path := directory / "report.html").exists():
        page = replace_verdict(report_path.read_text(encoding="utf-8"), certificate)
        (staging_directory / report_path.name).write_text(page, encoding="utf-8")
    (staging_directory / "certificate.json").write_text(certificate.to_json(), encoding="utf-8")
