"""Writing Megatron's indexed format. Its own builder keeps lists that grow with the corpus, and needs torch."""

import glob
import hashlib
import json
import os
import shutil
import struct
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from hdtrain.errors import UserError, require

FORMAT_VERSION, SHARD_VERSION = 1, 2  # of a .meta, and of one that has `shard`
OUTPUT_SUFFIXES = (".bin", ".meta", ".idx", ".lock")

HEADER = struct.Struct("<9sQBQQ")  # mark, version, type of the ids, sequences, documents + 1
_TYPE_CODES = {"uint16": 8, "int32": 4}
_BLOCK_BYTES = 2**18
_BASE, _PRIME = 0x1F3D5B79A3C6E825, 2**61 - 1


def chained(first: int, second: int, documents: int = 1) -> int:
    """The checksum of two runs of documents, from that of each. `documents` counts those of the second."""
    return (first * pow(_BASE, documents, _PRIME) + second) % _PRIME


class Tokens(NamedTuple):
    """A document."""

    ids: Sequence[int] | np.ndarray
    parts: Sequence[int] = ()  # the lengths of what Megatron calls its sequences, if there are several


@dataclass
class Metadata:
    """PREFIX.meta: what Megatron's two files do not say."""

    fingerprint: str = ""  # of the tokens
    tokens: int = 0
    documents: int = 0
    largest_id: int = 0
    tokenizer: str | None = None  # as the user named it
    vocabulary: str | None = None  # the tokenizer's `vocabulary_fingerprint`
    eos_id: int | None = None
    empty: int = 0
    skipped: int = 0
    unfinished_files: int = 0
    dropped: dict[str, int] = field(default_factory=dict)  # what else was left out, in words → how often
    shard: dict[str, Any] = field(default_factory=dict)  # its `ShardSet.label`, and a `chained` checksum

    @classmethod
    def read(cls, prefix: str) -> "Metadata | None":
        """None for data from Megatron's own tools."""
        path = Path(prefix + ".meta")
        try:
            values = json.loads(path.read_bytes())
            version = values.pop("format")
            require(version <= SHARD_VERSION, f"{path} has format {version}, which needs a newer hdtrain.")
            return cls(**values)
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is damaged. Prepare the data again, or delete this file.") from error

    def summary(self) -> str:
        return f"{self.tokens:,} tokens in {self.documents:,} documents{self.losses()}"

    def losses(self) -> str:
        """What the input held that the tokens do not, as a clause to append."""
        counts = {
            "bad records skipped": self.skipped,
            "files not read to their end": self.unfinished_files,
            "empty documents left out": self.empty,
            **self.dropped,
        }
        return "".join(f"; {what}: {count:,}" for what, count in counts.items() if count)


class IndexedWriter:
    """Writes into a folder of its own, and touches PREFIX.* only in `publish`."""

    def __init__(self, prefix: str, folder: Path, vocab: int) -> None:
        self.metadata = Metadata()
        self._prefix, self._folder = prefix, folder
        self._dtype = np.dtype(np.uint16 if vocab <= 2**16 else np.int32)

    def write(self, documents: Iterable[Tokens]) -> None:
        folder, metadata, digest, sequences = self._folder, self.metadata, hashlib.sha256(), 0
        with (
            durable(folder / "bin") as data,
            durable(folder / "idx") as index,
            open(folder / "lengths", "w+b") as lengths,
            open(folder / "ends", "w+b") as ends,
        ):
            for document in documents:
                ids = np.asarray(document.ids, self._dtype)
                parts = np.array(document.parts or [len(ids)], np.int32).tobytes()
                sequences += len(document.parts) or 1
                data.write(ids.tobytes())
                lengths.write(parts)
                ends.write(struct.pack("<q", sequences))
                content = parts + ids.astype(np.int32).tobytes()  # the same, however wide the ids are stored
                digest.update(content)
                if metadata.shard:
                    metadata.shard["checksum"] = chained(metadata.shard["checksum"], zlib.crc32(content))
                metadata.tokens += len(ids)
                metadata.documents += 1
                metadata.largest_id = int(ids.max(initial=metadata.largest_id))
            metadata.fingerprint = digest.hexdigest()[:16]

            index.write(HEADER.pack(b"MMIDIDX", 1, _TYPE_CODES[self._dtype.name], sequences, metadata.documents + 1))
            index.writelines(_blocks(lengths))
            index.writelines(self._pointers(lengths))
            index.write(struct.pack("<q", 0))
            index.writelines(_blocks(ends))

    def _pointers(self, lengths: IO[bytes]) -> Iterator[bytes]:
        offset = 0
        for block in _blocks(lengths):
            sizes = np.frombuffer(block, np.int32).astype(np.int64) * self._dtype.itemsize
            yield (offset + np.cumsum(sizes) - sizes).tobytes()
            offset += int(sizes.sum())

    def publish(self) -> None:
        """Data counts as finished by its .idx. So the old one goes first and the new one comes last."""
        values = {name: value for name, value in asdict(self.metadata).items() if value != {}}
        version = SHARD_VERSION if self.metadata.shard else FORMAT_VERSION
        with durable(self._folder / "meta") as file:
            file.write(json.dumps({"format": version, **values}, indent=1).encode() + b"\n")
        Path(self._prefix + ".idx").unlink(missing_ok=True)
        for name in ("bin", "meta", "idx"):
            os.replace(self._folder / name, f"{self._prefix}.{name}")


@contextmanager
def writing(prefix: str, vocab: int) -> Iterator[IndexedWriter]:
    """Hold PREFIX.lock around this: it clears away what a killed writer left."""
    parent, name = Path(prefix).parent, Path(prefix).name
    for stale in parent.glob(f".{glob.escape(name)}.{'?' * 32}.partial"):
        shutil.rmtree(stale, ignore_errors=True)
    # A name of its own, so that two writers never mix their bytes, even where locks do not reach across nodes.
    folder = parent / f".{name}.{uuid.uuid4().hex}.partial"
    try:
        folder.mkdir()
        yield IndexedWriter(prefix, folder, vocab)
    except OSError as error:
        raise UserError(f"Cannot write {prefix}.bin and .idx: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def durable(path: Path) -> Iterator[IO[bytes]]:
    with open(path, "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    while block := file.read(_BLOCK_BYTES):
        yield block
