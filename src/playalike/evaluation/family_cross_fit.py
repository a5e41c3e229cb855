"""Cross-fitting for any `ModelFamily`, from its row-by-row predictions alone.

Such a family has no model of occupancy or of paths. So gain is estimated by the per-decision doubly
robust estimator, and drift by importance weights. N is the row count, and A the action count.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from playalike.core.arrays import Floats, Mask, divide_or_zero
from playalike.core.errors import InputError
from playalike.core.intervals import Estimate
from playalike.core.progress import Progress, Stage
from playalike.data.dataset import Dataset
from playalike.data.time_limit import mark_time_limit
from playalike.evaluation.assessment import Assessment, Assessor
from playalike.evaluation.certificate import CloneFit, Metrics
from playalike.evaluation.clone_check import Covariate
from playalike.evaluation.folds import FOLD_COUNT, Folds, assign_folds
from playalike.evaluation.inputs import Comparison, HeldOutSteps, Predictions
from playalike.evaluation.protocols import CloneSummary, FittedModel, ModelFamily, Policy
from playalike.evaluation.target_leakage import check_target_leakage


@dataclass(frozen=True, eq=False)
class _PolicyTables:
    """One policy's (N, A) probabilities and action values, each row from its own fold's model."""

    probabilities: Floats
    action_values: Floats


@dataclass(frozen=True, eq=False)
class FamilyCrossFit:
    """A `CrossFit` with one of a family's `models` for each fold."""

    dataset: Dataset
    player: int
    folds: Folds
    seed: int
    models: list[FittedModel]

    @classmethod
    def from_dataset(
        cls, family: ModelFamily, dataset: Dataset, player: int, seed: int
    ) -> FamilyCrossFit:
        """Assign the groups to folds, and fit a model without each."""
        check_target_leakage(dataset)
        dataset = mark_time_limit(dataset)
        folds = assign_folds(dataset, player, np.random.default_rng(seed))
        if not folds.is_player_held_out:
            raise InputError(
                f"{dataset.table.name}: the player is in too few groups; expected at least "
                f"{FOLD_COUNT}. Give more play, or a finer columns.group."
            )
        generators = np.random.default_rng([seed, 1]).spawn(FOLD_COUNT)
        models = [
            family.fit_model(dataset.select_rows(folds.fold[folds.unit] != fold), player, rng)
            for fold, rng in enumerate(generators)
        ]
        return cls(dataset, player, folds, seed, models)

    @cached_property
    def held_out_steps(self) -> HeldOutSteps:
        """The rows, as the estimators take them."""
        return HeldOutSteps.from_dataset(self.dataset, self.folds, self.player, len(self.dataset))

    @cached_property
    def clone_tables(self) -> _PolicyTables:
        """The predictions of the clones."""
        return self._predict_tables([model.behavior_policy for model in self.models])

    @cached_property
    def clone_predictions(self) -> Predictions:
        """The same, for the estimators."""
        return self.build_predictions(self.clone_tables)

    @cached_property
    def assessor(self) -> Assessor:
        """The check of the clone. A row counts as unseen if the clone rules its action out."""
        clone = self.clone_predictions
        is_unseen = (clone.probability == 0) & self.dataset.is_legal
        return Assessor(
            self.dataset, self.held_out_steps, clone.td_error, clone.advantage, is_unseen
        )

    def propose_candidate(self, budget: float, progress: Progress) -> FamilyCandidate:
        """Let each fold's model improve its clone."""
        stage, policies = Stage(progress, "Improving", FOLD_COUNT), []
        for fold, rng in enumerate(np.random.default_rng([self.seed, 2]).spawn(FOLD_COUNT)):
            policies.append(self.models[fold].improve_policy(budget, rng))
            stage.report_progress(fold, 1)
        return FamilyCandidate(self, policies, self._predict_tables(policies))

    def summarize_clone(self) -> CloneSummary:
        """Return the critic's value of the clone, and its held-out log loss."""
        steps, clone = self.held_out_steps, self.clone_predictions
        probabilities = clone.probability[steps.is_target & (clone.probability > 0)]
        fit = CloneFit(
            logged_return=self.dataset.reward_scale
            * steps.on_policy_weight
            * float(self.dataset.reward[steps.is_target].sum()),
            unseen_state_share=self.assessor.clone_check.unseen_fraction,
            log_loss=-np.log(probabilities).mean() if len(probabilities) else None,
            population_log_loss=None,
            clone_to_player=None,
            player_to_self=None,
        )
        return CloneSummary(clone.value, fit)

    def build_predictions(self, tables: _PolicyTables) -> Predictions:
        """Return TD errors and weights. A return ends with the last logged step of its segment."""
        dataset, steps = self.dataset, self.held_out_steps
        logged_pair = np.arange(len(dataset)), dataset.action
        action_values = dataset.reward_scale * tables.action_values
        state_value = (tables.probabilities * action_values).sum(axis=1)
        next_value = np.roll(state_value * steps.follows_previous, -1)
        is_start = steps.is_on_policy & ~steps.follows_previous
        start_value = steps.on_policy_weight * state_value * is_start
        return Predictions(
            value=float(start_value.sum()),
            probability=tables.probabilities[logged_pair],
            state_weight=divide_or_zero(
                steps.on_policy_weight * steps.is_on_policy,
                self.clone_tables.probabilities[logged_pair],
            ),
            td_error=dataset.reward_scale * dataset.reward
            + next_value
            - action_values[logged_pair],
            advantage=action_values[logged_pair] - state_value,
            start_error=start_value - is_start * start_value[is_start].mean(),
        )

    @cached_property
    def _held_out_sets(self) -> list[tuple[Mask, Dataset]]:
        masks = [self.folds.fold[self.folds.unit] == fold for fold in range(FOLD_COUNT)]
        return [(mask, self.dataset.select_rows(mask)) for mask in masks]

    def _predict_tables(self, policies: list[Policy]) -> _PolicyTables:
        tables = _PolicyTables(*np.zeros((2, len(self.dataset), len(self.dataset.space.actions))))
        for model, policy, (mask, rows) in zip(
            self.models, policies, self._held_out_sets, strict=True
        ):
            tables.probabilities[mask] = policy.predict_probabilities(rows)
            tables.action_values[mask] = model.fit_critic(policy).predict_action_values(rows)
        return tables


