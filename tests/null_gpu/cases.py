"""What the tests run in one process on the null GPU: python -m tests.null_gpu.cases FOLDER NAME …"""

import os
import random
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

from hdtrain.config.compose import compose
from hdtrain.distributed.versions import VERSION
from hdtrain.model.moe.router import Router
from hdtrain.planner.hardware import GIB
from hdtrain.spec.recompute import Recompute
from hdtrain.stored import StoredModel
from tests.null_gpu import supplies
from tests.null_gpu.shapes import DENSE, MOE, ON_ONE_GPU, RECOMPUTED, SHAPES
from tests.null_gpu.steps import one_of
from tests.support.cases import run_cases

SHALLOW = ("+stage=hd4", "model.layers=4")
HYBRID = (*SHALLOW, *MOE, "model.deltanet.layers=[true,false]", "hd.layout=[intra,full,intra,full]")
GRANITE_4 = ("model.mamba.layers=[true,false]", "model.residual_scale=0.2", "model.logit_scale=0.1")
GEMMA_4 = (
    *("model.window=1024", "model.windowed=[true,false]", "model.rope.windowed_theta=1e4", "model.rope.share=0.25"),
    *("model.global_attention.head_dim=512", "model.global_attention.values_from_keys=true", "model.v_norm=true"),
    *("model.attention_scale=1", "model.layer_scalars=true", "model.logit_cap=30", "model.moe.own_norms=true"),
    *("model.moe.shared_hidden=2112", "data.seq_len=2048"),
)
TE_ON = "train.transformer_engine=on"  # its experts too
WINDOWED = ("hd.layout=[intra,local,full,local]", "hd.window=512")
INTERLEAVED = ("parallel.pp=2", "parallel.vpp=2")
# In a step: for its loss and gradient norm, and at its end. Megatron 0.16 also reads the count of targets.
WAITS = 3 if VERSION == (0, 16) else 2
PIPELINED_WAITS = WAITS + (VERSION == (0, 16))  # it reads that count for each chunk


