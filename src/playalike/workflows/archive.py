"""The `playalike archive` workflows: persistent, revisable evidence for identification."""

import unicodedata
from contextlib import suppress
from os import PathLike
from pathlib import Path

from pydantic import ValidationError

from playalike.core.errors import InputError
from playalike.core.progress import Progress, ignore_progress
from playalike.data.action_log import read_query
from playalike.data.style import StyleLike, read_style
from playalike.data.table import Logs
from playalike.inference.identification import segments
from playalike.inference.identification.calibration import Calibration
from playalike.inference.identification.results import Identification
from playalike.inference.identification.store import Change, open_store
from playalike.workflows.identify import run_identification


class Archive:
    """Segments of logged steps by unknown people, each under a source id, in one SQLite file.

    A change is durable when its method returns, and several processes may write concurrently.
    `person` labels all steps of a segment, and overrides its player column.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)

    def add(self, source: str, play: Logs, style: StyleLike, person: str | None = None) -> Change:
        """Add the steps in `play` under the new id `source`, and create the file if needed."""
        source, person = (
            _validate_label("source", source),
            person and _validate_label("person", person),
        )
        segment = _read_segment(play, style)
        with open_store(self.path, "create") as store:
            if store.list_changes(source):
                raise InputError(
                    f'{self.path} already has a source "{source}". Revise it to correct or '
                    "restore it, or use a unique id for new steps."
                )
            return store.record_change("add", source, person or None, store.store_segment(*segment))

    def revise(
        self,
        source: str,
        play: Logs | None = None,
        style: StyleLike | None = None,
        person: str | None = None,
    ) -> Change:
        """Replace a source's steps, its `person`, or both. This restores a retracted source."""
        source, person = (
            _validate_label("source", source),
            person and _validate_label("person", person),
        )
        segment = None if play is None else _read_segment(play, style)
        with open_store(self.path, "write") as store:
            latest_change = store.find_latest_change(source)
            if segment is None and person is None and latest_change.action != "retract":
                raise InputError(f'Nothing would change in "{source}". Pass play or person.')
            digest = latest_change.digest if segment is None else store.store_segment(*segment)
            return store.record_change(
                "revise", source, latest_change.person if person is None else person or None, digest
            )

    def retract(self, source: str) -> Change:
        """Exclude `source` from `who`. Its rows stay in the file, so `revise` can restore it."""
        with open_store(self.path, "write") as store:
            latest_change = store.find_latest_change(_validate_label("source", source))
            if latest_change.action == "retract":
                return latest_change
            return store.record_change(
                "retract", latest_change.source, latest_change.person, latest_change.digest
            )

    def history(self, source: str | None = None) -> list[Change]:
        """Return the changes to `source`, or to all sources if it is None, oldest first."""
        with open_store(self.path, "read") as store:
            return store.list_changes(
                source and store.find_latest_change(_validate_label("source", source)).source
            )

    def who(
        self,
        logs: Logs,
        style: StyleLike,
        *,
        nobody: float | None = None,
        out: str | PathLike[str] | None = None,
        progress: Progress = ignore_progress,
    ) -> Identification:
        """Identify the people in the unretracted sources. The arguments are those of `identify`.

        The calibration is cached in the archive, and refitted when the catalog's digest changes.
        """
        style, cached_calibration = read_style(style), None
        with open_store(self.path, "read") as store:
            active_segments = [
                (change.source, change.person, store.load_segment(change))
                for change in store.list_active_changes()
            ]
            with suppress(ValidationError):
                cached_calibration = Calibration.model_validate_json(store.load_calibration() or "")
        if not active_segments:
            raise InputError(f"Every source of {self.path} is retracted. Add one, or restore one.")
        query = segments.concatenate_segments(
            str(self.path), active_segments, style.columns.state + style.columns.action
        )
        identification = run_identification(
            logs, style, query, nobody, out, progress, cached_calibration
        )
        if identification.calibration is not cached_calibration:
            # The cache is optional, so a read-only archive still returns the result.
            with suppress(InputError), open_store(self.path, "write") as store:
                store.store_calibration(identification.calibration.model_dump_json())
        return identification

    def __repr__(self) -> str:
        return f"Archive({str(self.path)!r})"


def _read_segment(play: Logs, style: StyleLike | None) -> tuple[str, int]:
    """Return the serialized segment for `play`, and its step count."""
    if style is None:
        raise InputError(
            "style is None, but play requires a style to define its columns. Pass one."
        )
    action_log = read_query(play, read_style(style))
    return segments.serialize_segment(action_log), len(action_log)


def _validate_label(name: str, value: object) -> str:
    label = unicodedata.normalize("NFC", str(value).strip())
    if not isinstance(value, str | int) or not label or not label.isprintable():
        raise InputError(f"{name} is {value!r}; expected a non-empty, printable name.")
    return label
