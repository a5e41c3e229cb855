"""The tabular family's candidate: one policy table for each fold, and their average."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from playalike.core.arrays import Floats
from playalike.core.intervals import Estimate, select_largest
from playalike.core.limits import MAX_HORIZON
from playalike.evaluation.assessment import Assessment
from playalike.evaluation.certificate import Metrics
from playalike.evaluation.clone_check import Covariate
from playalike.evaluation.inputs import Comparison
from playalike.tabular.estimation.confounding import estimate_confounded_gains
from playalike.tabular.evidence import Corrections, PolicyEvaluation, TabularEvidence

if TYPE_CHECKING:
    from playalike.tabular.cross_fit import TabularCrossFit

_MAX_SHRINK_STEPS = 10


@dataclass(frozen=True, eq=False)
class TabularCandidate:
    """A `Candidate` whose policies are those of `evidence`.

    Attributes:
        known_drifts: its modeled drifts, where they have been estimated already.
    """

    cross_fit: TabularCrossFit
    evidence: TabularEvidence
    known_drifts: tuple[Estimate, ...] | None = None

    @classmethod
    def from_policies(
        cls, cross_fit: TabularCrossFit, policies: list[Floats] | None = None
    ) -> TabularCandidate:
        """Average one (S + 1, A) policy a fold, by default its clone, into the final agent.

        The final agent applies the folds' mean change to the clone of all the data. Gain is nearly
        linear in the policy and drift nearly convex, so the folds' held-out figures carry over.
        """
        full_problem, space = cross_fit.full_problem, cross_fit.dataset.space
        clones, average = [problem.source for problem in cross_fit.problems], full_problem.source
        change = np.mean(policies or clones, axis=0) - np.mean(clones, axis=0)
        if change.any():
            average = full_problem.build_policy_from_weights(
                (average + change).clip(min=1e-12 * average)
            )
        evidence = TabularEvidence(
            list(
                map(PolicyEvaluation, cross_fit.held_out_problems, policies or clones, strict=True)
            ),
            PolicyEvaluation(full_problem, average),
            (space.states, space.actions),
            space.memory,
            _choose_episode_horizon(cross_fit),
            Corrections(source_value=cross_fit.clone_value - full_problem.source_value),
        )
        return cls(cross_fit, evidence)

    def shrink_to_budget(self, budget: float) -> TabularCandidate:
        """Mix all policies with their clones until every modeled drift is within `budget`."""
        evidence, seed = self.evidence, self.cross_fit.seed
        drifts = evidence.estimate_drifts(seed)
        for attempt in range(_MAX_SHRINK_STEPS):
            if (max_drift := max(drift.high for drift in drifts)) <= budget:
                break
            # Drift usually falls in proportion. Where it falls more slowly, the steps must grow.
            evidence = evidence.mix_with_source(
                (0.99 * budget / max_drift) ** 2 ** max(0, attempt - 2)
            )
            drifts = evidence.estimate_drifts(seed)
        return TabularCandidate(self.cross_fit, evidence, drifts)

    @property
    def modeled_drift(self) -> Estimate:
        """The largest of the drifts in the held-out MDPs and in the posterior."""
        return select_largest(
            *self.known_drifts or self.evidence.estimate_drifts(self.cross_fit.seed)
        )

    @property
    def has_headroom(self) -> bool:
        """Whether any action has a positive advantage, beyond rounding."""
        return self.evidence.full_data.problem.mean_best_advantage != 0

    @property
    def smoothing_loss(self) -> float:
        """The gain of the player's empirical frequencies over the clone."""
        return self.evidence.full_data.problem.compute_gain(
            self.cross_fit.model.clone.empirical_policy
        )

    def compare_with_clone(self, step_size: float) -> Comparison:
        """Refit each fold's critic for the mixture with weight `step_size` on its policy."""
        folds = self.evidence.mix_with_source(step_size).folds
        return self.cross_fit.predictor.compare_policies([fold.policy for fold in folds])

    def compute_td_errors(self) -> Floats:
        """Return the (N,) TD errors under the final agent's critic."""
        return self.cross_fit.predictor.compute_td_errors(self.evidence.full_data.policy)[0]

    def estimate_confounded_gains(
        self, step_size: float, covariates: list[Covariate]
    ) -> dict[Covariate, float]:
        """Adjust the final agent's gain for each covariate."""
        policy = self.evidence.full_data.mix_with_source(step_size).policy
        return estimate_confounded_gains(
            self.cross_fit.dataset, self.cross_fit.model, policy, covariates
        )

    def apply_assessment(self, assessment: Assessment) -> TabularCandidate:
        """Mix to the assessed step size, and store what the rows add to the modeled figures."""
        step_size, gain = assessment.evaluation.step_size, assessment.bounded_gain
        evidence, drift = (
            self.evidence.mix_with_source(step_size),
            assessment.corrected_drift or Estimate.exact(0),
        )
        modeled_gain = evidence.modeled_gain
        corrections = replace(
            evidence.corrections,
            gain=gain.estimate - modeled_gain,
            gain_low=gain.low - modeled_gain,
            gain_high=gain.high - modeled_gain,
            drift=drift.estimate,
            drift_low=drift.low,
            drift_high=drift.high,
        )
        known_drifts = self.known_drifts if step_size == 1 else None
        return TabularCandidate(
            self.cross_fit, replace(evidence, corrections=corrections), known_drifts
        )

    def compute_metrics(self) -> Metrics:
        """Return the figures of the evidence, as `verify` recomputes them."""
        return self.evidence.compute_metrics(self.cross_fit.seed, self.known_drifts)


def _choose_episode_horizon(cross_fit: TabularCrossFit) -> int:
    """Return a horizon that few episodes exceed or, where none terminate, their mean length."""
    dataset, index = cross_fit.dataset, cross_fit.model.index
    is_visible = np.ones(len(dataset), bool)
    if index.semantics.clock == "event":
        situation = index.semantics.situation
        is_visible = situation[dataset.state] != situation[dataset.next_state]
    lengths = np.bincount(dataset.episode, is_visible)
    horizon = 2 * lengths.max() if index.is_episodic else lengths.mean() + 1
    return int(min(MAX_HORIZON, index.time_limit or horizon, horizon))
