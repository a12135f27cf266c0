"""Tokenised conversations and preference pairs, and their packing into sequences without cutting them in two."""

from bisect import bisect_left, bisect_right, insort
from dataclasses import replace
from functools import cached_property

import numpy as np

from hdtrain.data.indexed.corpus import Corpus
from hdtrain.data.sample import NO_TARGET, Sample, pack

CONTINUED = (0, 0)  # two empty parts end an example whose conversation has another


class Conversations(Corpus):
    """What `ChatEncoder` wrote: every document has an even number of parts, so the odd ones are the answers."""

    unit = "conversations"
    _unseen = 1  # a last token is a target only, and needs no place in the sequence

    def _parts(self, tokens: np.ndarray) -> list[int]:
        """The parts that hold these tokens. NumPy's own search would copy the index, which is not aligned."""
        pointers = self._index.mapped("pointers")
        return [bisect_right(pointers, offset) - 1 for offset in tokens * self._width]

    def answers(self, span: np.ndarray) -> np.ndarray:
        """[tokens of the conversation]: whether each is the assistant's."""
        first, last = self._parts(span - [0, 1])
        lengths = self._index.mapped("lengths")[first : last + 1]
        return np.repeat(np.arange(first, last + 1) % 2 == 1, lengths)[: span[1] - span[0]]

    @cached_property
    def bounds(self) -> np.ndarray:
        """[conversations + 1]: each one's first document, and then their number."""
        last_parts = self._index.mapped("lengths")[self._index.mapped("documents")[1:] - 1]
        return np.append(0, np.flatnonzero(last_parts) + 1)

    @cached_property
    def needs(self) -> np.ndarray:
        """[conversations]: the shortest sequence that holds each one's examples."""
        sizes = np.diff(self.spans(np.arange(self.documents))).ravel()
        return np.maximum.reduceat(sizes, self.bounds[:-1]) - self._unseen

    def overlong(self, length: int) -> np.ndarray:
        """The conversations that do not fit."""
        return np.flatnonzero(self.needs > length)

    def documents_fit(self, context: int) -> bool:
        """Those that the model sees in a sequence."""
        return not len(self.overlong(context))

    def is_kept(self, spans: np.ndarray, length: int) -> np.ndarray:
        """[spans]. A conversation that is too long is left out with all its examples."""
        overlong = self.overlong(length)
        documents = np.concatenate([overlong[:0], *map(np.arange, self.bounds[overlong], self.bounds[overlong + 1])])
        return ~np.isin(spans[:, 0], self.spans(documents)[:, 0])

    def as_packed(self, spans: np.ndarray, length: int) -> np.ndarray:
        """The spans of the documents that these make in a sequence."""
        return spans


def best_fit(sizes: list[int], length: int) -> list[list[int]]:
    """The items of each sequence. In turn, each goes into the fullest sequence that has room for it."""
    members: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # (free tokens, sequence), sorted
    for at, size in enumerate(sizes):
        if (fullest := bisect_left(rooms, (size, 0))) < len(rooms):
            free, sequence = rooms.pop(fullest)
        else:
            free, sequence = length, len(members)
            members.append([])
        members[sequence].append(at)
        if free > size:
            insort(rooms, (free - size, sequence))
    return members


class PackedConversations:
    """Taken in a random order, and packed by best fit."""

    def __init__(self, corpus: Conversations, spans: np.ndarray, length: int, seed: list[int]) -> None:
        random = np.random.RandomState(seed)
        spans = spans[spans[:, 1] > spans[:, 0]]
        spans = spans[corpus.is_kept(spans, length)]
        self._corpus, self._length, self._spans = corpus, length, spans[random.permutation(len(spans))]
        self._members = best_fit(np.minimum(self._spans[:, 1] - self._spans[:, 0], length).tolist(), length)
        self._order = random.permutation(len(self._members))

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> Sample:
        spans = self._corpus.as_packed(self._spans[self._members[self._order[index]]], self._length)
        sample = pack(self._corpus.read(spans), self._length)
        is_answer = pack([self._corpus.answers(span) for span in spans], self._length).targets == 1
        return replace(sample, targets=np.where(is_answer, sample.targets, NO_TARGET))


class Pairs(Conversations):
    """What `PairEncoder` wrote: a document is the chosen side and then the rejected, each with the prompt.

    A side has two parts. Where one has more, two empty parts stand between the sides.
    """

    unit = "pairs"
    _unseen = 0

    def documents_fit(self, context: int) -> bool:
        sides = self.as_packed(self.spans(self.overlong(context)), context)
        return all(end - start <= context for start, end in sides)

    def as_packed(self, spans: np.ndarray, length: int) -> np.ndarray:
        """Two documents for each pair."""
        sides = []
        for start, end in spans:
            first, last = self._parts(np.array([start, end - 1]))
            parts = self._index.mapped("lengths")[first : last + 1]
            middle = start + parts[: 2 if len(parts) == 4 else parts.argmin()].sum()
            sides += [(start, middle), (middle, end)]
        return np.array(sides)


def without_rejected(sample: Sample) -> Sample:
    """Of packed pairs: only the chosen answers keep their targets."""
    is_rejected = np.repeat(np.arange(len(sample.lengths)) % 2 == 1, sample.lengths)
    return replace(sample, targets=np.where(is_rejected, NO_TARGET, sample.targets))
