"""Policy improvement under a drift budget in a known MDP, with a certified drift."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from playalike.core import validation
from playalike.core.arrays import Floats, freeze_array
from playalike.core.intervals import ALPHA, Estimate
from playalike.core.limits import MAX_HORIZON
from playalike.core.parallel import limit_blas_threads
from playalike.core.progress import Progress, ignore_progress
from playalike.tabular.fibers.headroom import is_reward_path_determined
from playalike.tabular.fibers.predictive import build_source_fibers
from playalike.tabular.mdp.semantics import Semantics
from playalike.tabular.mdp.values import compute_start_value
from playalike.tabular.mdp.world import World
from playalike.tabular.optimization.line_search import (
    MAX_EXTRAPOLATION,
    PolicyPath,
    interpolate_policies,
    search_step_size,
)
from playalike.tabular.optimization.natural_gradient import AscentBudget, run_natural_gradient
from playalike.tabular.optimization.problem import Problem

_MAX_TARGET_BUDGET_FRACTION = 0.97
# The fraction of the budget reserved for the confidence interval, times sqrt(path count).
_INTERVAL_MARGIN = 9.0
# Operation budgets count the operator entries accessed.
_ASCENT_BUDGET = AscentBudget(4e9, max_step_count=220, max_path_count=1024)
_CERTIFICATION_OPERATION_BUDGET = 1.2e9
# A zero-drift policy is checked on this many paths, against this tolerance.
_ZERO_DRIFT_PATH_COUNT = 200
_ZERO_DRIFT_TOLERANCE = 1e-8


@dataclass(frozen=True, repr=False, eq=False)
class Improvement:
    """An agent's (S, A) policy, with its gain over the source and its drift from it.

    `drift` is measured from the start distribution. If episodes continue past the horizon,
    `window_drift` is measured from the source's occupancy, and is also within the budget. When the
    verdict is `"unchanged"`, `policy` is the source and `reason` states why.
    """

    policy: Floats
    gain: Estimate
    drift: Estimate
    window_drift: Estimate | None
    source_value: float
    reason: str | None = None

    @property
    def verdict(self) -> str:
        """Either "improved" or "unchanged"."""
        return "unchanged" if self.reason else "improved"

    def __repr__(self) -> str:
        summary = (
            f"unchanged: {self.reason}" if self.reason else f"gain {self.gain}, drift {self.drift}"
        )
        return f"Improvement({summary})"


@limit_blas_threads()
def improve(
    world: World,
    semantics: Semantics,
    source: ArrayLike,
    drift: float = 0.05,
    horizon: int = 20,
    seed: int = 0,
    *,
    progress: Progress = ignore_progress,
) -> Improvement:
    """Increase the value of the (S, A) policy `source`, within `drift` over `horizon` ticks.

    The gain is exact in `world`. The drift is enumerated, or estimated on paths that were not used
    to choose the policy, and the upper limit of its confidence interval is at most `drift`.

    At `drift=0` the path distribution is preserved exactly, at every horizon.
    """
    problem = validate_problem(world, semantics, source, horizon)
    budget = validation.validate_unit_interval("drift", drift)
    rng = np.random.default_rng(validation.validate_integer("seed", seed, 0))
    return optimize_policy(problem, budget, rng, progress)


def optimize_policy(
    problem: Problem, budget: float, rng: np.random.Generator, progress: Progress = ignore_progress
) -> Improvement:
    """Optimize the policy within the drift `budget`, and certify the result."""
    if budget == 0:
        return _optimize_at_zero_drift(problem, rng)
    # Reserving a margin for the interval now loses less gain than mixing with the source later.
    target_drift = (
        min(
            _MAX_TARGET_BUDGET_FRACTION,
            1 - _INTERVAL_MARGIN / np.sqrt(_choose_certification_path_count(problem)),
        )
        * budget
    )
    policy = run_natural_gradient(
        problem,
        target_drift,
        rng,
        _ASCENT_BUDGET,
        lambda fraction_done: progress("Improving", fraction_done),
    )
    progress("Improving", 1)
    return certify_policy_path(
        problem, interpolate_policies(problem, policy, MAX_EXTRAPOLATION), budget, rng
    )


def _optimize_at_zero_drift(problem: Problem, rng: np.random.Generator) -> Improvement:
    """Optimize within the source's predictive fibers, and check the drift caused by rounding."""
    world, semantics = problem.world, problem.semantics
    policy = build_source_fibers(world, semantics, problem.source).find_best_policy()
    if not _is_gain_above_tolerance(problem, gain := problem.compute_gain(policy)):
        if is_reward_path_determined(world, semantics):
            return _build_unchanged_result(problem, "no headroom: the path determines the reward.")
        return _build_unchanged_result(problem, "no headroom at drift 0. `headroom` says why.")
    if (
        drift := problem.sample_drift(policy, rng, _ZERO_DRIFT_PATH_COUNT).max()
    ) > _ZERO_DRIFT_TOLERANCE:
        return _build_unchanged_result(
            problem, f"rounding leaves a drift of {drift:.2g}. Allow a little drift."
        )
    zero = Estimate.exact(0)
    window_drift = zero if len(problem.start_distributions) > 1 else None
    return Improvement(
        freeze_array(policy), Estimate.exact(gain), zero, window_drift, problem.source_value
    )


