"""Dispatch of logs to a reader by format. Each yields every row of its source, or raises."""

import io
import itertools
import json
import lzma
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from compression.zstd import ZstdError
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from playalike.core.errors import InputError
from playalike.data.readers.batches import MAX_TITLE_ROWS, Batch, score_header
from playalike.data.readers.delimited import read_delimited
from playalike.data.readers.minari import find_minari_data, read_minari
from playalike.data.readers.sources import PathText, Source, list_sources

# A file, a directory or a pattern, or a list of those; a Polars or pandas frame; a Minari dataset.
type Logs = PathText | Sequence[PathText] | pl.DataFrame | pl.LazyFrame | Any

_BATCH_ROWS = 250_000
_FRAME_NAME = "the logs"
_CORRUPT_FILE_ERRORS = (
    pl.exceptions.PolarsError,
    EOFError,
    ValueError,
    RuntimeError,
    zlib.error,
    zipfile.BadZipFile,
    lzma.LZMAError,
    ZstdError,
)


def describe_logs(logs: Logs) -> str:
    """Return the name of `logs` for error messages."""
    if isinstance(logs, list | tuple) and logs:
        return describe_logs(logs[0]) + f" and {len(logs) - 1:,} more" * (len(logs) > 1)
    return str(logs) if isinstance(logs, str | PathLike) else _FRAME_NAME


def read_batches(logs: Logs, expected: Collection[str], encoding: str) -> Iterator[Batch]:
    """Yield the rows of `logs`. The `expected` column names locate a header below a title."""
    paths = [logs] if isinstance(logs, str | PathLike) else logs
    if isinstance(logs, pl.DataFrame | pl.LazyFrame):
        yield from _split_frame(_FRAME_NAME, logs.lazy(), first_row=0)
    elif hasattr(logs, "iloc") and hasattr(logs, "items"):
        frame = pl.DataFrame(
            [_convert_pandas(index, column) for index, (_, column) in enumerate(logs.items())]
        )
        yield Batch(
            _FRAME_NAME, [str(name) for name, _ in logs.items()], frame, np.arange(len(frame))
        )
    elif hasattr(logs, "iterate_episodes"):
        yield from _split_frame(_FRAME_NAME, read_minari(logs).lazy(), first_row=0)
    elif not (
        isinstance(paths, list | tuple)
        and paths
        and all(isinstance(path, str | PathLike) for path in paths)
    ):
        raise InputError(
            f"logs is a {type(logs).__name__}. Give a path, a list of paths or a data frame."
        )
    elif len(paths) == 1 and find_minari_data(Path(paths[0])):
        yield from _split_frame(str(paths[0]), read_minari(paths[0]).lazy(), first_row=0)
    else:
        for source in list_sources(paths):
            yield from _read_source(source, expected, encoding)


def _read_source(source: Source, expected: Collection[str], encoding: str) -> Iterator[Batch]:
    try:
        if source.format == "delimited":
            yield from read_delimited(source, expected, encoding)
        elif source.format == "json":
            yield from _read_json(source, encoding)
        elif source.format == "workbook":
            yield from _read_workbook(source, expected)
        else:
            with source.open_bytes() as file:
                scan = pl.scan_parquet if source.format == "parquet" else pl.scan_ipc
                yield from _split_frame(source.name, scan(source.path or file.read(), glob=False))
    except InputError:
        raise
    except UnicodeError:
        raise InputError(
            f"{source.name} is not {encoding.upper()} text. Save it as UTF-8, or name its encoding "
            'in the style file, as encoding = "utf-16" or "windows-1252" under [file]. `playalike '
            "init` takes --encoding."
        ) from None
    except (OSError, *_CORRUPT_FILE_ERRORS) as error:
        if cause := getattr(error, "strerror", None):
            raise InputError(f"{source.name}: {cause}. Check the path.") from None
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"{source.name} cannot be read as {source.format} data: {cause}. Give a whole file, "
            "with its own suffix."
        ) from None


def _split_frame(name: str, frame: pl.LazyFrame, first_row: int = 1) -> Iterator[Batch]:
    for chunk in frame.collect_batches(chunk_size=_BATCH_ROWS):
        yield Batch(
            name, chunk.columns, chunk, np.arange(first_row, first_row := first_row + len(chunk))
        )


