"""One completion, in short steps, so that requests can take turns on the model."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tokenizers
import torch
from torch import Tensor

from hdtrain.hf.modeling.cache import StreamCache
from hdtrain.inference.detokenizer import Detokenizer
from hdtrain.serving.promise import Promise
from hdtrain.serving.reading import AnswerReader
from hdtrain.serving.sampling import Sampler

PROMPT_CHUNK = 128  # tokens in a step


class Scored(NamedTuple):
    token: int
    logprob: float | None = None  # the model's own, before any sampling setting; None for a prompt's first token
    alternatives: tuple[tuple[int, float], ...] = ()  # the likeliest first
    offset: int = 0  # of its first character in the completion's text


class Echo(NamedTuple):
    text: str
    offsets: list[int]  # of the prompt's tokens


@dataclass
class Piece:
    """What one step adds to a completion."""

    text: str = ""
    scored: list[Scored] = field(default_factory=list)
    generated: int = 0  # tokens
    finish_reason: str | None = None

    @classmethod
    def joined(cls, pieces: Sequence["Piece"]) -> "Piece":
        text, scored = "".join(each.text for each in pieces), [one for each in pieces for one in each.scored]
        return cls(text, scored, sum(each.generated for each in pieces), pieces[-1].finish_reason)


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    max_tokens: int
    sampler: Sampler
    stops: list[str]
    alternatives: int | None  # None asks for no log-probabilities
    echo: Echo | None = None  # the prompt, if the completion starts with it
    ignore_eos: bool = False
    reader: AnswerReader | None = None  # in a chat
    promise: Promise = field(default_factory=Promise)


@torch.inference_mode()
def steps(model: Any, tokenizer: tokenizers.Tokenizer, ends: list[int], job: Job) -> Iterator[Piece]:
    cache, prompt = StreamCache(model.config), job.prompt
    ends = [] if job.ignore_eos else ends

    def advance(ids: list[int], score_all: bool = False) -> Tensor:
        tokens = torch.tensor([ids], device=model.device)
        return model(tokens, cache=cache, logits_to_keep=0 if score_all else 1).logits[0].float().cpu()

    score_prompt, echo = job.echo is not None and job.alternatives is not None, job.echo or Echo("", [])
    yield Piece(echo.text, [Scored(prompt[0])] if score_prompt else [])
    for start in range(0, len(prompt), PROMPT_CHUNK):
        if not score_prompt and start + PROMPT_CHUNK < len(prompt):
            positions = torch.arange(start, start + PROMPT_CHUNK, device=model.device)[None]
            model.model.prefill(positions.new_tensor([prompt[start : start + PROMPT_CHUNK]]), None, positions, cache)
            yield Piece()
            continue
        logits = advance(prompt[start : start + PROMPT_CHUNK], score_prompt)
        targets = prompt[start + 1 : start + 1 + PROMPT_CHUNK] if score_prompt else []
        scored = enumerate(_scored(logits, targets, job.alternatives), start + 1)
        yield Piece(scored=[each._replace(offset=echo.offsets[at]) for at, each in scored])
    if not job.max_tokens:
        yield Piece(finish_reason="length")

    generated: list[int] = []
    output = _Output(Detokenizer(tokenizer, prompt), job.stops, len(echo.text))
    while len(generated) < job.max_tokens:
        if generated:
            logits = advance(generated[-1:])
        generated.append(token := job.sampler(logits[-1], prompt, generated))
        reason = "stop" if token in ends else "length" if len(generated) == job.max_tokens else None
        piece = output.add(None if token in ends else token, _scored(logits[-1:], [token], job.alternatives), reason)
        yield piece
        if piece.finish_reason:
            return


class _Output:
    """Holds back what may begin a stop string, and a token's score until its text has begun."""

    def __init__(self, detokenizer: Detokenizer, stops: list[str], start: int) -> None:
        self._decoded, self._stops, self._start = detokenizer, stops, start
        self._sent = self._scores_sent = 0
        self._scores: deque[Scored] = deque()

    def add(self, token: int | None, scored: list[Scored], reason: str | None) -> Piece:
        """An end token is None, as it has no text."""
        decoded = self._decoded
        self._scores += scored
        if token is not None:
            decoded.add(token)
        text = decoded.text + (decoded.pending if reason else decoded.pending.rstrip("\N{REPLACEMENT CHARACTER}"))
        if stops := [at for stop in self._stops if (at := text.find(stop, self._sent)) >= 0]:
            text, reason = text[: min(stops)], "stop"
        if reason:
            decoded.flush()
        else:
            text = _before_a_possible_stop(decoded.text, self._sent, self._stops)
        piece = Piece(text[self._sent :], list(self._due_scores(len(text), bool(reason))), 1, reason)
        self._sent = len(text)
        return piece

    def _due_scores(self, length: int, final: bool) -> Iterator[Scored]:
        offsets = self._decoded.offsets
        while self._scores:
            offset = offsets[self._scores_sent] if self._scores_sent < len(offsets) else length
            if offset >= length and not final:
                return
            self._scores_sent += 1
            yield self._scores.popleft()._replace(offset=self._start + min(offset, length))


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
