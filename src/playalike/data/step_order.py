"""Parsing of the step column, which orders an episode's rows, and detection of missing rows.

N is the number of rows.
"""

import numpy as np
import polars as pl

from playalike.core.arrays import (
    Floats,
    Ints,
    Mask,
    divide_or_zero,
    factorize_columns,
    sum_by_index,
)
from playalike.core.errors import InputError
from playalike.data import fields
from playalike.data.style import Style
from playalike.data.table import Table

# The column is a row counter if at least the first fraction of its increments equal one stride.
# Below the second fraction (the first, if the stride is not 1), it is a clock, whose gaps are not
# missing rows. In between, or if an action predicts the gaps, `checks.step_gaps` is required.
_MIN_COUNTER_FRACTION, _MAX_CLOCK_FRACTION = 0.8, 0.25
_MIN_ACTION_COUNT, _MAX_ACTION_GAP_RATE = 10, 0.9
_CLOCK_TIME_PATTERN = r"^(?:(\d+):)?(\d+):(\d\d(?:[.,]\d+)?)$"
_DATE_FORMATS = ("%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d %B %Y", "%d-%B-%Y", "%B %d %Y")
_TIME_FORMATS = (
    " %H:%M:%S%.f",
    " %H:%M:%S%.f%#z",
    " %H:%M:%S%.f UTC",
    " %H:%M",
    " %I:%M:%S%.f %p",
    " %I:%M %p",
    "",
)


def read_step_column(table: Table, name: str | None, is_required: Mask | bool = True) -> Floats:
    """Return an (N,) sort key from the step or time column `name`, or the line if it is None.

    Only the rows in the mask `is_required` must be valid. Times, and ranks that replace large
    integers, are scaled by pi, so that `mark_missing_steps` does not treat them as a row counter.
    """
    if name is None:
        return table.lines.astype(np.float64)
    column = table.get_column(name)
    text, is_used = (
        column.labels,
        sum_by_index(column.codes, np.broadcast_to(is_required, len(table)), len(column.labels))
        > 0,
    )
    is_invalid_label = is_used  # under the time format that parses the most labels
    for parser in (_parse_integers, _parse_clock_times, _parse_timestamps):
        values = parser(
            text.set(pl.Series(~is_used), None) if parser is _parse_timestamps else text
        )
        if values is None:
            raise InputError(
                f'{table.name}: {column.name} has dates such as "{text[0]}", which may start with '
                "the day or with the month, and that changes their order. Write the year first."
            )
        is_unparsed = is_used & values.is_null().to_numpy()
        if not is_unparsed.any():
            offsets = pl.select(pl.lit(values) - pl.lit(values).min()).to_series().cast(pl.Float64)
            # Above 2**53, float64 merges adjacent integers, such as nanoseconds since 1970.
            is_exact = parser is not _parse_timestamps and (offsets.max() or 0) < 2**53  # type: ignore[operator]
            return column.broadcast_to_rows(
                offsets if is_exact else values.rank("dense").cast(pl.Float64) * np.pi
            )
        if (
            parser is _parse_integers
            and fields.parse_numbers(text).filter(is_used).null_count() == 0
        ):
            break
        if parser is not _parse_integers and is_unparsed.sum() < is_invalid_label.sum():
            is_invalid_label = is_unparsed
    expected = "a number or a time such as 2024-05-17 20:45:03.5"
    # Report a row that is neither a number nor a time before any row that is a valid time.
    fields.read_numbers(table, column, is_required & is_invalid_label[column.codes], expected)
    return fields.read_numbers(table, column, is_required, expected)


