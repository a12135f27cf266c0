"""`hdtrain rollback` and `hdtrain preview --step`, against the batches that training really took."""

import json
import re
import shutil
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from hdtrain.checkpoint.lock import RunLock
from hdtrain.checkpoint.manifest import Manifest, damage
from hdtrain.checkpoint.rollbacks import is_undone, read_rollbacks
from hdtrain.cluster.job import run_tag
from hdtrain.data.loader.prefetch import Prefetcher
from hdtrain.run.chain import resolve_chain
from hdtrain.run.step_batch import find_batch
from tests.support.chats import write_chats
from tests.support.commands import ROOT, SMALL, file_stamps, hdtrain, metrics, refusal, small_run, write_jsonl
from tests.support.sabotage import STEP, Before, assert_same_run, flip_a_byte, names, scale_gradients

SETTINGS = (
    *("+stage=hd2", "train.steps=4", "checkpoint.every=1", "checkpoint.keep=9", "train.valid_every=2"),
    *("model=tiny-dense", "model.layers=1", "model.mirror_layers=0", "data.valid_sequences=1"),
)


def train(*keys, feed=None):
    """The batches that it took. With `feed`, it gets those in their place."""
    taken, take = [], Prefetcher.take

    def recorded(self, **options):
        samples, position = take(self, **options)
        taken.append(feed[len(taken)] if feed else samples)
        return taken[-1], position

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Prefetcher, "take", recorded)
        hdtrain("train", *keys)
    return taken


def ids(*batches):
    return [[*sample.tokens, *sample.targets] for batch in batches for sample in batch]


def found(keys, stage, *steps):
    chain = resolve_chain([*keys, f"run.until={stage}"], text="prepared")
    batches = (find_batch(chain, step) for step in steps)
    return ids(*(batch.stream.take(batch.config.train.global_batch) for batch in batches))


def contents(folder):
    return {path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture(scope="module")
def whole(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("whole")
    other = write_jsonl(folder / "numbers.jsonl", [{"text": f"{at**3} " * 3} for at in range(700)])

    def keys(run, *more):
        return small_run(run, f"[{corpus},{other}]", *SETTINGS, f"data.cache_dir={folder}/cache", *more)

    stream = found(keys(folder / "unborn", "train.steps=20"), "hd1", *range(1, 21))
    batches = train(*keys(folder / "run"))
    assert ids(*batches) == stream[:32]
    return SimpleNamespace(run=folder / "run", keys=keys, batches=batches, other=other, stream=stream)


@pytest.fixture
def run(whole, tmp_path):
    return shutil.copytree(whole.run, tmp_path / "run")


def batches_of(whole, *numbers):
    return [sequence for number in numbers for sequence in whole.stream[4 * number - 4 : 4 * number]]


def test_without_a_skip_the_run_repeats_and_nothing_is_lost(whole, run):
    (run / "hd2/diverged.json").write_text("{}")
    before = contents(run)
    hdtrain("rollback", run / "hd1", "--to", 3)
    assert before <= contents(run)
    assert names(run / "hd1")[-1] == "step_0000003" and len(metrics(run / "hd1")) == 3
    assert names(run / "hd1/rolled-back-1") == ["step_0000004"] and len(metrics(run / "hd1/rolled-back-1")) == 4
    assert [path.name for path in (run / "hd2").iterdir()] == ["rolled-back-1"]
    aside = [file_stamps(run / stage / "rolled-back-1") for stage in ("hd1", "hd2")]
    train(*whole.keys(run, "checkpoint.keep=1"))
    assert_same_run(run, whole.run)
    assert "with 1 run" in hdtrain("report", run, f"--output={run}/page.html").err
    assert aside == [file_stamps(run / stage / "rolled-back-1") for stage in ("hd1", "hd2")]
    undone = {
        str(path.parent.relative_to(run)): is_undone(Manifest.read(path.parent), read_rollbacks(run))
        for path in run.rglob("hdtrain.json")
    }
    assert undone == {name: "rolled-back" in name for name in undone}
    assert Manifest.read(run / "hd1/step_0000004").progress.seconds > (
        Manifest.read(whole.run / "hd1/step_0000003").progress.seconds
    )


def test_with_a_skip_it_is_a_run_that_is_fed_the_other_batches(whole, run, tmp_path):
    keys, expected = whole.keys(run), batches_of(whole, 1, 2, 5, 6, 7, 8, 9, 10)
    assert "leaves out the 2 batches that followed step 2" in hdtrain("rollback", run / "hd1", "--to=2", "--skip=2").err
    record = (run / "rollbacks.json").read_text()
    assert "That was so before" in hdtrain("rollback", run / "hd1", "--to=2", "--skip=2").err
    assert (run / "rollbacks.json").read_text() == record
    assert found(keys, "hd1", 1, 2, 3, 4) + found(keys, "hd2", 1, 2, 3, 4) == expected
    batches = [*whole.batches[:2], *train(*keys)]
    assert ids(*batches) == expected
    assert found(keys, "hd1", 1, 2, 3, 4) + found(keys, "hd2", 1, 2, 3, 4) == expected
    train(*whole.keys(tmp_path / "reference"), feed=batches)
    assert_same_run(run, tmp_path / "reference")

    shutil.rmtree(run / "hd2")
    for step in (2, 3, 4):
        flip_a_byte(run / f"hd1/step_000000{step}/__0_0.distcp")
    assert ids(*train(*keys, "run.until=hd1")) == batches_of(whole, 2, 5, 6)


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        (["hd1 4 1"], [1, 2, 3, 4, 6, 7, 8, 9]),
        (["hd1 2 3", "hd1 2 1"], [1, 2, 4, 5, 6, 7, 8, 9]),
        (["hd1 2 3", "hd1 2 0"], [1, 2, 3, 4, 5, 6, 7, 8]),
        (["hd1 2 1", "hd1 2", "hd1 1"], [1, 2, 4, 5, 6, 7, 8, 9]),
        (["hd2 1 2", "hd1 1 2"], [1, 4, 5, 8, 9, 10, 11, 12]),
        (["hd1 3 2", "hd1 1 3", "hd1 1 3"], [1, 7, 8, 9, 10, 11, 12, 13]),
    ],
)
def test_rollbacks_compose_by_the_data_and_not_by_the_step(commands, expected, whole, run):
    for stage, step, *skip in map(str.split, commands):
        hdtrain("rollback", run / stage, "--to", step, *(f"--skip={each}" for each in skip))
    keys = whole.keys(run)
    assert found(keys, "hd1", 1, 2, 3, 4) + found(keys, "hd2", 1, 2, 3, 4) == batches_of(whole, *expected)


