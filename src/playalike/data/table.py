"""Logs as a table of dictionary-encoded text columns. Values are not parsed here."""

from bisect import bisect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from playalike.core.arrays import Floats, Ints, Mask
from playalike.core.errors import InputError, suggest_choices
from playalike.core.labels import FORMULA_PATTERN, normalize_name
from playalike.core.limits import MAX_ROWS
from playalike.data.readers.batches import Batch
from playalike.data.readers.formats import Logs as Logs
from playalike.data.readers.formats import describe_logs, read_batches

# A style may name this column, which holds each row's source name, unless the logs have one too.
FILE_COLUMN = "file"
_SAMPLE_ROW_COUNT, _LONG_TEXT_LENGTH = 2_000, 30


@dataclass(frozen=True)
class Column:
    """A dictionary-encoded column: its distinct `labels`, and the label index of each row."""

    name: str
    labels: pl.Series
    codes: Ints

    def __getitem__(self, rows: Ints | Mask) -> Column:
        return Column(self.name, self.labels, self.codes[rows])

    def drop_unused_labels(self) -> Column:
        """Return the column without the labels that no row uses."""
        is_used = np.bincount(self.codes, minlength=len(self.labels)) > 0
        code_map = np.cumsum(is_used, dtype=self.codes.dtype) - 1
        return Column(self.name, self.labels.filter(is_used), code_map[self.codes])

    def get_label(self, row: int) -> str:
        """Return the label of `row`."""
        return self.labels[int(self.codes[row])]

    def broadcast_to_rows(self, label_values: pl.Series) -> Any:
        """Expand `label_values`, one per label, to an array with one value per row."""
        return label_values.to_numpy()[self.codes]


@dataclass(frozen=True)
class Table:
    """The non-empty rows of one or more sources.

    As read, `lines` increases across all sources. Subtracting the offset of a row's source gives
    its row number in that source.
    """

    name: str
    columns: dict[str, Column]
    lines: Ints
    sources: tuple[tuple[int, str], ...]  # the line offset and name of each source
    separator: str | None = None
    measurements: dict[str, Floats] = field(default_factory=dict)  # values before binning

    def __len__(self) -> int:
        return len(self.lines)

    def select_rows(self, rows: Ints | Mask) -> Table:
        """Return the table at `rows`, which are indices or a mask."""
        columns = {key: column[rows] for key, column in self.columns.items()}
        lines = self.lines[rows]
        if len(lines) < len(self):
            columns = {key: column.drop_unused_labels() for key, column in columns.items()}
        measurements = {name: values[rows] for name, values in self.measurements.items()}
        return replace(self, columns=columns, lines=lines, measurements=measurements)

    def get_column(self, name: str, role: str = "the style") -> Column:
        """Return the column that matches `name` in any letter case, renamed to `name`.

        `role` is the style key that declares the column, for the error message.
        """
        exact_match = self.columns.get(name)
        matches = [
            column
            for key, column in self.columns.items()
            if normalize_name(key) == normalize_name(name)
        ]
        if exact_match is None and len(matches) > 1:
            raise InputError(f'{self.name} has {len(matches)} columns named "{name}". Keep one.')
        if not matches and len(self.columns) == 1:
            raise InputError(
                f'{self.name} has no column "{name}", and only one column in all. Give a table '
                "whose fields are separated by commas, semicolons, tabs or bars."
            )
        if not matches:
            raise InputError(
                f'{self.name} has no column "{name}", which {role} names. '
                + suggest_choices(name, self.columns)
            )
        return Column(name, (exact_match or matches[0]).labels, (exact_match or matches[0]).codes)

    def replace_column(self, column: Column) -> Table:
        """Return the table with `column` replacing the column of the same name."""
        key = normalize_name(column.name)
        columns = {
            name: replace(column, name=name) if normalize_name(name) == key else old_column
            for name, old_column in self.columns.items()
        }
        return replace(self, columns=columns)

    def format_location(self, row: int) -> str:
        """Return the source name and row number of `row`, as in "logs.csv, row 3"."""
        offset, name = self.sources[self._find_source(row)]
        return f"{name}, row {self.lines[row] - offset}"

    def format_relative_location(self, row: int, mentioned_row: int) -> str:
        """Return the location of `row`, without the source if `mentioned_row` has the same one."""
        if self._find_source(row) != self._find_source(mentioned_row):
            return self.format_location(row)
        return self.format_location(row).rpartition(", ")[2]

    def compute_source_indices(self) -> Ints:
        """Return the index of each row's source."""
        return np.searchsorted([offset for offset, _ in self.sources[1:]], self.lines).astype(
            np.int32
        )

    def _find_source(self, row: int) -> int:
        return bisect(self.sources, self.lines[row] - 1, lo=1, key=lambda source: source[0]) - 1


