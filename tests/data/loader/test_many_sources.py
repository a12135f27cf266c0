"""Blends of many prefixes, and files that change under a run."""

import os
import zlib
from collections import Counter

import numpy as np
import pytest

from hdtrain.data.indexed import index
from hdtrain.data.loader import blend, packing
from hdtrain.errors import UserError
from tests.data.support import megatron_writes, stage_data, write_indexed

GOLDEN = (
    2751473173,
    {
        "drawn": 1200,
        "sources": {
            "1e9670af79896f2c": {"seq_len": 16, "shard": 16, "sequence": 62},
            "4415e5c819a507fc": {"seq_len": 16, "shard": 2, "sequence": 1},
            "d5424ef6641023fb": {"seq_len": 16, "shard": 4, "sequence": 13},
        },
    },
)


def write_sources(folder, sizes):
    """Source s holds the id s alone."""
    folder.mkdir(exist_ok=True)
    for source, documents in sizes.items():
        megatron_writes(folder / f"part-{source:03}", [[[source] * 16]] * documents, np.uint16)


def drawn(data, count):
    return Counter(int(sample.tokens[0]) for sample in data.blend({}).take(count))


@pytest.mark.parametrize("pattern", ["*", "*.bin", "*.idx", "part-???", "**"])
def test_a_glob_names_prefixes_and_none_stays_open(pattern, tmp_path):
    write_sources(tmp_path / "web", dict.fromkeys(range(40), 2))
    before = len(os.listdir("/proc/self/fd"))
    data = stage_data(tmp_path / "run", f"data.train='{tmp_path}/web/{pattern}'", "data.valid_fraction=0")
    reading = data.blend({})
    assert {int(sample.tokens[0]) for sample in reading.take(200)} == set(range(40))
    assert len(os.listdir("/proc/self/fd")) <= before
    assert next(data.describe()).startswith("40 sources have 1,280 tokens")


def test_the_prefixes_of_a_glob_share_its_weight_by_their_tokens(tmp_path):
    write_sources(tmp_path / "web", {1: 10, 2: 30})
    write_sources(tmp_path / "code", {3: 5})
    weighted = f"data.train=[4,'{tmp_path}/web/*',1,{tmp_path}/code/part-003]"
    assert drawn(stage_data(tmp_path / "run", weighted, "data.valid_fraction=0"), 500) == pytest.approx(
        {1: 100, 2: 300, 3: 100}, abs=2
    )


def test_a_glob_does_not_pass_over_an_unfinished_prefix(tmp_path):
    write_sources(tmp_path / "web", {1: 2, 2: 2})
    (tmp_path / "web/part-002.idx").unlink()
    with pytest.raises(UserError, match=r"part-002\.bin has no .*\.idx beside it"):
        stage_data(tmp_path / "run", f"data.train='{tmp_path}/web/*'")


def overwrite_keeping_the_date(path):
    status = path.stat()
    path.write_bytes(bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    "harm",
    [
        lambda path: os.truncate(path, 10),
        lambda path: path.unlink(),
        overwrite_keeping_the_date,
        lambda path: write_indexed(path.with_suffix(""), [[9] * 16] * 4, 257),
    ],
    ids=["cut", "deleted", "overwritten", "prepared again"],
)
@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_a_file_that_changes_under_a_run_stops_it(harm, suffix, tmp_path):
    write_indexed(tmp_path / "a", [[5] * 16] * 4, 257)
    reading = stage_data(tmp_path / "run", f"data.train={tmp_path}/a", "data.valid_fraction=0").blend({})
    reading.take(1)
    harm(tmp_path / f"a{suffix}")
    with pytest.raises(UserError, match=rf"{tmp_path}/a\.(bin|idx)"):
        for _ in range(5):
            assert set(reading.take(1)[0].tokens) == {5}


@pytest.mark.parametrize("little_at_a_time", [False, True])
def test_the_order_is_that_of_the_last_release(little_at_a_time, tmp_path, monkeypatch):
    """The figures are what commit cc1f096 gives."""
    monkeypatch.setattr(packing, "SHARD_TOKENS", 900)
    if little_at_a_time:
        monkeypatch.setattr(blend, "MOST_OF_ONE", 7)
        monkeypatch.setattr(index, "WINDOW", 16)
    assert order_of_a_blend(tmp_path) == GOLDEN


def order_of_a_blend(folder):
    random = np.random.RandomState(0)
    for name, count in {"a": 300, "b": 7, "c": 90}.items():
        documents = [[random.randint(256, size=size).tolist()] for size in random.choice([1, 3, 20, 70], count)]
        megatron_writes(folder / name, [*documents, []], np.uint16)
    data = stage_data(folder / "run", f"data.train=[{folder}/a,{folder}/b,{folder}/c]", "data.valid_fraction=0.1")
    position, samples = {}, []
    for _ in range(3):
        reading = data.blend(position)
        samples += reading.take(400)
        position = reading.position()
    return zlib.crc32(np.stack([(each.tokens, each.targets) for each in samples]).tobytes()), position
