"""The batch type that every format reader yields, and header detection."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import polars as pl

from playalike.core.arrays import Ints
from playalike.core.labels import normalize_name

# The number of leading rows that are searched for the header.
MAX_TITLE_ROWS = 50


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of one source.

    Attributes:
        source: the name of the file, or of its sheet.
        names: the column names of `frame`, as spelled in the source. They may repeat.
        frame: values of any type.
        row_numbers: each row's number in the source, for error messages.
        separator: the field separator of delimited text, or None for other formats.
    """

    source: str
    names: Sequence[str]
    frame: pl.DataFrame
    row_numbers: Ints
    separator: str | None = None


def score_header(fields: Sequence[str | None], expected: Collection[str]) -> tuple[int, int]:
    """Return the number of `expected` names in `fields`, and of distinct fields with a letter."""
    names = {normalize_name(field or "") for field in fields} - {""}
    return len(names & set(map(normalize_name, expected))), sum(
        any(map(str.isalpha, name)) for name in names
    )
