"""The text that tokens add to a prompt, as they come. It adds up to the tokenizer's own decoding of the whole."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate

import tokenizers
from tokenizers.decoders import DecodeStream

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_LONGEST_TAIL = 16  # tokens at a prompt's end that may hold no whole character
_MOST_HELD = 512  # tokens, and then up to three that end a character: each one has all of them decoded again


def _shared_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071  (text, not paths)


class Detokenizer:
    """Tokens go through the library's `DecodeStream`, except those that later ones can still change.

    Those are held back: parts of a character, which it cannot flush at the end, and all of a run of byte tokens,
    which one invalid byte turns into replacement characters.
    """

    def __init__(self, backend: tokenizers.Tokenizer, prompt: Sequence[int]) -> None:
        self.text = ""  # that no later token can change
        self.pending = ""  # what the held tokens would add if no other followed
        self.offsets: list[int] = []  # where each token of `text` starts
        self._backend, self._decode = backend, partial(backend.decode, skip_special_tokens=False)
        self._earlier_pendings: list[str] = []  # before each held token

        whole = len(prompt)
        while whole > max(0, len(prompt) - _LONGEST_TAIL) and self._decode(prompt[:whole]).endswith(_UNFINISHED):
            whole -= 1
        self._restart(list(prompt[:whole]))
        self._held = list(prompt[whole:])
        self._of_the_prompt = self._held_text() if self._held else ""

    def add(self, token: int) -> None:
        name = self._backend.id_to_token(token)
        may_join_later_bytes = name is None or re.fullmatch("<0x[0-9A-Fa-f]{2}>", name)
        if not self._held and not may_join_later_bytes and self._streamed(token):
            return
        self._held.append(token)
        self._earlier_pendings.append(self.pending)
        text = self._held_text()
        self.pending = text[_shared_length(text, self._of_the_prompt) :]
        is_whole = text and not text.endswith(_UNFINISHED)
        if (is_whole and not may_join_later_bytes) or len(self._held) >= _MOST_HELD + (0 if is_whole else 3):
            self.flush()

    def flush(self) -> None:
        """Call after the last token."""
        starts = accumulate((_shared_length(earlier, self.pending) for earlier in self._earlier_pendings), max)
        self.offsets += [len(self.text) + start for start in starts]
        self.text += self.pending
        self._restart(self._held or self._context)
        self._held, self._earlier_pendings, self.pending, self._of_the_prompt = [], [], "", ""

    def _restart(self, context: list[int]) -> None:
        self._context, self._stream = context, DecodeStream(context, skip_special_tokens=False)

    def _streamed(self, token: int) -> bool:
        with suppress(Exception):  # the library's bare one, where the token changes the text before it
            if text := self._stream.step(self._backend, token):
                self.offsets.append(len(self.text))
                self.text, self._context = self.text + text, [token]
                return True
        return False

    def _held_text(self) -> str:
        """After their context, as some tokenizers drop the space that a text starts with."""
        before, after = self._decode(self._context), self._decode(self._context + self._held)
        return after[len(before) :] if after.startswith(before) else self._decode(self._held)
