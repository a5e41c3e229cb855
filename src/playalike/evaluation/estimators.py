"""Three doubly robust estimators of gain, from the most efficient to the most robust.

Each returns one score per step. The estimate is the model's direct estimate plus the sum of the
scores. π0 is the clone, π the agent, ρ = π / π0, ε a TD error, and N the number of steps.

| estimator | weight of ε at step t | unbiased |
|---|---|---|
| one-step TD | the occupancy ratio | if the state is Markov |
| multi-step TD | also includes the policy changes before t | to first order in π - π0 |
| per-decision doubly robust | the product of ρ up to t | if π0 is the player's policy |
"""

from dataclasses import dataclass

import numpy as np

from playalike.core.arrays import Floats, divide_or_zero
from playalike.evaluation.inputs import Comparison, HeldOutSteps, sum_previous

# An action is credited with this many later TD errors, and with the last one of its episode.
MAX_LAG = 32
# Importance weights span full episodes, unless that would leave fewer windows than this.
_MIN_WINDOW_COUNT = 100
_MIN_RATIO = 1e-12


def compute_one_step_scores(comparison: Comparison) -> Floats:
    """Return the (N,) scores of double reinforcement learning (Kallus and Uehara, 2020)."""
    agent_scores, clone_scores = (
        policy.state_weight * policy.probability * policy.td_error + policy.start_error
        for policy in (comparison.agent, comparison.clone)
    )
    return agent_scores - clone_scores


def compute_multi_step_scores(steps: HeldOutSteps, comparison: Comparison) -> Floats:
    """Return (N,) scores that credit the policy change at each step with the return after it."""
    agent, clone = comparison.agent, comparison.clone
    is_last = ~np.roll(steps.follows_previous, -1)
    window = np.where(is_last, steps.history_length, MAX_LAG)
    weight = comparison.change_weight + sum_previous(
        comparison.change_weight, steps.history_length, window
    )
    second_order = agent.state_weight * agent.probability * (agent.td_error - clone.td_error)
    return weight * clone.td_error + second_order + agent.start_error - clone.start_error


def compute_lag_scores(steps: HeldOutSteps, comparison: Comparison, lag: int) -> Floats:
    """Return (N,) scores of the effect of the policy change on the next `lag` TD errors.

    Their sum has mean 0 if the state is Markov.
    """
    agent, clone = comparison.agent, comparison.clone
    earlier_change = sum_previous(comparison.change_weight, steps.history_length, lag)
    # Project out the model's error at the state-action pair, which is not an effect of the history.
    occupancy_change = (agent.state_weight - clone.state_weight) * clone.probability
    slope = divide_or_zero(earlier_change @ occupancy_change, occupancy_change @ occupancy_change)
    return (earlier_change - slope * occupancy_change) * clone.td_error


def compute_placebo_scores(steps: HeldOutSteps, comparison: Comparison) -> Floats:
    """Return (N,) scores that credit the policy change at each step with the TD errors before it.

    An action cannot affect those, so they are a negative control outcome. A persistent confounder
    biases each as much as a TD error from the action onward. There is one more of the latter, so
    the previous step's error is added again.
    """
    td_error, has_history = comparison.clone.td_error, steps.history_length > 0
    earlier_error_sum = sum_previous(td_error, steps.history_length, MAX_LAG)
    previous_error = np.roll(td_error, 1) * has_history / max(has_history.mean(), 1e-9)
    return comparison.change_weight * (earlier_error_sum + previous_error)


@dataclass(frozen=True)
class ImportanceWeights:
    """Cumulative products of ρ over the on-policy steps.

    Attributes:
        ratio: ρ at each on-policy step, normalized to mean 1.
        weight: the product of `ratio` up to and including each of those steps.
        sample_size: the number of episodes, or of windows if episodes are few and long.
    """

    ratio: Floats
    weight: Floats
    sample_size: float

    @property
    def effective_sample_size(self) -> float:
        """Kish's effective sample size, in episodes or windows."""
        return float(
            self.sample_size * divide_or_zero(self.weight.mean() ** 2, np.mean(self.weight**2))
        )


def compute_importance_weights(
    steps: HeldOutSteps, clone_probability: Floats, agent_probability: Floats
) -> ImportanceWeights:
    """Return the importance weights from the clone to the agent.

    `clone_probability` and `agent_probability`, shape (N,), are those of the logged actions.
    """
    is_on_policy = steps.is_on_policy
    step_ratio = 1 + divide_or_zero(
        agent_probability[is_on_policy] - clone_probability[is_on_policy],
        clone_probability[is_on_policy],
    )
    # The clone only estimates the player's policy, so the mean ratio differs from 1. That error
    # would compound over an episode.
    step_ratio /= max(float(step_ratio.mean()), _MIN_RATIO)
    log_ratio = np.log(step_ratio.clip(min=_MIN_RATIO))
    window = max(MAX_LAG, len(log_ratio) // _MIN_WINDOW_COUNT)
    log_weight = log_ratio + sum_previous(log_ratio, steps.history_length[is_on_policy], window)
    sample_size = len(log_ratio) / min(window, steps.mean_episode_length)
    return ImportanceWeights(step_ratio, np.exp(log_weight.clip(max=100)), sample_size)


def compute_per_decision_scores(
    steps: HeldOutSteps, comparison: Comparison, weights: Floats
) -> Floats:
    """Return a score per on-policy step, given its cumulative weight (Jiang and Li, 2016)."""
    agent, clone, is_on_policy = comparison.agent, comparison.clone, steps.is_on_policy
    correction = steps.on_policy_weight * (
        weights * agent.td_error[is_on_policy] - clone.td_error[is_on_policy]
    )
    return correction + (agent.start_error - clone.start_error)[is_on_policy]
