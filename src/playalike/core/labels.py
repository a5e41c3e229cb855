"""Canonicalization and lookup of the user's labels for states and actions."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from playalike.core.errors import InputError

NUMBER_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
# The first character of a spreadsheet formula, after any escaping apostrophes.
FORMULA_PATTERN = r"'*[=+\-@\t\r]"
# A numeric label. "007" and "1e3" remain text, because such spellings are usually identifiers.
_NUMERAL_PATTERN = re.compile(
    r"([+\-−]?)(?=\.?\d)(0|[1-9]\d*|)(?:\.(\d*))?(?:(?:[eE](?=[+-])|(?<=\d)[eE](?=\d))([+-]?\d{1,9}))?",
    re.ASCII,
)
# Numerals that are already in canonical form. The pattern is also valid in Polars.
CANONICAL_NUMERAL_PATTERN = r"^(0|-?[1-9][0-9]*|-?(0|[1-9][0-9]*)\.[0-9]*[1-9])$"
_DECIMAL_COMMA_PATTERN = re.compile(r"(-?\d+),(\d+)", re.ASCII)
_MAX_EXPONENT = 400


def canonicalize_label(value: object) -> str:
    """Return the canonical text of `value`. Two labels are equal if their canonical texts are.

    A number becomes its exact decimal value, at any precision, and true and false become 1 and 0.
    Other text is stripped and normalized to Unicode NFC, with space separators as ASCII spaces.
    """
    text = str(value).strip()
    if not text.isascii():
        text = "".join(
            " " if unicodedata.category(character) == "Zs" else character
            for character in unicodedata.normalize("NFC", text)
        )
    if (lowercase := text.lower()) in ("true", "false"):
        return str(int(lowercase == "true"))
    numeral = _NUMERAL_PATTERN.fullmatch(text)
    if numeral is None:
        return text
    sign, integer, fraction, exponent = numeral.groups()
    if exponent and (
        (fraction is None and exponent[0].isdigit()) or abs(int(exponent)) > _MAX_EXPONENT
    ):
        return text
    digits, point_index = integer + (fraction or ""), len(integer) + int(exponent or 0)
    digits, point_index = "0" * -point_index + digits.ljust(point_index, "0"), max(0, point_index)
    magnitude = f"{digits[:point_index].lstrip('0') or 0}.{digits[point_index:]}".rstrip(
        "0"
    ).rstrip(".")
    return "-" * (sign not in "+" and magnitude != "0") + magnitude


def compute_lenient_key(label: str) -> str:
    """Return the key for lenient matching of a canonical `label` against typed input.

    The key ignores case and repeated whitespace, and treats a decimal comma as a point. A single
    letter stays case-sensitive, as in chess notation.
    """
    if match := _DECIMAL_COMMA_PATTERN.fullmatch(label):
        return canonicalize_label(".".join(match.groups()))
    return normalize_name(label) if len(label) > 1 else label


class LabelIndex:
    """A lookup of one column's distinct labels: exact first, then canonical, then lenient."""

    def __init__(self, labels: Iterable[str]) -> None:
        self._exact = {label: label for label in labels}
        by_canonical: dict[str, list[str]] = defaultdict(list)
        for label in self._exact:
            by_canonical[canonicalize_label(label)].append(label)
        self._canonical = {key: group[0] for key, group in by_canonical.items() if len(group) == 1}
        loose = {compute_lenient_key(key): label for key, label in self._canonical.items()}
        # If any two labels collide, for example by case, lenient matching is disabled for all.
        self._loose = loose if len(loose) == len(self._exact) else {}

    def find_label(self, value: object) -> str | None:
        """Return the label that matches `value`, as spelled in the logs, or None."""
        if (label := self._exact.get(str(value))) is not None:
            return label
        key = canonicalize_label(value)
        return self._canonical.get(key) or self._loose.get(compute_lenient_key(key))


