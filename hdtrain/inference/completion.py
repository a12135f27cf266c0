"""From the tokens that `generate` emits, step by step, to text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

_CONTEXT = 8  # prompt tokens that are decoded too: some tokenizers drop the space that a text starts with


@dataclass
class Completion:
    text: str = ""  # empty if the model has no tokenizer
    token_ids: list[int] = field(default_factory=list)  # without the end token
    ended: bool = False  # by an end token, not by the limit


def continuation(tokenizer: Any, prompt: list[int], ids: list[int], *, final: bool, special_tokens: bool = True) -> str:
    """The text that `ids` add to a prompt. Unless `final`, without a last character whose other bytes may follow."""
    decode = partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=not special_tokens)
    before, whole = decode(prompt[-_CONTEXT:]), decode(prompt[-_CONTEXT:] + ids)
    # The prompt's text differs where it stops within a character.
    text = whole[len(before) :] if whole.startswith(before) else decode(ids)
    return text if final else text.rstrip("\N{REPLACEMENT CHARACTER}")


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
        self._prompts, self._first, self._tokenizer, self._on_text = prompts, first, tokenizer, on_text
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
        completion = self.completions[row]
        text = continuation(self._tokenizer, self._prompts[row], completion.token_ids, final=final)
        if len(text) > len(completion.text) and self._on_text is not None:
            self._on_text(self._first + row, text[len(completion.text) :])
        if final or len(text) > len(completion.text):
            completion.text = text
