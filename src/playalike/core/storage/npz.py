"""Versioned archives of named arrays in NumPy's .npz format, without pickles."""

import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from playalike.core.errors import InputError
from playalike.core.storage.files import replace_file


class _StoredArrays(dict[str, Any]):
    path: Path

    def __missing__(self, name: str) -> None:
        raise InputError(f'{self.path} has no array "{name}". Pass a file that this class saved.')


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    """Write `arrays` atomically to `path`, without appending a suffix.

    An existing file is replaced only if its first two arrays have the same names.
    """
    first_pattern, second_pattern = (re.escape(f"{name}.npy".encode()) for name in list(arrays)[:2])
    signature = rb"PK\x03\x04.{26}%b.*?PK\x03\x04.{26}%b" % (first_pattern, second_pattern)
    with replace_file(path, signature) as temporary, temporary.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def read_arrays(path: Path, latest_format: int) -> dict[str, Any]:
    """Load all arrays from `path`. Looking up a missing key in the result raises `InputError`."""
    try:
        with path.open("rb") as file:
            arrays = _StoredArrays(np.lib.npyio.NpzFile(file))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} cannot be read: {error}. Pass a file that `save` wrote."
        ) from None
    arrays.path = path
    if arrays["format"] > latest_format:
        raise InputError(
            f"{path} has format {arrays['format']}; expected at most {latest_format}. "
            "Upgrade playalike."
        )
    return arrays
