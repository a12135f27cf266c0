"""Conversations for the byte tokenizer."""

import json

import tokenizers
import transformers

from hdtrain.data.tokenizer import Tokenizer
from tests.support.commands import write_jsonl

BYTE_TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"


def conversation(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": content} for at, content in enumerate(contents)]


def write_chats(folder, pairs):
    (folder / "chat.jinja").write_text(BYTE_TEMPLATE)
    write_jsonl(folder / "chat.jsonl", [{"messages": conversation(*contents)} for contents in pairs])
    return [f"data.train={folder}/chat.jsonl", f"data.chat_template={folder}/chat.jinja"]


CONVERSATIONS = [
    conversation("the cat", "the cat"),
    [
        {"role": "system", "content": "assistant"},
        *conversation("a?", " 中文 😀  \n", "and then", "assistant\n", "more", "a"),
    ],
    conversation("the", "a", "", "the end", "user\n", "the the"),
]


def train_tokenizer(folder, kind):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if kind == "byte-level":
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder, alphabet = tokenizers.decoders.ByteLevel(), tokenizers.pre_tokenizers.ByteLevel.alphabet()
    else:  # as SentencePiece: what it makes of a text depends on whether a special token precedes it
        backend.pre_tokenizer, alphabet = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first"), []
    special = ["<s>", "</s>", "<|start|>", "<|end|>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=len(alphabet) + 80, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([json.dumps(CONVERSATIONS, ensure_ascii=False), "\n[/INST] Assistant: User"], trainer)
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    theirs.save_pretrained(folder)
    return Tokenizer.from_saved(folder), theirs
