"""`hdtrain prepare --submit`."""

import json
import os
import stat
from pathlib import Path

import pytest

from hdtrain.cluster import array, slurm
from tests.cluster.slurm_queue import wait_for
from tests.data.support import byte_tokens, megatron_reads
from tests.support.commands import hdtrain, refusal, write_jsonl

ODD = "it's $(touch run) `touch run` 100%j;"


def command(count, *options, files=None):
    Path(ODD).mkdir(exist_ok=True)
    for at in range(files or count):
        if not (path := Path(ODD, f"{at:04}.jsonl")).exists():
            write_jsonl(path, [{"text": f"document {at}"}])
    return ["prepare", ODD, *options, "--tokenizer=bytes", f"--output=out {ODD}/web", f"--submit={count}"]


def test_the_scripts_ask_for_cpus_alone_and_for_at_most_a_thousand_tasks(tmp_path, monkeypatch, shellcheck):
    monkeypatch.chdir(tmp_path)
    keys = ["cluster=pyxis", "cluster.container.image=docker://a/b", "cluster.setup=['export HF_TOKEN=abc']"]
    scripts = hdtrain(*command(1002, *keys, "cluster.partition=cpu"), "--dry-run").out
    assert "--array=0-999\n" in scripts and "--array=0-1\n" in scripts and "$((1000 + " in scripts
    assert "--partition=cpu" in scripts and "--container-image=docker://a/b" in scripts
    assert "--gres" not in scripts and "--mem" not in scripts and "abc" not in scripts
    assert os.listdir() == [ODD]
    Path("job.sh").write_text(hdtrain(*command(2), "--dry-run").out)
    shellcheck(tmp_path / "job.sh")
    assert "Take out cluster.nodes" in refusal(*command(2, "cluster.nodes=2"), "--dry-run")
    assert "Did you mean cluster.partition" in refusal(*command(2, "cluster.partiton=a"), "--dry-run")


def test_the_size_of_an_array_follows_the_cluster(monkeypatch):
    limits = {"MaxArraySize  = 100001": 3, "MaxArraySize = 999": 2, "MaxArraySize = 1001\nX = max_array_tasks=50": 1}
    for text, digits in limits.items():
        monkeypatch.setattr(slurm, "configuration", lambda text=text: text)
        assert array.task_digits() == digits


@pytest.mark.long
def test_an_array_makes_the_shards_and_a_repeat_queues_only_what_is_lacking(queue, monkeypatch):
    def tasks():
        return sorted(queue.call("squeue", "--array", "--noheader", "--format=%i").split())

    def numbers(outcome):
        return [line.split()[0] for line in outcome.out.splitlines()]

    monkeypatch.setattr(array, "MOST_DIGITS", 1)
    held = command(12, "cluster.sbatch_options=['--hold']", "cluster.setup=['export HF_TOKEN=abc']")
    folder = Path(f"out {ODD}/web.shards")
    for at in (0, 1, 2, 4, 5, 6, 7, 8, 10):
        hdtrain("prepare", ODD, "--tokenizer=bytes", f"--output=out {ODD}/web", f"--shard={at}/12")
    first, second = numbers(hdtrain(*held))
    assert tasks() == [f"{first}_3", f"{first}_9", f"{second}_1"]
    assert "Queued nothing" in hdtrain(*held).err
    assert f"scancel {first} {second}" in refusal(*held, "--text-field=body", "--overwrite")

    queue.call("scancel", f"{first}_9")
    wait_for(lambda: len(tasks()) == 2)
    (third,) = numbers(hdtrain(*held))
    assert tasks() == [f"{first}_3", f"{second}_1", f"{third}_9"]
    queue.call("scontrol", "release", f"{first}_3,{second},{third}")
    wait_for(lambda: not tasks())

    logs = {path.stem: path.read_text() for path in folder.glob("slurm/*.log")}
    assert sorted(logs) == ["00003", "00009", "00011"] and "Shard 11/12 is written" in logs["00011"], logs
    assert "Every shard is finished" in hdtrain(*held).err and not tasks()
    read = [document for at in range(12) for document in megatron_reads(folder / f"{at:05}")]
    assert read == byte_tokens([f"document {at}" for at in range(12)]) and not Path("run").exists()
    holders = [path for path in folder.rglob("*") if path.is_file() and b"=abc" in path.read_bytes()]
    assert holders and {stat.S_IMODE(path.stat().st_mode) for path in holders} == {0o600}
    assert json.loads((folder / "shards.json").read_text())["format"] == 1
