"""One completion, in short steps, so that requests can take turns on the model."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hdtrain.hf.modeling.cache import StreamCache
from hdtrain.inference.completion import continuation
from hdtrain.serving.sampling import Sampler

PROMPT_CHUNK = 128  # tokens in a step


class Scored(NamedTuple):
    token: int
    logprob: float | None = None  # the model's own, before any sampling setting; None for a prompt's first token
    alternatives: tuple[tuple[int, float], ...] = ()  # the likeliest first


@dataclass
class Piece:
    """What one step adds to a completion."""

    text: str = ""
    scored: list[Scored] = field(default_factory=list)
    generated: int = 0  # tokens
    finish_reason: str | None = None

    def extend(self, later: "Piece") -> None:
        self.text += later.text
        self.scored += later.scored
        self.generated += later.generated
        self.finish_reason = later.finish_reason


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    max_tokens: int
    sampler: Sampler
    stops: list[str]
    alternatives: int | None  # None asks for no log-probabilities
    echo: str | None = None  # the prompt's text, if the completion starts with it


@torch.inference_mode()
def steps(model: Any, tokenizer: Any, ends: list[int], job: Job) -> Iterator[Piece]:
    cache, prompt = StreamCache(model.config), job.prompt

    def advance(ids: list[int], score_all: bool = False) -> Tensor:
        tokens = torch.tensor([ids], device=model.device)
        return model(tokens, cache=cache, logits_to_keep=0 if score_all else 1).logits[0].float().cpu()

    score_prompt = job.echo is not None and job.alternatives is not None
    yield Piece(job.echo or "", [Scored(prompt[0])] if score_prompt else [])
    for start in range(0, len(prompt), PROMPT_CHUNK):
        logits = advance(prompt[start : start + PROMPT_CHUNK], score_prompt)
        targets = prompt[start + 1 : start + 1 + PROMPT_CHUNK] if score_prompt else []
        yield Piece(scored=_scored(logits, targets, job.alternatives))
    if not job.max_tokens:
        yield Piece(finish_reason="length")

    generated: list[int] = []
    sent = 0
    while len(generated) < job.max_tokens:
        if generated:
            logits = advance(generated[-1:])
        generated.append(job.sampler(logits[-1], prompt, generated))
        ended = generated[-1] in ends
        reason = "stop" if ended else "length" if len(generated) == job.max_tokens else None
        shown = generated[:-1] if ended else generated
        text = continuation(tokenizer, prompt, shown, final=reason is not None, special_tokens=False)
        if stops := [at for stop in job.stops if (at := text.find(stop, sent)) >= 0]:
            text, reason = text[: min(stops)], "stop"
        elif reason is None:
            text = _before_a_possible_stop(text, sent, job.stops)
        yield Piece(text[sent:], _scored(logits[-1:], generated[-1:], job.alternatives), 1, reason)
        sent = max(sent, len(text))
        if reason:
            return


def _before_a_possible_stop(text: str, start: int, stops: list[str]) -> str:
    begun = (at for at in range(start, len(text)) if any(stop.startswith(text[at:]) for stop in stops))
    return text[: next(begun, len(text))]


def _scored(logits: Tensor, tokens: list[int], alternatives: int | None) -> list[Scored]:
    if alternatives is None or not tokens:
        return []
    logprobs = logits[: len(tokens)].log_softmax(-1)
    values, ids = (each.tolist() for each in logprobs.topk(min(alternatives, logprobs.shape[1])))
    return [
        Scored(token, logprobs[at, token].item(), tuple(zip(ids[at], values[at], strict=True)))
        for at, token in enumerate(tokens)
    ]
