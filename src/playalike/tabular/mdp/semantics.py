"""The observable part of an MDP, or style: the situation q = φ(s) and the intent c = χ(s, a)."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from playalike.core import validation
from playalike.core.arrays import Ints
from playalike.core.errors import InputError
from playalike.tabular.mdp.world import World

Clock = Literal["step", "event"]


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Semantics:
    """The labels that an observer sees. Everything else is hidden, and is called execution.

    Args:
        situation: (S,) labels of states.
        intent: (A,) labels of actions, or (S, A) if the label depends on the state.
        clock: with `"step"` the observer sees every step; with `"event"`, only the steps that
            change the situation or end the episode. The other steps are called silent.

    `situation` and `intent` are stored as indices into the sorted labels.
    """

    situation: Ints
    intent: Ints
    clock: Clock
    situation_labels: NDArray[Any]
    intent_labels: NDArray[Any]

    def __init__(self, situation: ArrayLike, intent: ArrayLike, clock: Clock = "step") -> None:
        validation.validate_choice("clock", clock, get_args(Clock))
        situation_labels, situation = validation.encode_labels("situation", situation, {1: "(S,)"})
        intent_labels, intent = validation.encode_labels("intent", intent, {1: "(A,)", 2: "(S, A)"})
        vars(self).update(
            situation=situation,
            intent=intent,
            clock=clock,
            situation_labels=situation_labels,
            intent_labels=intent_labels,
        )

    def get_intent_table(self, world: World) -> Ints:
        """Check the labels' shapes against `world`, and return the (S, A) intent indices."""
        state_count, action_count = world.rewards.shape
        if len(self.situation) != state_count:
            raise InputError(
                f"situation has {len(self.situation)} labels, but the world has "
                f"{state_count} states. Pass one label per state."
            )
        if self.intent.shape not in ((action_count,), (state_count, action_count)):
            raise InputError(
                f"intent has shape {self.intent.shape}; expected ({action_count},) or "
                f"({state_count}, {action_count}). Pass one label per action, or per state "
                "and action."
            )
        return np.broadcast_to(self.intent, (state_count, action_count))

    def encode_observations(self, world: World) -> Ints:
        """Return (S,) integer codes of each state's situation and whether it is terminal."""
        return self.situation + len(self.situation_labels) * world.terminal

    def __repr__(self) -> str:
        return (
            f"Semantics({len(self.situation_labels)} situations, "
            f"{len(self.intent_labels)} intents, {self.clock} clock)"
        )
