"""One packed sequence."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np

NO_TARGET = -1


@dataclass(frozen=True)
class Sample:
    tokens: np.ndarray  # [length] int64
    targets: np.ndarray  # [length] int64, or NO_TARGET
    real: np.ndarray  # [length] bool: false for padding
    lengths: tuple[int, ...]  # of the documents, the padding as one more
    fields: dict[str, np.ndarray] = field(default_factory=dict)  # further values for an objective, each [length]

    @property
    def document_lengths(self) -> list[int]:
        """Without the padding."""
        starts = accumulate(self.lengths, initial=0)
        return [length for length, start in zip(self.lengths, starts, strict=False) if self.real[start]]


def count_targets(sample: Sample) -> int:
    return int((sample.targets != NO_TARGET).sum())


def pack(pieces: Iterable[np.ndarray], length: int) -> Sample:
    """Lays documents end to end. The last may run one token over: that token is a target only."""
    tokens, targets = np.zeros(length, np.int64), np.full(length, NO_TARGET, np.int64)
    lengths, used = [], 0
    for piece in pieces:
        count = min(len(piece), length - used)
        if count:
            tokens[used : used + count] = piece[:count]
            following = piece[1 : count + 1]
            targets[used : used + len(following)] = following
            lengths.append(count)
            used += count
    if used < length:
        lengths.append(length - used)
    return Sample(tokens, targets, np.arange(length) < used, tuple(lengths))


def padded(sample: Sample, length: int) -> Sample:
    """The same, with padding up to `length` as one more document."""
    added = length - len(sample.tokens)
    if not added:
        return sample
    tokens, real = np.pad(sample.tokens, (0, added)), np.pad(sample.real, (0, added))
    targets = np.pad(sample.targets, (0, added), constant_values=NO_TARGET)
    fields = {name: np.pad(values, (0, added)) for name, values in sample.fields.items()}
    return Sample(tokens, targets, real, (*sample.lengths, added), fields)


def blank_like(sample: Sample) -> Sample:
    """Padding alone."""
    fields = {name: np.zeros_like(values) for name, values in sample.fields.items()}
    return replace(pack([], len(sample.tokens)), fields=fields)
