"""An index from source ids to event positions."""

import numpy as np
from numpy.typing import ArrayLike

from playalike.core.errors import InputError

type SourceId = int | str


class SourceIndex:
    """Maps ids to positions.

    The initial ids are binary-searched in a sorted array, which takes a sixth of the memory of a
    dictionary. Ids that are appended later are kept in a dictionary.
    """

    def __init__(self, ids: ArrayLike | None, event_count: int) -> None:
        initial_ids = np.arange(event_count) if ids is None else np.asarray(ids)
        if initial_ids.dtype == object and all(
            isinstance(source, str) for source in initial_ids.flat
        ):
            initial_ids = initial_ids.astype(str)
        self._id_types = (str,) if initial_ids.dtype.kind == "U" else (int, np.integer)
        # NumPy would silently convert a mix of integers and strings to strings.
        has_mixed_types = isinstance(ids, list | tuple) and not all(
            isinstance(source, self._id_types) for source in ids
        )
        if (
            initial_ids.shape != (event_count,)
            or has_mixed_types
            or (event_count and initial_ids.dtype.kind not in "iuU")
        ):
            raise InputError(
                f"sources has shape {initial_ids.shape}; expected one id for each of the "
                f"{event_count:,} events, either all integers or all strings."
            )
        self._positions = np.argsort(initial_ids, kind="stable")
        self._sorted_ids = initial_ids[self._positions]
        self._appended_positions: dict[SourceId, int] = {}
        if (is_duplicate := self._sorted_ids[1:] == self._sorted_ids[:-1]).any():
            raise _build_duplicate_error(self._sorted_ids[np.argmax(is_duplicate)].item())

    def __len__(self) -> int:
        return len(self._sorted_ids) + len(self._appended_positions)

    def add_source(self, source: SourceId) -> None:
        """Assign the unused id `source` to the next position."""
        if self._search_position(source) is not None:
            raise _build_duplicate_error(source)
        self._appended_positions[source] = len(self)

    def find_position(self, source: SourceId) -> int:
        """Return the position of the event with the id `source`, which must exist."""
        if (position := self._search_position(source)) is None:
            raise InputError(f"No event has the source {source!r}. Append it first.")
        return position

    def _search_position(self, source: SourceId) -> int | None:
        if not isinstance(source, int | np.integer | str):
            raise InputError(f"source is {source!r}; expected an integer or a string.")
        if isinstance(source, self._id_types):
            index = int(self._sorted_ids.searchsorted(source))
            if index < len(self._sorted_ids) and self._sorted_ids[index] == source:
                return int(self._positions[index])
        return self._appended_positions.get(source)


def _build_duplicate_error(source: SourceId) -> InputError:
    return InputError(
        f"The source {source!r} already has an event. Call revise to correct that event, or "
        "use a unique id for a new one."
    )
