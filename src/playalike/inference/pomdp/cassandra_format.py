"""A parser for Cassandra's .pomdp file format.

A file is a sequence of statements, each a keyword, a colon and its arguments. The tables T, O and R
hold transition probabilities, observation probabilities and rewards. `_TABLE_AXES` has their axes.
"""

import math
import re
from collections.abc import Hashable
from os import PathLike
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
from scipy import sparse

from playalike.core.arrays import Floats, Ints, normalize_rows, sum_by_index
from playalike.core.errors import InputError, suggest_choices
from playalike.core.limits import MAX_POMDP_ENTRIES
from playalike.inference.pomdp.instrument import Instrument

_TOKEN_PATTERN = re.compile(r"[^\s:*]+|[:*]")
_SET_NAMES = ("states", "actions", "observations")
_TABLE_AXES = {
    "t": ("actions", "states", "states"),
    "o": ("actions", "states", "observations"),
    "r": ("actions", "states", "states", "observations"),
}
_KEYWORDS = (
    "discount",
    "values",
    "start",
    "start include",
    "start exclude",
    *_SET_NAMES,
    *_TABLE_AXES,
)
# Published models round probabilities to as few as four digits.
_PROBABILITY_TOLERANCE = 1e-3

type _Index = tuple[int | slice, ...]


class _Token(NamedTuple):
    text: str
    line: int


def read_pomdp(path: str | PathLike[str], *, rewards_observed: bool = False) -> Instrument:
    """Read a .pomdp file. With `rewards_observed`, each report is a pair (observation, reward)."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    parser = _PomdpParser(str(path))
    for keyword, tokens in _split_statements(text, parser):
        parser.parse_statement(keyword, tokens)
    return parser.build_instrument(rewards_observed)


def _split_statements(text: str, parser: _PomdpParser) -> list[tuple[_Token, list[_Token]]]:
    """Tokenize `text`, and return each statement's lowercase keyword and its argument tokens."""
    statements: list[tuple[_Token, list[_Token]]] = []
    tokens: list[_Token] = []  # since the last keyword
    for line_number, line in enumerate(text.split("\n"), 1):
        for lexeme in _TOKEN_PATTERN.findall(line.partition("#")[0]):
            if tokens and tokens[-1].text in ("+", "-"):
                lexeme = tokens.pop().text + lexeme
            # A token before a colon is a keyword, unless it is a table index, as a in "T: a : s".
            if (
                lexeme != ":"
                or not tokens
                or (
                    statements
                    and statements[-1][0].text in _TABLE_AXES
                    and _is_index_expected(tokens[-2:-1])
                )
            ):
                tokens.append(_Token(lexeme, line_number))
                continue
            keyword = tokens.pop()
            if (
                keyword.text.lower() in ("include", "exclude")
                and tokens
                and tokens[-1].text.lower() == "start"
            ):
                keyword = _Token(f"{tokens.pop().text} {keyword.text}", keyword.line)
            if keyword.text.lower() not in _KEYWORDS:
                parser.raise_error(
                    keyword.line,
                    f'"{keyword.text}" is not a keyword. '
                    f"{suggest_choices(keyword.text, _KEYWORDS)}",
                )
            if tokens and not statements:
                parser.raise_error(
                    tokens[0].line,
                    f'"{tokens[0].text}" comes before any keyword. Start with "states:".',
                )
            statements.append((_Token(keyword.text.lower(), keyword.line), tokens := []))
    return statements


def _is_index_expected(preceding_tokens: list[_Token]) -> bool:
    """Return whether the next argument of a T, O or R statement is a table index."""
    return not preceding_tokens or preceding_tokens[-1].text == ":"


