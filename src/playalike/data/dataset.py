"""Logs as a validated dataset of transitions, with integer-encoded states and actions.

N is the number of steps, S the number of states, and A the number of actions.
"""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from playalike.core.arrays import Floats, Ints, Mask, broadcast_group_sums, factorize_columns
from playalike.core.controller import FiniteStateController
from playalike.core.errors import InputError, suggest_choices
from playalike.core.labels import Labels, normalize_name
from playalike.core.limits import MAX_ACTIONS, MAX_STATE_ACTIONS, MAX_STATES
from playalike.data import fields
from playalike.data.duplicate_episodes import find_original_episodes
from playalike.data.legal_actions import read_legal_actions
from playalike.data.privacy import compute_label_digest, contains_person_names
from playalike.data.rows import (
    encode_columns,
    filter_names,
    get_label_column,
    read_styled_table,
    sort_rows,
)
from playalike.data.shared_episodes import compute_shared_outcomes
from playalike.data.spaces import LEGAL_COLUMN
from playalike.data.style import Style
from playalike.data.table import Logs, Table

TRUNCATED = -1
# Where no episode terminates, values are rewards per this many steps.
STEPS_PER_REWARD_UNIT = 1000
EPISODE_REWARD_UNIT = "reward per episode"
_MAX_SUBSAMPLE_SIZE = 1_000_000


