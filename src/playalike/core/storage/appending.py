"""Atomic appends of records to a file that several processes share.

A write-ahead journal next to the file holds the pending record and its offset. After a crash, it
distinguishes a torn (partially written) record from the user's text, so that it can be truncated.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from playalike.core.storage.files import lock_file, report_write_errors

_OFFSET_BYTES = 8


@contextmanager
def open_locked(path: Path) -> Iterator[BinaryIO]:
    """Open and lock `path` for reading and appending, and truncate any torn record."""
    with report_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b", buffering=0) as file:
            lock_file(file.fileno())
            _truncate_torn_record(path, file)
            yield file


def append_record(path: Path, file: BinaryIO, record: bytes) -> None:
    """Append `record` atomically to `file`, which must come from `open_locked(path)`."""
    _get_journal_path(path).write_bytes(file.seek(0, 2).to_bytes(_OFFSET_BYTES) + record)
    try:
        bytes_written = 0
        while bytes_written < len(record):
            bytes_written += file.write(record[bytes_written:])
    finally:
        _truncate_torn_record(path, file)


def repair_file(path: Path) -> None:
    """Truncate any torn record that a crash left in `path`. Call this before reading it."""
    if _get_journal_path(path).exists() and path.exists():
        with open_locked(path):
            pass


def _get_journal_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.playalike-journal")


def _truncate_torn_record(path: Path, file: BinaryIO) -> None:
    with suppress(FileNotFoundError):
        journal = _get_journal_path(path).read_bytes()
        offset, record = int.from_bytes(journal[:_OFFSET_BYTES]), journal[_OFFSET_BYTES:]
        if offset < file.seek(0, 2) < offset + len(record):
            file.seek(offset)
            if record.startswith(file.read()):
                file.truncate(offset)
        _get_journal_path(path).unlink()
