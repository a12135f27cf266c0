"""Tokenising files into an indexed corpus: streaming, on several threads, in the order of the input."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from tqdm import tqdm

from hdtrain.data.indexed.foreign_ids import IdsBesideText
from hdtrain.data.indexed.writer import Metadata, Tokens, writing
from hdtrain.data.read.data_warnings import TextChecks
from hdtrain.data.read.listing import some_of
from hdtrain.data.read.records import Document, DocumentParser, Item, Reader, builtin_documents
from hdtrain.data.tokenizer import Tokenizer
from hdtrain.errors import UserError, require

BATCH_CHARACTERS = 2**18
PENDING_CHARACTERS = 2**25
MOST_WORKERS = 16  # by default: one thread reads for all, and each holds a batch in memory
LOG_SECONDS = 60

log = logging.getLogger(__name__)


class Encoder(Protocol):
    """What turns files into tokens. `read` runs on one thread, and `encode` on several."""

    @property
    def tokenizer(self) -> Tokenizer | None: ...

    @property
    def vocab(self) -> int: ...

    @property
    def recipe(self) -> list[Any]:
        """All that decides the tokens, beside the files and the tokenizer."""

    def read(self, path: Path, reader: Reader) -> Iterator[Any]:
        """Items whose `len` is about their size in characters."""

    def encode(self, batch: Sequence[Any]) -> list[Tokens]: ...


@dataclass(frozen=True)
class TextEncoder:
    tokenizer: Tokenizer | None
    parser: DocumentParser

    @property
    def vocab(self) -> int:
        return self.parser.vocab

    @property
    def recipe(self) -> list[Any]:
        return [self.parser.text_field, self.vocab]

    def read(self, path: Path, reader: Reader) -> Iterator[Document]:
        beside = IdsBesideText(path, self.tokenizer)

        def parse(record: Any) -> list[Document]:
            documents = self.parser.to_learn(record, reader.dropped)
            if documents and isinstance(documents[0], list):
                beside.add(documents[0], record.get(self.parser.text_field))
            elif documents and self.tokenizer is None:
                raise UserError(
                    f"{path} holds text, but the run has no tokenizer. Set data.tokenizer: if other data holds ids, "
                    "to the one that made those."
                )
            return documents

        for document in chain.from_iterable(reader.read(path, self.parser.fields, parse, plain_text=True)):
            for warning, times in self._text_checks.of_document(document) if isinstance(document, str) else ():
                reader.count(warning, str(path), times)
            yield document
        beside.check()

    @cached_property
    def _text_checks(self) -> TextChecks:
        return TextChecks(self.tokenizer.special_tokens if self.tokenizer else ())

    def encode(self, batch: Sequence[Document]) -> list[Tokens]:
        return [Tokens(np.array(ids, np.int32)) for ids in _encode(batch, self.tokenizer, end=True)]


def token_ids(documents: Iterable[Document], tokenizer: Tokenizer | None, *, end: bool) -> Iterator[list[int]]:
    """Encodes text in batches. Ids pass as they are."""
    for batch in _batches(documents):
        yield from _encode(batch, tokenizer, end=end)


def _encode(batch: Sequence[Document], tokenizer: Tokenizer | None, *, end: bool) -> list[list[int]]:
    texts = [document for document in batch if isinstance(document, str)]
    require(
        tokenizer or not texts,
        'The model has no tokenizer, so it cannot read text. Give "input_ids", or train with data.tokenizer set.',
    )
    encoded = iter(tokenizer.encode(texts, end=end) if tokenizer else [])
    return [next(encoded) if isinstance(document, str) else document for document in batch]


def _batches(items: Iterable[Any]) -> Iterator[list[Any]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += len(item) + 32  # even the shortest has a cost
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _in_parallel(work: Callable[[Any], list[Item]], batches: Iterable[Any], workers: int) -> Iterator[Item]:
    """Reads only as far ahead as keeps the workers busy. The tokenizer runs without the interpreter's lock."""
    pending: deque[tuple[Future[list[Item]], int]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for batch in batches:
            pending.append((pool.submit(work, batch), sum(map(len, batch))))
            while len(pending) > 2 * workers or sum(size for _, size in pending) > PENDING_CHARACTERS:
                yield from pending.popleft()[0].result()
        while pending:
            yield from pending.popleft()[0].result()


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MOST_WORKERS)


class _Progress:
    """Bytes of input: a bar on a terminal, and a line now and then in a log."""

    def __init__(self, total: int) -> None:
        self.bar = tqdm(total=total, desc="Tokenising", unit="B", unit_scale=True, leave=False, disable=None)
        self._total, self._done, self._logged = total, 0, time.monotonic()

    def reach(self, done: int) -> None:
        self.advance(done - self._done)

    def advance(self, count: int) -> None:
        self._done += count
        self.bar.update(count)
        if self.bar.disable and time.monotonic() > self._logged + LOG_SECONDS:
            self._logged = time.monotonic()
            log.info("Tokenised %.0f of %.0f MB", self._done / 1e6, self._total / 1e6)


def prepare(
    name: str,
    files: Sequence[Path] | None,
    encoder: Encoder,
    reader: Reader,
    prefix: str,
    *,
    workers: int | None = None,
    tokenizer_name: str | None = None,
    check: Callable[[Metadata], object] = lambda metadata: None,
    shard: dict[str, Any] | None = None,
) -> Metadata:
    """Writes PREFIX.bin, .meta and .idx, under the caller's lock. No `files` stands for the built-in corpus.

    `shard` is the label of one, which alone may come out empty.
    """
    sizes = [file.stat().st_size for file in files or ()]
    log.info("Tokenising %s%s", name, f" (files: {len(sizes):,}; {sum(sizes) / 1e6:,.1f} MB)" if files else "")
    progress = _Progress(sum(sizes))
    reader.on_read = progress.advance
    unfilled: list[Path] = []

    def items(metadata: Metadata) -> Iterator[Any]:
        if files is None:
            yield from filter(None, builtin_documents())
        for file, done in zip(files or (), np.cumsum(sizes).tolist(), strict=True):
            filled = False
            for item in encoder.read(file, reader):
                if item:
                    filled = True
                    yield item
                else:
                    metadata.empty += 1
            if not filled:
                unfilled.append(file)
            progress.reach(done)  # Parquet's other columns are never read

    with progress.bar, writing(prefix, encoder.vocab) as writer:
        metadata = writer.metadata
        metadata.shard = shard | {"checksum": 0} if shard else {}
        writer.write(_in_parallel(encoder.encode, _batches(items(metadata)), workers or default_workers()))
        metadata.skipped, metadata.unfinished_files = reader.skipped, reader.unfinished_files
        metadata.dropped = dict(+reader.dropped)
        require(metadata.tokens or shard, f"{name} holds no text{metadata.losses()}.")
        if unfilled:
            log.warning("No document came from %s.", some_of(unfilled))
        if tokenizer := encoder.tokenizer:
            metadata.tokenizer, metadata.eos_id = tokenizer_name, tokenizer.eos_id
            metadata.vocabulary = tokenizer.vocabulary_fingerprint
        check(metadata)
        writer.publish()
    return metadata
