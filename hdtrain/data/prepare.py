"""Tokenising into Megatron's indexed format, once."""

import hashlib
import json
import logging
import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
from filelock import FileLock

import hdtrain.engine  # noqa: F401  (must precede Megatron)
from hdtrain.data.records import BUILTIN, Document, builtin_documents, read_documents
from hdtrain.data.sources import Source
from hdtrain.data.tokenizer import Tokenizer
from hdtrain.errors import require

FORMAT_VERSION = 1
BATCH_CHARACTERS = 2**20

log = logging.getLogger(__name__)


def token_ids(documents: Iterable[Document], tokenizer: Tokenizer | None, *, end: bool) -> Iterator[list[int]]:
    """Encodes text in batches, which the tokenizer spreads over the cores. Ids pass as they are."""
    for batch in _batches(documents):
        texts = [document for document in batch if isinstance(document, str)]
        require(
            tokenizer or not texts,
            'The model has no tokenizer, so it cannot read text. Give "input_ids", or train with data.tokenizer set.',
        )
        encoded = iter(tokenizer.encode(texts, end=end) if tokenizer else [])
        yield from (next(encoded) if isinstance(document, str) else document for document in batch)


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch: list[Document] = []
    size = 0
    for document in documents:
        batch.append(document)
        size += len(document) + 1
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def write_indexed(documents: Iterable[list[int]], prefix: str, vocab: int) -> None:
    """Writes PREFIX.bin, PREFIX.json, and last PREFIX.idx, by which the data counts as finished."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    dtype = np.uint16 if vocab <= 2**16 else np.int32
    builder, digest = IndexedDatasetBuilder(prefix + ".bin", dtype), hashlib.sha256()
    try:
        for ids in documents:
            tokens = np.array(ids, dtype)
            builder.add_document(tokens, [len(tokens)])
            digest.update(len(tokens).to_bytes(8) + tokens.tobytes())
        builder.finalize(prefix + ".idx.partial")
    except BaseException:
        builder.data_file.close()
        os.remove(prefix + ".bin")
        raise
    Path(prefix + ".json").write_text(json.dumps({"format": FORMAT_VERSION, "fingerprint": digest.hexdigest()[:16]}))
    os.replace(prefix + ".idx.partial", prefix + ".idx")


def indexed_prefix(source: Source, tokenizer: Tokenizer | None, text_field: str, vocab: int, cache: Path) -> str:
    """Where the tokens of `source` are. The first process to find them missing makes them, and the others wait."""
    if source.indexed_prefix is not None:
        return source.indexed_prefix
    files = source.files()
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    recipe = [FORMAT_VERSION, stamps, tokenizer and tokenizer.fingerprint, text_field, vocab]
    prefix = str(cache / hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:16])
    if not os.path.exists(prefix + ".idx"):
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(prefix + ".lock"):
            if not os.path.exists(prefix + ".idx"):
                log.info("Tokenising %s (%d files, %.1f MB)", source.name, len(files), sum(s[1] for s in stamps) / 1e6)
                documents = chain.from_iterable(read_documents(file, text_field, vocab) for file in files)
                filled = filter(None, builtin_documents() if source.name == BUILTIN else documents)
                first = next(filled, None)
                require(first, f"{source.name} holds no text.")
                write_indexed(token_ids(chain([first or ""], filled), tokenizer, end=True), prefix, vocab)
    return prefix
