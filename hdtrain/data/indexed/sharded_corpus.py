"""Shards read as one corpus. They hold consecutive files, so it is the corpus that one `prepare` would write."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from hdtrain.data.indexed.corpus import Corpus
from hdtrain.data.indexed.shards import ShardSet
from hdtrain.data.indexed.writer import Metadata, chained
from hdtrain.errors import require


def joined(shards: Sequence[Metadata]) -> Metadata:
    """Its fingerprint does not depend on their number, so a run keeps its place if they are made again."""
    checksum, dropped = 0, Counter[str]()
    for each in shards:
        checksum = chained(checksum, each.shard["checksum"], each.documents)
        dropped.update(each.dropped)
    totals = Metadata(
        fingerprint=f"{checksum:016x}", largest_id=max(each.largest_id for each in shards), dropped=dict(dropped)
    )
    for count in ("tokens", "documents", "empty", "skipped", "unfinished_files"):
        setattr(totals, count, sum(getattr(each, count) for each in shards))
    return replace(totals, tokenizer=shards[0].tokenizer, vocabulary=shards[0].vocabulary, eos_id=shards[0].eos_id)


class ShardedCorpus(Corpus):
    """Tokens are addressed as if the .bin files were laid end to end."""

    def __init__(self, shards: ShardSet, name: str, vocab: int) -> None:
        self.prefix, self.name, self._vocab = shards.prefix, name, vocab
        found = shards.whole()
        self.metadata = joined(found)
        require(self.metadata.tokens, f"{name} holds no text{self.metadata.losses()}.")
        self._shards = [Corpus(shards.shard_prefix(at), name, vocab) for at, each in enumerate(found) if each.tokens]
        require(
            [each.metadata for each in self._shards] == [each for each in found if each.tokens],
            f"{shards.folder} is being written. Wait for its jobs to end.",
        )
        *self._first_tokens, self.size = accumulate((each.size for each in self._shards), initial=0)
        *self._first_documents, self.documents = accumulate((each.documents for each in self._shards), initial=0)

    def starts(self, documents: np.ndarray) -> np.ndarray:
        groups = np.split(documents, np.searchsorted(documents, self._first_documents[1:]))
        of_shards = zip(self._shards, groups, self._first_documents, self._first_tokens, strict=True)
        return np.concatenate([shard.starts(group - first) + offset for shard, group, first, offset in of_shards])

    def read(self, spans: Iterable[tuple[int, int]]) -> list[np.ndarray]:
        """A span lies within a document, and so within a shard."""
        pieces = []
        for start, end in spans:
            at = bisect_right(self._first_tokens, start) - 1
            pieces += self._shards[at].read([(start - self._first_tokens[at], end - self._first_tokens[at])])
        return pieces
