"""Every `train.fuse` region as Inductor writes it for sm_90, against the same function in float32."""

import ast
from copy import deepcopy
from dataclasses import replace
from importlib import import_module

import pytest
import torch
from torch.utils._pytree import tree_leaves

from hdtrain.config.compose import compose
from hdtrain.distributed.settings import execution_of
from hdtrain.fusion import compiler
from hdtrain.method.plan import make_plan
from hdtrain.model.batch import Batch
from hdtrain.model.moe.slots import Slots
from hdtrain.objectives import Distill
from hdtrain.step.pipeline import build_chunks
from tests.support.commands import ROOT
from tests.support.models import random_samples, random_weights

pytestmark = pytest.mark.null_gpu

# Rows as wide as a real model's, since Inductor writes other kernels for long reductions.
MODEL = (
    *(
        "+stage=hd2",
        "model=qwen3-30b-a3b",
        "model.layers=2",
        "model.heads=8",
        "model.vocab=9001",
        "model.ffn_hidden=512",
    ),
    *("model.moe.experts=4", "model.moe.top_k=2", "model.moe.dense_layers=[0]", "model.deltanet.layers=[true,false]"),
    *("model.deltanet.key_heads=1", "model.deltanet.value_heads=2", "hd.layout=[intra,full]", "hd.kv=shared"),
    *("train.precision=bf16", "train.fuse=on", "train.attention=torch"),
)
LIMIT = 2**-7  # two roundings to bf16


def calls_of_a_step(monkeypatch):
    """The first of each function with each set of inputs that it can have, with a real step's values and strides."""
    calls = {}

    def recording(function):
        def call(*arguments):
            arguments = [x.detach() if torch.is_tensor(x) else x for x in arguments]
            name = f"{function.__module__}:{function.__name__}"
            calls.setdefault(
                (name, *(x is None or x is False for x in arguments)), (name, deepcopy(arguments), function)
            )
            return function(*arguments)

        return call

    monkeypatch.setattr(compiler, "_Fused", recording)
    compiler.fused.cache_clear()
    config = compose(MODEL)
    (model,) = build_chunks(
        make_plan(config.model, config.hd, 2), execution_of(config), 8, random_weights(config.model, 2, 0)
    )
    batch = Batch(random_samples(0, 1, 9, config.model.vocab))
    model(batch)[0].backward()
    logits = model(batch, lambda logits: logits)
    batch.of_reference = replace(logits, hidden=logits.hidden.detach().roll(1, 0))
    Distill(temperature=2, next_token=0.25).at_head(logits, batch)
    model.layers.requires_grad_(False)
    model(batch)[0].backward()
    outputs = torch.randn(12, config.model.hidden, generator=torch.Generator().manual_seed(0)).bfloat16()
    Slots(torch.arange(12), torch.arange(12).view(4, 3), fuse=True, has_gaps=True).sum_by_row(outputs)  # as under ep
    compiler.fused.cache_clear()
    return list(calls.values())


def fused_in_the_source():
    """Each function that any module hands to the compiler, so that a new one cannot go unchecked."""
    for path in set(ROOT.glob("hdtrain/**/*.py")) - set(ROOT.glob("hdtrain/fusion/*.py")):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] in ("fused", "fused_if"):
                given = node.args[-1]
                for name in (given.body, given.orelse) if isinstance(given, ast.IfExp) else [given]:
                    yield getattr(import_module(module), ast.unparse(name))


def with_many_rows(call):
    """A sum over many rows is split in two kernels."""
    name, arguments, function = call
    many = [x.repeat(128, 1) if torch.is_tensor(x) and x.dim() == 2 else x for x in arguments]
    return name, many, function


def test_each_region_has_its_values_in_tritons_interpreter(one_rank, null_shell, monkeypatch, tmp_path):
    calls = calls_of_a_step(monkeypatch)
    assert {function for *_, function in calls} == set(fused_in_the_source())
    calls += [with_many_rows(call) for call in calls if call[0].endswith("_add_and_norm_backward")]
    torch.save([call[:2] for call in calls], tmp_path / "calls.pt")

    interpreted = {"TRITON_INTERPRET": "1", "NULL_GPU_VALUES": "1", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    null_shell.run("python", "-m", "tests.null_gpu.interpreter", tmp_path, **interpreted)
    for (name, arguments, function), result in zip(calls, torch.load(tmp_path / "results.pt"), strict=True):
        exact = function(*(x.float() if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments))
        for actual, expected in zip(tree_leaves(result), tree_leaves(exact), strict=True):
            if expected is None:
                assert actual is None
                continue
            error = (actual.float() - expected).norm() / expected.norm()
            print(f"{name}: {error:.1e}")
            assert error < LIMIT, name


MAMBA_IN_FLA = """
import torch
import triton.language as tl
from fla.ops.common import chunk_h
from hdkernels.reference import recurrent_state_space
from hdkernels.stream_state_space import in_fla
from hdtrain.doctor import recurrence

recurrence.world.device = lambda: torch.device("cpu")


class Index(int):  # the interpreter's loops count in Python's numbers, and the kernels cast those
    def to(self, dtype):
        return tl.cast(tl.full([], int(self), tl.int32), dtype)


chunk_h.range = lambda *ends: map(Index, range(*ends))
sizes = recurrence.Recurrence("Mamba-2", recurrent_state_space, 2, 16, 16)
recurrence.LIMITS[torch.float32] = 1e-3  # a chunk's log-decays add up to hundreds where documents begin
finding = recurrence.check_recurrence("fla", in_fla, torch.float32, sizes)
assert finding.passed, finding
print(finding)
"""


def test_mamba_2_has_its_values_in_flash_linear_attention(null_shell):
    null_shell.run("python", "-c", MAMBA_IN_FLA, TRITON_INTERPRET="1", FLA_DISABLE_BACKEND_DISPATCH="1")
