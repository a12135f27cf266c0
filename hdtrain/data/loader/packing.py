"""The order in which a corpus is read, and its cutting into sequences."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from hdtrain.data.indexed.conversations import Conversations, PackedConversations
from hdtrain.data.indexed.corpus import Corpus
from hdtrain.data.sample import Sample, pack

SHARD_TOKENS = 2**26  # what is shuffled at a time: memory does not grow with the corpus
MOST_HELD_OUT = 10_000
FEWEST_FOR_WHOLE_DOCUMENTS = 20


@dataclass(frozen=True)
class Stretch:
    """Some consecutive sequences of a shard, as the spans that each is read from."""

    corpus: Corpus
    length: int
    held: range
    bounds: np.ndarray  # of each sequence's spans
    spans: np.ndarray

    def __getitem__(self, index: int) -> Sample:
        first, end = self.bounds[self.held.index(index) :][:2]
        return pack(self.corpus.read(self.spans[first:end].tolist()), self.length)


class Packed:
    """Spans of a corpus in a random order, end to end, cut into sequences that come in a random order too."""

    def __init__(self, corpus: Corpus, spans: np.ndarray, length: int, seed: list[int]) -> None:
        random = np.random.RandomState(seed)  # unlike Generator, the same in every NumPy release
        sizes = spans[:, 1] - spans[:, 0]
        shuffled = random.permutation(np.flatnonzero(sizes > 0))
        self._corpus, self._length = corpus, length
        self._starts, self._offsets = spans[shuffled, 0], np.concatenate([[0], np.cumsum(sizes[shuffled])])
        self._order = random.permutation(-(-self._offsets[-1] // length))

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> Sample:
        if index >= len(self):
            raise IndexError(index)
        return self.stretch(index, 1)[index]

    def stretch(self, first: int, most_spans: int) -> Stretch:
        """From sequence `first` on, and at least that one."""
        offsets, starts = self._offsets, self._order[first : first + most_spans] * self._length
        ends = np.minimum(starts + self._length + 1, offsets[-1])
        low = np.searchsorted(offsets, starts, "right") - 1
        bounds = np.concatenate([[0], np.cumsum(np.searchsorted(offsets, ends) - low)])
        bounds = bounds[: max(2, int(np.searchsorted(bounds, most_spans, "right")))]
        sequence = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
        at = low[sequence] + np.arange(bounds[-1]) - bounds[sequence]
        spans = np.stack([np.maximum(starts[sequence], offsets[at]), np.minimum(ends[sequence], offsets[at + 1])], 1)
        spans += (self._starts[at] - offsets[at])[:, None]
        return Stretch(self._corpus, self._length, range(first, first + len(bounds) - 1), bounds, spans)


Sequences = Packed | PackedConversations


def sequences(corpus: Corpus, spans: np.ndarray, length: int, seed: list[int]) -> Sequences:
    if isinstance(corpus, Conversations):
        return PackedConversations(corpus, spans, length, seed)
    return Packed(corpus, spans, length, seed)


@dataclass
class Split:
    """A corpus with some documents set aside for validation. No seed enters, so all runs hold out the same text."""

    corpus: Corpus
    fraction: float
    _shard_tokens: dict[int, int] = field(default_factory=dict, compare=False, repr=False)  # by the first document

    @property
    def _holds_out_ends(self) -> bool:
        """Where there are too few documents to spare one. Conversations stay whole."""
        few = self.corpus.documents < FEWEST_FOR_WHOLE_DOCUMENTS
        return self.fraction > 0 and few and not isinstance(self.corpus, Conversations)

    @property
    def held_documents(self) -> np.ndarray:
        """Evenly spaced. The examples that one conversation makes stay on one side."""
        corpus = self.corpus
        if self._holds_out_ends:
            return np.arange(corpus.documents)
        if not isinstance(corpus, Conversations):
            return self._evenly_spaced(corpus.documents)
        held = self._evenly_spaced(len(corpus.bounds) - 1)
        return np.concatenate([held[:0], *map(np.arange, corpus.bounds[held], corpus.bounds[held + 1])])

    def _evenly_spaced(self, total: int) -> np.ndarray:
        count = min(int(np.ceil(total * self.fraction)), total - 1, MOST_HELD_OUT)
        return (2 * np.arange(count) + 1) * total // max(1, 2 * count)

    @property
    def held_spans(self) -> np.ndarray:
        spans = self.corpus.spans(self.held_documents)
        spans[:, 0] = self._held_starts(spans)
        return spans

    def _held_starts(self, spans: np.ndarray) -> np.ndarray:
        if not self._holds_out_ends:
            return spans[:, 0]
        lengths = spans[:, 1] - spans[:, 0]
        return spans[:, 1] - np.minimum(np.maximum(2, lengths * self.fraction).astype(np.int64), lengths // 2)

    @cached_property
    def held_tokens(self) -> int:
        return int(np.diff(self.held_spans).sum())

    @property
    def training_tokens(self) -> int:
        return self.corpus.size - self.held_tokens

    @property
    def shards(self) -> int:
        return min(max(1, self.corpus.size // SHARD_TOKENS), self.corpus.documents)

    def shard(self, number: int, length: int, seed: int) -> Sequences:
        """The `number`th shard to be read, counted through the epochs. A shard is every `shards`th document."""
        spans = self._training_spans(self._first_document(number, seed))
        return sequences(self.corpus, spans, length, [seed, *divmod(number, self.shards)])

    def shard_length(self, number: int, length: int, seed: int) -> int:
        """In sequences. That of a text's shard does not depend on its shuffle."""
        if isinstance(self.corpus, Conversations):
            return len(self.shard(number, length, seed))
        if (first := self._first_document(number, seed)) not in self._shard_tokens:
            self._shard_tokens[first] = int(np.diff(self._training_spans(first)).sum())
        return -(-self._shard_tokens[first] // length)

    def _first_document(self, number: int, seed: int) -> int:
        epoch, at = divmod(number, self.shards)
        return int(np.random.RandomState([seed, epoch]).permutation(self.shards)[at]) if self.shards > 1 else 0

    def _training_spans(self, first: int) -> np.ndarray:
        spans = self.corpus.spans(np.arange(first, self.corpus.documents, self.shards))
        held = self.held_documents
        here = held[held % self.shards == first] // self.shards
        spans[here, 1] = self._held_starts(spans[here])
        return spans


class HeldOut(Split):
    """A corpus that is given for validation alone."""

    _holds_out_ends = False

    @property
    def held_documents(self) -> np.ndarray:
        return np.arange(0, self.corpus.documents, -(-self.corpus.documents // MOST_HELD_OUT))
