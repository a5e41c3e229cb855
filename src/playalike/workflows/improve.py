"""The main job: from a player's logs to an agent, a certificate and a report."""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from playalike.core import validation
from playalike.core.intervals import Estimate
from playalike.core.parallel import limit_blas_threads
from playalike.core.progress import Progress, Stage, ignore_progress
from playalike.core.storage.directories import check_directory
from playalike.data.dataset import read_dataset
from playalike.data.style import StyleLike, read_style
from playalike.data.table import Logs
from playalike.evaluation.certificate import Certificate
from playalike.evaluation.certification import Certification, certify_cross_fit
from playalike.runtime.agent import Agent
from playalike.runtime.directory import AGENT_DIRECTORY
from playalike.tabular.candidate import TabularCandidate
from playalike.tabular.cross_fit import TabularCrossFit
from playalike.tabular.deployment import build_agent
from playalike.tabular.evidence import TabularEvidence
from playalike.tabular.policy_changes import describe_changes
from playalike.workflows.auditing.stored_audits import replace_agent
from playalike.workflows.frontier import compare_with_baselines


@dataclass(frozen=True, repr=False, eq=False)
class Outcome:
    """An agent and its certificate, with the evidence and the models that they come from."""

    agent: Agent
    certificate: Certificate
    evidence: TabularEvidence
    cross_fit: TabularCrossFit

    @property
    def verdict(self) -> str:
        """Either "improved" or "unchanged"."""
        return self.certificate.verdict

    @property
    def gain(self) -> Estimate:
        """The held-out gain over the clone."""
        return self.certificate.gain

    @property
    def drift(self) -> Estimate:
        """The held-out drift from the clone."""
        return self.certificate.drift

    @limit_blas_threads()
    def save(self, out: str | PathLike[str], *, progress: Progress = ignore_progress) -> None:
        """Write the agent's directory. An earlier agent there is replaced atomically."""
        check_directory(Path(out), AGENT_DIRECTORY)
        page = _render_report(self, progress)
        issued = {
            "certificate.json": self.certificate.model_dump(mode="json"),
            "agent.json": self.agent.build_header(),
        }
        with replace_agent(Path(out)) as staging:
            self.agent.write_files(staging)
            replace(self.evidence, issued=issued).write_files(staging / "evidence")
            (staging / "certificate.json").write_text(self.certificate.to_json(), encoding="utf-8")
            (staging / "report.html").write_text(page, encoding="utf-8")

    def __repr__(self) -> str:
        return f"Outcome({self.verdict}: gain {self.gain}, drift {self.drift})"


@limit_blas_threads()
def improve_from_logs(
    logs: Logs,
    style: StyleLike,
    player: str | None = None,
    drift: float = 0.05,
    seed: int = 0,
    *,
    out: str | PathLike[str] | None = None,
    progress: Progress = ignore_progress,
) -> Outcome:
    """Build an agent that plays like `player`, only better, and certify it on held-out groups.

    Args:
        logs: a file, a directory or a glob pattern, a list of those, or a Polars or pandas frame.
        style: a style file, or a mapping of the same shape.
        player: may be left out when the logs hold one player.
        drift: the budget, a total variation distance from 0 to 1.
        seed: the same seed gives the same files.
        out: a directory to write the agent, the certificate, the report and the evidence to.
        progress: called with a stage's name and the fraction of it that is done.
    """
    budget = validation.validate_unit_interval("drift", drift)
    seed, style = validation.validate_integer("seed", seed, 0), read_style(style)
    if out is not None:
        check_directory(Path(out), AGENT_DIRECTORY)
    stage = Stage(progress, "Reading the logs")
    dataset = read_dataset(logs, style)
    stage.report_progress(0, 1)
    cross_fit = TabularCrossFit.from_dataset(
        dataset, dataset.find_player_index(player), seed, progress
    )
    outcome = run_improvement(cross_fit, budget, progress)
    if out is not None:
        outcome.save(out, progress=progress)
    return outcome


def run_improvement(
    cross_fit: TabularCrossFit, budget: float, progress: Progress = ignore_progress
) -> Outcome:
    """Propose an agent from fitted models, and certify it."""
    return build_outcome(cross_fit, certify_cross_fit(cross_fit, budget, progress))


def build_outcome(
    cross_fit: TabularCrossFit, certification: Certification[TabularCandidate]
) -> Outcome:
    """Return the certified agent or, if the verdict is "unchanged", the clone."""
    evidence = (certification.candidate or TabularCandidate.from_policies(cross_fit)).evidence
    policy = evidence.get_deployed_policy(certification.certificate.verdict)
    return Outcome(build_agent(cross_fit, policy), certification.certificate, evidence, cross_fit)


def _render_report(outcome: Outcome, progress: Progress) -> str:
    from playalike.workflows.reports.pages import render_improvement  # Matplotlib imports slowly.

    cross_fit, evidence, certificate = outcome.cross_fit, outcome.evidence, outcome.certificate
    changes = describe_changes(
        cross_fit.model,
        cross_fit.dataset,
        evidence.get_deployed_policy(outcome.verdict),
        [fold.policy - fold.problem.source for fold in evidence.folds],
    )
    frontier = compare_with_baselines(cross_fit, evidence, certificate, progress)
    return render_improvement(certificate, changes, frontier)