@dataclass(frozen=True, eq=False)
class FamilyCandidate:
    """A `Candidate` of a `FamilyCrossFit`. It is also the final agent's `Policy`."""

    cross_fit: FamilyCrossFit
    policies: list[Policy]
    tables: _PolicyTables
    assessment: Assessment | None = None
    modeled_drift: None = None
    has_headroom: bool = True
    smoothing_loss: float = 0.0

    def predict_probabilities(self, dataset: Dataset) -> Floats:
        """Return the (N, A) mean over folds of the policies, mixed to the assessed step size."""
        step_size = self.assessment.evaluation.step_size if self.assessment else 1.0
        clones = [model.behavior_policy for model in self.cross_fit.models]
        clone, agent = (
            np.mean([policy.predict_probabilities(dataset) for policy in policies], axis=0)
            for policies in (clones, self.policies)
        )
        return clone + step_size * (agent - clone)

    def compare_with_clone(self, step_size: float) -> Comparison:
        """Mix the critics like the policies, since the estimator is unbiased under any critic."""
        clone, agent = self.cross_fit.clone_tables, self.tables
        mixture = _PolicyTables(
            clone.probabilities + step_size * (agent.probabilities - clone.probabilities),
            clone.action_values + step_size * (agent.action_values - clone.action_values),
        )
        return Comparison(
            self.cross_fit.clone_predictions,
            self.cross_fit.build_predictions(mixture),
            unsupported_gain=0.0,
            noise_fraction=1.0,
        )

    def compute_td_errors(self) -> Floats:
        """Return the (N,) TD errors under the folds' critics."""
        return self.cross_fit.build_predictions(self.tables).td_error

    def estimate_confounded_gains(
        self, step_size: float, covariates: list[Covariate]
    ) -> dict[Covariate, float]:
        """Adjust for no covariate, so that any confounder among them rejects the candidate."""
        return {}

    def apply_assessment(self, assessment: Assessment) -> FamilyCandidate:
        """Return the candidate at the assessed step size."""
        return replace(self, assessment=assessment)

    def compute_metrics(self) -> Metrics:
        """Return the assessed figures. One drift covers the start and every window."""
        assert self.assessment is not None
        assert self.assessment.corrected_drift is not None
        drift = self.assessment.corrected_drift
        fits_horizon = (
            self.cross_fit.held_out_steps.history_length.max()
            < self.cross_fit.held_out_steps.horizon
        )
        # A whole episode shows at least as much as a window, and nothing bounds how much more.
        episode_drift = (
            drift if fits_horizon else Estimate(drift.estimate, drift.low, 1.0, drift.basis)
        )
        return Metrics(
            gain=self.assessment.bounded_gain,
            drift=drift,
            window_drift=drift,
            episode_drift=episode_drift,
            agent_drift=drift,
        )
