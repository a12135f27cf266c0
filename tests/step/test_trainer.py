import gc
import weakref
from dataclasses import replace

import pytest
import torch

from hdtrain.config.model import MoEConfig
from hdtrain.config.schema import OptimConfig
from hdtrain.distributed.settings import Execution
from hdtrain.method.plan import make_plan
from hdtrain.model.loss import CrossEntropy
from hdtrain.model.moe.router import Router
from hdtrain.spec.trainable import Trainable
from hdtrain.step.pipeline import build_chunks
from hdtrain.step.trainer import Trainer
from tests.support import reference
from tests.support.models import (
    assert_same_tensors,
    owned_gradients,
    random_case,
    random_samples,
    random_weights,
    weights_of,
    whole_tensors,
)

pytestmark = pytest.mark.usefixtures("one_rank")

MOE = MoEConfig(experts=4, hidden=8, shared_hidden=8, balance_loss=0.3)
MODEL = replace(random_case(1)[0], layers=4, mirror_layers=1, qkv_bias=False, moe=MOE)
HD = replace(random_case(1)[1], layout=["intra", "local", "full", "full"])


def trainer_of(model, weights, optim, micro_batch):
    return Trainer(build_chunks(make_plan(model, HD, 2), Execution(), 1, weights), optim, micro_batch)


def mean_objective(model, exact, samples):
    total, logprobs, loads = reference.objective(model, HD, 2, exact, samples)
    targets = sum(int((sample.targets >= 0).sum()) for sample in samples)
    return total / targets, -logprobs.sum().item() / targets, loads


@pytest.mark.parametrize("micro_batch", [1, 2, 4])
def test_every_target_weighs_the_same_for_any_accumulation(micro_batch):
    weights, samples = random_weights(MODEL, 2, 0), random_samples(0, 4, 16, MODEL.vocab)
    samples[0].targets[2:] = samples[1].targets[:] = -1
    exact = weights.differentiable()
    objective, loss, _ = mean_objective(MODEL, exact, samples)
    objective.backward()

    trainer = trainer_of(MODEL, weights, OptimConfig(clip=0), micro_batch)
    result = trainer.step(samples, lr=0)
    assert result.loss == pytest.approx(loss, rel=1e-6)
    expected = {key: value.grad for key, value in exact.items()}
    assert_same_tensors(whole_tensors(owned_gradients(trainer.optimizer)), expected, 1e-5)


@pytest.mark.parametrize("micro_batch", [1, 4])
def test_a_balance_over_the_batch_goes_by_the_load_of_the_last_applied_step(micro_batch):
    model = replace(MODEL, moe=replace(MOE, balance_over="batch"))
    weights = random_weights(model, 2, 0)
    first, skipped, last = (random_samples(step, 4, 16, model.vocab) for step in range(3))
    exact = weights.differentiable()
    total, _, _ = reference.objective(model, HD, 2, exact, last, mean_objective(model, exact, first)[2])
    (total / sum(int((sample.targets >= 0).sum()) for sample in last)).backward()

    trainer = trainer_of(model, weights, OptimConfig(clip=0), micro_batch)
    trainer.step(first, lr=0)
    assert not trainer.step(skipped, lr=0, largest_norm=0).applied
    trainer.step(last, lr=0)
    expected = {key: value.grad for key, value in exact.items()}
    assert_same_tensors(whole_tensors(owned_gradients(trainer.optimizer)), expected, 1e-5)


def test_steps_match_plain_adamw_with_clipping():
    weights, optim = random_weights(MODEL, 2, 0), OptimConfig(clip=0.5, weight_decay=0.3, eps=1e-4)
    trainer, exact = trainer_of(MODEL, weights, optim, 1), weights.differentiable()
    groups = [
        {"params": [value for value in exact.values() if value.dim() == dims], "weight_decay": decay}
        for dims, decay in ((1, 0), (2, 0.3))
    ]
    adam = torch.optim.AdamW(groups, lr=0.01, betas=(optim.beta1, optim.beta2), eps=optim.eps)
    for step in range(3):
        samples = random_samples(step, 2, 16, MODEL.vocab)
        adam.zero_grad()
        mean_objective(MODEL, exact, samples)[0].backward()
        norm = torch.nn.utils.clip_grad_norm_(exact.values(), optim.clip).item()
        adam.step()
        assert trainer.step(samples, lr=0.01).grad_norm == pytest.approx(norm, rel=1e-5)
        assert norm > optim.clip
    assert_same_tensors(weights_of(trainer.chunks[0]), exact, 1e-5)


