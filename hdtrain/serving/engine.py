"""The served model: it checks prompts, and lets their completions take turns."""

import asyncio
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

from hdtrain.data.chat.encoder import ChatEncoder
from hdtrain.data.read.values import BadRecord
from hdtrain.errors import UserError
from hdtrain.families.family import DEFAULT_CONTEXT
from hdtrain.hf.tokens import generation_settings
from hdtrain.inference.detokenizer import Detokenizer
from hdtrain.inference.model import Model
from hdtrain.inference.prompts import chat_encoder, document_ids, prompt_ids
from hdtrain.serving.answer_format import AnswerFormat
from hdtrain.serving.generation import Echo, Job, Piece, steps
from hdtrain.serving.grammar import Grammar, Grammars
from hdtrain.serving.promise import Promise
from hdtrain.serving.requests import (
    MOST_SCHEMA_CHARACTERS,
    ApiError,
    ChatRequest,
    CompletionRequest,
    Request,
    refuse_stray_schemas,
)
from hdtrain.serving.sampling import Sampler, unobeyed
from hdtrain.serving.schemas import Json, Schema

log = logging.getLogger(__name__)

MOST_RUNNING = 8  # requests; each holds a cache
MOST_WAITING = 256
_PROMPT_END = 64  # tokens, which show whether a prompt has opened the reasoning
_CALLS_UNKNOWN = "This model's tool calls cannot be read. Put a response_template into its tokenizer_config.json."


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except BadRecord as error:
        raise ApiError(400, f"{param}: {error}", param) from error


