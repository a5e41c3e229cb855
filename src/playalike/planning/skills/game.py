"""A user-defined continuous game: a batched simulator, and the semantic maps of its observer.

A batch has n states of dimension k. A skill is an open-loop sequence of H controls of dimension d.
A run has T turns of one skill each.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from playalike.core import validation
from playalike.core.arrays import Floats, Ints, Mask
from playalike.core.errors import InputError
from playalike.core.limits import MAX_SKILL_LABELS
from playalike.planning.mpc.box import Box

type Rng = np.random.Generator
# Maps (n, k) states to one skill for each: (n, H, d) controls.
type Source = Callable[[Floats, Rng], ArrayLike]
# A `Source` that also takes the turn index.
type TurnPolicy = Callable[[int, Floats, Rng], Floats]

TERMINAL_SITUATION = MAX_SKILL_LABELS  # the absorbing situation of a terminated run
_RUNS_PER_BATCH = 8192


class SkillOutcomes(NamedTuple):
    """The results of executing one skill from each of n states."""

    states: Floats  # (n, k): the final state, or the initial state if the run terminated
    rewards: Floats  # (n,): summed over the skill's steps
    situations: Ints  # (n,): the next situation
    symbols: Ints  # (n,): intent * (END + 1) + next situation


class Rollouts(NamedTuple):
    """A batch of n runs of T turns."""

    scores: Floats  # (n,)
    paths: Ints  # (n, T + 1): the initial situation, then one symbol for each turn
    states: Floats  # (T, n, k) at the start of each turn, or empty if they were not recorded

    def get_situations(self, turn: int) -> Ints:
        """Return each run's situation at the start of `turn`, shape (n,)."""
        return self.paths[:, turn] % (TERMINAL_SITUATION + 1)


@dataclass(frozen=True, eq=False)
class ContinuousGame:
    """A batched simulator and its semantic maps. States are numeric arrays of shape (n, k).

    Each turn executes one skill: an open-loop sequence of H controls.

    Args:
        start: maps a count n and a NumPy generator to initial states.
        step: maps states, (n, d) controls and a generator to the next states, (n,) rewards and an
            (n,) mask of the runs that terminated.
        low, high: the (d,) bounds of a control.
        situation: maps states to (n,) labels, which are non-negative integers.
        intent: maps states and (n, H, d) skills to (n,) such labels.
    """

    start: Callable[[int, Rng], ArrayLike]
    step: Callable[[Floats, Floats, Rng], tuple[ArrayLike, ArrayLike, ArrayLike]]
    low: ArrayLike
    high: ArrayLike
    situation: Callable[[Floats], ArrayLike]
    intent: Callable[[Floats, Floats], ArrayLike]

    def __post_init__(self) -> None:
        Box.from_bounds(self.low, self.high)


