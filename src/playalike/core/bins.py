"""Discretization of continuous columns into labeled bins. Imports only the standard library."""

import math
from bisect import bisect
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from playalike.core.errors import InputError
from playalike.core.labels import normalize_name

type Edges = Mapping[str, Sequence[float]]  # column name -> increasing bin edges


def format_bin_labels(edges: Sequence[float]) -> list[str]:
    """Return the len(edges) + 1 bin labels for increasing `edges`. Bins are closed on the left."""
    edge_texts = [f"{edge:.15g}" for edge in edges]
    inner_labels = (f"from {low} to {high}" for low, high in pairwise(edge_texts))
    return [f"below {edge_texts[0]}", *inner_labels, f"from {edge_texts[-1]} up"]


class Binner:
    """Maps the values of the `columns` that have an entry in `bins` to bin labels."""

    def __init__(self, columns: Sequence[str], bins: Edges) -> None:
        edges_by_key = {normalize_name(name): list(edges) for name, edges in bins.items()}
        self.edges = {
            name: edges_by_key[key]
            for name in columns
            if (key := normalize_name(name)) in edges_by_key
        }
        self._binned_columns = [
            (columns.index(name), name, edges, format_bin_labels(edges))
            for name, edges in self.edges.items()
        ]

    def __call__(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        """Replace each binned column's value by its bin label, unless it already is one."""
        if not self._binned_columns:
            return values
        labels = list(values)
        for index, column, edges, bin_labels in self._binned_columns:
            # Converting through text puts a float32 in the same bin as its value in a log file.
            if (text := str(values[index])) not in bin_labels:
                labels[index] = bin_labels[bisect(edges, _parse_number(column, text))]
        return tuple(labels)


def _parse_number(column: str, text: str) -> float:
    try:
        if not math.isnan(number := float(text)):
            return number
    except ValueError:
        pass
    raise InputError(f"{column} is {text!r}, but it has bins; expected a number or a bin label.")
