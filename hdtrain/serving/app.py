"""The routes."""

import asyncio
import hmac
import json
import logging
import time
from collections.abc import Sequence
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from hdtrain.errors import UserError
from hdtrain.serving.engine import Engine
from hdtrain.serving.generation import Job, Piece
from hdtrain.serving.replies import ChatReply, CompletionReply, Reply
from hdtrain.serving.requests import MOST_BODY_BYTES, ApiError, ChatRequest, CompletionRequest, Request
from hdtrain.serving.schemas import Json

log = logging.getLogger(__name__)


class Routes:
    def __init__(self, engine: Engine, name: str, api_key: str | None) -> None:
        self._engine, self._name, self._api_key = engine, name, api_key
        self._card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "hdtrain"}
        self._card["max_model_len"] = engine.context

    def application(self) -> web.Application:
        application = web.Application(middlewares=[self._guarded], client_max_size=MOST_BODY_BYTES)
        application.router.add_get("/health", self._health)
        application.router.add_get("/v1/models", self._models)
        application.router.add_get("/v1/models/{name:.+}", self._model)
        application.router.add_post("/v1/completions", self._complete)
        application.router.add_post("/v1/chat/completions", self._chat)
        return application

    @web.middleware
    async def _guarded(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path != "/health":
                self._check_key(request.headers.get("Authorization", ""))
            if (request.content_length or 0) > MOST_BODY_BYTES:
                raise web.HTTPRequestEntityTooLarge(MOST_BODY_BYTES, request.content_length or 0)
            return await handler(request)
        except Exception as error:
            failure = _as_api_error(error)
            return web.json_response(failure.body, status=failure.status)

    def _check_key(self, header: str) -> None:
        if self._api_key is not None:
            scheme, _, key = header.partition(" ")
            given, wanted = (text.encode(errors="surrogateescape") for text in (key.strip(), self._api_key))
            if scheme.lower() != "bearer" or not hmac.compare_digest(given, wanted):
                raise ApiError(401, "Send the API key as `Authorization: Bearer KEY`.", code="invalid_api_key")

    def _check_name(self, name: str | None) -> None:
        if name not in (None, self._name):
            raise ApiError(404, f"This server has {self._name!r}, not {name!r:.200}.", "model", "model_not_found")

    async def _health(self, http: web.Request) -> web.Response:
        return web.Response()

    async def _models(self, http: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._card]})

    async def _model(self, http: web.Request) -> web.Response:
        self._check_name(http.match_info["name"])
        return web.json_response(self._card)

    async def _complete(self, http: web.Request) -> web.StreamResponse:
        request = await asyncio.to_thread(CompletionRequest.parse, await http.read())
        self._check_name(request.model)
        jobs = await asyncio.to_thread(self._engine.completion_jobs, request)
        return await self._answer(http, request, jobs, CompletionReply)

    async def _chat(self, http: web.Request) -> web.StreamResponse:
        request = await asyncio.to_thread(ChatRequest.parse, await http.read())
        self._check_name(request.model)
        jobs = await asyncio.to_thread(self._engine.chat_jobs, request)
        return await self._answer(http, request, jobs, ChatReply)

    async def _answer(
        self, http: web.Request, request: Request, jobs: Sequence[Job], kind: type[Reply]
    ) -> web.StreamResponse:
        """When the client hangs up, aiohttp cancels this, and the work ends with it."""
        reply = kind(self._name, jobs, request.n, self._engine.token_bytes)
        if request.stream:
            return await self._stream(http, jobs, reply, request.stream_options.include_usage)
        await self._engine.start(jobs, reply.add)
        return web.json_response(text=await asyncio.to_thread(lambda: json.dumps(reply.whole())))

    async def _stream(self, http: web.Request, jobs: Sequence[Job], reply: Reply, usage: bool) -> web.StreamResponse:
        # Through a queue, so that a client that does not read holds up nobody.
        pieces: asyncio.Queue[tuple[int, Piece] | None] = asyncio.Queue()
        work = self._engine.start(jobs, lambda *indexed: pieces.put_nowait(indexed))
        work.add_done_callback(lambda _: pieces.put_nowait(None))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})

        async def send(event: Json) -> None:
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

        try:
            with suppress(ConnectionError):
                await response.prepare(http)
                try:
                    while indexed := await pieces.get():
                        reply.add(*indexed)
                        if (piece := indexed[1]).finish_reason:  # which checks the answer
                            await send(await asyncio.to_thread(reply.chunk, *indexed))
                        elif piece.text or piece.scored:
                            await send(reply.chunk(*indexed))
                    work.result()
                    if usage:
                        await send(reply.usage_chunk())
                except ConnectionError:
                    raise
                except Exception as error:
                    await send(_as_api_error(error).body)
                await response.write(b"data: [DONE]\n\n")
        finally:
            work.cancel()
        return response


def _as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, UserError | web.RequestPayloadError):
        return ApiError(400, str(error))
    if isinstance(error, RecursionError):  # from JSON inside a string, which the limit on the body's depth misses
        return ApiError(400, "The request is nested too deeply.")
    if isinstance(error, web.HTTPException):
        return ApiError(error.status, error.text or error.reason)
    log.error("A request failed.", exc_info=error)
    return ApiError(500, "The server failed on this request. Its log has the cause.")
