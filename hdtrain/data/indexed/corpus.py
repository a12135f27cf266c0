"""An indexed corpus, read in place."""

import hashlib
import logging
import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hdtrain.data.indexed.checked_file import CheckedFile
from hdtrain.data.indexed.index import Index
from hdtrain.data.indexed.writer import Metadata
from hdtrain.data.tokenizer import Tokenizer
from hdtrain.errors import UserError, require

log = logging.getLogger(__name__)

SAMPLED_IDS = 1024  # of data from Megatron's own tools, which may be terabytes


class Survey(NamedTuple):
    fingerprint: str  # follows the content, not the path, so that moved data keeps its position
    largest_id: int


class Corpus:
    """Tokens are addressed by their offset in the .bin file."""

    def __init__(self, prefix: str, name: str, vocab: int) -> None:
        self.prefix, self.name, self._vocab = prefix, name, vocab
        require(Path(prefix + ".bin").is_file(), f"{prefix}.idx has no {prefix}.bin beside it.")
        try:
            self._index, self._bin = Index(prefix + ".idx"), CheckedFile(prefix + ".bin")
        except (ValueError, OSError) as error:
            raise UserError(f"{prefix}.idx and .bin are not a whole Megatron dataset: {error}") from error
        self._width, self.documents = self._index.dtype.itemsize, self._index.documents
        last = np.array([self._index.sequences - 1])
        self.size = int(self._index.take("pointers", last)[0] // self._width + self._index.take("lengths", last)[0])
        require(
            self.size * self._width == self._bin.size > 0,
            f"{prefix}.bin holds {self._bin.size // self._width} tokens, but its index describes {self.size}.",
        )
        self.metadata = Metadata.read(prefix)
        require(
            self.metadata is None or (self.metadata.tokens, self.metadata.documents) == (self.size, self.documents),
            f"{prefix}.meta describes other data than {prefix}.bin. Delete it if another tool has rewritten that.",
        )

    def check_tokenizer(self, tokenizer: Tokenizer | None) -> None:
        """Our own data names its vocabulary. Of other data, only a sample of the ids can be checked at the start."""
        metadata = self.metadata
        if metadata and metadata.vocabulary and tokenizer:
            require(
                metadata.vocabulary == tokenizer.vocabulary_fingerprint,
                f"{self.name} was prepared with the tokenizer {metadata.tokenizer}, but this run's has another "
                "vocabulary. Prepare it again with the run's or, for new tokens or a new model, set "
                f"data.tokenizer={metadata.tokenizer}.",
            )
            if metadata.eos_id != tokenizer.eos_id:
                log.warning(
                    "%s ends documents with the id %s, and this run with %s.",
                    *(self.name, metadata.eos_id, tokenizer.eos_id),
                )
        self._checked(np.array([self.survey.largest_id]))

    def starts(self, documents: np.ndarray) -> np.ndarray:
        sequences, count = self._index.take("documents", documents), self._index.sequences
        pointers = self._index.take("pointers", np.minimum(sequences, count - 1))
        return np.where(sequences < count, pointers // self._width, self.size)

    def spans(self, documents: np.ndarray) -> np.ndarray:
        """[documents, 2]: where each begins and ends. They must be in ascending order."""
        return self.starts(np.stack([documents, documents + 1], axis=1).ravel()).reshape(-1, 2)

    def read(self, spans: Iterable[tuple[int, int]]) -> list[np.ndarray]:
        return [self._checked(np.frombuffer(piece, self._index.dtype).astype(np.int64)) for piece in self._bytes(spans)]

    def _bytes(self, spans: Iterable[tuple[int, int]]) -> list[bytes]:
        width = self._width
        with self._bin.opened() as file:
            return [os.pread(file.fileno(), (end - start) * width, start * width) for start, end in spans]

    def _checked(self, tokens: np.ndarray) -> np.ndarray:
        outside = tokens[(tokens < 0) | (tokens >= self._vocab)]
        if len(outside):
            raise UserError(
                f"{self.name} holds the id {outside[0]}, outside the vocabulary of {self._vocab}. "
                "Was it made with another tokenizer?"
            )
        return tokens

    @cached_property
    def survey(self) -> Survey:
        if self.metadata:
            return Survey(self.metadata.fingerprint, self.metadata.largest_id)
        places = range(0, self.size, max(1, self.size // SAMPLED_IDS))
        stored = b"".join(self._bytes((at, at + 1) for at in places))
        sampled = self._checked(np.frombuffer(stored, self._index.dtype).astype(np.int64))
        digest = hashlib.sha256(f"{self.size}/{self.documents}/".encode() + sampled.tobytes())
        return Survey(digest.hexdigest()[:16], int(sampled.max()))

    @property
    def fingerprint(self) -> str:
        return self.survey.fingerprint
