"""Slalom: a small continuous game, and two source policies with distinct styles.

A kart drives along a straight track for five seconds, and its score is the distance covered. Drag
is lowest on the center line, and increases with steering. Once per second, the observer sees the
kart's lane (the situation) and whether the mean throttle was high (the intent).

A state is (lateral position, forward speed, lateral speed), and a control is (throttle, steering).
Importing this module registers `Slalom-v0` with Gymnasium.
"""

from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from playalike.core import validation
from playalike.core.arrays import Floats, Ints, Mask
from playalike.planning.skills.game import ContinuousGame, Rng

TURNS, STEPS_A_TURN = 5, 8
EDGE, LANE_LINE = 1.5, 0.4  # lateral distances from the center line
_TIME_STEP_SECONDS = 1 / STEPS_A_TURN
_CONTROL_LOW, _CONTROL_HIGH = np.array([0.0, -1.0]), np.ones(2)
_MAX_SPEED, _MAX_LATERAL_SPEED = 10.0, 3.0
_HIGH_THROTTLE_THRESHOLD = 0.6  # on the mean throttle of a skill


def _sample_initial_states(count: int, rng: Rng) -> Floats:
    return rng.uniform((-1, 1.5, 0), (1, 2.5, 0), (count, 3))


def _step_dynamics(states: Floats, controls: Floats, rng: Rng) -> tuple[Floats, Floats, Mask]:
    """Advance `states`, shape (n, 3), by `controls`, shape (n, 2). No run ever terminates."""
    (position, speed, lateral_speed), (throttle, steering) = states.T, controls.T
    disturbance = rng.uniform(-0.1, 0.1, len(states))
    lateral_speed = 0.4 * lateral_speed + 0.6 * (_MAX_LATERAL_SPEED - 0.2) * steering + disturbance
    position = (position + _TIME_STEP_SECONDS * lateral_speed).clip(-EDGE, EDGE)
    drag = 0.6 + 0.8 * position**2 + 0.8 * steering**2
    speed = speed + _TIME_STEP_SECONDS * (0.6 * _MAX_SPEED * throttle - drag * speed)
    return (
        np.column_stack([position, speed, lateral_speed]),
        _TIME_STEP_SECONDS * speed,
        np.zeros(len(states), bool),
    )


def _compute_lanes(states: Floats) -> Ints:
    """Return each state's lane index: 0, 1 or 2, by increasing lateral position."""
    return (states[:, 0] > -LANE_LINE) * 1 + (states[:, 0] > LANE_LINE)


def _is_high_throttle(states: Floats, skills: Floats) -> Mask:
    return skills[..., 0].mean(axis=1) > _HIGH_THROTTLE_THRESHOLD


GAME = ContinuousGame(
    _sample_initial_states,
    _step_dynamics,
    _CONTROL_LOW,
    _CONTROL_HIGH,
    _compute_lanes,
    _is_high_throttle,
)


@dataclass(frozen=True)
class Driver:
    """A source policy with Markov lane choices, noisy steering and less than full throttle.

    Attributes:
        next_lane: (3, 3) probabilities of the target lane, with a row for each current lane.
        pushing: the probability of a high throttle on each turn.
    """

    next_lane: tuple[tuple[float, float, float], ...]
    pushing: float

    def __call__(self, states: Floats, rng: Rng) -> Floats:
        """Return the controls for the next second, shape (n, 8, 2)."""
        count, cdf = len(states), np.cumsum(self.next_lane, axis=1)[_compute_lanes(states), :-1]
        target_lane = (cdf < rng.random((count, 1))).sum(axis=1)
        target_position = 0.85 * (target_lane - 1) + rng.normal(0, 0.08, count)
        steering = (target_position - states[:, 0] - 0.08 * states[:, 2]) / 2.6
        phase = np.arange(STEPS_A_TURN) * (np.pi / 2)
        steering_noise = rng.normal(0, 0.2, (count, 2)) @ [np.sin(phase), np.cos(phase)]
        throttle = np.where(rng.random(count) < self.pushing, 0.85, 0.4) + rng.normal(
            0, 0.05, count
        )
        controls = np.broadcast_arrays(throttle[:, None], steering[:, None] + steering_noise)
        return np.stack(controls, axis=-1).clip(_CONTROL_LOW, _CONTROL_HIGH)


WEAVER = Driver(next_lane=((0.1, 0, 0.9), (0.5, 0, 0.5), (0.9, 0, 0.1)), pushing=0.9)
HUGGER = Driver(next_lane=((0, 1, 0), (0, 0.1, 0.9), (0, 0.1, 0.9)), pushing=0.7)


class SlalomEnv(gymnasium.Env[Floats, Floats]):
    """Observations are states, and actions are a throttle from 0 to 1 and steering from -1 to 1."""

    def __init__(self) -> None:
        high = np.array([EDGE, _MAX_SPEED, _MAX_LATERAL_SPEED])
        self.observation_space = gymnasium.spaces.Box(high * (-1, 0, -1), high, dtype=np.float64)
        self.action_space = gymnasium.spaces.Box(_CONTROL_LOW, _CONTROL_HIGH, dtype=np.float64)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Floats, dict[str, Any]]:
        """Sample an initial lateral position and forward speed."""
        super().reset(seed=seed)
        self._states = _sample_initial_states(1, self.np_random)
        return self._states[0].copy(), {}

    def step(self, action: Floats) -> tuple[Floats, float, bool, bool, dict[str, Any]]:
        """Advance the simulation by 1/8 second, with `action` clipped to its bounds."""
        controls = validation.validate_finite_array("action", action, _CONTROL_LOW.shape).clip(
            _CONTROL_LOW, _CONTROL_HIGH
        )
        self._states, rewards, _ = _step_dynamics(self._states, controls[None], self.np_random)
        return self._states[0].copy(), float(rewards[0]), False, False, {}


gymnasium.register("Slalom-v0", f"{__name__}:SlalomEnv", max_episode_steps=TURNS * STEPS_A_TURN)
