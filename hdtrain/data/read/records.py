"""Documents out of files, and what becomes of a bad record."""

import logging
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from hdtrain.data.chat.loss_masks import TOKEN_FIELDS, loss_mask_fields, masked_documents
from hdtrain.data.chat.schemas import conversation_field
from hdtrain.data.read import formats
from hdtrain.data.read.bad_records import RECORD_CHARACTERS, TOO_LARGE, DataWarning, Unreadable
from hdtrain.data.read.opening import NOT_TEXT
from hdtrain.data.read.splits import TEST, VALIDATION, split_named
from hdtrain.data.read.values import BadRecord, excerpt, whole_numbers
from hdtrain.errors import UserError, printable

Document = str | list[int]
Item = TypeVar("Item")

BUILTIN = "builtin:python"
MOST_NAMED = 10  # skipped records; the others are only counted

log = logging.getLogger(__name__)


@dataclass
class Reader:
    """Stops at the first bad record, or skips and counts them."""

    skip: bool = False
    skip_option: str | None = None  # how the user would ask for `skip`
    on_read: Callable[[int], object] = lambda count: None
    skipped: int = 0
    unfinished_files: int = 0  # of the skipped records, those that took the rest of their file with them
    training: bool = False  # leave out the records that say they are held out
    dropped: Counter[str] = field(default_factory=Counter)  # what else the input held, and how often
    place: str = ""  # of the record that was read last

    def read(
        self, path: Path, fields: Sequence[str], parse: Callable[[Any], Item], *, plain_text: bool
    ) -> Iterator[Item]:
        held_out = (VALIDATION, TEST)
        by_split = self.training and split_named(path.name) not in held_out  # such a file was asked for by name
        for place, record in formats.records(path, [*fields, "split"], plain_text=plain_text, on_read=self.on_read):
            self.place = f"{path}, {place}"
            if isinstance(record, Unreadable):
                self._reject(record)
                continue
            if isinstance(record, DataWarning):
                self.count(record, self.place)
                continue
            if by_split and isinstance(record, dict) and (split := split_named(str(record.get("split")))) in held_out:
                self.dropped[f'records left out, as their "split" is {split}'] += 1
                continue
            try:
                yield parse(record)
            except BadRecord as error:
                self._reject(Unreadable(str(error)))
            except RecursionError:
                self._reject(Unreadable("the JSON is nested too deeply."))

    def count(self, warning: DataWarning, place: str, times: int = 1) -> None:
        if not self.dropped[warning.kind]:
            log.warning("%s has %s. %s", printable(place), warning.kind, warning.remedy)
        self.dropped[warning.kind] += times

    def _reject(self, bad: Unreadable) -> None:
        place, reason = printable(self.place), printable(bad.reason)
        if not self.skip:
            remedy = f" To skip bad records, add {self.skip_option}." if self.skip_option else ""
            raise UserError(f"{place}: {reason}{remedy}")
        self.skipped += 1
        self.unfinished_files += bad.ends_file
        if bad.ends_file or self.skipped <= MOST_NAMED:
            log.warning("Skipped %s%s: %s", place, " and the rest of the file" if bad.ends_file else "", reason)


@dataclass(frozen=True)
class DocumentParser:
    text_field: str
    vocab: int
    field_option: str = "--text-field "  # how the user would name another field

    @property
    def fields(self) -> tuple[str, ...]:
        return self.text_field, *TOKEN_FIELDS

    def to_learn(self, record: Any, dropped: Counter[str]) -> list[Document]:
        """Its documents, with its marks obeyed. Pretraining has a loss on every token that it keeps."""
        document = self(record)
        if isinstance(document, str) or all(record.get(name) is None for name in TOKEN_FIELDS[1:]):
            return [document]
        documents = masked_documents(record, document, dropped)
        if not all(learnt[1:].all() for _, learnt in documents):
            masks = " and ".join(map(excerpt, loss_mask_fields(record)))
            raise BadRecord(
                f"{masks} would leave tokens of a document without a loss, "
                "but pretraining learns them all. Give the file to +stage=sft, which obeys that."
            )
        return [ids.tolist() for ids, _ in documents]

    def __call__(self, record: Any) -> Document:
        name = self.text_field
        if not isinstance(record, dict):
            raise BadRecord(f'not an object such as {{"{name}": "…"}}.')
        # Ids win over the default field, but not over one that the user named.
        if record.get("input_ids") not in (None, "") and (name in ("text", "input_ids") or name not in record):
            return checked_ids(record["input_ids"], self.vocab)
        if name not in record:
            raise BadRecord(self._missing(record))
        text = record[name]
        if isinstance(text, bytes):  # some Parquet writers leave text unmarked
            text = text.decode(errors="surrogateescape")
        if not isinstance(text, str):
            raise BadRecord(f'"{name}" is {excerpt(text)}, not text.')
        if len(text) > RECORD_CHARACTERS:
            raise BadRecord(TOO_LARGE)
        if not text.isascii() and NOT_TEXT.search(text):
            raise BadRecord(f'"{name}" holds half of a surrogate pair or an invalid byte, which is not text.')
        return text

    def _missing(self, record: dict[str, Any]) -> str:
        missing = f'no "{self.text_field}" field'
        if "chosen" in record and "rejected" in record:
            return f'{missing} (found "chosen" and "rejected"); preference pairs are read by +stage=dpo.'
        if name := conversation_field(record):
            return f'{missing} (found "{name}"); conversations are read by +stage=sft.'
        if texts := [name for name, value in record.items() if isinstance(value, str)]:
            found = max(texts, key=lambda name: len(record[name]))
            return f'{missing} (found "{found}"); set {self.field_option}{found}.'
        return f'{missing} and no "input_ids" (found {excerpt(list(record))}).'


def checked_ids(value: Any, vocab: int) -> list[int]:
    ids = whole_numbers(value, "input_ids")
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < vocab:
            raise BadRecord(f"the id {token} is outside the vocabulary of {vocab}.")
    return ids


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
