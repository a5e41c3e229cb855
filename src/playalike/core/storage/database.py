"""SQLite databases with an application ID, a format version and durable transactions.

A write transaction holds the write lock from its first read, and is synced to disk before it
returns. Writers are therefore serialized, and a crash loses no committed data.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from playalike.core.errors import InputError

type Purpose = Literal["read", "write", "create"]

_TIMEOUT_SECONDS = 60  # for another writer to release the lock


@dataclass(frozen=True)
class Schema:
    """The identity and table definitions of one type of database."""

    description: str  # for error messages, with its article, such as "an archive"
    creation_hint: str  # the remedy to show if the database does not exist
    application_id: bytes  # four bytes, stored as PRAGMA application_id
    format: int  # stored as PRAGMA user_version
    statements: tuple[str, ...]  # the SQL that initializes a new database

    @contextmanager
    def open_transaction(self, path: Path, purpose: Purpose) -> Iterator[sqlite3.Connection]:
        """Yield a connection to `path` in a transaction, which commits unless the block raises."""
        if purpose != "create" and not path.is_file():
            raise self._build_missing_error(path)
        try:
            if purpose == "create":
                path.parent.mkdir(parents=True, exist_ok=True)
            with closing(
                sqlite3.connect(path.absolute(), timeout=_TIMEOUT_SECONDS, isolation_level=None)
            ) as connection:
                connection.execute("PRAGMA synchronous = EXTRA")
                # On macOS, a plain fsync does not flush the drive's cache.
                connection.execute("PRAGMA fullfsync = ON")
                connection.execute("BEGIN" if purpose == "read" else "BEGIN IMMEDIATE")
                self._check_format(path, connection, purpose == "create")
                yield connection
                connection.execute("COMMIT")
        except (sqlite3.Error, OSError) as error:
            raise InputError(
                f"{path} cannot be used as {self.description}: {error}. Nothing was changed. "
                "Check the path, or try again."
            ) from None

    def _check_format(self, path: Path, connection: sqlite3.Connection, may_create: bool) -> None:
        actual_id, version, schema_version = (
            connection.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("application_id", "user_version", "schema_version")
        )
        expected_id = int.from_bytes(self.application_id)
        if actual_id == version == schema_version == 0:
            if not may_create:
                raise self._build_missing_error(path)
            pragmas = (
                f"PRAGMA application_id = {expected_id}",
                f"PRAGMA user_version = {self.format}",
            )
            for statement in (*pragmas, *self.statements):
                connection.execute(statement)
        elif actual_id != expected_id:
            raise InputError(f"{path} is another program's database. Use a different path.")
        elif version != self.format:
            raise InputError(
                f"{path} has format {version}; expected {self.format}. Upgrade playalike."
            )

    def _build_missing_error(self, path: Path) -> InputError:
        return InputError(f"{path} is no {self.description.split()[-1]}. {self.creation_hint}")


def format_current_time() -> str:
    """Return the current UTC time in ISO 8601 format, to the second."""
    return datetime.now(UTC).isoformat(timespec="seconds")
