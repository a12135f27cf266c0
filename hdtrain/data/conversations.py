"""Tokenised conversations, and their packing into sequences without cutting them in two."""

from bisect import bisect_left, bisect_right, insort
from dataclasses import replace
from functools import cached_property

import numpy as np

from hdtrain.data.corpus import Corpus
from hdtrain.data.sample import NO_TARGET, Sample, pack

CONTINUED = (0, 0)  # two empty parts end an example whose conversation has another


class Conversations(Corpus):
    """What `ChatEncoder` wrote: every document has an even number of parts, so the odd ones are the answers."""

    def _parts(self, tokens: np.ndarray) -> list[int]:
        """The parts that hold these tokens. NumPy's own search would copy the index, which is not aligned."""
        pointers = self._index.mapped("pointers")
        return [bisect_right(pointers, offset) - 1 for offset in tokens * self._width]

    def answers(self, span: np.ndarray) -> np.ndarray:
        """[tokens of the conversation]: whether each is the assistant's."""
        first, last = self._parts(span - [0, 1])
        return np.repeat(np.arange(first, last + 1) % 2 == 1, self._index.mapped("lengths")[first : last + 1])

    @cached_property
    def bounds(self) -> np.ndarray:
        """[conversations + 1]: each one's first document, and then their number."""
        last_parts = self._index.mapped("lengths")[self._index.mapped("documents")[1:] - 1]
        return np.append(0, np.flatnonzero(last_parts) + 1)

    def prompt_lengths(self, spans: np.ndarray) -> np.ndarray:
        """[spans]: the tokens before the first answer."""
        return self._index.mapped("lengths")[self._parts(spans[:, 0])]

    def overlong(self, length: int) -> tuple[int, int]:
        """How many lose their end in sequences of `length`, and how many are left with no answer at all."""
        index, spans = self._index, self.spans(np.arange(self.documents))
        unanswered = int((index.mapped("lengths")[index.mapped("documents")[:-1]] > length).sum())
        return int((spans[:, 1] - spans[:, 0] > length + 1).sum()) - unanswered, unanswered


class PackedConversations:
    """In a random order, each goes into the fullest sequence that has room for it. A longer one loses its end."""

    def __init__(self, corpus: Conversations, spans: np.ndarray, length: int, seed: list[int]) -> None:
        random = np.random.RandomState(seed)
        spans = spans[spans[:, 1] > spans[:, 0]]
        spans = spans[corpus.prompt_lengths(spans) <= length]
        self._corpus, self._length, self._spans = corpus, length, spans[random.permutation(len(spans))]
        self._members: list[list[int]] = []
        rooms: list[tuple[int, int]] = []  # (free tokens, sequence), sorted
        for at, size in enumerate(np.minimum(self._spans[:, 1] - self._spans[:, 0], length).tolist()):
            if (fullest := bisect_left(rooms, (size, 0))) < len(rooms):
                free, sequence = rooms.pop(fullest)
            else:
                free, sequence = length, len(self._members)
                self._members.append([])
            self._members[sequence].append(at)
            if free > size:
                insort(rooms, (free - size, sequence))
        self._order = random.permutation(len(self._members))

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> Sample:
        spans = self._spans[self._members[self._order[index]]]
        sample = pack(self._corpus.read(spans), self._length)
        is_answer = pack([self._corpus.answers(span) for span in spans], self._length).targets == 1
        return replace(sample, targets=np.where(is_answer, sample.targets, NO_TARGET))
