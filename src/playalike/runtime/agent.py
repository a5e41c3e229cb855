"""The deployed agent: sampling from a tabular policy, loading, and export to JSON.

A *node* is a logged state with one memory value, and has one action distribution. An agent without
a finite-state controller has one node per state. This module imports only the standard library.
"""

import json
import random
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, count, product
from os import PathLike
from pathlib import Path
from typing import Any

from playalike.core.bins import Binner, Edges, format_bin_labels
from playalike.core.controller import FiniteStateController
from playalike.core.errors import InputError
from playalike.core.labels import Labels
from playalike.core.migrations import migrate_agent_header
from playalike.core.storage.directories import read_directory
from playalike.core.storage.files import build_json_signature, replace_file
from playalike.runtime.directory import AGENT_DIRECTORY
from playalike.runtime.policy_table import PolicyTable
from playalike.runtime.protocols import Action

FORMAT = 3
EXPORT_FORMAT = 1

type _ActionWeights = dict[int, float]  # unnormalized probabilities, by action index
# A state index, a situation's labels, or None for all states.
type _FallbackKey = int | tuple[str | None, ...] | None


class Agent:
    """Samples actions from a policy table.

    A state is a mapping from column to label, a sequence in column order, or a single label. An
    action is a label, or a tuple of labels if it has several columns. For a column in `bins`, pass
    the raw measurement.

    An agent with a `controller` updates its `memory` in every `act`, so call `reset` at the start
    of each episode, and `act` exactly once per step.

    In a state that is absent from the logs, the agent falls back to its mean policy over the states
    of the same situation or, if there are none, over all states. `fallbacks` counts those steps.

    Args:
        table: the action probabilities of each node.
        situation: the names of the state columns that form the situation.
        visits: the weight of each node in the mean policies.
        controller: the memory transitions, or None for a memoryless agent.
        bins: the bin edges of each continuous state column.
        obeys_masks: whether the logs listed the legal actions.
    """

    def __init__(
        self,
        table: PolicyTable,
        situation: tuple[str, ...],
        visits: list[float],
        controller: FiniteStateController | None = None,
        bins: Edges | None = None,
        obeys_masks: bool = False,
    ) -> None:
        self.table, self.controller = table, controller
        self.obeys_masks = obeys_masks
        self._binner = Binner(table.states.columns, bins or {})
        self.bins = self._binner.edges
        self.memory = self.fallbacks = 0
        self.refutation: str | None = None  # the reason, if an audit refuted the certificate
        self._situation_columns, self._node_weights = situation, visits
        self._situation_indices = [table.states.columns.index(name) for name in situation]
        self._actions = table.actions.list_values()
        self._action_indices = {action: index for index, action in enumerate(self._actions)}
        nodes: dict[tuple[str, ...], dict[int, int]] = {labels: {} for labels in table.states.rows}
        for memory, node in (
            controller.list_entries() if controller else zip(table.node_memory, count())
        ):
            nodes[table.states.rows[node]][memory] = node
        self._states, self._nodes = Labels(table.states.columns, tuple(nodes)), list(nodes.values())
        self._default_nodes = controller.usual if controller else range(len(nodes))
        if [table.states.rows[node] for node in self._default_nodes] != list(nodes):
            raise ValueError("controller.usual must list one node of each state, in state order.")
        pairs = sorted(zip(table.state, table.action, strict=True))
        self._next_memory = dict(zip(pairs, controller.after, strict=True)) if controller else {}
        self._action_weights: list[_ActionWeights] = [{} for _ in table.states.rows]
        for node, action, probability in zip(table.state, table.action, table.agent, strict=True):
            if probability > 0:
                self._action_weights[node][action] = probability
        self._cdfs = [_build_cdf(weights) for weights in self._action_weights]
        self._fallback_weights: dict[_FallbackKey, _ActionWeights] = {}
        self._rng = random.Random()

    @property
    def action_schema(self) -> Labels:
        """The action columns, and every action that the agent may take."""
        return self.table.actions

    def reset(self, seed: int | None = None) -> None:
        """Start an episode with `memory` 0. A `seed` makes the sampled actions reproducible."""
        self.memory = 0
        if seed is not None:
            self._rng.seed(derive_agent_seed(seed))

    def act(self, state: Any, legal: Iterable[Any] | None = None) -> Action:
        """Sample an action, among `legal` if given, and update `memory`.

        There is no greedy mode, because the certificate holds only for the stochastic policy.
        """
        values = self._binner(self._states.extract_values(state))
        state_index = self._states.find_index(values)
        node = None if state_index is None else self._nodes[state_index].get(self.memory)
        if node is not None and legal is None:
            actions, cdf = self._cdfs[node]
        else:
            node, weights, is_fallback = self._select_distribution(values, state_index, legal)
            actions, cdf = _build_cdf(weights)
            self.fallbacks += is_fallback
        uniform_draw = self._rng.random() * cdf[-1]
        action = actions[bisect(cdf, uniform_draw, hi=len(cdf) - 1)]
        if node is not None:
            self.memory = self._next_memory.get((node, action), self.memory)
        return self._actions[action]

    def probabilities(self, state: Any, legal: Iterable[Any] | None = None) -> dict[Action, float]:
        """Return the distribution that `act` would sample from, without updating `memory`."""
        values = self._binner(self._states.extract_values(state))
        weights = self._select_distribution(values, self._states.find_index(values), legal)[1]
        total = sum(weights.values())
        return {self._actions[action]: weight / total for action, weight in weights.items()}

    def clone(self) -> Agent:
        """Return the player's clone: an agent with the source policy that this one improves on."""
        table = replace(self.table, agent=self.table.source)
        return Agent(
            table,
            self._situation_columns,
            self._node_weights,
            self.controller,
            self.bins,
            self.obeys_masks,
        )

    def export(self, path: str | PathLike[str], *, force: bool = False) -> None:
        """Write the agent and its precomputed fallbacks as one JSON file, for use without Python.

        If an audit has refuted the certificate, this raises `InputError` unless `force` is true.
        """
        if self.refutation and not force:
            raise InputError(
                f'The verdict of this agent is "refuted". {self.refutation} Rebuild it from '
                "better logs or, to export it anyway, pass --force (in Python, force=True)."
            )

        def serialize_weights(weights: _ActionWeights, node: int | None = None) -> dict[str, Any]:
            total = sum(weights.values())
            fields = {
                "actions": list(weights),
                "chances": [weight / total for weight in weights.values()],
            }
            if node is None:
                return fields
            actions = range(len(self._actions))
            next_memory = {
                action: self._next_memory[node, action]
                for action in actions
                if (node, action) in self._next_memory
            }
            return fields | {"memory_after": next_memory}

        row_by_situation = {self._extract_situation(row): row for row in self._states.rows}
        states = zip(self._states.rows, self._nodes, self._default_nodes, strict=True)
        document = {
            "format": EXPORT_FORMAT,
            "state_columns": self._states.columns,
            "situation_columns": self._situation_columns,
            "action_columns": self.table.actions.columns,
            "bins": {
                column: {"edges": edges, "labels": format_bin_labels(edges)}
                for column, edges in self.bins.items()
            },
            "actions": self.table.actions.rows,
            "states": [
                {
                    "labels": row,
                    "nodes": nodes,
                    "usual": default_node,
                    "average": serialize_weights(self._get_fallback_weights(state_index)),
                }
                for state_index, (row, nodes, default_node) in enumerate(states)
            ],
            "nodes": [
                serialize_weights(weights, node)
                for node, weights in enumerate(self._action_weights)
            ],
            "situations": [
                {
                    "labels": [row[index] for index in self._situation_indices],
                    "average": serialize_weights(self._get_fallback_weights(situation)),
                }
                for situation, row in row_by_situation.items()
            ],
            "average": serialize_weights(self._get_fallback_weights(None)),
        }
        if self.refutation:
            document |= {"verdict": "refuted", "reason": self.refutation}
        with replace_file(Path(path), build_json_signature("state_columns")) as temporary_path:
            temporary_path.write_text(json.dumps(document) + "\n", encoding="utf-8")

    def __copy__(self) -> Agent:
        """Return a shallow copy that shares the tables and has a new random number generator."""
        agent_copy = object.__new__(Agent)
        vars(agent_copy).update(vars(self), _rng=random.Random())
        return agent_copy

    def write_files(self, directory: Path) -> None:
        """Write policy.csv and agent.json, the two files that `load` requires."""
        self.table.write_csv(directory / "policy.csv")
        (directory / "agent.json").write_text(
            json.dumps(self.build_header()) + "\n", encoding="utf-8"
        )

    def build_header(self) -> dict[str, Any]:
        """Return the content of agent.json."""
        return {
            "format": FORMAT,
            "state": self.table.states.columns,
            "action": self.table.actions.columns,
            "situation": self._situation_columns,
            "visits": self._node_weights,
            "memory": self.controller and self.controller.to_json(),
            "bins": self.bins,
            "obeys_masks": self.obeys_masks,
        }

    def _select_distribution(
        self, values: tuple[Any, ...], state_index: int | None, legal: Iterable[Any] | None
    ) -> tuple[int | None, _ActionWeights, bool]:
        """Return (node, weights of the legal actions, is_fallback).

        The weights come from the first distribution with a legal action, in the order: the node,
        the state's mean, the situation's mean, the overall mean. For a state that is absent from
        the logs, `state_index` and the node are None.
        """
        legal_indices, node = None if legal is None else self._encode_actions(legal), None
        if state_index is not None:
            nodes = self._nodes[state_index]
            node = nodes.get(self.memory, self._default_nodes[state_index])
            if weights := _filter_legal(self._action_weights[node], legal_indices):
                # A state with one node ignores the memory, so its default node is not a fallback.
                return node, weights, self.memory not in nodes and len(nodes) > 1
        for key in (
            *[state_index] * (state_index is not None),
            self._extract_situation(values),
            None,
        ):
            if weights := _filter_legal(self._get_fallback_weights(key), legal_indices):
                return node, weights, True
        raise InputError(
            "legal contains no action in the support of the agent's policy. "
            f"Pass actions in the form that act returns, such as {self._actions[0]!r}."
        )

    def _encode_actions(self, legal: Iterable[Any]) -> set[int | None]:
        actions = [legal] if isinstance(legal, str) else legal
        return {self._find_action_index(action) for action in actions}

    def _find_action_index(self, action: Any) -> int | None:
        if type(action) in (str, tuple) and (index := self._action_indices.get(action)) is not None:
            return index
        return self.table.actions.find_index(self.table.actions.extract_values(action))

    def _extract_situation(self, values: tuple[Any, ...]) -> tuple[str | None, ...]:
        labels = self._states.match_labels(values)
        return tuple(labels[index] for index in self._situation_indices)

    def _get_fallback_weights(self, fallback_key: _FallbackKey) -> _ActionWeights:
        """Return the visit-weighted sum of the node policies under a key, cached on first use."""
        if not self._fallback_weights:
            sums: dict[_FallbackKey, _ActionWeights] = defaultdict(lambda: defaultdict(float))
            for state, (labels, nodes) in enumerate(
                zip(self._states.rows, self._nodes, strict=True)
            ):
                for key, node in product(
                    (state, self._extract_situation(labels), None), sorted({*nodes.values()})
                ):
                    for action, probability in self._action_weights[node].items():
                        sums[key][action] += self._node_weights[node] * probability
            self._fallback_weights = dict(sums)
        return self._fallback_weights.get(fallback_key, {})

    def __repr__(self) -> str:
        states, memory_count = self._states, max(self.table.node_memory) + 1
        sizes = f"{len(self._actions)} actions" + f", {memory_count} memories" * (memory_count > 1)
        return f"Agent({len(states)} states of {states.columns}, {sizes})"