class _PomdpParser:
    """Accumulates a file's statements into tables. Later entries overwrite earlier ones."""

    def __init__(self, file_name: str) -> None:
        self._file_name, self._discount, self._reward_sign, self._last_line = file_name, 1.0, 1, 1
        self._sets: dict[str, dict[Hashable, int]] = {}  # each set's index by element name
        self._start_statement: tuple[_Token, list[_Token]] | None = None
        self._tables: dict[str, Floats] = {}
        self._row_lines: dict[str, Ints] = {}  # the last line that set each row, or 0
        # A dense reward table would have shape (A, S, S, O). Instead, the entries are evaluated at
        # the end, on the transitions of positive probability.
        self._reward_entries: list[tuple[_Index, Floats]] = []

    def raise_error(self, line: int, message: str) -> NoReturn:
        """Raise `InputError` with the file name and the line number before `message`."""
        raise InputError(f"{self._file_name}, line {line}: {message}")

    def parse_statement(self, keyword: _Token, tokens: list[_Token]) -> None:
        """Apply one statement, whose arguments are `tokens`."""
        self._last_line = keyword.line
        if not tokens:
            self.raise_error(keyword.line, f'"{keyword.text}:" has no value. Add one.')
        if keyword.text in _TABLE_AXES:
            self._parse_table_entry(keyword, tokens)
        elif keyword.text in _SET_NAMES:
            self._parse_set(keyword, tokens)
        elif keyword.text == "discount":
            self._discount = float(self._parse_numbers(keyword, tokens, (), is_probability=True))
        elif keyword.text == "values":
            value_type = " ".join(token.text.lower() for token in tokens).removesuffix("s")
            if value_type not in ("reward", "cost"):
                self.raise_error(
                    keyword.line, f'values is "{value_type}". Write "reward" or "cost".'
                )
            self._reward_sign = 1 if value_type == "reward" else -1
        else:
            self._start_statement = keyword, tokens

    def build_instrument(self, rewards_observed: bool) -> Instrument:
        """Validate the tables, and multiply T and O into a sparse joint kernel."""
        self._allocate_tables(self._last_line)
        transitions, observations = self._validate_table("t"), self._validate_table("o")
        action_count, state_count, _ = transitions.shape
        action, state, next_state = np.nonzero(transitions)
        observation_rows = sparse.csr_array(observations.reshape(action_count * state_count, -1))
        row_indices = action * state_count + next_state
        self._check_table_size(
            self._last_line, int(np.diff(observation_rows.indptr)[row_indices].sum())
        )
        entries = observation_rows[row_indices].tocoo()
        action, state, next_state, report = (
            *(indices[entries.row] for indices in (action, state, next_state)),
            entries.col,
        )
        probabilities = transitions[action, state, next_state] * entries.data
        rewards = (
            self._reward_sign * self._evaluate_rewards((action, state, next_state, report)) + 0.0
        )
        report_names = list(self._sets["observations"])
        if rewards_observed:
            pairs, report = np.unique([report, rewards], axis=1, return_inverse=True)
            report_names = [
                (report_names[int(index)], reward) for index, reward in pairs.T.tolist()
            ]
        state_action, shape = (
            state * action_count + action,
            (state_count * action_count, len(report_names) * state_count),
        )
        return Instrument(
            sparse.csr_array(
                (probabilities, (state_action, report.astype(np.int64) * state_count + next_state)),
                shape,
            ),
            self._build_start_distribution(),
            states=self._sets["states"],
            actions=self._sets["actions"],
            reports=report_names,
            rewards=sum_by_index(state_action, probabilities * rewards, shape[0]).reshape(
                state_count, action_count
            ),
            discount=self._discount,
        )

    def _parse_set(self, keyword: _Token, tokens: list[_Token]) -> None:
        """Declare the states, actions or observations, from a count or a list of names."""
        if keyword.text in self._sets:
            self.raise_error(
                keyword.line, f"{keyword.text} is declared twice. Remove one declaration."
            )
        names: list[Hashable] = [token.text for token in tokens]
        if len(tokens) == 1 and tokens[0].text.isdecimal():
            count = float(tokens[0].text) if len(tokens[0].text) < 99 else math.inf
            self._check_table_size(keyword.line, count**2 if keyword.text == "states" else count)
            names = list(range(int(tokens[0].text)))
        if not names or ":" in names or len(set(names)) < len(names):
            self.raise_error(
                keyword.line, f"{keyword.text} needs a count above 0, or distinct names."
            )
        self._sets[keyword.text] = {name: index for index, name in enumerate(names)}

    def _allocate_tables(self, line: int) -> None:
        """Allocate T and O on the first call. `line` is the location for error messages."""
        if self._tables:
            return
        for set_name in _SET_NAMES:
            if set_name not in self._sets:
                self.raise_error(line, f'"{set_name}:" is missing. Declare it before the tables.')
        for table_name in "to":
            shape = self._get_table_shape(table_name)
            self._check_table_size(line, math.prod(shape))
            self._tables[table_name], self._row_lines[table_name] = (
                np.zeros(shape),
                np.zeros(shape[:2], int),
            )

    def _check_table_size(self, line: int, entry_count: float) -> None:
        if entry_count > MAX_POMDP_ENTRIES:
            self.raise_error(
                line,
                f"A table would have {entry_count:,.0f} entries, and the limit is "
                f"{MAX_POMDP_ENTRIES:,}. Build a sparse Instrument instead.",
            )

    def _get_table_shape(self, table_name: str) -> tuple[int, ...]:
        return tuple(len(self._sets[set_name]) for set_name in _TABLE_AXES[table_name])

    def _parse_table_entry(self, keyword: _Token, tokens: list[_Token]) -> None:
        """Apply a T, O or R statement: leading indices, then values for the remaining axes."""
        self._allocate_tables(keyword.line)
        index_count = 1 + sum(token.text == ":" for token in tokens)
        index_tokens, value_tokens = tokens[: 2 * index_count : 2], tokens[2 * index_count - 1 :]
        axes, min_index_count = _TABLE_AXES[keyword.text], 1 + (keyword.text == "r")
        if not min_index_count <= index_count <= len(axes) or len(index_tokens) < index_count:
            expected_syntax = " : ".join(set_name.removesuffix("s") for set_name in axes)
            self.raise_error(
                keyword.line,
                f'Write "{keyword.text.upper()}: {expected_syntax}", and then the value.',
            )
        index = tuple(self._parse_index(*pair) for pair in zip(axes, index_tokens, strict=False))
        shape = self._get_table_shape(keyword.text)[index_count:]
        if keyword.text == "r":
            self._reward_entries.append(
                (index, self._parse_numbers(keyword, value_tokens, shape, is_probability=False))
            )
            return
        self._tables[keyword.text][index] = self._parse_probabilities(keyword, value_tokens, shape)
        is_explicit_matrix = index_count == 1 and len(value_tokens) > 1
        lines = (
            [token.line for token in value_tokens[:: shape[1]]]
            if is_explicit_matrix
            else value_tokens[0].line
        )
        self._row_lines[keyword.text][index[:2]] = lines

    def _parse_index(self, set_name: str, token: _Token) -> int | slice:
        """Resolve `token`, which is the wildcard "*", a name, or an integer index."""
        index_by_name = self._sets[set_name]
        if token.text == "*":
            return slice(None)
        if token.text in index_by_name:
            return index_by_name[token.text]
        if not (token.text.isdecimal() and float(token.text) < len(index_by_name)):
            suggestion = suggest_choices(token.text, map(str, index_by_name))
            self.raise_error(
                token.line, f'"{token.text}" is not among the {set_name}. {suggestion}'
            )
        return int(token.text)

    def _parse_probabilities(
        self, keyword: _Token, tokens: list[_Token], shape: tuple[int, ...]
    ) -> Floats:
        """Return an array of `shape`, from numbers or from "uniform", "identity" or "reset"."""
        shorthand = tokens[0].text.lower() if len(tokens) == 1 else None
        if shorthand == "uniform" and shape:
            return np.full(shape, 1 / shape[-1])
        if shorthand == "identity" and len(shape) == 2 and shape[0] == shape[1]:
            return np.eye(shape[0])
        if shorthand == "reset" and keyword.text == "t" and len(shape) == 1:
            return self._build_start_distribution()
        return self._parse_numbers(keyword, tokens, shape, is_probability=True)

    def _parse_numbers(
        self, keyword: _Token, tokens: list[_Token], shape: tuple[int, ...], is_probability: bool
    ) -> Floats:
        values = np.array([_parse_float_or_nan(token.text) for token in tokens])
        is_valid = (
            (values >= 0) & (values <= 1 + _PROBABILITY_TOLERANCE)
            if is_probability
            else np.isfinite(values)
        )
        if not is_valid.all():
            token, range_text = tokens[int(np.argmin(is_valid))], " from 0 to 1" * is_probability
            self.raise_error(
                token.line, f'"{token.text}" is not a number{range_text}. Correct the value.'
            )
        if len(values) != math.prod(shape):
            self.raise_error(
                keyword.line,
                f"The statement has {len(values)} numbers; expected {math.prod(shape)}. Add or "
                "remove values.",
            )
        return values.reshape(shape)

    def _build_start_distribution(self) -> Floats:
        """Return the initial distribution, shape (S,). Without a start statement it is uniform."""
        state_count = len(self._sets["states"])
        if self._start_statement is None:
            return np.full(state_count, 1 / state_count)
        keyword, tokens = self._start_statement
        first_text = tokens[0].text
        is_single_index = len(tokens) == 1 < state_count and first_text.isdecimal()
        if (
            keyword.text == "start"
            and not is_single_index
            and first_text not in self._sets["states"]
        ):
            start = self._parse_probabilities(keyword, tokens, (state_count,))
        else:
            is_listed = np.zeros(state_count, bool)
            for token in tokens:
                is_listed[self._parse_index("states", token)] = True
            start = normalize_rows(
                1.0 * (~is_listed if keyword.text == "start exclude" else is_listed)
            )
        if abs(start.sum() - 1) > _PROBABILITY_TOLERANCE:
            self.raise_error(
                keyword.line,
                f"start sums to {start.sum():.7g}; expected 1. Correct the probabilities.",
            )
        return normalize_rows(start)

    def _validate_table(self, table_name: str) -> Floats:
        """Check that each row of T or O sums to 1, and return the table with normalized rows."""
        row_sums = self._tables[table_name].sum(axis=2)
        for action, state in np.argwhere(np.abs(row_sums - 1) > _PROBABILITY_TOLERANCE)[:1]:
            names = list(self._sets["actions"])[action], list(self._sets["states"])[state]
            row_label, line = (
                f'"{table_name.upper()}: {names[0]} : {names[1]}"',
                self._row_lines[table_name][action, state],
            )
            if not line:
                self.raise_error(
                    self._last_line, f"The file ends without the row {row_label}. Add it."
                )
            self.raise_error(
                line,
                f"The row {row_label} sums to {row_sums[action, state]:.7g}; expected 1. Correct "
                "the probabilities.",
            )
        return normalize_rows(self._tables[table_name])

    def _evaluate_rewards(self, coordinates: tuple[Ints, ...]) -> Floats:
        """Return R at `coordinates`, the index arrays (action, state, next state, observation).

        They must be sorted by action, and then by state.
        """
        action_count, state_count = self._get_table_shape("r")[:2]
        row_offsets = np.searchsorted(
            coordinates[0] * state_count + coordinates[1], np.arange(action_count * state_count + 1)
        )
        pair_indices, rewards = (
            np.arange(action_count * state_count).reshape(action_count, state_count),
            np.zeros(len(coordinates[0])),
        )
        for index, values in self._reward_entries:
            row_ranges = [
                np.arange(row_offsets[pair], row_offsets[pair + 1])
                for pair in pair_indices[index[:2]].ravel()
            ]
            rows = np.concatenate(row_ranges)
            for axis, selector in zip(coordinates[2:], index[2:], strict=False):
                rows = rows if isinstance(selector, slice) else rows[axis[rows] == selector]
            rewards[rows] = values[tuple(axis[rows] for axis in coordinates[len(index) :])]
        return rewards


def _parse_float_or_nan(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