def read_table(
    logs: Logs,
    expected: Collection[str] = (),
    validate_first_rows: Callable[[Table], None] = lambda _: None,
    encoding: str = "utf-8",
) -> Table:
    """Read `logs` into a table.

    Args:
        expected: column names. In text files and workbooks, the header is the row that contains
            the most of them.
        validate_first_rows: called with the first `_SAMPLE_ROW_COUNT` rows of long logs, so that
            it can raise before the rest is read.
    """
    builder = _TableBuilder(describe_logs(logs), expected)
    for batch in read_batches(logs, expected, encoding):
        if not builder.row_count and len(batch.frame) >= _SAMPLE_ROW_COUNT:
            sample_builder = _TableBuilder(builder.name, expected)
            sample_builder.add_batch(
                replace(
                    batch,
                    frame=batch.frame.head(_SAMPLE_ROW_COUNT),
                    row_numbers=batch.row_numbers[:_SAMPLE_ROW_COUNT],
                )
            )
            validate_first_rows(sample_builder.build_table())
        builder.add_batch(batch)
        if builder.row_count > MAX_ROWS:
            raise InputError(
                f"{builder.name} has over {MAX_ROWS:,} rows. Keep fewer players or sessions."
            )
    table = builder.build_table()
    is_nonempty = np.zeros(len(table), bool)
    for column in table.columns.values():
        is_nonempty |= column.broadcast_to_rows(column.labels != "")
    if not is_nonempty.any():
        raise InputError(f"{table.name} has no rows. Give one row a step, under a header.")
    table = table if is_nonempty.all() else table.select_rows(is_nonempty)
    if FILE_COLUMN in set(map(normalize_name, expected)) - set(map(normalize_name, table.columns)):
        file_column = _encode_labels(
            pl.Series(
                FILE_COLUMN,
                [name for _, name in table.sources],
                pl.Categorical(pl.Categories.random()),
            )
        )
        table.columns[FILE_COLUMN] = file_column[
            table.compute_source_indices()
        ].drop_unused_labels()
    return table


