"""The model of serving, against the caches of the real export and the paper's table."""

from dataclasses import replace

import pytest
import torch

from benchmarks.planner_error import PAPER, decoding_errors, decoding_percents
from hdtrain.config.compose import compose
from hdtrain.hf.modeling.configuration import CACHE_NAME
from hdtrain.inference.causal_lm import assemble
from hdtrain.method.plan import make_plan
from hdtrain.planner.hardware import Hardware
from hdtrain.planner.serving import serving_costs
from tests.families.cases import model_and_method
from tests.support.models import random_weights


@pytest.mark.parametrize("kv", ["separate", "shared"])
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "qwen3_next", "granitemoehybrid", "gemma4_text"])
@torch.no_grad()
def test_the_cache_is_that_of_the_export(family, kv, monkeypatch):
    monkeypatch.setattr("hdtrain.planner.serving.CONTEXTS", (40,))
    model, hd = model_and_method(family)
    hd = replace(hd, kv=kv)
    cache = assemble(model, hd, 3, random_weights(model, 3, 0).get)(torch.zeros(1, 40, dtype=torch.long))[CACHE_NAME]
    plan, real = make_plan(model, hd, 3), 0
    for layer, held in zip(plan.layers, cache.layers, strict=True):
        if not plan.parts[layer.index].mixer.softmax:
            real += 4 * held.values.numel()
        else:  # a window's oldest row is dropped as soon as no later token can see it
            rows = held.keys.shape[2] + bool(layer.window)
            real += 2 * rows * (held.keys[:, :, 0].numel() + held.values[:, :, 0].numel())
    assert serving_costs(plan, Hardware())["decoding"][0]["cache_bytes"] == real


def test_qwen3_8b_decodes_by_its_cache_or_with_shared_k_and_v_as_its_base():
    config = compose(["+stage=hd4", "model=qwen3-8b"])
    separate, shared = (
        serving_costs(make_plan(config.model, replace(config.hd, kv=kv), 4), Hardware())
        for kv in ("separate", "shared")
    )
    assert shared["cache_bytes_per_token"] == shared["base_cache_bytes_per_token"] == 36 * 2 * 8 * 128 * 2
    assert (shared["decoding"][-1]["batch"], shared["decoding"][-1]["context"]) == (32, 32768)
    weights, cache = 2 * 7.57e9, 32 * 32768 * separate["base_cache_bytes_per_token"]
    by_bytes = (weights + cache) / (weights + 4 * cache)
    assert separate["decoding"][-1]["speed_over_base"] == pytest.approx(by_bytes, abs=0.03)
    assert shared["decoding"][-1]["speed_over_base"] > 0.85
    assert shared["prefill"][0]["flops_over_base"] < 1.01 < 3.5 < separate["prefill"][0]["flops_over_base"]


def test_the_error_against_the_papers_table_is_what_the_docs_say():
    percents = decoding_percents()
    errors = decoding_errors(percents)
    assert min(errors) > 0 and max(errors) < 20.5 and sum(errors) / len(errors) < 12.5
    for context in list(PAPER)[1:]:
        assert percents[context] == sorted(percents[context], reverse=True)