def _is_gain_above_tolerance(problem: Problem, gain: float) -> bool:
    """Return whether `gain` exceeds the rounding error of the rewards and values."""
    return gain > 1e-9 * max(np.abs(problem.world.rewards).max(), abs(problem.source_value))


def validate_problem(
    world: World, semantics: Semantics, source: ArrayLike, horizon: int
) -> Problem:
    """Check that the user's arguments are valid and consistent, and return their `Problem`."""
    problem = Problem(
        world,
        semantics,
        world.validate_policy("source", source),
        validation.validate_integer("horizon", horizon, 1, MAX_HORIZON),
    )
    semantics.get_intent_table(world)
    compute_start_value(world, problem.source, "source")
    return problem


def certify_policy_path(
    problem: Problem, policy_path: PolicyPath, budget: float, rng: np.random.Generator
) -> Improvement:
    """Choose a step size on `policy_path` that meets `budget`, and certify it on new paths."""
    path_count = _choose_certification_path_count(problem)
    step_size = search_step_size(
        problem,
        policy_path,
        _MAX_TARGET_BUDGET_FRACTION * budget,
        rng,
        path_count // 8,
        tolerance=0.02,
    )
    pilot_drift = max(
        _estimate_drifts(problem, policy_path(step_size), rng, path_count, ALPHA / 2),
        key=lambda drift: drift.high,
    )
    # The interval's upper limit must be within the budget, also on a new sample.
    predicted_upper_limit = pilot_drift.estimate + 1.6 * (pilot_drift.high - pilot_drift.estimate)
    step_size = min(
        1, step_size * min(1.1, (1 - 1e-3) * budget / max(predicted_upper_limit, 1e-300))
    )
    for attempt in range(1, 10):
        policy = policy_path(step_size)
        gain = problem.compute_gain(policy)
        if not _is_gain_above_tolerance(problem, gain):
            break
        # The significance levels of all attempts sum to less than `ALPHA`.
        drifts = _estimate_drifts(
            problem, policy, rng, path_count, ALPHA / (attempt * (attempt + 1))
        )
        if (upper_limit := max(drift.high for drift in drifts)) <= budget:
            window_drift = max(drifts[1:], key=lambda drift: drift.high, default=None)
            return Improvement(
                freeze_array(policy),
                Estimate.exact(gain),
                drifts[0],
                window_drift,
                problem.source_value,
            )
        step_size *= (budget / upper_limit) * (1 - 0.005 * 2 ** (attempt / 2))
    return _build_unchanged_result(
        problem, "no headroom: no policy within the budget was found to earn more."
    )


def _build_unchanged_result(problem: Problem, reason: str) -> Improvement:
    """Return the source policy as a result, with zero gain and zero drift."""
    zero = Estimate.exact(0)
    return Improvement(freeze_array(problem.source), zero, zero, None, problem.source_value, reason)


def _choose_certification_path_count(problem: Problem) -> int:
    return problem.choose_path_count(_CERTIFICATION_OPERATION_BUDGET, 4_000, 100_000)


def _estimate_drifts(
    problem: Problem, policy: Floats, rng: np.random.Generator, path_count: int, alpha: float
) -> list[Estimate]:
    """Return the drift from each start distribution, with an interval at level 1 - `alpha`."""
    distributions = problem.build_path_distributions(policy)
    return [
        distributions.estimate_drift(start, rng, path_count, alpha)
        for start in problem.start_distributions
    ]
