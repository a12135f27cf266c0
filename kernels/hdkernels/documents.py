"""Where the packed documents of a micro-batch begin and end."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate, pairwise

import torch


class Documents:
    """Document lengths, held on the host so that no kernel call waits for the device.

    Build one per micro-batch: every layer then shares its `cu_seqlens`.
    """

    def __init__(self, lengths: Iterable[int], device: torch.device | str = "cpu") -> None:
        self.lengths = tuple(int(length) for length in lengths)
        if not self.lengths or min(self.lengths) < 1:
            raise ValueError(f"Every document needs at least one token, but the lengths are {self.lengths}.")
        self.device = torch.device(device)
        self.offsets = (0, *accumulate(self.lengths))
        self.total = self.offsets[-1]
        self.longest = max(self.lengths)
        self._stretched = {1: self}

    @cached_property
    def cu_seqlens(self) -> torch.Tensor:
        return self._to_device(torch.tensor(self.offsets, dtype=torch.int32))

    @cached_property
    def positions(self) -> torch.Tensor:
        """[total]: each token's index within its document."""
        starts = torch.tensor(self.offsets[:-1]).repeat_interleave(torch.tensor(self.lengths))
        return self._to_device(torch.arange(self.total) - starts)

    def _to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        # A copy from memory that is not pinned may wait for the device.
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor

    def spans(self) -> Iterator[tuple[int, int]]:
        return pairwise(self.offsets)

    def in_rows(self, streams: int) -> "Documents":
        """The same documents, counted in rows."""
        if streams not in self._stretched:
            self._stretched[streams] = Documents((length * streams for length in self.lengths), self.device)
        return self._stretched[streams]
