"""Raw sources, tokenised once however many processes ask."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hdtrain.attempt import patience
from hdtrain.data.indexed.prepare import Encoder, prepare
from hdtrain.data.indexed.writer import FORMAT_VERSION
from hdtrain.data.read.records import BUILTIN, Reader
from hdtrain.data.read.sources import Source
from hdtrain.files import stamp

READER_VERSION = 3  # raise it when the same file gives other tokens or counts

log = logging.getLogger(__name__)


def cached_prefix(source: Source, encoder: Encoder, cache: Path, *, skip_bad_records: bool = False) -> str:
    """Where the tokens of `source` are. The first process to find them missing makes them, and the others wait."""
    files = source.files(report=True)
    prefix = _prefix(source, files, encoder, encoder.recipe, cache, skip_bad_records)
    if _is_whole(prefix):
        return prefix
    cache.mkdir(parents=True, exist_ok=True)
    lock = FileLock(prefix + ".lock")
    try:
        held = lock.acquire(timeout=0)
    except Timeout:
        log.info("Waiting for another process to tokenise %s", source.name)
        with patience.excused():
            held = lock.acquire(poll_interval=0.5)
    with held:
        if not _is_whole(prefix):
            reader = Reader(skip_bad_records, "data.skip_bad_records=true", training=source.training)
            prepare(source.name, None if source.name == BUILTIN else files, encoder, reader, prefix)
    return prefix


def earlier_prefix(source: Source, encoder: Encoder, recipe: list[Any], cache: Path, *, skip: bool) -> str | None:
    """Where an earlier release has left the tokens of `source`, if they are still there."""
    prefix = _prefix(source, source.files(), encoder, recipe, cache, skip)
    return prefix if _is_whole(prefix) else None


def _prefix(source: Source, files: Sequence[Path], encoder: Encoder, recipe: list[Any], cache: Path, skip: bool) -> str:
    tokenizer = encoder.tokenizer and encoder.tokenizer.fingerprint
    key = [[FORMAT_VERSION, READER_VERSION, skip, source.training], list(map(stamp, files)), tokenizer, recipe]
    return str(cache / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16])


def _is_whole(prefix: str) -> bool:
    return all(os.path.exists(prefix + suffix) for suffix in (".idx", ".bin", ".meta"))
