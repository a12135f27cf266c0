"""Checkpoints of the first release, written by megatron-core 0.16.1, under whichever version is installed."""

import shutil
from pathlib import Path

import pytest

from tests.support.commands import hdtrain, metrics

STORED = Path(__file__).with_name("format-1")
SETTINGS = [
    *("+stage=hd2", "train.progressive=false", "train.steps=4", "checkpoint.every=2", "train.global_batch=2"),
    *("model.layers=2", "model.mirror_layers=1", "model.hidden=8", "model.heads=2", "model.head_dim=4"),
    *("model.moe.experts=2", "model.moe.top_k=1", "model.moe.hidden=4", "model.moe.renormalize=false"),
    *("model.moe.expert_bias=true", "hd.layout=[intra,full]", "data.seq_len=16"),
]


def test_a_stored_checkpoint_resumes_to_the_losses_of_its_run(tmp_path):
    """The folder holds step 2 and all four steps' metrics of a run with these settings."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    outcome = hdtrain("train", *SETTINGS, f"run.dir={tmp_path}", f"data.train={STORED / 'corpus.jsonl'}")
    assert "resumes at step 2" in outcome.err
    for mine, stored in zip(metrics(tmp_path / "hd2"), metrics(STORED / "hd2"), strict=True):
        assert (mine["loss"], mine["grad_norm"]) == pytest.approx((stored["loss"], stored["grad_norm"]), rel=1e-5)
