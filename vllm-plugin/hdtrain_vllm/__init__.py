"""Serves hdtrain's Hidden Decoding exports in vLLM."""


def register() -> None:
    """vLLM calls this in each of its processes."""
    from transformers import AutoConfig
    from vllm import ModelRegistry
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    from hdtrain_vllm.limits import Limits
    from hdtrain_vllm.shared.configuration import HiddenDecodingConfig

    AutoConfig.register(HiddenDecodingConfig.model_type, HiddenDecodingConfig, exist_ok=True)
    # By name, as importing the model would start CUDA in a process that forks later.
    for module, name in (("model", "HiddenDecodingForCausalLM"), ("hybrid", "HiddenDecodingHybridForCausalLM")):
        ModelRegistry.register_model(name, f"hdtrain_vllm.{module}:{name}")
        MODELS_CONFIG_MAP[name] = Limits
