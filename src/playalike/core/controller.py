"""An agent's memory as a finite-state controller. Imports only the standard library."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class FiniteStateController:
    """The transition tables of a finite-state controller. Episodes start in memory state 0.

    A *node* is a pair of a logged state and a memory state. Nodes are sorted by state labels and
    then by memory state. Policy rows are sorted by node and then by action.
    """

    remembers: list[str]  # a description of each remembered feature
    meanings: list[str]  # per memory state: its description
    held: list[int]  # per node: its memory state
    after: list[int]  # per policy row: the memory state after that action
    arrivals: list[list[int]]  # [memory state, node] for nodes that discard part of that memory
    usual: list[int]  # per logged state: the default node, for memory states without a node

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> FiniteStateController:
        """Deserialize the output of `to_json`."""
        keys = ("remembers", "meanings", "held", "after", "arrivals", "usual")
        return cls(*(fields[key] for key in keys))

    def to_json(self) -> dict[str, Any]:
        """Return the tables under their stored keys."""
        return {
            "remembers": self.remembers,
            "meanings": self.meanings,
            "held": self.held,
            "after": self.after,
            "arrivals": self.arrivals,
            "usual": self.usual,
        }

    def list_entries(self) -> list[list[int]]:
        """Return [memory state, node] for each memory state with which a node can be entered."""
        return [[memory_state, node] for node, memory_state in enumerate(self.held)] + self.arrivals
