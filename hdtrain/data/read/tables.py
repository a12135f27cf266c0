"""The rows of Parquet and Arrow files, as the JSON records that they were made from."""

import datetime
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import IO, Any

from hdtrain.data.read.bad_records import INVALID_BYTES, Record, Unreadable
from hdtrain.data.read.opening import Content

BATCH_BYTES = 2**22
_MOST_ROWS = 32  # of a batch: a file's sizes say nothing of its longest rows, or of repeated ones


def table_format(suffix: str, start: bytes) -> str | None:
    if suffix == ".parquet" or start.startswith(b"PAR1\x15"):
        return "Parquet"
    is_arrow = suffix in (".arrow", ".feather") or start.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff"))
    return "Arrow" if is_arrow else None


def table_rows(content: Content, kind: str, fields: Sequence[str]) -> Iterator[Record]:
    if not content.packed:
        yield from _rows(content, content.stream, kind, fields)
        return
    with tempfile.TemporaryFile() as unpacked:  # both are read from their end
        with content.reading():
            shutil.copyfileobj(content.stream, unpacked)
        unpacked.seek(0)
        yield from _rows(content, unpacked, kind, fields)


def _rows(content: Content, stream: IO[bytes], kind: str, fields: Sequence[str]) -> Iterator[Record]:
    import pyarrow

    number = 1
    try:
        for batch in (_parquet_batches if kind == "Parquet" else _arrow_batches)(stream, fields):
            step = max(1, len(batch) * BATCH_BYTES // max(1, batch.nbytes))
            restorers = {field.name: restore for field in batch.schema if (restore := _restorer(field.type, top=True))}
            for first in range(0, len(batch), step):
                for row in _python_rows(batch.slice(first, step), restorers):
                    yield f"row {number}", row
                    number += 1
    except (pyarrow.ArrowException, OSError) as error:
        content.check_source()
        reason = " ".join(str(error).split()).rstrip(".")
        yield f"row {number}", Unreadable(f"not a whole {kind} file ({reason}). Get the file again.", ends_file=True)


def _columns(names: Sequence[str], fields: Sequence[str]) -> list[str]:
    """Without the first of the fields, the one that holds the data, all are read: an error can then name them."""
    wanted = [name for name in names if name in fields]
    return wanted if {fields[0], "input_ids"} & set(wanted) else list(names)


def _parquet_batches(stream: IO[bytes], fields: Sequence[str]) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
    columns = _columns(file.schema_arrow.names, fields)
    for at in range(file.num_row_groups):
        group = file.metadata.row_group(at)
        rows = min(max(1, group.num_rows * BATCH_BYTES // max(1, group.total_byte_size)), _MOST_ROWS)
        yield from file.iter_batches(rows, [at], columns, use_threads=False)


def _arrow_batches(stream: IO[bytes], fields: Sequence[str]) -> Iterator[Any]:
    from pyarrow import ipc

    is_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    reader = ipc.open_file(stream) if is_file else ipc.open_stream(stream)
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
        yield batch.select(_columns(batch.schema.names, fields))


def _python_rows(batch: Any, restorers: dict[str, Callable[[Any], Any]]) -> list[Any]:
    try:
        return [row | {name: restore(row[name]) for name, restore in restorers.items()} for row in batch.to_pylist()]
    except (ValueError, OverflowError) as error:
        if len(batch) > 1:
            return [row for at in range(len(batch)) for row in _python_rows(batch.slice(at, 1), restorers)]
        return [Unreadable(INVALID_BYTES if isinstance(error, UnicodeError) else f"a value cannot be read ({error}).")]


def _restorer(kind: Any, *, top: bool = False) -> Callable[[Any], Any] | None:
    """Undoes what a column's one type did to its values. None if they are as they were.

    Every object got the keys of all the others, as nulls. Whole numbers beside fractions became floats, and text
    that looks like a date became one.
    """
    from pyarrow import types

    restore: Callable[[Any], Any]
    if getattr(kind, "extension_name", None) == "arrow.json":
        restore = json.loads
    elif types.is_struct(kind):
        inner = {field.name: _restorer(field.type) or _same for field in kind}
        restore = lambda value: {key: inner[key](item) for key, item in value.items() if item is not None}  # noqa: E731
    elif types.is_map(kind):
        of_item = _restorer(kind.item_type) or _same
        restore = lambda pairs: {key: of_item(item) for key, item in pairs}  # noqa: E731
    elif types.is_nested(kind) and hasattr(kind, "value_type") and (of_element := _restorer(kind.value_type, top=top)):
        restore = lambda elements: list(map(of_element, elements))  # noqa: E731
    elif not top and (types.is_floating(kind) or types.is_decimal(kind) or types.is_temporal(kind)):
        restore = as_in_json
    elif not top and (types.is_binary(kind) or types.is_large_binary(kind)):
        restore = lambda value: value.decode(errors="surrogateescape")  # noqa: E731
    else:
        return None
    return lambda value: None if value is None else restore(value)


def _same(value: Any) -> Any:
    return value


def as_in_json(value: Any) -> Any:
    if isinstance(value, float | Decimal):
        return int(value) if float(value).is_integer() else float(value)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else value