def packings(length):
    """Two like those that a run may begin with; then documents of every length and number."""
    yield from 2 * [[length // 64] * 64]
    yield from ([length], [1] * length, [length - 600, *600 * [1]], [3])
    rng = random.Random(0)
    for count in (2, 7, 40, 300):
        cuts = sorted(rng.sample(range(1, length), count - 1))
        yield [stop - start for start, stop in zip([0, *cuts], [*cuts, length], strict=True)]


def is_steady(gpus, overrides, folder, *, rank=0, waits=WAITS, most_launches=None, uses=""):
    """Nothing is compiled after the second step, as packing and routing vary. `most_launches` are for each layer."""
    with one_of(gpus, overrides, rank) as own, patch.object(supplies.routing, "skew", 0.9):
        steps = [own.step(lengths) for lengths in packings(own.config.data.seq_len)][2:]
        assert uses in own.kernels, own.kernels
    has_fp8_experts = own.config.train.precision == "fp8" and own.config.model.moe.experts
    # TE compiles a transpose of its own when an expert's FP8 rows first happen to fill whole tiles.
    if not has_fp8_experts or os.environ.get("NVTE_DISABLE_NVRTC") == "1":
        assert [step.compiles for step in steps] == [0] * len(steps), steps
    assert waits is None or {step.waits for step in steps} == {waits}, steps
    launches = steps[0].launches / own.micro_batches / own.config.model.layers
    assert most_launches is None or most_launches / 2 < launches <= most_launches, launches


def the_plan_covers_the_peak(shape, overrides, folder):
    gpus, settings = SHAPES[shape]
    with one_of(gpus, [*settings, *overrides]) as own:
        at_the_start = torch.cuda.max_memory_allocated()
        own.step()
        step = own.step()
    assert step.peak <= own.planned_memory <= 1.08 * step.peak, (own.planned_memory, step.peak)
    assert step.waits == WAITS or own.config.model.moe.experts or own.config.optim.offload
    assert shape not in ON_ONE_GPU or max(step.peak, at_the_start) <= ON_ONE_GPU[shape][0] * GIB


def recomputation_adds_no_wait_and_is_planned(overrides, waits, folder):
    def below_whole_layers(layers, **unused):
        return dict.fromkeys(layers, Recompute.PROJECTIONS)

    with (
        patch("hdtrain.planner.memory.least_recomputation", below_whole_layers),
        one_of(8, ["+stage=hd4", "model.layers=8", *overrides, "train.micro_batch=1"]) as own,
    ):
        *_, step = (own.step() for _ in range(3))
    assert (step.waits, step.compiles) == (waits, 0), step
    assert step.peak <= own.planned_memory <= 1.08 * step.peak, (own.planned_memory, step.peak)


class WithoutFiles(StoredModel):
    weights, float32 = None, frozenset()

    def weights_for(self, dtype):
        return None

    def fingerprint(self, apply):
        return ""


def an_extension_adds_no_wait_and_is_planned(gpus, overrides, folder):
    """The reference model is like the one that trains."""
    like = compose([*SHALLOW, *DENSE])
    with (
        patch("hdtrain.training.reference.open_finished", lambda name, *_: WithoutFiles(name, like.model, like.hd, 4)),
        one_of(gpus, [*SHALLOW, *DENSE, *overrides]) as own,
    ):
        length = own.config.data.seq_len
        *_, before, step = (own.step([length // count] * count) for count in (64, 64, 2, 8))
    assert [(each.waits, each.compiles) for each in (before, step)] == 2 * [(WAITS, 0)], (before, step)
    assert step.peak <= own.planned_memory <= 1.08 * step.peak, (own.planned_memory, step.peak)


EXTENSIONS = {
    "distillation": (4, ["train.objective=distill", "distill.teacher=unread"]),
    "dpo": (4, ["train.objective=dpo", "data.pairs=true", "train.reference=unread"]),
    "muon": (1, ["optim.name=muon", "parallel.tp=1"]),
}


def a_planted_wait_is_counted(folder):
    forward = Router.forward
    with patch.object(Router, "forward", lambda router, x, batch: (x.sum().item(), forward(router, x, batch))[1]):
        is_steady(4, [*SHALLOW, *MOE, "parallel.ep=1"], folder, waits=WAITS + 4 * 2)


def an_impossible_launch_is_refused(folder):
    from hdkernels import grouped_triton

    rows, ends = (
        torch.empty(8, 16, dtype=torch.bfloat16, device="cuda"),
        torch.empty(1, dtype=torch.int32, device="cuda"),
    )
    grouped_triton.add_weight_gradients(rows, rows, torch.empty(65535, 16, 16, device="cuda"), ends)
    try:
        grouped_triton.add_weight_gradients(rows, rows, torch.empty(65536, 16, 16, device="cuda"), ends)
    except RuntimeError:
        return
    raise AssertionError("A grid can have 65,535 rows at most.")


def steady(gpus, *overrides, **expected):
    return partial(is_steady, gpus, overrides, **expected)


# Each has the widths of another, since a new width compiles every kernel anew.
WITH_TORCH_ALONE = {
    **{name: partial(an_extension_adds_no_wait_and_is_planned, *each) for name, each in EXTENSIONS.items()},
    "dense, tp4 and dp2": steady(8, *SHALLOW, *DENSE, *WINDOWED, most_launches=110),
    "dense, frozen": steady(8, *SHALLOW, *DENSE, "optim.frozen=[backbone]"),
    "dense, cp4": steady(16, *SHALLOW, *DENSE, *WINDOWED, "parallel.cp=4", "data.seq_len=32768", rank=4),
    "dense, first of pp2": steady(8, *SHALLOW, *DENSE, "parallel.pp=2"),
    "dense, last of an interleaved pp2": steady(
        8, *SHALLOW, *DENSE, *INTERLEAVED, RECOMPUTED, rank=4, waits=PIPELINED_WAITS
    ),
    "experts, on one rank": steady(4, *SHALLOW, *MOE, "parallel.ep=1", most_launches=220),
    "experts, LoRA": steady(4, *SHALLOW, *MOE, "parallel.ep=1", "lora.rank=4"),
    "experts, ep8": steady(8, *SHALLOW, *MOE, waits=WAITS + 4 * 2),
    # flash-linear-attention waits once in a micro-batch, to send its index of chunks.
    "DeltaNet": steady(4, *HYBRID, "parallel.ep=1", waits=WAITS + 2, uses="fla for"),
    "DeltaNet, cp2": steady(
        8, *HYBRID, "parallel.ep=1", "parallel.cp=2", "data.seq_len=16384", waits=WAITS + 2, uses="fla for"
    ),
    "Mamba-2": steady(4, *SHALLOW, *DENSE, *GRANITE_4, uses="fla for Mamba-2"),
    "wide heads": steady(4, *SHALLOW, *MOE, "parallel.ep=1", *GEMMA_4),
    "dense, recomputed in part": partial(recomputation_adds_no_wait_and_is_planned, DENSE, WAITS),
    "experts, recomputed in part": partial(recomputation_adds_no_wait_and_is_planned, MOE, WAITS + 8 * 2),
    "a planted wait": a_planted_wait_is_counted,
    "an impossible launch": an_impossible_launch_is_refused,
    **{
        shape: partial(the_plan_covers_the_peak, shape, ())
        for shape in ("Qwen3-8B, hd4, recomputed", "Qwen3-30B-A3B, hd2", *ON_ONE_GPU)
    },
}
WITH_THE_LIBRARIES = {
    "TE, dense": steady(8, *SHALLOW, *DENSE, *WINDOWED, uses="Transformer Engine's linears in bf16, fused; flash4"),
    "TE, FP8": steady(8, *SHALLOW, *DENSE, "train.precision=fp8", uses="in fp8"),
    "TE, unfused": steady(8, *SHALLOW, *DENSE, "train.fuse=off", uses="Transformer Engine's linears in bf16;"),
    "TE, cp4": steady(16, *SHALLOW, *DENSE, "parallel.cp=4", "data.seq_len=32768", rank=4, uses="flash4"),
    "TE, experts": steady(8, *SHALLOW, *MOE, TE_ON, waits=WAITS + 4 * 2, uses="flash4"),
    "TE, LoRA in FP8": steady(8, *SHALLOW, *DENSE, "train.precision=fp8", "lora.rank=16", uses="in fp8"),
    "TE, frozen experts": steady(
        8, *SHALLOW, *MOE, TE_ON, "lora.rank=16", "lora.targets=[attention]", waits=WAITS + 4 * 2
    ),
    "TE, experts in FP8": steady(8, *SHALLOW, *MOE, "train.precision=fp8", RECOMPUTED, waits=WAITS + 4 * 2 * 2),
    "TE, dense, recomputed in part": partial(recomputation_adds_no_wait_and_is_planned, [*DENSE, TE_ON], WAITS),
    "TE, experts, recomputed in part": partial(recomputation_adds_no_wait_and_is_planned, [*MOE, TE_ON], WAITS + 8 * 2),
}
MEMORY = {
    f"{shape}, TE {switch}": partial(the_plan_covers_the_peak, shape, [f"train.transformer_engine={switch}"])
    for shape in SHAPES
    for switch in ("on", "off")
    if switch == "on" or "FP8" not in shape
}

if __name__ == "__main__":
    known = WITH_TORCH_ALONE | WITH_THE_LIBRARIES | MEMORY
    failures = run_cases({name: known[name] for name in sys.argv[2:]}, Path(sys.argv[1]))
    sys.exit("".join(f"{name}: {failure}" for name, failure in failures.items() if failure) or None)
