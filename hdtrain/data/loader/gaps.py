"""A stream of sequences with some left out."""

from collections.abc import Iterable, Iterator
from typing import Any

from hdtrain.data.loader.blend import SampleStream
from hdtrain.data.loader.custom import POSITION
from hdtrain.data.sample import Sample


def passed(position: dict[str, Any]) -> int:
    """The sequences before a position, read or left out, from blends and from the user's own code."""
    return int(position.get("drawn", 0) + position.get(POSITION, 0))


def stretches(start: int, count: int, gaps: Iterable[range]) -> Iterator[range]:
    """The places of the first `count` sequences from `start` on that lie in no gap."""
    for gap in sorted(gaps, key=lambda gap: gap.start):
        if before := min(count, max(0, gap.start - start)):
            yield range(start, start + before)
        start, count = max(start + before, gap.stop), count - before
    if count:
        yield range(start, start + count)


class WithGaps:
    """It crosses a gap only for a sequence behind it. So a checkpoint's position is the same with any gap after it."""

    def __init__(self, stream: SampleStream, gaps: Iterable[range]) -> None:
        self._stream, self._gaps, self._passed = stream, list(gaps), passed(stream.position())

    def position(self) -> dict[str, Any]:
        return self._stream.position()

    def take(self, count: int, rank: int = 0, ranks: int = 1) -> list[Sample]:
        samples = []
        for stretch in stretches(self._passed, count, self._gaps):
            self._skip_to(stretch.start)
            samples += self._stream.take(len(stretch), rank, ranks)
            self._passed, rank = stretch.stop, (rank - len(stretch)) % ranks
        return samples

    def skip(self, count: int) -> None:
        for stretch in stretches(self._passed, count, self._gaps):
            self._skip_to(stretch.stop)

    def next_source(self) -> str:
        self._skip_to(next(stretches(self._passed, 1, self._gaps)).start)
        return self._stream.next_source()

    def _skip_to(self, place: int) -> None:
        if place > self._passed:
            self._stream.skip(place - self._passed)
            self._passed = place
