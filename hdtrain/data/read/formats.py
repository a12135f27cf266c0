"""The records of a file in any format, each with its place, in bounded memory."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import json_stream
from json_stream.base import StreamingJSONList

from hdtrain.data.read.bad_records import INVALID_BYTES, RECORD_CHARACTERS, TOO_LARGE, BrokenFile, Record, Unreadable
from hdtrain.data.read.csv_rows import csv_rows
from hdtrain.data.read.opening import Content, Lines, Pieces, content_suffix, has_invalid_bytes, opened, whole_lines
from hdtrain.data.read.tables import table_format, table_rows
from hdtrain.errors import require

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".feather")
CSV_SUFFIXES = (".csv", ".tsv")
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".py")
SUFFIXES = RECORD_SUFFIXES + CSV_SUFFIXES + TEXT_SUFFIXES
_NOT_READ = (".xlsx", ".zip", ".tar", ".tgz", ".pdf", ".npy")

TEXT_DOCUMENT_CHARACTERS = 2**21  # a longer text file becomes several documents, cut at line ends
_BLANK = " \t\n\ufeff"  # files joined with cat keep their byte-order marks

LARGE_FILE_POINTER = re.compile(r"version https://\S+\r?\n(ext-.*\n)*oid sha256:|[./]*(\.git)?/annex/objects/\S+\s*\Z")
_POINTER = "the file only points to its content. Fetch that with `git lfs pull` or `git annex get`."
_TABLE = re.compile(r'\A\s*\{\s*"[^"]*"\s*:\s*\{\s*"\d+"\s*:|\A\s*\{(?s:.*?)"data"\s*:\s*\[\s*\{')
_LARGE_TABLE = (
    f"holds a whole table as one JSON object, which is read up to {RECORD_CHARACTERS:,} characters. Save it as JSONL "
    '(in pandas: to_json(orient="records", lines=True)), as a JSON array or as Parquet.'
)


def records(
    path: Path, fields: Sequence[str], *, plain_text: bool, on_read: Callable[[int], object]
) -> Iterator[Record]:
    """`fields` are those worth reading. Plain text, where allowed, comes as a record with the first of them."""
    suffix = content_suffix(path)
    require(suffix not in _NOT_READ, f"{path}: {suffix} files cannot be read. Convert it to JSONL or Parquet.")
    try:
        with opened(path, on_read) as content:
            if LARGE_FILE_POINTER.match(content.first_text):
                raise BrokenFile(1, _POINTER)
            if kind := table_format(suffix, content.start):
                yield from table_rows(content, kind, fields)
            elif suffix in CSV_SUFFIXES:
                yield from csv_rows(whole_lines(content.pieces()), fields, tabs=suffix == ".tsv")
            else:
                yield from _text_or_json(content, fields, plain_text)
    except BrokenFile as broken:
        yield f"line {broken.line}", Unreadable(broken.reason, ends_file=True)


def _text_or_json(content: Content, fields: Sequence[str], plain_text: bool) -> Iterator[Record]:
    head, pieces = _first_filled(content.pieces())
    if plain_text and not _is_json(content_suffix(content.path), head, (fields[0], "input_ids")):
        yield from _text(whole_lines(pieces), fields[0])
        return
    spans_lines = head.startswith("[") or head == "{"
    values = _json_values(pieces) if spans_lines else _json_lines(whole_lines(pieces))
    for at, (place, value) in enumerate(values):
        if at == 0 and isinstance(value, Unreadable) and value.reason == TOO_LARGE:
            require(not _TABLE.search(content.first_text), f"{content.path} {_LARGE_TABLE}")
        yield from ((place, row) for row in _rows_within(value, fields))


def _rows_within(value: Any, fields: Sequence[str]) -> list[Any]:
    """One object may be a whole table: by columns, as pandas writes by default, or as {"data": […]}."""
    if not isinstance(value, dict) or not value:
        return [value]
    if all(isinstance(column, dict) and column and all(map(str.isdecimal, column)) for column in value.values()):
        return [{name: column.get(row) for name, column in value.items()} for row in next(iter(value.values()))]
    if isinstance(rows := value.get("data"), list) and rows and value.keys().isdisjoint(fields):
        return rows if isinstance(rows[0], dict) and not rows[0].keys().isdisjoint(fields) else [value]
    return [value]


def _first_filled(pieces: Pieces) -> tuple[str, Pieces]:
    """The first line that is not blank, and the pieces from the start again."""
    seen, head = [], ""
    for number, piece in pieces:
        seen.append((number, piece))
        if (head := piece.strip(_BLANK)) or len(seen) > 1000:
            break
    return head, chain(seen, pieces)


def _is_json(suffix: str, head: str, fields: Sequence[str]) -> bool:
    if suffix in TEXT_SUFFIXES:
        return head.startswith(("{", "[{")) and any(f'"{field}":' in head for field in fields)
    return suffix in RECORD_SUFFIXES or bool(re.match(r'\[?\s*\{\s*"|[\[{]+$', head))


def _text(lines: Lines, field: str) -> Iterator[Record]:
    kept: list[str] = []
    number = size = 0
    for number, line in lines:
        if isinstance(line, Unreadable):
            yield f"line {number}", line
            continue
        kept.append(line)
        size += len(line)
        if size >= TEXT_DOCUMENT_CHARACTERS:
            yield f"line {number}", {field: "".join(kept).strip("\n")}
            kept, size = [], 0
    if kept:
        yield f"line {number}", {field: "".join(kept).strip("\n")}


def _json_lines(lines: Lines) -> Iterator[Record]:
    for number, line in lines:
        if isinstance(line, Unreadable):
            yield f"line {number}", line
        elif text := line.strip(_BLANK):
            try:
                value = json.loads(text)
            except json.JSONDecodeError as error:
                value = Unreadable(f"not JSON ({error.msg.removesuffix(' at')} at column {error.colno}).")
            except (ValueError, RecursionError):
                value = Unreadable("the JSON is nested too deeply, or has a number of thousands of digits.")
            yield f"line {number}", value


def _json_values(pieces: Pieces) -> Iterator[Record]:
    """The elements of arrays, or objects that span lines. After a flaw no next record can be found.

    Not by ijson: it refuses Python's NaN, and turns half a surrogate pair into other text.
    """
    line, size = 1, 0
    cause: BaseException | None = None  # the parser keeps only the message of what `text` raises

    def text() -> Iterator[str]:
        nonlocal line, size, cause
        try:
            for line, piece in pieces:
                size += len(piece)
                if size > RECORD_CHARACTERS or has_invalid_bytes(piece):
                    raise BrokenFile(line, TOO_LARGE if size > RECORD_CHARACTERS else INVALID_BYTES)
                yield piece
        except BaseException as error:
            cause = error
            raise

    try:
        for top in json_stream.load_many(text()):
            for value in top if isinstance(top, StreamingJSONList) else [top]:
                size = 0
                yield f"line {line}", json_stream.to_standard_types(value)
    except (ValueError, OSError) as error:
        if isinstance(cause, BrokenFile):
            yield f"line {cause.line}", Unreadable(cause.reason, ends_file=True)
        elif cause or isinstance(error, OSError):
            raise cause or error from None
        else:
            yield f"line {line}", Unreadable(f"not JSON ({error}).", ends_file=True)
