"""Tokenising a long text in pieces. At once, the library would take over a hundred bytes for each character."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise, takewhile
from typing import NamedTuple

import tokenizers

PIECE_CHARACTERS = 2**18
_CONTEXT = 512  # characters on each side of a cut
_WORD_END = re.compile(r"(?<=\w)(?=\W)")


class Piece(NamedTuple):
    """Encode `text[start:end]`, and drop so many tokens: they are there so that the piece is no text's start."""

    start: int
    end: int
    context_tokens: int


def pieces(backend: tokenizers.Tokenizer, text: str) -> Iterator[Piece]:
    for start, end in pairwise([0, *_cuts(backend, text)]):
        context = max(0, start - _CONTEXT)
        yield Piece(context, end, len(_ids(backend, text[context:start])))


def encode_long(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    """The ids of `backend.encode(text)`."""
    ids = []
    shared: dict[int, int] = {}  # one object for each id takes a fifth of the memory of one for each token
    for start, end, context_tokens in pieces(backend, text):
        ids += [shared.setdefault(token, token) for token in _ids(backend, text[start:end])[context_tokens:]]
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
