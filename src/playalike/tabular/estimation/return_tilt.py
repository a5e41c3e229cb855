"""Policy proposals for logs whose state is strongly aliased, where the fitted world is unreliable.

Advantages are means of λ-returns (generalized advantage estimation; Schulman et al., 2016), with λ
selected by how well they predict the λ = 1 returns of held-out units. The clone is exponentially
tilted by them. That is the natural policy gradient, which maximizes the gain for a given variance
of the importance weights.
"""

import numpy as np

from playalike.core.arrays import (
    Floats,
    Ints,
    broadcast_group_means,
    divide_or_zero,
    factorize_columns,
    sum_by_index,
)
from playalike.data.dataset import Dataset
from playalike.tabular.estimation.advantages import compute_discounted_sums, compute_posterior_means
from playalike.tabular.estimation.model import Model
from playalike.tabular.optimization.line_search import PolicyPath
from playalike.tabular.optimization.problem import Problem

_TRACE_DECAYS = (0.0, 0.5, 0.8, 0.9, 0.97, 1.0)
# The effective horizon of every return, in steps. It bounds the variance in long episodes.
_REFERENCE_HORIZON = 100
# The observer sees a change between intents directly, so it has this weight relative to one within.
_BETWEEN_INTENT_WEIGHT = 0.1
# Limits of a tilt: the sum of χ² divergences over an episode's steps, and the change of one logit.
_MAX_DIVERGENCE, _MAX_LOGIT_CHANGE = 4.0, 5.0


def tilt_toward_returns(
    problem: Problem, model: Model, dataset: Dataset, rows: Ints, unit: Ints
) -> PolicyPath:
    """Return the path of the clone's tilts, which reaches `_MAX_DIVERGENCE` at step size 1.

    Args:
        problem: built from `model`. It determines which action probabilities may change.
        model: fitted to `rows`. It provides the state values.
        dataset: all steps.
        rows: the indices of the training steps, in increasing order.
        unit: the cross-validation unit of each of `rows`.
    """
    advantages = problem.average_over_hidden(_estimate_advantages(model, dataset, rows, unit))
    variance = np.mean((problem.source * advantages**2).sum(axis=1)[dataset.state[rows]])
    logits = advantages * divide_or_zero(_MAX_DIVERGENCE, variance * model.index.mean_length) ** 0.5
    return lambda step_size: problem.build_policy_from_weights(
        problem.source * np.exp((step_size * logits).clip(-_MAX_LOGIT_CHANGE, _MAX_LOGIT_CHANGE))
    )


def _estimate_advantages(model: Model, dataset: Dataset, rows: Ints, unit: Ints) -> Floats:
    """Return the clone's (S + 1, A) advantages, with the between-intent component scaled down."""
    index, pair, is_legal = model.index, dataset.state_action[rows], dataset.is_legal[rows]
    td_error = model.td_model.compute_td_errors(index, dataset)[rows] * is_legal
    is_start = dataset.is_episode_start[rows] | (np.diff(rows, prepend=-2) > 1)
    clone_probability, is_first_half = (
        index.gather_from_table(model.clone.policy),
        factorize_columns(unit) % 2 == 0,
    )

    def compute_returns(decay: float) -> Floats:
        return compute_discounted_sums(td_error, is_start, decay * (1 - 1 / _REFERENCE_HORIZON))

    def fit_advantages(returns: Floats, weight: Floats) -> Floats:
        counts = sum_by_index(pair, weight, index.pair_count)
        means = divide_or_zero(sum_by_index(pair, weight * returns, index.pair_count), counts)
        means -= broadcast_group_means(index.state, means, counts)
        posterior_means = compute_posterior_means(
            index.pooling_groups, means, counts / (returns.var() + 1e-300)
        )
        return posterior_means - broadcast_group_means(
            index.state, posterior_means, clone_probability
        )

    def score_decay(decay: float) -> float:
        returns = compute_returns(decay)
        first_estimate, second_estimate = (
            fit_advantages(returns, 1.0 * (is_legal & mask))[pair]
            for mask in (is_first_half, ~is_first_half)
        )
        prediction = np.where(is_first_half, second_estimate, first_estimate) * is_legal
        return float(divide_or_zero(prediction @ full_returns, np.linalg.norm(prediction)))

    full_returns = compute_returns(1.0)
    advantages = fit_advantages(
        compute_returns(max(_TRACE_DECAYS, key=score_decay)), 1.0 * is_legal
    )
    intent = factorize_columns(index.state, index.gather_from_table(index.semantics.intent))
    return index.scatter_to_table(
        advantages
        - (1 - _BETWEEN_INTENT_WEIGHT)
        * broadcast_group_means(intent, advantages, clone_probability)
    )
