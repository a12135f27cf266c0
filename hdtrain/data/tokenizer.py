"""Text to tokens."""

import json
import re
import tempfile
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from hdtrain.data import long_text
from hdtrain.digests import digest
from hdtrain.errors import UserError, require
from hdtrain.hub import TOKENIZER_FILES, local_folder

BYTES, NO_TOKENIZER = "bytes", "none"
GENERATION_CONFIG = "generation_config.json"
_CHAT_TEMPLATE = "chat_template.jinja"
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"  # Transformers takes it when there are tools


class Tokenizer:
    """A Hugging Face tokenizer, held as the files that Transformers writes for it."""

    def __init__(self, files: dict[str, bytes]) -> None:
        self.files = files
        self._backend = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True  # "<|endoftext|>" in a user's text stays text
        settings = json.loads(files["tokenizer_config.json"])
        named = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
        # Such as {"eos_token": "</s>"}.
        self.named_tokens = {
            key: name for key, name in named.items() if key.endswith("_token") and isinstance(name, str)
        }
        eos = self.named_tokens.get("eos_token")
        self.eos_id: int | None = self._backend.token_to_id(eos) if eos else None
        self.size: int = max(self._backend.get_vocab().values()) + 1

    @classmethod
    def from_saved(cls, folder: Path) -> "Tokenizer":
        """Reads what `save` wrote."""
        return cls({str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()})

    def save(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    @property
    def chat_template(self) -> str | None:
        return self.files[_CHAT_TEMPLATE].decode() if _CHAT_TEMPLATE in self.files else None

    @property
    def tool_template(self) -> str | None:
        return self.files[_TOOL_TEMPLATE].decode() if _TOOL_TEMPLATE in self.files else self.chat_template

    def with_chat_template(self, template: str) -> "Tokenizer":
        """It serves for conversations with tools too."""
        files = {name: content for name, content in self.files.items() if name != _TOOL_TEMPLATE}
        return Tokenizer(files | {_CHAT_TEMPLATE: template.encode()})

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        added = self._backend.get_added_tokens_decoder()
        return {token.content: index for index, token in added.items() if token.special}

    @property
    def added_ids(self) -> list[int]:
        """Also of those that are not marked special, such as Qwen's <tool_call>."""
        return list(self._backend.get_added_tokens_decoder())

    @property
    def stop_tokens(self) -> dict[str, int]:
        """The end token, and the added tokens at which the model's own settings stop generation."""
        ends = json.loads(self.files.get(GENERATION_CONFIG, b"{}")).get("eos_token_id")
        ids = [self.eos_id, *(ends if isinstance(ends, list) else [ends])]
        known = (each for each in ids if each is not None and each in (self.eos_id, *self.added_ids))
        return {name: each for each in known if (name := self._backend.id_to_token(each))}

    def encode(self, texts: Sequence[str], *, end: bool = False) -> list[list[int]]:
        """Adds what the tokenizer adds by itself, such as a start token; `end` also closes each document."""
        backend, longest = self._backend, 2 * long_text.PIECE_CHARACTERS
        short = iter(backend.encode_batch_fast([text for text in texts if len(text) <= longest]))
        encoded = [next(short).ids if len(text) <= longest else long_text.encode_long(backend, text) for text in texts]
        if end and self.eos_id is not None:
            encoded = [ids if ids[-1:] == [self.eos_id] else [*ids, self.eos_id] for ids in encoded]
        return encoded

    def encode_prompt(self, text: str) -> tokenizers.Encoding:
        """As Transformers reads it: a special token's name is that token."""
        return self._prompt_backend.encode(text)

    @cached_property
    def _prompt_backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.encode_special_tokens = bool(
            json.loads(self.files["tokenizer_config.json"]).get("split_special_tokens")
        )
        return backend

    def decode_piece(self, ids: Sequence[int]) -> str:
        """Keeps the space that starts it, and names the bytes of a character that is cut."""
        if self._backend.decoder is None:
            return " " + self._backend.decode(list(ids), skip_special_tokens=False)
        return b"".join(self.token_bytes[token] for token in ids).decode(errors="backslashreplace")

    def pieces(self, text: bytes) -> list[int]:
        """The ids of a part of a text: it gets no space in front, and may begin or end within a character."""
        ids = self._backend.encode(text.decode(errors="replace"), add_special_tokens=False).ids
        if b"".join(self.token_bytes[token] for token in ids) == text:
            return ids
        if self._is_byte_level:
            spelling = "".join(map(list(_byte_alphabet()).__getitem__, text))
        else:
            spelling = text.decode(errors="replace").replace(" ", "▁")
        return [token.id for token in self._backend.model.tokenize(spelling)]

    @cached_property
    def names(self) -> dict[int, str]:
        """Each id's token, as the files spell it."""
        return {index: token for token, index in self._backend.get_vocab().items()}

    @cached_property
    def _is_byte_level(self) -> bool:
        return '"ByteLevel"' in json.dumps(json.loads(self._backend.to_str())["decoder"])

    @cached_property
    def fingerprint(self) -> str:
        """Changes with anything that changes the tokens of a text."""
        return digest([json.loads(self._backend.to_str()), self.eos_id])

    @cached_property
    def vocabulary_fingerprint(self) -> str:
        """Changes only with the meaning of an id, not with how a library version writes the files."""
        return digest(self._backend.get_vocab())

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """For each id, the UTF-8 bytes that it stands for, or a special token's name."""
        alphabet, found = _byte_alphabet(), [b""] * self.size
        for token, index in self._backend.get_vocab().items():
            if self._is_byte_level:
                found[index] = bytes(alphabet.get(character, ord("?")) for character in token)
            elif byte := re.fullmatch("<0x([0-9A-Fa-f]{2})>", token):
                found[index] = bytes.fromhex(byte[1])
            else:
                found[index] = token.replace("▁", " ").encode()
        for index, added in self._backend.get_added_tokens_decoder().items():
            found[index] = added.content.encode()
        return found

    @cached_property
    def byte_lengths(self) -> np.ndarray:
        """[size]: the bytes of text that each token stands for. Special tokens stand for none."""
        lengths = np.array([len(each) for each in self.token_bytes], np.int64)
        lengths[list(self.special_tokens.values())] = 0
        return lengths


def load_tokenizer(name: str, run_cache: Path | None = None) -> Tokenizer:
    """`bytes`, a folder, a hub name, or for a run a URL."""
    if name == BYTES:
        return _byte_tokenizer()
    folder = local_folder(name, TOKENIZER_FILES, run_cache)
    # From a config.json alone, Transformers makes a tokenizer with an empty vocabulary.
    require(
        any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", "*.model", "vocab.*", "tekken.json")),
        f"{name} holds no tokenizer: there is no tokenizer.json, nor any other vocabulary file.",
    )

    for file in (folder / "tokenizer.json", folder / "tokenizer_config.json"):
        try:
            json.loads(file.read_bytes() if file.is_file() else b"{}")
        except ValueError as error:
            raise UserError(f"{file} is cut short or damaged ({error}). Get the file again.") from error
    try:
        loaded = auto_tokenizer(folder)
        if not loaded.chat_template and (folder / "chat_template.json").is_file():  # a processor's
            loaded.chat_template = json.loads((folder / "chat_template.json").read_bytes())["chat_template"]
        with tempfile.TemporaryDirectory() as saved:
            loaded.save_pretrained(saved)
            return Tokenizer.from_saved(Path(saved))
    except Exception as error:  # the library raises bare exceptions for broken files
        raise UserError(f"Cannot load a tokenizer from {name}: {' '.join(str(error).split())}") from error


def auto_tokenizer(folder: Path) -> Any:
    """Transformers' tokenizer for a folder. It runs none of the folder's code."""
    from transformers import AutoTokenizer

    # With mistral-common installed, a tekken.json would select a class that writes no tokenizer.json.
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)


@cache
def _byte_alphabet() -> dict[str, int]:
    """Byte-level tokenizers write a printable byte as itself, and number the others from U+0100 on."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    substitutes = (character for character in alphabet if ord(character) > 255)
    return {chr(byte) if chr(byte) in alphabet else next(substitutes): byte for byte in range(256)}


def _byte_tokenizer() -> Tokenizer:
    """Byte b is token b, and 256 ends a document."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(_byte_alphabet(), []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>"])
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    return Tokenizer(
        {"tokenizer.json": backend.to_str().encode(), "tokenizer_config.json": json.dumps(settings).encode()}
    )
