"""Empirical Bayes estimates of each state-action pair's advantage, from TD errors.

A step's TD error is r + γ V(s') - V(s). It is modeled as a sum of random effects: the player's
skill, each of `StateActionIndex.pooling_groups` from coarse to fine, and the pair. Each effect is
shrunk toward 0 according to its prior variance, which is estimated by maximum likelihood.

Skill is an exponential tilt of the outcome distribution. So its effect is proportional to a pair's
variance, and is 0 where the outcome is deterministic.

In shapes, S is the number of nonterminal states, P of pairs, and C of entries in `counts`.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from playalike.core.arrays import (
    Floats,
    Ints,
    Mask,
    broadcast_group_means,
    divide_or_zero,
    factorize_columns,
    sum_by_index,
)
from playalike.data.dataset import TRUNCATED, Dataset
from playalike.tabular.estimation.counts import Counts
from playalike.tabular.estimation.pooling_weights import (
    compute_pooling_weights,
    select_prior_sample_size,
)
from playalike.tabular.estimation.state_action_index import StateActionIndex

# Bounds on the prior sample size, in steps, that shrinks a pair's variance toward its state's.
_MIN_VARIANCE_PRIOR_COUNT, _MAX_VARIANCE_PRIOR_COUNT = 10.0, 1000.0
# In nats. It is high because down-weighting other players' steps costs much gain, and the
# confidence interval accounts for a borderline case.
_LOG_LIKELIHOOD_THRESHOLD = 6.0


@dataclass(frozen=True)
class TDErrorModel:
    """The value function against which TD errors are computed."""

    values: Floats  # (S + 1,) state values of the clone's policy, at average skill
    expected_next_values: Floats  # (P,) γ E[V(s') | s, a]

    def compute_td_errors(self, index: StateActionIndex, counts: Counts | Dataset) -> Floats:
        """Return the TD error of each entry or step. A truncated one uses the expected V(s')."""
        next_value = index.discount * self.values[counts.next_state]
        next_value = np.where(
            counts.next_state == TRUNCATED,
            self.expected_next_values[counts.state_action],
            next_value,
        )
        return counts.reward + next_value - self.values[index.state[counts.state_action]]


@dataclass(frozen=True)
class Advantages:
    """The fitted random-effects model of the TD errors."""

    mean: Floats  # (P,) posterior mean TD error, at average skill
    variance: Floats  # (P,) variance of one step's TD error
    effective_count: Floats  # (P,) step count, with other players' steps at their pooling weight
    skill: Floats  # (player_count,) tilt parameter: it adds skill * variance to a mean TD error
    prior_sample_size: float  # see `compute_pooling_weights`

    def compute_skill_weights(self, counts: Counts, td_error: Floats, player: int) -> Floats:
        """Return (C,) likelihood ratios in [1/e, e] that tilt each entry to `player`'s skill."""
        skill_difference = self.skill[player] - self.skill[counts.player]
        return np.exp(
            np.clip(skill_difference * (td_error - self.mean[counts.state_action]), -1, 1)
        )


def fit_advantages(
    index: StateActionIndex,
    counts: Counts,
    td_error: Floats,
    clone_policy: Floats,
    player_count: int,
) -> Advantages:
    """Fit (C,) `td_error` for the target player, whose (S + 1, A) policy is `clone_policy`."""
    pair, pair_count = counts.state_action, index.pair_count
    step_counts, target_counts = (
        counts.sum_by_state_action(1, pair_count),
        counts.sum_by_state_action(counts.is_target_player, pair_count),
    )
    mean = divide_or_zero(counts.sum_by_state_action(td_error, pair_count), step_counts)
    variance = _estimate_variances(index, counts, td_error, step_counts, mean)

    skill = _fit_skills(counts, td_error - mean[pair], variance, step_counts, player_count)
    adjusted_error = td_error - skill[counts.player] * variance[pair]
    prior_sample_size = _fit_prior_sample_size(
        counts, adjusted_error, variance, step_counts - target_counts
    )
    pooling_weights = compute_pooling_weights(step_counts - target_counts, prior_sample_size)
    step_counts = target_counts + pooling_weights * (step_counts - target_counts)
    error_sums = counts.sum_by_state_action(
        adjusted_error * np.where(counts.is_target_player, 1, pooling_weights[pair]), pair_count
    )
    posterior_mean = compute_posterior_means(
        index.pooling_groups, divide_or_zero(error_sums, step_counts), step_counts / variance
    )
    # Rare rewards raise a pair's mean and its variance together, so precision weights bias the
    # estimates downward. Each state's mean under `clone_policy` is therefore restored.
    posterior_mean += broadcast_group_means(
        index.state,
        divide_or_zero(error_sums, step_counts) - posterior_mean,
        index.gather_from_table(clone_policy) * (step_counts > 0),
    )
    return Advantages(posterior_mean, variance, step_counts, skill, prior_sample_size)


def compute_discounted_sums(values: Floats, is_episode_start: Mask, discount: float) -> Floats:
    """Return, for each step t, the sum of discount^k * values[t + k] to the end of its episode."""
    bands = np.tile([-discount, 1.0], (len(values), 1)).T
    suffix_sums = np.append(linalg.blas.dtbsv(1, bands, values), 0)
    next_start = np.append(np.flatnonzero(is_episode_start), len(values))[
        np.cumsum(is_episode_start)
    ]
    return (
        suffix_sums[:-1]
        - discount ** (next_start - np.arange(len(values))) * suffix_sums[next_start]
    )


def _estimate_variances(
    index: StateActionIndex, counts: Counts, td_error: Floats, step_counts: Floats, mean: Floats
) -> Floats:
    """Return each pair's TD error variance, shrunk toward the mean square of its state's errors.

    That overestimates a rare pair's variance where the actions differ deterministically, but a
    single outlier reward is then treated as noise, which it most likely is. Where outliers are
    rare, distinguishing the pairs' variances takes many steps. With less shrinkage, exactly the
    pairs that had an outlier would be down-weighted.
    """
    pair, state = counts.state_action, index.state
    squared_deviations = counts.sum_of_squares + counts.step_count * (td_error - mean[pair]) ** 2
    sum_of_squares, degrees_of_freedom = (
        sum_by_index(pair, squared_deviations, index.pair_count),
        (step_counts - 1).clip(min=0),
    )
    pooled_variance = (
        sum_of_squares.sum() / max(1, degrees_of_freedom.sum()) + 1e-9 * np.mean(mean**2) + 1e-100
    )
    scaled_square = (counts.sum_of_squares / counts.step_count + td_error**2) / pooled_variance
    square_sums, fourth_power_sums = (
        counts.sum_by_state_action(scaled_square, index.pair_count),
        counts.sum_by_state_action(scaled_square**2, index.pair_count),
    )
    state_sums, state_counts = sum_by_index(state, square_sums), sum_by_index(state, step_counts)

    prior_count = max(
        1, _estimate_buhlmann_k(state_sums, state_counts, float(fourth_power_sums.sum()))
    )
    state_variance = (pooled_variance * (state_sums + prior_count) / (state_counts + prior_count))[
        state
    ]
    prior_count = max(
        _MIN_VARIANCE_PRIOR_COUNT,
        _estimate_buhlmann_k(square_sums, step_counts, float(fourth_power_sums.sum())),
    )
    return (sum_of_squares + prior_count * state_variance) / (degrees_of_freedom + prior_count)


def _estimate_buhlmann_k(group_sums: Floats, step_counts: Floats, sum_of_squares: float) -> float:
    """Return Bühlmann's K: the step count at which a group's mean and the grand mean weigh equally.

    It is the within-group variance over the between-group variance, by one-way ANOVA.
    `sum_of_squares` is the uncentered total over all groups.
    """
    total_count, group_count = float(step_counts.sum()), int(np.count_nonzero(step_counts))
    explained_squares = float(divide_or_zero(group_sums**2, step_counts).sum())
    within_variance = max(0, sum_of_squares - explained_squares) / max(1, total_count - group_count)
    between_squares = (
        explained_squares
        - float(group_sums.sum()) ** 2 / total_count
        - (group_count - 1) * within_variance
    )
    between_variance = between_squares / max(
        1, total_count - float(step_counts @ step_counts) / total_count
    )
    return float(
        within_variance / max(between_variance, within_variance / _MAX_VARIANCE_PRIOR_COUNT, 1e-300)
    )


def _fit_skills(
    counts: Counts, residual: Floats, variance: Floats, step_counts: Floats, player_count: int
) -> Floats:
    """Return (player_count,) skills with a precision-weighted mean of 0.

    Skills and pair means are backfitted, so that the actions of skilled players are not credited
    with their skill. `residual` is each entry's TD error minus its pair's mean, shape (C,).
    """
    player_pair = factorize_columns(counts.player, counts.state_action)
    player, pair = np.zeros((2, player_pair.max() + 1), np.int64)
    player[player_pair], pair[player_pair] = counts.player, counts.state_action
    player_pair_counts = np.bincount(player_pair, counts.step_count)
    residual_sums = sum_by_index(counts.player, counts.step_count * residual, player_count)
    precision = sum_by_index(player, player_pair_counts * variance[pair], player_count)
    skill: Floats = np.zeros(player_count)
    for _ in range(20):
        mean_skill = divide_or_zero(
            sum_by_index(pair, player_pair_counts * skill[player], len(variance)), step_counts
        )
        correction = sum_by_index(
            player, player_pair_counts * (variance * mean_skill)[pair], player_count
        )
        skill = _shrink_estimates(residual_sums + correction, precision)
        skill -= np.average(skill, weights=precision)
    return skill


def _fit_prior_sample_size(
    counts: Counts, td_error: Floats, variance: Floats, other_counts: Floats
) -> float:
    """Select the prior sample size by leave-one-unit-out prediction of the target's TD errors.

    Each unit is predicted from the target player's other units and from the other players, whose
    (P,) step counts are `other_counts`. `td_error` has shape (C,), with skill removed.
    """
    other_sums = counts.sum_by_state_action(td_error * ~counts.is_target_player, len(variance))
    target, td_error = counts[counts.is_target_player], td_error[counts.is_target_player]
    pair, keys = target.state_action, (target.unit, target.state_action)
    target_counts = target.sum_by_state_action(1, len(variance))[
        pair
    ] - target.broadcast_matching_sums(keys)
    target_sums = target.sum_by_state_action(td_error, len(variance))[
        pair
    ] - target.broadcast_matching_sums(keys, td_error)

    def compute_log_likelihood(prior_sample_size: float) -> float:
        weight = compute_pooling_weights(other_counts[pair], prior_sample_size)
        prediction = divide_or_zero(
            target_sums + weight * other_sums[pair], target_counts + weight * other_counts[pair]
        )
        return -0.5 * float((target.step_count / variance[pair]) @ (td_error - prediction) ** 2)

    return select_prior_sample_size(compute_log_likelihood, _LOG_LIKELIHOOD_THRESHOLD)


def compute_posterior_means(groupings: list[Ints], mean: Floats, precision: Floats) -> Floats:
    """Return the posterior means of a crossed random-effects model, fitted by backfitting.

    Each item has a sample `mean` with a `precision`, and a group index in each of `groupings`. The
    model has one effect per group and one per item. All arrays have one entry per item.
    """
    effects = np.zeros((len(groupings), len(mean)))
    for _ in range(3):
        residual = mean - effects.sum(axis=0)
        # The between-item variance bounds an item's weight in its group, whatever its precision.
        weight = precision / (
            1 + _estimate_prior_variance(precision * residual, precision) * precision
        )
        for effect, group in zip(effects, groupings, strict=True):
            residual += effect
            effect[:] = _shrink_estimates(
                sum_by_index(group, weight * residual), sum_by_index(group, weight)
            )[group]
            residual -= effect
    return effects.sum(axis=0) + _shrink_estimates(precision * residual, precision)


def _shrink_estimates(weighted_sums: Floats, precision: Floats) -> Floats:
    """Return the posterior means of effects whose estimates are `weighted_sums / precision`."""
    prior_variance = _estimate_prior_variance(weighted_sums, precision)
    return prior_variance * weighted_sums / (1 + prior_variance * precision)


def _estimate_prior_variance(weighted_sums: Floats, precision: Floats) -> float:
    """Return the maximum likelihood variance of zero-mean normal effects, by grid search.

    Their estimates are `weighted_sums / precision`. At most 5,000 of them are used.
    """
    stride = len(weighted_sums) // 5000 + 1
    indices = np.flatnonzero(precision)[::stride]
    weighted_sums, precision = weighted_sums[indices], precision[indices]
    max_square = np.max((weighted_sums / precision) ** 2, initial=0)
    grid = np.append(0, max_square * 0.7 ** np.arange(60))[:, None]
    inflation = 1 + grid * precision
    return float(
        grid[np.argmax((grid * weighted_sums**2 / inflation - np.log(inflation)).sum(1)), 0]
    )