def test_frozen_parts_and_the_tables_own_rate_match_plain_adamw():
    weights = random_weights(MODEL, 2, 0)
    optim = OptimConfig(clip=0.5, weight_decay=0.3, eps=1e-4, table_lr_factor=4, table_weight_decay=0.05)
    trainer, exact = trainer_of(MODEL, weights, optim, 1), weights.differentiable()
    trainer.optimizer.release()  # the modules then serve another
    trainer = Trainer(trainer.chunks, optim, 1, trainable=Trainable(MODEL, frozenset(["experts", "router"])))
    trained = {key: value for key, value in exact.items() if "experts" not in key and "router" not in key}
    groups = [
        {"params": [value], "lr": 0.04, "weight_decay": 0.05}
        if key.startswith("embedding")
        else {"params": [value], "weight_decay": 0.3 * (value.dim() - 1)}
        for key, value in trained.items()
    ]
    adam = torch.optim.AdamW(groups, lr=0.01, betas=(optim.beta1, optim.beta2), eps=optim.eps)
    for step in range(3):
        samples = random_samples(step, 2, 16, MODEL.vocab)
        adam.zero_grad()
        mean_objective(MODEL, exact, samples)[0].backward()
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), optim.clip).item()
        adam.step()
        assert trainer.step(samples, 0.01).grad_norm == pytest.approx(norm, rel=1e-5)
    assert_same_tensors(weights_of(trainer.chunks[0]), exact, 1e-5)


@pytest.mark.parametrize("fuse", [False, pytest.param(True, marks=pytest.mark.long)])
def test_the_z_loss_has_the_gradient_of_its_formula(fuse):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(rows, 16, generator=generator).requires_grad_() for rows in (9, 40)]
    targets = torch.tensor([3, 36, -1, 0, 7, 7, -1, 20, 1])
    logits = inputs[0].double() @ inputs[1][:37].double().T
    penalty = (logits.logsumexp(1).square() * (targets >= 0)).sum()
    expected = torch.nn.functional.cross_entropy(logits, targets, ignore_index=-1, reduction="sum") + 0.1 * penalty
    loss, _ = CrossEntropy(slice(0, 37), torch.distributed.group.WORLD, fuse, False, z_loss=0.1)(*inputs, targets, 1.0)
    torch.testing.assert_close(torch.autograd.grad(loss, inputs), torch.autograd.grad(expected, inputs))


def test_the_expert_bias_moves_against_the_load_of_the_needed_rows():
    model = replace(MODEL, moe=replace(MOE, router="sigmoid", expert_bias=True, balance_loss=0, bias_rate=0.01))
    weights, samples = random_weights(model, 2, 0), random_samples(0, 2, 16, MODEL.vocab)
    _, _, loads = mean_objective(model, weights.differentiable(), samples)
    trainer = trainer_of(model, weights, OptimConfig(), 1)
    trainer.step(samples, lr=0.01)
    routers = [module for module in trainer.chunks[0].modules() if isinstance(module, Router)]
    for layer, (router, load) in enumerate(zip(routers, loads, strict=True)):
        expected = weights[f"layers.{layer}.expert_bias"] + 0.01 * torch.sign(load.float().mean() - load)
        torch.testing.assert_close(router.expert_bias, expected)


def test_a_dropped_trainer_frees_its_weights():
    trainer = trainer_of(MODEL, random_weights(MODEL, 2, 0), OptimConfig(), 1)
    trainer.step(random_samples(0, 2, 16, MODEL.vocab), lr=0.01)
    parameters = [weakref.ref(parameter) for parameter in trainer.chunks[0].parameters()]
    del trainer
    gc.collect()
    assert all(parameter() is None for parameter in parameters)
