from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from hdtrain.data.indexed.corpus import Corpus
from hdtrain.data.loader import packing
from hdtrain.data.loader.blend import Blend
from hdtrain.data.loader.gaps import WithGaps
from hdtrain.data.loader.packing import Packed, Split
from tests.data.support import write_indexed


def numbered_corpus(prefix, lengths, first=0):
    """Every token is its own id, so a sample shows where each came from."""
    documents = [list(range(*ends)) for ends in pairwise(np.cumsum([first, *lengths]))]
    write_indexed(prefix, documents, 100_000)
    return Corpus(str(prefix), prefix.name, 100_000), documents


def pairs(samples):
    return [(t, u) for s in samples for t, u in zip(s.tokens[s.real].tolist(), s.targets[s.real].tolist(), strict=True)]


@pytest.mark.parametrize("shard_tokens", [200, 10**6])
def test_an_epoch_has_every_training_token_once_with_its_successor(tmp_path, shard_tokens, monkeypatch):
    monkeypatch.setattr(packing, "SHARD_TOKENS", shard_tokens)
    corpus, documents = numbered_corpus(tmp_path / "a", np.random.RandomState(0).choice([1, 2, 9, 50], 60))
    split = Split(corpus, 0.1)
    train = [sample for number in range(split.shards) for sample in split.shard(number, 16, seed=0)]
    valid = list(Packed(corpus, split.held_spans, 16, [0]))

    def expected(indices):
        return sorted(pair for index in indices for pair in pairwise([*documents[index], -1]))

    assert len(split.held_documents) == 6
    assert sorted(pairs(valid)) == expected(split.held_documents)
    assert sorted(pairs(train)) == expected(set(range(60)) - set(split.held_documents))
    owner = {token: index for index, document in enumerate(documents) for token in document}
    for sample in (sample for sample in train if sample.real.all()):
        owners = [{owner[token] for token in part} for part in np.split(sample.tokens, np.cumsum(sample.lengths)[:-1])]
        assert all(len(found) == 1 for found in owners) and len(set.union(*owners)) == len(owners)


def test_a_single_document_holds_out_its_end(tmp_path):
    split = Split(numbered_corpus(tmp_path / "a", [200])[0], 0.1)
    assert sorted(token for token, _ in pairs(split.shard(0, 16, 0))) == list(range(180))
    assert split.held_spans.tolist() == [[180, 200]]


@pytest.fixture
def splits(tmp_path):
    return [Split(numbered_corpus(tmp_path / str(first), [30] * 20, first)[0], 0) for first in (0, 70_000)]


def test_a_blend_keeps_its_shares_and_reshuffles_each_epoch(splits):
    samples = Blend(splits, [0.75, 0.25], 10, 0, {}).take(200)
    assert Counter(int(sample.tokens[0] >= 70_000) for sample in samples)[0] == pytest.approx(150, abs=2)
    starts = [sample.tokens[0] for sample in samples if sample.tokens[0] < 70_000]
    assert starts[:60] != starts[60:120] and sorted(starts[:60]) == sorted(starts[60:120])


def test_the_order_survives_a_change_in_the_number_of_ranks(splits):
    expected = [sample.tokens[0] for sample in Blend(splits, [0.5, 0.5], 10, 0, {}).take(160)]
    position, seen = {}, []
    for ranks in (4, 2):
        blends = [Blend(splits, [0.5, 0.5], 10, 0, position) for _ in range(ranks)]
        shares = [blend.take(80, rank, ranks) for rank, blend in enumerate(blends)]
        seen += [sample.tokens[0] for turn in zip(*shares, strict=True) for sample in turn]
        position = blends[0].position()
    assert seen == expected


@pytest.mark.parametrize("drawn", [0, 2**40])
def test_skipping_ends_where_reading_does(drawn, splits, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "SHARD_TOKENS", 200)
    splits.append(Split(numbered_corpus(tmp_path / "a", np.random.RandomState(0).choice([1, 9, 50], 60))[0], 0.1))
    reading, skipping = (Blend(splits, [0.2, 0.3, 0.5], 10, 0, {"drawn": drawn}) for _ in range(2))
    for count in [*range(40), 1500]:
        reading.take(count)
        skipping.skip(count)
        assert skipping.position() == reading.position()
        assert pairs(skipping.take(2)) == pairs(reading.take(2))


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_ranks_share_a_batch_that_has_gaps(ranks, splits):
    gaps = [range(20, 31), range(3, 4), range(6, 8), range(22, 25), range(29, 33)]
    whole = Blend(splits, [0.5, 0.5], 10, 0, {}).take(80)
    expected = [sample for at, sample in enumerate(whole) if not any(at in gap for gap in gaps)]
    for rank in range(ranks):
        position = {}
        for first in range(0, 36, 6):
            stream = WithGaps(Blend(splits, [0.5, 0.5], 10, 0, position), gaps)
            assert pairs(stream.take(6, rank, ranks)) == pairs(expected[first : first + 6][rank::ranks])
            position = stream.position()
