"""Selection, chronological sorting and integer encoding of the rows that a style declares.

N is the number of rows.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import polars as pl

from playalike.core.arrays import Ints, Mask, factorize_columns, find_first_indices
from playalike.core.errors import InputError, suggest_choices
from playalike.core.labels import Labels, normalize_name
from playalike.data import fields
from playalike.data.step_order import mark_missing_steps, read_step_column
from playalike.data.style import Style
from playalike.data.table import Column, Logs, Table, read_table


def filter_names(*names: str | None) -> tuple[str, ...]:
    """Return the `names` that are not None."""
    return tuple(name for name in names if name is not None)


def get_label_column(table: Table, style: Style, name: str) -> Column:
    """Return the column `name`, validated by `fields.validate_labels`."""
    return fields.validate_labels(
        table, table.get_column(name), _is_listed(name, style.checks.case_sensitive)
    )


def read_styled_table(logs: Logs, style: Style) -> Table:
    """Read and prepare `logs`. Fail early if the first rows have a continuous state column."""

    def validate_first_rows(first_rows: Table) -> None:
        unbinned_names = set(map(normalize_name, style.columns.state)) - set(
            map(normalize_name, style.bins)
        )
        for name, column in first_rows.columns.items():
            if normalize_name(name) in unbinned_names and not style.where:
                _check_not_continuous(first_rows, "state", column)

    return prepare_table(
        read_table(logs, style.get_declared_columns(), validate_first_rows, style.file.encoding),
        style,
    )


def prepare_table(table: Table, style: Style) -> Table:
    """Merge equivalent label spellings, and disambiguate episode labels that files share."""
    roles, contract = style.columns, style.style
    label_columns = [
        *filter_names(roles.player, roles.team, roles.group, roles.episode),
        *roles.state,
        *roles.action,
        *contract.situation,
        *contract.intent,
    ]
    for key, column in table.columns.items():
        if _is_listed(key, label_columns) and not _is_listed(
            key, [*style.bins, *style.checks.case_sensitive]
        ):
            table = table.replace_column(fields.merge_spellings(column))
    episode_key_columns = [
        name
        for name in filter_names(roles.group, roles.player, roles.episode)
        if _is_listed(name, table.columns)
    ]
    if len(table.sources) == 1 or roles.episode not in episode_key_columns:
        return table
    source, episode = (
        table.compute_source_indices(),
        factorize_columns(*(table.get_column(name).codes for name in episode_key_columns)),
    )
    # Episodes span files only if there is a step column and no (episode, step) is in two files.
    row_key = (
        factorize_columns(episode, table.get_column(roles.step, "columns.step").codes)
        if roles.step
        else episode
    )
    if factorize_columns(row_key, source).max() == row_key.max():
        return table
    column = table.get_column(roles.episode)
    codes = factorize_columns(source, column.codes)
    first_rows = find_first_indices(codes)
    labels = (
        pl.Series([name for _, name in table.sources]).gather(source[first_rows])
        + ": "
        + column.labels.gather(column.codes[first_rows])
    )
    labels = labels.set(column.labels.gather(column.codes[first_rows]) == "", "")
    return table.replace_column(Column(column.name, labels, codes))


def sort_rows(table: Table, style: Style) -> tuple[Table, Ints, Mask]:
    """Select the rows that match [where], sort them by episode and step, and apply [bins].

    Returns:
        The sorted table, its (N,) episode codes, and an (N,) mask of the rows whose next step is
        missing from the logs or is excluded by [where].
    """
    roles, is_selected = style.columns, mark_selected_rows(table, style)
    scope_columns = filter_names(roles.group, roles.player)
    episode = factorize_columns(
        *(table.get_column(name).codes for name in (*scope_columns, roles.episode))
    )
    step = read_step_column(table, roles.step, is_selected)
    sort_keys = (
        pl.DataFrame({"episode": episode, "step": step})
        .filter(np.isfinite(step))
        .with_columns(row=np.flatnonzero(np.isfinite(step)))
    )
    order = sort_keys.sort("episode", "step", maintain_order=True)["row"].to_numpy()
    table, episode, step, is_selected = (
        table.select_rows(order),
        episode[order],
        step[order],
        is_selected[order],
    )
    is_interrupted = mark_missing_steps(table, style, episode, step)
    if not is_selected.all():
        tick = np.cumsum(np.diff(step, prepend=0) != 0)[is_selected]
        is_interrupted = is_interrupted[is_selected] | (np.diff(tick, append=0) > 1)
        table, episode, step = (
            table.select_rows(is_selected),
            episode[is_selected],
            step[is_selected],
        )
    for name, edges in style.bins.items():
        column = table.get_column(name, "bins")
        values = fields.read_numbers(table, column)
        table = table.replace_column(fields.bin_values(column.name, values, edges))
        table = replace(table, measurements=table.measurements | {name: values.astype(np.float32)})
    for name in scope_columns:
        get_label_column(table, style, name)
    fields.validate_labels(table, table.get_column(roles.episode), case_sensitive=True)
    for name in (*roles.action, *scope_columns, roles.episode):
        if not _is_listed(name, style.checks.not_missing):
            fields.check_not_missing(table, table.get_column(name))
    if (is_repeated := (np.diff(episode) == 0) & (np.diff(step) == 0)).any():
        row = int(np.argmax(is_repeated))
        raise InputError(
            f"{table.format_location(row + 1)}: step "
            f"{table.get_column(roles.step or '').get_label(row)} of episode "
            f'"{table.get_column(roles.episode).get_label(row)}" is repeated from '
            f"{table.format_relative_location(row, row + 1)}. Remove one of the two, or give each "
            "episode of a player its own label."
        )
    return table, episode, is_interrupted


def encode_columns(
    table: Table, style: Style, role: str, names: tuple[str, ...], max_count: int
) -> tuple[Ints, Labels, Ints]:
    """Encode the K distinct combinations of the columns `names` as integers.

    `role` is "state", "action" or "player", and K may not exceed `max_count`.

    Returns:
        The (N,) code of each row, the K combinations, and their (columns, K) label codes.
    """
    columns = [get_label_column(table, style, name) for name in names]
    for column in columns if role != "player" else []:
        _check_not_continuous(table, role, column)
    codes = factorize_columns(np.zeros(len(table), np.int8), *(column.codes for column in columns))
    if codes.max() >= max_count:
        largest_column = max(columns, key=lambda column: len(column.labels))
        raise InputError(
            f"{table.name} has {codes.max() + 1:,} {role}s, and the limit is {max_count:,}. Bin "
            f"{largest_column.name}, which has {len(largest_column.labels):,} values, or leave "
            "it out."
        )
    first_rows = find_first_indices(codes)
    label_codes = np.array([column.codes[first_rows] for column in columns])
    label_texts = [column.labels.gather(column.codes[first_rows]).to_list() for column in columns]
    return codes, Labels(names, tuple(zip(*label_texts, strict=True)) or ((),)), label_codes


def _check_not_continuous(table: Table, role: str, column: Column) -> None:
    if fields.is_continuous(column):
        raise InputError(
            f"{table.name}: the {role} column {column.name} is continuous. Bin it, as in "
            f"{column.name} = [0.5, 1.5] under [bins] in the style file, or leave it out."
        )


def mark_selected_rows(table: Table, style: Style) -> Mask:
    """Return an (N,) mask of the rows that match [where]."""
    is_selected = np.ones(len(table), bool)
    for name, expected_labels in style.where.items():
        column = table.get_column(name)
        is_selected &= fields.mark_matching_rows(column, expected_labels)
        if not is_selected.any():
            raise InputError(
                f"[where] keeps no row of {table.name} once {name} is "
                f"{' or '.join(expected_labels)}. "
                + suggest_choices("".join(expected_labels[:1]), column.labels.head(10_000))
            )
    return is_selected


def _is_listed(name: str, names: Iterable[str]) -> bool:
    return normalize_name(name) in map(normalize_name, names)
