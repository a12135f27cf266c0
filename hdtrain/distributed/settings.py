"""Our configuration in Megatron's terms."""

from dataclasses import dataclass, field

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.transformer.transformer_config import TransformerConfig

from hdtrain.config.model import ModelConfig
from hdtrain.config.schema import Config, ParallelConfig
from hdtrain.distributed import libraries, world
from hdtrain.errors import require
from hdtrain.method.plan import Plan
from hdtrain.spec.recompute import Recomputation

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
FP8_MULTIPLE = 16  # of every side of a matmul


@dataclass(frozen=True)
class Execution:
    """How a model is run. None of it changes what the model is."""

    precision: str = "fp32"  # of weights and activations
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    recompute: Recomputation = field(default_factory=Recomputation)
    attention: str = "auto"
    transformer_engine: str = "auto"
    fp8: bool = False  # for the layers' matmuls
    fused_accumulation: bool = True  # weight gradients are added to DDP's buffer inside their matmuls
    fuse: bool = False  # compile the element-wise functions
    grouped_experts: bool = True  # one matmul for all experts, where torch has a kernel for it
    least_chunks: int = 1  # in which rows travel to other ranks' experts, however few they are
    avoided_attention: frozenset[str] = frozenset()  # backends that `auto` passes over, as they failed their check
    float32: frozenset[str] = frozenset()  # patterns of tensors that stay so, unless they are a linear's

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def uses_transformer_engine(self) -> bool:
        if self.transformer_engine == "auto":
            return libraries.transformer_engine_unsupported_reason() is None
        return self.transformer_engine == "on"

    @property
    def summary(self) -> str:
        library = "Transformer Engine" if self.uses_transformer_engine else "Megatron"
        return f"{library}'s linears in {'fp8' if self.fp8 else self.precision}{', fused' * self.fuse}"


@dataclass
class EngineConfig(TransformerConfig):
    """Megatron's configuration, and what our optimizer must know of a model."""

    overlap_data_parallel: bool = False
    fused_accumulation: bool = False


def resolve_precision(precision: str, model: ModelConfig) -> str:
    if not torch.cuda.is_available():
        return "fp32" if precision == "auto" else precision
    require(precision != "fp32", "train.precision is fp32, but CUDA's flash attention takes half precision. Use bf16.")
    require(
        model.head_dim % 8 == 0,
        f"model.head_dim is {model.head_dim}, but CUDA's flash attention takes multiples of 8.",
    )
    return "bf16" if precision == "auto" else precision


def execution_of(config: Config) -> Execution:
    train = config.train
    fp8 = train.precision == "fp8"
    precision = resolve_precision("bf16" if fp8 else train.precision, config.model)
    libraries.check_attention(train.attention, world.device(), DTYPES[precision], config.model.head_dim)
    require(
        config.parallel.cp == 1 or train.attention not in ("te", "cudnn"),
        f"train.attention={train.attention} cannot run under parallel.cp, where a rank has more keys than queries. "
        "Set it to auto.",
    )
    libraries.check_transformer_engine(train.transformer_engine)
    if fp8:
        _check_fp8(config)
    return Execution(
        precision,
        config.parallel,
        Recomputation.of_setting(train.recompute),
        train.attention,
        train.transformer_engine,
        fp8,
        fuse=_is_on(train.fuse),
    )


def _is_on(switch: str) -> bool:
    return switch == "on" or (switch == "auto" and torch.cuda.is_available())


def _check_fp8(config: Config) -> None:
    reason = (
        "train.transformer_engine is off"
        if config.train.transformer_engine == "off"
        else libraries.fp8_unsupported_reason()
    )
    require(reason is None, f"train.precision is fp8, which runs on Transformer Engine, but {reason}. Use bf16.")
    model, tp = config.model, config.parallel.tp
    sides = {"model.hidden": (model.hidden, 1), "data.seq_len": (config.data.seq_len, tp * config.parallel.cp)}
    if not all(map(model.is_moe, range(model.layers))):
        sides["model.ffn_hidden"] = model.ffn_hidden, tp
    if model.moe.experts:
        sides["model.moe.hidden"] = model.moe.hidden, config.parallel.expert_tp
        sides["model.moe.shared_hidden"] = model.moe.shared_hidden, tp
    for key, (size, ranks) in sides.items():
        require(
            size % (FP8_MULTIPLE * ranks) == 0,
            f"train.precision is fp8, so {key} ({size}) must be a multiple of {FP8_MULTIPLE * ranks} "
            "in this layout. Change it or the layout, or use bf16.",
        )


def _overlaps(plan: Plan, execution: Execution) -> bool:
    """Overlap waits for a gradient of every weight, and the embeddings of streams that no layer reads get none."""
    switch = execution.parallel.overlap
    if switch == "auto" and dist.get_world_size() == 1:
        return False  # nothing is sent, and its hooks slow the host
    return _is_on(switch) and plan.layers[0].input_streams == plan.streams


def transformer_config(plan: Plan, execution: Execution) -> EngineConfig:
    """Only what Megatron's linears, experts, schedules and DDP read: the rest is ours."""
    parallel, model, moe = execution.parallel, plan.model, plan.model.moe
    config = EngineConfig(
        # Placeholders that pass Megatron's checks, which would refuse uneven pipelines and TP above the KV heads.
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
        context_parallel_size=parallel.cp,
        expert_model_parallel_size=parallel.ep,
        expert_tensor_parallel_size=parallel.expert_tp,
        # What crosses a pipeline boundary differs from one boundary to the next: see `PipelineLink`.
        variable_seq_lengths=True,
        batch_p2p_sync=False,  # a wait for the whole device, against a race that torch has long mended
        deallocate_pipeline_outputs=True,
        # Batched sends give wrong gradients when two interleaved ranks are each other's next and previous.
        batch_p2p_comm=parallel.vpp == 1,
        overlap_p2p_comm=parallel.vpp > 1,
        overlap_p2p_comm_warmup_flush=parallel.vpp > 1,
        overlap_data_parallel=_overlaps(plan, execution),
        fused_accumulation=execution.fused_accumulation,
        normalization="RMSNorm",
        moe_grouped_gemm=execution.uses_transformer_engine and moe.experts > 0,
        # Each tensor is scaled by its own present maximum, and no cast weight is kept. So FP8 has no state: none to
        # save, and none to go stale in validation or recomputation.
        fp8="hybrid" if execution.fp8 else None,
        fp8_recipe="tensorwise",
        disable_parameter_transpose_cache=True,
    )
    config.num_layers = model.layers
    return config
