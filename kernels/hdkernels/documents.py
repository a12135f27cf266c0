"""Where the packed documents of a micro-batch begin and end."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate, pairwise

import torch


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    # A copy from memory that is not pinned may wait for the device.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Documents:
    """Document lengths, held on the host so that no kernel call waits for the device.

    Build one per micro-batch: every layer then shares its `cu_seqlens`. With `key_lengths` these are the queries
    alone, each run of them the end of a longer run of keys.
    """

    def __init__(
        self, lengths: Iterable[int], device: torch.device | str = "cpu", key_lengths: Iterable[int] | None = None
    ) -> None:
        self.lengths = tuple(int(length) for length in lengths)
        if not self.lengths or min(self.lengths) < 1:
            raise ValueError(f"Every document needs at least one token, but the lengths are {self.lengths}.")
        self.device = torch.device(device)
        self.offsets = (0, *accumulate(self.lengths))
        self.total = self.offsets[-1]
        self.longest = max(self.lengths)
        self._stretched = {1: self}
        self.keys: Documents = self if key_lengths is None else Documents(key_lengths, device)
        if any(keys < queries for keys, queries in zip(self.keys.lengths, self.lengths, strict=True)):
            raise ValueError(f"The queries, {self.lengths}, must be among the keys, {self.keys.lengths}.")

    @cached_property
    def cu_seqlens(self) -> torch.Tensor:
        return to_device(torch.tensor(self.offsets, dtype=torch.int32), self.device)

    @cached_property
    def positions(self) -> torch.Tensor:
        """[total]: each token's index within its document."""
        starts = torch.tensor(self.offsets[:-1]).repeat_interleave(torch.tensor(self.lengths))
        return to_device(torch.arange(self.total) - starts, self.device)

    def spans(self) -> Iterator[tuple[int, int]]:
        return pairwise(self.offsets)

    def in_rows(self, streams: int) -> "Documents":
        """The same documents, counted in rows."""
        if streams not in self._stretched:
            keys = None if self.keys is self else self.keys.in_rows(streams).lengths
            self._stretched[streams] = Documents((length * streams for length in self.lengths), self.device, keys)
        return self._stretched[streams]
