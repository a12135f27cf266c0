"""The figures of docs/serving.md: python benchmarks/vllm_speed.py BASE EXPORT, beside vLLM and the plug-in.

EXPORT is BASE at some n, with no sliding window. Each engine has a process, and they take turns round by round.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

_random = random.Random(0)
# Prompts of 8 to 96 tokens, and completions of 4 to 32.
MIXED = [([_random.randrange(1000) for _ in range(_random.randint(8, 96))], _random.randint(4, 32)) for _ in range(16)]
PROMPT, STEPS = list(range(32)), 24


@cache
def vllm_engine(folder: str, eager: bool) -> Any:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM

    memory = {"max_model_len": 512, "kv_cache_memory_bytes": 2**30, "enable_prefix_caching": False}
    return LLM(folder, dtype="float32", enforce_eager=eager, skip_tokenizer_init=True, **memory)


@cache
def transformers_model(folder: str, device: str) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype="float32", trust_remote_code=True).to(device)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_vllm(folder: str, eager: bool, requests: list[tuple[list[int], int]]) -> float:
    from vllm import SamplingParams

    engine, prompts = vllm_engine(folder, eager), [{"prompt_token_ids": ids} for ids, _ in requests]
    settings = [SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False) for _, new in requests]
    return seconds(lambda: engine.generate(prompts, settings, use_tqdm=False))


def decode_rate(folder: str, eager: bool) -> float:
    return STEPS / (in_vllm(folder, eager, [(PROMPT, STEPS + 1)]) - in_vllm(folder, eager, [(PROMPT, 1)]))


def in_generate(folder: str) -> float:
    """One padded batch, which runs until its longest completion ends."""
    import torch

    model = transformers_model(folder, "cuda" if torch.cuda.is_available() else "cpu")
    width, new = max(len(ids) for ids, _ in MIXED), max(new for _, new in MIXED)
    ids = torch.tensor([[0] * (width - len(ids)) + ids for ids, _ in MIXED], device=model.device)
    mask = ids.new_tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids, _ in MIXED])
    lengths = {"min_new_tokens": new, "max_new_tokens": new}
    return seconds(
        lambda: model.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths).tolist()
    )


def cache_bytes(folder: str, eager: bool) -> tuple[float, int]:
    """For each token: what vLLM allocated, and what the export's plan needs."""
    (pool,) = vllm_engine(folder, eager).collective_rpc(lambda worker: worker.model_runner.kv_cache_config)
    blocks = sum(1 / group.kv_cache_spec.block_size for group in pool.kv_cache_groups)
    config = json.loads(Path(folder, "config.json").read_text())
    needed = sum(config["hd_key_streams"]) * 2 * config["num_key_value_heads"] * config["head_dim"] * 4
    return pool.kv_cache_tensors[0].size / pool.num_blocks * blocks, needed


def compare(what: str, rounds: int, ours: Callable[[], float], theirs: Callable[[], float]) -> None:
    pairs = [(ours(), theirs()) for _ in range(rounds)]
    ratios, medians = sorted(a / b for a, b in pairs), map(statistics.median, zip(*pairs, strict=True))
    spread = f"{statistics.median(ratios):.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    print(f"{what}: {' against '.join(f'{median:.1f}' for median in medians)} tokens/s, {spread}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base")
    parser.add_argument("export")
    parser.add_argument("--enforce-eager", action="store_true")
    options = parser.parse_args()
    export, eager, tokens = options.export, options.enforce_eager, sum(new for _, new in MIXED)
    os.environ["VLLM_LOGGING_LEVEL"] = "ERROR"
    base_vllm, vllm, generate = (ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(3))
    warm_up = [base_vllm.submit(decode_rate, options.base, eager), vllm.submit(decode_rate, export, eager)]
    for each in warm_up:
        each.result()
    compare(
        "Batch 1, over the base",
        9,
        lambda: vllm.submit(decode_rate, export, eager).result(),
        lambda: base_vllm.submit(decode_rate, options.base, eager).result(),
    )
    compare(
        "16 requests, over generate",
        3,
        lambda: tokens / vllm.submit(in_vllm, export, eager, MIXED).result(),
        lambda: tokens / generate.submit(in_generate, export).result(),
    )
    allocated, needed = vllm.submit(cache_bytes, export, eager).result()
    print(f"Cache: {allocated:,.0f} bytes a token against {needed:,}, {allocated / needed:.2f}×")
