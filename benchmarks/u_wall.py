"""Compare planners on reaching a goal behind a U-shaped wall, at equal rollout counts.

A point mass starts inside the U, whose closed end lies between it and the goal. The cost is the
distance to the goal, so the inside of the U is a local optimum. The geometry, the horizon and the
tuning grids were fixed using only CEM and MPPI. Each baseline is tuned on separate seeds; playalike
is not tuned.
"""

import itertools

import numba
import numpy as np

from playalike import TensorPlanner

HORIZON, SAMPLE_COUNT, ITERATION_COUNT, MAX_STEPS = 40, 256, 2, 150
TUNING_SEEDS, TEST_SEEDS = range(1000, 1020), range(50)
GOAL, GOAL_RADIUS = np.array([1.5, 0.0]), 0.2
DEPTH, HALF_WIDTH, THICKNESS = 0.6, 0.4, 0.2
NOISE_STDS, TEMPERATURES = (0.5, 1.0, 2.0, 4.0), (0.01, 0.1, 1.0, 10.0)


@numba.njit
def step_dynamics(x, y, vx, vy, ax, ay):
    """Return the state (x, y, vx, vy) after 0.1 s. A collision with the wall stops the mass."""
    vx, vy = 0.8 * vx + 0.4 * ax, 0.8 * vy + 0.4 * ay
    next_x, next_y = x + 0.1 * vx, y + 0.1 * vy
    is_in_bounding_box = -DEPTH < next_x < THICKNESS and abs(next_y) < HALF_WIDTH + THICKNESS
    if is_in_bounding_box and (next_x > 0 or abs(next_y) > HALF_WIDTH):
        return x, y, 0.0, 0.0
    return next_x, next_y, vx, vy


@numba.njit
def compute_returns(state, controls):
    """Return the (samples,) returns of `controls`, shape (samples, HORIZON, 2), from `state`."""
    scores = np.zeros(len(controls))
    for index in range(len(controls)):
        x, y, vx, vy = state
        for ax, ay in controls[index]:
            x, y, vx, vy = step_dynamics(x, y, vx, vy, ax, ay)
            scores[index] -= np.sqrt((x - GOAL[0]) ** 2 + (y - GOAL[1]) ** 2)
    return scores


def make_baseline_planner(seed, noise, temperature=None, elites=None, correlation=0.0):
    """Return a CEM planner if `elites`, the elite count, is given, and otherwise an MPPI planner.

    The sampling noise is AR(1) in time, with standard deviation `noise` and lag-1 `correlation`.
    """
    rng, mean = np.random.default_rng(seed), np.zeros((HORIZON, 2))
    lags = np.abs(np.subtract.outer(np.arange(HORIZON), np.arange(HORIZON)))
    cholesky_factor = np.linalg.cholesky(correlation**lags)

    def plan_step(state):
        nonlocal mean
        std = noise
        for _ in range(ITERATION_COUNT):
            samples = (
                mean + std * (cholesky_factor @ rng.normal(size=(SAMPLE_COUNT, HORIZON, 2)))
            ).clip(-1, 1)
            scores = compute_returns(state, samples)
            if elites:
                elite_samples = samples[np.argsort(scores)[-elites:]]
                mean, std = elite_samples.mean(axis=0), elite_samples.std(axis=0)
            else:
                weights = np.exp((scores - scores.max()) / temperature)
                mean = np.average(samples, axis=0, weights=weights)
        control, mean = mean[0], np.vstack([mean[1:], mean[-1:]])
        return control

    return plan_step


def make_tensor_planner(seed, **options):
    return TensorPlanner(
        compute_returns, [-1, -1], [1, 1], HORIZON, SAMPLE_COUNT, ITERATION_COUNT, seed, **options
    ).plan


def count_steps_to_goal(method, seed, settings):
    """Return the number of steps to the goal, or `MAX_STEPS` if the planner fails to reach it."""
    plan_step, rng = method(seed, **settings), np.random.default_rng([seed, 1])
    state = (*rng.uniform((-0.3, -0.2), (-0.1, 0.2)), 0.0, 0.0)
    for step in range(MAX_STEPS):
        if np.linalg.norm(state[:2] - GOAL) < GOAL_RADIUS:
            return step
        state = step_dynamics(*state, *plan_step(state))
    return MAX_STEPS


def score_planner(method, settings, seeds):
    """Return the failure count and the mean step count over `seeds`."""
    step_counts = np.array([count_steps_to_goal(method, seed, settings) for seed in seeds])
    return int((step_counts == MAX_STEPS).sum()), float(step_counts.mean())


def build_grid(**values):
    return [
        dict(zip(values, combination, strict=True))
        for combination in itertools.product(*values.values())
    ]


METHODS = {
    "CEM": (make_baseline_planner, build_grid(noise=NOISE_STDS, elites=(2, 8, 32))),
    "MPPI": (make_baseline_planner, build_grid(noise=NOISE_STDS, temperature=TEMPERATURES)),
    "MPPI, correlated noise": (
        make_baseline_planner,
        build_grid(noise=NOISE_STDS, temperature=TEMPERATURES, correlation=(0.8, 0.95)),
    ),
    "playalike": (make_tensor_planner, [{}]),
    "playalike, no smooth proposals": (make_tensor_planner, [{"smooth_share": 0}]),
    "playalike, no graph paths": (make_tensor_planner, [{"tensor_share": 0, "smooth_share": 0.25}]),
}

if __name__ == "__main__":
    for name, (method, settings_grid) in METHODS.items():
        best_settings = min(
            settings_grid, key=lambda settings: score_planner(method, settings, TUNING_SEEDS)
        )
        failure_count, mean_steps = score_planner(method, best_settings, TEST_SEEDS)
        print(
            f"{name:32} {failure_count:2} of {len(TEST_SEEDS)} fail, "
            f"{mean_steps:5.1f} steps on average, {best_settings}"
        )