@dataclass(frozen=True)
class DiscreteSpace:
    """The S states and A actions of a dataset, and their observable situations and intents.

    With a `memory`, each state is a node of that controller: a base state with one memory state.
    """

    states: Labels
    actions: Labels
    situation: Ints  # (S,) situation code
    intent: Ints  # (S, A) intent code
    state_codes: Ints  # (state components, S) label codes
    action_codes: Ints  # (action columns, A) label codes
    is_logged: Mask  # (S, A): some player took the action in the state, legally
    is_ever_illegal: Mask  # (S, A): the action is illegal on some visits to the state
    # (S,) the index of the logged state. Nodes with the same base state have the same labels.
    base_state: Ints
    # (S,) States of one class differ only in memory components that are inactive there, and are
    # only passed on to later steps.
    equivalence_class: Ints
    memory: FiniteStateController | None = None
    # (S,) States with the same index differ only in hidden columns. None without such columns.
    observation_index: Ints | None = None

    @property
    def max_state_count(self) -> int:
        """The maximum S that `MAX_STATES` and `MAX_STATE_ACTIONS` allow with A actions."""
        return min(MAX_STATES, MAX_STATE_ACTIONS // len(self.actions))

    def find_nodes(self, base_state: Ints, memory_state: Ints) -> Ints:
        """Return the node of each pair of `base_state` and `memory_state`, which have one shape.

        A pair that `memory` does not list maps to the default node of its base state.
        """
        keys, nodes, default_nodes = self._node_lookup
        query_keys = base_state.astype(np.int64) << 32 | memory_state
        indices = np.searchsorted(keys, query_keys).clip(max=len(keys) - 1)
        return np.where(keys[indices] == query_keys, nodes[indices], default_nodes[base_state])

    @cached_property
    def _node_lookup(self) -> tuple[Ints, Ints, Ints]:
        """The sorted (base state, memory state) keys, their nodes, and the default nodes."""
        assert self.memory is not None
        memory_states, nodes = np.transpose(self.memory.list_entries())
        keys = self.base_state[nodes].astype(np.int64) << 32 | memory_states
        return np.sort(keys), nodes[np.argsort(keys)], np.array(self.memory.usual)


# Combinations of labels, and an integer code for each.
type CodedLabels = tuple[Labels, Ints]


class Transitions(NamedTuple):
    """Steps of fresh play, encoded like those of a `Dataset`. Each array has shape (N,)."""

    episode: Ints
    state: Ints
    action: Ints
    next_state: Ints
    reward: Floats


@dataclass(frozen=True)
class Dataset:
    """N steps, sorted by group, player, episode and step. Each array has shape (N,)."""

    style: Style
    space: DiscreteSpace
    players: tuple[str, ...]
    table: Table  # the source row of each step, in the same order
    player: Ints
    group: Ints
    episode: Ints
    state: Ints
    action: Ints
    reward: Floats
    next_state: Ints  # a state index, S where the episode terminates, or TRUNCATED
    is_episode_start: Mask
    is_legal: Mask
    is_episodic: bool  # at least one episode terminates
    name_columns: tuple[str, ...]  # the columns of [where] that may contain people's names
    # The (L, A) distinct sets of legal actions, and each row's index among them.
    legal_sets: tuple[Mask, Ints] | None = None
    time_limit: int | None = None  # in steps; set by `mark_time_limit`
    duplicate_episode_count: int = 0  # duplicate episodes that were removed

    def __len__(self) -> int:
        return len(self.state)

    @property
    def reward_unit(self) -> str:
        """The unit of values and gains."""
        return (
            EPISODE_REWARD_UNIT
            if self.is_episodic
            else f"reward per {STEPS_PER_REWARD_UNIT:,} steps"
        )

    @property
    def reward_scale(self) -> float:
        """The factor from a mean episode's return to `reward_unit`."""
        return (
            1.0
            if self.is_episodic
            else STEPS_PER_REWARD_UNIT / (len(self) / self.is_episode_start.sum())
        )

    def read_numeric_column(self, name: str) -> Floats:
        """Return the (N,) values of any numeric column. For one with [bins], they are unbinned."""
        for key, values in self.table.measurements.items():
            if normalize_name(key) == normalize_name(name):
                return values
        return fields.read_numbers(self.table, self.table.get_column(name))

    def mark_legal_actions(self) -> Mask:
        """Return an (N, A) mask of each row's legal actions."""
        if self.legal_sets is None:
            return np.ones((len(self), len(self.space.actions)), bool)
        masks, index = self.legal_sets
        return masks[index]

    def select_rows(self, is_selected: Mask) -> Dataset:
        """Return some rows. Where that cuts an episode, each part is an episode of its own."""
        is_start = self.is_episode_start | ~np.roll(is_selected, 1)
        is_cut = np.roll(~is_selected & ~self.is_episode_start, -1)
        return replace(
            self,
            table=self.table.select_rows(is_selected),
            player=self.player[is_selected],
            group=factorize_columns(self.group[is_selected]).astype(np.int32),
            episode=np.cumsum(is_start[is_selected], dtype=np.int32) - 1,
            state=self.state[is_selected],
            action=self.action[is_selected],
            reward=self.reward[is_selected],
            next_state=np.where(is_cut, TRUNCATED, self.next_state)[is_selected],
            is_episode_start=is_start[is_selected],
            is_legal=self.is_legal[is_selected],
            legal_sets=self.legal_sets and (self.legal_sets[0], self.legal_sets[1][is_selected]),
        )

    def append_transitions(self, transitions: Transitions, player: int) -> Dataset:
        """Return the steps followed by fresh play of `player`, which has no rows in `table`."""
        episode = transitions.episode
        return replace(
            self,
            player=np.append(self.player, np.full_like(episode, player)),
            episode=np.append(self.episode, self.episode[-1] + 1 + factorize_columns(episode)),
            state=np.append(self.state, transitions.state),
            action=np.append(self.action, transitions.action),
            reward=np.append(self.reward, transitions.reward),
            next_state=np.append(self.next_state, transitions.next_state),
            is_episode_start=np.append(self.is_episode_start, np.diff(episode, prepend=-1) != 0),
            is_legal=np.append(self.is_legal, np.ones(len(episode), bool)),
        )

    @cached_property
    def state_action(self) -> Ints:
        """(N,) each step's index among the logged state-action pairs, in row-major order."""
        is_logged = self.space.is_logged
        return (np.cumsum(is_logged, dtype=np.int32) - 1).reshape(is_logged.shape)[
            self.state, self.action
        ]

    def subsample_legal_rows(self) -> Ints:
        """Return the indices of at most `_MAX_SUBSAMPLE_SIZE` evenly spaced legal steps."""
        legal_rows = np.flatnonzero(self.is_legal)
        sample_size = min(len(legal_rows), _MAX_SUBSAMPLE_SIZE)
        return legal_rows[
            np.linspace(0, len(legal_rows), sample_size, endpoint=False).astype(np.int64)
        ]

    def redact_style(self, player: int) -> Style:
        """Return the style with a digest for each name in [where], except that of `player`."""
        player_digest = compute_label_digest(self.players[player])
        where = {
            name: tuple(
                digest
                if name in self.name_columns
                and (digest := compute_label_digest(label)) != player_digest
                else label
                for label in labels
            )
            for name, labels in self.style.where.items()
        }
        return self.style.model_copy(update={"where": where})

    def compute_digest(self) -> str:
        """Return a 128-bit hex digest of `reward`, `next_state` and every column of `table`."""
        digest = hashlib.sha256(self.reward.tobytes() + self.next_state.tobytes())
        for column in self.table.columns.values():
            digest.update(column.labels.str.join("\0")[0].encode() + column.codes.tobytes())
        return digest.hexdigest()[:32]

    def find_player_index(self, name: str | None) -> int:
        """Return the index of player `name`, in any letter case. None selects the only player."""
        if name is None and len(self.players) == 1:
            return 0
        if self.style.columns.player is None:
            raise InputError(
                f'The style has no columns.player, so "{name}" cannot be found. '
                "Name that column, or leave the player out."
            )
        player_labels = Labels(("player",), tuple((player,) for player in self.players))
        index = None if name is None else player_labels.find_index((name,))
        if index is None:
            problem = "several players" if name is None else f'no player "{name}"'
            filter_clause = " among the rows that [where] keeps" if self.style.where else ""
            hint = suggest_choices(str(name or ""), self.players)
            raise InputError(f"{self.table.name} has {problem}{filter_clause}. {hint}")
        return index


def read_dataset(logs: Logs, style: Style) -> Dataset:
    """Read, validate, sort and encode the columns of `logs` that `style` declares."""
    roles, declared_columns = style.columns, style.get_declared_columns()
    table = read_styled_table(logs, style)
    for name, key in declared_columns.items():
        table.get_column(name, key)
    player_column = table.get_column(roles.player) if roles.player else None
    name_columns = tuple(
        name
        for name in style.where
        if contains_person_names(table.get_column(name), player_column)
        or normalize_name(name) == normalize_name(roles.player or "")
    )
    file_table = table
    table, episode, is_interrupted = sort_rows(table, style)
    is_episode_end = np.diff(episode, append=episode[-1] + 1) > 0
    is_terminated, reward = (
        _read_terminations(table, style, is_episode_end),
        fields.read_numbers(table, table.get_column(roles.reward)),
    )
    if roles.team or (roles.player and (is_episode_end & ~is_terminated).any()):
        shared_outcomes = compute_shared_outcomes(file_table, style)
        rows = np.searchsorted(shared_outcomes.lines, table.lines)
        is_terminated |= (
            is_episode_end & ~is_interrupted & shared_outcomes.is_episode_terminated[rows]
        )
        reward = shared_outcomes.reward[rows]
    del file_table

    state, states, state_codes = encode_columns(table, style, "state", roles.state, MAX_STATES)
    action, actions, action_codes = encode_columns(
        table, style, "action", roles.action, MAX_ACTIONS
    )
    shape = (len(states), len(actions))
    if len(states) * len(actions) > MAX_STATE_ACTIONS:
        raise InputError(
            f"{table.name} has {len(states):,} states and {len(actions):,} actions, and their "
            f"product may not pass {MAX_STATE_ACTIONS:,}. Bin a column, or leave one out."
        )
    is_legal, is_ever_illegal = np.ones(len(table), bool), np.zeros(shape, bool)
    legal_sets = None
    if roles.legal:
        legal_column = table.get_column(roles.legal)
        masks, is_legal, is_ever_illegal = read_legal_actions(
            table, legal_column, state, action, states, actions
        )
        legal_sets = masks, legal_column.codes
    else:
        _check_undeclared_mask(table, style, state, action, states, actions)
    is_logged = np.zeros(shape, bool)
    is_logged[state[is_legal], action[is_legal]] = True
    if not (has_legal_action := np.count_nonzero(is_logged, axis=1)[state] > 0).all():
        raise InputError(
            f"{table.format_location(int(np.argmin(has_legal_action)))}: the action "
            f'"{"/".join(actions.rows[action[np.argmin(has_legal_action)]])}" is not among the '
            "legal ones, and no row shows a legal action in that state. Correct the row."
        )

    situation = _encode_dependent_columns(
        table, style, "situation", style.style.situation, state, shape[0]
    )
    state_action_index = state * shape[1] + action
    intent = _encode_dependent_columns(
        table, style, "intent", style.style.intent, state_action_index, is_logged.size
    )
    space = DiscreteSpace(
        states,
        actions,
        situation,
        intent.reshape(shape),
        state_codes,
        action_codes,
        is_logged,
        is_ever_illegal,
        base_state=np.arange(shape[0]),
        equivalence_class=np.arange(shape[0]),
    )
    space = _apply_hidden_columns(roles.hidden, space) if roles.hidden else space
    player, players, _ = encode_columns(
        table, style, "player", filter_names(roles.player), len(table)
    )
    step_codes = {
        "player": player,
        "group": factorize_columns(table.get_column(roles.group or roles.episode).codes),
        "episode": factorize_columns(episode),
        "state": state,
        "action": action,
        "next_state": np.select(
            [is_terminated, is_episode_end | is_interrupted],
            [len(states), TRUNCATED],
            np.roll(state, -1),
        ),
    }
    arrays: dict[str, Any] = {name: codes.astype(np.int32) for name, codes in step_codes.items()}
    dataset = Dataset(
        style,
        space,
        tuple("".join(row) for row in players.rows),
        table,
        **arrays,
        reward=reward,
        is_episode_start=np.roll(is_episode_end, 1),
        is_legal=is_legal,
        is_episodic=bool(is_terminated.any()),
        name_columns=name_columns,
        legal_sets=legal_sets,
    )
    return _remove_duplicate_episodes(dataset)


def _remove_duplicate_episodes(dataset: Dataset) -> Dataset:
    """Remove duplicate episodes. One under another player's name joins its original's group."""
    reward_code = np.unique(dataset.reward, return_inverse=True)[1]
    outcome = factorize_columns(dataset.next_state - TRUNCATED, reward_code)
    state_action = factorize_columns(dataset.state, dataset.action)
    original_episode = find_original_episodes(
        dataset.is_episode_start,
        dataset.state,
        state_action,
        outcome,
        dataset.player,
        dataset.table.lines,
    )
    if np.array_equal(original_episode, np.arange(len(original_episode))):
        return dataset
    original_row = np.flatnonzero(dataset.is_episode_start)[original_episode][dataset.episode]
    is_kept = original_episode[dataset.episode] == dataset.episode
    is_kept |= dataset.player[original_row] != dataset.player
    return replace(
        replace(dataset, group=dataset.group[original_row]).select_rows(is_kept),
        duplicate_episode_count=int(dataset.is_episode_start[~is_kept].sum()),
    )


def _check_undeclared_mask(
    table: Table, style: Style, state: Ints, action: Ints, states: Labels, actions: Labels
) -> None:
    """Raise `InputError` if the logs contain an action mask that `columns.legal` must name.

    That is the case if every step obeys the mask, and a logged action is illegal on another visit
    to its state.
    """
    exempt_names = [*style.get_declared_columns(), *style.checks.not_confounders]
    if LEGAL_COLUMN not in set(map(normalize_name, table.columns)) - set(
        map(normalize_name, exempt_names)
    ):
        return
    try:
        _, is_legal, is_ever_illegal = read_legal_actions(
            table, table.get_column(LEGAL_COLUMN), state, action, states, actions
        )
    except InputError:
        return
    if is_legal.all() and is_ever_illegal[state, action].any():
        raise InputError(
            f'{table.name} lists the legal actions in the column "{LEGAL_COLUMN}", and they vary '
            f'within a state, so the agent would play illegal ones. Add legal = "{LEGAL_COLUMN}" '
            "under [columns]."
        )


def _apply_hidden_columns(hidden_columns: tuple[str, ...], space: DiscreteSpace) -> DiscreteSpace:
    """Set `observation_index`, and give all states of one observation the same action set."""
    columns = space.states.columns
    observed_columns = [
        columns.index(name) for name in space.states.drop_columns(hidden_columns).columns
    ]
    observation_index = factorize_columns(*space.state_codes[observed_columns])
    # A state-action pair that is not logged takes its intent from a state of the same observation.
    intent = np.zeros((observation_index.max() + 1, len(space.actions)), space.intent.dtype)
    np.maximum.at(intent, observation_index, space.intent * space.is_logged)
    return replace(
        space,
        intent=np.where(space.is_logged, space.intent, intent[observation_index]),
        is_logged=broadcast_group_sums(observation_index, space.is_logged) > 0,
        is_ever_illegal=broadcast_group_sums(observation_index, space.is_ever_illegal) > 0,
        observation_index=observation_index,
    )


def _read_terminations(table: Table, style: Style, is_episode_end: Mask) -> Mask:
    """Return an (N,) mask of the terminated steps, including any that are truncated too.

    Raises:
        InputError: a step outside `is_episode_end` is flagged as terminated or truncated.
    """
    flags = {}
    for name in filter_names(style.columns.terminated, style.columns.truncated):
        flags[name] = fields.read_flags(table, table.get_column(name))
        if (is_premature := flags[name] & ~is_episode_end).any():
            row = int(np.argmax(is_premature))
            raise InputError(
                f"{table.format_location(row)}: {name} is true, but episode "
                f'"{table.get_column(style.columns.episode).get_label(row)}" goes on in '
                f"{table.format_relative_location(row + 1, row)}. Mark only its last step, or "
                "start a new episode there."
            )
    return (
        flags[style.columns.terminated]
        if style.columns.terminated
        else np.zeros_like(is_episode_end)
    )


def _encode_dependent_columns(
    table: Table, style: Style, role: str, names: tuple[str, ...], key: Ints, key_count: int
) -> Ints:
    """Return a (key_count,) code for the combination of the columns `names` at each key.

    Args:
        role: "situation" if `key` is the state, or "intent" if it is the state-action pair.
        key: (N,) each row's key, in [0, key_count).

    Raises:
        InputError: a column is not a function of `key`.
    """
    first_row = np.zeros(key_count, np.int64)
    first_row[key[::-1]] = np.arange(len(key))[::-1]
    columns = [get_label_column(table, style, name)[first_row] for name in names]
    for column in columns:
        full_column = table.get_column(column.name)
        if (is_mismatch := column.codes[key] != full_column.codes).any():
            row = int(np.argmax(is_mismatch))
            key_description, key_role = (
                ("state", "state") if role == "situation" else ("state and action", "action")
            )
            raise InputError(
                f'{table.format_location(row)}: {column.name} is "{full_column.get_label(row)}", '
                f'but it is "{column.get_label(key[row])}" in '
                f"{table.format_relative_location(first_row[key[row]], row)}, with the same "
                f"{key_description}. The {role} must be a function of the {key_description}: "
                f'add "{column.name}" to columns.{key_role}, or take it out of style.{role}.'
            )
    return factorize_columns(np.zeros(key_count, np.int8), *(column.codes for column in columns))
