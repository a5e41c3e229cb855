"""Generation of a style file template, with column roles inferred from the column names."""

import json
import re
from dataclasses import dataclass

import numpy as np

from playalike.core.arrays import factorize_columns, find_first_indices
from playalike.core.errors import InputError
from playalike.core.labels import Labels
from playalike.data import fields
from playalike.data.legal_actions import parse_legal_column
from playalike.data.privacy import contains_person_names
from playalike.data.style import validate_encoding
from playalike.data.table import Column, Logs, Table, read_table

_COMMON_COLUMN_NAMES = {
    "player": "player player_id player_name name user user_id athlete cook",
    "team": "team team_id team_name",
    "episode": "episode episode_id ep rally rally_id hand hand_id round trial run game game_id",
    "step": "step t tick time timestep time_step frame turn move_number ply",
    "group": "group match match_id session session_id pair",
    "reward": "reward r rew points payoff score",
    "terminated": "terminated terminal done ended is_terminal",
    "truncated": "truncated timeout",
    "legal": "legal legal_actions legal_moves",
}
_ROLE_DESCRIPTIONS = {
    "player": "Who played the step. Leave it out if the logs hold one player.",
    "team": "Players with the same label share an episode and its rewards.",
    "episode": "One rally, hand or run.",
    "step": "A number that orders an episode's rows. Without it, the file's order counts.",
    "group": "What is held out together, such as a match or a session. By default, the episode.",
    "reward": "What the step earned. Higher is better.",
    "terminated": "True on a last step that ended the episode. Other last steps are cut-offs.",
    "truncated": "True on a last step that was cut off.",
    "legal": 'The actions that were legal, as in "fold|call".',
}
_ACTION_COLUMN_PATTERN = re.compile(
    r"(^|[ _])(a|act|action|move|choice|shot|button|decision|input)($|[ _\d])"
)
_OUTCOME_COLUMN_PATTERN = re.compile(r"outcome|result|next|winner|landing")
_MAX_LABELS = 50
_MIN_COLUMNS = 3
# An action mask that is violated in a larger fraction of the rows is advisory, as in Taxi.
_MAX_ILLEGAL_FRACTION = 0.01
_MIN_ROWS_PER_STATE = 100


@dataclass(frozen=True)
class StyleTemplate:
    """The text of a style file, and each player's row count, in descending order."""

    text: str
    players: dict[str, int]


