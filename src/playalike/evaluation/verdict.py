"""Whether a candidate's gain may be claimed, and what the claim assumes."""

from playalike.core.intervals import format_number
from playalike.data.dataset import Dataset
from playalike.evaluation.assessment import Assessment
from playalike.evaluation.certificate import Metrics
from playalike.evaluation.clone_check import CloneCheck
from playalike.evaluation.folds import Folds
from playalike.evaluation.protocols import Candidate
from playalike.evaluation.records import TEST_LEVEL, Evaluation

# At most this fraction of a gain may only win back what smoothing cost the clone.
_MAX_RECOVERED_FRACTION = 2 / 3


def find_rejection_reason(
    candidate: Candidate,
    metrics: Metrics,
    assessment: Assessment,
    clone_check: CloneCheck,
    budget: float,
) -> str | None:
    """Return why the candidate is not an improvement, or None if it is one."""
    gain = metrics.gain
    if not candidate.has_headroom:
        return "There is no headroom: in these logs, no action earns more than the player's own."
    if budget == 0:
        return "A drift of 0 cannot be certified in a world that is estimated. Allow some drift."
    for covariate in assessment.unadjusted_confounders:
        return (
            f"The gain may be confounded: {covariate.description} predicts both the action and its "
            f"outcome, and this model cannot adjust for it. {covariate.remedy}"
        )
    if gain.low <= 0:
        if gain.low + assessment.gain.low - assessment.bounded_gain.low > 0:
            return _describe_confounding(assessment)
        return (
            f"The best candidate's held-out gain is {gain}, which may be no gain at all. "
            + _suggest_remedy(assessment.evaluation)
        )
    if metrics.max_drift > budget:
        return (
            f"The candidate's drift may be {metrics.max_drift:.3g}, past the budget. Allow "
            "more drift, or give more logs."
        )
    cost = candidate.smoothing_loss
    if cost > _MAX_RECOVERED_FRACTION * gain.estimate:
        return (
            f"The candidate's gain, {gain}, mostly wins back the {cost:.3g} that the clone loses "
            "by being smoothed toward the average. More of this player's logs would settle it."
        )
    value_gap = clone_check.value_gap
    relies_on_model = assessment.evaluation.estimator != "per-decision doubly robust"
    min_gap = abs(value_gap.estimate) - value_gap.compute_half_width(TEST_LEVEL)
    if relies_on_model and min_gap > gain.estimate:
        return (
            "The clone's modelled return misses the player's logged one by "
            f"{format_number(abs(value_gap.estimate))}, which is more than the candidate's gain of "
            f"{format_number(gain.estimate)}. Give more of this player's logs, or a coarser "
            "columns.state."
        )
    return None


def _describe_confounding(assessment: Assessment) -> str:
    estimate, biases = assessment.gain.estimate, assessment.confounded_gains
    if assessment.unlogged_bias > max(biases.values(), default=0):
        return (
            f"The gain of {format_number(estimate)} may be confounded: the same changes of action "
            "seem to pay on the steps before them, which they cannot affect. Something outside the "
            "state drives both the choices and their outcomes. Log it, and add it to columns.state."
        )
    covariate = max(biases, key=biases.__getitem__)
    return (
        f"The gain does not survive adjusting for {covariate.description}, which confounds the "
        f"action with its outcome: {assessment.gain} becomes "
        f"{format_number(estimate - biases[covariate])}, and may be none. {covariate.remedy}"
    )


def _suggest_remedy(evaluation: Evaluation) -> str:
    failed = [
        test
        for test in evaluation.tests
        if test.name.startswith(("Markov", "agreement")) and not test.passed
    ]
    if evaluation.estimator == "one-step TD" or not failed:
        return "More logs, a larger drift or a coarser style may show one."
    return (
        f"The state is not Markov, so the estimator is {evaluation.estimator}. {failed[0].detail} "
        "More logs, or what the state omits added to columns.state, may show a gain; `playalike "
        "diagnose` names candidates."
    )


def list_assumptions(dataset: Dataset, folds: Folds, evaluation: Evaluation) -> list[str]:
    """Return the assumptions that hold for every model family."""
    state, memory = ", ".join(dataset.style.columns.state), dataset.space.memory
    state = f"The state ({state})" + (f", with {' and '.join(memory.remembers)}," if memory else "")
    by_estimator = {
        "one-step TD": f"{state} is Markov, as far as the tests can tell.",
        "multi-step TD": f"{state} is so nearly Markov that a first-order correction is enough.",
        "per-decision doubly robust": "The clone is the player's policy. No state need be Markov.",
    }
    assumptions = [
        "Nothing that the logs leave out drives both an action and its outcome.",
        *([by_estimator[evaluation.estimator]] if evaluation.estimator else []),
        "Opponents and partners play as they did in the logs, and do not adapt to the agent.",
        "Gain and drift are measured from the clone, which is a model of the player.",
        "The agent is the average of five agents, each of which was tested on groups it never saw.",
    ]
    if len(dataset.players) > 1 and evaluation.estimator != "per-decision doubly robust":
        assumptions.append(
            "Other players' steps say what an action would do for this player, allowing for skill."
        )
    if dataset.is_episodic and dataset.time_limit:
        assumptions.append(
            f"An episode lasts at most {dataset.time_limit:,} steps, whatever the agent does."
        )
    if memory and dataset.style.style.memory == "auto":
        assumptions.append(
            "The memory was proposed from all the logs, and kept because each fold's own "
            "groups bear it out. Where all the logs show no effect of it, it is taken to have none."
        )
    if folds.is_blocked:
        assumptions.append(
            "The logs have too few groups, so contiguous blocks were held out. Blocks of one "
            "group resemble each other, and the intervals may be too narrow."
        )
    if not folds.is_player_held_out:
        assumptions.append(
            "The player is in too few groups to hold out. Every fold's clone uses all their "
            "actions; outcomes are held out."
        )
    return assumptions