def mark_missing_steps(table: Table, style: Style, episode: Ints, step: Floats) -> Mask:
    """Return an (N,) mask of the rows whose next step is not in the logs.

    Args:
        table: sorted by `episode`, and then by `step`.
        episode: (N,) episode codes, which differ between the players of a shared episode.
        step: (N,) sort keys from `read_step_column`.
    """
    roles, gap_mode = style.columns, style.checks.step_gaps
    has_next_row, difference = np.append(np.diff(episode) == 0, False), np.append(np.diff(step), 0)
    if (
        not roles.step
        or gap_mode == "join"
        or not (has_next_row.any() and (step == step.round()).all())
    ):
        return np.zeros(len(step), bool)
    if np.ptp(difference[has_next_row]) == 0:
        return np.zeros(len(step), bool)
    # In a shared episode, other players' rows fill the gaps.
    shared_episode = factorize_columns(
        *(table.get_column(name).codes for name in (roles.group, roles.episode) if name)
    )
    tick = factorize_columns(
        shared_episode, factorize_columns((step - step.min()).astype(np.int64))
    )
    tick_difference = (
        np.append(np.diff(tick), 1) if tick.max() + 1 == len(tick) else np.ones(len(tick))
    )
    strides, counts = np.unique(
        divide_or_zero(difference, tick_difference)[has_next_row], return_counts=True
    )
    stride = strides[counts >= counts.max() / 4][0]
    is_gap = has_next_row & (difference >= (tick_difference + 1) * stride)
    stride_fraction = counts[strides == stride][0] / counts.sum()
    if gap_mode == "cut" or not is_gap.any():
        return is_gap
    if stride_fraction < (_MAX_CLOCK_FRACTION if stride == 1 else _MIN_COUNTER_FRACTION):
        return np.zeros(len(step), bool)
    action = factorize_columns(*(table.get_column(name).codes for name in roles.action))
    action_counts = sum_by_index(action, has_next_row)
    is_multistep_action = (action_counts >= _MIN_ACTION_COUNT) & (
        sum_by_index(action, is_gap) > _MAX_ACTION_GAP_RATE * action_counts
    )
    if stride_fraction >= _MIN_COUNTER_FRACTION and not is_multistep_action.any():
        return is_gap
    row, column = int(np.argmax(is_gap)), table.get_column(roles.step)
    raise InputError(
        f"{table.format_location(row)}: {column.name} goes from {column.get_label(row)} to "
        f"{column.get_label(row + 1)}, and {is_gap.sum():,} steps are like it. If rows are missing "
        'there, add step_gaps = "cut" under [checks]. If the column is a clock, and each row '
        'follows the one before, add step_gaps = "join".'
    )


def _parse_integers(text: pl.Series) -> pl.Series:
    return text.cast(pl.Int128, strict=False)


def _parse_clock_times(text: pl.Series) -> pl.Series:
    """Parse [hours:]minutes:seconds, and return the total seconds multiplied by pi."""
    hours, minutes, seconds = (
        fields.parse_numbers(text.str.extract(_CLOCK_TIME_PATTERN, group)) for group in (1, 2, 3)
    )
    return (3600 * hours.fill_null(0) + 60 * minutes + seconds) * np.pi


def _parse_timestamps(text: pl.Series) -> pl.Series | None:
    """Return nanoseconds since 1970, or None if day-first and month-first orders conflict."""
    text = (
        text.str.replace_all(r"(\d)[/.](\d\d?)[/.](\d)", "${1}-${2}-${3}")
        .str.replace(r"(\d)T(\d)", "${1} ${2}")
        .str.replace_all(",", "")
        .str.replace(r"Z$", "+00:00")
    )
    candidates = []
    for date_format in _DATE_FORMATS:
        if text.str.to_date(date_format, strict=False, exact=False).is_not_null().any():
            times = [
                text.str.to_datetime(
                    date_format + time_format, time_unit="ns", time_zone="UTC", strict=False
                )
                for time_format in _TIME_FORMATS
            ]
            candidates.append(pl.select(pl.coalesce(times)).to_series().to_physical())
    candidates.sort(key=pl.Series.null_count)
    best_candidate, *other_candidates = candidates or [
        pl.repeat(None, len(text), dtype=pl.Int64, eager=True)
    ]
    is_ambiguous = any(
        other.null_count() == best_candidate.null_count()
        and not other.rank().equals(best_candidate.rank())
        for other in other_candidates
    )
    return (
        None
        if is_ambiguous and best_candidate.null_count() == text.null_count()
        else best_candidate
    )
