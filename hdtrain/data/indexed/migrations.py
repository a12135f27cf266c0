"""Up to 8af08a6, what was longer than a sequence lost its end. A stage that began so goes on so, on the same tokens."""

import numpy as np

from hdtrain.data.indexed.conversations import Conversations, Pairs

WHOLE_RECORDS = "whole_records"  # a key in the position of every stage that began later


class CutConversations(Conversations):
    def overlong(self, length: int) -> np.ndarray:
        return np.zeros(0, np.int64)

    def is_kept(self, spans: np.ndarray, length: int) -> np.ndarray:
        """If an answer begins within a sequence."""
        return self._index.mapped("lengths")[self._parts(spans[:, 0])] <= length


class CutPairs(CutConversations, Pairs):
    def _kept(self, spans: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """[pairs, 4] parts, and [pairs, 2] tokens: a side may have half a sequence, and what the other leaves."""
        parts = self._index.mapped("lengths")[np.array(self._parts(spans[:, 0]), np.int64)[:, None] + np.arange(4)]
        chosen, rejected = parts[:, :2].sum(1), parts[:, 2:].sum(1)
        kept = np.minimum(chosen, np.maximum(length // 2, length - rejected))
        return parts, np.stack([kept, np.minimum(rejected, length - kept)], 1)

    def as_packed(self, spans: np.ndarray, length: int) -> np.ndarray:
        starts = super().as_packed(spans, length)[:, 0]
        return np.stack([starts, starts + self._kept(spans, length)[1].ravel()], 1)

    def is_kept(self, spans: np.ndarray, length: int) -> np.ndarray:
        parts, kept = self._kept(spans, length)
        return np.all(kept > parts[:, 0::2], axis=1)
