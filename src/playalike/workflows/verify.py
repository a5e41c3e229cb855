"""The `playalike verify` workflow: recompute a certificate from its evidence, or from the logs."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from textwrap import shorten

import numpy as np

from playalike.core.bins import Binner
from playalike.core.controller import FiniteStateController
from playalike.core.errors import InputError
from playalike.core.intervals import Estimate
from playalike.core.parallel import limit_blas_threads
from playalike.core.progress import Progress, Stage, ignore_progress
from playalike.core.storage.directories import read_directory
from playalike.data.table import Logs
from playalike.evaluation.certificate import Certificate, Metrics
from playalike.runtime.agent import Agent, load
from playalike.runtime.directory import AGENT_DIRECTORY
from playalike.runtime.policy_table import PolicyTable, format_node
from playalike.tabular.evidence import FORMAT as EVIDENCE_FORMAT
from playalike.tabular.evidence import TabularEvidence

_ABSOLUTE_TOLERANCE = 1e-9
# Recomputing these fields needs the logs. Otherwise they are compared with the evidence's copy.
_FIELDS_FROM_ROWS = (
    "player",
    "unit",
    "sample",
    "clone",
    "adjusted_gain",
    "assumptions",
    "evaluation",
)
_UNCHECKED_WITHOUT_LOGS = (
    *_FIELDS_FROM_ROWS,
    "style",
    "the held-out rows' corrections to gain and drift",
    "the fallback's weights in agent.json",
)
_LEGACY_WARNING = (
    "This agent was certified by release 0.3.0 or earlier, whose method has known faults: it could "
    "certify a gain that does not exist, and understate drift. To upgrade, run `playalike improve` "
    "again on its logs, or check it in the game with `playalike audit`."
)


@dataclass(frozen=True)
class Verification:
    """The result of `verify`. It is truthy if there are no `failures`, regardless of `warnings`.

    Attributes:
        unchecked: the fields and files that were not recomputed.
    """

    failures: tuple[str, ...]
    certificate: Certificate | None = None
    warnings: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return not self.failures


def verify(
    folder: str | PathLike[str], logs: Logs | None = None, *, progress: Progress = ignore_progress
) -> Verification:
    """Check an agent's directory against its evidence and, given `logs`, against a refit."""
    result = check_agent(Path(folder), logs, progress)
    if result.certificate and result.certificate.verdict == "refuted":
        refutation = f'The verdict is "refuted". {result.certificate.reason}'
        return replace(result, failures=(*result.failures, refutation))
    return result


@limit_blas_threads()
def check_agent(
    directory: Path, logs: Logs | None = None, progress: Progress = ignore_progress
) -> Verification:
    """Run the checks of `verify`, without counting a verdict of "refuted" as a failure."""
    stored = read_directory(directory, AGENT_DIRECTORY, lambda: _read_stored_agent(directory))
    if isinstance(stored, str):
        return Verification((stored,))
    certificate, agent, evidence, audit_failures = stored
    is_legacy = evidence.format < EVIDENCE_FORMAT
    if is_legacy and logs is not None:
        raise InputError(f"{directory} cannot be refitted from logs. Omit logs. {_LEGACY_WARNING}")

    stage = Stage(progress, "Recomputing the figures")
    failures = [*_compare_with_evidence(certificate, agent, evidence), *audit_failures]
    failures += _compare_with_issued(certificate, agent, evidence)
    stage.report_progress(0, 1)
    if logs is not None:
        failures += _compare_with_logs(certificate, agent, evidence, logs, progress)
    unchecked = (
        *_UNCHECKED_WITHOUT_LOGS * (logs is None),
        "the wording of reason and of the tests",
        "report.html",
    )
    return Verification(tuple(failures), certificate, (_LEGACY_WARNING,) * is_legacy, unchecked)


def _read_stored_agent(
    directory: Path,
) -> tuple[Certificate, Agent, TabularEvidence, list[str]] | str:
    """Return the certificate, agent, evidence and audit failures, or a read error's message."""
    for name in ("certificate.json", "agent.json", "evidence"):
        if not (directory / name).exists():
            raise InputError(
                f"{directory} has no {name}. Pass a complete output directory of `improve`."
            )
    try:
        certificate = Certificate.read(directory / "certificate.json")
        agent, evidence = load(directory), TabularEvidence.read_files(directory / "evidence")
    except InputError as error:
        return str(error)
    return certificate, agent, evidence, _check_audits(certificate, agent, evidence, directory)


