import gymnasium
import numpy as np
import pytest
import u_wall
from scipy import special

from playalike import TensorPlanner

TARGET = np.array([0.3, -0.7])
BOUNDS = [-1, -1], [1, 1]


def score_quadratic(state, controls):
    return -((controls - TARGET) ** 2).sum(axis=(1, 2))


class RecordingObjective:
    def __init__(self, returns=score_quadratic):
        self.returns, self.batches = returns, []

    def __call__(self, state, controls):
        self.batches.append(controls.copy())
        return self.returns(state, controls)


def count_linear_paths(batch):
    """Count the nonconstant sequences that are linear on each half, as three-layer paths are."""
    second_differences = np.delete(np.diff(batch[..., 0], 2), batch.shape[1] // 2 - 1, axis=1)
    return int(
        (
            (np.abs(second_differences) < 1e-9).all(axis=1)
            & (np.ptp(batch, axis=1) > 0).any(axis=1)
        ).sum()
    )


@pytest.mark.parametrize("interpolation", ["linear", "bspline", "akima"])
def test_plan_converges_to_optimum_within_bounds(interpolation):
    objective = RecordingObjective()
    planner = TensorPlanner(objective, *BOUNDS, 10, iterations=4, interpolation=interpolation)
    np.testing.assert_allclose([planner.plan(None) for _ in range(8)][-1], TARGET, atol=0.03)
    assert np.shape(objective.batches) == (32, 512, 10, 2)
    assert np.abs(objective.batches).max() <= 1


def test_seed_makes_plans_reproducible():
    def collect_plans(planner):
        return np.array([planner.plan(None) for _ in range(3)]).tolist()

    planner = TensorPlanner(score_quadratic, *BOUNDS, seed=4)
    first_plans = collect_plans(planner)
    planner.reset(4)
    assert (
        first_plans
        == collect_plans(planner)
        != collect_plans(TensorPlanner(score_quadratic, *BOUNDS, seed=5))
    )


@pytest.mark.parametrize("fit", ["cem", "mppi"])
def test_zero_tensor_share_matches_plain_cem_and_mppi(fit):
    objective = RecordingObjective()
    options = {"fit": fit, "elites": 50, "temperature": 0.7, "noise": 0.2, "tensor_share": 0}
    plan = TensorPlanner(objective, *BOUNDS, 6, 4000, **options).search(None)
    [batch] = objective.batches
    scores = score_quadratic(None, batch)
    weights = special.softmax(scores / 0.7) if fit == "mppi" else scores >= np.sort(scores)[-50]
    np.testing.assert_allclose(plan, np.average(batch, axis=0, weights=weights))
    np.testing.assert_allclose(np.cov(batch.reshape(4000, -1).T), 0.04 * np.eye(12), atol=0.004)


def test_warm_start_is_previous_plan_shifted_by_one_step():
    objective, expected = (
        RecordingObjective(),
        TensorPlanner(score_quadratic, *BOUNDS, 5).search(None),
    )
    planner = TensorPlanner(objective, *BOUNDS, 5)
    assert (planner.plan(None) == expected[0]).all()
    planner.plan(None)
    assert (objective.batches[1][0] == expected[[1, 2, 3, 4, 4]]).all()


@pytest.mark.parametrize("horizon", [1, 5, 30])
def test_plan_adapts_immediately_to_goal_change(horizon):
    planner = TensorPlanner(
        lambda goal, controls: -((controls - goal) ** 2).sum(axis=(1, 2)), -1, 1, horizon
    )
    for _ in range(10):
        planner.plan(0.8)
    assert planner.plan(-0.8) == pytest.approx([-0.8], abs=0.2)


def test_tensor_share_decays_linearly_to_zero():
    objective = RecordingObjective()
    planner = TensorPlanner(objective, *BOUNDS, 9, 402, tensor_share=0.5, smooth_share=0, fade=4)
    for _ in range(6):
        planner.plan(None)
    counts = [count_linear_paths(batch[2:]) for batch in objective.batches]
    np.testing.assert_allclose(counts, [200, 150, 100, 50, 0, 0], rtol=0.03)
    assert planner.tensor_share == 0


def test_policy_proposals_find_isolated_optimum():
    optimum = np.random.default_rng(0).uniform(-1, 1, (30, 2))
    planner = TensorPlanner(
        lambda _, controls: (controls == optimum).all(axis=(1, 2)),
        *BOUNDS,
        policy=lambda state, count, rng: np.tile(optimum, (count, 1, 1)),
        elites=8,
    )
    np.testing.assert_allclose(planner.plan(None), optimum[0])


def test_terminal_value_is_added_to_scores():
    def compute_returns(state, controls):
        return -(controls**2).sum(axis=(1, 2)), state + controls.sum(axis=(1, 2))

    planner = TensorPlanner(
        compute_returns, -1, 1, 4, iterations=8, terminal_value=lambda final_states: final_states
    )
    assert planner.plan(0.0) == pytest.approx([0.5], abs=0.03)


@pytest.mark.parametrize("fit", ["elite", "cem", "mppi"])
@pytest.mark.parametrize("non_finite_score", [np.nan, np.inf, -np.inf])
def test_plan_never_selects_non_finite_scores(fit, non_finite_score):
    def score_with_infeasible_center(state, controls):
        magnitude = np.abs(controls[:, 0, 0])
        return np.where(magnitude < 0.4, non_finite_score, -magnitude)

    planner = TensorPlanner(score_with_infeasible_center, -1, 1, 3, fit=fit)
    assert all(0.4 <= abs(planner.plan(None)[0]) < 0.5 for _ in range(20))


def test_plan_selects_one_mode_of_bimodal_objective():
    planner = TensorPlanner(lambda _, controls: -((controls[:, 0, 0] ** 2 - 0.25) ** 2), -1, 1, 1)
    assert all(abs(abs(planner.plan(None)[0]) - 0.5) < 0.05 for _ in range(10))


@pytest.mark.parametrize("fit", ["elite", "cem", "mppi"])
def test_equal_scores_leave_plan_unchanged(fit):
    planner = TensorPlanner(lambda _, controls: np.zeros(len(controls)), [0, -5], [1, 9], fit=fit)
    assert {tuple(planner.plan(None)) for _ in range(100)} == {(0.5, 2)}


def test_plan_is_invariant_to_score_scale():
    planners = [
        TensorPlanner(
            lambda state, controls, scale=scale: scale * score_quadratic(state, controls), *BOUNDS
        )
        for scale in (1, 2.0**-60, 2.0**60)
    ]
    expected, *scaled_plans = ([planner.plan(None) for _ in range(3)] for planner in planners)
    np.testing.assert_allclose(scaled_plans, [expected, expected])


def test_plan_supports_in_place_objective_and_equal_bounds():
    def score_in_place(state, controls):
        controls -= TARGET
        return -(controls**2).sum(axis=(1, 2))

    control = TensorPlanner(score_in_place, [-1, 2], [1, 2], 2, iterations=5).plan(None)
    np.testing.assert_allclose(control, [0.3, 2], atol=0.02)


@pytest.mark.parametrize("seed", [101, 110])
def test_plan_does_not_postpone_pendulum_swing_up(seed):
    def compute_returns(state, controls):
        (angle, speed), total_reward = state, 0
        for torque in controls[..., 0].T:
            speed = np.clip(speed + 0.75 * np.sin(angle) + 0.15 * torque, -8, 8)
            angle = angle + 0.05 * speed
            total_reward -= np.arccos(np.cos(angle)) ** 2 + 0.1 * speed**2
        return total_reward

    env, planner = gymnasium.make("Pendulum-v1"), TensorPlanner(compute_returns, -2, 2, 30, 2048)
    env.reset(seed=seed)
    rewards = [env.step(planner.plan(env.unwrapped.state))[1] for _ in range(130)]
    assert min(rewards[-10:]) > -0.01


def test_graph_paths_escape_u_wall_where_gaussian_proposals_fail():
    assert u_wall.score_planner(u_wall.make_tensor_planner, {}, range(60, 63))[0] == 0
    assert (
        u_wall.score_planner(u_wall.make_tensor_planner, {"tensor_share": 0}, range(60, 63))[0] == 3
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"low": [0, 2]}, r"low\[1\] is 2, above high\[1\], which is 1"),
        ({"high": [1, np.inf]}, r"high\[1\] is inf"),
        ({"low": -np.inf}, "low is -inf"),
        ({"low": [0, 0, 0]}, r"low has shape \(3,\) and high has shape \(2,\)"),
        ({"samples": 10**9}, "samples is 1000000000"),
        ({"tensor_share": 0.8, "smooth_share": 0.5}, "sum to 1.3"),
        ({"fit": "best"}, '"elite" or "cem"'),
        (
            {"returns": lambda _, controls: controls[:, 0]},
            r"returns' result has shape \(512, 2\).*\(512,\)",
        ),
        ({"returns": lambda _, controls: np.full(len(controls), np.nan)}, "no finite score"),
        ({"policy": lambda *_: np.zeros((3, 2))}, r"policy's result has shape \(3, 2\)"),
        ({"terminal_value": np.sum}, "must return a pair"),
        (
            {
                "terminal_value": np.sum,
                "returns": lambda state, controls: (score_quadratic(state, controls), controls),
            },
            r"terminal_value's result has shape \(\)",
        ),
    ],
)
def test_tensor_planner_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        TensorPlanner(
            **{"returns": score_quadratic, "low": BOUNDS[0], "high": BOUNDS[1]} | arguments
        ).plan(None)
