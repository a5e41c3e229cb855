"""Wrappers that record a Gymnasium environment's episodes to a CSV log."""

import copy
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from playalike.core.errors import InputError
from playalike.data.spaces import (
    ACTION_MASK_KEY,
    Observe,
    encode_state,
    encode_step,
    find_action_mask,
    select_from_batch,
)
from playalike.runtime.engines.log_file import LogFile, Row


def record(
    env: Any, path: str | PathLike[str], player: str = "player", observe: Observe | None = None
) -> Any:
    """Wrap a single or vector environment, so that its episodes are appended to a CSV file.

    An episode is written when it ends. If `reset` or `close` interrupts it, it is marked truncated.
    `observe` maps an observation to a dictionary of state columns. An action mask, in the
    observation or in the info, is written to the column "legal".
    """
    log_file = LogFile(Path(path), player)
    if isinstance(env, VectorEnv):
        spaces = env.single_observation_space, env.single_action_space
        return _VectorRecorder(
            env, [_EpisodeBuffer(log_file, observe, *spaces) for _ in range(env.num_envs)]
        )
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"env is {env!r}; expected a Gymnasium environment, single or vector.")
    return _Recorder(
        env,
        _EpisodeBuffer(
            log_file,
            observe,
            getattr(env, "observation_space", None),
            getattr(env, "action_space", None),
        ),
    )


class _EpisodeBuffer:
    """Buffers the rows of one environment's current episode, and writes them when it ends."""

    def __init__(
        self, log_file: LogFile, observe: Observe | None, observation_space: Any, action_space: Any
    ) -> None:
        self._log_file, self._observe = log_file, observe
        self._observation_space, self._action_space = observation_space, action_space
        self._rows: list[Row] = []
        self._mask: Any = None
        self._legal_cache: dict[bytes, str] = {}
        self.state: Row | None = None  # None between episodes

    def start_episode(self, observation: Any, info: Any) -> None:
        self.stop_episode()
        self._read_observation(observation, info)

    def add_step(
        self, action: Any, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> None:
        if self.state is None:
            return
        self._rows.append(
            encode_step(
                self.state,
                self._mask,
                action,
                self._action_space,
                reward,
                terminated,
                truncated,
                legal_cache=self._legal_cache,
            )
        )
        if terminated or truncated:
            self.stop_episode()
        else:
            self._read_observation(observation, info)

    def stop_episode(self) -> None:
        rows, self._rows, self.state = self._rows, [], None
        if rows:
            rows[-1]["truncated"] |= not rows[-1]["terminated"]
            self._log_file.add_episode(rows)

    def close(self) -> None:
        self.stop_episode()
        self._log_file.sync_file()

    def _read_observation(self, observation: Any, info: Any) -> None:
        self.state = encode_state(observation, self._observe, self._observation_space)
        # The environment may mutate its mask during the next step.
        self._mask = copy.deepcopy(find_action_mask(observation, info))


class _Recorder(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any], buffer: _EpisodeBuffer) -> None:
        super().__init__(env)
        self._buffer, inner_env = buffer, env
        while isinstance(inner_env, gymnasium.Wrapper) and not isinstance(
            inner_env, gymnasium.wrappers.Autoreset
        ):
            inner_env = inner_env.env
        self._has_autoreset = isinstance(inner_env, gymnasium.wrappers.Autoreset)

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The wrapped environment's spec, so that `gymnasium.make(spec)` omits the recorder."""
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        self._buffer.start_episode(*result)
        return result

    def step(self, action: Any) -> Any:
        result = observation, _, terminated, truncated, info = self.env.step(action)
        if self._buffer.state is not None:
            self._buffer.add_step(action, *result)
        elif self._has_autoreset:
            self._buffer.start_episode(observation, info)
        elif not (terminated or truncated):
            raise InputError(
                "step was called after the episode ended, so the next episode's initial state is "
                "unknown. Call reset after each episode, or use gymnasium.wrappers.Autoreset."
            )
        return result

    def close(self) -> None:
        self._buffer.close()
        super().close()


class _VectorRecorder(VectorWrapper):
    def __init__(self, env: Any, buffers: list[_EpisodeBuffer]) -> None:
        super().__init__(env)
        self._buffers = buffers
        self._autoreset_mode = AutoresetMode(
            env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        )

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        # Read "reset_mask" first, because the environment pops it from `options`.
        is_reset = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        result = self.env.reset(seed=seed, options=options)
        for index in np.flatnonzero(is_reset).tolist():
            self._buffers[index].start_episode(*self._select_observation(*result, index))
        return result

    def step(self, actions: Any) -> Any:
        result = observations, *outcomes, infos = self.env.step(actions)
        for index, buffer in enumerate(self._buffers):
            (observation, info), was_between_episodes = (
                self._select_observation(observations, infos, index),
                buffer.state is None,
            )
            reward, terminated, truncated = (outcome[index] for outcome in outcomes)
            action = select_from_batch(actions, index, self.single_action_space)
            buffer.add_step(action, observation, reward, terminated, truncated, info)
            # NEXT_STEP resets in the step after an episode's last, and SAME_STEP in the last one.
            is_reset_by_mode = {
                AutoresetMode.NEXT_STEP: was_between_episodes,
                AutoresetMode.SAME_STEP: buffer.state is None,
            }
            if is_reset_by_mode.get(self._autoreset_mode):
                buffer.start_episode(observation, info)
        return result

    def close(self, **options: Any) -> None:
        for buffer in self._buffers:
            buffer.close()
        super().close(**options)

    def _select_observation(
        self, observations: Any, infos: dict[str, Any], index: int
    ) -> tuple[Any, dict[str, Any]]:
        has_mask = ACTION_MASK_KEY in infos and (
            f"_{ACTION_MASK_KEY}" not in infos or infos[f"_{ACTION_MASK_KEY}"][index]
        )
        info = (
            {ACTION_MASK_KEY: select_from_batch(infos[ACTION_MASK_KEY], index)} if has_mask else {}
        )
        return select_from_batch(observations, index, self.single_observation_space), info