def _compare_with_issued(
    claimed: Certificate, agent: Agent, evidence: TabularEvidence
) -> Iterator[str]:
    """Describe each field that differs from the copy in the evidence, except the audit fields."""
    if evidence.issued is None:
        return
    audit_fields = {"audit", "earlier_audits"} | (
        {"verdict", "reason"} if claimed.verdict == "refuted" else set()
    )
    try:
        issued = Certificate.model_validate(evidence.issued["certificate.json"])
        issued_header = dict(evidence.issued["agent.json"])
    except ValueError, LookupError, TypeError:
        yield "The copy of the certificate in the evidence is damaged."
        return
    stated, expected = (
        certificate.model_dump(mode="json", exclude=audit_fields)
        for certificate in (claimed, issued)
    )
    for difference in _list_differences(stated, expected):
        yield f"In certificate.json, {difference} when it was issued."
    header = {key: value for key, value in agent.build_header().items() if key in issued_header}
    for difference in _list_differences(header, issued_header):
        yield f"In agent.json, {difference} when it was issued."


def _compare_with_evidence(
    claimed: Certificate, agent: Agent, evidence: TabularEvidence
) -> Iterator[str]:
    """Describe each inconsistency of the certificate or the agent with the stored evidence."""
    full_data, is_improved = evidence.full_data, claimed.verdict != "unchanged"
    problem = full_data.problem
    deployed_policy, memory = evidence.get_deployed_policy(claimed.verdict), evidence.memory
    states, actions = evidence.labels
    observed_states = states.drop_columns(claimed.style.columns.hidden)
    expected_table = PolicyTable.from_arrays(
        observed_states, actions, memory, problem.world.allowed, problem.source, deployed_policy
    )
    if agent.bins != Binner(observed_states.columns, claimed.style.bins).edges:
        yield "The bins in agent.json are not those of the certificate's style."
    yield from _list_policy_differences(agent, expected_table, memory, "the evidence")
    if claimed.memory != (memory.remembers if memory else []):
        yield "The certificate's memory is not that of the evidence."

    if (claimed.evaluation is None) != (evidence.format < EVIDENCE_FORMAT):
        yield "The certificate and the evidence are of different releases."

    style = claimed.style.style
    if is_improved or claimed.candidate:
        yield from _list_metric_differences(
            claimed.candidate or claimed, evidence.compute_metrics(claimed.seed), "the evidence"
        )
    if not is_improved:
        yield from _list_metric_differences(claimed, Metrics.build_zero(), "the clone")
    elif claimed.gain.low <= 0 or claimed.max_drift > claimed.budget or claimed.candidate:
        yield 'The verdict is "improved", but the figures do not bear it out.'
    if not math.isclose(
        claimed.source_value, evidence.source_value, rel_tol=1e-6, abs_tol=_ABSOLUTE_TOLERANCE
    ):
        yield f"source_value is {claimed.source_value}, but should be {evidence.source_value}."
    if claimed.sample.actions != len(actions) or claimed.sample.states != len(states):
        yield "The sample's numbers of states and actions are not those of the evidence."
    horizon = min(style.horizon, claimed.sample.time_limit or style.horizon)
    if (horizon, style.clock) != (problem.horizon, problem.semantics.clock):
        yield "The certificate's horizon and clock are not those of the evidence."


