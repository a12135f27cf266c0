"""The model of the Python API: it scores, and generates through the modeling file's cache."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from hdtrain.config.kernels import AUTO, KernelChoice
from hdtrain.errors import require
from hdtrain.hf.export import DTYPES
from hdtrain.hf.tokens import transformers_tokenizer
from hdtrain.inference.causal_lm import causal_lm, logprobs
from hdtrain.inference.completion import Completion, Transcript, derived_seed
from hdtrain.inference.prompts import Prompt, document_ids, encode_prompts
from hdtrain.stored import StoredModel, open_model
from hdtrain.torch_state import plain_torch, torch_restored

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int = 128
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is all
    top_p: float = 1.0
    seed: int | None = None
    batch_size: int = 8

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "batch_size"):
            require(getattr(self, name) > 0, f"{name} is {getattr(self, name)}, but must be above 0.")
        require(0 <= self.temperature < math.inf, f"temperature is {self.temperature}. Give 0 for greedy, or more.")
        require(self.top_k >= 0, f"top_k is {self.top_k}, but cannot be negative.")
        require(0 < self.top_p <= 1, f"top_p is {self.top_p}, but must be above 0 and at most 1.")
        require(self.seed is None or 0 <= self.seed < 2**63, f"seed is {self.seed}, but must be from 0 to below 2^63.")
        require(
            self.temperature or (not self.top_k and self.top_p == 1),
            "top_k and top_p apply to sampling. Give a temperature above 0 as well.",
        )

    @property
    def for_transformers(self) -> dict[str, Any]:
        sampling = {"temperature": float(self.temperature), "top_k": self.top_k, "top_p": self.top_p}
        greedy = {"max_new_tokens": self.max_new_tokens, "do_sample": False}
        return greedy | sampling | {"do_sample": True} if self.temperature else greedy


class Model:
    """Its weights are read when first needed, after the arguments have been checked."""

    def __init__(
        self,
        stored: StoredModel,
        device: str | torch.device | None = None,
        dtype: str | None = None,
        *,
        kernels: KernelChoice = AUTO,
    ) -> None:
        require(dtype is None or dtype in DTYPES, f"The dtype is {dtype!r}. Choose from: {', '.join(DTYPES)}.")
        self.stored, self._kernels = stored, kernels
        self._device, self._dtype = torch.device(device) if device else None, DTYPES[dtype] if dtype else None

    @cached_property
    @plain_torch()
    def module(self) -> Any:
        """The Transformers model, as `from_pretrained` would give it for an export."""
        return causal_lm(self.stored, self._device, self._dtype, self._kernels)

    @cached_property
    def tokenizer(self) -> Any:
        """The Transformers tokenizer, or None."""
        return self.stored.tokenizer and transformers_tokenizer(self.stored.tokenizer)

    @plain_torch()
    def score(self, documents: Sequence[str | Sequence[int]]) -> list[list[float]]:
        """For each text or list of ids, the log-probability of every token after the first."""
        require(not isinstance(documents, str), "Give a list of documents, not one string.")
        encoded = [document_ids(document, self.stored) for document in documents]
        return [logprobs(self.module, ids) for ids in encoded]

    def generate(
        self, prompts: Sequence[Prompt], *, on_text: Callable[[int, str], object] | None = None, **decoding: Any
    ) -> list[Completion]:
        """Continues texts, lists of ids or conversations. The keywords are the fields of `Decoding`.

        `on_text` gets the index of a prompt and each new piece of its text, as it comes.
        """
        return list(self.completions(prompts, Decoding(**decoding), on_text))

    def completions(
        self, prompts: Sequence[Prompt], decoding: Decoding, on_text: Callable[[int, str], object] | None = None
    ) -> Iterator[Completion]:
        """In order, each as soon as its batch ends."""
        encoded = encode_prompts(prompts, self.stored)
        longest, context = max(map(len, encoded), default=0) + decoding.max_new_tokens, self.stored.served.max_length
        if context and longest > context:
            log.warning(
                "A prompt and its continuation may reach %d tokens; the model was made for %d.", longest, context
            )
        for first in range(0, len(encoded), decoding.batch_size):
            yield from self._generate(encoded[first : first + decoding.batch_size], first, decoding, on_text)

    @plain_torch()
    def _generate(
        self, prompts: list[list[int]], first: int, decoding: Decoding, on_text: Callable[[int, str], object] | None
    ) -> list[Completion]:
        module, width = self.module, max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=module.device)
        mask = ids.new_tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        on_text = None if on_text is None else torch_restored()(on_text)
        transcript = Transcript(prompts, first, self.tokenizer, module.generation_config.eos_token_id, on_text)
        devices = [module.device] if module.device.type == "cuda" else []
        with torch.random.fork_rng(devices), torch.inference_mode():
            # torch starts every process from one seed, so a run without a seed must draw its own.
            seed = int.from_bytes(os.urandom(7)) if decoding.seed is None else decoding.seed
            torch.default_generator.manual_seed(derived_seed(seed, first))  # torch.manual_seed would reach every GPU
            for device in devices:
                with torch.cuda.device(device):
                    torch.cuda.manual_seed(derived_seed(seed, first))
            module.generate(
                ids,
                attention_mask=mask,
                pad_token_id=0,
                use_cache=True,
                streamer=transcript,
                **decoding.for_transformers,
            )
        return transcript.completions


@plain_torch()
def load(
    model: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    dtype: str | None = None,
    kernels: KernelChoice = AUTO,
) -> Model:
    """A stage, checkpoint or Hugging Face folder, or a hub name. By default in bf16 on CUDA, else in fp32."""
    return Model(open_model(os.fspath(model)), device, dtype, kernels=kernels)
