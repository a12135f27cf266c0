"""Which tokens each context-parallel rank holds, and which others its queries see. All is worked out on the host.

A sequence is cut into 2·cp chunks, and rank r holds the rth from each end. So in one long document every rank has
as many pairs of a query and a key, and no number of heads need divide by cp.
"""

from functools import cached_property

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from hdkernels.documents import Documents, to_device
from hdkernels.exchange import Exchange


def _ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    sizes = stops - starts
    return np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())


class ContextShard:
    """A piece is the part of one document that lies in one chunk. Tokens are numbered through the micro-batch."""

    def __init__(self, documents: Documents, chunk: int, group: dist.ProcessGroup) -> None:
        self.documents, self.group = documents, group
        offsets, ranks = np.array(documents.offsets), group.size()
        cuts = np.union1d(offsets, np.arange(0, documents.total, chunk))
        self._starts, self._stops = cuts[:-1], cuts[1:]
        self._document_starts = offsets[np.searchsorted(offsets, self._starts, "right") - 1]
        place = self._starts // chunk % (2 * ranks)
        self._owners = np.minimum(place, 2 * ranks - 1 - place)
        self._token_owners = np.repeat(self._owners, self._stops - self._starts)
        self._by_rank = np.argsort(self._token_owners, kind="stable")
        self.own = self._by_rank.reshape(ranks, -1)[group.rank()]
        self._exchanges: dict[tuple[int | None, bool], Exchange] = {}

    @property
    def positions(self) -> np.ndarray:
        """Of this rank's tokens, within their documents."""
        return self.own - np.repeat(self._document_starts, self._stops - self._starts)[self.own]

    @cached_property
    def orders(self) -> tuple[Tensor, Tensor]:
        """The tokens rank by rank, and the index that puts those back in order."""
        return self._on_device(self._by_rank), self._on_device(np.argsort(self._by_rank))

    def exchange(self, window: int | None, *, own_token: bool = True) -> Exchange:
        """For queries that see `window` tokens. Without `own_token` they leave out the last of those, their own."""
        if (window, own_token) not in self._exchanges:
            self._exchanges[window, own_token] = self._exchange(window, int(not own_token))
        return self._exchanges[window, own_token]

    def _exchange(self, window: int | None, lag: int) -> Exchange:
        total, ranks = self.documents.total, self.group.size()
        first_queries = np.maximum(self._starts, self._document_starts + lag)
        # A whole window, and not one token less: a row sees some streams of the token at its edge.
        first_keys = np.maximum(self._document_starts, self._starts - (window or total))
        pieces = [(self._owners == rank) & (first_queries < self._stops) for rank in range(ranks)]

        def keys_of(rank: int) -> np.ndarray:
            return _ranges(first_keys[pieces[rank]], self._stops[pieces[rank]] - lag)

        def wanted_by(rank: int) -> np.ndarray:
            wanted = np.zeros(total, bool)
            wanted[keys_of(rank)] = True
            return wanted

        leaving = [np.flatnonzero(wanted_by(rank)[self.own]) for rank in range(ranks)]
        arriving = self._by_rank[wanted_by(self.group.rank())[self._by_rank]]
        places = np.empty(total, np.int64)
        places[arriving] = np.arange(len(arriving))

        mine = pieces[self.group.rank()]
        lengths, key_lengths = (self._stops - first_queries)[mine], (self._stops - lag - first_keys)[mine]
        queries = np.searchsorted(self.own, _ranges(first_queries[mine], self._stops[mine]))
        return Exchange(
            self.group,
            tokens=len(self.own),
            leaving=self._on_device(np.concatenate(leaving)),
            sent=list(map(len, leaving)),
            received=np.bincount(self._token_owners[arriving], minlength=ranks).tolist(),
            keys=self._on_device(places[keys_of(self.group.rank())]),
            queries=self._on_device(queries),
            own_keys=self._on_device(_ranges(np.cumsum(key_lengths) - lengths, np.cumsum(key_lengths))),
            # Documents cannot be empty. `AcrossRanks` reads none where it has no queries.
            documents=Documents(lengths, self.documents.device, key_lengths) if len(lengths) else self.documents,
        )

    def _on_device(self, index: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(index), self.documents.device)