@dataclass(frozen=True)
class Labels:
    """An indexed table of label tuples: `rows[i]` has one label for each of `columns`."""

    columns: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]

    def __len__(self) -> int:
        return len(self.rows)

    def get_row_dict(self, index: int) -> dict[str, str]:
        """Return row `index` as a mapping from column name to label."""
        return dict(zip(self.columns, self.rows[index], strict=True))

    def drop_columns(self, names: Iterable[str]) -> Labels:
        """Return a copy without the columns `names`. Rows keep their indices, and may repeat."""
        keys = set(map(normalize_name, names))
        kept_indices = [
            index for index, name in enumerate(self.columns) if normalize_name(name) not in keys
        ]
        columns, *rows = (
            tuple(row[index] for index in kept_indices) for row in (self.columns, *self.rows)
        )
        return Labels(columns, tuple(rows))

    def list_values(self) -> list[str | tuple[str, ...]]:
        """Return the rows in their public form: tuples, or scalars if there is one column."""
        return [row if len(row) > 1 else row[0] for row in self.rows]

    def extract_values(self, record: Any) -> tuple[Any, ...]:
        """Return one value per column from `record`: a mapping, a sequence or a scalar."""
        if hasattr(record, "keys"):
            try:
                return tuple([record[column] for column in self.columns])
            except KeyError as error:
                key_list = ", ".join(map(str, list(record.keys())[:12]))
                raise InputError(
                    f"Key {error} is missing from ({key_list}); expected {self._expected_values}."
                ) from None
        is_scalar = isinstance(record, str) or not getattr(
            record, "ndim", hasattr(record, "__iter__")
        )
        values = (record,) if is_scalar else tuple(record)
        if len(values) != len(self.columns):
            raise InputError(
                f"{record!r} has {len(values)} values; expected {self._expected_values}."
            )
        return values

    def find_index(self, values: tuple[Any, ...]) -> int | None:
        """Return the index of the row that matches `values` as in `LabelIndex`, or None."""
        index = self._index_by_row.get(tuple([str(value) for value in values]))
        return self._index_by_row.get(self.match_labels(values)) if index is None else index

    def match_labels(self, values: Iterable[Any]) -> tuple[str | None, ...]:
        """Return the matching label, or None, for each of `values` in the leading columns."""
        return tuple(map(LabelIndex.find_label, self._label_indexes, values, strict=False))

    def select_rows(self, column: int, values: Iterable[Any]) -> set[int]:
        """Return the indices of the rows whose label in `column` matches one of `values`."""
        labels = set(map(self._label_indexes[column].find_label, values))
        return {index for index, row in enumerate(self.rows) if row[column] in labels}

    def find_by_prefix(self, name: str) -> list[int]:
        """Return the indices of the rows whose leading labels match `name`, as "first/second"."""
        if name not in self._indices_by_prefix and name.count("/") < len(self.columns):
            name = "/".join(label or "\0" for label in self.match_labels(name.split("/")))
        return self._indices_by_prefix.get(name, [])

    @property
    def _expected_values(self) -> str:
        return "one value for each of " + ", ".join(self.columns)

    @cached_property
    def _index_by_row(self) -> dict[tuple[str | None, ...], int]:
        return {row: index for index, row in enumerate(self.rows)}

    @cached_property
    def _label_indexes(self) -> list[LabelIndex]:
        return [LabelIndex(column) for column in zip(*self.rows, strict=True)]

    @cached_property
    def _indices_by_prefix(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, row in enumerate(self.rows):
            for length in range(1, len(row) + 1):
                indices["/".join(row[:length])].append(index)
        return dict(indices)


def escape_formula(label: str) -> str:
    """Prefix `label` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return (
        f"'{label}"
        if re.match(FORMULA_PATTERN, label) and not NUMBER_PATTERN.fullmatch(label)
        else label
    )


def normalize_name(name: str) -> str:
    """Return `name` casefolded, with whitespace stripped and collapsed to single spaces."""
    return " ".join(name.split()).casefold()
