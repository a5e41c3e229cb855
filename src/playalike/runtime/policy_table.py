"""The tabular source and agent policies, and their serialization as policy.csv.

A *node* is a state with one memory value. There is one row per logged (node, action) pair.
"""

import csv
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from playalike.core.controller import FiniteStateController
from playalike.core.errors import InputError
from playalike.core.labels import NUMBER_PATTERN, Labels, escape_formula

_MEMORY_PATTERN = re.compile(r"[0-9]{1,9}")
_PROBABILITY_TOLERANCE = 1e-4

type _LabelRow = tuple[str, ...]


@dataclass(frozen=True)
class PolicyTable:
    """The source's and the agent's probability of each logged (state, memory, action)."""

    states: Labels  # one row per node, so a state with several memory values repeats
    actions: Labels
    node_memory: list[int]  # the memory value of each node
    state: list[int]  # the node index of each row
    action: list[int]  # the action index of each row
    source: list[float]
    agent: list[float]

    @classmethod
    def from_arrays(
        cls,
        states: Labels,
        actions: Labels,
        controller: FiniteStateController | None,
        is_logged: Any,
        source: Any,
        agent: Any,
    ) -> PolicyTable:
        """Build a table from the entries of `source` and `agent` where `is_logged` is true.

        All three are NumPy arrays of shape (node_count, action_count).
        """
        pair_indices, node_memory = (
            is_logged.nonzero(),
            controller.held if controller else [0] * len(states),
        )
        return cls(
            states,
            actions,
            node_memory,
            *(
                column.tolist()
                for column in (*pair_indices, source[pair_indices], agent[pair_indices])
            ),
        )

    def list_labeled_rows(
        self,
    ) -> list[tuple[tuple[_LabelRow, int, _LabelRow], tuple[float, float]]]:
        """Return ((state labels, memory, action labels), (source, agent)) for each row."""
        rows = zip(self.state, self.action, self.source, self.agent, strict=True)
        return [
            (
                (self.states.rows[node], self.node_memory[node], self.actions.rows[action]),
                (source, agent),
            )
            for node, action, source, agent in rows
        ]

    def write_csv(self, path: Path) -> None:
        """Write the table at full precision, so that `read_csv` restores the same floats."""
        states, actions = (
            [_escape_labels(row) for row in labels.rows] for labels in (self.states, self.actions)
        )
        rows = zip(self.state, self.action, self.source, self.agent, strict=True)
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(
                _escape_labels(_build_header(self.states.columns, self.actions.columns))
            )
            writer.writerows(
                (*states[node], self.node_memory[node], *actions[action], source, agent)
                for node, action, source, agent in rows
            )

    @classmethod
    def read_csv(
        cls, path: Path, state_columns: tuple[str, ...], action_columns: tuple[str, ...]
    ) -> PolicyTable:
        """Read and validate a table. The `agent` probabilities of each node must sum to 1."""
        header, memory_column = _build_header(state_columns, action_columns), len(state_columns)
        try:
            with path.open(encoding="utf-8-sig", newline="") as file:
                lines = [
                    tuple(field.removeprefix("'") for field in row) for row in csv.reader(file)
                ]
        except (OSError, UnicodeError, csv.Error) as error:
            raise InputError(f"{path} cannot be read: {error}. Restore the file.") from None
        if not lines or lines[0] != header:
            raise InputError(f"{path} must have the columns {','.join(header)}. Restore the file.")
        rows = [row for row in lines[1:] if row]
        node_sums: dict[tuple[_LabelRow, int], float] = defaultdict(float)
        for row_number, row in enumerate(lines[1:], 2):
            if row and not (
                len(row) == len(header)
                and _MEMORY_PATTERN.fullmatch(row[memory_column])
                and all(map(_is_probability, row[-2:]))
            ):
                raise InputError(
                    f"{path}, row {row_number}: expected {len(header)} fields, with a non-negative "
                    'integer in "memory" and numbers from 0 to 1 in "source" and "agent". '
                    "Correct the row, or restore the file."
                )
            if row:
                node_sums[row[:memory_column], int(row[memory_column])] += float(row[-1])
        for (labels, memory), total in (node_sums or {((), 0): 0.0}).items():
            if not math.isclose(total, 1, abs_tol=_PROBABILITY_TOLERANCE):
                raise InputError(
                    f"{path}: in the state {format_node(labels, memory)}, agent sums to "
                    f"{total:.7g}; expected 1. Correct the probabilities, or restore the file."
                )
        nodes, node_indices = _factorize_keys(
            [(row[:memory_column], int(row[memory_column])) for row in rows]
        )
        actions, action_indices = _factorize_keys([row[memory_column + 1 : -2] for row in rows])
        states = Labels(state_columns, tuple(labels for labels, _ in nodes))
        source, agent = ([float(row[index]) for row in rows] for index in (-2, -1))
        return cls(
            states,
            Labels(action_columns, actions),
            [memory for _, memory in nodes],
            node_indices,
            action_indices,
            source,
            agent,
        )


def format_node(labels: _LabelRow, memory: int) -> str:
    """Format a node's state `labels` and nonzero `memory` for an error message."""
    return f"({', '.join(labels)})" + f" with memory {memory}" * (memory > 0)


def _build_header(
    state_columns: tuple[str, ...], action_columns: tuple[str, ...]
) -> tuple[str, ...]:
    return (*state_columns, "memory", *action_columns, "source", "agent")


def _escape_labels(labels: tuple[str, ...]) -> list[str]:
    """Escape spreadsheet formulas with a leading apostrophe.

    `read_csv` strips one leading apostrophe, so a label that starts with one gets a second.
    """
    return [f"'{label}" if label.startswith("'") else escape_formula(label) for label in labels]


def _is_probability(text: str) -> bool:
    return (
        NUMBER_PATTERN.fullmatch(text) is not None
        and 0 <= float(text) <= 1 + _PROBABILITY_TOLERANCE
    )


def _factorize_keys[Key: tuple[object, ...]](keys: list[Key]) -> tuple[tuple[Key, ...], list[int]]:
    """Return the sorted distinct `keys`, and the index of each key among them."""
    indices = {key: index for index, key in enumerate(sorted(set(keys)))}
    return tuple(indices), [indices[key] for key in keys]
