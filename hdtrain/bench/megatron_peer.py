"""Megatron's own `GPTModel` in the same shape. It knows no streams, so it is the peer of n=1."""

import weakref
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from hdtrain.config.schema import Config
from hdtrain.distributed import libraries, world
from hdtrain.distributed.placement import Placement, slice_of
from hdtrain.distributed.settings import EngineConfig, Execution, transformer_config
from hdtrain.method.plan import make_plan
from hdtrain.optim.optimizer import Optimizer
from hdtrain.partition.ranks import micro_batch_size
from hdtrain.spec.trainable import Trainable


class _FusedAttention(nn.Module):
    """Without Transformer Engine, Megatron builds the whole matrix of scores. That would be too easy to beat."""

    def __init__(self, **unused: Any) -> None:
        super().__init__()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *unused: Any, **also_unused: Any) -> Tensor:
        """[length, sequences, heads, d] → [length, sequences, heads · d]."""
        q, k, v = (tensor.permute(1, 2, 0, 3) for tensor in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).permute(2, 0, 1, 3).flatten(2)


def _settings(config: Config, execution: Execution) -> EngineConfig:
    """Ours, with the shape in full and the fusions that Megatron's own recipes turn on."""
    model, moe, with_te = config.model, config.model.moe, execution.uses_transformer_engine
    ours = transformer_config(make_plan(model, config.hd, 1), execution)
    changes: dict[str, Any] = {
        "num_attention_heads": model.heads,
        "num_query_groups": model.kv_heads,
        "qk_layernorm": model.k_norm,
        "add_qkv_bias": model.qkv_bias,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "moe_layer_freq": [int(model.is_moe(layer)) for layer in range(model.layers)],
        "moe_shared_expert_intermediate_size": (moe.experts and moe.shared_hidden) or None,
        "moe_aux_loss_coeff": moe.balance_loss,
        "moe_router_dtype": "fp32",
        "moe_permute_fusion": with_te,
        "moe_router_fusion": with_te,
        "apply_rope_fusion": with_te,
        "cross_entropy_loss_fusion": execution.fuse,
        "disable_parameter_transpose_cache": False,
        "fused_accumulation": with_te or libraries.has_apex_accumulation(),
        "recompute_granularity": "full" if execution.recompute else None,
        "recompute_method": "uniform" if execution.recompute else None,
        "recompute_num_layers": 1 if execution.recompute else None,
    }
    return EngineConfig(**{field.name: getattr(ours, field.name) for field in fields(ours) if field.init} | changes)


class MegatronPeer:
    """It has the DDP and the optimizer that hdtrain has."""

    def __init__(self, config: Config, execution: Execution) -> None:
        settings, with_te = _settings(config, execution), execution.uses_transformer_engine
        layers = get_gpt_decoder_block_spec(settings, use_transformer_engine=with_te, normalization="RMSNorm")
        if not with_te:
            for layer in layers.layer_specs:
                layer.submodules.self_attention.submodules.core_attention = _FusedAttention
        self.model = GPTModel(
            settings,
            layers,
            config.model.vocab,
            config.data.seq_len,
            position_embedding_type="rope",
            rotary_percent=config.model.rotary_dims / config.model.head_dim,
            share_embeddings_and_output_weights=config.model.tied_head,
        ).to(world.device(), execution.dtype)
        for name, parameter in self.model.named_parameters():
            parameter.placement = Placement((slice_of(name, parameter.shape),), duplicate=False)
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=config.model.init_std)
        self.optimizer = Optimizer([self.model], config.optim, Trainable(config.model))
        self.micro_batch = micro_batch_size(config, 1)
        # An MoE layer keeps its last step's graph, whose hooks hold DDP: a cycle through C++, which the collector
        # misses. Unless it is cut, a dropped model's weights and gradients stay in memory.
        weakref.finalize(self, vars(self.optimizer.wrapped[0]).clear)

    def step(self, tokens: Tensor) -> None:
        """tokens is [sequences, length]."""

        def forward_step(batches: Iterator[Tensor], model: nn.Module) -> tuple[Tensor, Any]:
            batch = next(batches)
            count = batch.new_full((), batch.numel(), dtype=torch.int32)
            return model(batch, None, None, labels=batch.roll(-1, 1)), lambda losses: (losses.sum(), count, None)

        self.optimizer.zero_grad()
        batches = tokens.split(self.micro_batch)
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(batches),
            model=self.optimizer.wrapped,
            num_microbatches=len(batches),
            seq_length=tokens.shape[1],
            micro_batch_size=self.micro_batch,
        )
        self.optimizer.step(lr=0.0, gradient_norm=self.optimizer.squared_gradient_norm().sqrt().item())
