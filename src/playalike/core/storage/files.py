"""Atomic, durable replacement of one file under a lock.

A *signature* is a regular expression for a file's first bytes. An existing file is replaced only if
it matches the signature, which shows that playalike wrote it.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from playalike.core.errors import InputError

_SIGNATURE_BYTES = 65_536
_POLL_SECONDS = 0.002


def build_json_signature(second_key: str) -> bytes:
    """Return the signature of a JSON file whose first keys are "format" and `second_key`."""
    return rb'\s*\{\s*"format":\s*\d+,\s*"%b"' % second_key.encode()


def check_writable(directory: Path) -> None:
    """Fail early with `InputError` if `directory` cannot be created or written to."""
    existing_path = next(
        path for path in (directory, *directory.absolute().parents) if path.exists()
    )
    if not existing_path.is_dir() or not os.access(existing_path, os.W_OK):
        raise InputError(f"{existing_path} is not a writable directory. Use a different path.")


def check_replaceable(path: Path, signature: bytes | None) -> None:
    """Raise `InputError` if `path` exists, unless it is empty or matches `signature`.

    If `signature` is None, any existing `path` is rejected.
    """
    if not path.exists():
        return
    if signature is None:
        raise InputError(f"{path} already exists. Remove it, or use a different path.")
    with report_write_errors(path):
        if path.is_file():
            with path.open("rb") as file:
                header = file.read(_SIGNATURE_BYTES)
            if not header or re.match(signature, header, re.DOTALL):
                return
    raise InputError(
        f"{path} already exists and is not an earlier output of this kind, so it is not "
        "replaced. Remove it, or use a different path."
    )


@contextmanager
def replace_file(path: Path, signature: bytes | None) -> Iterator[Path]:
    """Yield a temporary path, whose file then replaces `path`. See `check_replaceable`."""
    check_replaceable(path, signature)
    target = path.resolve()
    temporary = target.with_name(f".{target.name}.playalike-new")
    with report_write_errors(path):
        target.parent.mkdir(parents=True, exist_ok=True)
        with hold_lock(target.with_name(f".{target.name}.playalike-lock")):
            check_replaceable(path, signature)
            try:
                temporary.write_bytes(b"")
                copy_permissions(target, temporary)
                yield temporary
                sync_path(temporary)
                temporary.replace(target)
                sync_path(target.parent)
            finally:
                temporary.unlink(missing_ok=True)


@contextmanager
def hold_lock(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `path`, then delete that file. Process exit releases the lock."""
    while True:
        with path.open("ab") as file:
            lock_file(file.fileno())
            # The previous holder may have deleted the file that this process opened.
            with suppress(FileNotFoundError):
                if os.path.samestat(path.stat(), os.fstat(file.fileno())):
                    descriptor = os.dup(file.fileno())
                    break
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot delete an open file.
            path.unlink()
        os.close(descriptor)


def lock_file(descriptor: int) -> None:
    """Block until `descriptor` is locked exclusively. Closing the file releases it."""
    from filelock import lock_descriptor  # The agent runtime needs only the standard library.

    lock_descriptor(descriptor, poll_interval=_POLL_SECONDS)


def copy_permissions(source: Path, target: Path) -> None:
    """Copy the mode and the group of `source` to `target`, if `source` exists."""
    if source.exists():
        # Setting a group requires membership in it, and Windows has no `os.chown`.
        with suppress(OSError, AttributeError):
            os.chown(target, -1, source.stat().st_gid)
        shutil.copymode(source, target)


def sync_path(path: Path) -> None:
    """Flush a file, or a directory's entries, to the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Re-raise an `OSError` as an `InputError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror or error}.") from None
