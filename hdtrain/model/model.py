"""The model, or the run of layers that one pipeline rank holds of it."""

import math
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from megatron.core.enums import ModelType
from torch import Tensor, nn

from hdtrain.model.batch import Batch
from hdtrain.model.builder import Builder
from hdtrain.model.layer import Layer
from hdtrain.model.loss import Logits
from hdtrain.model.mixers.attention import KeysValues
from hdtrain.model.vocabulary import Head, StreamEmbedding


class HiddenDecodingModel(nn.Module):
    """Its weights start undefined: `placement.fill` sets them."""

    def __init__(self, builder: Builder, layers: range | None = None, vp_stage: int | None = None) -> None:
        super().__init__()
        plan = self.plan = builder.plan
        self.span = range(len(plan.layers)) if layers is None else layers
        self.tp = builder.tp
        # Megatron's schedules and its gradient reduction read these by name.
        self.config, self.model_type, self.vp_stage = builder.config, ModelType.encoder_or_decoder, vp_stage
        self.pre_process, self.post_process = self.span.start == 0, self.span.stop == len(plan.layers)
        self.share_embeddings_and_output_weights = plan.model.tied_head
        self.received: Tensor | None = None

        if self.pre_process:
            self.embedding = StreamEmbedding(builder)
        self.layers = nn.ModuleList(Layer(builder, plan.layers[index]) for index in self.span)
        if self.post_process:
            tied = self.pre_process and plan.model.tied_head
            self.head = Head(builder, self.shared_embedding_or_output_weight() if tied else None)

    def forward(self, batch: Batch, at_head: Callable[[Logits], Any] = Logits.next_token_loss) -> Any:
        """What `at_head` makes of the logits, or else what the next pipeline rank needs."""
        x, waiting = (self.embedding(batch.tokens), {}) if self.pre_process else self._unpack(batch)
        if torch.is_grad_enabled():
            x.requires_grad_()  # behind frozen embeddings, recomputed layers would else get no gradient
            x.register_hook(lambda _, tables=batch.rotations: tables.clear())  # which recomputation has made anew
        for index, layer in zip(self.span, self.layers, strict=True):
            x, keys_values = layer.run(x, batch, {index: waiting.pop(index)} if index in waiting else {})  # type: ignore[operator]
            waiting |= keys_values
        return at_head(self.head(x, batch)) if self.post_process else self._pack(x, waiting, batch)

    def crossing(self, boundary: int, batch: Batch) -> list[tuple[int, ...]]:
        """The shapes of what a pipeline hands to layer `boundary`: the residual, then each K and V in flight."""
        plan, tokens = self.plan, len(batch.tokens)
        if boundary in (0, len(plan.layers)):
            return []
        shapes: list[tuple[int, ...]] = [(tokens // self.tp, plan.layers[boundary].input_streams, plan.model.hidden)]
        for reader in plan.in_flight(boundary):
            shapes += plan.parts[reader.index].mixer.kv_shapes(tokens, reader.key_streams, self.tp)
        return shapes

    def _pack(self, x: Tensor, waiting: KeysValues, batch: Batch) -> Tensor:
        """One tensor, as the schedules send one. Each part gets the size that its receiver expects, or this fails."""
        tensors = chain([x], *(waiting[layer.index] for layer in self.plan.in_flight(self.span.stop)))
        sizes = map(math.prod, self.crossing(self.span.stop, batch))
        return torch.cat([tensor.reshape(size) for tensor, size in zip(tensors, sizes, strict=True)])

    def _unpack(self, batch: Batch) -> tuple[Tensor, KeysValues]:
        if self.received is None:
            raise RuntimeError("This pipeline rank was called before it received its input.")
        shapes, readers = self.crossing(self.span.start, batch), self.plan.in_flight(self.span.start)
        flat = self.received.split([math.prod(shape) for shape in shapes])
        x, *kv = (tensor.view(shape) for tensor, shape in zip(flat, shapes, strict=True))
        return x, {reader.index: (kv[2 * at], kv[2 * at + 1]) for at, reader in enumerate(readers)}

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        (self.received,) = received

    def shared_embedding_or_output_weight(self) -> Tensor:
        return self.embedding.tables[0].weight if self.pre_process else self.head.weight  # type: ignore[return-value]