def _read_json(source: Source, encoding: str) -> Iterator[Batch]:
    """Read JSON Lines, or one array of objects."""
    with io.TextIOWrapper(source.open_bytes(), encoding) as text:
        first_line = next(text, "").removeprefix("\ufeff")
        lines = (
            (row_number, line)
            for row_number, line in enumerate(itertools.chain([first_line], text), 1)
            if line.strip()
        )
        for batch in itertools.batched(lines, _BATCH_ROWS, strict=False):
            row_numbers, records = zip(*batch, strict=True)
            if records[0].lstrip().startswith("["):
                document = "".join([*records, *(line for _, line in lines)])
                # Numbers stay text, so that no integer loses precision in a float.
                objects = json.loads(document, parse_int=str, parse_float=str, parse_constant=str)
                row_numbers, records = (
                    tuple(range(1, len(objects) + 1)),
                    tuple(f"{json.dumps(item)}\n" for item in objects),
                )
            yield _parse_json_lines(source.name, row_numbers, records)


def _parse_json_lines(name: str, row_numbers: Sequence[int], lines: Sequence[str]) -> Batch:
    data = "".join(lines).encode()
    try:
        names = pl.scan_ndjson(data, infer_schema_length=None).collect_schema().names()
        frame = pl.read_ndjson(data, schema=dict.fromkeys(names, pl.String))
        if len(frame) == len(row_numbers):
            return Batch(name, names, frame, np.array(row_numbers))
    except pl.exceptions.PolarsError:
        pass
    # Fall back to `json`: Polars reports no line number, and rejects the NaN that Python writes.
    objects = list(map(partial(_parse_object, name), row_numbers, lines, strict=True))
    names = list(dict.fromkeys(key for item in objects for key in item))
    columns = {key: [item.get(key) for item in objects] for key in names}
    texts = {
        key: [
            value if value is None or isinstance(value, str) else json.dumps(value)
            for value in values
        ]
        for key, values in columns.items()
    }
    return Batch(
        name, names, pl.DataFrame(texts, dict.fromkeys(names, pl.String)), np.array(row_numbers)
    )


def _parse_object(name: str, row_number: int, line: str) -> dict[str, Any]:
    try:
        if isinstance(item := json.loads(line), dict):
            return item
        cause = "it is another kind of value"
    except json.JSONDecodeError as error:
        cause = error.msg
    raise InputError(
        f"{name}, row {row_number}: {line.strip()[:60]!r} is not a JSON object ({cause}). Give one "
        "object a line, or one array of objects."
    )


def _read_workbook(source: Source, expected: Collection[str]) -> Iterator[Batch]:
    """Read every sheet whose header contains the most `expected` names."""
    import fastexcel  # Only this format needs it.

    try:
        with source.open_bytes() as file:
            workbook = fastexcel.read_excel(file.read())
        headers = {}
        for sheet in workbook.sheet_names:
            leading_rows = workbook.load_sheet(
                sheet, header_row=None, skip_rows=0, n_rows=MAX_TITLE_ROWS, dtypes="string"
            )
            if rows := leading_rows.to_polars().rows():
                index = max(
                    range(len(rows)),
                    key=lambda index: (*score_header(rows[index], expected), -index),
                )
                headers[sheet] = score_header(rows[index], expected)[0], index, rows[index]
        best_score = max((score for score, *_ in headers.values()), default=0)
        for sheet, (score, index, names) in headers.items():
            if score == best_score:
                frame = workbook.load_sheet(
                    sheet, header_row=None, skip_rows=index + 1, schema_sample_rows=None
                ).to_polars()
                name = source.name + f', sheet "{sheet}"' * (len(headers) > 1)
                yield Batch(
                    name,
                    [field or "" for field in names],
                    _restore_integers(frame),
                    np.arange(len(frame)) + index + 2,
                )
    except fastexcel.FastExcelError as error:
        raise ValueError(str(error)) from None


def _restore_integers(frame: pl.DataFrame) -> pl.DataFrame:
    """Convert float columns to text without ".0", since a workbook stores integers as floats."""
    return frame.with_columns(pl.col(pl.Float64).cast(pl.String).str.strip_suffix(".0"))


def _convert_pandas(index: int, column: Any) -> pl.Series:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return pl.Series(str(index), column.to_numpy(), nan_to_null=True)
    if column.dtype == object:  # Its values may be of mixed types, or lists.
        column = column.map(
            lambda value: str(value.tolist()) if isinstance(value, np.ndarray) else value
        )
    text = column.astype("string").to_numpy(dtype=object, na_value="")
    return pl.Series(str(index), text, dtype=pl.String)
