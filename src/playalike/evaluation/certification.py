"""From any family's cross-fitted models to a certificate."""

from dataclasses import dataclass

from playalike.core.progress import Progress, Stage, ignore_progress
from playalike.evaluation.certificate import Certificate, Metrics, Sample
from playalike.evaluation.folds import FOLD_COUNT
from playalike.evaluation.protocols import Candidate, CrossFit
from playalike.evaluation.records import Evaluation
from playalike.evaluation.verdict import find_rejection_reason, list_assumptions


@dataclass(frozen=True)
class Certification[C: Candidate]:
    """A certificate, and the candidate that it describes. None is proposed if the clone fails."""

    certificate: Certificate
    candidate: C | None


def certify_cross_fit[C: Candidate](
    cross_fit: CrossFit[C], budget: float, progress: Progress = ignore_progress
) -> Certification[C]:
    """Check the clone, propose a candidate with a drift within `budget`, and certify it."""
    stage = Stage(progress, "Checking the clone")
    clone_check = cross_fit.assessor.clone_check
    stage.report_progress(0, 1)
    if reason := clone_check.rejection_reason:
        evaluation = Evaluation(estimator=None, step_size=0, tests=clone_check.tests)
        return Certification(
            _build_certificate(cross_fit, None, evaluation, {}, reason, budget), None
        )
    candidate = cross_fit.propose_candidate(budget, progress)
    stage = Stage(progress, "Certifying")
    certification = certify_candidate(cross_fit, candidate, budget)
    stage.report_progress(0, 1)
    return certification


def certify_candidate[C: Candidate](
    cross_fit: CrossFit[C], candidate: C, budget: float
) -> Certification[C]:
    """Assess a candidate on the held-out rows, and reach the verdict."""
    assessor = cross_fit.assessor
    assessment = assessor.assess_candidate(candidate, budget)
    candidate = candidate.apply_assessment(assessment)
    metrics = candidate.compute_metrics()
    adjusted_gains = {
        covariate.name: assessment.gain.estimate - bias
        for covariate, bias in assessment.confounded_gains.items()
    }
    reason = find_rejection_reason(candidate, metrics, assessment, assessor.clone_check, budget)
    certificate = _build_certificate(
        cross_fit, metrics, assessment.evaluation, adjusted_gains, reason, budget
    )
    return Certification(certificate, candidate)


def _build_certificate[C: Candidate](
    cross_fit: CrossFit[C],
    metrics: Metrics | None,
    evaluation: Evaluation,
    adjusted_gains: dict[str, float],
    reason: str | None,
    budget: float,
) -> Certificate:
    dataset, folds, clone = cross_fit.dataset, cross_fit.folds, cross_fit.summarize_clone()
    is_target, memory = dataset.player == cross_fit.player, dataset.space.memory
    sample = Sample(
        steps=len(is_target),
        player_steps=is_target.sum(),
        player_episodes=dataset.is_episode_start[is_target].sum(),
        illegal_steps=int((~dataset.is_legal).sum()),
        players=len(dataset.players),
        states=len(dataset.space.states),
        actions=len(dataset.space.actions),
        held_out_by="contiguous blocks" if folds.is_blocked else "groups",
        units=len(folds.fold),
        folds=FOLD_COUNT,
        in_roster=clone.is_in_roster,
        played_steps=clone.played_step_count,
        time_limit=dataset.time_limit,
        copied_episodes=dataset.duplicate_episode_count,
    )
    return Certificate(
        **dict(metrics if metrics and not reason else Metrics.build_zero()),
        verdict="unchanged" if reason else "improved",
        reason=reason,
        player=dataset.players[cross_fit.player] or None,
        source_value=clone.value,
        unit=dataset.reward_unit,
        budget=budget,
        seed=cross_fit.seed,
        candidate=metrics if reason else None,
        evaluation=evaluation,
        adjusted_gain=adjusted_gains,
        memory=memory.remembers if memory else [],
        clone=clone.fit,
        sample=sample,
        assumptions=[*list_assumptions(dataset, folds, evaluation), *clone.assumptions],
        style=dataset.redact_style(cross_fit.player),
    )
