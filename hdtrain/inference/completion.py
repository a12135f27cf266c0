"""From the tokens that `generate` emits, step by step, to text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

_CONTEXT = 8  # prompt tokens that are decoded too: some tokenizers drop the space that a text starts with


@dataclass
class Completion:
    text: str = ""  # empty if the model has no tokenizer
    token_ids: list[int] = field(default_factory=list)  # without the end token
    ended: bool = False  # by an end token, not by the limit


class Transcript:
    """A streamer for Transformers' `generate`, for the batch whose prompts are numbered from `first`."""

    def __init__(
        self,
        prompts: Sequence[list[int]],
        first: int,
        tokenizer: Any,
        ends: int | list[int] | None,
        on_text: Callable[[int, str], object] | None,
    ) -> None:
        self.completions = [Completion() for _ in prompts]
        self._contexts = [prompt[-_CONTEXT:] for prompt in prompts]
        self._first, self._tokenizer, self._on_text = first, tokenizer, on_text
        self._ends = ends if isinstance(ends, list) else [ends]

    def put(self, tokens: Tensor) -> None:
        if tokens.ndim > 1:  # the prompts
            return
        for row, (completion, token) in enumerate(zip(self.completions, tokens.tolist(), strict=True)):
            completion.ended = completion.ended or token in self._ends
            if not completion.ended:
                completion.token_ids.append(token)
                if self._on_text is not None:
                    self._catch_up(row, final=False)

    def end(self) -> None:
        for row in range(len(self.completions)):
            self._catch_up(row, final=True)

    def _catch_up(self, row: int, *, final: bool) -> None:
        if self._tokenizer is None:
            return
        completion, context = self.completions[row], self._contexts[row]
        before, whole = self._decode(context), self._decode(context + completion.token_ids)
        # The prompt's text differs where it stops within a character.
        text = whole[len(before) :] if whole.startswith(before) else self._decode(completion.token_ids)
        if not final:
            text = text.rstrip("\N{REPLACEMENT CHARACTER}")  # the rest of its bytes may follow
        if len(text) > len(completion.text) and self._on_text is not None:
            self._on_text(self._first + row, text[len(completion.text) :])
        if final or len(text) > len(completion.text):
            completion.text = text

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
