"""The adapters' gradients, against PEFT at n=1 and against the definition at n=4."""

from dataclasses import replace

import peft
import pytest
import torch

from hdtrain.config.lora import NO_LORA, LoRAConfig
from hdtrain.config.schema import Config, OptimConfig
from hdtrain.data.sample import count_targets, pack
from hdtrain.distributed.settings import Execution
from hdtrain.families import families
from hdtrain.hf.names import hf_tensors
from hdtrain.method.plan import make_plan
from hdtrain.spec.lora import A, B, adapter_specs
from hdtrain.spec.recompute import Recomputation
from hdtrain.spec.tensors import tensor_specs
from hdtrain.spec.trainable import Trainable
from hdtrain.step.pipeline import build_chunks
from hdtrain.step.trainer import Trainer
from hdtrain.stored import open_model
from tests.families.cases import CASES, model_and_method
from tests.support import reference
from tests.support.commands import saved_tensors
from tests.support.hf import DOCUMENTS, save_random_model
from tests.support.models import (
    Weights,
    assert_same_tensors,
    owned_gradients,
    random_adapters,
    random_case,
    random_samples,
    random_weights,
    whole_tensors,
)

pytestmark = pytest.mark.usefixtures("one_rank")

ENDS = "embedding", "head"  # they train in full


def step(plan, weights, samples, lora, frozen=(), **execution):
    """The loss, and the gradients of all that trains."""
    optim = OptimConfig(clip=0, frozen=list(frozen))
    chunks = build_chunks(plan, Execution(**execution), 1, Weights(weights), lora)
    trainer = Trainer(chunks, optim, 1, trainable=Trainable.of(Config(model=plan.model, optim=optim, lora=lora)))
    return trainer.step(samples, lr=0).loss, whole_tensors(owned_gradients(trainer.optimizer))


def merged(weights, lora):
    return {
        key: value + lora.alpha / lora.rank * weights[key + B] @ weights[key + A] if key + A in weights else value
        for key, value in weights.items()
    }


@pytest.mark.parametrize(
    ("family", "settings", "targets"),
    [
        ("qwen2", {}, None),
        ("gemma3_text", {}, ["q_proj", "v_proj", "up_proj"]),
        ("deepseek_v3", {"first_k_dense_replace": 9}, None),
    ],
)
def test_loss_and_gradients_are_pefts(family, settings, targets, tmp_path):
    base = save_random_model(tmp_path, family, **settings)
    stored, weights = open_model(str(tmp_path)), saved_tensors(tmp_path)
    lora = LoRAConfig(3, alpha=7, targets=targets or NO_LORA.targets)
    settings = peft.LoraConfig(r=3, lora_alpha=7, target_modules=targets or "all-linear", init_lora_weights=False)
    model, ids = peft.get_peft_model(base, settings), torch.tensor(DOCUMENTS[2])
    table = model.get_input_embeddings().weight.requires_grad_()
    head = model.get_output_embeddings().weight.requires_grad_()
    loss = model(ids[None], labels=ids[None]).loss
    loss.backward()

    theirs = {"embedding.0": table} | ({} if head is table else {"head": head})
    for name, tensor in hf_tensors(stored.model, 1, families()[family]).items():
        module = base.get_submodule(name.rpartition(".")[0])
        if name.endswith(".weight") and hasattr(module, "lora_A"):
            key = tensor.keys[0][0]
            theirs |= {key + A: module.lora_A.default.weight, key + B: module.lora_B.default.weight}
    weights |= {key: value.detach() for key, value in theirs.items()}
    actual, gradients = step(stored.plan, weights, [pack([ids.numpy()], len(ids))], lora)
    assert actual == pytest.approx(loss.item(), rel=1e-5)
    assert_same_tensors(gradients, {key: value.grad for key, value in theirs.items()}, 1e-4)


@pytest.mark.parametrize("seed", range(24))
def test_gradients_at_four_streams_match_the_definition(seed):
    """With and without the skip, recomputation and frozen embeddings. Some models have a mirror, and some experts."""
    model, hd, _ = random_case(seed)
    lora = LoRAConfig(3, alpha=5, targets=[NO_LORA.targets, ["k", "up"], ["mlp", "o", "gate"]][seed % 3])
    weights = Weights(random_weights(model, 4, seed) | random_adapters(model, lora, seed))
    exact, samples = weights.differentiable(), random_samples(seed, 2, 20, model.vocab)
    objective, *_ = reference.objective(model, hd, 4, merged(exact, lora), samples)
    (objective / sum(map(count_targets, samples))).backward()

    frozen = ["embeddings"] * (seed % 4 == 3)
    plan = make_plan(model, replace(hd, skip=seed % 5 > 0), 4)
    _, gradients = step(plan, weights, samples, lora, frozen, recompute=Recomputation.of_setting(seed % 2 == 1))
    trained = [key for key in exact if key.endswith((A, B)) or (key.startswith(ENDS) and not frozen)]
    expected = {key: torch.zeros_like(exact[key]) if exact[key].grad is None else exact[key].grad for key in trained}
    assert_same_tensors(gradients, expected, 1e-4)


@pytest.mark.parametrize("family", CASES)
def test_every_family_has_the_gradients_of_its_merged_weights(family):
    (model, hd), lora = model_and_method(family), LoRAConfig(2, alpha=4)
    plan, samples = make_plan(model, hd, 4), random_samples(0, 2, 20, model.vocab)
    # At full size these weights amplify rounding, as `tests.support.layouts` says.
    weights = {key: value / 4 if value.dim() == 2 else value for key, value in random_weights(model, 4, 0).items()}
    weights |= random_adapters(model, lora, 0)
    loss, gradients = step(plan, weights, samples, lora)
    expected_loss, full = step(plan, merged(weights, lora), samples, NO_LORA)

    expected = {key: value for key, value in full.items() if key.startswith(ENDS)}
    for key in (key for key in full if key + A in weights):
        expected |= {key + A: 2 * weights[key + B].T @ full[key], key + B: 2 * full[key] @ weights[key + A].T}
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_same_tensors(gradients, expected, 1e-4)

    specs = tensor_specs(model, 4)
    bare = {key for key, spec in specs.items() if spec.is_linear and key + A not in adapter_specs(specs, lora)}
    assert {key.rpartition(".")[2] for key in bare} <= {"router", "shared_gate"}
