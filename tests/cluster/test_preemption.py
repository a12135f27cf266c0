"""The real trainer on a real Slurm."""

import os
import sys
from pathlib import Path

import pytest
import torch

from tests.cluster.slurm_queue import wait_for
from tests.support.commands import ROOT, hdtrain, metrics, saved_tensors, small_run

STEPS = 40  # of hd2, which is preempted


@pytest.mark.exhaustive
def test_a_preempted_chain_ends_with_the_weights_of_an_undisturbed_run(queue, corpus, tmp_path, monkeypatch):
    run, undisturbed = tmp_path / "the run", tmp_path / "undisturbed"
    settings = ["+stage=hd4", "parallel.cp=2", "train.steps=3", f"stages.hd2.train.steps={STEPS}"]
    submission = [*small_run(run, corpus, *settings), "cluster=cpu", "cluster.nodes=2"]
    jobs = queue.submit(*submission)

    lines = run / "hd2/metrics.jsonl"
    wait_for(lambda: (lines.exists() and lines.read_text()) or jobs[1] not in queue.live())
    # So that the stage cannot end while the scheduler thinks. Preemption begins with CONT.
    queue.call("scancel", "--signal=STOP", jobs[1])
    urgent = queue.preempt()
    assert queue.outcome(urgent) == [("COMPLETED", 0)]
    assert 0 < len(metrics(run / "hd2")) < STEPS
    assert (run / f"hd2/step_{len(metrics(run / 'hd2')):07d}").is_dir()
    assert queue.outcome(*jobs) == [("COMPLETED", 0), ("COMPLETED", 1), ("COMPLETED", 0)]
    log = (run / "slurm/hd2.log").read_text()
    assert "was preempted" in log and "hd2: resumes at step" in log and "on 2 × cpu" in log

    # All three stages in one job on one node, through the plain script.
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    options = ["--parsable", "--gres=none", "--ntasks-per-node=2", "--cpus-per-task=1"]
    plain = queue.call("sbatch", *options, ROOT / "launch/train.sbatch", *small_run(undisturbed, corpus, *settings))
    assert queue.outcome(plain) == [("COMPLETED", 0)]

    for stage in ("hd1", "hd2", "hd4"):
        ours, theirs = ([line["loss"] for line in metrics(folder / stage)] for folder in (run, undisturbed))
        assert ours == theirs
    ours, theirs = (saved_tensors(folder / "hd4") for folder in (run, undisturbed))
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)
    assert "nothing to submit" in hdtrain("submit", *submission).err and not queue.live()
