"""The modeling file, against the definition and against itself without a cache."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from hdtrain.config.model import HDConfig, ModelConfig, MoEConfig
from hdtrain.data.sample import pack
from hdtrain.hf.export_config import stream_config
from hdtrain.hf.modeling import shared_kv, step
from hdtrain.hf.modeling.configuration import CACHE_NAME as CACHE
from hdtrain.hf.modeling.configuration import HiddenDecodingConfig
from hdtrain.hf.modeling.experts import Experts
from hdtrain.inference.causal_lm import assemble
from tests.support import reference
from tests.support.hf import greedy_without_cache, logprobs
from tests.support.models import random_case, random_weights

SHAPE = ModelConfig(layers=6, hidden=16, heads=4, kv_heads=2, head_dim=8, ffn_hidden=24, vocab=37, mirror_layers=2)
KINDS = HDConfig(layout=["local", "intra", "full", "intra", "intra", "local"], window=5)


BOTH_CACHES = pytest.mark.parametrize("kv", ["separate", "shared"])


def case(seed, kv):
    model, hd, n = random_case(seed)
    return assemble(model, replace(hd, kv=kv), n, random_weights(model, n, seed).get)


@pytest.fixture(scope="module", params=["separate", "shared"])
def model(request):
    return assemble(SHAPE, replace(KINDS, kv=request.param), 4, random_weights(SHAPE, 4, 0).get)


def tokens(*shape, seed=0):
    return torch.randint(37, shape, generator=torch.Generator().manual_seed(seed))


def left_padded(prompts):
    width = max(map(len, prompts))
    ids = torch.tensor([[3] * (width - len(prompt)) + prompt for prompt in prompts])
    return ids, torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0, check_dtype=False)


@pytest.mark.parametrize("seed", range(40))
@BOTH_CACHES
def test_log_probabilities_match_the_definition(seed, kv, monkeypatch):
    monkeypatch.setattr(step, "QUERY_BLOCK", [4, 256][seed % 2])
    monkeypatch.setattr(shared_kv, "SHARED_QUERY_BLOCK", [4, 64][seed % 2])
    model, hd, n = random_case(seed)
    hd = replace(hd, kv=kv)
    weights, ids = random_weights(model, n, seed), tokens(19, seed=seed)
    expected, _, _ = reference.forward(model, hd, n, weights.differentiable(), pack([ids.numpy()], 19))
    assert_close(logprobs(assemble(model, hd, n, weights.get), ids.tolist()), expected[:-1, -1].detach())


@pytest.mark.parametrize("seed", range(30))
@BOTH_CACHES
@torch.no_grad()
def test_any_steps_through_the_cache_give_the_logits_of_one_pass(seed, kv):
    """Past every window, and past the room that the cache's buffers start with."""
    model, rng = case(seed, kv), np.random.RandomState(seed)
    prompts = [tokens(length, seed=length).tolist() for length in ([44], [44, 42, 30])[seed % 2]]
    ids, mask = left_padded(prompts)
    alone = [model(torch.tensor([prompt]), use_cache=False).logits[0] for prompt in prompts]
    cache, done = None, 0
    while done < 44:
        stop, keep = min(44, done + int(rng.choice([1, 1, 1, 2, 7]))), int(rng.choice([0, 1, 1, 3]))
        output = model(ids[:, done:stop], mask[:, :stop], logits_to_keep=keep, **{CACHE: cache})
        assert output.logits.shape[1] == min(keep or 44, stop - done) and output.logits.isfinite().all()
        for row, expected in enumerate(alone):
            real = expected[: max(0, stop - (44 - len(expected)))][-output.logits.shape[1] :]
            assert_close(output.logits[row, output.logits.shape[1] - len(real) :], real)
        cache, done = output[CACHE], stop


@pytest.mark.parametrize("seed", range(8))
@BOTH_CACHES
def test_cached_greedy_generation_equals_uncached_in_a_left_padded_batch(seed, kv):
    model, prompts = case(seed, kv), [tokens(length, seed=seed).tolist() for length in (1, 9, 4)]
    ids, mask = left_padded(prompts)
    generated = model.generate(ids, attention_mask=mask, max_new_tokens=14, do_sample=False)[:, 9:]
    assert generated.tolist() == [greedy_without_cache(model, prompt, 14) for prompt in prompts]


def test_beam_search_reorders_the_cache(model):
    ids, mask = left_padded([[1, 2, 3], [5]])
    options = {"attention_mask": mask, "max_new_tokens": 12, "num_beams": 3, "num_return_sequences": 3}
    assert torch.equal(model.generate(ids, **options), model.generate(ids, use_cache=False, **options))


def test_generation_goes_on_from_a_copy_of_a_cache(model):
    ids = tokens(1, 12)
    expected = model.generate(ids, max_new_tokens=8)
    with torch.no_grad():
        cache = model(ids[:, :9])[CACHE]
    for _ in range(2):
        assert torch.equal(model.generate(ids, max_new_tokens=8, **{CACHE: copy.deepcopy(cache)}), expected)


