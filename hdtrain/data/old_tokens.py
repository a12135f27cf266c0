"""A sequence with new tokens, as a model reads it that has only the old ones."""

from itertools import groupby, pairwise

import numpy as np

from hdtrain.data.sample import NO_TARGET, Sample, pack, padded
from hdtrain.data.tokenizer import Tokenizer


def in_old_tokens(sample: Sample, new: Tokenizer, old: Tokenizer, rows: int) -> list[Sample]:
    """Sequences of its length, whose targets together are its targets' text. The model has `rows` tokens."""
    known, special, length = min(old.size, rows), set(old.special_tokens.values()), len(sample.tokens)
    places: list[tuple[int, int, int]] = []  # a token, its target and its document
    for document, (start, end) in enumerate(pairwise(np.cumsum([0, *sample.lengths]))):
        if not sample.real[start]:
            continue
        learnt = np.append(False, sample.targets[start:end] != NO_TARGET)
        ids = np.append(sample.tokens[start:end], sample.targets[end - 1 : end][learnt[-1:]]).tolist()
        spelt: list[tuple[int, bool]] = []
        for (has_loss, _), run in groupby(zip(ids, learnt, strict=False), lambda each: (each[1], each[0] in special)):
            if max(tokens := [token for token, _ in run]) >= known:
                tokens = old.pieces(b"".join(new.token_bytes[token] for token in tokens))
            spelt += ((token, has_loss) for token in tokens if token < known)
        places += (
            (token, then if has_loss else NO_TARGET, document) for (token, _), (then, has_loss) in pairwise(spelt)
        )

    found = []
    for start in range(0, len(places), length):
        first = max(0, min(start, len(places) - length))  # the last overlaps the one before, for its context
        tokens, targets, documents = np.array(places[first : first + length], np.int64).T.copy()
        targets[: start - first] = NO_TARGET
        lengths = tuple(np.unique(documents, return_counts=True)[1].tolist())
        found.append(padded(Sample(tokens, targets, np.ones(len(tokens), bool), lengths), length))
    return found or [pack([], length)]
