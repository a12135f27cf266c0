"""A sequence as text, with its documents apart and the tokens that are learnt in brackets."""

import re
from collections.abc import Iterator
from itertools import accumulate, groupby, pairwise

import numpy as np

from hdtrain.data.sample import NO_TARGET, Sample
from hdtrain.data.tokenizer import Tokenizer
from hdtrain.errors import printable

LEGEND = "⟦…⟧ encloses the tokens that have a loss. No document sees another."
# What a terminal would obey or hide, and the brackets themselves.
_ESCAPED = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069⟦⟧]")


def sequence_lines(
    number: int, sample: Sample, source: str, tokenizer: Tokenizer | None, most: int | None, *, pairs: bool = False
) -> Iterator[str]:
    """Of a run of more than `most` tokens, the middle is left out."""
    for index, (start, end) in enumerate(pairwise(accumulate(sample.lengths, initial=0)), 1):
        if not sample.real[start]:
            yield f"── sequence {number}: {end - start:,} tokens of padding"
            continue
        targets = sample.targets[start:end]
        learnt = np.append(False, targets != NO_TARGET)
        ids = np.append(sample.tokens[start:end], targets[-1:][learnt[-1:]])  # a last target has no place of its own
        name = f"pair {(index + 1) // 2}, {'chosen' if index % 2 else 'rejected'}" if pairs else f"document {index}"
        counts = f"{end - start:,} tokens, {learnt.sum():,} targets"
        yield f"── sequence {number}, {name}: {counts}, from {printable(source)}"
        pieces = []
        for has_loss, run in groupby(zip(ids.tolist(), learnt, strict=False), lambda pair: pair[1]):
            text = _shortened([token for token, _ in run], tokenizer, most)
            pieces.append(f"⟦{text}⟧" if has_loss else text)
        yield "".join(pieces)


def _shortened(ids: list[int], tokenizer: Tokenizer | None, most: int | None) -> str:
    if most is None or len(ids) <= most:
        return _text(ids, tokenizer)
    half = most // 2
    return f"{_text(ids[:half], tokenizer)} [… {len(ids) - 2 * half:,} tokens …] {_text(ids[-half:], tokenizer)}"


def _text(ids: list[int], tokenizer: Tokenizer | None) -> str:
    if tokenizer is None or max(ids) >= tokenizer.size:
        return "".join(f"<{token}>" for token in ids)
    return _ESCAPED.sub(lambda found: ascii(found[0])[1:-1], tokenizer.decode_piece(ids))