def _check_audits(
    claimed: Certificate, agent: Agent, evidence: TabularEvidence, agent_directory: Path
) -> list[str]:
    """Recompute every audit from its episodes, and the verdict from the audits."""
    stated = claimed.list_audits()
    if not (
        stated or claimed.verdict == "refuted" or (agent_directory / "evidence/audits").exists()
    ):
        return []
    from playalike.workflows.auditing.history import AuditHistory
    from playalike.workflows.auditing.legacy import recompute_legacy_audit
    from playalike.workflows.auditing.statistics import Auditor

    try:
        runs = AuditHistory(agent_directory, agent).runs
        expected = [
            recompute_legacy_audit(agent_directory, claimed, audit)
            for audit in stated
            if not audit.outcome
        ]
    except InputError as error:
        return [str(error)]
    auditor = Auditor(claimed, evidence)
    expected += [auditor.compute_audit(runs[: index + 1]) for index in range(len(runs))]
    if len(stated) != len(expected):
        return [f"The certificate lists {len(stated)} audits, and the evidence {len(expected)}."]
    failures = [
        f"The figures of audit {number} are not those of its episodes, which give a gain of "
        f"{recomputed.gain} and a drift of {recomputed.drift}."
        for number, (audit, recomputed) in enumerate(zip(stated, expected, strict=True), 1)
        if any(_list_differences(audit.model_dump(), recomputed.model_dump()))
    ]
    contradiction = next((audit.contradiction for audit in expected if audit.contradiction), None)
    if contradiction != (claimed.reason if claimed.verdict == "refuted" else None) or (
        claimed.verdict == "refuted" and not contradiction
    ):
        failures.append(
            f'The verdict is "{claimed.verdict}", which the audits\' episodes do not bear out.'
        )
    return failures


def _list_differences(stated: object, expected: object, path: str = "") -> Iterator[str]:
    """Describe each value of two JSON documents that differs by more than rounding."""
    if isinstance(stated, dict) and isinstance(expected, dict):
        for key in stated | expected:
            yield from _list_differences(
                stated.get(key), expected.get(key), f"{path}.{key}".lstrip(".")
            )
    elif (
        isinstance(stated, list | tuple)
        and isinstance(expected, list | tuple)
        and len(stated) == len(expected)
    ):
        differences = (
            _list_differences(*pair, f"{path}[{index}]")
            for index, pair in enumerate(zip(stated, expected, strict=True))
        )
        yield from islice(chain.from_iterable(differences), 1)
    elif stated != expected and not (
        isinstance(stated, float)
        and isinstance(expected, float)
        and math.isclose(stated, expected, rel_tol=1e-6, abs_tol=_ABSOLUTE_TOLERANCE)
    ):
        expected_text, stated_text = (
            shorten(json.dumps(value, ensure_ascii=False), 80) for value in (expected, stated)
        )
        yield f"{path} is {stated_text}, and was {expected_text}"


def _compare_with_logs(
    claimed: Certificate, agent: Agent, evidence: TabularEvidence, logs: Logs, progress: Progress
) -> Iterator[str]:
    """Evaluate the stored policies in refitted worlds, then check that a new search matches them.

    The search amplifies rounding error, so on another processor it may return different policies.
    """
    # Imported lazily, because only a refit needs them.
    from playalike.evaluation.certification import certify_candidate
    from playalike.tabular.candidate import TabularCandidate
    from playalike.tabular.cross_fit import TabularCrossFit
    from playalike.workflows.improve import build_outcome, run_improvement

    if claimed.sample.played_steps:
        raise InputError(
            f"sample.played_steps is {claimed.sample.played_steps}: this agent was also fitted to "
            "fresh rollouts, so it cannot be refitted from logs. Omit logs."
        )
    cross_fit, budget = TabularCrossFit.from_certificate(claimed, logs, progress), claimed.budget
    has_same_pairs = np.array_equal(
        cross_fit.model.world.allowed, evidence.full_data.problem.world.allowed
    )
    if not has_same_pairs or len(evidence.folds) != len(cross_fit.problems):
        yield "The evidence differs from the logs in its states, actions or folds."
        return
    step_size = claimed.evaluation.step_size if claimed.evaluation else 0
    is_proposed = step_size > 0 and not cross_fit.assessor.clone_check.rejection_reason
    if is_proposed:
        # The tests choose the step size again, from the policies as they were proposed.
        proposals = [
            fold.mix_with_source(1 / step_size).policy.clip(min=0) for fold in evidence.folds
        ]
        candidate = TabularCandidate.from_policies(cross_fit, proposals)
        refitted = build_outcome(cross_fit, certify_candidate(cross_fit, candidate, budget))
    else:
        refitted = run_improvement(cross_fit, budget, progress)
    expected = refitted.certificate
    metrics = claimed.candidate or claimed
    failures = [
        *_list_policy_differences(
            agent, refitted.agent.table, refitted.agent.controller, "the logs"
        )
    ]
    failures += _list_metric_differences(metrics, expected.candidate or expected, "the logs")
    if (expected.verdict == "unchanged") != (claimed.verdict == "unchanged"):
        failures.append("The logs give another verdict, or are not those of this agent.")
    stated_fields, refitted_fields = (
        _select_row_fields(*pair) for pair in ((claimed, agent), (expected, refitted.agent))
    )
    failures += [
        f"{difference} in the refit from the logs."
        for difference in _list_differences(stated_fields, refitted_fields)
    ]
    yield from failures
    if failures or not is_proposed:
        return

    fresh_certificate = run_improvement(cross_fit, budget, progress).certificate
    fresh_gain = (fresh_certificate.candidate or fresh_certificate).gain
    if metrics.gain.estimate > fresh_gain.high + _ABSOLUTE_TOLERANCE:
        yield (
            f"gain is stated as {metrics.gain}, but a fresh search reaches only {fresh_gain}. The "
            "stored policies may have been fitted to the held-out groups."
        )


