"""The model. Activations are [tokens, streams, hidden], and config.json says which streams each layer computes."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from torch import Tensor, nn
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from hdtrain_vllm import weights
from hdtrain_vllm.limits import config_of
from hdtrain_vllm.parts import VllmParts
from hdtrain_vllm.prompts import CheapPrompts
from hdtrain_vllm.shared.decoder import Decoder
from hdtrain_vllm.shared.rotation import Rotations, make_ropes


@support_torch_compile
class Backbone(Decoder):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = config_of(vllm_config)
        self.build(VllmParts(config, prefix, vllm_config.quant_config))
        self.streams, self.amplitudes = config.scale_seq_times + 1, {}
        for name, (frequencies, amplitude) in make_ropes(config).items():
            # A buffer, as waking from sleep restores only those.
            self.register_buffer(f"{name}_rope", frequencies.to(next(self.parameters()).device), persistent=False)
            self.amplitudes[name] = amplitude

    def forward(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        """The final stream of each token."""
        return self.run(input_ids, positions)

    def run(self, input_ids: Tensor, positions: Tensor, computed: int | None = None) -> Tensor:
        ropes = {name: (getattr(self, f"{name}_rope"), amplitude) for name, amplitude in self.amplitudes.items()}
        return self.decode(self.embed(input_ids, computed), Rotations(self.streams, ropes, positions, computed))


class HiddenDecodingForCausalLM(nn.Module):
    # By these, vLLM applies a quantisation's list of exceptions to the linears that it joins.
    packed_modules_mapping: ClassVar = weights.PARTS_OF_JOINED

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        config = config_of(vllm_config)
        self.model = Backbone(vllm_config=vllm_config, prefix="model")
        self.lm_head = ParallelLMHead(config.vocab_size, config.hidden_size, prefix="lm_head")
        self.is_tied = config.tie_word_embeddings
        if self.is_tied:
            self.lm_head = self.lm_head.tie_weights(self.model.embed_tokens)
        self.logits_processor = LogitsProcessor(config.vocab_size, soft_cap=config.final_logit_softcapping)
        self.logit_scale = config.logit_scale  # vLLM would apply it after the cap
        # Pooling reads every row, and a connector would be told of each layer twice.
        is_plain = vllm_config.model_config.runner_type == "generate" and vllm_config.kv_transfer_config is None
        self.cheap = CheapPrompts(self.model, vllm_config) if is_plain and config.prompts_need_one_stream() else None

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.embed(input_ids).flatten(1)

    def forward(self, input_ids: Tensor, positions: Tensor, **unused: Any) -> Tensor:
        return (self.cheap or self.model)(input_ids, positions)

    def compute_logits(self, hidden_states: Tensor) -> Tensor | None:
        if self.cheap is not None:
            self.cheap.finish(hidden_states)
        return self.logits_processor(self.lm_head, hidden_states * self.logit_scale)

    def load_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> set[str]:
        return weights.load(self, self._tied(tensors) if self.is_tied else tensors)

    def _tied(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """The head follows the table. While weights come again it is a tensor of its own, which a kernel may copy."""
        is_apart = self.lm_head.weight is not self.model.embed_tokens.weight
        for name, tensor in tensors:
            if name != "lm_head.weight":
                yield name, tensor
            if name == "model.embed_tokens.weight" and is_apart:
                yield "lm_head.weight", tensor
