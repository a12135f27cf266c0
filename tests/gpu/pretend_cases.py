"""What test_pretend_gpu.py runs on the pretend GPU: on one rank, or under torchrun on two."""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

import hdtrain as api
from hdkernels import cudnn, grouped, selection, torch_cuda
from hdtrain.config.schema import OptimConfig
from hdtrain.distributed import world
from hdtrain.distributed.settings import Execution
from hdtrain.doctor.small_model import SteadyWeights, small_plan, small_samples
from hdtrain.model.initial_weights import RandomWeights, Replicated
from hdtrain.model.moe.router import Router
from hdtrain.spec.recompute import Recompute
from hdtrain.step.pipeline import build_chunks
from hdtrain.step.trainer import Trainer
from tests.families.cases import model_and_method
from tests.pretend_gpu.memory import DeviceMistake
from tests.support import reference
from tests.support.cases import run_cases
from tests.support.commands import ROOT, hdtrain, metrics, refusal, scores, small_run, write_jsonl
from tests.support.dispatch import as_on_a_cluster
from tests.support.hf import save_stream_model
from tests.support.models import assert_same_tensors, owned_gradients, whole_tensors
from tests.support.sabotage import assert_same_run

RUN = ("+stage=hd2", "train.progressive=false", "train.steps=2", "checkpoint.every=1", "train.peak_tflops=1")
QUICK = (*RUN, "model.layers=2", "model.mirror_layers=1", "data.valid_sequences=2")
UNCHECKED = (*QUICK, "train.startup_check=false")
TEXTS = ["the value of the object", "a list"]


