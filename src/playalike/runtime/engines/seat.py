"""An adapter that maps an environment's observations to elements of its action space."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from playalike.core.arrays import Ints
from playalike.core.errors import InputError
from playalike.core.labels import Labels
from playalike.data.legal_actions import mark_legal_actions
from playalike.data.spaces import (
    Observe,
    decode_action,
    encode_action,
    encode_state,
    find_action_mask,
    list_legal_actions,
    select_from_batch,
)
from playalike.runtime.protocols import Action, RuntimeAgent


class Seat:
    """Runs an agent in a Gymnasium, Stable-Baselines3 or PettingZoo environment.

    An action mask in the observation or the info is always applied in PettingZoo. Elsewhere it is
    applied only if the agent's style has `columns.legal`; otherwise the logged player ignored it.

    Args:
        agent: as returned by `load`.
        env: only its spaces are read.
        name: in a PettingZoo environment, the one of `possible_agents` to control.
        observe: maps an observation to state columns. It must match the one used for the logs.
        actions: the action names in index order, if the logs name those of a `Discrete` space.
    """

    def __init__(
        self,
        agent: RuntimeAgent,
        env: Any,
        name: Any = None,
        observe: Observe | None = None,
        actions: Sequence[str] | None = None,
    ) -> None:
        if (players := getattr(env, "possible_agents", None)) and name not in players:
            raise InputError(f"name is {name!r}; expected one of {', '.join(map(repr, players))}.")
        self.agent, self._observe, self._obeys_masks = (
            agent,
            observe,
            bool(players) or agent.obeys_masks,
        )
        if players:
            action_space, self._observation_space = (
                env.action_space(name),
                env.observation_space(name),
            )
        else:
            action_space = getattr(env, "single_action_space", env.action_space)
            self._observation_space = getattr(
                env, "single_observation_space", env.observation_space
            )
        self._action_space, action_labels = action_space, agent.action_schema
        self._env_actions = {
            action: _decode_labels(action_space, action_labels.get_row_dict(index), actions)
            for index, action in enumerate(action_labels.list_values())
        }

    def reset(self, seed: int | None = None) -> None:
        """Start an episode. A `seed` makes the sampled actions reproducible."""
        self.agent.reset(seed)

    def state(self, observation: Any) -> dict[str, Any]:
        """Return the state columns of an observation."""
        return encode_state(observation, self._observe, self._observation_space)

    def act(self, observation: Any, info: Mapping[str, Any] | None = None) -> Any:
        """Sample an element of the environment's action space."""
        return self.get_env_action(
            self.agent.act(self.state(observation), self.legal(observation, info))
        )

    def get_env_action(self, action: Action) -> Any:
        """Return the element of the action space that corresponds to the agent's `action`."""
        env_action = self._env_actions[action]
        # Copy mutable values, because the environment may modify them.
        return env_action if type(env_action) in (int, str) else copy.deepcopy(env_action)

    def legal(self, observation: Any, info: Mapping[str, Any] | None) -> list[Action] | None:
        """Return the agent's actions that the action mask allows, or None if no mask applies."""
        if not self._obeys_masks or (mask := find_action_mask(observation, info)) is None:
            return None
        is_legal = mark_legal_actions(
            list_legal_actions(mask, self._action_space), self._encoded_actions
        )
        return list(itertools.compress(self._env_actions, is_legal))

    @cached_property
    def _encoded_actions(self) -> Labels:
        """The agent's actions under the action space's column names, not those of the logs."""
        encoded = [
            encode_action(env_action, self._action_space)
            for env_action in self._env_actions.values()
        ]
        return Labels(tuple(encoded[0]), tuple(tuple(map(str, row.values())) for row in encoded))

    def predict(
        self,
        observation: Any,
        state: tuple[Ints] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
    ) -> tuple[Any, tuple[Ints]]:
        """Implement the Stable-Baselines3 `predict` interface, and return (actions, next state).

        `state[0]`, shape (env_count,), holds each environment's memory, which is reset where
        `episode_start` is true. `deterministic` is ignored, because the certificate holds only for
        the stochastic policy.
        """
        batch_size = _infer_batch_size(observation, self._observation_space)
        observations = (
            [observation]
            if batch_size is None
            else [
                select_from_batch(observation, i, self._observation_space)
                for i in range(batch_size)
            ]
        )
        memories, env_actions = (
            np.zeros(len(observations), int) if state is None else state[0].copy(),
            [],
        )
        if episode_start is not None:
            memories[np.asarray(episode_start, bool)] = 0
        for index, env_observation in enumerate(observations):
            self.agent.memory = int(memories[index])
            env_actions.append(self.act(env_observation))
            memories[index] = self.agent.memory
        if batch_size is None:
            return env_actions[0], (memories,)
        batch: Any = create_empty_array(self._action_space, batch_size)
        return concatenate(self._action_space, env_actions, batch), (memories,)


def _infer_batch_size(observation: Any, space: Any) -> int | None:
    """Return the length of the batch axis of `observation`, or None if it is unbatched."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        key: Any = next(iter(space)) if isinstance(space, spaces.Dict) else 0
        return _infer_batch_size(observation[key], space[key])
    return len(observation) if np.ndim(observation) > len(space.shape or ()) else None


def _decode_labels(space: Any, labels: dict[str, str], names: Sequence[str] | None) -> Any:
    """Return the element of `space` for an action's `labels`, by its index in `names` if given."""
    action_name, cause = "/".join(labels.values()), ""
    try:
        if names is None:
            env_action = decode_action(labels, space)
        else:
            index = Labels(("action",), tuple((name,) for name in names)).find_index((action_name,))
            env_action = None if index is None else int(space.start) + index
        if env_action is not None and space.contains(env_action):
            return env_action
    except (ValueError, AttributeError, OverflowError) as error:
        cause = f" ({error})"
    raise InputError(
        f"The agent's action \"{action_name}\" is not in the environment's {space}{cause}. "
        "Use the environment that produced the logs or, if the logs name the actions, pass all "
        "their names in index order as actions."
    )
