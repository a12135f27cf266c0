"""From the tokens that `generate` emits, step by step, to text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from hdtrain.inference.detokenizer import Detokenizer


@dataclass
class Completion:
    text: str = ""  # empty if the model has no tokenizer
    token_ids: list[int] = field(default_factory=list)  # without the end token
    ended: bool = False  # by an end token, not by the limit


def derived_seed(seed: int, number: int) -> int:
    """For the `number`th of several draws. A sum would give neighbouring seeds the same ones."""
    return int(np.random.SeedSequence([seed % 2**64, number]).generate_state(1)[0]) if number else seed % 2**64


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
        self._first, self._on_text = first, on_text
        self._texts = [Detokenizer(tokenizer.backend_tokenizer, each) for each in prompts if tokenizer is not None]
        self._ends = ends if isinstance(ends, list) else [ends]

    def put(self, tokens: Tensor) -> None:
        if tokens.ndim > 1:  # the prompts
            return
        for row, (completion, token) in enumerate(zip(self.completions, tokens.tolist(), strict=True)):
            completion.ended = completion.ended or token in self._ends
            if not completion.ended:
                completion.token_ids.append(token)
                if self._texts:
                    self._texts[row].add(token)
                    self._catch_up(row)

    def end(self) -> None:
        for row, text in enumerate(self._texts):
            text.flush()
            self._catch_up(row)

    def _catch_up(self, row: int) -> None:
        completion, text = self.completions[row], self._texts[row].text
        if len(text) > len(completion.text) and self._on_text is not None:
            self._on_text(self._first + row, text[len(completion.text) :])
        completion.text = text
