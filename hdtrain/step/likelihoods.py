"""The likelihoods of many continuations, from one forward pass over documents that are packed into sequences."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor, nn

from hdtrain.data.sample import Sample, pack, padded
from hdtrain.distributed import world
from hdtrain.model.batch import Batch, on_device
from hdtrain.model.loss import Logits
from hdtrain.objectives.base import HeadResult, Objective
from hdtrain.step.pipeline import run_schedule

ROUND = 32  # passes for each pipeline rank


class _Document(NamedTuple):
    tokens: np.ndarray
    asked: np.ndarray  # [3, any]: a position, the token that may follow it, and the request that asks


class _Reader(Objective):
    """At the head of each sequence in turn, it adds to `totals` what its documents were asked."""

    def __init__(self, sequences: Sequence[list[_Document]], totals: Tensor) -> None:
        self._sequences, self._totals = iter(sequences), totals

    def at_head(self, logits: Logits, batch: Batch) -> HeadResult:
        rows = np.full(len(batch.samples[0].tokens), -1)
        rows[batch.own] = np.arange(len(batch.tokens))
        start, found = 0, [np.zeros((3, 0), np.int64)]
        for tokens, (positions, targets, requests) in next(self._sequences):
            found.append(np.stack([rows[start + positions], targets, requests]))
            start += len(tokens)
        asked = np.concatenate(found, axis=1)
        if (is_own := asked[0] >= 0).any():
            at, targets, requests = on_device(np.ascontiguousarray(asked[:, is_own]))
            self._totals.index_add_(0, requests, logits.likelihoods(at, targets).double())
        zero = self._totals.new_zeros(1)
        return HeadResult(zero[0], zero, zero)


@dataclass(frozen=True)
class PackedRequests:
    """Use it inside `world.layout`."""

    requests: int
    tokens: int  # of all ranks, without padding
    seq_len: int
    length: int  # of a sequence here
    sequences: list[list[_Document]]

    @classmethod
    def of(
        cls, requests: Iterable[Iterable[tuple[list[int], list[int]]]], seq_len: int, micro_batch: int
    ) -> "PackedRequests":
        """A request has windows, each an input and the targets of its last positions. Equal inputs run once."""
        asked, count = defaultdict[bytes, list[np.ndarray]](list), 0
        for windows in requests:
            for tokens, targets in windows:
                columns = range(len(tokens) - len(targets), len(tokens)), targets, [count] * len(targets)
                asked[np.array(tokens, np.int32).tobytes()].append(np.array(columns, np.int32))
            count += 1
        documents = [_Document(np.frombuffer(key, np.int32), np.concatenate(each, 1)) for key, each in asked.items()]
        sizes = [len(document.tokens) for document in documents]
        # As many tokens as a pass of training, whose compiled kernels then serve, unless a document is longer.
        length = seq_len * max(micro_batch, -(-max(sizes, default=0) // seq_len))
        unit = parallel_state.get_data_parallel_world_size() * parallel_state.get_pipeline_model_parallel_world_size()
        sequences = [[documents[at] for at in each] for each in _bins(sizes, length, unit)]
        return cls(count, sum(sizes), seq_len, length, sequences)

    def own_share(self) -> "PackedRequests":
        rank, ranks = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
        return replace(self, sequences=self.sequences[rank::ranks])

    def likelihoods(self, chunks: Sequence[nn.Module], give_up: Callable[[], bool]) -> list[tuple[float, bool]] | None:
        """Each request's log-probability, and whether greedy decoding gives it. Every rank calls this on its share.

        In `give_up` the ranks meet between rounds, so that none gets so far ahead that its wait would be a hang.
        """
        totals = torch.zeros(self.requests, 2, dtype=torch.float64, device=world.device())
        reader, step = _Reader(self.sequences, totals), ROUND * parallel_state.get_pipeline_model_parallel_world_size()
        for first in range(0, len(self.sequences), step):
            if first and give_up():
                return None
            samples = list(map(self._sample, self.sequences[first : first + step]))
            run_schedule(chunks, samples, 1, train=False, objective=reader)
        totals *= parallel_state.get_tensor_model_parallel_rank() == 0
        dist.all_reduce(totals)
        return [(logprob, not misses) for logprob, misses in totals.tolist()]

    def _sample(self, documents: list[_Document]) -> Sample:
        """The padding is in pieces, as attention over a long one would cost more than training's."""
        used = sum(len(document.tokens) for document in documents)
        sample = pack((document.tokens for document in documents), used)
        for length in reversed(range(self.length, used, -self.seq_len)):
            sample = padded(sample, length)
        return sample


def _bins(sizes: Sequence[int], capacity: int, unit: int) -> list[list[int]]:
    """The items' indices, in a multiple of `unit` bins. The largest item goes first, and each into the emptiest bin."""
    bins: list[list[int]] = [[] for _ in range(unit * -(-sum(sizes) // (unit * capacity)))]
    loads = [(0, at) for at in range(len(bins))]
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        if loads[0][0] + sizes[item] > capacity:
            for _ in range(unit):
                heapq.heappush(loads, (0, len(bins)))
                bins.append([])
        load, at = loads[0]
        heapq.heapreplace(loads, (load + sizes[item], at))
        bins[at].append(item)
    return bins
