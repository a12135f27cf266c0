"""Completions in OpenAI's forms, whole or as the chunks of a stream."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence

from hdtrain.serving.calls import Call
from hdtrain.serving.generation import Job, Piece, Scored
from hdtrain.serving.reading import AnswerReader, Layout
from hdtrain.serving.schemas import Json


class Reply(ABC):
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, model: str, jobs: Sequence[Job], n: int, token_bytes: Sequence[bytes]) -> None:
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._token_bytes, self._with_logprobs = token_bytes, jobs[0].alternatives is not None
        self._prompt_tokens = sum(len(job.prompt) for job in jobs[::n])
        self._so_far: list[list[Piece]] = [[] for _ in jobs]
        self._readers = [job.reader or AnswerReader(Layout()) for job in jobs]
        self._promise, self._echoes = jobs[0].promise, [len(job.echo.text) if job.echo else 0 for job in jobs]

    def add(self, index: int, piece: Piece) -> None:
        self._so_far[index].append(piece)
        self._readers[index].add(piece.text, piece.finish_reason)

    def whole(self) -> Json:
        choices = [self._choice(index, Piece.joined(each), streamed=False) for index, each in enumerate(self._so_far)]
        return self._head | {"object": self.whole_kind, "choices": choices, "usage": self._usage()}

    def chunk(self, index: int, piece: Piece) -> Json:
        return self._head | {"object": self.chunk_kind, "choices": [self._choice(index, piece, streamed=True)]}

    def usage_chunk(self) -> Json:
        return self._head | {"object": self.chunk_kind, "choices": [], "usage": self._usage()}

    def _usage(self) -> Json:
        prompt, completion = self._prompt_tokens, sum(piece.generated for each in self._so_far for piece in each)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def _choice(self, index: int, piece: Piece, streamed: bool) -> Json:
        if piece.finish_reason == "stop":
            reader = self._readers[index]
            self._promise.check("".join(reader.content)[self._echoes[index] :], reader.calls)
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


def _tool_call(call: Call) -> Json:
    # Mistral's templates take ids of nine letters and digits, and no others.
    return {"id": uuid.uuid4().hex[:9], "type": "function", "function": call._asdict()}


class ChatReply(Reply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, jobs: Sequence[Job], n: int, token_bytes: Sequence[bytes]) -> None:
        super().__init__(model, jobs, n, token_bytes)
        self._sent: dict[int, tuple[int, int, int]] = {}  # pieces of reasoning, of content, and calls

    def _choice(self, index: int, piece: Piece, streamed: bool) -> Json:
        has_called = piece.finish_reason == "stop" and self._readers[index].calls
        return super()._choice(index, piece, streamed) | ({"finish_reason": "tool_calls"} if has_called else {})

    def _content(self, index: int, text: str, streamed: bool) -> Json:
        reader, (thought, said, called) = self._readers[index], self._sent.get(index, (0, 0, 0))
        message: Json = {} if index in self._sent else {"role": "assistant"}
        self._sent[index] = len(reader.reasoning), len(reader.content), len(reader.calls)
        message["content"] = "".join(reader.content[said:]) or (None if reader.calls else "")
        if reasoning := "".join(reader.reasoning[thought:]):
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}  # clients know it by either name
        for at, call in enumerate(reader.calls[called:], called):
            message.setdefault("tool_calls", []).append(_tool_call(call) | ({"index": at} if streamed else {}))
        return {"delta" if streamed else "message": message}

    def _logprobs(self, scored: list[Scored]) -> Json:
        content = [
            self._entry(each.token, each.logprob) | {"top_logprobs": [self._entry(*pair) for pair in each.alternatives]}
            for each in scored
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float | None) -> Json:
        return {"token": self._name(token), "logprob": logprob, "bytes": list(self._bytes(token))}
