"""Hausman specification tests, which compare an efficient estimator with a more robust one.

Each test is directional: it weights the TD errors by the agent's policy change, which is the
direction in which the optimizer may have exploited errors of the model.
"""

from playalike.core.arrays import Floats
from playalike.core.intervals import ALPHA, format_number
from playalike.evaluation import estimators
from playalike.evaluation.inputs import Comparison, HeldOutSteps
from playalike.evaluation.records import TEST_LEVEL, AssumptionTest
from playalike.evaluation.scores import Statistic, sum_scores

_TESTED_LAGS = (1, 2, 4, 8, 16)
# The null hypothesis allows the estimators to differ by this fraction of the gain.
_TOLERANCE = 0.01


def check_later_errors(steps: HeldOutSteps, comparison: Comparison, gain: float) -> AssumptionTest:
    """Test whether the policy change predicts later TD errors, given the one-step `gain`.

    The p-value has a Bonferroni correction over the full return and the tested lags.
    """
    score_differences = estimators.compute_multi_step_scores(steps, comparison)
    score_differences -= estimators.compute_one_step_scores(comparison)
    differences = [sum_scores(score_differences, steps.cluster)] + [
        sum_scores(estimators.compute_lag_scores(steps, comparison, lag), steps.cluster)
        for lag in _TESTED_LAGS
        if lag < steps.history_length.max()
    ]
    p_value, effect = min(
        (difference.compute_p_value(_TOLERANCE * abs(gain)), difference.estimate)
        for difference in differences
    )
    effect *= abs(effect) > 1e-9 * abs(gain)  # A smaller effect is rounding error.
    detail = (
        f"Later steps add {format_number(effect + 0.0)} to a one-step gain of "
        f"{format_number(gain)}."
    )
    return _build_test(
        "agreement with later steps", min(1, len(differences) * p_value), effect, detail
    )


def check_higher_orders(
    steps: HeldOutSteps, comparison: Comparison, weights: Floats, gain: float
) -> AssumptionTest:
    """Test the multi-step `gain` against the per-decision estimate.

    `weights` has the cumulative importance weight of each on-policy step.
    """
    scores = -estimators.compute_multi_step_scores(steps, comparison)
    scores[steps.is_on_policy] += estimators.compute_per_decision_scores(steps, comparison, weights)
    difference = sum_scores(scores, steps.block)
    detail = (
        f"Importance weights add {format_number(difference.estimate)} to a gain of "
        f"{format_number(gain)}."
    )
    p_value = difference.compute_p_value(_TOLERANCE * abs(gain))
    return _build_test("agreement with importance weights", p_value, difference.estimate, detail)


def check_negative_control(steps: HeldOutSteps, comparison: Comparison) -> AssumptionTest:
    """Test whether the policy change has an apparent effect on the preceding TD errors."""
    placebo = sum_scores(estimators.compute_placebo_scores(steps, comparison), steps.cluster)
    detail = (
        f"The changes of action seem to gain {format_number(placebo.estimate)} on the steps "
        "before them."
    )
    return _build_test("negative control", placebo.compute_p_value(), placebo.estimate, detail)


def check_persistent_confounder(steps: HeldOutSteps, comparison: Comparison) -> AssumptionTest:
    """Test for a persistent confounder: an apparent gain on both later and earlier steps.

    A player who only reacts to past outcomes shows the earlier effect alone, which causes no bias.
    Under the null hypothesis the two sums are independent, so the larger one-sided p-value is
    squared.
    """
    later_effect = sum_scores(
        estimators.compute_lag_scores(steps, comparison, _TESTED_LAGS[-1]), steps.cluster
    )
    control_test = check_negative_control(steps, comparison)
    p_value = (max(later_effect.compute_p_value(), control_test.p_value or 0) / 2) ** 2
    detail = (
        f"The changes of action seem to gain {format_number(later_effect.estimate)} on later "
        f"steps, and {format_number(control_test.effect)} on earlier ones."
    )
    is_positive = min(later_effect.estimate, control_test.effect) > 0
    return _build_test(
        "no lasting confounder", p_value if is_positive else 1.0, control_test.effect, detail
    )


def check_returns(full_return_gain: Statistic) -> AssumptionTest:
    """Test one-sidedly whether the logged returns show a gain. A p-value below `ALPHA` passes."""
    p_value = full_return_gain.compute_p_value() / 2
    p_value = p_value if full_return_gain.estimate > 0 else 1 - p_value
    return AssumptionTest(
        name="confirmation by returns",
        passed=p_value < ALPHA,
        p_value=p_value,
        effect=full_return_gain.estimate,
        detail=f"From the logged returns, the gain is {full_return_gain.compute_interval()}.",
    )


def _build_test(name: str, p_value: float, effect: float, detail: str) -> AssumptionTest:
    return AssumptionTest(
        name=name, passed=p_value >= TEST_LEVEL, p_value=p_value, effect=effect, detail=detail
    )
