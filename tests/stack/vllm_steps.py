"""In vLLM's CUDA build, on the null GPU: python vllm_steps.py CASES.json. Each case leaves its own result."""

import json
import multiprocessing
import sys
import traceback
from pathlib import Path

import vllm.platforms

# The null GPU has no NVML, by which vLLM would find it.
vllm.platforms.builtin_platform_plugins["cuda"] = lambda: "vllm.platforms.cuda.NonNvmlCudaPlatform"

ENGINE = {
    **{"dtype": "bfloat16", "skip_tokenizer_init": True, "max_model_len": 500, "kv_cache_memory_bytes": 2**28},
    **{"max_num_seqs": 8, "max_num_batched_tokens": 1024, "enforce_eager": True},
}


def describe(worker):
    builders = [group.get_metadata_builder() for groups in worker.model_runner.attn_groups for group in groups]
    return {
        "runner": type(worker.model_runner).__module__,
        "graph_rows": sorted({getattr(builder, "max_cudagraph_size", None) or 0 for builder in builders}),
        "shares_metadata": [each.supports_update_block_table for each in builders if hasattr(each, "_starts")],
    }


def run(case):
    """No token is ever sampled here, so no request ends. The warm-up has decoded, and this adds prompts."""
    from vllm import LLM, SamplingParams

    try:
        llm = LLM(case["model"], **ENGINE | case["options"])
        for at, (length, scores) in enumerate([(400, None), (7, None), (300, 0)]):
            settings = SamplingParams(max_tokens=3, detokenize=False, temperature=0, prompt_logprobs=scores)
            llm.llm_engine.add_request(str(at), {"prompt_token_ids": [at] * length}, settings)
            llm.llm_engine.step()  # the scheduler takes in a step's result one step later, and so never the scores
        (result,) = llm.collective_rpc(describe)
    except Exception:
        result = {"error": traceback.format_exc()}
    Path(case["result"]).write_text(json.dumps(result))


if __name__ == "__main__":
    for each in json.loads(Path(sys.argv[1]).read_text()):
        process = multiprocessing.get_context("spawn").Process(target=run, args=(each,))
        process.start()
        process.join()
