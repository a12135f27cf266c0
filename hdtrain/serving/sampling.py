"""From one step's logits to a token."""

from typing import Any

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from hdtrain.serving.requests import Request

_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_GREEDY_BELOW = 1e-5  # dividing by less overflows


class Sampler:
    """With random numbers of its own, so that a seed gives one answer whatever else is being served."""

    def __init__(self, request: Request, model_settings: dict[str, Any], choice: int) -> None:
        given = {name: value for name in _NEUTRAL if (value := getattr(request, name)) is not None}
        settings = _NEUTRAL | model_settings | given
        self._request, self._temperature, self._random = request, settings["temperature"], torch.Generator()
        if request.seed is None:
            self._random.seed()
        else:
            self._random.manual_seed((request.seed + choice) % 2**64)
        self._repetition = RepetitionPenaltyLogitsProcessor(float(settings["repetition_penalty"]))
        self._filters = [
            *([TopKLogitsWarper(settings["top_k"])] if settings["top_k"] > 0 else []),
            *([TopPLogitsWarper(settings["top_p"])] if settings["top_p"] < 1 else []),
            *([MinPLogitsWarper(settings["min_p"])] if settings["min_p"] > 0 else []),
        ]
        self._biased = torch.tensor(list(map(int, request.logit_bias)), dtype=torch.long)
        self._biases = torch.tensor(list(request.logit_bias.values()), dtype=torch.float32)

    def __call__(self, logits: Tensor, prompt: list[int], generated: list[int]) -> int:
        ids = torch.tensor([prompt + generated])
        scores = self._repetition(ids, logits.index_add(0, self._biased, self._biases)[None])
        counts = ids[0, len(prompt) :].bincount(minlength=len(logits))
        scores = scores - self._request.frequency_penalty * counts - self._request.presence_penalty * (counts > 0)
        if self._temperature < _GREEDY_BELOW:
            return int(scores.argmax())
        scores = scores / self._temperature
        for keep_likeliest in self._filters:
            scores = keep_likeliest(ids, scores)
        return int(scores.softmax(-1).multinomial(1, generator=self._random))
