"""An indexed corpus, read in place."""

import hashlib
import logging
import struct
from functools import cached_property
from pathlib import Path

import numpy as np

import hdtrain.engine  # noqa: F401  (must precede Megatron)
from hdtrain.data.indexed import Metadata
from hdtrain.data.tokenizer import Tokenizer
from hdtrain.errors import UserError, require

log = logging.getLogger(__name__)


class Corpus:
    """Tokens are addressed by their offset in the .bin file."""

    def __init__(self, prefix: str, name: str, vocab: int) -> None:
        from megatron.core.datasets.indexed_dataset import IndexedDataset

        self.prefix, self.name, self._vocab = prefix, name, vocab
        require(Path(prefix + ".bin").is_file(), f"{prefix}.idx has no {prefix}.bin beside it.")
        try:
            self._dataset = IndexedDataset(prefix)  # owns the mapping that the index's arrays point into
            index = self._dataset.index
            self._tokens = np.memmap(prefix + ".bin", index.dtype, "r")
            self.size = int(index.sequence_pointers[-1]) // self._tokens.itemsize + int(index.sequence_lengths[-1])
        except (AssertionError, ValueError, IndexError, OSError, struct.error) as error:
            raise UserError(f"{prefix}.idx and .bin are not a whole Megatron dataset: {error}") from error
        require(
            self.size == len(self._tokens),
            f"{prefix}.bin holds {len(self._tokens)} tokens, but its index describes {self.size}.",
        )
        self.documents = len(index.document_indices) - 1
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
                "vocabulary. Prepare it again with the run's or, to train from scratch, set "
                f"data.tokenizer={metadata.tokenizer}.",
            )
            if metadata.eos_id != tokenizer.eos_id:
                log.warning(
                    "%s ends documents with the id %s, and this run with %s.",
                    *(self.name, metadata.eos_id, tokenizer.eos_id),
                )
        largest = int(self._checked(np.array([metadata.largest_id]) if metadata else self._sampled).max())
        if tokenizer and largest >= tokenizer.size:
            log.warning(
                "%s holds the id %d, but the run's tokenizer has %d tokens. Set data.tokenizer to the one that made "
                "the data, or checkpoints will carry the wrong one and bits per byte will be wrong.",
                *(self.name, largest, tokenizer.size),
            )

    def _starts(self, documents: np.ndarray) -> np.ndarray:
        index = self._dataset.index
        sequences, count = index.document_indices[documents], len(index.sequence_pointers)
        pointers = index.sequence_pointers[np.minimum(sequences, count - 1)]
        return np.where(sequences < count, pointers // self._tokens.itemsize, self.size)

    def spans(self, documents: np.ndarray) -> np.ndarray:
        """[documents, 2]: where each begins and ends."""
        return np.stack([self._starts(documents), self._starts(documents + 1)], axis=1)

    def read(self, start: int, end: int) -> np.ndarray:
        return self._checked(np.asarray(self._tokens[start:end], np.int64))

    def _checked(self, tokens: np.ndarray) -> np.ndarray:
        outside = tokens[(tokens < 0) | (tokens >= self._vocab)]
        if len(outside):
            raise UserError(
                f"{self.name} holds the id {outside[0]}, outside the vocabulary of {self._vocab}. "
                "Was it made with another tokenizer?"
            )
        return tokens

    @cached_property
    def _sampled(self) -> np.ndarray:
        """Data from Megatron's own tools may be terabytes."""
        return np.array(self._tokens[:: max(1, self.size // 1024)], np.int64)

    @cached_property
    def fingerprint(self) -> str:
        """Follows the content, not the path, so that moved data keeps its position."""
        if self.metadata:
            return self.metadata.fingerprint
        return hashlib.sha256(f"{self.size}/{self.documents}/".encode() + self._sampled.tobytes()).hexdigest()[:16]
