"""The reader of CSV and TSV files. It skips only blank lines and lines above the header."""

import codecs
import csv
import io
import itertools
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import polars as pl

from playalike.core.errors import InputError
from playalike.data.readers.batches import MAX_TITLE_ROWS, Batch, score_header
from playalike.data.readers.sources import Source

_SEPARATORS = ",;\t|"
_BLOCK_BYTES = 8 << 20


def read_delimited(source: Source, expected: Collection[str], encoding: str) -> Iterator[Batch]:
    """Yield the rows below the header, which is the line with the most `expected` names."""
    import pyarrow as pa  # Only this format needs it.
    import pyarrow.csv

    with io.TextIOWrapper(source.open_bytes(), encoding, newline="") as text:
        lines = list(itertools.islice(text, MAX_TITLE_ROWS))
    if not lines:
        return
    lines[0] = lines[0].removeprefix("\ufeff")
    if "\0\0" in lines[0] or lines[0].count("\0") > len(lines[0]) / 4:
        raise UnicodeError("it has null bytes, as UTF-16 text does")
    header_index, separator = max(
        itertools.product(range(len(lines)), _SEPARATORS),
        key=lambda candidate: (
            *score_header(_split_line(lines[candidate[0]], candidate[1]), expected),
            -candidate[0],
        ),
    )
    header_reader = csv.reader(lines[header_index:], delimiter=separator, skipinitialspace=True)
    names, row_count = next(header_reader, []), header_index + header_reader.line_num
    if row_count == len(lines) or not names:
        return
    blank_rows: list[Any] = []
    malformed_rows: list[Any] = []

    def handle_malformed_row(row: Any) -> str:
        is_blank = not row.text.replace(separator, "").strip(" \t\xa0\x1a")
        (blank_rows if is_blank else malformed_rows).append(row)
        return "skip" if is_blank else "error"

    column_keys = [str(index) for index in range(len(names))]
    try:
        with source.open_bytes() as file:
            reader = pyarrow.csv.open_csv(
                file,
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    block_size=_BLOCK_BYTES,
                    skip_rows=row_count,
                    column_names=column_keys,
                    encoding=codecs.lookup(encoding).name,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=separator,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=handle_malformed_row,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(column_keys, pa.string())),
            )
            for block in reader:
                frame, skipped_numbers = (
                    pl.DataFrame(block),
                    [row.number for row in blank_rows if row.number > row_count],
                )
                row_numbers = np.arange(
                    row_count + 1, row_count + 1 + len(frame) + len(skipped_numbers)
                )
                row_numbers = np.setdiff1d(row_numbers, skipped_numbers, assume_unique=True)[
                    : len(frame)
                ]
                row_count = int(row_numbers[-1]) if len(row_numbers) else row_count
                batch = Batch(source.name, names, frame, row_numbers, separator)
                _check_quotes(batch, separator)
                yield batch
    except pa.ArrowInvalid as error:
        if malformed_rows:
            raise InputError(_describe_malformed_row(source.name, malformed_rows[0])) from None
        if "UTF8" in str(error):
            raise UnicodeError(str(error)) from None
        if "straddl" in str(error):
            raise InputError(
                f"{source.name}: after row {row_count:,}, a quote opens a value and none closes "
                "it. Remove that quote."
            ) from None
        raise


def _split_line(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _check_quotes(batch: Batch, separator: str) -> None:
    """Raise `InputError` for a multiline value that contains as many separators as a full row.

    An unmatched quote opens such a value and the next quote closes it, so the rows between them
    would be lost.
    """
    for name, column in zip(batch.names, batch.frame, strict=True):
        rows = column.str.contains_any(["\n", "\r"]).arg_true()
        separator_counts = column.gather(rows).str.count_matches(separator, literal=True)
        if len(rows := rows.filter(separator_counts >= max(1, len(batch.names) - 1))):
            raise InputError(
                f'{batch.source}, row {batch.row_numbers[rows[0]]}: the value of "{name}" starts '
                "with a quote that its line does not close, so it takes in the rows after it. "
                "Remove that quote or, if it is part of the value, double it and put quotes around "
                "the value."
            )


def _describe_malformed_row(source: str, row: Any) -> str:
    remedy = "Complete the row, or remove it."
    if "\n" in row.text.strip():
        remedy = "A quote in it is not closed on its line. Remove that quote."
    elif row.actual_columns > row.expected_columns:
        remedy = "Put quotes around values that hold the separator, with no space before them."
    comparison = "more" if row.actual_columns > row.expected_columns else "fewer"
    return (
        f"{source}, row {row.number}: {row.text[:60]!r} has {comparison} fields than its header "
        f"({row.actual_columns}, not {row.expected_columns}). {remedy}"
    )