def test_a_rollback_that_is_cut_short_anywhere_is_refused_and_then_completed(whole, tmp_path, monkeypatch):
    command = ("--to=3", "--skip=1")
    hdtrain("rollback", shutil.copytree(whole.run, tmp_path / "0") / "hd1", *command)
    for moment in count(1):
        run, calls = shutil.copytree(whole.run, tmp_path / str(moment)), count(1)

        def interrupted(move, calls=calls, moment=moment):
            return lambda *paths: (_ for _ in ()).throw(KeyboardInterrupt) if next(calls) == moment else move(*paths)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", interrupted(Path.rename))
            patch.setattr(Path, "replace", interrupted(Path.replace))
            if hdtrain("rollback", run / "hd1", *command, check=False).status == 0:
                break
        if moment in (2, 11):
            assert f"hdtrain rollback {run / 'hd1'} --to 3" in refusal("train", *whole.keys(run))
        hdtrain("rollback", run / "hd1", *command)
        assert contents(run) == contents(tmp_path / "0") and not names(run / "hd2")
    assert moment > 11


def test_refusals_change_nothing(whole, run, tmp_path, monkeypatch):
    flip_a_byte(run / "hd1/step_0000002/__0_0.distcp")
    shutil.copytree(run / "hd1", run / "backup")
    before = contents(run), sorted(run.rglob("*"))
    for stage, arguments, message in [
        ("hd2", "--to=0", "hd2 has 1, 2, 3, 4; backup has 1, 2, 3, 4; hd1 has 1, 2, 3, 4"),
        ("hd1", "--to=2", "__0_0.distcp is damaged"),
        ("hd1", "--to=1 --skip=-1", "--skip is -1"),
        ("hd1/step_0000001", "--to=1", "is a checkpoint"),
        ("hd8", "--to=1", "is no folder"),
        ("backup", "--to=1", "is a copy of the stage hd1"),
        ("", "--to=1", "is a run"),
        ("..", "--to=1", "is no stage"),
    ]:
        assert message in refusal("rollback", run / stage, *arguments.split())
    (lock := RunLock(run)).acquire()
    assert "is in use by process" in refusal("rollback", run / "hd1", "--to=1")
    lock.release()
    assert (contents(run), sorted(run.rglob("*"))) == before

    (run / "slurm").mkdir()
    (squeue := tmp_path / "squeue").write_text(f"#!/bin/sh\necho 17 hd2.run{run_tag(run.resolve())}\n")
    squeue.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "scancel 17" in refusal("rollback", run / "hd1", "--to=1")


