"""What the plug-in refuses, before it builds anything."""

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from hdtrain_vllm.shared.configuration import HiddenDecodingConfig

NEWEST_FORMAT = 2
_ELSEWHERE = "`hdtrain serve` runs it without vLLM."
_FUSED_SWIGLU = (1.702, 7.0)  # the alpha and limit that vLLM's kernels have built in


def check_supported(config: HiddenDecodingConfig, vllm_config: VllmConfig) -> None:
    if (version := config.hdtrain["format"]) > NEWEST_FORMAT:
        raise ValueError(f"The export has format {version}, but hdtrain-vllm reads up to {NEWEST_FORMAT}. Upgrade it.")
    for layer in range(config.num_hidden_layers):
        if (mixer := config.mixer_of(layer)) not in ("attention", "deltanet"):
            raise ValueError(f"hdtrain-vllm cannot serve {mixer}, which layer {layer} has. {_ELSEWHERE}")
    if any(map(config.is_recurrent, range(config.num_hidden_layers))):
        _check_hybrid(vllm_config)
    swiglu = (config.swiglu_alpha, config.swiglu_limit)
    if config.num_experts and config.hidden_act == "clamped_swiglu" and swiglu != _FUSED_SWIGLU:
        raise ValueError(
            f"vLLM's experts have swiglu_alpha, swiglu_limit = {_FUSED_SWIGLU}, not {swiglu}. {_ELSEWHERE}"
        )

    parallel = vllm_config.parallel_config
    refused = {
        "--quantization": vllm_config.quant_config is not None,
        "--speculative-config": vllm_config.speculative_config is not None,
        "--enable-prompt-embeds": vllm_config.model_config.enable_prompt_embeds,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        # These size their exchanges by tokens, and the experts get n rows for each.
        "--data-parallel-size with experts": config.num_experts and parallel.data_parallel_size > 1,
        "--enable-eplb": parallel.enable_eplb,
    }
    if given := [option for option, is_given in refused.items() if is_given]:
        raise ValueError(f"hdtrain-vllm does not support {' or '.join(given)}. Leave it out.")


def _check_hybrid(vllm_config: VllmConfig) -> None:
    if not vllm_config.model_config.is_hybrid:  # as save_pretrained left it with an earlier export
        raise ValueError(
            'With DeltaNet layers, config.json needs "architectures": ["HiddenDecodingHybridForCausalLM"].'
        )
    if current_platform.is_cpu() and vllm_config.model_config.dtype != torch.bfloat16:
        raise ValueError("On a CPU, vLLM runs DeltaNet layers only with --dtype bfloat16.")
