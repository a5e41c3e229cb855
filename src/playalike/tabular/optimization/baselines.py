"""Baseline policy improvement methods, each as a `PolicyPath` for the line search on drift."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import special

from playalike.core.arrays import Floats
from playalike.tabular.mdp.values import build_resolvent
from playalike.tabular.optimization.line_search import (
    PolicyPath,
    interpolate_policies,
    search_step_size,
)
from playalike.tabular.optimization.problem import Problem

_MAX_SWEEPS = 100
# Relative. The next sweep corrects the residual that one sweep's evaluation leaves.
_EVALUATION_TOLERANCE = 1e-3
# Candidates for the step count below which an action keeps the source's probability.
_SPIBB_THRESHOLDS = (5, 20, 80, 320)


def build_mixture_path(problem: Problem) -> PolicyPath:
    """Return the mixtures of the source with the optimal policy."""

    def improve_greedy_policy(action_values: Floats) -> tuple[Floats, Floats]:
        best_action = np.where(problem.is_free, action_values, -np.inf).argmax(axis=1)
        return problem.build_policy_from_weights(
            np.eye(problem.world.n_actions)[best_action]
        ), np.zeros(len(best_action))

    return interpolate_policies(problem, _run_policy_iteration(problem, improve_greedy_policy))


def build_pikl_path(problem: Problem) -> PolicyPath:
    """Return the KL-regularized policies π ∝ π0 exp(Q / λ), where π0 is the source (piKL).

    Q includes a penalty of λ KL(π ‖ π0) per step. The temperature λ is inversely proportional to
    the step size.
    """
    with np.errstate(divide="ignore"):
        source_logits = np.log(problem.source).clip(min=-1e200)

    def build_policy(step_size: float) -> Floats:
        if step_size * problem.mean_best_advantage == 0:
            return problem.source
        temperature = problem.mean_best_advantage / (100 * step_size)

        def improve_soft_policy(action_values: Floats) -> tuple[Floats, Floats]:
            policy = problem.build_policy_from_logits(source_logits + action_values / temperature)
            return policy, temperature * special.rel_entr(policy, problem.source).sum(axis=1)

        return _run_policy_iteration(problem, improve_soft_policy)

    return build_policy


def build_spibb_path(
    problem: Problem, target_drift: float, rng: np.random.Generator, path_count: int
) -> PolicyPath:
    """Return the path of safe policy improvement with baseline bootstrapping (SPIBB).

    The policy is greedy among the actions whose step count reaches a threshold, and equals the
    source on the others. The threshold alone controls drift too coarsely. So the policy of each
    threshold is mixed with the source up to `target_drift`, and the path with the largest gain
    there is returned.
    """
    uncertainty = problem.uncertainty
    assert uncertainty is not None
    policy_paths = [
        build_mixture_path(
            replace(
                problem,
                uncertainty=replace(
                    uncertainty,
                    is_pinned=uncertainty.is_pinned | (uncertainty.step_counts < threshold),
                ),
            )
        )
        for threshold in _SPIBB_THRESHOLDS
    ]
    coarse_path_count = path_count // 4
    return max(
        policy_paths,
        key=lambda policy_path: problem.compute_gain(
            policy_path(
                search_step_size(problem, policy_path, target_drift, rng, coarse_path_count, 0.05)
            )
        ),
    )


def _run_policy_iteration(
    problem: Problem, improve_policy: Callable[[Floats], tuple[Floats, Floats]]
) -> Floats:
    """Run regularized policy iteration from the source, and return the (S, A) policy.

    `improve_policy` maps (S, A) action values to a policy and its (S,) regularization cost.
    """
    world, policy = problem.discounted_world, problem.source
    values: Floats = np.zeros(world.n_states)
    cost, action_values = values, world.rewards
    for sweep in range(_MAX_SWEEPS):
        residual = (policy * action_values).sum(axis=1) - cost - values
        value_update = build_resolvent(world, policy).solve_right(residual, _EVALUATION_TOLERANCE)
        values = values + value_update
        action_values = world.compute_action_values(values)
        policy, cost = improve_policy(action_values)
        if sweep and np.abs(value_update).max() <= 1e-3 * problem.mean_best_advantage:
            break
    return policy
