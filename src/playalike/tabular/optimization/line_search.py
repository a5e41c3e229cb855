"""Line search along a one-parameter family of policies, for a target drift."""

from collections.abc import Callable

import numpy as np

from playalike.core.arrays import Floats
from playalike.core.limits import MAX_SLOWDOWN
from playalike.tabular.optimization.problem import Problem

# Maps a step size in [0, 1] to an (S, A) policy. Step size 0 gives the source.
type PolicyPath = Callable[[float], Floats]

# The optimizer's policy may have less than the target drift, so the line extends beyond it.
MAX_EXTRAPOLATION = 1.2
_MAX_ITERATIONS = 16
_MIN_PATH_COUNT = 128


def interpolate_policies(problem: Problem, policy: Floats, max_weight: float = 1.0) -> PolicyPath:
    """Return the line from the source toward `policy`.

    At step size 1, `policy` has the weight `max_weight`; a weight above 1 extrapolates.
    `max_weight` is reduced until the slowdown is at most `MAX_SLOWDOWN`.
    """

    def build_policy(step_size: float) -> Floats:
        mixture = problem.source + max_weight * step_size * (policy - problem.source)
        if max_weight * step_size <= 1:
            return mixture
        return problem.build_policy_from_weights(np.maximum(mixture, policy / 10))

    # Any positive weight on the source makes every episode terminate, so the slowdown is finite.
    while problem.compute_slowdown(build_policy(1 - 1e-6)) > MAX_SLOWDOWN:
        max_weight *= 0.75
    return build_policy


def search_step_size(
    problem: Problem,
    policy_path: PolicyPath,
    target_drift: float,
    rng: np.random.Generator,
    path_count: int,
    tolerance: float = 0.005,
) -> float:
    """Return the largest step size found whose estimated drift is at most `target_drift`.

    Each estimate uses up to `path_count` sampled paths. `tolerance` is relative to `target_drift`.
    """
    if target_drift == 0:
        return 0.0
    estimate_drift = problem.make_drift_estimator(rng)
    # A coarse search on few paths saves most of the expensive evaluations.
    coarse_path_count = min(path_count, max(_MIN_PATH_COUNT, path_count // 8))
    coarse_step_size = _run_secant_search(
        lambda size: estimate_drift(policy_path(size), coarse_path_count) / target_drift,
        1.0,
        max(tolerance, 0.1),
    )
    if coarse_path_count == path_count and tolerance >= 0.1:
        return coarse_step_size
    return _run_secant_search(
        lambda size: estimate_drift(policy_path(size), path_count) / target_drift,
        min(1, 1.1 * coarse_step_size) or 1,
        tolerance,
    )


def _run_secant_search(
    compute_drift_ratio: Callable[[float], float], step_size: float, tolerance: float
) -> float:
    """Return a step size in [0, 1] at which `compute_drift_ratio` is just below 1.

    This is the secant method in log-log coordinates, safeguarded by bisection. `step_size` is the
    initial guess.
    """
    lower_bound, upper_bound, exponent = 0.0, np.inf, 1.0
    previous_point = None
    for _ in range(_MAX_ITERATIONS):
        ratio = max(compute_drift_ratio(step_size), 1e-9)
        if ratio <= 1:
            lower_bound = step_size
        else:
            upper_bound = step_size
        if (
            lower_bound == 1
            or 1 - 2 * tolerance <= ratio <= 1
            or upper_bound < lower_bound * (1 + tolerance)
        ):
            break
        if previous_point is not None:
            exponent = np.clip(
                np.log(ratio / previous_point[1]) / np.log(step_size / previous_point[0]), 0.25, 4
            )
        previous_point = step_size, ratio
        step_size = min(1, step_size * ((1 - tolerance) / ratio) ** (1 / exponent))
        if not lower_bound < step_size < upper_bound:
            step_size = np.sqrt(lower_bound * upper_bound)
    return float(lower_bound)
