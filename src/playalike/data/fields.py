"""Parsing of a column as labels, numbers or flags. An error names the first invalid row."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from playalike.core.arrays import Floats, Mask
from playalike.core.bins import format_bin_labels
from playalike.core.errors import InputError
from playalike.core.labels import CANONICAL_NUMERAL_PATTERN, canonicalize_label, compute_lenient_key
from playalike.core.limits import MAX_NON_INTEGER_LABELS
from playalike.data.privacy import DIGEST_PREFIX, compute_label_digest
from playalike.data.table import Column, Table

_TRUE_LABELS, _FALSE_LABELS = (
    ["true", "t", "yes", "y", "1", "1.0", "1,0"],
    ["false", "f", "no", "n", "0", "0.0", "0,0", ""],
)
# How R, pandas, SQL and spreadsheets write a missing value.
_MISSING_LABELS = [
    "NA",
    "N/A",
    "n/a",
    "<NA>",
    "NaN",
    "nan",
    "NULL",
    "null",
    "#N/A",
    "#NA",
    "#VALUE!",
    "#REF!",
    "#DIV/0!",
]
_THOUSANDS_PATTERN = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"


def read_numbers(
    table: Table, column: Column, is_required: Mask | bool = True, expected: str = "a number"
) -> Floats:
    """Return one number per row, parsed with a decimal point or a decimal comma.

    Args:
        is_required: a mask of the rows whose value must be finite.
        expected: the description of a valid value, for the error message.
    """
    text = _normalize_numerals(column.labels)
    parsed_labels = parse_numbers(text)
    values = column.broadcast_to_rows(parsed_labels)
    if (is_invalid := is_required & ~np.isfinite(values)).any():
        row = int(np.argmax(is_invalid))
        raise InputError(
            f"{_describe_field(table, column, row)} which is not {expected}. Fill one in, or "
            "remove the row."
        )
    has_comma, has_point = (
        text.str.contains(mark, literal=True) & parsed_labels.is_not_null() for mark in ",."
    )
    may_be_grouped = text.str.contains(_THOUSANDS_PATTERN)
    if has_comma.any() and has_point.any():
        point_example = text.filter(has_point)[0]
        _reject_labels(
            table,
            column,
            has_comma,
            f'and elsewhere "{point_example}", so a comma or a point may mark thousands. Write '
            "all with one decimal mark.",
        )
    # Where semicolons separate the fields, the decimal mark is usually the comma.
    is_point_grouping = table.separator == ";" or column.labels.str.contains(r"\d\.\d{3}\.\d").any()
    mark, has_mark = ("point", has_point) if is_point_grouping else ("comma", has_comma)
    if (may_be_grouped | ~has_mark).all() and (mark == "comma" or not has_mark.all()):
        _reject_labels(
            table,
            column,
            has_mark,
            f"and its {mark} could mark decimals or thousands. Write it without a {mark}, or with "
            "more decimals.",
        )
    return values


def merge_spellings(column: Column) -> Column:
    """Merge labels that denote one integer, such as 1, 1.0 and true, into the shortest of them."""
    canonical_labels = _canonicalize_labels(column.labels)
    # 1.1 and 1.10 may be distinct labels, so they are left for `validate_labels` to report.
    canonical_labels = canonical_labels.zip_with(
        canonical_labels.str.contains(r"^-?\d+$"), column.labels
    )
    if not canonical_labels.is_duplicated().any():
        return column
    shortest_label = (
        pl.col("label").sort_by(pl.col("label").str.len_chars(), "label").first().over("identity")
    )
    labels = (
        pl.DataFrame({"label": column.labels, "identity": canonical_labels})
        .select(shortest_label)
        .to_series()
    )
    codes = (labels.rank("dense") - 1).to_numpy().astype(column.codes.dtype)
    return Column(column.name, labels.unique().sort(), codes[column.codes])


def check_not_missing(table: Table, column: Column) -> None:
    """Raise `InputError` for a label that usually denotes a missing value, such as "NA"."""
    _reject_labels(
        table,
        column,
        column.labels.is_in(_MISSING_LABELS),
        "which usually means that the value is missing. Fill it in or remove the row or, if it is "
        f'a label, add not_missing = ["{column.name}"] under [checks] in the style file.',
    )


def bin_values(name: str, values: Floats, edges: Sequence[float]) -> Column:
    """Return a column with the bin label of each of `values`. A bin includes its lower edge."""
    bin_labels = pl.Series(format_bin_labels(edges))
    codes = bin_labels.arg_sort().arg_sort().to_numpy()[np.digitize(values, edges)]
    return Column(name, bin_labels.sort(), codes.astype(np.int16)).drop_unused_labels()


def read_flags(table: Table, column: Column) -> Mask:
    """Parse each row as a Boolean: true or false, yes or no, 1 or 0. An empty field is false."""
    text = column.labels.str.to_lowercase()
    _reject_labels(
        table,
        column,
        ~text.is_in(_TRUE_LABELS + _FALSE_LABELS),
        "which is no flag. Write true or false.",
    )
    return column.broadcast_to_rows(text.is_in(_TRUE_LABELS))


def validate_labels(table: Table, column: Column, case_sensitive: bool) -> Column:
    """Return `column` if no label is empty and, unless `case_sensitive`, none has two spellings."""
    _reject_labels(
        table,
        column,
        column.labels == "",
        'but needs a label. Give one, such as "none", or remove the row.',
    )
    folded_labels = _canonicalize_labels(column.labels).str.normalize("NFKC").str.to_lowercase()
    folded_labels = folded_labels.str.replace_all(r"\x1b\[[0-9;]*m|\x00", "").str.replace(
        r"(\p{L})\.$", "$1"
    )
    # Single letters often differ by case on purpose, as chess pieces do.
    has_variant = folded_labels.is_duplicated() & (folded_labels.str.len_chars() > 1)
    if has_variant.any() and not case_sensitive:
        first_spelling, second_spelling = column.labels.filter(
            folded_labels == folded_labels.filter(has_variant)[0]
        )[:2]
        _reject_labels(
            table,
            column,
            column.labels == first_spelling,
            f'and elsewhere "{second_spelling}". Spell them alike or, if they do differ, '
            f'add case_sensitive = ["{column.name}"] under [checks] in the style file.',
        )
    return column


def is_continuous(column: Column) -> bool:
    """Return whether `column` is continuous: it has too many non-integer labels."""
    values = parse_numbers(column.labels)
    return bool((values != values.round()).sum() > MAX_NON_INTEGER_LABELS)


def mark_matching_rows(column: Column, expected: tuple[str, ...]) -> Mask:
    """Return a mask of the rows that match an `expected` label or digest, in canonical form."""
    canonical_labels = _canonicalize_labels(column.labels)
    is_selected = pl.repeat(False, len(canonical_labels), eager=True)
    for label in expected:
        if label.startswith(DIGEST_PREFIX):
            is_selected |= pl.Series(map(compute_label_digest, canonical_labels)) == label
        elif label.lower() in ("true", "false"):
            is_selected |= canonical_labels.str.to_lowercase().is_in(
                _TRUE_LABELS if label.lower() == "true" else _FALSE_LABELS
            )
        elif (is_same := canonical_labels == canonicalize_label(label)).any():
            is_selected |= is_same
        else:
            is_selected |= pl.Series(
                map(compute_lenient_key, canonical_labels)
            ) == compute_lenient_key(canonicalize_label(label))
    return column.broadcast_to_rows(is_selected)


def parse_numbers(text: pl.Series) -> pl.Series:
    """Parse `text` as floats, with null for each label that is not a number."""
    return text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)


def _normalize_numerals(text: pl.Series) -> pl.Series:
    """Rewrite accounting negatives, such as (5) and 5-, and remove unambiguous digit grouping."""
    is_unparsed = text.cast(pl.Float64, strict=False).is_null()
    if not is_unparsed.any():
        return text
    unparsed = text.filter(is_unparsed).str.normalize("NFKC").str.replace("−", "-", literal=True)
    unparsed = unparsed.str.replace(r"^\((\d.*)\)$", "-$1").str.replace(r"^(\d.*)-$", "-$1")
    for separator, mark, min_groups in ((",", r"\.", 2), (r"\.", ",", 2), ("[ ']", "[.,]", 1)):
        group = rf"({separator}\d{{3}})"
        is_grouped = unparsed.str.contains(
            rf"^[+-]?[1-9]\d{{0,2}}({group}+{mark}\d+|{group}{{{min_groups},}})$"
        )
        unparsed = unparsed.str.replace_all(separator, "").zip_with(is_grouped, unparsed)
    return text.clone().scatter(is_unparsed.arg_true(), unparsed)


def _canonicalize_labels(text: pl.Series) -> pl.Series:
    """Apply `canonicalize_label`, only to the numerals and Booleans that it may change."""
    may_change = text.str.contains(
        r"(?i)^([+\-−]?[\d.][\d.e+-]*|true|false)$"
    ) & ~text.str.contains(CANONICAL_NUMERAL_PATTERN)
    if not may_change.any():
        return text
    return text.clone().scatter(
        may_change.arg_true(), list(map(canonicalize_label, text.filter(may_change)))
    )


def _reject_labels(
    table: Table, column: Column, is_invalid_label: pl.Series, message_suffix: str
) -> None:
    """Raise `InputError` at the first row whose label is marked in `is_invalid_label`."""
    if (
        is_invalid_label.any()
        and (is_invalid_row := column.broadcast_to_rows(is_invalid_label)).any()
    ):
        raise InputError(
            f"{_describe_field(table, column, int(np.argmax(is_invalid_row)))} {message_suffix}"
        )


def _describe_field(table: Table, column: Column, row: int) -> str:
    """Return the start of an error message: the location, column name and value of `row`."""
    label = column.get_label(row)
    value_text = f'"{label[:60]}"' if label else "empty"
    return f"{table.format_location(row)}: {column.name} is {value_text},"
