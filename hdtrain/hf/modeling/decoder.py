"""From token ids to the final stream, for the export and for vLLM alike."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .layer import Layer, Parts
from .rotation import Rotations


class Recorded(NamedTuple):
    """The lists that a pass fills, where they are wanted."""

    states: list[Tensor] | None = None  # the final stream of each layer's input, and of the result
    router_logits: list[Tensor] | None = None  # of each layer with experts: […, tokens, streams, experts]


NOTHING_RECORDED = Recorded()


class Decoder(nn.Module):
    def build(self, parts: Parts, make_layer: Callable[[Parts, int], nn.Module] = Layer) -> None:
        config, layers = parts.config, range(parts.config.num_hidden_layers)
        self.embed_tokens = parts.embedding()
        self.scale_seq_embed_tokens_list = nn.ModuleList(parts.embedding() for _ in range(config.scale_seq_times))
        self.layers = nn.ModuleList(make_layer(parts.within(f"layers.{layer}"), layer) for layer in layers)
        self.norm = parts.norm(config.hidden_size)
        self.sources = dict(zip(config.kv_mirror_layers, config.kv_mirror_imitated_layers, strict=True))
        self.last_source = max(self.sources.get(layer, layer) for layer in layers)
        self.input_streams = config.hd_input_streams[0]
        self.embedding_scales = {  # rounded, as in training
            dtype: torch.tensor(config.model.embedding_scale, dtype=dtype, device="cpu").item()
            for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16)
        }

    def embed(self, input_ids: Tensor, computed: int | None = None) -> Tensor:
        """Of the first `computed` streams, or of all."""
        tables = [self.embed_tokens, *self.scale_seq_embed_tokens_list][:computed][-self.input_streams :]
        rows = [table(input_ids) for table in tables]
        x = torch.stack([row.to(rows[0].device) for row in rows], -2)
        return x if self.embedding_scales[x.dtype] == 1 else x * self.embedding_scales[x.dtype]

    def decode(
        self, x: Tensor, step: Rotations, keep: int | None = None, recorded: Recorded = NOTHING_RECORDED
    ) -> Tensor:
        """The final stream of the last `keep` tokens, or of all."""
        waiting: dict[int, Tensor] = {}
        for index, layer in enumerate(self.layers):
            if recorded.states is not None:
                recorded.states.append(x[..., -1, :])
            mirrored = waiting.pop(self.sources[index]) if index in self.sources else None
            # Once all K and V have their source, the tokens before those kept need no output.
            x, normed, router_logits = layer(x, mirrored, keep if index >= self.last_source else None, step)
            if index in self.sources.values():
                waiting[index] = normed
            if recorded.router_logits is not None and router_logits is not None:
                recorded.router_logits.append(router_logits)
        x = self.norm(x[..., -1, :].contiguous())
        if recorded.states is not None:
            recorded.states.append(x)
        return x
