import json
import shutil
import struct
import threading

import pytest
import torch
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from hdtrain.distributed import speed
from hdtrain.partition.flops import training_flops
from hdtrain.stored import open_model
from hdtrain.training.monitoring import trackers
from tests.support.commands import hdtrain, metrics, small_run, write_jsonl
from tests.support.processes import Ranks
from tests.support.sabotage import wrap

SETTINGS = ("+stage=hd2", "train.steps=4", "checkpoint.every=2", "model.layers=2", "model.mirror_layers=0")
TRACKED = ("wandb.project=tests", "wandb.mode=offline", "tensorboard.enabled=true")


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patched:
        patched.setenv("WANDB_MODE", "offline")
        patched.setenv("WANDB_ERROR_REPORTING", "false")
        for kind in ("CONFIG", "CACHE", "DATA"):
            patched.setenv(f"WANDB_{kind}_DIR", str(tmp_path_factory.mktemp("wandb")))
        yield
        wandb.teardown()


@pytest.fixture(scope="module")
def requeued(tmp_path_factory, corpus, offline):
    """hd2 ran to step 4, and then again from step 2 at another rate."""
    folder = tmp_path_factory.mktemp("requeued")
    said = hdtrain("train", *small_run(folder, corpus, *SETTINGS, *TRACKED)).err
    shutil.rmtree(folder / "hd2/step_0000004")
    said += hdtrain("train", *small_run(folder, corpus, *SETTINGS, *TRACKED, "optim.lr=0.01")).err
    assert "Warning" not in said, said
    return folder


