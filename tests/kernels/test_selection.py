import sys
from types import SimpleNamespace

import pytest
import torch

from hdkernels import available_backends, cudnn, flash2, flash4, selection, stream_delta_rule, torch_cpu, torch_cuda
from hdtrain.config.model import HDConfig, ModelConfig
from hdtrain.distributed import world
from hdtrain.distributed.settings import Execution
from hdtrain.errors import UserError
from hdtrain.method.plan import make_plan
from hdtrain.model.mixers.core_attention import choose_backend

CUDA = torch.device("cuda", 0)
MODEL = ModelConfig(layers=3, hidden=8, heads=1, kv_heads=1, head_dim=64, ffn_hidden=8, vocab=8)
PLAN = make_plan(MODEL, HDConfig(layout=["intra", "full", "full"]), 4)  # the last layer is a staircase


@pytest.fixture
def machine(monkeypatch):
    def pretend(capability, *missing, cudnn_version=91800):
        monkeypatch.setattr(torch.backends.cudnn, "version", lambda: cudnn_version)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(selection, "import_failure", lambda name: "it is missing" if name in missing else None)
        monkeypatch.setattr(world, "device", lambda: CUDA)

    return pretend


def chosen(attention):
    return [choose_backend(PLAN, layer, Execution("bf16", attention=attention))[0] for layer in PLAN.layers]


def test_a_cpu_has_torchs_kernel_alone():
    assert available_backends(torch.device("cpu"), torch.float32, 4) == {"torch": torch_cpu}


@pytest.mark.parametrize(
    ("capability", "missing", "expected"),
    [
        ((9, 0), [], ["flash3", "flash3", "flash3"]),
        ((9, 0), ["flash3"], ["flash4", "flash4", "flash4"]),
        ((9, 0), ["flash3", "flash4"], ["te", "te", "flash2"]),
        ((10, 0), ["flash4", "flash2"], ["te", "te", "torch"]),
        ((8, 0), [], ["flash2", "flash2", "flash2"]),
        ((9, 0), ["flash3", "flash4", "flash2", "te"], ["torch", "torch", "torch"]),
    ],
)
def test_auto_picks_for_each_layer(machine, capability, missing, expected):
    machine(capability, *missing)
    assert chosen("auto") == expected


def test_te_is_kept_from_a_cudnn_that_reads_uninitialised_memory_on_hopper(machine):
    machine((9, 0), "flash3", "flash4", cudnn_version=91500)
    assert chosen("auto") == ["flash2"] * 3
    with pytest.raises(UserError, match=r"cuDNN 9\.18 or later"):
        chosen("te")
    machine((10, 0), "flash4", cudnn_version=91500)
    assert chosen("auto")[0] == "te"


def test_cudnn_runs_only_by_name_and_only_the_layers_without_a_window(machine):
    machine((9, 0), "flash3", "flash4", "te", "flash2")
    plan = make_plan(MODEL, HDConfig(layout=["intra", "local", "full"], window=4), 4)
    for attention, expected in (("auto", ["torch"] * 3), ("cudnn", ["cudnn", "torch", "cudnn"])):
        execution = Execution("bf16", attention=attention)
        assert [choose_backend(plan, layer, execution)[0] for layer in plan.layers] == expected


def test_a_named_backend_is_kept_except_that_te_passes_the_staircase_on(machine):
    machine((9, 0))
    assert chosen("torch") == ["torch"] * 3
    assert chosen("te") == ["te", "te", "flash3"]
    assert available_backends(CUDA, torch.bfloat16, 64)["torch"] is torch_cuda


@pytest.mark.parametrize(
    ("capability", "attention", "message"),
    [
        ((9, 0), "flash2", "train.attention is flash2, but it is missing. Choose from: auto, flash3, flash4, te,"),
        ((10, 0), "flash3", "compute capability 8.0 to 9.0, and this GPU has 10.0"),
        ((8, 0), "te", "before Hopper it runs packed documents on flash-attn 2"),
        ((7, 5), "auto", "No attention kernel can run"),
    ],
)
def test_a_backend_that_cannot_run_is_an_error(machine, capability, attention, message):
    machine(capability, "flash2")
    with pytest.raises(UserError, match=message):
        chosen(attention)


def test_cudnn_is_refused_where_torch_writes_out_of_bounds(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.13.0")
    with pytest.raises(ImportError, match=r"2\.14 or later"):
        cudnn.library()


def test_an_early_flash_attn_4_is_not_used(monkeypatch):
    monkeypatch.setattr(flash4.metadata, "version", lambda name: "4.0.0b9")
    with pytest.raises(ImportError, match=r"4\.0\.0b9 is installed"):
        flash4.library.__wrapped__()


@pytest.mark.parametrize(
    ("capability", "triton", "tilelang", "runs"),
    [(9, "3.5.0+git1", False, False), (9, "3.5.0", True, True), (9, "3.7.1", False, True), (10, "3.5.0", False, True)],
)
def test_fla_needs_a_triton_that_is_right_on_hopper(machine, monkeypatch, capability, triton, tilelang, runs):
    machine((capability, 0))
    monkeypatch.setattr(stream_delta_rule, "library", lambda: None)
    monkeypatch.setattr(stream_delta_rule, "find_spec", lambda name: tilelang)
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__=triton))
    assert (stream_delta_rule.fla_unsupported_reason.__wrapped__(CUDA) is None) == runs


def test_an_old_flash_attn_is_not_used(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(__version__="2.6.3"))
    with pytest.raises(ImportError, match=r"2\.6\.3 is installed"):
        flash2.library.__wrapped__()
