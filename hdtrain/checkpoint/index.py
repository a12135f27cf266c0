"""Where each slice of each tensor lies in a checkpoint's files. A rank looks up its own, and reads no more."""

import hashlib
import json
import math
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from hdtrain.errors import UserError, require

INDEX = "index.sqlite"
VERSION = 1


class Chunk(NamedTuple):
    key: str
    dtype: str
    shape: Sequence[int]  # of the unsharded tensor
    offsets: Sequence[int]
    sizes: Sequence[int]
    file: str
    start: int  # bytes
    length: int


def packed(chunks: Iterable[Chunk]) -> bytes:
    """A rank's chunks, for the way to rank 0."""
    lines = (f"{chunk.key}\t{json.dumps(chunk[1:], separators=(',', ':'))}" for chunk in chunks)
    return zlib.compress("\n".join(lines).encode())


def unpacked(chunks: bytes) -> Iterator[list[str]]:
    return (line.split("\t") for line in zlib.decompress(chunks).decode().splitlines())


def write_index(folder: Path, rows: Iterable[Sequence[str]]) -> None:
    """`rows` come from `unpacked`."""
    try:
        # Without locks or a journal: the folder is not yet a checkpoint, and network file systems may have neither.
        with closing(_connect(folder, "nolock=1")) as database:
            database.executescript(
                f"PRAGMA user_version={VERSION}; PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF;"
                "PRAGMA temp_store=MEMORY; CREATE TABLE chunks (key TEXT, chunk TEXT)"
            )
            database.executemany("INSERT INTO chunks VALUES (?, ?)", rows)
            database.execute("CREATE INDEX by_key ON chunks (key)")
            database.commit()
    except sqlite3.OperationalError as error:
        raise OSError(None, f"{INDEX}: {error}") from error


def _connect(folder: Path, options: str) -> sqlite3.Connection:
    return sqlite3.connect(f"{(folder / INDEX).absolute().as_uri()}?{options}", uri=True, check_same_thread=False)


class Index:
    def __init__(self, folder: Path) -> None:
        self._path = folder / INDEX
        try:
            self._database = _connect(folder, "mode=ro&immutable=1")
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
        except sqlite3.Error as error:
            raise UserError(f"Cannot read {self._path}: {error}.") from error
        require(version <= VERSION, f"{self._path} is from a later release. Upgrade hdtrain.")

    def __del__(self) -> None:
        if hasattr(self, "_database"):
            self._database.close()

    def chunks(self, key: str) -> list[Chunk]:
        try:
            rows = self._database.execute("SELECT chunk FROM chunks WHERE key = ?", [key])
            return [Chunk(key, *json.loads(chunk)) for (chunk,) in rows]
        except (sqlite3.Error, ValueError, TypeError) as error:
            raise UserError(f"Cannot read {self._path}: {error}.") from error

    def tensors(self) -> Iterator[list[Chunk]]:
        """The chunks of each. Fails at one that they do not tile."""
        rows = self._database.execute("SELECT key, chunk FROM chunks ORDER BY key")
        for key, of_key in groupby(rows, lambda row: row[0]):
            chunks = [Chunk(key, *json.loads(chunk)) for _, chunk in of_key]
            shape = chunks[0].shape
            if sum(_measure(*chunk.offsets, *chunk.sizes) for chunk in chunks) != _measure(*[0] * len(shape), *shape):
                raise RuntimeError(f"The ranks' slices of {key} do not tile it, so the checkpoint is not saved.")
            yield chunks


@lru_cache(maxsize=2**12)
def _measure(*offsets_and_sizes: int) -> int:
    """A slice's volume on axes with random marks. Unlike in the plain volume, a gap and an overlap do not cancel."""
    axes = len(offsets_and_sizes) // 2
    sides = zip(offsets_and_sizes[:axes], offsets_and_sizes[axes:], strict=True)
    return math.prod(_mark(axis, offset + size) - _mark(axis, offset) for axis, (offset, size) in enumerate(sides))


def _mark(axis: int, place: int) -> int:
    return int.from_bytes(hashlib.blake2b(b"%d %d" % (axis, place), digest_size=8).digest())
