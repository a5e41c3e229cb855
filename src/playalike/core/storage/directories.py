"""Atomic replacement of several files in a directory. Other files are left unchanged.

New files are written to a staging subdirectory, whose rename is the commit point. They are then
moved to their targets one at a time. After a crash, the next reader or writer completes the moves.
"""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from playalike.core.errors import InputError
from playalike.core.storage.files import (
    build_json_signature,
    check_replaceable,
    check_writable,
    copy_permissions,
    hold_lock,
    report_write_errors,
    sync_path,
)

_LOCK_NAME, _STAGING_NAME, _COMMITTED_NAME = (
    ".playalike-lock",
    ".playalike-staging",
    ".playalike-committed",
)
REPORT_SIGNATURE = rb"<!doctype html>.*--ink: #1c2321"


@dataclass(frozen=True)
class DirectoryKind:
    """The files and subdirectories that one type of output writes.

    Attributes:
        signatures: per file name, a regular expression for its first bytes. The first file is the
            marker: if it is absent, no non-empty file is replaced.
        subdirectories: the names of the subdirectories that hold further output files.
    """

    signatures: Mapping[str, bytes]
    subdirectories: tuple[str, ...] = ()

    @property
    def marker(self) -> str:
        """The name of the file that identifies the directory as this kind of output."""
        return next(iter(self.signatures))

    @classmethod
    def describe_report(cls, name: str, second_key: str) -> DirectoryKind:
        """Return the kind with report.html and the JSON file `name`. See `build_json_signature`."""
        return cls({name: build_json_signature(second_key), "report.html": REPORT_SIGNATURE})


def check_directory(directory: Path, kind: DirectoryKind) -> None:
    """Fail early if `directory` is not writable, or `kind` would overwrite unrelated files."""
    check_writable(directory)
    read_directory(directory, kind, lambda: _check_ownership(directory, kind))


@contextmanager
def update_directory(directory: Path, kind: DirectoryKind) -> Iterator[Path]:
    """Yield an empty staging directory, whose files then atomically replace those of `directory`.

    The block runs under the lock, so its reads of `directory` are consistent.
    """
    check_writable(directory)
    staging = directory / _STAGING_NAME
    with report_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        with hold_lock(directory / _LOCK_NAME):
            _finish_commit(directory)
            _check_ownership(directory, kind)
            shutil.rmtree(staging, ignore_errors=True)
            try:
                staging.mkdir(0o700)
                yield staging
                for path in [*staging.rglob("*"), staging]:
                    if path.is_file():
                        copy_permissions(directory / path.relative_to(staging), path)
                    sync_path(path)
                copy_permissions(directory, staging)
                staging.rename(directory / _COMMITTED_NAME)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
            sync_path(directory)
            _finish_commit(directory)


def write_files(directory: Path, kind: DirectoryKind, texts: Mapping[str, str]) -> None:
    """Atomically write `texts`, a mapping from file name to content, to `directory`."""
    with update_directory(directory, kind) as staging:
        for name, text in texts.items():
            (staging / name).write_text(text, encoding="utf-8", newline="")


def read_directory[Result](
    directory: Path, kind: DirectoryKind, read: Callable[[], Result]
) -> Result:
    """Return `read()`, retrying until no commit overlaps the call.

    The lock is acquired only to complete a pending commit.
    """
    while True:
        if (directory / _COMMITTED_NAME).exists():
            with report_write_errors(directory), hold_lock(directory / _LOCK_NAME):
                _finish_commit(directory)
        version = _get_version(directory, kind)
        try:
            result = read()
        except InputError:
            if _get_version(directory, kind) == version and not version[0]:
                raise
        else:
            if _get_version(directory, kind) == version and not version[0]:
                return result


def _get_version(directory: Path, kind: DirectoryKind) -> tuple[bool, list[tuple[int, int]]]:
    """Return whether a commit is pending, and the inode and mtime of each file of `kind`."""
    paths = [directory / name for name in kind.signatures]
    versions = [
        (status.st_ino, status.st_mtime_ns) for status in map(Path.stat, filter(Path.exists, paths))
    ]
    return (directory / _COMMITTED_NAME).exists(), versions


def _check_ownership(directory: Path, kind: DirectoryKind) -> None:
    has_marker = (directory / kind.marker).exists()
    for name, signature in kind.signatures.items():
        check_replaceable(directory / name, signature if has_marker else rb"(?!)")
    for path in (directory / name for name in kind.subdirectories):
        if not (path.is_dir() and (has_marker or not any(path.iterdir()))):
            check_replaceable(path, None)


def _finish_commit(directory: Path) -> None:
    committed = directory / _COMMITTED_NAME
    if not committed.exists():
        return
    parents: set[Path] = set()
    for path in sorted(filter(Path.is_file, committed.rglob("*"))):
        target = directory / path.relative_to(committed)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)
        parents.update(directory / parent for parent in path.relative_to(committed).parents)
    for parent in parents:
        sync_path(parent)
    shutil.rmtree(committed)
