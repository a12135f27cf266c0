"""Our configuration in Megatron's terms."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from megatron.core.transformer.transformer_config import TransformerConfig

from hdtrain.config.model import ModelConfig
from hdtrain.config.schema import Config, ParallelConfig
from hdtrain.errors import require

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Execution:
    """How a model is run. None of it changes what the model is."""

    precision: str = "fp32"
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    recompute: bool = False
    attention: str = "auto"
    transformer_engine: str = "auto"

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]


def resolve_precision(precision: str, model: ModelConfig) -> str:
    if not torch.cuda.is_available():
        return "fp32" if precision == "auto" else precision
    require(precision != "fp32", "train.precision is fp32, but CUDA's flash attention takes half precision. Use bf16.")
    require(
        model.head_dim % 8 == 0 and model.head_dim <= 256,
        f"model.head_dim is {model.head_dim}, but CUDA's flash attention takes multiples of 8 up to 256.",
    )
    return "bf16" if precision == "auto" else precision


def execution_of(config: Config) -> Execution:
    train = config.train
    precision = resolve_precision(train.precision, config.model)
    return Execution(precision, config.parallel, train.recompute, train.attention, train.transformer_engine)


def transformer_config(model: ModelConfig, execution: Execution) -> TransformerConfig:
    """Only what Megatron's linears, MoE layer, schedules and DDP read: attention and routing are ours."""
    parallel, moe = execution.parallel, model.moe
    config = TransformerConfig(
        # Stand-ins that pass Megatron's checks, which would refuse uneven pipelines and TP above the KV heads.
        num_layers=parallel.pp * parallel.vpp,
        num_attention_heads=parallel.tp,
        kv_channels=model.head_dim,
        hidden_size=model.hidden,
        ffn_hidden_size=model.ffn_hidden or moe.hidden,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        num_moe_experts=moe.experts or None,
        moe_ffn_hidden_size=moe.hidden if moe.experts else None,
        moe_shared_expert_intermediate_size=(moe.experts and moe.shared_hidden) or None,
        moe_router_topk=moe.top_k,
        moe_router_pre_softmax=True,
        moe_token_dispatcher_type="alltoall",
        bf16=execution.dtype == torch.bfloat16,
        params_dtype=execution.dtype,
        pipeline_dtype=execution.dtype,
        perform_initialization=False,
        calculate_per_token_loss=True,
        tensor_model_parallel_size=parallel.tp,
        sequence_parallel=parallel.tp > 1,
        pipeline_model_parallel_size=parallel.pp,
        virtual_pipeline_model_parallel_size=parallel.vpp if parallel.vpp > 1 else None,
        expert_model_parallel_size=parallel.ep,
        expert_tensor_parallel_size=parallel.expert_tp,
        # What crosses a pipeline boundary differs from one boundary to the next.
        variable_seq_lengths=True,
        deallocate_pipeline_outputs=True,
        # Batched sends give wrong gradients when two interleaved ranks are each other's next and previous.
        batch_p2p_comm=parallel.vpp == 1,
        overlap_p2p_comm=parallel.vpp > 1,
    )
    config.num_layers = model.layers
    return config
