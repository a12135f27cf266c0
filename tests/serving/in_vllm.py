"""Runs in vLLM's environment: python in_vllm.py CASES.json. Each case gets a process, and leaves FOLDER/result.json."""

import gc
import json
import multiprocessing
import os
import sys
import traceback
from functools import partial
from pathlib import Path

import torch
import vllm
from safetensors.torch import load_file
from vllm import LLM, SamplingParams
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

ENGINE = {
    **{"dtype": "float32", "enforce_eager": True, "skip_tokenizer_init": True, "disable_log_stats": False},
    **{"max_model_len": 384, "block_size": 32, "kv_cache_memory_bytes": 2**26, "enable_prefix_caching": True},
    **{"max_num_batched_tokens": 50, "max_num_seqs": 8},  # so that prompts come in chunks, beside decoding
}


def generate(engine, prompts, new_tokens, score_prompts=False):
    settings = SamplingParams(
        temperature=0,
        max_tokens=new_tokens,
        ignore_eos=True,
        detokenize=False,
        logprobs=0,
        prompt_logprobs=0 if score_prompts else None,
    )
    results = []
    for request in engine.generate([{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False):
        ids = [*request.prompt_token_ids, *request.outputs[0].token_ids]
        scores = [*(request.prompt_logprobs or [None])[1:], *request.outputs[0].logprobs]
        logprobs = [score[token].logprob for token, score in zip(ids[-len(scores) :], scores, strict=True)]
        results.append({"ids": ids, "logprobs": logprobs, "cached": request.num_cached_tokens})
    return results


def cache_bytes_per_token(worker):
    config = worker.model_runner.kv_cache_config
    blocks = sum(1 / group.kv_cache_spec.block_size for group in config.kv_cache_groups)
    return config.kv_cache_tensors[0].size / config.num_blocks * blocks


def state_dtypes(worker):
    specs = [group.kv_cache_spec for group in worker.model_runner.kv_cache_config.kv_cache_groups]
    return list({str(spec.dtypes[-1]) for spec in specs if hasattr(spec, "dtypes")})


def fp8_weights(model):
    return sum(weight.dtype == torch.float8_e4m3fn for weight in model.parameters())


def count_rows(model, rows):
    model.model.layers[0].register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[:2].numel()))


def load_one_by_one(worker, path):
    """As vLLM's weight transfer does."""
    model, tensors = worker.model_runner.get_model(), load_file(path)
    with set_current_vllm_config(worker.vllm_config):
        initialize_layerwise_reload(model)
        for name, tensor in tensors.items():
            model.load_weights([(name, tensor)])
        finalize_layerwise_reload(model, worker.vllm_config.model_config)


def reloaded(engine, case):
    """The engine started on other weights. Returns what it generates after each way of loading the case's own."""
    ways = {
        "whole": partial(engine.collective_rpc, "reload_weights", kwargs={"weights_path": case["model"]}),
        "away": partial(engine.collective_rpc, "reload_weights", kwargs={"weights_path": case["first_model"]}),
        "by tensor": partial(engine.collective_rpc, load_one_by_one, args=(case["in_memory"],)),
    }
    results = {}
    for way, load in ways.items():
        load()
        engine.reset_prefix_cache()
        results[way] = generate(engine, case["prompts"], case["new_tokens"], score_prompts=True)
    return results


def run(case):
    vllm.__version__ = case["version"] or vllm.__version__
    if (ENGINE | case["options"])["enforce_eager"]:
        # vLLM would still compile a helper of its sampler, in each process, which takes longer than the case.
        torch.compiler.set_stance("force_eager")
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
    try:
        engine, prompts, new_tokens = (
            LLM(case.get("first_model", case["model"]), **ENGINE | case["options"]),
            case["prompts"],
            case["new_tokens"],
        )
        result = reloaded(engine, case) if "in_memory" in case else {}
        result["together"] = generate(engine, prompts, new_tokens, score_prompts=True)
        result["preemptions"] = sum(each.value for each in engine.get_metrics() if each.name == "vllm:num_preemptions")
        result["again"] = generate(engine, prompts, new_tokens)
        engine.reset_prefix_cache()
        rows = []
        if is_one_rank := "tensor_parallel_size" not in case["options"]:
            engine.apply_model(partial(count_rows, rows=rows))
        result["alone"], result["rows_alone"] = generate(engine, prompts[:1], new_tokens), sum(rows)
        if is_one_rank:
            (result["fp8_weights"],) = engine.apply_model(fp8_weights)
            (result["state_dtypes"],) = engine.collective_rpc(state_dtypes)
            (result["bytes_per_token"],) = engine.collective_rpc(cache_bytes_per_token)
        engine.llm_engine.engine_core.shutdown()
    except Exception as error:
        result = {"error": str(error), "traceback": traceback.format_exc()}
    Path(case["result"]).write_text(json.dumps(result))


if __name__ == "__main__":
    # Imported once for all, as that takes longer than a case.
    import vllm.v1.worker.cpu_worker

    gc.freeze()
    for each in json.loads(Path(sys.argv[1]).read_text()):
        process = multiprocessing.get_context("fork").Process(target=run, args=(each,))
        process.start()
        process.join()
        if process.exitcode:
            died = f"vLLM's process ended with {process.exitcode}."
            Path(each["result"]).write_text(json.dumps({"error": died, "traceback": died}))
