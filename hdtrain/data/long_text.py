"""Tokenising a long text in pieces. At once, the library would take over a hundred bytes for each character."""

import re
from collections.abc import Iterator
from itertools import islice, takewhile

import tokenizers

PIECE_CHARACTERS = 2**18
_CONTEXT = 512  # characters on each side of a cut
_WORD_END = re.compile(r"(?<=\w)(?=\W)")


def encode_long(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    """The ids of `backend.encode(text)`. A piece is encoded after some of the text before it, so it is no start."""
    ids, start = [], 0
    shared: dict[int, int] = {}  # one object for each id takes a fifth of the memory of one for each token
    for end in _cuts(backend, text):
        context = max(0, start - _CONTEXT)
        piece = _ids(backend, text[context:end])[len(_ids(backend, text[context:start])) :]
        ids += [shared.setdefault(token, token) for token in piece]
        start = end
    sample = backend.encode("a")  # for what the tokenizer adds around any text
    before = len(list(takewhile(lambda sequence: sequence is None, sample.sequence_ids)))
    return sample.ids[:before] + ids + sample.ids[before + sample.sequence_ids.count(0) :]


def _cuts(backend: tokenizers.Tokenizer, text: str) -> Iterator[int]:
    """Ends of words, at which the tokens before do not depend on the text after."""
    for start in range(PIECE_CHARACTERS, len(text) - _CONTEXT, PIECE_CHARACTERS):
        for found in islice(_WORD_END.finditer(text, start, start + PIECE_CHARACTERS // 2), 32):
            at = found.start()
            before = _ids(backend, text[at - _CONTEXT : at])
            if _ids(backend, text[at - _CONTEXT : at + _CONTEXT])[: len(before)] == before:
                yield at
                break
    yield len(text)


def _ids(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