def _select_row_fields(certificate: Certificate, agent: Agent) -> dict[str, object]:
    fields = certificate.model_dump(mode="json", include={*_FIELDS_FROM_ROWS, "source_value"})
    for test in (fields["evaluation"] or {}).get("tests", []):
        del test["detail"]  # Formatted numbers would expose differences in rounding.
    return fields | {
        key: agent.build_header()[key] for key in ("situation", "visits", "obeys_masks")
    }


def _list_policy_differences(
    agent: Agent,
    expected_table: PolicyTable,
    memory: FiniteStateController | None,
    reference_name: str,
) -> Iterator[str]:
    if agent.controller != memory:
        yield f"The memory in agent.json differs from {reference_name}."
    # States that differ only in hidden columns share a row, and each of them must match it.
    actual_rows, expected_rows = (
        dict(agent.table.list_labeled_rows()),
        expected_table.list_labeled_rows(),
    )
    if actual_rows.keys() != dict(expected_rows).keys() or len(agent.table.state) != len(
        actual_rows
    ):
        yield f"policy.csv does not list the states and actions of {reference_name}."
        return
    mismatched_rows = {
        key: probabilities
        for key, probabilities in expected_rows
        if math.dist(actual_rows[key], probabilities) > _ABSOLUTE_TOLERANCE
    }
    if mismatched_rows:
        key = next(iter(mismatched_rows))
        state, action = format_node(*key[:2]), ", ".join(key[2])
        actual_text, expected_text = (
            " and ".join(f"{p:.6g}" for p in rows[key]) for rows in (actual_rows, mismatched_rows)
        )
        yield (
            f"policy.csv differs from {reference_name} in {len(mismatched_rows):,} of its rows. "
            f"In {state}, ({action}) has source and agent {actual_text}, not {expected_text}."
        )


def _list_metric_differences(
    claimed: Metrics, expected_metrics: Metrics, reference_name: str
) -> Iterator[str]:
    for name in Metrics.model_fields:
        stated, expected = getattr(claimed, name), getattr(expected_metrics, name)
        if not _are_estimates_close(stated, expected, is_sampled=name != "gain"):
            yield f"{name} is stated as {stated}, but {reference_name} gives {expected}."


def _are_estimates_close(stated: Estimate, expected: Estimate, is_sampled: bool) -> bool:
    """Compare to a relative tolerance of 1e-6, or of 2% if `is_sampled`.

    On another processor, a few of the sampled paths behind a drift may differ.
    """
    tolerance = (0.02 if is_sampled else 1e-6) * abs(expected.estimate)
    pairs = [
        (getattr(stated, field), getattr(expected, field)) for field in ("estimate", "low", "high")
    ]
    return stated.basis == expected.basis and all(
        abs(a - b) <= tolerance + _ABSOLUTE_TOLERANCE for a, b in pairs
    )
