from contextlib import nullcontext

import pytest
import torch

from hdkernels import torch_cpu
from hdtrain.config.compose import compose
from hdtrain.distributed.settings import Execution
from hdtrain.doctor import startup
from hdtrain.doctor.attention import FORMS, run_attention_check
from hdtrain.doctor.finding import Finding, failures
from hdtrain.doctor.isolation import CheckRunner
from hdtrain.errors import UserError
from hdtrain.method.plan import make_plan
from hdtrain.optim.optimizer import NO_STEPS, Optimizer
from tests.support.commands import hdtrain, refusal, small_run

FORWARD, BACKWARD = torch_cpu.forward, torch_cpu.backward


def widen_the_window(patch):
    patch.setattr(torch_cpu, "forward", lambda *a: FORWARD(*a[:-1], a[-1] and a[-1] + 1))
    patch.setattr(torch_cpu, "backward", lambda *a: BACKWARD(*a[:-1], a[-1] and a[-1] + 1))


def ignore_the_merged_lse(patch):
    def backward(grad, q, k, v, out, lse, *rest):
        return BACKWARD(grad, q, k, v, *FORWARD(q, k, v, *rest), *rest)

    patch.setattr(torch_cpu, "backward", backward)


def return_nan(patch):
    patch.setattr(torch_cpu, "backward", lambda *a: [torch.nan * grad for grad in BACKWARD(*a)])


def crash(patch):
    patch.setattr(torch_cpu, "forward", lambda *a: 1 / 0)


def test_a_sound_installation_passes(in_this_process):
    out = hdtrain("doctor", "--head-dim", 16).out
    assert torch.__version__ in out and "flash2 attention           no: it needs a CUDA device" in out
    assert (
        out.count("  ok  ") == 8
        and out.count("ok      cpp attention") == 2
        and "FAILED" not in out
        and "with LoRA" in out
        and "torch's fused AdamW, offloaded" in out
    )


@pytest.fixture
def in_this_process(monkeypatch):
    """Where the faults are planted."""
    monkeypatch.setattr(CheckRunner, "is_isolated", False)


def test_a_mismatch_is_named_and_gives_a_status_of_one(monkeypatch, in_this_process):
    ignore_the_merged_lse(monkeypatch)
    outcome = hdtrain("doctor", "--head-dim", 16, check=False)
    assert outcome.status == 1 and "2 of the checks failed" in outcome.err
    failed = [line for line in outcome.out.splitlines() if "FAILED" in line]
    assert len(failed) == 2 and all("torch attention" in line and "staircase" in line for line in failed)


@pytest.mark.parametrize(
    ("fault", "shows"),
    [
        (widen_the_window, lambda form: form.windowed),
        (ignore_the_merged_lse, lambda form: form.staircase),
        (return_nan, lambda form: True),
        (crash, lambda form: True),
    ],
)
def test_each_fault_is_found_in_bf16_where_it_matters(monkeypatch, in_this_process, fault, shows):
    fault(monkeypatch)
    runner = CheckRunner(torch.device("cpu"))
    failed = [form for form in FORMS if failures(run_attention_check(runner, "torch", form, torch.bfloat16, 8, 1))]
    assert failed == list(filter(shows, FORMS))


def wrong_step_count(patch):
    patch.setattr(
        Optimizer, "steps", property(lambda optimizer: NO_STEPS, lambda optimizer, steps: None), raising=False
    )


@pytest.mark.parametrize(
    ("fault", "named"), [(widen_the_window, "torch attention, local"), (wrong_step_count, "AdamW")]
)
def test_the_start_up_check_stops_training(one_rank, monkeypatch, in_this_process, fault, named):
    config = compose(["+stage=hd4", "model.head_dim=8"])
    fault(monkeypatch)
    with pytest.raises(UserError, match=f"start-up check failed.*{named}"):
        startup.verify(make_plan(config.model, config.hd, 4), Execution())


@pytest.mark.parametrize(
    ("switch", "may_unfuse", "faulty", "expected"),
    [
        ("auto", True, "Engine", "Megatron's linears in fp32, fused"),
        ("auto", True, "fused", "Transformer Engine's linears in fp32"),
        ("auto", False, "fused", None),
        ("on", True, "Engine", None),
    ],
)
def test_only_what_auto_chose_is_left_out_after_a_failed_step(
    one_rank, monkeypatch, switch, may_unfuse, faulty, expected
):
    def step(runner, execution, like, savings):
        return [Finding(execution.summary, faulty in execution.summary, 0, "the loss")]

    monkeypatch.setattr(CheckRunner, "is_isolated", True)
    monkeypatch.setattr("hdtrain.doctor.mixers.run_attention_check", lambda *args, **kwargs: [])
    monkeypatch.setattr(startup, "run_training_check", step)
    monkeypatch.setattr("hdtrain.distributed.libraries.transformer_engine_unsupported_reason", lambda: None)
    config, execution = compose(["+stage=hd4"]), Execution(attention="torch", transformer_engine=switch, fuse=True)
    with nullcontext() if expected else pytest.raises(UserError, match="start-up check failed"):
        assert (
            startup.verify(make_plan(config.model, config.hd, 4), execution, may_unfuse=may_unfuse).summary == expected
        )


def test_training_logs_the_backend_of_each_layer_kind_once(tmp_path, corpus):
    layout = ["hd.layout=[intra,local,intra,full,intra,full]", "model.window=null", "hd.window=4"]
    run = small_run(tmp_path, corpus, *layout, "model.mirror_layers=0", "train.progressive=false", "train.steps=1")
    line = "attention: torch for 3 intra, torch for 1 local, torch for 1 full, torch for 1 full staircase"
    assert hdtrain("train", "+stage=hd2", *run).err.count(line) == 1


def test_a_head_size_that_no_kernel_takes_is_refused():
    assert "--head-dim is 12" in refusal("doctor", "--head-dim", 12)
