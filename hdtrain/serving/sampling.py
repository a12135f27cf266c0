"""From one step's logits to a token."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from hdtrain.inference.completion import derived_seed
from hdtrain.serving.grammar import Grammar
from hdtrain.serving.requests import Request

_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_GREEDY_BELOW = 1e-5  # dividing by less overflows
# Settings of generation_config.json that change the answer in Transformers, with the value at which they do not.
_UNSUPPORTED = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("penalty_alpha", "encoder_no_repeat_ngram_size", "token_healing", "max_time", "top_h"), 0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "dola_layers")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config")),
}


def unobeyed(model_settings: dict[str, Any]) -> list[str]:
    return [name for name, neutral in _UNSUPPORTED.items() if model_settings.get(name) not in (None, neutral)]


def _constraints(settings: dict[str, Any], prompt_length: int) -> Iterator[Any]:
    """In the order of Transformers' `generate`."""
    ends = settings["eos_token_id"]
    if bias := settings.get("sequence_bias"):
        yield transformers.SequenceBiasLogitsProcessor(bias)
    yield transformers.RepetitionPenaltyLogitsProcessor(float(settings["repetition_penalty"]))
    if size := settings.get("no_repeat_ngram_size"):
        yield transformers.NoRepeatNGramLogitsProcessor(size)
    if words := settings.get("bad_words_ids"):
        yield transformers.NoBadWordsLogitsProcessor(words, ends)
    least = prompt_length + settings["min_new_tokens"] if settings.get("min_new_tokens") else settings.get("min_length")
    if least and ends is not None:
        yield transformers.MinLengthLogitsProcessor(least, ends)
    if tokens := settings.get("suppress_tokens"):
        yield transformers.SuppressTokensLogitsProcessor(tokens)
    if tokens := settings.get("begin_suppress_tokens"):
        yield transformers.SuppressTokensAtBeginLogitsProcessor(tokens, prompt_length)


def _filters(settings: dict[str, Any]) -> Iterator[Any]:
    if settings["top_k"] > 0:
        yield transformers.TopKLogitsWarper(settings["top_k"])
    if settings["top_p"] < 1:
        yield transformers.TopPLogitsWarper(settings["top_p"])
    if settings["min_p"] > 0:
        yield transformers.MinPLogitsWarper(settings["min_p"])
    cutoffs = {
        "typical_p": transformers.TypicalLogitsWarper,
        "epsilon_cutoff": transformers.EpsilonLogitsWarper,
        "eta_cutoff": transformers.EtaLogitsWarper,
    }
    yield from (kind(settings[name]) for name, kind in cutoffs.items() if 0 < settings.get(name, 0) < 1)


class Sampler:
    """With random numbers of its own, so that a seed gives one answer whatever else is being served."""

    def __init__(
        self, request: Request, model_settings: dict[str, Any], choice: int, prompt_length: int, grammar: Grammar | None
    ) -> None:
        self._grammar = grammar
        given = {name: value for name in _NEUTRAL if (value := getattr(request, name)) is not None}
        settings = _NEUTRAL | model_settings | given
        narrows = given.get("top_k", 0) > 0 or given.get("top_p", 1) < 1 or given.get("min_p", 0) > 0
        if settings.get("do_sample") is False and "temperature" not in given and not narrows:
            settings["temperature"] = 0
        self._request, self._temperature, self._random = request, settings["temperature"], torch.Generator()
        if request.seed is None:
            self._random.seed()
        else:
            self._random.manual_seed(derived_seed(request.seed, choice))
        self._constraints = transformers.LogitsProcessorList(_constraints(settings, prompt_length))
        self._filters = transformers.LogitsProcessorList(_filters(settings))
        self._biased = torch.tensor(list(map(int, request.logit_bias)), dtype=torch.long)
        self._biases = torch.tensor(list(request.logit_bias.values()), dtype=torch.float32)

    def __call__(self, logits: Tensor, prompt: list[int], generated: list[int]) -> int:
        ids = torch.tensor([prompt + generated])
        scores = self._constraints(ids, logits.index_add(0, self._biased, self._biases)[None])
        counts = ids[0, len(prompt) :].bincount(minlength=len(logits))
        scores = scores - self._request.frequency_penalty * counts - self._request.presence_penalty * (counts > 0)
        if self._grammar is None:
            return self._drawn(ids, scores)
        if not generated:
            self._grammar.restart()
        forbidden = ~self._grammar.allowed()
        is_stuck = scores[0, ~forbidden].isneginf().all()  # then the grammar wins over the model's own bans
        token = self._drawn(ids, (logits[None] if is_stuck else scores).masked_fill(forbidden, -torch.inf))
        self._grammar.take(token)
        return token

    def _drawn(self, ids: Tensor, scores: Tensor) -> int:
        if self._temperature < _GREEDY_BELOW:
            return int(scores.argmax())
        scores = self._filters(ids, scores / self._temperature)
        return int(scores.softmax(-1).multinomial(1, generator=self._random))
