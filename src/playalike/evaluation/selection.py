"""Selection of the most efficient gain estimator that passes its tests, and of the step size.

1. One-step TD requires every Markov test to pass.
2. If the dependence on the history is weak, multi-step TD corrects for the significant lags, unless
   per-decision importance weights contradict it.
3. Otherwise the estimator is per-decision doubly robust, which does not require a Markov state.

A test that does not reject may lack power, so the logged returns must confirm a gain from the first
two. For the last two, the agent is mixed with the clone until its importance weights are usable.
The step size is the agent's weight in that mixture.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache

import numpy as np

from playalike.core.intervals import Estimate
from playalike.evaluation import estimators
from playalike.evaluation.clone_check import CloneCheck, describe_dependence, is_strong_dependence
from playalike.evaluation.contradictions import (
    check_higher_orders,
    check_later_errors,
    check_negative_control,
    check_persistent_confounder,
    check_returns,
)
from playalike.evaluation.dependence import Dependence
from playalike.evaluation.estimators import ImportanceWeights
from playalike.evaluation.history_drift import add_history_drift
from playalike.evaluation.inputs import Comparison, HeldOutSteps
from playalike.evaluation.pooling import estimate_player_effect
from playalike.evaluation.records import AssumptionTest, Estimator, Evaluation
from playalike.evaluation.scores import Statistic, summarize_gain
from playalike.evaluation.weighted_drift import estimate_weighted_drift

# The effective sample size must be at least the sample size to this power.
_FIRST_ORDER_EXPONENT, _PER_DECISION_EXPONENT = 0.5, 0.8
# The sample variance can miss weight degeneracy, so the mean weight must also be near 1.
_MAX_MEAN_ERROR, _MAX_MEAN_STANDARD_ERRORS = 0.15, 2.0
_STEP_FACTOR, _MAX_STEP_REDUCTIONS = 0.8, 40
_FALLBACK_STEP_FACTOR = 0.4
# In nats per step. Above this, the drift is estimated without a model.
_STRONG_SITUATION_DEPENDENCE = 0.03
# With fewer steps, the test of the situations often misses a dependence that adds to the drift.
_MIN_STEPS_FOR_POWER = 8000
# If a longer lag is significant, multi-step TD uses the full return.
_MAX_SHORT_LAG = 4
# A decaying confounder biases the negative control less than it biases the outcome.
_PLACEBO_FACTOR = 2.0


@dataclass(frozen=True)
class GainAssessment:
    """A gain estimate, with the estimator and the tests behind it.

    Attributes:
        corrected_drift: the drift if the Markov model's is unreliable, and otherwise None.
        confounding_bias: the part of the gain that an unlogged, persistent confounder may explain.
    """

    gain: Estimate
    evaluation: Evaluation
    corrected_drift: Estimate | None
    confounding_bias: float


def assess_gain(
    steps: HeldOutSteps,
    compare_at_step_size: Callable[[float], Comparison],
    clone_check: CloneCheck,
    agent_dependence: Dependence,
    modeled_drift: Estimate | None,
    budget: float,
) -> GainAssessment:
    """Estimate the gain of an agent over its clone.

    Args:
        compare_at_step_size: maps a step size in (0, 1] to the predictions for that mixture of
            agent and clone.
        clone_check: the tests of the clone and of its state.
        agent_dependence: the dependence on the history of the TD errors under the agent's critic.
        modeled_drift: the agent's drift in a Markov model. Without such a model, the estimator is
            per-decision doubly robust.
        budget: the maximum drift.
    """
    agent_test = describe_dependence("Markov gains", agent_dependence, "the agent's TD errors")
    selector = _EstimatorSelector(
        steps, compare_at_step_size, [*clone_check.tests, agent_test], budget
    )
    dependences = [clone_check.outcome_dependence, agent_dependence]
    if modeled_drift is None or any(
        is_strong_dependence(dependence, steps) for dependence in dependences
    ):
        return selector.assess_per_decision_gain()
    selector.choose_drift_estimator(clone_check.situation_dependence, modeled_drift)
    lags = [test.max_lag for test in dependences if test.is_significant]
    if clone_check.situation_dependence.is_significant:
        # The state is not Markov, and the tests of TD errors have far less power to detect it.
        lags.append(1)
    return selector.assess_td_gain(max(lags, default=0))


class _EstimatorSelector:
    """The estimators for one agent, at any step size. Each test's result is appended to `tests`."""

    def __init__(
        self,
        steps: HeldOutSteps,
        compare_at_step_size: Callable[[float], Comparison],
        tests: list[AssumptionTest],
        budget: float,
    ) -> None:
        self._steps, self._tests, self._budget = steps, tests, budget
        self._compare_at_step_size = lru_cache(maxsize=1)(compare_at_step_size)
        proposal = self._compare_at_step_size(1.0)
        self._probabilities = proposal.clone.probability, proposal.agent.probability
        self._estimate_weighted_drift = cache(
            lambda step_size: estimate_weighted_drift(steps, self._compute_weights(step_size).ratio)
        )
        self._needs_weighted_drift = self._has_lasting_confounder = False
        self._history_drift: Estimate | None = None  # at step size 1

    def choose_drift_estimator(self, dependence: Dependence, modeled_drift: Estimate) -> None:
        """Correct or replace `modeled_drift`, given the situations' `dependence` on the history."""
        if dependence.is_significant and dependence.effect > _STRONG_SITUATION_DEPENDENCE:
            self._needs_weighted_drift = True
        elif dependence.is_significant or len(self._steps) < _MIN_STEPS_FOR_POWER:
            self._history_drift = add_history_drift(
                modeled_drift, self._steps, self._compare_at_step_size(1.0).change_weight
            )

    def assess_td_gain(self, history_lag: int) -> GainAssessment:
        """Correct for `history_lag` steps of history, or for more if other estimators disagree."""
        steps, proposal = self._steps, self._compare_at_step_size(1.0)
        one_step_gain, full_gain = self._estimate_td_gains(proposal, 0)
        is_consistent = self._record_test(
            check_later_errors(steps, proposal, one_step_gain.estimate)
        )
        self._has_lasting_confounder = not self._record_test(
            check_persistent_confounder(steps, proposal)
        )
        lag = history_lag if history_lag <= _MAX_SHORT_LAG else None
        if not is_consistent:
            if abs(full_gain.estimate - one_step_gain.estimate) > abs(one_step_gain.estimate) / 2:
                return self.assess_per_decision_gain()
            lag = None

        step_size, drift_limit = 1.0, self._history_drift.high if self._history_drift else 0
        if drift_limit > self._budget:
            step_size = 0.99 * self._budget / drift_limit
        if lag != 0 or self._needs_weighted_drift:
            step_size = self._search_step_size(step_size, _FIRST_ORDER_EXPONENT)
        comparison = self._compare_at_step_size(step_size)
        truncated_gain, full_gain = self._estimate_td_gains(comparison, lag)
        if lag != 0:
            weights = self._compute_weights(step_size).weight
            if not self._record_test(
                check_higher_orders(steps, comparison, weights, full_gain.estimate)
            ):
                return self.assess_per_decision_gain()
        player_effect = estimate_player_effect(
            steps, comparison, estimators.compute_one_step_scores(comparison)
        )
        truncated_gain, full_gain = (
            statistic.add(player_effect) for statistic in (truncated_gain, full_gain)
        )
        if lag is not None and truncated_gain.compute_interval().low > 0:
            lag = lag if self._record_test(check_returns(full_gain)) else None
        if lag is None:
            one_step_gain = self._estimate_td_gains(comparison, 0)[0].add(player_effect)
            gain = _add_second_order_margin(full_gain.compute_interval(), one_step_gain.estimate)
            return self._build_assessment("multi-step TD", step_size, gain)
        gain = truncated_gain.compute_interval()
        gain = replace(
            gain,
            low=min(gain.low, full_gain.estimate - full_gain.standard_error),
            high=max(gain.high, full_gain.estimate),
        )
        return self._build_assessment(
            "one-step TD" if lag == 0 else "multi-step TD", step_size, gain
        )

    def assess_per_decision_gain(self) -> GainAssessment:
        """Return the gain and the drift from importance weights alone."""
        self._needs_weighted_drift = True
        step_size = self._search_step_size(1.0, _PER_DECISION_EXPONENT)
        gain = self._estimate_per_decision_gain(step_size)
        if gain.low <= 0 < gain.estimate:
            # The weights' variance falls faster than the gain, so a smaller step size may give a
            # significant gain.
            step_size *= _FALLBACK_STEP_FACTOR
            gain = self._estimate_per_decision_gain(step_size)
        return self._build_assessment("per-decision doubly robust", step_size, gain)

    def _estimate_td_gains(
        self, comparison: Comparison, lag: int | None
    ) -> tuple[Statistic, Statistic]:
        """Return the gain from `lag` later TD errors (None for all), and from the full return."""
        steps, one_step_scores = self._steps, estimators.compute_one_step_scores(comparison)
        scores = full_return_scores = estimators.compute_multi_step_scores(steps, comparison)
        if lag is not None:
            scores = (
                one_step_scores + estimators.compute_lag_scores(steps, comparison, lag)
                if lag
                else one_step_scores
            )
        return (
            summarize_gain(comparison, scores, one_step_scores, steps.cluster),
            summarize_gain(comparison, full_return_scores, one_step_scores, steps.cluster),
        )

    def _estimate_per_decision_gain(self, step_size: float) -> Estimate:
        steps, comparison, weights = (
            self._steps,
            self._compare_at_step_size(step_size),
            self._compute_weights(step_size),
        )
        scores, one_step_scores = (
            estimators.compute_per_decision_scores(steps, comparison, weight)
            for weight in (weights.weight, weights.ratio)
        )
        block = steps.block[steps.is_on_policy]
        return summarize_gain(comparison, scores, one_step_scores, block).compute_interval()

    def _compute_weights(self, step_size: float) -> ImportanceWeights:
        clone_probability, agent_probability = self._probabilities
        return estimators.compute_importance_weights(
            self._steps,
            clone_probability,
            clone_probability + step_size * (agent_probability - clone_probability),
        )

    def _search_step_size(self, max_step_size: float, exponent: float) -> float:
        """Backtrack from `max_step_size` until the weights are usable and the drift is in budget.

        The effective sample size must reach the sample size to the power `exponent`, or half of the
        sample size if that is less.
        """
        step_size, is_limited = max_step_size, False
        for _ in range(_MAX_STEP_REDUCTIONS):
            weights = self._compute_weights(step_size)
            sample_size, effective_size, mean_weight = (
                weights.sample_size,
                weights.effective_sample_size,
                weights.weight.mean(),
            )
            tolerance = max(
                _MAX_MEAN_ERROR, min(0.3, _MAX_MEAN_STANDARD_ERRORS / (effective_size + 1) ** 0.5)
            )
            if (
                effective_size < min(sample_size**exponent, sample_size / 2)
                or abs(mean_weight - 1) > tolerance
            ):
                step_size, is_limited = step_size * _STEP_FACTOR, True
            elif (
                self._needs_weighted_drift
                and (drift_limit := self._estimate_weighted_drift(step_size).high) > self._budget
            ):
                step_size *= float(np.clip((self._budget / drift_limit) ** 0.7, 0.4, 0.9))
            else:
                break
        detail = (
            f"At step size {step_size:.2g} their mean is {mean_weight:.2f}, and their effective "
            f"sample size is {effective_size:,.0f} of {sample_size:,.0f}."
        )
        self._record_test(
            AssumptionTest(
                name="importance weights",
                passed=not is_limited,
                p_value=None,
                effect=effective_size,
                detail=detail,
            )
        )
        return step_size

    def _record_test(self, test: AssumptionTest) -> bool:
        self._tests.append(test)
        return test.passed

    def _build_assessment(
        self, estimator: Estimator, step_size: float, gain: Estimate
    ) -> GainAssessment:
        # The estimate leaves out the gain that no held-out step can check, which may still be real.
        unsupported_gain = self._compare_at_step_size(step_size).unsupported_gain
        gain = replace(gain, high=gain.high + max(0.0, unsupported_gain))
        bias = 0.0
        if estimator != "one-step TD" or self._has_lasting_confounder:
            control_test = check_negative_control(
                self._steps, self._compare_at_step_size(step_size)
            )
            if not self._record_test(control_test) or self._has_lasting_confounder:
                bias = _PLACEBO_FACTOR * control_test.effect
        drift = self._history_drift.scale_by(step_size) if self._history_drift else None
        if self._needs_weighted_drift:
            drift = self._estimate_weighted_drift(step_size)
        return GainAssessment(
            gain,
            Evaluation(estimator=estimator, step_size=step_size, tests=self._tests),
            drift,
            bias,
        )


def _add_second_order_margin(gain: Estimate, one_step_gain: float) -> Estimate:
    """Widen a first-order `gain` by the next term of a geometric series.

    The series starts with `one_step_gain`, and its second term is the first-order correction.
    """
    correction = gain.estimate - one_step_gain
    remainder = correction * abs(correction) / max(abs(one_step_gain), abs(correction), 1e-300)
    return replace(gain, low=gain.low + min(0, remainder), high=gain.high + max(0, remainder))
