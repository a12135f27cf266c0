"""The validation curves of a blend's sources."""

import json
from collections import Counter
from itertools import product

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hdtrain.data.loader.groups import named_groups
from hdtrain.data.read.sources import Source
from tests.data.support import megatron_writes, stage_data
from tests.support.commands import hdtrain, metrics, small_run, write_jsonl


def listed(*names, **fields):
    return [Source(name, **fields) for name in names]


def numbered(pattern, **fields):
    return listed(*map(pattern.format, range(500)), **fields)


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        (listed("/home/me/papers/", "~/Web.JSONL.gz", "builtin:python"), {"papers": 1, "Web": 1, "builtin-python": 1}),
        (
            listed("/mnt/a/web/train.json", "/mnt/a/code/train.json", "c4.en"),
            {"web-train": 1, "code-train": 1, "c4-en": 1},
        ),
        (listed("s3://me:secret@bucket/web/*.parquet?sig=secret", "code/[0-9]*.jsonl"), {"web": 1, "code": 1}),
        (listed("news-2023.jsonl", "news-2024.shards", "taken"), {"news-2023": 1, "news-2024": 1, "taken-2": 1}),
        (listed("a.jsonl") + listed("a.jsonl", text_field="<b>"), {"a": 1, "a-b": 1}),
        (numbered("web/{}.bin", glob="web/*") + listed("code_text_document"), {"web": 500, "code": 1}),
        (numbered("d/c4_{}_text_document") + numbered("d/code-{:04}.bin"), {"c4": 500, "code": 500}),
        (numbered("d/a/{:x}.bin", glob="d/**") + numbered("d/b/{:x}.bin", glob="d/**"), {"a": 500, "b": 500}),
        (numbered("web/{:x}.bin", glob="web/*"), {}),
        (numbered("web/part-{}"), {}),
        (listed("web"), {}),
    ],
)
def test_groups_and_their_names(sources, expected):
    groups = named_groups(sources, [1] * len(sources), taken=["taken"])
    assert {name: len(places) for name, places in groups.items()} == expected


def test_a_light_source_gets_as_much_held_out_text_and_none_of_it_is_trained_on(tmp_path):
    documents = {"web": range(200), "replay": range(200, 250)}  # each repeats an id of its own
    for name, ids in documents.items():
        megatron_writes(tmp_path / name, [[[each] * 16] for each in ids], np.uint16)
    keys = f"data.train=[95,{tmp_path}/web,5,{tmp_path}/replay]", "data.valid_fraction=0.1", "data.valid_sequences=8"
    data = stage_data(tmp_path / "run", *keys)
    trained = {int(token) for sample in data.blend({}).take(1000) for token in sample.tokens}
    for name, ids in documents.items():
        held = {int(token) for sample in data.source_validation[name] for token in sample.tokens}
        assert len(held) == 4 and held <= set(ids) - trained and len(trained & set(ids)) == 0.9 * len(ids)

    given = stage_data(tmp_path / "run", *keys, f"data.valid={tmp_path}/web")
    assert not given.source_validation and "For a curve each" in list(given.describe())[-1]
    given = stage_data(tmp_path / "run", *keys, f"data.valid=[{tmp_path}/replay,{tmp_path}/web]")
    assert list(given.source_validation) == ["replay", "web"]


def test_many_sources_cost_twice_the_main_set(tmp_path):
    names = list(map("".join, product("abcdef", repeat=2)))
    for at, name in enumerate(names):
        megatron_writes(tmp_path / name, [[[at] * 16]] * (40 + at), np.uint16)
    blend = ",".join(str(tmp_path / name) for name in names)
    data = stage_data(tmp_path / "run", f"data.train=[{blend}]", "data.valid_fraction=0.1", "data.valid_sequences=24")
    assert set(data.source_validation) == {*names[-23:], "others"}
    assert Counter(map(len, data.source_validation.values())) == {2: 24}


def test_a_curve_is_that_of_its_source_alone_and_starts_at_the_base(tmp_path, corpus):
    kilns = write_jsonl(tmp_path / "kilns.jsonl", [{"text": f"The kiln has {at} marks."} for at in range(60)])
    tiny = "model.layers=1", "model.mirror_layers=0", "model.moe.experts=0", "+stage=hd1", "train.steps=1"
    hdtrain("train", *small_run(tmp_path / "base", kilns, *tiny, "data.valid_sequences=2"))
    keys = [key for key in small_run(tmp_path / "run", f"[19,{corpus},1,{kilns}]") if not key.startswith("model.")]
    keys += "+stage=hd2", f"init.checkpoint={tmp_path}/base/hd1", "train.steps=1", "data.valid_sequences=4"
    assert "kilns (2)" in hdtrain("train", *keys, "tensorboard.enabled=true").err

    (base,), (last,) = metrics(tmp_path / "base/hd1"), metrics(tmp_path / "run/hd2")
    before = json.loads((tmp_path / "run/hd2/expansion.json").read_text())["before"]
    assert before["valid_bpb/kilns"] == pytest.approx(base["valid_bpb"], rel=1e-6) != before[f"valid_bpb/{corpus.stem}"]
    events = EventAccumulator(str(tmp_path / "run/hd2/tensorboard")).Reload().Scalars("valid_loss/kilns")
    expected = {0: base["valid_loss"], 1: last["valid_loss/kilns"]}
    assert {each.step: each.value for each in events} == pytest.approx(expected, rel=1e-6)
