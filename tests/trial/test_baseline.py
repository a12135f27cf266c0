"""The verdict on runs that were started by hand."""

import shlex
import shutil
from contextlib import chdir

import pytest

from hdtrain.report.runs import read_runs
from hdtrain.trial.baseline import answers
from tests.support.commands import hdtrain, metrics, small_run, write_jsonl

TINY = ("model.layers=1", "model.mirror_layers=0", "model.moe.experts=0", "hd.layout=full")


def said(*folders):
    return "\n".join(answers(read_runs(folders))).strip()


@pytest.fixture(scope="module")
def trained(tmp_path_factory, corpus):
    """A chain, and the baseline that its report asks for, with that command."""
    folder = tmp_path_factory.mktemp("by-hand")
    with chdir(folder):
        write_jsonl(folder / "my kilns.jsonl", [{"body": f"The kiln has {at} marks."} for at in range(60)])
        hdtrain("train", "+stage=hd1", *small_run("base", corpus, *TINY, "train.steps=1"))
        blend = f"[{{path:{corpus},weight:9}},{{path:'my kilns.jsonl',weight:1,text_field:body}}]"
        keys = [key for key in small_run("chain", blend, "init.checkpoint=base/hd1") if not key.startswith("model.")]
        keys += "train.tokens=640", "train.valid_every=1", "optim.beta2=0.9", "train.seed=5", "checkpoint.every=4"
        (folder / "words.txt").write_text("kiln")
        hdtrain("add-tokens", "base/hd1/step_0000001/tokenizer", "words.txt", "tokenizer")
        hdtrain("train", "+stage=hd4", *keys, "data.tokenizer=tokenizer")
        alone = said(folder / "chain", folder / "base").splitlines()
        assert alone[0].startswith("Not known for chain: no run in this report is its baseline")
        hdtrain(*(command := shlex.split(alone[-1])[1:]))
    return folder, command


@pytest.fixture
def runs(trained, tmp_path):
    """Elsewhere than where they trained."""
    return shutil.copytree(trained[0], tmp_path / "moved")


def test_the_command_that_a_report_gives_trains_a_matched_baseline(runs):
    chain, baseline = metrics(runs / "chain/hd2") + metrics(runs / "chain/hd4"), metrics(runs / "chain-baseline/hd1")
    assert [line["lr"] for line in chain] == [line["lr"] for line in baseline]
    gap = f"less the other's: {chain[-1]['valid_loss'] - baseline[-1]['valid_loss']:+.4f} "
    assert f"{gap}(95% interval" in (verdict := said(runs)) and verdict.startswith("chain against chain-baseline: ")
    assert "not matched" not in verdict and "hdtrain train" not in verdict

    (runs / "chain/.origin.json").unlink()  # as a later stage in that folder did in release 8af08a6
    assert said(runs) == verdict
    shutil.rmtree(runs / "chain/hd2")
    assert gap in said(runs) and "not matched" not in said(runs)
    shutil.rmtree(runs / "chain-baseline/hd1/step_0000005")
    assert said(runs) == "chain against chain-baseline: no verdict until chain-baseline has finished."


def test_other_keys_and_batches_left_out_are_not_matched(trained, runs):
    with chdir(runs):
        hdtrain("rollback", "chain-baseline/hd1", "--to=4", "--skip=2")
        hdtrain(*trained[1], "optim.z_loss=0.1")
    first, reasons, *_, command = said(runs).splitlines()
    assert first.endswith("but the two are not matched.") and command.startswith("  hdtrain train +stage=hd1")
    assert "optim.z_loss (0.0 or 0.1)" in reasons and "(none, against the 2 batches that followed step 4" in reasons
