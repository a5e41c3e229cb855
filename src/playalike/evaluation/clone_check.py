"""Specification tests of the clone and of the Markov property, run before an agent is proposed.

N is the number of held-out steps.
"""

from dataclasses import dataclass

import numpy as np

from playalike.core.arrays import Floats, Ints, Mask, sum_by_index
from playalike.core.intervals import format_number
from playalike.evaluation.dependence import Dependence, DependenceTests
from playalike.evaluation.inputs import HeldOutSteps
from playalike.evaluation.records import TEST_LEVEL, AssumptionTest
from playalike.evaluation.scores import Statistic, sum_scores

# Above these fractions of the TD error variance, per step and summed over an episode, a first-order
# correction for the history is insufficient.
_STRONG_STEP_EFFECT, _STRONG_EPISODE_EFFECT = 0.01, 0.1
_MAX_UNSEEN_FRACTION = 0.05
# The KL divergence, in nats per episode, above which the player's episodes do not represent the
# clone's.
_MAX_DIVERGENCE = 2.0
# The threshold for the history under strong aliasing. It is lower because the history is only a
# proxy for what the player observed.
_MAX_HISTORY_DIVERGENCE = 0.05


@dataclass(frozen=True, eq=False)
class Covariate:
    """A logged variable that the player may have observed, but that the clone's state omits.

    Attributes:
        name: the name of its column.
        codes: (N,) its values, encoded as integers.
        is_measurement: whether it is the quantile of a binned measurement within its bin.
        is_coarse: whether `codes` merges some distinct values.
        action_dependence: the test of whether it predicts the actions, given the state.
    """

    name: str
    codes: Ints
    is_measurement: bool
    is_coarse: bool
    action_dependence: Dependence

    @property
    def description(self) -> str:
        """The noun phrase that identifies the covariate in messages."""
        return f'the {"unbinned value of" if self.is_measurement else "column"} "{self.name}"'

    @property
    def remedy(self) -> str:
        """The sentence that tells the user how to remove the confounding."""
        if self.is_measurement:
            return (
                f'Give "{self.name}" finer [bins], with edges where the player\'s choice changes.'
            )
        return (
            "Add the column to columns.state or, if it is settled only after the action, add "
            f'not_confounders = ["{self.name}"] under [checks].'
        )


@dataclass(frozen=True)
class CloneCheck:
    """The results of `check_clone`.

    Attributes:
        rejection_reason: why no estimator is valid, or None.
        outcome_dependence: the dependence of the clone's TD errors on the history.
        situation_dependence: the dependence of the next situation on the history.
        value_gap: the player's logged return minus the clone's modeled value.
        unseen_fraction: the fraction of on-policy steps in states with no training data.
        is_strongly_aliased: whether the dependence on the history rules out any Markov model.
        confounders: the covariates that predict the outcomes as well as the actions.
    """

    tests: list[AssumptionTest]
    rejection_reason: str | None
    outcome_dependence: Dependence
    situation_dependence: Dependence
    value_gap: Statistic
    unseen_fraction: float
    is_strongly_aliased: bool
    confounders: list[Covariate]


def check_clone(
    steps: HeldOutSteps,
    tests: DependenceTests,
    clone_errors: Floats,
    advantages: Floats,
    is_unseen: Mask,
    covariates: list[Covariate],
) -> CloneCheck:
    """Test whether the clone matches the player's policy, and whether its state is Markov.

    Args:
        tests: the independence tests, built on `steps`.
        clone_errors, advantages: (N,) TD errors and advantages under the critic of the full-data
            clone. Over an episode they sum to its return minus the modeled value of its first
            state.
        is_unseen: (N,) whether the step's state has no training data in the step's fold.
        covariates: the variables that predict the action and are known before it.
    """
    is_on_policy = steps.is_on_policy
    outcome_dependence, situation_dependence = (
        tests.test_td_errors(clone_errors),
        tests.test_situations(),
    )
    value_gap = sum_scores(
        steps.on_policy_weight * (clone_errors + advantages)[is_on_policy],
        steps.block[is_on_policy],
    )
    coverage_test = _test_coverage(steps, is_unseen)
    confounders = [
        item for item in covariates if tests.test_td_errors(clone_errors, item.codes).is_significant
    ]
    behavior_tests, behavior_reason = _test_behavior(
        steps, tests, outcome_dependence, covariates, confounders
    )
    results = [
        coverage_test,
        AssumptionTest(
            name="clone value",
            passed=value_gap.compute_p_value() >= TEST_LEVEL,
            p_value=value_gap.compute_p_value(),
            effect=value_gap.estimate,
            detail=f"The logged return less the modelled one is {value_gap.compute_interval()}.",
        ),
        *behavior_tests,
        describe_dependence("Markov outcomes", outcome_dependence, "the clone's TD errors"),
        describe_dependence(
            "Markov situations", situation_dependence, "the next situation", "nats a step"
        ),
    ]
    rejection_reason = behavior_reason
    if not coverage_test.passed:
        rejection_reason = (
            f"The clone would meet a state without data on {coverage_test.effect:.0%} of its "
            f"steps, where the limit is {_MAX_UNSEEN_FRACTION:.0%}, so it does not play like the "
            "player. Use fewer or coarser columns in columns.state, or give more logs."
        )
    return CloneCheck(
        results,
        rejection_reason,
        outcome_dependence,
        situation_dependence,
        value_gap,
        coverage_test.effect,
        is_strong_dependence(outcome_dependence, steps),
        confounders,
    )