def rows_and_cache(kv):
    """(tokens, streams) of each call of an MLP, for two tokens after 100."""
    model, seen = assemble(SHAPE, replace(KINDS, kv=kv), 4, random_weights(SHAPE, 4, 0).get), []
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda _, inputs, __: seen.append(tuple(inputs[0].shape[1:3])))
    return seen, model.generate(tokens(1, 100), max_new_tokens=2, return_dict_in_generate=True)[CACHE]


def test_with_shared_k_and_v_a_prompt_and_the_cache_have_one_stream():
    seen, cache = rows_and_cache("shared")
    assert seen[:6] == [(99, 1)] * 3 + [(1, 1)] * 3
    assert seen[6:] == 2 * ([(1, 4)] * 3 + [(1, 1)] * 3)
    assert [tuple(layer.keys.shape[1:3]) for layer in cache.layers] == [(2, 4), *[(2, 101)] * 4, (2, 4)]


def test_a_decode_step_is_one_pass_over_the_needed_rows_and_a_window_keeps_no_more():
    seen, cache = rows_and_cache("separate")
    # Layer 2 is the last to read other streams, and layer 3 the last to give K and V.
    assert seen[:6] == [(100, 4), (100, 4), (100, 1), (1, 1), (1, 1), (1, 1)]
    assert seen[6:] == [(1, 4), (1, 4), (1, 1), (1, 1), (1, 1), (1, 1)]
    # (heads, rows)
    expected = [(2, 4 * 5 - 1), (4 * 2, 101), (2, 4 * 101), (2, 101), (2, 101), (2, 4 * 5 - 1)]
    assert [tuple(layer.keys.shape[1:3]) for layer in cache.layers] == expected
    assert cache.layers[0].keys.untyped_storage().nbytes() < cache.layers[2].keys.untyped_storage().nbytes() / 4


@BOTH_CACHES
def test_labels_give_the_mean_loss_and_its_gradients_in_a_right_padded_batch(kv):
    model, hd, n = random_case(3)
    model, hd = replace(model, tied_head=True), replace(hd, kv=kv)
    weights, documents = random_weights(model, n, 0), [tokens(11).numpy(), tokens(6, seed=1).numpy()]
    exact = weights.differentiable()
    expected = -reference.forward(model, hd, n, exact, pack(documents, 17))[0].sum() / 15
    expected.backward()

    module = assemble(model, hd, n, weights.get).train()
    labels = torch.tensor([[*documents[0]], [*documents[1], *[-100] * 5]])
    output = module(labels.clamp(min=0), labels >= 0, labels=labels, output_hidden_states=True)
    output.loss.backward()
    assert output.logits.shape == (2, 11, 37)
    assert [state.shape for state in output.hidden_states] == [(2, 11, 16)] * (model.layers + 1)
    assert_close(output.loss, expected)
    assert_close(module.model.embed_tokens.weight.grad, exact["embedding.0"].grad)
    assert_close(module.model.layers[0].self_attn.k_proj.weight.grad, exact["layers.0.k"].grad)


@torch.no_grad()
def test_documents_packed_by_their_positions_do_not_see_each_other(model):
    ids, positions = tokens(1, 15), torch.cat([torch.arange(9), torch.arange(6)])[None]
    apart = torch.cat([model(part).logits for part in ids.split([9, 6], 1)], 1)
    assert_close(model(ids, position_ids=positions).logits, apart)


def test_what_it_cannot_do_is_refused(model):
    with pytest.raises(TypeError, match="DynamicCache cannot hold streams"):
        model(tokens(1, 3), past_key_values=transformers.DynamicCache())
    with pytest.raises(ValueError, match="inputs_embeds"):
        model(None, inputs_embeds=torch.zeros(1, 3, 16))
    with pytest.raises(ValueError, match="attention_mask must be"):
        model(tokens(1, 3), torch.ones(1, 1, 3, 3))


@pytest.mark.parametrize("rows", [1, 5])
def test_experts_give_the_same_on_cuda_where_some_have_no_row(rows):
    class AsIfOnCuda(torch.Tensor):
        is_cuda, is_cpu = True, True

    moe = MoEConfig(experts=8, hidden=8, linear_bias=True)
    model = ModelConfig(layers=1, hidden=16, heads=2, kv_heads=2, head_dim=8, vocab=8, moe=moe)
    experts = Experts(HiddenDecodingConfig(**stream_config(model, HDConfig(layout="full"), 2)))
    for weight in experts.parameters():
        weight.data.normal_(std=0.3)
    x, chosen = torch.randn(rows, 16), torch.randint(4, (rows, 2))

    def results(x):
        out = experts(x, chosen)
        return [
            each.as_subclass(torch.Tensor)
            for each in (out, *torch.autograd.grad(out.square().sum(), experts.parameters()))
        ]

    assert_close(results(x.as_subclass(AsIfOnCuda)), results(x))
