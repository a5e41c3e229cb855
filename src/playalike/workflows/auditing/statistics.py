"""The estimates and the outcome of an audit, from its episodes. Shared by `audit` and `verify`."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from playalike.core.arrays import Floats, Ints
from playalike.core.intervals import ALPHA, Estimate, estimate_clustered_mean, select_largest
from playalike.data.dataset import EPISODE_REWARD_UNIT, STEPS_PER_REWARD_UNIT
from playalike.evaluation.certificate import Audit, Certificate
from playalike.evaluation.observer import (
    WeightedPaths,
    estimate_observer_advantage,
    split_into_windows,
)
from playalike.evaluation.promotion_tests import allocate_alpha
from playalike.tabular.evidence import TabularEvidence
from playalike.workflows.auditing.history import AuditRun
from playalike.workflows.auditing.paired_rollouts import RolloutBatch

# Indices into `PairedRollouts.agents`. Without a third agent, the source is also the incumbent.
CANDIDATE, SOURCE, INCUMBENT = 0, 1, -1
# Two agents with identical returns in at least this many pairs are treated as equal.
_MIN_TIED_PAIRS = 1000


@dataclass(frozen=True)
class Auditor:
    """Tests one certificate against fresh rollouts."""

    certificate: Certificate
    evidence: TabularEvidence

    def compute_audit(self, runs: list[AuditRun]) -> Audit:
        """Return the result of the last of `runs`, pooled with the earlier runs of its series.

        An agent's j-th audit spends an alpha of 0.05 / (j (j + 1)) on each confidence limit, split
        evenly over the sample sizes at which it may stop.
        """
        certificate, run = self.certificate, runs[-1]
        rollouts = RolloutBatch.concatenate(
            [series_run.rollouts for series_run in runs if series_run.series == run.series]
        )
        audit_alpha = allocate_alpha(len(runs) + _count_legacy_audits(certificate), ALPHA)
        alpha = audit_alpha / run.look_count
        scores = compute_scores(rollouts.returns, rollouts.step_counts, certificate)
        gain, gain_over_clone = (
            self._estimate_gain(scores, baseline_index, alpha)
            for baseline_index in (INCUMBENT, SOURCE)
        )
        drift = _estimate_drift(rollouts, certificate.style.style.horizon, alpha)
        contradiction = self._find_contradiction(gain_over_clone, drift, run.game)
        is_tied = len(scores) >= _MIN_TIED_PAIRS and np.array_equal(
            scores[:, CANDIDATE], scores[:, INCUMBENT]
        )
        is_clone = certificate.verdict == "unchanged" and not run.incumbent_digest
        has_failed = bool(contradiction or is_tied or is_clone or gain.high <= 0)
        has_passed = not has_failed and gain.low > 0 and drift.high <= certificate.budget
        agent_value, clone_value = (
            estimate_clustered_mean(scores[:, agent], np.arange(len(scores)), "audited")
            for agent in (CANDIDATE, SOURCE)
        )
        return Audit(
            passed=has_passed,
            outcome="passed" if has_passed else "failed" if has_failed else "inconclusive",
            contradiction=contradiction,
            game=run.game,
            incumbent=run.incumbent,
            pairs=len(scores),
            seed=run.seed,
            risk=audit_alpha,
            incumbent_value=float(scores[:, INCUMBENT].mean()),
            clone_value=clone_value,
            agent_value=agent_value,
            gain=gain,
            drift=drift,
            fallback_share=rollouts.fallback_counts[:, CANDIDATE].sum()
            / rollouts.step_counts[:, CANDIDATE].sum(),
        )

    def _estimate_gain(self, scores: Floats, baseline_index: int, alpha: float) -> Estimate:
        """Return a Student t interval, widened for rare rewards that the sample may lack."""
        differences, pair_count = scores[:, CANDIDATE] - scores[:, baseline_index], len(scores)
        critical_value = special.stdtrit(pair_count - 1, 1 - alpha)
        score_range = max(
            np.ptp(scores), np.abs(self.evidence.full_data.problem.world.rewards).max()
        )
        half_width = np.hypot(
            critical_value * differences.std(ddof=1) / pair_count**0.5,
            -np.log(alpha) * score_range / pair_count,
        )
        mean = float(differences.mean())
        return Estimate(mean, float(mean - half_width), float(mean + half_width), "audited")

    def _find_contradiction(self, gain: Estimate, drift: Estimate, game: str) -> str | None:
        certificate = self.certificate
        if certificate.verdict == "unchanged":
            return None
        if gain.high < certificate.gain.low:
            return f"In {game} the gain is {gain}, below the certified {certificate.gain}."
        if drift.low > certificate.budget:
            return f"In {game} the drift is {drift}, past the budget of {certificate.budget:g}."
        return None


def compute_scores(returns: Floats, step_counts: Ints, certificate: Certificate) -> Floats:
    """Return the (pairs, agents) returns, in the certificate's unit."""
    is_per_episode = certificate.unit == EPISODE_REWARD_UNIT
    return returns if is_per_episode else returns * STEPS_PER_REWARD_UNIT / step_counts


def add_audits(certificate: Certificate, audits: list[Audit]) -> Certificate:
    """Return `certificate` with `audits` appended. Any contradiction refutes it permanently."""
    if not audits:
        return certificate
    *earlier_audits, latest_audit = [*certificate.list_audits(), *audits]
    update: dict[str, object] = {"audit": latest_audit, "earlier_audits": earlier_audits}
    if reason := next(
        (audit.contradiction for audit in [*earlier_audits, latest_audit] if audit.contradiction),
        None,
    ):
        update |= {"verdict": "refuted", "reason": reason}
    return certificate.model_copy(update=update)


def _count_legacy_audits(certificate: Certificate) -> int:
    return sum(audit.outcome is None for audit in certificate.list_audits())


def _estimate_drift(rollouts: RolloutBatch, horizon: int, alpha: float) -> Estimate:
    """Return the larger of the observer's advantages on first windows, and on all windows."""
    lengths = rollouts.symbol_counts
    # Both paths of a pair end where either was truncated. Otherwise the time limit would reveal
    # their event rates.
    max_lengths = np.where(rollouts.is_truncated, lengths, lengths.max()).min(axis=1, keepdims=True)
    starts = np.cumsum(lengths) - lengths.ravel()
    kept_lengths = np.minimum(lengths, max_lengths).ravel()
    is_kept = np.arange(lengths.sum()) < np.repeat(starts + kept_lengths, lengths.ravel())
    symbols, episode, index = split_into_windows(rollouts.symbols[is_kept], kept_lengths, horizon)
    pair, agent = np.divmod(episode, 2)
    paths = WeightedPaths(symbols, pair, 1.0 * np.array([agent == SOURCE, agent == CANDIDATE]))
    samples = [paths[np.flatnonzero(index == 0)]] + [paths] * bool(index.any())
    critical_value = float(special.stdtrit(len(lengths) - 1, 1 - alpha))
    return select_largest(
        *(estimate_observer_advantage(sample, critical_value, "audited") for sample in samples)
    )
