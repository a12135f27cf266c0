"""The model. Activations are [tokens, streams, hidden], and config.json says which streams each layer computes."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from hdtrain_vllm import weights
from hdtrain_vllm.limits import check_supported
from hdtrain_vllm.parts import VllmParts
from hdtrain_vllm.shared.configuration import HiddenDecodingConfig
from hdtrain_vllm.shared.decoder import Decoder
from hdtrain_vllm.shared.rotation import Rotations, make_ropes


def _config_of(vllm_config: VllmConfig) -> HiddenDecodingConfig:
    """Under --trust-remote-code vLLM has the export's own class, which may be of an earlier release."""
    return HiddenDecodingConfig(**vllm_config.model_config.hf_config.to_dict())


@support_torch_compile
class Backbone(Decoder):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = _config_of(vllm_config)
        self.build(VllmParts(config, prefix))
        self.streams, self.amplitudes = config.scale_seq_times + 1, {}
        for name, (frequencies, amplitude) in make_ropes(config).items():
            # A buffer, as waking from sleep restores only those.
            self.register_buffer(f"{name}_rope", frequencies.to(next(self.parameters()).device), persistent=False)
            self.amplitudes[name] = amplitude

    def forward(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        """The final stream of each token."""
        ropes = {name: (getattr(self, f"{name}_rope"), amplitude) for name, amplitude in self.amplitudes.items()}
        return self.decode(self.embed(input_ids), Rotations(self.streams, ropes, positions))


class HiddenDecodingForCausalLM(nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        config = _config_of(vllm_config)
        check_supported(config, vllm_config)
        self.model = Backbone(vllm_config=vllm_config, prefix="model")
        self.lm_head = ParallelLMHead(config.vocab_size, config.hidden_size, prefix="lm_head")
        self.is_tied = config.tie_word_embeddings
        if self.is_tied:
            self.lm_head = self.lm_head.tie_weights(self.model.embed_tokens)
        self.logits_processor = LogitsProcessor(config.vocab_size)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.embed(input_ids).flatten(1)

    def forward(self, input_ids: Tensor, positions: Tensor, **unused: Any) -> Tensor:
        return self.model(input_ids, positions)

    def compute_logits(self, hidden_states: Tensor) -> Tensor | None:
        return self.logits_processor(self.lm_head, hidden_states)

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
