"""One packed sequence."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

NO_TARGET = -1


@dataclass(frozen=True)
class Sample:
    tokens: np.ndarray  # [length] int64
    targets: np.ndarray  # [length] int64, or NO_TARGET
    real: np.ndarray  # [length] bool: false for padding
    lengths: tuple[int, ...]  # of the documents, the padding as one more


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
    return Sample(tokens, np.pad(sample.targets, (0, added), constant_values=NO_TARGET), real, (*sample.lengths, added))
