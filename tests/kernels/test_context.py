"""What each context-parallel rank holds and fetches, and kernels with more keys than queries."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hdkernels import Documents, cpp_attention, torch_cpu
from hdkernels.context import ContextShard
from hdtrain.doctor.attention import check_earlier_keys


def shards(lengths, ranks):
    groups = [SimpleNamespace(size=lambda: ranks, rank=lambda rank=rank: rank) for rank in range(ranks)]
    return [ContextShard(Documents(lengths), sum(lengths) // (2 * ranks), group) for group in groups]


@pytest.mark.parametrize("backend", [torch_cpu, cpp_attention])
@pytest.mark.parametrize("window", [None, 2, 5, 50, 181, 200])
def test_the_last_queries_of_each_document_match_a_dense_mask(backend, window):
    finding = check_earlier_keys("", backend, window, torch.float32, 16)
    assert finding.passed, finding


def test_the_check_finds_a_mask_that_begins_at_the_first_key():
    def forward(q, k, v, documents, window):
        first = torch.cat(
            [torch.arange(at, at + n) for at, n in zip(documents.keys.offsets, documents.lengths, strict=False)]
        )
        return torch_cpu.forward(q, k[first], v[first], Documents(documents.lengths), window)

    wrong = SimpleNamespace(forward=forward, backward=torch_cpu.backward)
    assert not check_earlier_keys("", wrong, None, torch.float32, 16).passed


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_ranks_get_about_equal_work(ranks):
    def pairs(lengths):
        return np.array([(shard.positions + 1).sum() for shard in shards(lengths, ranks)])

    assert len(set(pairs([49152]))) == 1
    cuts = np.unique(np.random.RandomState(0).randint(1, 49152, 1000))
    short = pairs(np.diff([0, *cuts, 49152]))
    assert short.max() < 1.25 * short.mean()


def test_a_rank_fetches_only_what_its_queries_see():
    def from_others(lengths, window):
        exchanges = [shard.exchange(window) for shard in shards(lengths, 4)]
        assert [[each.sent[rank] for each in exchanges] for rank in range(4)] == [each.received for each in exchanges]
        return [sum(each.received) - each.received[rank] for rank, each in enumerate(exchanges)]

    assert from_others([800], None) == [600, 500, 400, 300]
    assert from_others([800], 10) == [10, 20, 20, 10]
    assert from_others([50] * 16, None) == [0, 0, 0, 0]