def draft_style(logs: Logs, encoding: str = "utf-8") -> StyleTemplate:
    """Infer a style from the column names. The user must review the state and action columns."""
    try:
        validate_encoding(encoding)
    except InputError as error:
        raise InputError(f"encoding {error}") from None
    table = read_table(logs, " ".join(_COMMON_COLUMN_NAMES.values()).split(), encoding=encoding)
    if len(table.columns) < _MIN_COLUMNS:
        raise InputError(
            f"{table.name} is not a table of steps: it has {len(table.columns)} of the "
            f"{_MIN_COLUMNS} or more columns that logs need. Give one row a step, with a state, an "
            "action and a reward."
        )
    unassigned_columns = {
        "_".join(name.lower().split()): column for name, column in table.columns.items()
    }
    roles = {}
    for role, names in _COMMON_COLUMN_NAMES.items():
        if role == "team" and "player" not in roles:
            continue
        if matched_name := next(
            (name for name in names.split() if name in unassigned_columns), None
        ):
            roles[role] = unassigned_columns.pop(matched_name)

    candidate_columns = {
        name: column
        for name, column in unassigned_columns.items()
        if len(column.labels) > 1
        and not _OUTCOME_COLUMN_PATTERN.search(name)
        and not fields.is_continuous(column)
    }
    state_candidates = [
        column
        for name, column in candidate_columns.items()
        if not _ACTION_COLUMN_PATTERN.match(name)
        and not contains_person_names(column, roles.get("player"))
    ]
    # If no state candidate varies, use a constant observation column. Keep constant action columns
    # too, because decoding a recorded action needs all of them.
    state_candidates = (
        state_candidates
        or [
            column for name, column in unassigned_columns.items() if name.startswith("observation")
        ][:1]
    )
    recorded_names = [name for name in unassigned_columns if re.fullmatch(r"action(_.+)?", name)]
    action_names = [
        name
        for name in recorded_names
        if name in candidate_columns or len(unassigned_columns[name].labels) == 1
    ] + [
        name
        for name in candidate_columns
        if _ACTION_COLUMN_PATTERN.match(name) and name not in recorded_names
    ]
    action_columns = [unassigned_columns[name] for name in action_names]
    if "legal" in roles and not (
        action_columns and _is_mask_enforced(table, roles["legal"], action_columns)
    ):
        unassigned_columns["legal"] = roles.pop("legal")
    state_columns = _select_state_columns(table, state_candidates)
    lines = [
        "# A first guess, from the column names. Check state, action, situation and intent.",
        "",
        "[columns]",
    ]
    for role, description in _ROLE_DESCRIPTIONS.items():
        is_required = role in ("episode", "reward")
        value = _quote_string(roles[role].name.strip()) if role in roles else '"COLUMN"'
        lines += [
            f"# {description}",
            f"{'' if role in roles or is_required else '# '}{role} = {value}",
        ]
    lines += [
        "# What the player knew before acting. Give continuous columns [bins].",
        f"state = {_format_name_list(state_columns)}",
        "# What the player chose. Never a column that records how it turned out.",
        f"action = {_format_name_list(action_columns)}",
        "",
        "[style]",
        "# What an observer sees, and the agent keeps. The coarser, the more there is to gain.",
        f"situation = {_format_name_list(state_columns[:1])}",
        f"intent = {_format_name_list(action_columns[:1])}",
        "# How many steps the observer watches.",
        "horizon = 20",
        '# For real-time games, "event" shows only the steps that change the situation.',
        'clock = "step"',
        '# What the agent remembers: "auto" to learn it, or a number of past steps (0 for none).',
        'memory = "auto"',
        "",
        "# Cut a measurement into ranges, at these edges.",
        "# [bins]",
        "# COLUMN = [0, 2.5]",
        "",
        "# Keep only matching rows.",
        "# [where]",
        '# COLUMN = ["LABEL"]',
        "",
        *(["[file]", f"encoding = {_quote_string(encoding)}", ""] if encoding != "utf-8" else []),
        "# The other columns:",
        *(
            _describe_column(column, contains_person_names(column, roles.get("player")))
            for column in unassigned_columns.values()
        ),
    ]
    return StyleTemplate("\n".join(lines) + "\n", _count_rows_by_label(roles.get("player")))


def _select_state_columns(table: Table, columns: list[Column]) -> list[Column]:
    """Return the longest prefix of `columns` that leaves `_MIN_ROWS_PER_STATE` rows per state.

    The prefix also ends before a column with over `_MAX_LABELS` labels, but always includes the
    first column.
    """
    selected_columns: list[Column] = []
    state_count = 1
    for column in columns:
        state_count *= len(column.labels)
        if selected_columns and (
            state_count * _MIN_ROWS_PER_STATE > len(table) or len(column.labels) > _MAX_LABELS
        ):
            break
        selected_columns.append(column)
    return selected_columns


def _count_rows_by_label(column: Column | None) -> dict[str, int]:
    if column is None:
        return {}
    row_counts = np.bincount(column.codes)
    order = np.argsort(-row_counts, kind="stable")
    return {column.labels[int(code)]: int(row_counts[code]) for code in order if row_counts[code]}


def _quote_string(text: str) -> str:
    # A JSON string is a valid TOML string, except that TOML also requires DEL to be escaped.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _format_name_list(columns: list[Column]) -> str:
    return "[" + ", ".join(_quote_string(column.name.strip()) for column in columns) + "]"


def _describe_column(column: Column, is_private: bool) -> str:
    examples = ", ".join(_quote_string(label[:24]) for label in column.labels.head(4))
    examples = "names" if is_private else examples + ", ..." * (len(column.labels) > 4)
    return f"#   {_quote_string(column.name)}: {len(column.labels):,} values ({examples})"


def _is_mask_enforced(table: Table, legal: Column, action_columns: list[Column]) -> bool:
    """Return whether at most `_MAX_ILLEGAL_FRACTION` of the rows violate the column `legal`."""
    action = factorize_columns(*(column.codes for column in action_columns))
    rows = tuple(
        tuple(column.get_label(row) for column in action_columns)
        for row in find_first_indices(action)
    )
    try:
        is_legal = parse_legal_column(
            table, legal, Labels(tuple(column.name for column in action_columns), rows)
        )
    except InputError:
        return True  # `playalike improve` reports the parse error.
    return bool(is_legal[legal.codes, action].mean() >= 1 - _MAX_ILLEGAL_FRACTION)
