"""Against the tokenizer's own decoding of the whole, on random tokens."""

import random
import string

import pytest
from tokenizers import Tokenizer, decoders, models

from hdtrain.data.tokenizer import load_tokenizer
from hdtrain.inference.detokenizer import Detokenizer


def with_byte_fallback():
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "<s>", "▁", "▁kiln", *string.ascii_lowercase]
    backend = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(["<s>"])
    return backend


BACKENDS = {"fallback": with_byte_fallback(), "bytes": load_tokenizer("bytes")._backend}


def decoded(backend, prompt, ids):
    detokenizer, seen = Detokenizer(backend, prompt), ""
    for token in ids:
        detokenizer.add(token)
        assert detokenizer.text.startswith(seen)
        seen = detokenizer.text
    detokenizer.flush()
    return detokenizer


@pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
def test_any_tokens_add_up_to_their_own_decoding(backend):
    rng = random.Random(0)
    parts = [
        *(list(each.encode()) for each in "é窯\nA\N{REPLACEMENT CHARACTER}"),
        [0xFF],
        [0xE7],
        *([at] for at in range(256, 262)),
        [999],
    ]
    for _ in range(400):
        prompt = [*rng.choice(parts[:4]), 256]
        ids = [token for part in rng.choices(parts, k=rng.randrange(8)) for token in part]
        found, (before, whole) = decoded(backend, prompt, ids), backend.decode_batch([prompt, prompt + ids], False)
        assert before + found.text == whole
        assert len(found.offsets) == len(ids) and found.offsets == sorted(found.offsets)


@pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
def test_a_prompt_may_end_anywhere_and_offsets_point_at_characters(backend):
    text = "a 蜂舟窯é\n" + "流" * 200
    ids = list(text.encode())
    characters = [at for at, each in enumerate(text) for _ in each.encode()]
    for cut in range(16):
        found = decoded(backend, ids[:cut], ids[cut:])
        assert found.text == text[characters[cut] :]
        assert found.offsets == [at - characters[cut] for at in characters[cut:]]
