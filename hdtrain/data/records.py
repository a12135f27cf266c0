"""Documents out of files, as people save them."""

import codecs
import io
import json
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hdtrain.errors import UserError

Document = str | list[int]

BUILTIN = "builtin:python"
JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".py")
SUFFIXES = JSONL_SUFFIXES + TEXT_SUFFIXES
TEXT_DOCUMENT_CHARACTERS = 2**21  # a longer text file becomes several documents, cut at line ends

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = re.compile("[\ud800-\udfff]")


def builtin_files() -> list[Path]:
    """Python's documentation topics, and the top-level modules of its standard library."""
    library = Path(sysconfig.get_path("stdlib"))
    return [library / "pydoc_data" / "topics.py", *sorted(library.glob("[a-z]*.py"))]


def builtin_documents() -> Iterator[Document]:
    from pydoc_data.topics import topics

    yield from dict.fromkeys(topics.values())  # some topics repeat under other names
    for path in builtin_files()[1:]:
        yield from _text_documents(path)


def read_documents(path: Path, text_field: str, vocab: int) -> Iterator[Document]:
    """One for each line of a JSONL file, and one for a file of any other name."""
    if path.name.lower().endswith(JSONL_SUFFIXES):
        return jsonl_documents(path, text_field, vocab)
    return _text_documents(path)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Numbered lines, ending in \\n whatever the file used. U+2028 and its kin do not end a line."""
    number = 0
    try:
        with open(path, "rb") as raw:
            start = raw.peek(4)
            encoding = next((name for mark, name in _MARKS if start.startswith(mark)), "utf-8-sig")
            for number, line in enumerate(io.TextIOWrapper(raw, encoding, errors="surrogateescape"), 1):
                if _NOT_TEXT.search(line) or "\0" in line:
                    raise UserError(f"{path}, line {number}: these bytes are not text. Save the file as UTF-8.")
                yield number, line
    except UnicodeError as error:
        raise UserError(f"{path}, after line {number}: invalid {encoding}. Save the file as UTF-8.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def _text_documents(path: Path) -> Iterator[str]:
    lines: list[str] = []
    size = 0
    for _, line in _lines(path):
        lines.append(line)
        size += len(line)
        if size >= TEXT_DOCUMENT_CHARACTERS:
            yield "".join(lines).strip("\n")
            lines, size = [], 0
    yield "".join(lines).strip("\n")


def jsonl_documents(path: Path, text_field: str, vocab: int) -> Iterator[Document]:
    for number, line in _lines(path):
        line = line.lstrip("\ufeff")  # files joined with cat keep their marks
        if line.strip():
            try:
                yield _document(json.loads(line), text_field, vocab)
            except json.JSONDecodeError as error:
                raise UserError(f"{path}, line {number}: not JSON ({error.msg}, column {error.colno}).") from error
            except ValueError as error:
                raise UserError(f"{path}, line {number}: {error}") from error


def _document(record: Any, text_field: str, vocab: int) -> Document:
    if not isinstance(record, dict):
        raise ValueError(f'not an object such as {{"{text_field}": "…"}}.')
    if "input_ids" in record:
        ids = record["input_ids"]
        if not isinstance(ids, list) or any(type(token) is not int for token in ids):
            raise ValueError('"input_ids" is not a list of whole numbers.')
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < vocab:
                raise ValueError(f"the id {token} is outside the vocabulary of {vocab}.")
        return ids
    if text_field not in record:
        texts = [name for name, value in record.items() if isinstance(value, str)]
        if not texts:
            raise ValueError(f'no "{text_field}" or "input_ids" field.')
        found = max(texts, key=lambda name: len(record[name]))
        raise ValueError(f'no "{text_field}" field (found "{found}"); set data.text_field={found}.')
    text = record[text_field]
    if not isinstance(text, str):
        raise ValueError(f'"{text_field}" is {json.dumps(text)[:40]}, not text.')
    if _NOT_TEXT.search(text):
        raise ValueError(f'"{text_field}" holds half of a surrogate pair, which is not text.')
    return text
