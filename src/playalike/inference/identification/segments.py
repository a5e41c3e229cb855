"""Serialization of an archive's segments: JSON, with every column's labels as strings."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from playalike.core.errors import InputError
from playalike.core.labels import normalize_name
from playalike.data.action_log import ActionLog
from playalike.data.table import Column, read_table


def serialize_segment(action_log: ActionLog) -> str:
    """Return canonical JSON with each step's person, episode-start flag and column labels."""
    columns = {
        normalize_name(name): _list_labels(column)
        for name, column in action_log.table.columns.items()
    }
    segment = {
        "person": _list_labels(action_log.player),
        "opens": action_log.is_episode_start.tolist(),
        "columns": columns,
    }
    return json.dumps(segment, sort_keys=True, separators=(",", ":"))


def concatenate_segments(
    archive_name: str, segments: Iterable[tuple[str, str | None, str]], column_names: Sequence[str]
) -> ActionLog:
    """Concatenate the columns `column_names` of `segments` into one query.

    Each segment is (source id, person override or None, JSON text).
    """
    people: list[str] = []
    is_episode_start: list[bool] = []
    columns: dict[str, list[str]] = {name: [] for name in column_names}
    for source, person, text in segments:
        segment = json.loads(text)
        people += segment["person"] if person is None else [person] * len(segment["opens"])
        is_episode_start += segment["opens"]
        for name, labels in columns.items():
            segment_labels = segment["columns"].get(normalize_name(name), [""])
            if "" in segment_labels:
                raise InputError(
                    f'{archive_name}: the source "{source}" lacks labels for "{name}", '
                    "which the style names. Revise that source, or retract it."
                )
            labels += segment_labels
    table = replace(
        read_table(pl.DataFrame(columns)), name=archive_name, sources=((0, archive_name),)
    )
    player = read_table(pl.DataFrame({"person": people})).get_column("person")
    return ActionLog(
        table, player, np.zeros(len(is_episode_start), np.int64), np.array(is_episode_start)
    )


def _list_labels(column: Column) -> list[str]:
    return column.labels.gather(column.codes).to_list()
