"""Documents out of files, and what becomes of a bad record."""

import json
import logging
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from hdtrain.data import formats
from hdtrain.data.formats import Flaw
from hdtrain.data.opening import NOT_TEXT
from hdtrain.errors import UserError

Document = str | list[int]
Item = TypeVar("Item")

BUILTIN = "builtin:python"
MOST_NAMED = 10  # skipped records; the others are only counted

log = logging.getLogger(__name__)


class BadRecord(Exception):
    """What is wrong with a record. The reader adds its file and line."""


@dataclass
class Reader:
    """Stops at the first bad record, or skips and counts them."""

    skip: bool = False
    skip_option: str | None = None  # how the user would ask for `skip`
    on_read: Callable[[int], object] = lambda count: None
    skipped: int = 0
    unfinished_files: int = 0  # of the skipped records, those that took the rest of their file with them

    def read(
        self, path: Path, fields: Sequence[str], parse: Callable[[Any], Item], *, plain_text: bool
    ) -> Iterator[Item]:
        for place, record in formats.records(path, fields, plain_text=plain_text, on_read=self.on_read):
            if isinstance(record, Flaw):
                self._reject(f"{path}, {place}", record)
                continue
            try:
                yield parse(record)
            except BadRecord as error:
                self._reject(f"{path}, {place}", Flaw(str(error)))

    def _reject(self, place: str, flaw: Flaw) -> None:
        if not self.skip:
            remedy = f" To skip bad records, add {self.skip_option}." if self.skip_option else ""
            raise UserError(f"{place}: {flaw.reason}{remedy}")
        self.skipped += 1
        self.unfinished_files += flaw.ends_file
        if flaw.ends_file or self.skipped <= MOST_NAMED:
            log.warning("Skipped %s%s: %s", place, " and the rest of the file" if flaw.ends_file else "", flaw.reason)


@dataclass(frozen=True)
class DocumentParser:
    text_field: str
    vocab: int
    field_option: str = "--text-field "  # how the user would name another field

    @property
    def fields(self) -> tuple[str, ...]:
        return self.text_field, "input_ids"

    def __call__(self, record: Any) -> Document:
        field = self.text_field
        if not isinstance(record, dict):
            raise BadRecord(f'not an object such as {{"{field}": "…"}}.')
        # Ids win over the default field, but not over one that the user named.
        if record.get("input_ids") is not None and (field in ("text", "input_ids") or field not in record):
            return self._ids(record["input_ids"])
        if field not in record:
            raise BadRecord(self._missing(record))
        text = record[field]
        if isinstance(text, bytes):  # some Parquet writers leave text unmarked
            text = text.decode(errors="surrogateescape")
        if not isinstance(text, str):
            raise BadRecord(f'"{field}" is {excerpt(text)}, not text.')
        if len(text) > formats.RECORD_CHARACTERS:
            raise BadRecord(formats.TOO_LARGE)
        if not text.isascii() and NOT_TEXT.search(text):
            raise BadRecord(f'"{field}" holds half of a surrogate pair or an invalid byte, which is not text.')
        return text

    def _ids(self, ids: Any) -> list[int]:
        if not isinstance(ids, list) or any(type(token) is not int for token in ids):
            raise BadRecord('"input_ids" is not a list of whole numbers.')
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.vocab:
                raise BadRecord(f"the id {token} is outside the vocabulary of {self.vocab}.")
        return ids

    def _missing(self, record: dict[str, Any]) -> str:
        missing = f'no "{self.text_field}" field'
        if "messages" in record:
            return f'{missing} (found "messages"); conversations are read by +stage=sft.'
        if texts := [name for name, value in record.items() if isinstance(value, str)]:
            found = max(texts, key=lambda name: len(record[name]))
            return f'{missing} (found "{found}"); set {self.field_option}{found}.'
        return f'{missing} and no "input_ids" (found {excerpt(list(record))}).'


def excerpt(value: Any) -> str:
    text = json.dumps(value, default=str)
    return text if len(text) <= 60 else text[:60] + "…"


def read_documents(path: Path, text_field: str, vocab: int) -> Iterator[Document]:
    """The documents of a file in any format. A bad record is an error."""
    parser = DocumentParser(text_field, vocab)
    return Reader().read(path, parser.fields, parser, plain_text=True)


def jsonl_documents(path: Path, text_field: str, vocab: int) -> Iterator[Document]:
    """The same, but whatever its name, the file is never taken for plain text."""
    parser = DocumentParser(text_field, vocab)
    return Reader().read(path, parser.fields, parser, plain_text=False)


def builtin_files() -> list[Path]:
    """Python's documentation topics, and the top-level modules of its standard library."""
    library = Path(sysconfig.get_path("stdlib"))
    return [library / "pydoc_data" / "topics.py", *sorted(library.glob("[a-z]*.py"))]


def builtin_documents() -> Iterator[Document]:
    from pydoc_data.topics import topics

    yield from dict.fromkeys(topics.values())  # some topics repeat under other names
    for path in builtin_files()[1:]:
        yield from read_documents(path, "text", 0)