def on_the_cpu(*arguments):
    done = subprocess.run([sys.executable, "-m", "hdtrain", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def trains_resumes_scores_generates_and_exports(folder, corpus):
    def train(name, *overrides):
        return hdtrain("train", *small_run(folder / name, corpus, *QUICK, "train.progressive=true", *overrides)).err

    log = train("whole")
    assert "bf16 on 1 × cuda" in log and log.count("the kernels agree") == 2 and ", fused; attention: " in log
    shutil.copytree(folder / "whole", folder / "resumed")
    shutil.rmtree(folder / "resumed/hd2/step_0000002")
    assert "resumes at step 1" in train("resumed", "train.startup_check=false")
    assert_same_run(folder / "resumed", folder / "whole")

    model, documents = folder / "whole/hd2", write_jsonl(folder / "docs.jsonl", [{"text": text} for text in TEXTS])
    exact = [json.loads(line)["logprobs"] for line in on_the_cpu("score", model, documents).splitlines()]
    loaded = api.load(model)
    assert loaded.module.device.type == "cuda"
    for actual in (scores(model, documents), loaded.score(TEXTS)):
        assert np.concatenate(actual) == pytest.approx(np.concatenate(exact), abs=0.05)
    together = loaded.generate(TEXTS, max_new_tokens=3, temperature=1.0, seed=0)
    assert [len(completion.token_ids) for completion in together] == [3, 3]
    assert "differ from the trainer's by" in hdtrain("export", model, folder / "export", "--no-startup-check").err


def saves_memory(folder, corpus):
    """The start-up check covers both."""

    def train(name, *overrides):
        return hdtrain("train", *small_run(folder / name, corpus, *QUICK, "lora.rank=3", *overrides)).err

    assert "the kernels agree" in train("offloaded", "optim.offload=true")
    train("plain", "train.startup_check=false")
    assert_same_run(folder / "offloaded", folder / "plain")
    thawing = "optim.frozen=[embeddings]", "optim.frozen_steps=1"
    train("muon", "optim.offload=true", "optim.name=muon", *thawing, "train.startup_check=false")
    assert "differ from the trainer's by" in hdtrain("export", folder / "muon/hd2", folder / "export").err


def recomputes_what_has_no_room(folder, corpus):
    """It resumes with any setting."""

    def train(name, *overrides):
        return hdtrain("train", *small_run(folder / name, corpus, *QUICK, "train.micro_batch=4", *overrides)).err

    assert "recomputes" not in train("roomy", "train.startup_check=false")
    levels = {0: Recompute.PROJECTIONS, 1: Recompute.LAYER}
    with patch("hdtrain.planner.memory.least_recomputation", lambda *arguments, **options: levels):
        log = train("short")
    assert "Layers: 1 at `projections`, 1 at `layer`" in log and "the kernels agree" in log
    assert_same_run(folder / "short", folder / "roomy")
    shutil.rmtree(folder / "short/hd2/step_0000002")
    assert "resumes at step 1" in train("short", "train.recompute=true", "train.startup_check=false")
    assert_same_run(folder / "short", folder / "roomy")


def a_step(execution=None):
    execution = execution or Execution("bf16", fuse=True)
    plan, samples = small_plan(execution.parallel), small_samples(execution.parallel, [0, 1])
    weights = SteadyWeights(plan.model)
    with world.layout(execution.parallel):
        trainer = Trainer(build_chunks(plan, execution, 64, weights), OptimConfig(clip=0), 1)
        trainer.step(samples, lr=0)
        return plan, samples, weights, whole_tensors(owned_gradients(trainer.optimizer))


def gradients_match_the_definition(fuse, folder, corpus):
    """Four of the six experts get no rows in some layers, and two in all."""
    plan, samples, weights, gradients = a_step(Execution("bf16", fuse=fuse))
    boxes = {key: tuple(map(slice, [0, 0], gradient.shape)) for key, gradient in gradients.items()}
    exact = {key: weights.read(key, box).bfloat16().double().requires_grad_() for key, box in boxes.items()}
    targets = sum(int((sample.targets >= 0).sum()) for sample in samples)
    (reference.objective(plan.model, plan.hd, plan.streams, exact, samples)[0] / targets).backward()
    assert not gradients["layers.1.experts.2.down"].any()
    assert_same_tensors(gradients, {key: value.grad for key, value in exact.items()}, 0.06)


def forgets_the_device(module):
    return patch(f"hdtrain.{module}.world", SimpleNamespace(device=lambda: torch.device("cpu")))


def with_an_empty_group():
    multiply = grouped.GroupedMatmuls.multiply

    def emptied(products, rows, matrices, groups):
        return multiply(products, rows, matrices, grouped.Groups(groups.ends * (groups.ends > groups.ends[0])))

    return patch.object(grouped.GroupedMatmuls, "multiply", emptied)


def reducing_on_the_host():
    all_reduce = torch.distributed.all_reduce
    return patch("hdtrain.step.trainer.dist", SimpleNamespace(all_reduce=lambda tensor: all_reduce(tensor.cpu())))


MISTAKES = {
    **{
        f"{module} forgets the device": partial(forgets_the_device, module)
        for module in ("model.batch", "model.moe.router", "model.builder", "model.moe.dispatch", "step.pipeline")
    },
    "cu_seqlens stay on the host": lambda: patch("hdkernels.documents.to_device", lambda tensor, device: tensor),
    "a device tensor goes to numpy": lambda: patch.object(Router, "rebalance", lambda router, load: load.numpy()),
    "NCCL gets a host tensor": reducing_on_the_host,
    "an expert's group is empty": with_an_empty_group,
}


def is_caught(mistake, folder, corpus):
    with mistake(), pytest.raises(DeviceMistake):
        a_step()


def wrong(backend):
    backward = backend.backward
    return patch.object(backend, "backward", lambda *arguments: [2 * grad for grad in backward(*arguments)])


def auto_takes_the_next_backend(folder, corpus):
    with wrong(cudnn), patch.object(selection, "NAMES", ("cudnn", "torch")):
        log = hdtrain("train", *small_run(folder, corpus, *QUICK)).err
    assert "Taking the next attention backend, as cudnn failed" in log
    assert "attention: torch for" in log and "cudnn for" not in log and len(metrics(folder / "hd2")) == 2


def a_named_or_the_last_backend_stops_the_run(folder, corpus):
    for backends, attention, named in (([cudnn], "cudnn", "cudnn"), ([torch_cuda], "auto", "torch")):
        with ExitStack() as patches:
            for backend in backends:
                patches.enter_context(wrong(backend))
            message = refusal("train", *small_run(folder, corpus, *QUICK, f"train.attention={attention}"))
        assert "start-up check failed" in message and f"{named} attention" in message
    assert not list(folder.glob("hd2/step_*"))


def auto_runs_unfused_without_a_compiler(folder, corpus):
    with patch("hdtrain.doctor.startup.compiler_unsupported_reason", lambda device: "there is no cc"):
        log = hdtrain("train", *small_run(folder, corpus, *UNCHECKED)).err
    assert "runs unfused, and so more slowly: there is no cc" in log and ", fused" not in log


def a_family_runs(family, folder, corpus):
    """Its parts pass the start-up check and train; the result scores and generates."""
    model, hd = model_and_method(family)
    if model.latent.kv_rank:
        model = replace(model, head_dim=24)  # so that V is padded
    base = save_stream_model(folder / "base", model, hd, 2, Replicated(RandomWeights(model, 0, torch.device("cpu")), 1))
    run = [item for item in small_run(folder, corpus, *RUN, "data.valid_sequences=0") if not item.startswith("model.")]
    assert "the kernels agree" in hdtrain("train", *run, f"init.checkpoint={base}", "data.tokenizer=bytes").err
    loaded, documents = api.load(folder / "hd2"), write_jsonl(folder / "docs.jsonl", [{"text": TEXTS[0]}])
    assert loaded.score(TEXTS[:1])[0] == pytest.approx(scores(folder / "hd2", documents)[0], abs=0.05)
    assert [len(each.token_ids) for each in loaded.generate(TEXTS, max_new_tokens=2)] == [2, 2]


def other_commands_choose_and_check_their_kernels(folder, corpus):
    hdtrain("train", *small_run(folder, corpus, *UNCHECKED))
    model, documents = folder / "hd2", write_jsonl(folder / "docs.jsonl", [{"text": text} for text in TEXTS])
    for command in (
        ("score", model, documents),
        ("eval", model, "--data", documents),
        ("export", model, folder / "export", "--overwrite"),
        ("generate", model, TEXTS[0], "--max-new-tokens=2"),
        ("serve", model, "--port=0"),
    ):
        with wrong(cudnn):
            assert "start-up check failed" in refusal(*command, "--attention=cudnn")
            assert "--attention is flash2, but" in refusal(*command, "--attention=flash2")
            if command[0] != "serve":
                assert "cudnn for" in hdtrain(*command, "--attention=cudnn", "--no-startup-check").err
    with wrong(cudnn), patch.object(selection, "NAMES", ("cudnn", "torch")):
        assert "as cudnn failed" in hdtrain("generate", model, TEXTS[0], "--max-new-tokens=1").err

    by_sdpa, by_backend = (api.load(model, kernels=api.KernelChoice(name)) for name in ("torch", "cudnn"))
    assert by_backend.module.model.kernels.causal and not by_sdpa.module.model.kernels.causal
    assert by_backend.score(TEXTS[:1])[0] == pytest.approx(by_sdpa.score(TEXTS[:1])[0], abs=0.05)


def outcomes_of_gpu_tests(keywords):
    """Of those in test_on_cuda.py: the parameters of each, and the type of what it raised, if anything."""
    outcomes = []

    class Recorder:
        def pytest_runtest_makereport(self, item, call):
            if call.when == "call" or call.excinfo:
                outcomes.append((item.callspec.params, call.excinfo and call.excinfo.type))

    options = "-m", "gpu", "-k", keywords, "-p", "no:cacheprovider"
    status = pytest.main([str(ROOT / "tests/gpu/test_on_cuda.py"), *options], [Recorder()])
    assert outcomes, status
    return outcomes


def gpu_tests_skip_only_for_a_hidden_library(folder, corpus):
    """The quick ones, which start no other process."""
    outcomes = outcomes_of_gpu_tests("not follow and not doctor and not 256 and not 128 and not 64")
    for parameters, error in outcomes:
        needs_a_library = (
            parameters.get("name", "torch") not in ("torch", "cudnn")
            or parameters.get("transformer_engine") == "on"
            or "mixer" in parameters
        )
        too_wide = parameters == {"name": "cudnn", "head_dim": 512}
        assert error is (pytest.skip.Exception if needs_a_library or too_wide else None), (parameters, error)


def gpu_tests_fail_on_a_wrong_kernel(folder, corpus):
    for name, backend in (("torch", torch_cuda), ("cudnn", cudnn)):
        with wrong(backend):
            outcomes = outcomes_of_gpu_tests(f"{name}-32 or (odd_shapes and {name})")
        assert all(error is AssertionError for _, error in outcomes), outcomes


GPU_TESTS = {"pass": gpu_tests_skip_only_for_a_hidden_library, "fail": gpu_tests_fail_on_a_wrong_kernel}
FAMILIES = {
    family: partial(a_family_runs, family)
    for family in ("olmo3", "gemma3_text", "gpt_oss", "deepseek_v3", "qwen3_next")
}
ONE_RANK = {
    "LoRA and offloading": saves_memory,
    "recomputation": recomputes_what_has_no_room,
    "a whole run": trains_resumes_scores_generates_and_exports,
    "gradients, unfused": partial(gradients_match_the_definition, False),
    "gradients, fused": partial(gradients_match_the_definition, True),
    **{name: partial(is_caught, mistake) for name, mistake in MISTAKES.items()},
}
CHECKS = {
    "the next backend": auto_takes_the_next_backend,
    "a named backend": a_named_or_the_last_backend_stops_the_run,
    "other commands": other_commands_choose_and_check_their_kernels,
    "no compiler": auto_runs_unfused_without_a_compiler,
}


def follows_data_parallelism(layout, folder, corpus):
    """The start-up check has compared its gradients with the plain path's."""
    plain = folder.parent / "plain"
    hdtrain("train", *small_run(plain, corpus, *UNCHECKED, "model.layers=4"))
    hdtrain("train", *small_run(folder, corpus, *QUICK, "model.layers=4", *layout.split()))
    for line, expected in zip(metrics(folder / "hd2"), metrics(plain / "hd2"), strict=True):
        assert (line["loss"], line["grad_norm"]) == pytest.approx((expected["loss"], expected["grad_norm"]), rel=2**-6)


def extensions_follow_data_parallelism(folder, corpus):
    """A teacher, a reference and Muon, with each sequence shared out."""
    hdtrain("train", *small_run(folder / "base", corpus, *UNCHECKED))
    pairs = [{"prompt": f"{n}:", "chosen": "yes", "rejected": "no"} for n in range(60)]
    own = {
        "distill": [f"distill.teacher={folder}/base/hd2/step_0000001", "distill.next_token=0.5"],
        "dpo": [f"data.train={world.on_first_rank(lambda: write_jsonl(folder / 'pairs.jsonl', pairs))}"],
    }
    for stage, keys in own.items():
        keys = [f"+stage={stage}", f"init.checkpoint={folder}/base/hd2", "optim.name=muon", "train.steps=2", *keys]
        for name, layout in (("plain", []), ("split", ["parallel.cp=2"])):
            hdtrain("train", *small_run(folder / name, corpus, *keys, *layout, "train.startup_check=false"))
        for line, expected in zip(*(metrics(folder / name / stage) for name in ("split", "plain")), strict=True):
            assert line["loss"] == pytest.approx(expected["loss"], rel=2**-6)
            assert line["grad_norm"] == pytest.approx(expected["grad_norm"], rel=2**-6)


TWO_RANKS = {
    "extensions": extensions_follow_data_parallelism,
    "tp2-ep2": as_on_a_cluster("aa")(partial(follows_data_parallelism, "parallel.tp=2 parallel.ep=2")),
    "cp2": partial(follows_data_parallelism, "parallel.cp=2"),
    "pp2-vpp2": partial(follows_data_parallelism, "parallel.pp=2 parallel.vpp=2"),
}

if __name__ == "__main__":
    world.start()
    run_cases(globals()[sys.argv[1]], Path(sys.argv[2]), sys.argv[3])
    world.stop()
