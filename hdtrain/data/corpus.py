"""An indexed corpus, read in place."""

import hashlib
import json
import struct
from functools import cached_property
from pathlib import Path

import numpy as np

import hdtrain.engine  # noqa: F401  (must precede Megatron)
from hdtrain.errors import UserError, require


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

    def _starts(self, documents: np.ndarray) -> np.ndarray:
        index = self._dataset.index
        sequences, count = index.document_indices[documents], len(index.sequence_pointers)
        pointers = index.sequence_pointers[np.minimum(sequences, count - 1)]
        return np.where(sequences < count, pointers // self._tokens.itemsize, self.size)

    def spans(self, documents: np.ndarray) -> np.ndarray:
        """[documents, 2]: where each begins and ends."""
        return np.stack([self._starts(documents), self._starts(documents + 1)], axis=1)

    def read(self, start: int, end: int) -> np.ndarray:
        tokens = np.asarray(self._tokens[start:end], np.int64)
        outside = tokens[(tokens < 0) | (tokens >= self._vocab)]
        if len(outside):
            raise UserError(
                f"{self.name} holds the id {outside[0]}, outside the vocabulary of {self._vocab}. "
                "Was it made with another tokenizer?"
            )
        return tokens

    @cached_property
    def fingerprint(self) -> str:
        """Follows the content, not the path, so that moved data keeps its position."""
        try:
            return str(json.loads(Path(self.prefix + ".json").read_text())["fingerprint"])
        except (OSError, ValueError, KeyError, TypeError):
            # Data from Megatron's own tools may be terabytes: sample it.
            sampled = self._tokens[:: max(1, self.size // 1024)].tobytes()
            return hashlib.sha256(f"{self.size}/{self.documents}/".encode() + sampled).hexdigest()[:16]
