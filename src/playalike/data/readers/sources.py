"""Expansion of log paths into source files, and opening them as byte streams."""

import glob
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from os import PathLike
from pathlib import Path, PurePath
from typing import IO

from playalike.core.errors import InputError
from playalike.core.storage.appending import repair_file

type PathText = str | PathLike[str]

FORMATS = dict.fromkeys((".csv", ".tsv", ".tab"), "delimited")
FORMATS |= dict.fromkeys((".json", ".jsonl", ".ndjson"), "json")
FORMATS |= dict.fromkeys((".parquet", ".pq"), "parquet")
FORMATS |= dict.fromkeys((".feather", ".arrow", ".ipc"), "arrow")
FORMATS |= dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "workbook")
_COMPRESSION_MODULES = {".gz": "gzip", ".zst": "compression.zstd", ".bz2": "bz2", ".xz": "lzma"}


@dataclass(frozen=True)
class Source:
    """One file of logs.

    Attributes:
        name: the name for error messages.
        format: a value of `FORMATS`. Any other suffix is delimited text.
        open_bytes: opens the file as a decompressed binary stream.
        path: the absolute path, or None if the file is compressed or inside an archive.
    """

    name: str
    format: str
    open_bytes: Callable[[], IO[bytes]]
    path: Path | None = None


def list_sources(paths: Sequence[PathText]) -> list[Source]:
    """Return each distinct file in `paths`: files, directories, glob patterns or zip archives."""
    files = {file.resolve(): file for path in paths for file in _expand_path(path)}
    return [source for file in files.values() for source in _describe_file(file)]


def _expand_path(path: PathText) -> list[Path]:
    if Path(path).is_dir():
        files = [file for file in Path(path).iterdir() if file.is_file() and _is_log_name(file)]
        if not files:
            raise InputError(
                f"{path} holds no file whose name ends in one of {', '.join(FORMATS)}. Give the "
                f'files themselves, or a pattern such as "{Path(path, "**/*.csv")}".'
            )
    elif Path(path).exists() or not glob.has_magic(str(path)):
        files = [Path(path)]
    else:
        matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207 - may be absolute
        if not (files := list(filter(Path.is_file, matches))):
            raise InputError(f'No file matches "{path}". Check the pattern.')
    return sorted(files, key=_build_natural_key)


def _describe_file(path: Path) -> Iterator[Source]:
    suffix = path.suffix.lower()
    if suffix == ".zip":
        try:
            archive = zipfile.ZipFile(path)
        except (OSError, zipfile.BadZipFile) as error:
            raise InputError(
                f"{path} cannot be read as a zip archive: {error}. Check the path, or create the "
                "archive again."
            ) from None
        with archive:
            members = [
                member for member in map(PurePath, archive.namelist()) if _is_log_name(member)
            ]
        if not members:
            raise InputError(
                f"{path} holds no file whose name ends in one of {', '.join(FORMATS)}. Add the "
                "logs to the archive with one of those suffixes."
            )
        for member in sorted(members, key=_build_natural_key):
            yield Source(
                f"{path}/{member.as_posix()}",
                _get_format(member),
                partial(_open_member, path, member),
            )
    elif suffix in _COMPRESSION_MODULES:
        opener = import_module(_COMPRESSION_MODULES[suffix]).open
        yield Source(str(path), _get_format(path.with_suffix("")), partial(opener, path))
    else:
        repair_file(path)
        # Polars cannot misinterpret an absolute path as a URL.
        yield Source(str(path), _get_format(path), lambda: path.open("rb"), path.absolute())


def _open_member(path: Path, member: PurePath) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        return archive.open(member.as_posix())


def _get_format(path: PurePath) -> str:
    return FORMATS.get(path.suffix.lower(), "delimited")


def _is_log_name(path: PurePath) -> bool:
    """Return whether `path` has a supported suffix, and is not a hidden or Office lock file."""
    uncompressed_path = (
        path.with_suffix("") if path.suffix.lower() in _COMPRESSION_MODULES else path
    )
    return uncompressed_path.suffix.lower() in (*FORMATS, ".zip") and not path.name.startswith(
        (".", "~$")
    )


def _build_natural_key(path: PurePath) -> list[str]:
    """Return a key that sorts match-9 before match-10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]
