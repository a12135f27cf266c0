"""What the plug-in refuses or sets, before vLLM starts a worker."""

import torch
import vllm
from packaging.version import Version
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.models.config import VerifyAndUpdateConfig
from vllm.platforms import current_platform

from hdtrain_vllm.kernels import WIDEST_FLASH_HEAD
from hdtrain_vllm.shared.configuration import HiddenDecodingConfig
from hdtrain_vllm.shared.migrations import FORMAT_VERSION, migrated

log = init_logger("vllm.hdtrain")

TESTED_VLLM, BROKEN_VLLM = (0, 32), (0, 36)
MIXERS = ("attention", "latent attention", "deltanet", "mamba")
QUANTIZATIONS = (None, "fp8", "fp8_per_tensor", "fp8_per_channel", "fp8_per_block", "compressed-tensors")
_ELSEWHERE = "`hdtrain serve` runs it without vLLM."
_FUSED_SWIGLU = (1.702, 7.0)  # the alpha and limit that vLLM's kernels have built in


def config_of(vllm_config: VllmConfig) -> HiddenDecodingConfig:
    """In today's format. vLLM's own has the file's, and under --trust-remote-code may be of the export's own class."""
    return HiddenDecodingConfig(**migrated(vllm_config.model_config.hf_config.to_dict()))


class Limits(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_config(vllm_config: VllmConfig) -> None:
        config = config_of(vllm_config)
        _check_model(config)
        _check_options(config, vllm_config)
        if any(map(config.is_recurrent, range(config.num_hidden_layers))):
            _check_hybrid(vllm_config)
            if vllm_config.cache_config.mamba_ssm_cache_dtype == "auto":
                vllm_config.cache_config.mamba_ssm_cache_dtype = "float32"  # as in training

    @staticmethod
    def verify_and_update_model_config(model_config: object) -> None:
        check_version(vllm.__version__)


def check_version(version: str) -> None:
    release, tested = Version(version).release[:2], "{}.{}".format(*TESTED_VLLM)
    if not TESTED_VLLM <= release < BROKEN_VLLM:
        raise ValueError(f"hdtrain-vllm does not work with vLLM {version}. Install 'vllm=={tested}.*'.")
    if release != TESTED_VLLM:
        log.warning("hdtrain-vllm is tested with vLLM %s, and this is %s.", tested, version)


def _check_model(config: HiddenDecodingConfig) -> None:
    if (version := config.hdtrain["format"]) > FORMAT_VERSION:
        raise ValueError(f"The export has format {version}, but hdtrain-vllm reads up to {FORMAT_VERSION}. Upgrade it.")
    for layer, window in enumerate(config.hd_windows):
        mixer = config.mixer_of(layer)
        is_wide = config.hd_shared_kv and config.heads_of(layer).size > WIDEST_FLASH_HEAD
        if mixer not in MIXERS:
            what = mixer
        elif window and is_wide:
            what = "shared K and V in such wide heads with a sliding window"
        elif window and mixer == "latent attention":
            what = "latent attention with a sliding window"
        else:
            continue
        raise ValueError(f"hdtrain-vllm cannot serve {what}, which layer {layer} has. {_ELSEWHERE}")
    swiglu = (config.model.swiglu_alpha, config.model.swiglu_limit)
    if config.num_experts and config.hidden_act == "clamped_swiglu" and swiglu != _FUSED_SWIGLU:
        raise ValueError(
            f"vLLM's experts have swiglu_alpha, swiglu_limit = {_FUSED_SWIGLU}, not {swiglu}. {_ELSEWHERE}"
        )


def _check_options(config: HiddenDecodingConfig, vllm_config: VllmConfig) -> None:
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    has_own_backend = config.hd_shared_kv or "latent attention" in config.hd_mixers
    has_other_cache = vllm_config.cache_config.cache_dtype not in ("auto", str(model.dtype).removeprefix("torch."))
    has_own_loaders = config.model.moe.linear_bias or config.hidden_act == "clamped_swiglu"
    if config.hd_small_update and model.dtype != torch.float32:
        raise ValueError(
            f"{model.dtype} would round away what this float32 export has learnt. "
            "Give --dtype float32, or export it again with --dtype bf16."
        )
    refused = {
        f"--quantization {model.quantization}": model.quantization not in QUANTIZATIONS,
        # Their loaders write rows of plain weights.
        "--quantization with gpt-oss's experts": model.quantization and config.num_experts and has_own_loaders,
        "--kv-cache-dtype with shared K and V, or latent attention": has_own_backend and has_other_cache,
        "--dtype float32 with shared K and V on a GPU": (
            config.hd_shared_kv and model.dtype == torch.float32 and not current_platform.is_cpu()
        ),
        "--speculative-config": vllm_config.speculative_config is not None,
        "--enable-prompt-embeds": model.enable_prompt_embeds,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        # These count by tokens, and the experts get n rows for each.
        "--data-parallel-size with experts": config.num_experts and parallel.data_parallel_size > 1,
        "--enable-eplb": parallel.enable_eplb,
        "--enable-return-routed-experts": vllm_config.aux_output_config.enable_return_routed_experts,
    }
    if given := [option for option, is_given in refused.items() if is_given]:
        raise ValueError(f"hdtrain-vllm does not support {' or '.join(given)}. Leave it out.")


def _check_hybrid(vllm_config: VllmConfig) -> None:
    if not vllm_config.model_config.is_hybrid:  # as save_pretrained left it with an earlier export
        raise ValueError(
            'With recurrent layers, config.json needs "architectures": ["HiddenDecodingHybridForCausalLM"].'
        )
    has_deltanet = "deltanet" in config_of(vllm_config).hd_mixers
    if has_deltanet and current_platform.is_cpu() and vllm_config.model_config.dtype != torch.bfloat16:
        raise ValueError("On a CPU, vLLM runs DeltaNet layers only with --dtype bfloat16.")