def is_strong_dependence(dependence: Dependence, steps: HeldOutSteps) -> bool:
    """Return whether the history explains too much TD error variance for a Markov model."""
    threshold = min(_STRONG_STEP_EFFECT, _STRONG_EPISODE_EFFECT / steps.mean_episode_length)
    return dependence.is_significant and dependence.effect > threshold


def describe_dependence(
    name: str, dependence: Dependence, outcome: str, unit: str = "of their variance"
) -> AssumptionTest:
    """Return the record of a test of whether the history predicts `outcome`, a noun phrase."""
    detail = f"The history does not predict {outcome}, beyond the state."
    if dependence.is_significant:
        detail = (
            f"The history predicts {outcome}: {dependence.feature} explains "
            f"{format_number(dependence.effect)} {unit}."
        )
    return AssumptionTest(
        name=name,
        passed=not dependence.is_significant,
        p_value=dependence.p_value,
        effect=dependence.effect,
        detail=detail,
    )


def _test_coverage(steps: HeldOutSteps, is_unseen: Mask) -> AssumptionTest:
    """Test that few on-policy steps are in states without training data."""
    is_on_policy = steps.is_on_policy
    step_fraction = float(is_unseen[is_on_policy].mean())
    episode = np.cumsum(steps.is_episode_start[is_on_policy]) - 1
    episode_fraction = np.mean(sum_by_index(episode, is_unseen[is_on_policy]) > 0)
    return AssumptionTest(
        name="state coverage",
        passed=step_fraction <= _MAX_UNSEEN_FRACTION,
        p_value=None,
        effect=step_fraction,
        detail=(
            f"{step_fraction:.1%} of the player's held-out steps, in {episode_fraction:.0%} of "
            "their episodes, are in a state without training data."
        ),
    )


def _test_behavior(
    steps: HeldOutSteps,
    tests: DependenceTests,
    outcome_dependence: Dependence,
    covariates: list[Covariate],
    confounders: list[Covariate],
) -> tuple[list[AssumptionTest], str | None]:
    """Test whether the history or a covariate predicts the actions, given the state.

    If the state is Markov, each step can be adjusted separately. Otherwise the player's episodes
    must represent the clone's, which fails above a threshold on their KL divergence.

    Returns:
        The test records, and the reason to reject the clone or None.
    """
    history_dependence = tests.test_actions()
    results = [
        describe_dependence("choices by history", history_dependence, "the actions", "nats a step")
    ]
    rejection_reason, largest_divergence = None, _MAX_DIVERGENCE
    for covariate in covariates:
        action_dependence = covariate.action_dependence
        is_confounder = covariate in confounders
        detail = (
            f"{covariate.description[0].upper()}{covariate.description[1:]} explains "
            f"{format_number(action_dependence.effect)} nats a step of the actions"
            f"{', and predicts their outcomes' if is_confounder else ''}."
        )
        results.append(
            AssumptionTest(
                name=f"choices by {covariate.name}",
                passed=False,
                p_value=action_dependence.p_value,
                effect=action_dependence.effect,
                detail=detail,
            )
        )
        divergence = action_dependence.effect * steps.mean_episode_length
        if is_confounder and outcome_dependence.is_significant and divergence > largest_divergence:
            largest_divergence = divergence
            rejection_reason = (
                f"The clone is not the player's policy, and the state is not Markov. {detail} The "
                f"logs cannot say what the clone, or any agent that does not see it, would earn. "
                f"{covariate.remedy}"
            )
    max_divergence = (
        _MAX_HISTORY_DIVERGENCE
        if is_strong_dependence(outcome_dependence, steps)
        else _MAX_DIVERGENCE
    )
    is_confounded = history_dependence.is_significant and outcome_dependence.is_significant
    if (
        not rejection_reason
        and is_confounded
        and history_dependence.effect * steps.mean_episode_length > max_divergence
    ):
        rejection_reason = (
            "The player uses more than the state, and the state is not Markov: "
            f"{history_dependence.feature} predicts the action, and {outcome_dependence.feature} "
            "its outcome. The logs cannot say what the clone, or any agent that sees only the "
            "state, would earn. Add what the player saw to columns.state; "
            "`playalike diagnose` names candidates."
        )
    return results, rejection_reason
