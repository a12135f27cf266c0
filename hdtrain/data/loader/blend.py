"""The stream of training sequences. Its position counts sequences, so it holds for any number of ranks."""

import logging
from bisect import bisect
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate
from typing import Any, Protocol

import numpy as np

from hdtrain.data.loader.packing import Packed, Sequences, Split, Stretch
from hdtrain.data.sample import Sample

log = logging.getLogger(__name__)

# Multiples of the golden ratio spread evenly over [0, 1), so every stretch of draws keeps the shares.
_GOLDEN_64 = 0x9E3779B97F4A7C15
# Spans of text that are kept ready: for all sources, by their shares, and for any one. A source that has used its own
# shuffles its shard again.
SPANS_READY, MOST_OF_ONE, FEWEST_OF_ONE = 2**22, 2**18, 2**8
_DRAWS_AT_ONCE = 2**18


class SampleStream(Protocol):
    def position(self) -> dict[str, Any]: ...
    def take(self, count: int, rank: int = 0, ranks: int = 1) -> list[Sample]: ...
    def skip(self, count: int) -> None: ...
    def next_source(self) -> str: ...


@dataclass(frozen=True)
class _Ready:
    shard_length: int  # in sequences
    end: int  # of those that are ready
    sequences: Stretch | Sequences


@dataclass
class _Cursor:
    seq_len: int
    shard: int = 0
    sequence: int = 0


class Blend:
    def __init__(
        self, splits: Sequence[Split], shares: Sequence[float], seq_len: int, seed: int, position: dict[str, Any]
    ) -> None:
        """`position` is what an earlier blend's `position()` gave, or empty."""
        self._splits, self._bounds, self._seed = splits, list(accumulate(shares))[:-1], seed
        self._drawn, self._start = position.get("drawn", 0), position
        # Sources that this stage leaves out keep their place for a later one.
        self._cursors = {name: _Cursor(**cursor) for name, cursor in position.get("sources", {}).items()}
        self._shares, self._ready = shares, dict[str, _Ready]()
        for split in splits:
            name = split.corpus.fingerprint
            if self._drawn and name not in self._cursors:
                log.info("%s is new to this run, or has changed: it is read from its start.", split.corpus.name)
            cursor = self._cursors.setdefault(name, _Cursor(seq_len))
            if cursor.seq_len != seq_len:
                log.info("data.seq_len changed, so %s goes on from its next shuffled shard.", split.corpus.name)
                self._cursors[name] = _Cursor(seq_len, cursor.shard + (cursor.sequence > 0))

    def position(self) -> dict[str, Any]:
        cursors = {name: asdict(cursor) for name, cursor in self._cursors.items()}
        return self._start | {"drawn": self._drawn, "sources": cursors}

    def take(self, count: int, rank: int = 0, ranks: int = 1) -> list[Sample]:
        """Moves on by `count` sequences, and reads this data-parallel rank's share of them."""
        drawn = [self._draw() for _ in range(count)]
        return [shard[index] for shard, index in drawn[rank::ranks]]

    def skip(self, count: int) -> None:
        """Moves on as `take` would, and reads no tokens."""
        counts, end = np.zeros(len(self._splits), np.int64), self._drawn + count
        for first in range(self._drawn, end, _DRAWS_AT_ONCE):
            draws = np.arange(first + 1, min(first + _DRAWS_AT_ONCE, end) + 1, dtype=np.uint64)
            sources = np.searchsorted(self._bounds, draws * np.uint64(_GOLDEN_64) / 2.0**64, "right")
            counts += np.bincount(sources, minlength=len(counts))
        self._drawn = end
        for source in np.flatnonzero(counts).tolist():
            split = self._splits[source]
            self._ready.pop(split.corpus.fingerprint, None)
            cursor = self._cursors[split.corpus.fingerprint]
            cursor.sequence += int(counts[source])
            while cursor.sequence > (length := split.shard_length(cursor.shard, cursor.seq_len, self._seed)):
                cursor.shard, cursor.sequence = cursor.shard + 1, cursor.sequence - length

    def next_source(self) -> str:
        return self._splits[self._source_of(self._drawn + 1)].corpus.name

    def _source_of(self, draw: int) -> int:
        return bisect(self._bounds, draw * _GOLDEN_64 % 2**64 / 2**64)

    def _draw(self) -> tuple[Stretch | Sequences, int]:
        self._drawn += 1
        source = self._source_of(self._drawn)
        name = self._splits[source].corpus.fingerprint
        cursor, ready = self._cursors[name], self._ready.get(name)
        while ready is None or cursor.sequence >= ready.end:
            if ready is not None and cursor.sequence >= ready.shard_length:
                cursor.shard, cursor.sequence = cursor.shard + 1, 0
            ready = self._ready[name] = self._made_ready(source, cursor)
        cursor.sequence += 1
        return ready.sequences, cursor.sequence - 1

    def _made_ready(self, source: int, cursor: _Cursor) -> _Ready:
        shard = self._splits[source].shard(cursor.shard, cursor.seq_len, self._seed)
        if not isinstance(shard, Packed) or cursor.sequence >= len(shard):
            return _Ready(len(shard), len(shard), shard)
        spans = min(max(round(self._shares[source] * SPANS_READY), FEWEST_OF_ONE), MOST_OF_ONE)
        stretch = shard.stretch(cursor.sequence, spans)
        return _Ready(len(shard), stretch.held.stop, stretch)
