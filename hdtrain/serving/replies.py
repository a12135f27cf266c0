"""Completions in OpenAI's forms, whole or as the chunks of a stream."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from hdtrain.serving.generation import Job, Piece, Scored

Json = dict[str, Any]


class Reply(ABC):
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, model: str, jobs: Sequence[Job], n: int, token_bytes: Sequence[bytes]) -> None:
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._token_bytes, self._with_logprobs = token_bytes, jobs[0].alternatives is not None
        self._prompt_tokens = sum(len(job.prompt) for job in jobs[::n])
        self._so_far = [Piece() for _ in jobs]
        self._begun: set[int] = set()

    def add(self, index: int, piece: Piece) -> None:
        self._so_far[index].extend(piece)

    def whole(self) -> Json:
        choices = [self._choice(index, piece, streamed=False) for index, piece in enumerate(self._so_far)]
        return self._head | {"object": self.whole_kind, "choices": choices, "usage": self._usage()}

    def chunk(self, index: int, piece: Piece) -> Json:
        return self._head | {"object": self.chunk_kind, "choices": [self._choice(index, piece, streamed=True)]}

    def usage_chunk(self) -> Json:
        return self._head | {"object": self.chunk_kind, "choices": [], "usage": self._usage()}

    def _usage(self) -> Json:
        prompt, completion = self._prompt_tokens, sum(piece.generated for piece in self._so_far)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def _choice(self, index: int, piece: Piece, streamed: bool) -> Json:
        logprobs = self._logprobs(piece.scored) if self._with_logprobs else None
        content = self._content(index, piece.text, streamed)
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def _bytes(self, token: int) -> bytes:
        return self._token_bytes[token] if token < len(self._token_bytes) else b""  # a padded vocabulary

    def _name(self, token: int) -> str:
        """Part of a character is spelt out, so that no two tokens share a name."""
        try:
            return self._bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes(token))

    @abstractmethod
    def _content(self, index: int, text: str, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, scored: list[Scored]) -> Json: ...


class CompletionReply(Reply):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def _content(self, index: int, text: str, streamed: bool) -> Json:
        return {"text": text}

    def _logprobs(self, scored: list[Scored]) -> Json:
        return {
            "tokens": [self._name(each.token) for each in scored],
            "token_logprobs": [each.logprob for each in scored],
            "top_logprobs": [self._likeliest(each) for each in scored],
            "text_offset": [each.offset for each in scored],
        }

    def _likeliest(self, scored: Scored) -> Json | None:
        if scored.logprob is None:
            return None
        by_name: Json = {}
        for token, logprob in (*scored.alternatives, (scored.token, scored.logprob)):
            by_name.setdefault(self._name(token), logprob)
        return by_name


class ChatReply(Reply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, index: int, text: str, streamed: bool) -> Json:
        role = {} if index in self._begun else {"role": "assistant"}
        self._begun.add(index)
        return {"delta" if streamed else "message": role | {"content": text}}

    def _logprobs(self, scored: list[Scored]) -> Json:
        content = [
            self._entry(each.token, each.logprob) | {"top_logprobs": [self._entry(*pair) for pair in each.alternatives]}
            for each in scored
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float | None) -> Json:
        return {"token": self._name(token), "logprob": logprob, "bytes": list(self._bytes(token))}
