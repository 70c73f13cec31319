"""Rows from Parquet and Arrow files, a batch at a time."""

import io
import shutil
from collections.abc import Iterator
from typing import IO, Any

from pymlxc.common.extras import require
from pymlxc.train.data.record import DataError, Record, object_record

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
ARROW_MAGIC = (_PARQUET, _ARROW_FILE, _ARROW_STREAM)
_BATCH_ROWS = 1024


def read_arrow_rows(stream: IO[bytes], name: str, head: bytes) -> Iterator[Record]:
    """Yield the rows of a file that starts with `head`."""
    arrow = require("pyarrow", "data")
    number = 0
    try:
        stream = stream if stream.seekable() else io.BytesIO(stream.read())
        for batch in _batches(arrow, stream, head):
            for start in range(0, len(batch), _BATCH_ROWS):
                for row in _rows(arrow, batch.slice(start, _BATCH_ROWS), name):
                    number += 1
                    yield object_record(row, f"{name}, row {number}")
    except (arrow.ArrowException, OSError) as error:
        raise DataError(f"{name} is damaged or cut short after row {number}: {error}") from None


def _rows(arrow: Any, batch: Any, name: str) -> Iterator[dict[str, Any]]:
    columns = {}
    for key, column in zip(batch.schema.names, batch.columns, strict=True):
        if key in columns:
            raise DataError(f"{name}: the column {key!r} appears twice")
        if arrow.types.is_temporal(column.type):  # Python has no form for pandas' nanoseconds
            column = column.cast("string")
        elif arrow.types.is_float32(column.type):  # or 0.1 would be taught as 0.10000000149011612
            column = column.cast("string").cast("float64")
        try:
            columns[key] = column.to_pylist()
        except (ValueError, OverflowError) as error:
            raise DataError(f"{name}: the column {key!r} cannot be read: {error}") from None
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _batches(arrow: Any, stream: IO[bytes], head: bytes) -> Iterator[Any]:
    """Arrow's threads must hold no Python object: freeing one while Python exits aborts it."""
    ipc = require("pyarrow.ipc", "data")
    if head.startswith(_PARQUET):
        file = require("pyarrow.parquet", "data").ParquetFile(stream, pre_buffer=False)
        yield from file.iter_batches(_BATCH_ROWS, use_threads=False)
    elif head.startswith(_ARROW_FILE):
        file = ipc.open_file(_native(arrow, stream))  # It always reads the footer on a thread.
        yield from map(file.get_batch, range(file.num_record_batches))
    else:
        yield from ipc.open_stream(stream, options=ipc.IpcReadOptions(use_threads=False))


def _native(arrow: Any, stream: IO[bytes]) -> Any:
    """The same file as Arrow opens it, or else a copy of the stream in Arrow's memory."""
    if isinstance(getattr(stream, "raw", None), io.FileIO):
        return arrow.OSFile(f"/dev/fd/{stream.fileno()}")
    copy = arrow.BufferOutputStream()
    shutil.copyfileobj(stream, copy)
    return copy.getvalue()