def wandb_records(path):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, holding fragments that each have a 7-byte header."""
    content, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (left := -at % 2**15) and left < 7:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        record, at = record + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # whole, or a last fragment
            yield Record.FromString(record)
            record = b""


def wandb_sessions(stage_folder):
    for path in sorted(stage_folder.glob("wandb/offline-run-*/*.wandb")):
        records = list(wandb_records(path))
        run = next(record.run for record in records if record.HasField("run"))
        history = [record.history.item for record in records if record.HasField("history")]
        lines = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in line} for line in history]
        yield run, [record.metric for record in records if record.HasField("metric")], lines


def test_wandb_has_one_run_a_stage_and_keeps_replayed_steps(requeued):
    ((other, _, _),) = wandb_sessions(requeued / "hd1")
    (first, _, before), (second, axes, after) = wandb_sessions(requeued / "hd2")
    assert first.run_id == second.run_id != other.run_id
    assert (first.project, first.run_group, other.run_group) == ("tests", requeued.name, requeued.name)
    assert [line["step"] for line in before + after] == [0, 1, 2, 3, 4, 3, 4]
    assert [(axis.glob_name, axis.step_metric) for axis in axes if axis.glob_name] == [("*", "step")]
    for sent, line in zip(before[1:3] + after, metrics(requeued / "hd2"), strict=True):
        assert {key: sent[key] for key in line} == line
    assert {item.key: json.loads(item.value_json) for item in second.config.update}["optim"]["lr"] == 0.01


def test_tensorboard_replaces_replayed_steps(requeued):
    events = EventAccumulator(str(requeued / "hd2/tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == [1, 2, 3, 4]
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in metrics(requeued / "hd2")])


@pytest.mark.parametrize("method", ["wandb.init", "wandb.Run.log"])
@pytest.mark.parametrize("stalls", [False, True])
def test_a_wandb_failure_never_stops_training(method, stalls, tmp_path, corpus, monkeypatch):
    released = threading.Event()

    def broken(*arguments, **options):
        if stalls:
            released.wait()
        raise ConnectionError("no network")

    monkeypatch.setattr(method, broken)
    if stalls:
        monkeypatch.setattr(trackers, "UPLOAD_SECONDS", 0.1)
    said = hdtrain("train", *small_run(tmp_path, corpus, *SETTINGS, *TRACKED[:2], "+stage=hd1")).err
    released.set()
    assert said.count("W&B did not finish" if stalls else "training goes on without it: no network") == 1
    assert len(metrics(tmp_path / "hd1")) == 4


def test_without_a_peak_rate_one_is_measured(tmp_path, corpus):
    said = hdtrain("train", *small_run(tmp_path, corpus, "+stage=hd1", "train.steps=1", "train.peak_tflops=null")).err
    assert said.count("TFLOP/s, a measured matmul's rate") == 1
    (line,) = metrics(tmp_path / "hd1")
    assert line["mfu"] == pytest.approx(line["flops_per_second"] / speed.matmul_rate(torch.float32))


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        *(("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA H200 NVL", 835), ("NVIDIA H20", 148)),
        *(("NVIDIA A100-SXM4-40GB", 312), ("NVIDIA A100 80GB PCIe", 312), ("NVIDIA GeForce RTX 4090", 165)),
        *(("NVIDIA GeForce RTX 4090 Laptop GPU", 7), ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 7), ("NVIDIA L40", 7)),
    ],
)
def test_only_a_known_card_has_its_data_sheets_peak(name, tflops, monkeypatch):
    monkeypatch.setattr(speed.world, "device", lambda: torch.device("cuda"))
    monkeypatch.setattr(speed, "device_name", lambda: name)
    monkeypatch.setattr(speed, "matmul_rate", lambda dtype: 7e12)
    peak = speed.peak_rate(None, torch.bfloat16)
    assert peak.flops_per_second == tflops * 1e12 and ("data sheet" in peak.source) == (tflops != 7)
    assert speed.peak_rate(5, torch.bfloat16).flops_per_second == 5e12


def test_tokens_per_second_leaves_out_padding(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", 8 * [{"input_ids": [1] * 20, "labels": [-100] + [1] * 19}])
    run = small_run(tmp_path / "run", data, "+stage=hd1", "train.steps=1", "data.chat=true", "data.valid_fraction=0")
    hdtrain("train", *run, "data.tokenizer=bytes", "data.chat_template='{{ messages }}'")
    (line,) = metrics(tmp_path / "run/hd1")
    assert line["tokens_per_second"] * line["step_time"] == pytest.approx(4 * 20)


def test_costs_and_expert_load(tmp_path, corpus, monkeypatch):
    steps = []

    def record(original, trainer, samples, *arguments):
        steps.append((samples, original(trainer, samples, *arguments)))
        return steps[-1][1]

    wrap("hdtrain.step.trainer:Trainer.step", record, monkeypatch.setattr)
    settings = (*SETTINGS, "train.steps=2", "train.peak_tflops=0.5")
    hdtrain("train", *small_run(tmp_path / "one", corpus, *settings))
    assert not list(tmp_path.glob("one/*/wandb")) + list(tmp_path.glob("one/*/tensorboard"))
    lines = [(stage, line) for stage in ("hd1", "hd2") for line in metrics(tmp_path / "one" / stage)]
    total = 0
    for (stage, line), (samples, result) in zip(lines, steps, strict=True):
        assert all(sample.real.all() for sample in samples)
        lengths = [length for sample in samples for length in sample.lengths]
        total += (flops := training_flops(open_model(str(tmp_path / "one" / stage)).plan, lengths))
        assert (line["flops"], line["total_flops"]) == (flops, total)
        assert line["mfu"] == pytest.approx(flops / line["step_time"] / 0.5e12)
        assert line["tokens_per_second"] == pytest.approx(128 / line["step_time"]) and 0.1 < line["memory_gib"] < 100
        relative = [(rows / layer.mean()).item() for layer in result.expert_load for rows in layer]
        assert (line["expert_load_min"], line["expert_load_max"]) == pytest.approx((min(relative), max(relative)))
    saved = json.loads((tmp_path / "one/hd2/expert_load.json").read_text())
    assert saved == {"step": 2, "load": [(layer / layer.sum()).tolist() for layer in steps[-1][1].expert_load]}

    for layout in ("parallel.tp=1", "parallel.tp=2"):
        Ranks(2, small_run(tmp_path / layout[-1], corpus, *settings, "+stage=hd1", layout), tmp_path / "log").succeed()
        for two, one in zip(metrics(tmp_path / layout[-1] / "hd1"), metrics(tmp_path / "one/hd1"), strict=True):
            assert two["flops"] == one["flops"] and two["mfu"] == pytest.approx(two["flops_per_second"] / 1e12)


def test_the_profiler_records_one_step(tmp_path, corpus):
    hdtrain("train", *small_run(tmp_path, corpus, *SETTINGS, "+stage=hd1", "train.profile_step=2"))
    (path,) = tmp_path.glob("hd1/trace_*")
    operations = [event["name"] for event in json.loads(path.read_text())["traceEvents"]]
    assert path.name == "trace_step2_rank0.json" and "aten::mm" in operations
    assert operations.count("Optimizer.step#AdamW.step") == 1
