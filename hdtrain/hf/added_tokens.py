"""A tokenizer with more words. They are Transformers' added tokens, which every tool that loads an export keeps."""

import logging
import tempfile
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from tokenizers import AddedToken

from hdtrain.data.read.opening import has_invalid_bytes, opened
from hdtrain.data.tokenizer import Tokenizer
from hdtrain.errors import require
from hdtrain.hf.tokens import transformers_tokenizer

log = logging.getLogger(__name__)


def read_words(path: Path) -> list[str]:
    words = []
    with opened(path, lambda _: None) as content:
        for number, line in content.pieces():
            require(not has_invalid_bytes(line), f"{path}, line {number}: this is not UTF-8. Save the file as UTF-8.")
            words.append(unicodedata.normalize("NFC", line.replace("\ufeff", "").strip()))  # else no text matches it
    return list(filter(None, dict.fromkeys(words)))


def with_words(base: Tokenizer, words: Sequence[str], *, special: bool = False) -> Tokenizer:
    """A word gets two tokens, as in BPE: one with the space before it, and one for where there is none."""
    hf, known = transformers_tokenizer(base), b"\0".join(base.token_bytes)
    vocabulary, decoder = hf.get_vocab(), hf.backend_tokenizer.decoder
    tokens, left_out = [], []
    for word in words:
        is_word = any(end.isalnum() and unicodedata.east_asian_width(end) != "W" for end in (word[0], word[-1]))
        if word in vocabulary if special else (" " * is_word + word).encode() in known:
            left_out.append(word)
        elif special:
            tokens.append(AddedToken(word, special=True, normalized=False))
        else:
            tokens.append(AddedToken(" " + word, normalized=False))  # `single_word` would never match after a word
            # A byte-level decoder takes the é of a token without a space for a byte.
            if word not in vocabulary and (not decoder or decoder.decode([word]) == word):
                tokens.append(AddedToken(word, single_word=is_word, normalized=False))
    if left_out:
        shown = ", ".join(left_out[:10]) + ", …" * (len(left_out) > 10)
        log.info("Left out %d that the base has as a token, or that would cut one: %s", len(left_out), shown)
    texts = [f"a{token.content}, b" for token in tokens if not token.special]
    before = hf.decode(hf(texts, add_special_tokens=False).input_ids) if texts else []
    hf.add_tokens(tokens)
    after = hf.decode(hf(texts, add_special_tokens=False).input_ids) if texts else []
    for text, old, new in zip(texts, before, after, strict=True):
        require(
            new in (text, old),
            f"With added tokens, this tokenizer decodes {text!r} as {new!r}. Extend its own merges or pieces instead.",
        )
    with tempfile.TemporaryDirectory() as folder:
        hf.save_pretrained(folder)
        return Tokenizer.from_saved(Path(folder))
