"""The archive's SQLite storage: an append-only journal of changes.

A *segment* is a serialized sequence of steps. Segments are stored by digest in the table
`stretches`, and the table `compiled` caches the last calibration.
"""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from playalike.core.errors import InputError, suggest_choices
from playalike.core.storage.database import Purpose, Schema, format_current_time

FORMAT = 1
_TABLES = (
    "CREATE TABLE stretches (digest TEXT PRIMARY KEY, steps INTEGER NOT NULL, play TEXT NOT NULL)",
    """CREATE TABLE changes (
        number INTEGER PRIMARY KEY,
        time TEXT NOT NULL,
        action TEXT NOT NULL CHECK (action IN ('add', 'revise', 'retract')),
        source TEXT NOT NULL,
        person TEXT,
        digest TEXT NOT NULL REFERENCES stretches
    )""",
    "CREATE INDEX changes_of_source ON changes (source, number)",
    "CREATE INDEX changes_of_stretch ON changes (digest)",
    "CREATE TABLE compiled (slot INTEGER PRIMARY KEY CHECK (slot = 1), calibration TEXT NOT NULL)",
)
_SCHEMA = Schema("an archive", "`playalike archive add` starts one.", b"plar", FORMAT, _TABLES)
_SELECT_CHANGES = """
    SELECT number, time, action, source, person, digest, steps
    FROM changes AS this JOIN stretches USING (digest)
"""
_IS_ACTIVE = """
    action != 'retract' AND number = (SELECT max(number) FROM changes WHERE source = this.source)
"""

Action = Literal["add", "revise", "retract"]


@dataclass(frozen=True)
class Change:
    """One entry of an archive's history. `person`, if set, overrides the rows' player column."""

    number: int
    time: str
    action: Action
    source: str
    person: str | None
    digest: str
    steps: int


class Store:
    """The operations on an archive within one transaction."""

    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self._path, self._execute = path, database.execute

    def list_changes(self, source: str | None = None) -> list[Change]:
        """Return the changes to `source`, or to all sources if it is None, oldest first."""
        if source is None:
            return self._select_changes("ORDER BY number")
        return self._select_changes("WHERE source = ? ORDER BY number", source)

    def find_latest_change(self, source: str) -> Change:
        """Return the latest change to `source`, or raise `InputError` if it does not exist."""
        if not (changes := self.list_changes(source)):
            hint = suggest_choices(source, {change.source: None for change in self.list_changes()})
            raise InputError(f'{self._path} has no source "{source}". {hint}')
        return changes[-1]

    def list_active_changes(self) -> list[Change]:
        """Return the latest change to each unretracted source, in the order of their addition."""
        first_change_query = "SELECT min(number) FROM changes WHERE source = this.source"
        return self._select_changes(f"WHERE {_IS_ACTIVE} ORDER BY ({first_change_query})")

    def store_segment(self, segment: str, step_count: int) -> str:
        """Store a serialized `segment` unless it is already stored, and return its digest."""
        digest = _compute_digest(segment)
        self._execute(
            "INSERT OR IGNORE INTO stretches VALUES (?, ?, ?)", (digest, step_count, segment)
        )
        return digest

    def load_segment(self, change: Change) -> str:
        """Return the serialized segment that `change` refers to, after verifying its digest."""
        [segment] = self._execute(
            "SELECT play FROM stretches WHERE digest = ?", [change.digest]
        ).fetchone()
        if _compute_digest(segment) != change.digest:
            raise InputError(
                f'{self._path}: the source "{change.source}" no longer matches its digest. '
                "Restore the archive, or retract that source."
            )
        return segment

    def record_change(self, action: Action, source: str, person: str | None, digest: str) -> Change:
        """Append a change. Two active sources must not have the same `digest`."""
        duplicates = self._select_changes(
            f"WHERE digest = ? AND source != ? AND {_IS_ACTIVE}", digest, source
        )
        if duplicates and action != "retract":
            raise InputError(
                f'{self._path} already has the same steps as the source "{duplicates[0].source}", '
                "so they would count twice. Revise that source, or retract it first."
            )
        values = (format_current_time(), action, source, person, digest)
        self._execute("INSERT INTO changes VALUES (NULL, ?, ?, ?, ?, ?)", values)
        return self.find_latest_change(source)

    def load_calibration(self) -> str | None:
        """Return the JSON of the cached calibration, or None if there is none."""
        return self._execute("SELECT max(calibration) FROM compiled").fetchone()[0]

    def store_calibration(self, calibration: str) -> None:
        """Replace the cached calibration with the JSON text `calibration`."""
        self._execute("INSERT OR REPLACE INTO compiled VALUES (1, ?)", [calibration])

    def _select_changes(self, clause: str, *values: str) -> list[Change]:
        return [Change(*row) for row in self._execute(_SELECT_CHANGES + clause, values)]


@contextmanager
def open_store(path: Path, purpose: Purpose) -> Iterator[Store]:
    """Open an archive in a transaction, which is rolled back if the block raises."""
    with _SCHEMA.open_transaction(path, purpose) as database:
        yield Store(path, database)


def _compute_digest(segment: str) -> str:
    return hashlib.sha256(segment.encode()).hexdigest()