def test_preview_follows_the_changes_of_each_resume(whole, run, corpus):
    changed = ("train.global_batch=3", "train.seed=7", f"data.train={whole.other}", "checkpoint.keep=1")
    later = train(*whole.keys(run, "train.steps=6", *changed))
    keys = whole.keys(run, "train.steps=8", "data.seq_len=16", "checkpoint.keep=1")
    coming = found(keys, "hd2", 7, 8)
    assert coming == ids(*train(*keys)) and names(run / "hd2") == ["step_0000004", "step_0000006", "step_0000008"]
    (lock := RunLock(run)).acquire()
    before = file_stamps(run)
    assert found(keys, "hd2", *range(1, 9)) == ids(*whole.batches[4:], *later) + coming

    shown = hdtrain("preview", *keys, "--step=2").out
    assert "Step 2 of hd2, as it was trained: 4 of its 4 sequences" in shown
    learnt = "".join(re.findall("⟦(.*?)⟧", shown.partition("another.")[2])).replace("<|endoftext|>", "")
    targets = [target for sample in whole.batches[5] for target in sample.targets if 0 <= target < 256]
    assert learnt == bytes(targets).decode()
    shown = "".join(hdtrain("preview", *keys, "run.until=hd1", f"--step={step}").out for step in (1, 2, 3, 4))
    sources = re.findall(r"targets, from (\S+)\n(.*)", shown)
    assert {source for source, _ in sources} == {str(corpus), str(whole.other)}
    assert all(re.fullmatch(r"[\d ⟦⟧]*(<\|endoftext\|>⟧?)?", text) for name, text in sources if name != str(corpus))
    assert "hd2 has 8 steps" in refusal("preview", *keys, "--step=9")
    assert file_stamps(run) == before
    lock.release()

    said = hdtrain("rollback", run / "hd2", "--to=4", "--skip=3").err
    assert "data.seq_len 32 → 16" in said
    assert (skip := read_rollbacks(run)[0]).end - skip.start == 3 + 3 + 4


def test_a_run_that_is_lost_after_a_rollback_and_again_while_it_trains_comes_back(whole, tmp_path, monkeypatch):
    keys = whole.keys(
        tmp_path / "run", "+stage=hd1", f"checkpoint.mirror={tmp_path}/mirror", "checkpoint.milestones=[2]"
    )
    train(*keys)
    hdtrain("rollback", tmp_path / "run/hd1", "--to=2", "--skip=2")
    shutil.rmtree(tmp_path / "run")
    with monkeypatch.context() as patch:
        Before(STEP, 1, lambda: (tmp_path / "run").rename(tmp_path / "lost"))(patch.setattr)
        assert "run/hd1 is gone" in refusal("train", *keys)
    assert damage(tmp_path / "run/hd1/step_0000003.rescued") is None
    assert ids(*train(*keys)) == batches_of(whole, 5, 6)
    assert [line["step"] for line in metrics(tmp_path / "run/hd1")] == [1, 2, 3, 4]


def test_of_the_stages_in_its_folder_it_undoes_those_that_came_from_the_undone_steps(run, tmp_path):
    keys = [key for key in SMALL if not key.startswith("model.")]
    keys += [*write_chats(tmp_path, [(f"Say {at}.", f"{at}.") for at in range(40)]), f"run.dir={run}"]
    hdtrain("train", "+stage=sft", *keys, "train.steps=2", "checkpoint.every=1", f"init.checkpoint={run}/hd1")
    hdtrain("rollback", run / "sft", "--to=1")
    assert names(run / "sft") == ["step_0000001"] and len(names(run / "hd2")) == 4
    hdtrain("rollback", run / "hd1", "--to=3")
    assert not names(run / "sft") and not names(run / "hd2")


SOURCE = """
import numpy as np, hdtrain
class Counting(hdtrain.DataSource):
    def sample(self, index, context):
        return hdtrain.pack([np.full(context.seq_len + 1, index)], context.seq_len)
"""


def test_a_divergence_names_the_command_that_undoes_it_also_for_a_data_source(tmp_path, monkeypatch):
    (tmp_path / "source.py").write_text(SOURCE)
    keys = [*SETTINGS[1:-1], "+stage=hd1", f"run.dir={tmp_path}/run", f"data.source={tmp_path}/source.py:Counting"]
    keys += ["data.seq_len=8", "train.global_batch=2", "train.peak_tflops=1", "failures.most_in_a_row=1"]
    with monkeypatch.context() as patch:
        scale_gradients({3: float("nan")}, patch=patch.setattr)
        command = re.search("`hdtrain (rollback .*?)`", refusal("train", *keys))[1]
    assert "from Counting.sample(5)" in hdtrain("preview", *keys, "--step=3").out
    hdtrain(*command.replace("--skip N", "--skip 1").split())
    assert (tmp_path / "run/hd1/rolled-back-1/diverged.json").exists()
    assert [sequence[0] for sequence in ids(*train(*keys))] == [6, 7, 8, 9]
    assert [sequence[0] for sequence in found(keys, "hd1", 2, 3)] == [2, 3, 6, 7]


def test_a_run_of_an_earlier_release_is_previewed_and_rolled_back(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/release/8af08a6", tmp_path / "copy"))
    keys = json.loads(Path("expected.json").read_text())["settings"]["run-lora"]
    stream = found([*keys, "run.dir=new", "train.steps=9"], "hd2", *range(1, 6))
    assert found(keys, "hd2", 1, 2, 3) == stream[:6]
    hdtrain("rollback", "run-lora/hd2", "--to=2", "--skip=1")
    assert ids(*train(*keys, "run.until=hd2")) == stream[6:]
    assert found(keys, "hd2", 1, 2, 3, 4) == stream[:4] + stream[6:]
    with open("corpus.jsonl", "a") as file:
        file.write('{"text": "more"}\n')
    assert "corpus.jsonl has changed since" in refusal("preview", *keys, "run.until=hd2", "--step=3")
