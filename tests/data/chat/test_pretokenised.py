import json

import pytest
import tokenizers

from hdtrain.data import long_text
from hdtrain.data.tokenizer import Tokenizer, load_tokenizer
from tests.data.support import megatron_reads
from tests.support.commands import hdtrain, refusal, write_jsonl
from tests.support.prose import prose

X = -100
ROWS = [
    ({"input_ids": [5, 6, 0, 0], "attention_mask": [1, 1, 0, 0]}, [[5, 6]]),
    ({"input_ids": [0, 0, 5, 6], "attention_mask": [False, False, True, True], "labels": [0, 0, 5, 6]}, [[5, 6]]),
    ({"input_ids": [0, 0, 5, 6, 0], "labels": [X, X, 5, 6, X]}, [[5, 6]]),
    ({"input_ids": [5, 6, 0, 0], "loss_mask": [1, 1, 0, 0]}, [[5, 6]]),
    ({"input_ids": [5, 6, 7], "labels": [6, 7, X]}, [[5, 6, 7]]),
    ({"input_ids": [[5.0, 6.0]], "attention_mask": [[1, 1]], "labels": 3}, [[5, 6]]),
    ({"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 0, 1], "labels": [X, 6, X, 8]}, [[5, 6], [7, 8]]),
    ({"input_ids": [5, 6, 7, 8, 0], "attention_mask": [1, 1, 2, 2, 0]}, [[5, 6], [7, 8]]),
    ({"input_ids": [5, 6, 7, 8], "seq_lengths": [2, 2]}, [[5, 6], [7, 8]]),
    ({"input_ids": [0, 0], "attention_mask": [0, 0]}, []),
]


def prepare(tmp_path, records):
    return "prepare", write_jsonl(tmp_path / "a.jsonl", records), "--tokenizer=bytes", f"--output={tmp_path}/a"


def test_padding_is_left_out_and_packed_rows_are_split(tmp_path):
    outcome = hdtrain(*prepare(tmp_path, [row for row, _ in ROWS]))
    assert megatron_reads(tmp_path / "a") == [document for _, documents in ROWS for document in documents]
    assert "tokens of padding or with no loss left out: 12" in outcome.err


@pytest.mark.parametrize("mark", [{"labels": [X, X, 7]}, {"completion_mask": [0, 0, 1]}, {"mask": [0, 0, 1]}])
def test_pretraining_refuses_a_masked_prompt_by_name(mark, tmp_path):
    assert f'line 1: "{next(iter(mark))}"' in refusal(*prepare(tmp_path, [{"input_ids": [5, 6, 7], **mark}]))


def as_sentencepiece(text):
    """Its merges cross words, it starts a text with a space, and it adds a token at each end."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=400, special_tokens=["<s>", "</s>"], show_progress=False)
    backend.train_from_iterator(text.splitlines(keepends=True), trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 1)])
    return Tokenizer({"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": b"{}"})


@pytest.mark.parametrize("kind", ["sentencepiece", pytest.param("HuggingFaceTB/SmolLM2-135M", marks=pytest.mark.hub)])
def test_a_long_text_gets_the_tokens_that_it_would_at_once(kind, monkeypatch):
    text = prose(60_000) + "中文，没有空格。" * 500 + "x" * 5000 + json.dumps(list(range(2000)))
    tokenizer = as_sentencepiece(text) if kind == "sentencepiece" else load_tokenizer(kind)
    expected = tokenizer.encode([text])
    monkeypatch.setattr(long_text, "PIECE_CHARACTERS", 1100)
    assert len(list(long_text._cuts(tokenizer._backend, text))) > 50
    assert tokenizer.encode([text]) == expected