class _TableBuilder:
    """Encodes labels batch by batch, so that the text of a large file is never all in memory."""

    def __init__(self, name: str, expected: Collection[str]) -> None:
        self.name, self.row_count = name, 0
        self._expected_names = set(map(normalize_name, expected))
        self._columns: dict[str, pl.Series] = {}
        self._skipped_names: set[str] = set()
        self._sources: list[tuple[int, str]] = []
        self._names_by_source: dict[str, dict[str, str]] = {}  # normalized to original column names
        self._lines: list[Ints] = []
        self._separator: str | None = None

    def add_batch(self, batch: Batch) -> None:
        """Append `batch`. A column that only some batches have is empty in the others."""
        if not len(batch.frame):
            return
        if not self._sources or self._sources[-1][1] != batch.source:
            self._sources.append((int(self._lines[-1][-1]) if self._lines else 0, batch.source))
        self._lines.append((batch.row_numbers + self._sources[-1][0]).astype(np.int32))
        self._separator = self._separator or batch.separator
        self._names_by_source.setdefault(batch.source, {}).update(
            (normalize_name(name), name) for name in batch.names
        )
        expressions = []
        for name, column in zip(self._match_names(batch), batch.frame, strict=True):
            if name not in self._columns and self._is_skippable(name, column):
                self._skipped_names.add(name)
            if name not in self._skipped_names:
                if name not in self._columns:
                    self._columns[name] = pl.repeat(
                        "", self.row_count, dtype=pl.Categorical(pl.Categories.random()), eager=True
                    )
                dtype = self._columns[name].dtype
                expressions.append(
                    _cast_to_text(pl.nth(batch.frame.get_column_index(column.name)), column.dtype)
                    .cast(dtype)
                    .alias(name)
                )
        batch_columns = {column.name: column for column in batch.frame.select(expressions)}
        for name, column in self._columns.items():
            column.append(
                batch_columns[name]
                if name in batch_columns
                else pl.repeat("", len(batch.frame), dtype=column.dtype, eager=True)
            )
        self.row_count += len(batch.frame)

    def build_table(self) -> Table:
        """Return the rows added so far. An expected column must be in all sources or in none."""
        required_names = self._expected_names & set(map(normalize_name, self._columns))
        for source, names in self._names_by_source.items():
            for key in sorted(required_names - names.keys()):
                raise InputError(
                    f'{source} has no column "{key}", which the other files have. Add the column, '
                    f"or leave the file out. {suggest_choices(key, names.values())}"
                )
        columns = {
            name: _encode_labels(column.alias(name)) for name, column in self._columns.items()
        }
        lines = np.concatenate(self._lines) if self._lines else np.zeros(0, np.int32)
        return Table(self.name, columns, lines, tuple(self._sources), self._separator)

    def _match_names(self, batch: Batch) -> list[str]:
        """Return a distinct name for each column, spelled as in earlier batches."""
        previous_names = {
            normalize_name(name): name for name in (*self._columns, *self._skipped_names)
        }
        names: list[str] = []
        for name in (name.strip() for name in batch.names):
            if name not in self._columns and name not in self._skipped_names:
                name = previous_names.get(normalize_name(name), name)
            if name in names and normalize_name(name) in self._expected_names:
                raise InputError(f'{batch.source} has two columns named "{name}". Keep one.')
            names.append(f"{name} ({len(names) + 1})" if name in names else name)
        return names

    def _is_skippable(self, name: str, column: pl.Series) -> bool:
        """Return whether a column is not expected, and is nested, binary or long free text."""
        if normalize_name(name) in self._expected_names:
            return False
        if column.dtype != pl.String:
            return column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object)
        sample = column.head(_SAMPLE_ROW_COUNT)
        return (
            sample.filter(sample.str.len_chars() > _LONG_TEXT_LENGTH).n_unique()
            > _SAMPLE_ROW_COUNT // 2
        )


def _cast_to_text(column: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Cast `column` to text. Flat lists are joined by "|", and other nested values become JSON."""
    if isinstance(dtype, pl.List | pl.Array) and not dtype.inner.is_nested():
        column = column.cast(pl.List(pl.String)).list.join("|")
    elif dtype.is_nested():
        column = pl.struct(column).struct.json_encode()
    elif dtype == pl.Duration:
        column = column.to_physical()
    elif dtype == pl.Binary:
        column = column.bin.encode("hex")
    return column.cast(pl.String).fill_null("")


def _encode_labels(series: pl.Series) -> Column:
    """Convert a categorical `series` to a column with normalized, sorted labels."""
    unique_values = series.unique()
    # Merge visually identical spellings, by composing accents and replacing no-break spaces.
    text = (
        unique_values.cast(pl.String)
        # The CSV parser does not remove quotes that follow a space.
        .str.replace(r'^ +"([^"]*)"\s*$', "$1")
        .str.strip_chars()
        .str.normalize("NFC")
        .str.replace_all(r"\p{Zs}", " ")
    ).str.replace(f"^'({FORMULA_PATTERN})", "$1")
    physical_codes = unique_values.to_physical().to_numpy()
    code_map = np.zeros(
        physical_codes.max(initial=0) + 1, np.int16 if len(physical_codes) < 2**15 else np.int32
    )
    code_map[physical_codes] = text.rank("dense").to_numpy() - 1
    return Column(series.name, text.unique().sort(), code_map[series.to_physical().to_numpy()])
