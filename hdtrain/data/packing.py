"""The order in which a corpus is read, and its cutting into sequences."""

from dataclasses import dataclass

import numpy as np

from hdtrain.data.conversations import Conversations, PackedConversations
from hdtrain.data.corpus import Corpus
from hdtrain.data.sample import Sample, pack

SHARD_TOKENS = 2**26  # what is shuffled at a time: memory does not grow with the corpus
MOST_HELD_OUT = 10_000
FEWEST_FOR_WHOLE_DOCUMENTS = 20


class Packed:
    """Spans of a corpus in a random order, end to end, cut into sequences that come in a random order too."""

    def __init__(self, corpus: Corpus, spans: np.ndarray, length: int, seed: list[int]) -> None:
        random = np.random.RandomState(seed)  # unlike Generator, the same in every NumPy release
        spans = spans[spans[:, 1] > spans[:, 0]]
        self._corpus, self._length = corpus, length
        self._spans = spans[random.permutation(len(spans))]
        self._offsets = np.concatenate([[0], np.cumsum(self._spans[:, 1] - self._spans[:, 0])])
        self._order = random.permutation(-(-self._offsets[-1] // length))

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> Sample:
        start = int(self._order[index]) * self._length
        end = min(start + self._length + 1, self._offsets[-1])
        pieces = []
        for at in range(np.searchsorted(self._offsets, start, "right") - 1, np.searchsorted(self._offsets, end)):
            shift = self._spans[at, 0] - self._offsets[at]
            first, last = max(start, self._offsets[at]), min(end, self._offsets[at + 1])
            pieces.append(self._corpus.read(first + shift, last + shift))
        return pack(pieces, self._length)


Sequences = Packed | PackedConversations


def sequences(corpus: Corpus, spans: np.ndarray, length: int, seed: list[int]) -> Sequences:
    if isinstance(corpus, Conversations):
        return PackedConversations(corpus, spans, length, seed)
    return Packed(corpus, spans, length, seed)


@dataclass(frozen=True)
class Split:
    """A corpus with some documents set aside for validation. No seed enters, so all runs hold out the same text."""

    corpus: Corpus
    held_documents: np.ndarray
    held_spans: np.ndarray

    @classmethod
    def of(cls, corpus: Corpus, fraction: float) -> "Split":
        """Evenly spaced documents; where there are too few to spare one, the end of each. Conversations stay whole."""
        if fraction and corpus.documents < FEWEST_FOR_WHOLE_DOCUMENTS and not isinstance(corpus, Conversations):
            documents = np.arange(corpus.documents)
            spans = corpus.spans(documents)
            lengths = spans[:, 1] - spans[:, 0]
            spans[:, 0] = spans[:, 1] - np.minimum(np.maximum(2, lengths * fraction).astype(np.int64), lengths // 2)
            return cls(corpus, documents, spans)
        count = min(int(np.ceil(corpus.documents * fraction)), corpus.documents - 1, MOST_HELD_OUT)
        documents = (2 * np.arange(count) + 1) * corpus.documents // max(1, 2 * count)
        return cls(corpus, documents, corpus.spans(documents))

    @property
    def training_tokens(self) -> int:
        return self.corpus.size - int((self.held_spans[:, 1] - self.held_spans[:, 0]).sum())

    @property
    def shards(self) -> int:
        return min(max(1, self.corpus.size // SHARD_TOKENS), self.corpus.documents)

    def shard(self, number: int, length: int, seed: int) -> Sequences:
        """The `number`th shard to be read, counted through the epochs. A shard is every `shards`th document."""
        epoch, at = divmod(number, self.shards)
        first = np.random.RandomState([seed, epoch]).permutation(self.shards)[at]
        documents = np.arange(first, self.corpus.documents, self.shards)
        spans = self.corpus.spans(documents)
        _, here, held = np.intersect1d(documents, self.held_documents, return_indices=True)
        spans[here, 1] = self.held_spans[held, 0]
        return sequences(self.corpus, spans, length, [seed, epoch, at])