class Engine:
    def __init__(self, model: Model, context: int | None = None) -> None:
        if (tokenizer := model.stored.tokenizer) is None:
            raise UserError(f"{model.stored.name} has no tokenizer, so it cannot be served.")
        self._model, self._module, self._tokenizer = model, model.module, tokenizer
        self._backend = model.tokenizer.backend_tokenizer
        self.context = context or model.stored.served.max_length or DEFAULT_CONTEXT
        self.token_bytes = tokenizer.token_bytes
        self._most_characters = self.context * max(map(len, self.token_bytes))
        self._settings = generation_settings(tokenizer)
        ends = self._settings["eos_token_id"]
        self._ends = ends if isinstance(ends, list) else [ends]
        self._grammars = Grammars(self._backend, model.stored.model.vocab, self._ends)
        self._answer_format = lru_cache(32)(self._find_answer_format)
        stops = self._settings.get("stop_strings") or []
        self._stops = [stops] if isinstance(stops, str) else stops
        if names := unobeyed(self._settings):
            log.warning("This server does not support the model's %s, in generation_config.json.", ", ".join(names))
        # Its queue is first in, first out, and that gives each running request a step in turn.
        self._thread = ThreadPoolExecutor(1, "model")
        self._running, self._admitted = asyncio.Semaphore(MOST_RUNNING), 0

    @cached_property
    def _chat(self) -> ChatEncoder:
        return chat_encoder(self._model.stored)

    def completion_jobs(self, request: CompletionRequest) -> list[Job]:
        jobs, promise = [], self._promise(request, [])
        grammar = self._grammars.of_text(promise.content) if promise.content else None
        for prompt in request.prompts:
            self._refuse_unread(len(prompt), self._most_characters if isinstance(prompt, str) else self.context)
            ids = prompt_ids(prompt, self._model.stored)
            asked = request.max_tokens
            if "max_tokens" not in request.model_fields_set:
                asked = self._own_limit(ids) or asked
            echo = self._echo(prompt, ids) if request.echo else None
            own = self._jobs(request, ids, asked, request.logprobs, grammar)
            jobs += [replace(job, echo=echo, promise=promise) for job in own]
        return jobs

    def _echo(self, prompt: str | list[int], ids: list[int]) -> Echo:
        if not isinstance(prompt, str):
            decoded = Detokenizer(self._backend, [])
            for token in ids:
                decoded.add(token)
            decoded.flush()
            return Echo(decoded.text, decoded.offsets)
        # An offset may leave out a token's spaces, and is (0, 0) for one that the tokenizer added.
        offsets, reached = [], 0
        for start, end in self._tokenizer.encode_prompt(prompt).offsets:
            offsets.append(min(start, reached) if end else reached)
            reached = max(reached, end)
        return Echo(prompt, offsets)

    def _own_limit(self, ids: list[int]) -> int | None:
        """The tokens that the model's own settings allow after a prompt, if they say."""
        limit = self._settings.get("max_new_tokens") or self._settings.get("max_length", 0) - len(ids)
        return max(1, min(limit, self.context - len(ids))) if limit > 0 else None

    def chat_jobs(self, request: ChatRequest) -> list[Job]:
        variables, tools = request.chat_template_kwargs, request.callable_tools
        size = len(json.dumps([request.messages, request.tools, variables], ensure_ascii=False))
        self._refuse_unread(size, 2 * self._most_characters + 2**12)
        sources = f"{self._tokenizer.chat_template}{self._tokenizer.tool_template}"
        refuse_stray_schemas(variables, sources, "chat_template_kwargs")  # a template may write one into the prompt
        with _blaming("chat_template_kwargs"):
            form = self._answer_format(bool(request.tools), json.dumps(variables, sort_keys=True))
        with _blaming("messages"):
            ids = self._chat.prompt_ids(request.messages, request.tools or None, variables)
        if tools and not form.reads_calls:
            raise ApiError(
                400, _CALLS_UNKNOWN if form.writes_calls else "The model's chat template has no tool calls.", "tools"
            )

        layout = form.after(self._backend.decode(ids[-_PROMPT_END:], skip_special_tokens=False))
        promise = self._promise(request, [tool["function"] for tool in tools], request.must_call)
        grammar = self._grammars.of_answer(form, layout, promise) if promise.has_grammar else None
        alternatives = request.top_logprobs if request.logprobs else None
        asked = request.max_completion_tokens or request.max_tokens
        ids = document_ids(ids, self._model.stored)
        jobs = self._jobs(request, ids, self._own_limit(ids) if asked is None else asked, alternatives, grammar)
        reader = partial(form.reader, layout, tools, None if request.parallel_tool_calls else 1, bool(promise.content))
        return [replace(job, reader=reader(), promise=promise) for job in jobs]

    def _promise(self, request: Request, functions: list[Json], must_call: bool = False) -> Promise:
        """A tool's parameters are only advice, unless it is strict or the answer has a grammar."""
        content = request.response_format.wanted
        has_grammar = must_call or content is not None
        parameters = {
            each["name"]: {"type": "object"} | (each.get("parameters") or {"additionalProperties": False})
            for each in functions
            if has_grammar or each.get("strict")
        }
        param = "tools" if must_call or content is None else "response_format"
        if len(json.dumps([content, parameters])) > MOST_SCHEMA_CHARACTERS:
            raise ApiError(400, f"{param}: schemas may have {MOST_SCHEMA_CHARACTERS:,} characters in all.", param)
        if has_grammar and request.ignore_eos:
            raise ApiError(400, f"With {param}, nothing can follow the answer. Leave out ignore_eos.", "ignore_eos")
        return Promise(
            None if content is None or must_call else Schema(content, "response_format"),
            {name: Schema(each, "tools") for name, each in parameters.items()},
            must_call,
            bool(request.stops or self._stops),
        )

    def _find_answer_format(self, with_tools: bool, variables: str) -> AnswerFormat:
        template = self._chat.template(with_tools, json.loads(variables))
        ends = [self._backend.id_to_token(token) for token in self._ends if token is not None]
        return AnswerFormat(template, self._model.tokenizer.response_template, list(filter(None, ends)))

    def _refuse_unread(self, size: int, most: int) -> None:
        if size > most:
            raise self._too_long("The prompt has more")

    def _too_long(self, what: str) -> ApiError:
        message = f"This model's maximum context length is {self.context} tokens. {what}."
        return ApiError(400, message, code="context_length_exceeded")

    def _jobs(
        self, request: Request, ids: list[int], asked: int | None, alternatives: int | None, grammar: Grammar | None
    ) -> list[Job]:
        if not ids:
            raise ApiError(400, "The prompt is empty. The model needs at least one token to continue.", "prompt")
        max_tokens = max(1, self.context - len(ids)) if asked is None else asked
        if len(ids) + max_tokens > self.context:
            raise self._too_long(f"The prompt has {len(ids)}, and the completion may have {max_tokens}")
        if (token := max(map(int, request.logit_bias), default=0)) >= self._model.stored.model.vocab:
            raise ApiError(400, f"logit_bias: the id {token} is outside the vocabulary.", "logit_bias")
        samplers = (Sampler(request, self._settings, at, len(ids), grammar) for at in range(request.n))
        stops = request.stops + self._stops
        return [Job(ids, max_tokens, each, stops, alternatives, ignore_eos=request.ignore_eos) for each in samplers]

    def start(self, jobs: Sequence[Job], on_piece: Callable[[int, Piece], Any]) -> asyncio.Task[None]:
        """Cancelling the task ends the work after the step that is running."""
        if self._admitted >= MOST_RUNNING + MOST_WAITING:
            raise ApiError(429, f"{MOST_WAITING} requests are waiting already. Try again later.", code="server_busy")
        self._admitted += 1
        task = asyncio.create_task(self._run(jobs, on_piece))
        task.add_done_callback(self._leave)
        return task

    def _leave(self, task: asyncio.Task[None]) -> None:
        self._admitted -= 1

    async def _run(self, jobs: Sequence[Job], on_piece: Callable[[int, Piece], Any]) -> None:
        loop = asyncio.get_running_loop()
        for index, job in enumerate(jobs):
            async with self._running:
                pieces = steps(self._module, self._backend, self._ends, job)
                while piece := await loop.run_in_executor(self._thread, next, pieces, None):
                    on_piece(index, piece)