def derive_agent_seed(seed: int) -> str:
    """Return a seed for `random` whose stream differs from that of a game seeded with `seed`."""
    return f"playalike agent {int(seed)}"


def load(folder: str | PathLike[str]) -> Agent:
    """Load an agent from an output directory of `improve`. It needs agent.json and policy.csv."""
    return read_directory(
        Path(folder), AGENT_DIRECTORY, lambda: _read_agent(Path(folder, "agent.json"))
    )


def _read_agent(path: Path) -> Agent:
    certificate = _read_certificate(path.with_name("certificate.json"))
    try:
        header = migrate_agent_header(json.loads(path.read_bytes()), certificate)
        version = header["format"]
        if version in (1, 2, FORMAT):
            state_columns, action_columns, situation = (
                tuple(header[key]) for key in ("state", "action", "situation")
            )
            visits = [float(count) for count in header["visits"]]
            controller = (
                FiniteStateController.from_json(header["memory"]) if header["memory"] else None
            )
            bins = {name: sorted(map(float, edges)) for name, edges in dict(header["bins"]).items()}
    except OSError as error:
        raise InputError(
            f"{path}: {error.strerror}. Pass an output directory of `improve`."
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is corrupt ({error}). Restore the file.") from None
    if version not in (1, 2, FORMAT):
        raise InputError(f"{path} has format {version}; expected 1 to {FORMAT}. Upgrade playalike.")
    table = PolicyTable.read_csv(path.with_name("policy.csv"), state_columns, action_columns)
    with suppress(LookupError, TypeError, ValueError):
        node_memory = controller.held if controller else [0] * len(visits)
        if node_memory == table.node_memory and len(visits) == len(node_memory):
            agent = Agent(table, situation, visits, controller, bins, bool(header["obeys_masks"]))
            if certificate.get("verdict") == "refuted":
                agent.refutation = str(certificate.get("reason"))
            return agent
    raise InputError(f"{path} does not describe the states of policy.csv. Restore both files.")


def _read_certificate(path: Path) -> dict[str, Any]:
    """Return the certificate's fields, or {} if it is unreadable: loading does not require it."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def _build_cdf(weights: _ActionWeights) -> tuple[list[int], list[float]]:
    """Return the action indices and their cumulative weights, for inverse transform sampling."""
    return list(weights), list(accumulate(weights.values()))


def _filter_legal(weights: _ActionWeights, legal_indices: set[int | None] | None) -> _ActionWeights:
    return {
        action: weight
        for action, weight in weights.items()
        if legal_indices is None or action in legal_indices
    }