class Simulator:
    """Runs a game and its source policy, and validates every result of their callbacks."""

    def __init__(self, game: ContinuousGame, source: Source) -> None:
        self._game, self._source, self.box = game, source, Box.from_bounds(game.low, game.high)
        # An unusual batch size distinguishes the batch axis from the other axes.
        rng, batch_size = np.random.default_rng(0), 101
        states = validation.validate_finite_array("start's result", game.start(batch_size, rng))
        if states.ndim != 2 or len(states) != batch_size:
            raise InputError(
                f"start returned shape {states.shape} for {batch_size} runs; expected "
                f"({batch_size}, k). Return one state for each run."
            )
        shape, control_size = (
            validation.validate_finite_array("source's result", source(states, rng)).shape,
            len(self.box.low),
        )
        if len(shape) != 3 or shape[::2] != (batch_size, control_size) or not shape[1]:
            raise InputError(
                f"source returned shape {shape} for {batch_size} states; expected "
                f"({batch_size}, H, {control_size}). Return a sequence of controls for each state."
            )
        self.state_size, self.skill_shape = states.shape[1], shape[1:]

    def sample_source_skills(self, turn: int, states: Floats, rng: Rng) -> Floats:
        """Return the source's skills, shape (n, H, d), clipped to `box`. `turn` is unused."""
        skills, shape = self._source(states.copy(), rng), (len(states), *self.skill_shape)
        return validation.validate_finite_array("source's result", skills, shape).clip(
            self.box.low, self.box.high
        )

    def compute_situations(self, states: Floats) -> Ints:
        """Return the situation of each state, shape (n,)."""
        return _validate_labels("situation", self._game.situation(states), len(states))

    def run_skills(self, states: Floats, skills: Floats, rng: Rng) -> SkillOutcomes:
        """Execute `skills`, shape (n, H, d), from `states`. A run stops when it terminates."""
        intents = _validate_labels("intent", self._game.intent(states, skills), len(states))
        rewards, situations = np.zeros(len(states)), np.full(len(states), TERMINAL_SITUATION)
        final_states, active_states = states.copy(), states.copy()
        active_runs: Ints | slice = slice(None)
        for controls in skills.transpose(1, 0, 2).copy():
            active_states, step_rewards, is_terminated = self._step_game(
                active_states, controls[active_runs], rng
            )
            rewards[active_runs] += step_rewards
            if is_terminated.any():
                active_runs, active_states = (
                    np.arange(len(states))[active_runs][~is_terminated],
                    active_states[~is_terminated],
                )
                if not len(active_states):
                    break
        if len(active_states):
            final_states[active_runs], situations[active_runs] = (
                active_states,
                self.compute_situations(active_states),
            )
        return SkillOutcomes(
            final_states, rewards, situations, intents * (TERMINAL_SITUATION + 1) + situations
        )

    def run_rollouts(
        self, policy: TurnPolicy, run_count: int, turn_count: int, rng: Rng, keep: bool = False
    ) -> Rollouts:
        """Simulate new runs, in batches that fit the CPU cache. With `keep`, record the states."""
        states = np.zeros((turn_count * keep, run_count, self.state_size))
        rollouts = Rollouts(
            np.zeros(run_count),
            np.full((run_count, turn_count + 1), TERMINAL_SITUATION, np.int32),
            states,
        )
        for start in range(0, run_count, _RUNS_PER_BATCH):
            active_runs = np.arange(start, min(run_count, start + _RUNS_PER_BATCH))
            initial_states, shape = (
                self._game.start(len(active_runs), rng),
                (len(active_runs), self.state_size),
            )
            active_states = validation.validate_finite_array(
                "start's result", initial_states, shape
            )
            rollouts.paths[active_runs, 0] = self.compute_situations(active_states)
            for turn in range(turn_count):
                if keep:
                    states[turn, active_runs] = active_states
                outcomes = self.run_skills(active_states, policy(turn, active_states, rng), rng)
                rollouts.scores[active_runs] += outcomes.rewards
                rollouts.paths[active_runs, turn + 1] = outcomes.symbols
                active_runs, active_states = (
                    array[outcomes.situations != TERMINAL_SITUATION]
                    for array in (active_runs, outcomes.states)
                )
                if not len(active_runs):
                    break
        return rollouts

    def _step_game(self, states: Floats, controls: Floats, rng: Rng) -> tuple[Floats, Floats, Mask]:
        """Return the validated next states, rewards and termination mask of one step."""
        result, batch_shape = self._game.step(states, controls, rng), (len(states),)
        if not isinstance(result, tuple) or len(result) != 3:
            raise InputError(
                "step must return a tuple of three arrays: the next states, the rewards, and a "
                "mask of the terminated runs."
            )
        return (
            validation.validate_finite_array("step's states", result[0], states.shape),
            validation.validate_finite_array("step's rewards", result[1], batch_shape),
            validation.validate_mask("step's third result", result[2], batch_shape, False),
        )


def _validate_labels(callback_name: str, result: Any, state_count: int) -> Ints:
    """Return a callback's `result` as integer labels in [0, END), shape (`state_count`,)."""
    labels = np.asarray(result)
    if labels.shape != (state_count,):
        raise InputError(
            f"{callback_name} returned shape {labels.shape} for {state_count} states; expected "
            f"({state_count},). Return one label for each state."
        )
    if labels.dtype.kind not in "biu" or not 0 <= labels.min() <= labels.max() < TERMINAL_SITUATION:
        raise InputError(
            f"{callback_name} returned labels of type {labels.dtype}, such as "
            f"{labels[np.argsort(labels)[0]]} and {labels[np.argsort(labels)[-1]]}. Return "
            f"integers from 0 to {TERMINAL_SITUATION - 1}."
        )
    return labels.astype(np.int64)
