from dataclasses import replace
from itertools import product

import pytest
import torch

from hdtrain.data.sample import pack
from hdtrain.distributed.settings import Execution
from hdtrain.method.plan import make_plan
from hdtrain.model import loss as loss_module
from hdtrain.model.batch import Batch
from hdtrain.model.moe.router import Router
from hdtrain.spec.recompute import Recomputation
from hdtrain.step.pipeline import build_chunks
from tests.support import reference
from tests.support.models import assert_same_tensors, gradients_of, random_case, random_samples, random_weights

pytestmark = pytest.mark.usefixtures("one_rank")


def build(model, hd, streams, weights, **execution):
    (built,) = build_chunks(make_plan(model, hd, streams), Execution(**execution), 1, weights)
    return built


def assert_matches_reference(model, hd, streams, seed, **execution):
    weights, samples = random_weights(model, streams, seed), random_samples(seed, 2, 20, model.vocab)
    exact = weights.differentiable()
    objective, expected_logprobs, expected_loads = reference.objective(model, hd, streams, exact, samples)
    objective.backward()
    trained = {key: value for key, value in exact.items() if value.requires_grad}
    expected = {key: torch.zeros_like(value) if value.grad is None else value.grad for key, value in trained.items()}

    for skip in (True, False):
        built = build(model, replace(hd, skip=skip), streams, weights, **execution)
        loss, logprobs = built(Batch(samples))
        loss.backward()
        torch.testing.assert_close(logprobs.double(), expected_logprobs, atol=1e-4, rtol=0)
        assert_same_tensors(gradients_of(built), expected, 1e-4)
        loads = [module.load.tolist() for module in built.modules() if isinstance(module, Router)]
        assert loads == [load.tolist() for load in expected_loads]


@pytest.mark.parametrize("seed", range(80))
def test_outputs_and_every_gradient_match_the_definition(seed):
    assert_matches_reference(*random_case(seed), seed)


@pytest.mark.parametrize("seed", range(80, 92))
def test_recomputation_and_chunked_logits_match_the_definition(seed, monkeypatch):
    monkeypatch.setitem(loss_module.CHUNK_ELEMENTS, "cpu", 300)
    assert_matches_reference(*random_case(seed), seed, recompute=Recomputation.of_setting(True))


@pytest.mark.parametrize(
    ("supervise", "kv"),
    [("all", "separate"), ("sum", "separate"), *product(["final", "all"], ["shared", "shared_intra"])],
)
@pytest.mark.parametrize("seed", range(100, 112))
def test_ablations_match_the_definition(seed, supervise, kv):
    model, hd, streams = random_case(seed)
    assert_matches_reference(model, replace(hd, supervise=supervise, kv=kv), streams, seed)


@pytest.mark.parametrize("recompute", [False, True])
def test_intra_layers_take_stream_0s_k_and_v_through_the_mirror_and_within_windows(recompute):
    model, hd, _ = random_case(0)
    model = replace(model, layers=6, mirror_layers=3, window=3, windowed=[True, False])
    hd = replace(hd, layout=["intra", "local", "intra", "full", "intra", "intra"], kv="shared_intra")
    assert [layer.key_streams for layer in make_plan(model, hd, 3).layers] == [1, 3, 1, 3, 1, 1]
    assert_matches_reference(model, hd, 3, 0, recompute=Recomputation.of_setting(recompute))


@pytest.mark.parametrize("seed", range(20))
def test_no_token_is_affected_by_a_later_token_or_another_document(seed):
    model, hd, streams = random_case(seed)
    built = build(model, hd, streams, random_weights(model, streams, seed))
    tokens = torch.randint(model.vocab, (24,), generator=torch.Generator().manual_seed(seed)).numpy()
    embedded = []
    built.embedding.register_forward_hook(lambda module, inputs, output: embedded.append(output))
    sample = pack([tokens[:6], tokens[6:7], tokens[7:18], tokens[18:]], 24)
    sample.targets[:12] = sample.targets[13:] = -1
    built.eval()(Batch([sample]))[0].backward(inputs=embedded)
    # Exactly zero, not merely small: token 12 reads tokens 7 to 12 at most.
    influence = embedded[0].grad.abs().sum((1, 2))
    assert influence[12] > 0 and not influence[:7].any() and not influence[13:].any()


@pytest.mark.parametrize(("skip", "expected"), [(True, [4, 4, 1, 1, 1, 1]), (False, [4] * 6)])
def test_skipped_rows_are_really_not_computed(skip, expected):
    model, hd, _ = random_case(0)
    model = replace(model, layers=6, mirror_layers=2)
    hd = replace(hd, layout=["intra", "full", "local", "intra", "intra", "full"], skip=skip)
    built, seen = build(model, hd, 4, random_weights(model, 4, 0)), []
    for module in [*(layer.mlp for layer in built.layers), built.head.norm]:
        module.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].shape[1]))
    built(Batch(random_samples(0, 1, 20, model.vocab)))
    assert seen == [*expected, 1]
