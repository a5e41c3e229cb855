"""What games and audits need from a running agent, and from the adapter to an engine."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from playalike.core.labels import Labels

# A label, or one label for each action column.
type Action = str | tuple[str, ...]


class RuntimeAgent(Protocol):
    """A deployed agent of any model family. `copy.copy` gives one with its own episode state.

    Attributes:
        memory: opaque. Assigning an earlier value resumes that episode.
        fallbacks: the number of steps so far that the logs do not cover.
        obeys_masks: whether a game's action masks apply to it.
    """

    memory: Any
    fallbacks: int
    obeys_masks: bool

    @property
    def action_schema(self) -> Labels:
        """The action columns, and every action that it may take."""

    def reset(self, seed: int | None = None) -> None:
        """Start an episode."""

    def act(self, state: Any, legal: Iterable[Any] | None = None) -> Action:
        """Sample one of the `legal` actions, and update the memory."""

    def probabilities(self, state: Any, legal: Iterable[Any] | None = None) -> dict[Action, float]:
        """Return the distribution that `act` would sample from, and leave the memory unchanged."""


class EngineAdapter(Protocol):
    """Converts between an engine's observations and actions, and an agent's labels."""

    @property
    def agent(self) -> RuntimeAgent:
        """The agent that it runs."""

    def state(self, observation: Any) -> dict[str, Any]:
        """Return the state columns of an observation."""

    def legal(self, observation: Any, info: Mapping[str, Any] | None) -> list[Action] | None:
        """Return the agent's legal actions, or None if all are."""

    def get_env_action(self, action: Action) -> Any:
        """Return the engine's own form of an action."""
