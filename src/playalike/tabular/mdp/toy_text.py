"""Reading the transition table of a Gymnasium toy-text environment."""

import copy
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse

from playalike.core.arrays import Floats, Mask, Sparse, sum_by_index
from playalike.core.errors import InputError
from playalike.core.reachability import mark_reaching_states

# Wrappers that change no transition, observation or reward.
_NEUTRAL_WRAPPERS = (
    "TimeLimit",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "HumanRendering",
    "_Recorder",
)
_PROBE_STEPS = 500


def read_toy_text(env: Any) -> tuple[Sparse, Floats, Floats, Mask]:
    """Return the transitions (S*A, S), rewards (S, A), start distribution and terminal mask.

    If a state is entered both with and without termination, S includes one added terminal state.
    """
    env = _unwrap_environment(env)
    if not (hasattr(env, "P") and hasattr(env, "initial_state_distrib")):
        raise InputError(
            f"{env} has no table P with an initial_state_distrib. Pass a toy-text environment, "
            'such as gymnasium.make("Taxi-v4").'
        )
    _check_transition_table(env)
    state_space, action_space = env.observation_space, env.action_space
    state_count, action_count = int(state_space.n), int(action_space.n)
    outcomes = [
        (
            state * action_count + action,
            probability,
            next_state - state_space.start,
            reward,
            is_terminated,
        )
        for state, action in np.ndindex(state_count, action_count)
        for probability, next_state, reward, is_terminated in env.P[state + state_space.start][
            action + action_space.start
        ]
    ]
    pair_index, probability, next_index, reward, is_terminated = np.array(
        outcomes, dtype=np.float64
    ).T
    pair_index, next_index, is_terminated = (
        pair_index.astype(int),
        next_index.astype(int),
        is_terminated.astype(bool),
    )
    start = np.asarray(env.initial_state_distrib, dtype=np.float64)

    # Gymnasium marks transitions as terminating, not states. A state is terminal if it is reachable
    # only through such transitions.
    reverse_graph = sparse.csr_array(
        (probability * ~is_terminated, (next_index, pair_index // action_count)),
        shape=(state_count, state_count),
    )
    is_reachable = mark_reaching_states(reverse_graph, start > 0)
    is_terminal = ~is_reachable & (
        sum_by_index(next_index, probability * is_terminated, state_count) > 0
    )
    if (is_ambiguous := is_terminated & (probability > 0) & is_reachable[next_index]).any():
        next_index[is_ambiguous] = state_count
        state_count, start, is_terminal = (
            state_count + 1,
            np.append(start, 0),
            np.append(is_terminal, True),
        )
    transitions = sparse.csr_array(
        (probability, (pair_index, next_index)), shape=(state_count * action_count, state_count)
    )
    rewards = sum_by_index(pair_index, probability * reward, state_count * action_count).reshape(
        state_count, action_count
    )
    return transitions, rewards, start, is_terminal


def _unwrap_environment(env: Any) -> Any:
    while env is not getattr(env, "unwrapped", env):
        if type(env).__name__ not in _NEUTRAL_WRAPPERS:
            raise InputError(
                f"The table P does not describe the wrapper {type(env).__name__}. Build the World "
                "from arrays, or pass env.unwrapped to read the environment without its wrappers."
            )
        env = env.env
    return env


def _check_transition_table(env: Any) -> None:
    """Raise `InputError` if a random rollout of `env` has an outcome of probability 0 in `P`."""
    remedy = "Build the World from arrays, or learn it from recorded logs."
    # A random rollout rarely reaches the step at which this option takes effect.
    if getattr(env, "fickle_passenger", False):
        raise InputError(f"The table P does not describe fickle_passenger. {remedy}")
    probe_env, rng, is_done = copy.copy(env), np.random.default_rng(0), True
    probe_env.render_mode = None
    with suppress(NotImplementedError, AttributeError):  # `env` has no `reset` or `step`.
        for step in range(_PROBE_STEPS):
            if is_done:
                state = probe_env.reset(seed=step)[0]
            action = int(env.action_space.start + rng.integers(env.action_space.n))
            *outcome, is_truncated, _ = probe_env.step(action)
            if outcome not in [
                list(table_outcome)
                for probability, *table_outcome in env.P[state][action]
                if probability > 0
            ]:
                raise InputError(
                    f"The table P does not describe env.step: in state {state}, action {action} "
                    f"returned state {outcome[0]} and reward {outcome[1]}, which has "
                    f"probability 0 in P. {remedy}"
                )
            state, is_done = outcome[0], outcome[2] or is_truncated
