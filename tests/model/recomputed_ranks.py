"""Run on two ranks by test_recompute.py: in each layout, steps at every level give the bits of those at none."""

import os
from dataclasses import replace
from unittest import mock

import torch

from hdtrain.distributed import world
from hdtrain.distributed.settings import execution_of
from hdtrain.spec.recompute import Recomputation, Recompute
from tests.support import layouts
from tests.support.dispatch import as_on_a_cluster

CASES = [
    (["parallel.tp=2", "model.kv_heads=1", "train.precision=bf16"], None),
    (["parallel.ep=2", "parallel.overlap=on", "model.moe.balance_over=batch"], "batch"),
    (["parallel.tp=2", "parallel.etp=2", "lora.rank=2"], None),
    (["parallel.pp=2", "parallel.vpp=2"], None),
    (["parallel.cp=2"], "qwen3_next"),
    (["parallel.tp=2"], "granitemoehybrid"),
    (["parallel.tp=2"], "deepseek_v3"),
]


def results(case, levels):
    def recomputing(config):
        return replace(execution_of(config), recompute=Recomputation(levels))

    with mock.patch.multiple(layouts, execution_of=recomputing, STEPS=2), as_on_a_cluster("aa"):
        outcome = layouts.run_steps(*case)
    return [(step["loss"], step["gradients"]) for step in outcome["steps"]], outcome["weights"]


if __name__ == "__main__":
    for case in CASES:
        expected = results(case, (Recompute.NOTHING,))
        for levels in ((Recompute.PROJECTIONS,), (Recompute.LAYER, Recompute.GATE_UP)):
            torch.testing.assert_close(results(case, levels), expected, rtol=0, atol=0)
        os.write(1, b"the same bits\n")
    world.stop()
