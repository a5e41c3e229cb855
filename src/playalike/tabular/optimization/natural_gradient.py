"""Natural-gradient ascent on the Lagrangian: value minus a multiplier times drift.

The value and its gradient are exact. The gradient of drift is estimated on newly sampled paths, by
a forward-backward pass over the hidden states. The optimizer can therefore find changes that cancel
between the states of one situation, which a per-decision penalty cannot detect. A
proportional-integral controller adjusts one Lagrange multiplier for each start distribution, until
the drift equals the target.

In a fitted world, each step samples the transitions from their posterior, so a cancellation that
depends on estimation noise adds drift.

Gradient noise perturbs the policy, which adds drift and no value. In a large sparse world this
could use the entire budget, so the learning rate is reduced until it uses only a small fraction.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from playalike.core.arrays import (
    Floats,
    Ints,
    broadcast_group_means,
    broadcast_group_sums,
    factorize_columns,
)
from playalike.core.parallel import map_in_threads
from playalike.tabular.mdp.values import compute_occupancy
from playalike.tabular.optimization.line_search import search_step_size
from playalike.tabular.optimization.objective import Objective
from playalike.tabular.optimization.problem import Problem

_MAX_LEARNING_RATE = 2.5
# The fraction of the target drift that the noise of one step may cause, at a learning rate of 1.
_NOISE_DRIFT_FRACTION = 0.09
# Divides the curvature for updates within an intent.
_WITHIN_INTENT_STEP_FACTOR = 5.0
_MOMENTUM = 0.7
_MAX_LOGIT_STEP = 0.4
_DAMPING = 1.0
_SMOOTHING_FRACTION = 0.2  # of the target drift
# The change in log(multiplier) over the entire run, at a constant relative excess drift of 1.
_INTEGRAL_GAIN = 20.0
_PROPORTIONAL_GAIN = 1.0
# The drift of the warm start, as a multiple of the target. In a fitted world the steps are short,
# and may not reverse a tilt that saturates the softmax.
_KNOWN_WARM_START_FACTOR, _FITTED_WARM_START_FACTOR = 2.0, 1.0
_WITHIN_INTENT_TILT_FACTOR = 10.0
# The result is the mean policy over this final fraction of the steps.
_TAIL_AVERAGE_FRACTION = 0.15
_SHARD_COUNT = 2
# Passes over the transitions in one step. A fitted world also draws from its posterior.
_KNOWN_WORLD_PASS_COUNT, _FITTED_WORLD_PASS_COUNT = 3, 30


@dataclass(frozen=True)
class AscentBudget:
    """Limits on one ascent. `operation_count` counts the operator entries that are accessed."""

    operation_count: float
    max_step_count: int
    max_path_count: int


def run_natural_gradient(
    problem: Problem,
    target_drift: float,
    rng: np.random.Generator,
    budget: AscentBudget,
    report_progress: Callable[[float], None] = lambda fraction_done: None,
) -> Floats:
    """Return an (S, A) policy of high value whose drift is approximately `target_drift`.

    `report_progress` receives the fraction of the steps that are complete.
    """
    if problem.mean_best_advantage == 0 or target_drift == 0:
        return problem.source
    objective, is_free, smoothing = (
        Objective(problem),
        problem.is_free,
        _SMOOTHING_FRACTION * target_drift,
    )
    step_count, path_count = _allocate_operations(problem, budget)
    state_group = np.indices(is_free.shape)[0].ravel()
    intent_group = factorize_columns(
        state_group, problem.semantics.get_intent_table(problem.world).ravel()
    )
    logits, initial_multiplier = _compute_warm_start(
        problem, intent_group, target_drift, rng, path_count
    )
    multipliers = np.full(
        len(problem.start_distributions), initial_multiplier / len(problem.start_distributions)
    )
    min_logit = np.log(1e-5 * target_drift / problem.world.n_actions)
    velocity, previous_direction, policy_sum = np.zeros((3, *logits.shape))
    excess, learning_rate, noise_drift = np.zeros_like(multipliers), 0.0, 0.0

    for step in range(step_count):
        fraction_done = step / step_count
        rate_decay = min(1, 2.03 - 2 * fraction_done)
        policy = problem.build_policy_from_logits(logits + _MOMENTUM * velocity)
        if step % (2 if problem.uncertainty else 5) == 0:
            value_gradient, occupancy = objective.compute_gradient(policy)
        if step % 20 == 0:
            midpoint_policy = (policy + problem.source) / 2
            horizon_occupancy = np.array(
                [
                    problem.compute_horizon_occupancy(midpoint_policy, start)
                    for start in problem.start_distributions
                ]
            )
            report_progress(fraction_done)
        drifts, drift_gradients = _estimate_drift_gradients(
            problem, policy, rng, path_count, smoothing
        )

        # The curvature of the smoothed drift is at most that of the per-decision divergence divided
        # by 4ε, where ε is `smoothing`.
        curvature = (multipliers @ horizon_occupancy)[:, None] / (4 * smoothing)
        damping = _DAMPING * objective.scale * (occupancy + 1e-12)
        gradient = value_gradient - np.tensordot(multipliers, drift_gradients, 1)
        gradient, curvature, damping = (
            broadcast_group_sums(problem.observation_index, table)
            for table in (gradient, curvature, damping)
        )
        intent_mean, state_mean = (
            _compute_group_means(gradient, policy * is_free, group)
            for group in (intent_group, state_group)
        )
        direction = (intent_mean - state_mean) / (curvature + damping)
        # An update within an intent is observable only through later steps, so it can be larger.
        direction += (gradient - intent_mean) / (curvature / _WITHIN_INTENT_STEP_FACTOR + damping)
        if step % 10 == 1:
            noise_drift_sample = (
                _estimate_update_drift(
                    problem, policy, direction - previous_direction, rng, path_count
                )
                + 1e-100
            )
            noise_drift = (
                (noise_drift + noise_drift_sample) / 2 if noise_drift else noise_drift_sample
            )
            learning_rate = min(
                _MAX_LEARNING_RATE, (_NOISE_DRIFT_FRACTION * target_drift / noise_drift) ** 2
            )
        previous_direction = direction
        velocity = _MOMENTUM * velocity + learning_rate * rate_decay * direction
        velocity = velocity.clip(-_MAX_LOGIT_STEP, _MAX_LOGIT_STEP) * is_free
        logits = np.where(is_free, logits + velocity, -1e3)
        logits = np.maximum(logits - logits.max(axis=1, keepdims=True), min_logit)

        # The proportional term damps the oscillation that the integral term alone would cause.
        previous_excess, excess = (
            excess,
            excess + 0.2 * (np.clip(drifts / target_drift - 1, -1, 2) - excess),
        )
        multipliers *= np.exp(
            _INTEGRAL_GAIN / step_count * excess + _PROPORTIONAL_GAIN * (excess - previous_excess)
        )
        multipliers = multipliers.clip(initial_multiplier / 1e4, initial_multiplier * 100)
        if fraction_done >= 1 - _TAIL_AVERAGE_FRACTION:
            policy_sum += problem.build_policy_from_logits(logits)
    return problem.build_policy_from_weights(policy_sum)


def _compute_group_means(table: Floats, weights: Floats, group: Ints) -> Floats:
    """Replace each entry of `table` by the weighted mean of its `group`, a flat index array."""
    return broadcast_group_means(group, table.ravel(), weights.ravel()).reshape(table.shape)


def _estimate_update_drift(
    problem: Problem,
    policy: Floats,
    logit_update: Floats,
    rng: np.random.Generator,
    path_count: int,
) -> float:
    """Estimate the drift that the (S, A) `logit_update` adds, by extrapolation from a tenth."""
    updated_policy = problem.build_policy_from_weights(
        policy * np.exp(logit_update.clip(-4, 4) / 10)
    )
    return 10 * problem.estimate_drift_between(policy, updated_policy, rng, path_count)


def _allocate_operations(problem: Problem, budget: AscentBudget) -> tuple[int, int]:
    """Return the step count, and the path count per step and start distribution."""
    pass_count = _FITTED_WORLD_PASS_COUNT if problem.uncertainty else _KNOWN_WORLD_PASS_COUNT
    step_overhead = pass_count * problem.world.transitions.nnz + 60 * problem.source.size
    step_count = int(np.clip(budget.operation_count / 2 / step_overhead, 60, budget.max_step_count))
    return step_count, problem.choose_path_count(
        budget.operation_count / 2 / step_count / len(problem.start_distributions),
        32,
        budget.max_path_count,
    )


def _compute_warm_start(
    problem: Problem,
    intent_group: Ints,
    target_drift: float,
    rng: np.random.Generator,
    path_count: int,
) -> tuple[Floats, float]:
    """Return the initial (S, A) logits and the initial Lagrange multiplier.

    The logits are the source's, exponentially tilted by its advantages up to a multiple of
    `target_drift`. The multiplier is their first-order gain per unit of drift.
    """
    # Actions with source probability 0 start with a small positive one, so that they can grow.
    source_logits = np.log(
        problem.source + 1e-3 * target_drift / (problem.world.n_actions * problem.horizon)
    )
    within_intent_advantages = problem.source_advantages - _compute_group_means(
        problem.source_advantages, np.exp(source_logits) * problem.is_free, intent_group
    )
    tilt = (
        30
        * (problem.source_advantages + (_WITHIN_INTENT_TILT_FACTOR - 1) * within_intent_advantages)
        / problem.mean_best_advantage
    )
    drift_factor = _FITTED_WARM_START_FACTOR if problem.uncertainty else _KNOWN_WARM_START_FACTOR
    initial_drift = min(drift_factor * target_drift, (1 + target_drift) / 2)
    step_size = search_step_size(
        problem,
        lambda size: problem.build_policy_from_logits(source_logits + size * tilt),
        initial_drift,
        rng,
        path_count,
        0.1,
    )
    logits = source_logits + max(step_size, 1e-6) * tilt
    state_advantages = (problem.build_policy_from_logits(logits) * problem.source_advantages).sum(
        axis=1
    )
    first_order_gain = float(
        compute_occupancy(problem.discounted_world, problem.source) @ state_advantages
    )
    return logits, max(first_order_gain / initial_drift, 1e-3 * problem.mean_best_advantage)


def _estimate_drift_gradients(
    problem: Problem, policy: Floats, rng: np.random.Generator, path_count: int, smoothing: float
) -> tuple[Floats, Floats]:
    """Estimate the drift, shape (K,), and its gradient, (K, S, A), for K start distributions."""
    distributions, starts = (
        problem.build_path_distributions(policy, rng),
        problem.start_distributions,
    )
    # Fitted worlds are optimized one per fold, and the folds already use all cores.
    shard_count = 1 if problem.uncertainty else max(1, _SHARD_COUNT // len(starts))
    shard_results = map_in_threads(
        lambda start, shard_rng: distributions.estimate_gradient(
            start, shard_rng, path_count // shard_count, smoothing
        ),
        [start for start in starts for _ in range(shard_count)],
        rng.spawn(len(starts) * shard_count),
    )
    drifts, gradients = (np.array(column) for column in zip(*shard_results, strict=True))
    shard_shape = (len(starts), shard_count)
    return drifts.reshape(shard_shape).mean(1), gradients.reshape(*shard_shape, *policy.shape).mean(
        1
    )
