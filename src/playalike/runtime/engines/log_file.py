"""An append-only CSV log, to which concurrent processes write complete episodes under a lock."""

import csv
import io
import time
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import polars as pl

from playalike.core.errors import InputError
from playalike.core.labels import escape_formula
from playalike.core.storage.appending import append_record, open_locked
from playalike.core.storage.files import check_writable, report_write_errors, sync_path
from playalike.data.spaces import LEGAL_COLUMN

type Row = dict[str, Any]

# An fsync takes longer than many episodes, and a killed process loses no data without one.
_SYNC_INTERVAL_SECONDS = 1.0


class LogFile:
    """Appends the episodes of one `player`. `next_episode` is the next unused episode number."""

    def __init__(self, path: Path, player: str) -> None:
        if path.suffix.lower() != ".csv" or path.is_dir():
            raise InputError(f"{path} is not a CSV file path. Pass a file path that ends in .csv.")
        check_writable(path.parent)
        self._path, self._player = path.resolve(), player
        self._header: list[str] = []
        self.next_episode = self._known_size = 0
        self._last_sync_time = -_SYNC_INTERVAL_SECONDS
        self._missing_newline = b""  # b"\n" if the file's last line is unterminated
        if path.exists():
            with open_locked(self._path) as file:
                self._read_new_rows(file)

    def add_episode(self, rows: list[Row]) -> None:
        """Append `rows`, one per step, under the next unused episode number."""
        with open_locked(self._path) as file:
            self._read_new_rows(file)
            columns, buffer = self._match_columns(rows), io.StringIO()
            writer = csv.writer(buffer, lineterminator="\n")
            header = self._header or [
                escape_formula(name) for name in ("player", "episode", "step", *columns)
            ]
            writer.writerows([header] * (not self._header))
            for step, row in enumerate(rows):
                values = (
                    self._player,
                    self.next_episode,
                    step,
                    *(row.get(name, "") for name in columns),
                )
                writer.writerow(
                    [escape_formula(value) if isinstance(value, str) else value for value in values]
                )
            append_record(self._path, file, self._missing_newline + buffer.getvalue().encode())
            self._header, self._known_size, self._missing_newline = header, file.seek(0, 2), b""
            self.next_episode += 1
        if time.monotonic() >= self._last_sync_time + _SYNC_INTERVAL_SECONDS:
            self.sync_file()

    def sync_file(self) -> None:
        """Flush the file and its directory entry to disk."""
        if self._known_size:
            with report_write_errors(self._path):
                sync_path(self._path)
                sync_path(self._path.parent)
            self._last_sync_time = time.monotonic()

    def _match_columns(self, rows: list[Row]) -> list[str]:
        """Validate the columns of `rows`, and return their names in the file's order.

        `LEGAL_COLUMN` is optional in `rows`, and is dropped if the file's header lacks it.
        """
        names_by_escaped = {escape_formula(name): name for name in dict.fromkeys(chain(*rows))}
        file_columns = self._header[3:] if self._header else list(names_by_escaped)
        expected = set(file_columns) - {LEGAL_COLUMN}
        is_recording = self._header[:3] in ([], ["player", "episode", "step"])
        if (
            not is_recording
            or names_by_escaped.keys() - {LEGAL_COLUMN} != expected
            or any(len(row.keys() - {LEGAL_COLUMN}) != len(expected) for row in rows)
        ):
            raise InputError(
                f"{self._path} has the columns {', '.join(self._header or file_columns)}, which "
                "differ from this episode's. Record to another file, with the same columns at "
                "every step."
            )
        return [names_by_escaped.get(name, name) for name in file_columns]

    def _read_new_rows(self, file: BinaryIO) -> None:
        """Update the header and `next_episode` from the rows that other writers have appended."""
        if (size := file.seek(0, 2)) == self._known_size:
            return
        if size < self._known_size:  # The file was truncated or replaced.
            self._header, self._known_size, self._missing_newline = [], 0, b""
            if not size:
                return
        file.seek(self._known_size)
        try:
            # The file may exceed memory, so the first scan streams it. Later increments are small.
            source = file.read() if self._header else self._path
            rows = pl.scan_csv(
                source,
                has_header=not self._header,
                new_columns=self._header or None,
                infer_schema=False,
                glob=False,
            )
            last_episode = rows.select(pl.col("episode").cast(pl.Int64).max()).collect().item()
            self._header = rows.collect_schema().names()
        except pl.exceptions.PolarsError:
            raise InputError(
                f'{self._path} is not a recording; expected a CSV file with an integer "episode" '
                "column. Record to another file."
            ) from None
        file.seek(size - 1)
        self._known_size, self._missing_newline = size, b"" if file.read(1) == b"\n" else b"\n"
        self.next_episode = max(self.next_episode, 0 if last_episode is None else last_episode + 1)
