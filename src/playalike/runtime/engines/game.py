"""A Gymnasium environment specification that any process can instantiate, and rollouts in it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import gymnasium

from playalike.core import validation
from playalike.core.errors import InputError, wrap_user_errors
from playalike.data.spaces import Observe, read_reward
from playalike.runtime.engines.seat import Seat
from playalike.runtime.protocols import Action, EngineAdapter, RuntimeAgent

type GameLike = Game | str | Callable[[], Any]


@dataclass(frozen=True)
class Game:
    """An environment, and the mapping between its spaces and an agent's labels.

    Args:
        env: a Gymnasium id, or a function that creates the environment.
        observe: maps an observation to state columns. It must match the one used for the logs.
        actions: the action names in index order, if the logs name those of a `Discrete` space.
        max_steps: the number of steps after which an episode is truncated.
    """

    env: str | Callable[[], Any]
    observe: Observe | None = None
    actions: Sequence[str] | None = None
    max_steps: int = 10_000

    def __post_init__(self) -> None:
        validation.validate_integer("max_steps", self.max_steps, 1)
        if not (isinstance(self.env, str) or callable(self.env)):
            raise InputError(
                f"env is {self.env}; expected a Gymnasium id or a function that creates the "
                "environment."
            )

    @classmethod
    def from_game_like(cls, game: GameLike) -> Game:
        """Return `game` as a `Game`, wrapping a Gymnasium id or a factory function."""
        return game if isinstance(game, Game) else cls(game)

    @property
    def name(self) -> str:
        """The Gymnasium id or the factory function's name, as recorded in certificates."""
        return self.env if isinstance(self.env, str) else getattr(self.env, "__name__", "custom")

    def make_portable(self) -> Game:
        """Return an equivalent game that also works in processes where its id is unregistered."""
        spec = gymnasium.registry.get(self.env) if isinstance(self.env, str) else None
        return self if spec is None else replace(self, env=partial(gymnasium.make, spec))

    def make_env(self, **options: Any) -> Any:
        """Create the environment, with a time limit of `max_steps`.

        `options` are passed to `gymnasium.make`, and are ignored if `env` is a function.
        """
        with wrap_user_errors(f"The environment {self.name} cannot be made: it"):
            env = gymnasium.make(self.env, **options) if isinstance(self.env, str) else self.env()
        if not isinstance(env, gymnasium.Env):
            raise InputError(
                f"{self.name} returned {env!r}; expected a single (non-vector) gymnasium.Env."
            )
        return gymnasium.wrappers.TimeLimit(env, self.max_steps)

    def build_seat(self, agent: RuntimeAgent, env: Any) -> Seat:
        """Return a `Seat` for `agent` in an `env` that `make_env` created."""
        return Seat(agent, env, None, self.observe, self.actions)


class Episode(NamedTuple):
    """A trajectory, with one entry per step. If it was truncated, `states` has one more."""

    states: list[dict[str, Any]]
    memories: list[int]
    actions: list[Action]
    rewards: list[float]

    @property
    def is_terminated(self) -> bool:
        """Whether the episode reached a terminal state, as opposed to being truncated."""
        return len(self.states) == len(self.actions)


@wrap_user_errors("The game, or the function that observes it,")
def play_episode(seat: EngineAdapter, env: Any, seed: int) -> Episode:
    """Run one episode, with `seed` for both the environment and the agent."""
    observation, info = env.reset(seed=seed)
    agent, episode = seat.agent, Episode([seat.state(observation)], [], [], [])
    agent.reset(seed)
    while True:
        episode.memories.append(agent.memory)
        action = agent.act(episode.states[-1], seat.legal(observation, info))
        observation, reward, terminated, truncated, info = env.step(seat.get_env_action(action))
        episode.actions.append(action)
        episode.rewards.append(read_reward(reward))
        if not terminated:
            episode.states.append(seat.state(observation))
        if terminated or truncated:
            return episode
