"""Decode speed with n streams, against the same backbone with one: in the modeling file, and in Transformers."""

import copy
import statistics
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

from hdtrain.bench.results import Section
from hdtrain.errors import require
from hdtrain.hf.export import exported_tensors
from hdtrain.hf.export_config import inference_plan, plain_config
from hdtrain.inference.causal_lm import assemble, default_device, default_dtype, named, tensor_reader
from hdtrain.inference.comparison import markdown_table
from hdtrain.method.growth import source_key
from hdtrain.stored import StoredModel, open_model

STREAMS = 4  # what a model of one stream is expanded to
WARM_UP, STEPS = 2, 16


def decode_section(model: str, batch_sizes: Sequence[int], prompt_lengths: Sequence[int]) -> Section:
    """New tokens per second, over the whole batch, from the median step."""
    require(min(*batch_sizes, *prompt_lengths) > 0, "Batch sizes and prompt lengths must be above 0.")
    stored = open_model(model)
    streams = stored.streams if stored.streams > 1 else STREAMS
    models, expanded = _contenders(stored, streams), f"n={streams}"
    rows = [["Prompt", "Batch", *(f"{name}, tokens/s" for name in models), f"{expanded} over n=1"]]
    measurements = []
    with torch.inference_mode():
        for length in prompt_lengths:
            prompt = torch.randint(stored.model.vocab, (1, length), generator=torch.Generator().manual_seed(0))
            caches = {name: _prefill(module, prompt.to(module.device)) for name, module in models.items()}
            for batch in batch_sizes:
                speeds = _speeds(models, caches, batch, stored.model.vocab)
                measurements.append({"model": Path(model).name, "prompt": length, "batch": batch, "tokens/s": speeds})
                ratio = speeds[expanded] / speeds["n=1"]
                rows.append([str(length), str(batch), *(f"{speed:.1f}" for speed in speeds.values()), f"{ratio:.0%}"])
    return Section(markdown_table(rows, labels=0), measurements)


def _contenders(stored: StoredModel, streams: int) -> dict[str, Any]:
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

    device = default_device()
    read = cache(tensor_reader(stored, device, default_dtype(device)))  # so that the models share their weights
    models = {}
    if plain := plain_config(inference_plan(stored.model, stored.hd, 1)):
        config = CONFIG_MAPPING[plain["model_type"]].from_dict(plain)
        state = named(read, exported_tensors(plain, stored.model, 1))
        family = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        loaded = family.from_pretrained(None, config=config, state_dict=state, dtype=default_dtype(device))
        models["Transformers"] = loaded.to(device)
    return models | {
        "n=1": assemble(stored.model, stored.hd, 1, read),
        f"n={streams}": assemble(stored.model, stored.hd, streams, lambda key: read(source_key(key, stored.streams))),
    }


def _prefill(module: Any, prompt: torch.Tensor) -> Any:
    from hdtrain.hf.modeling_hidden_decoding import CACHE_NAME

    return module(prompt, use_cache=True, logits_to_keep=1)[CACHE_NAME]


def _speeds(models: dict[str, Any], prefilled: dict[str, Any], batch: int, vocab: int) -> dict[str, float]:
    """The models take turns, step by step, so that a change in the machine's load meets them all."""
    from hdtrain.hf.modeling_hidden_decoding import CACHE_NAME

    caches = copy.deepcopy(prefilled)
    for each in caches.values():
        each.batch_repeat_interleave(batch)
    seconds: dict[str, list[float]] = {name: [] for name in models}
    # Different tokens in each row, so that a batch spreads over the experts.
    for tokens in torch.randint(vocab, (WARM_UP + STEPS, batch, 1), generator=torch.Generator().manual_seed(1)):
        for name, module in models.items():
            start = time.perf_counter()
            logits = module(tokens.to(module.device), use_cache=True, **{CACHE_NAME: caches[name]}).logits
            logits.argmax(-1).tolist()  # waits for the device, as choosing a token does
            seconds[name].append(time.perf_counter() - start)
    return {name: batch / statistics.median(values[WARM_UP:]) for name, values in seconds.items()}
