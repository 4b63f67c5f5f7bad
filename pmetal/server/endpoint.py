"""OpenAI's chat-completions protocol over HTTP, shared by `pmetal serve` and task apps."""

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from pmetal.server.completer import Emit, Reply
from pmetal.server.schema import APIError, ChatRequest

Respond = Callable[[ChatRequest, Emit | None], Awaitable[Reply]]

_UPLOAD_S = 60
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def application(
    max_prompt_tokens: int, *guards: Middleware, image_bytes: int = 0
) -> web.Application:
    """Creates an app with no routes, which limits a body's size and gives OpenAI-style errors."""
    max_bytes = 2**20 + 64 * max_prompt_tokens + image_bytes
    return web.Application(client_max_size=max_bytes, middlewares=[_as_errors, *guards])


async def complete(request: web.Request, model: str, respond: Respond) -> web.StreamResponse:
    """Handles one chat-completion request, with the reply that `respond` gives for it."""
    body = await asyncio.to_thread(ChatRequest.parse, await _read_body(request))
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
    if body.stream:
        stream = _Stream(request, head)
        with contextlib.suppress(ConnectionError):  # the client has disconnected
            await stream.finish(await respond(body, stream.emit), body)
        return stream.response

    reply = await respond(body, None)
    choice = {"index": 0, "message": reply.message, "finish_reason": reply.finish_reason}
    answer = {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}
    return web.json_response(head | answer)


async def _read_body(request: web.Request) -> bytes:
    try:
        return await asyncio.wait_for(request.read(), _UPLOAD_S)
    except TimeoutError:
        raise web.HTTPRequestTimeout from None
    except ConnectionError:
        raise web.HTTPBadRequest(text="The connection closed before the body ended.") from None
    except (web.RequestPayloadError, HttpProcessingError):
        message = "The body is not encoded as its headers say."
        raise APIError(400, message, "invalid_value") from None


class _Stream:
    """Sends a reply as server-sent events.

    The HTTP status is sent with the first event, so an error before that can still set it.
    """

    def __init__(self, request: web.Request, head: dict[str, Any]) -> None:
        headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        self.response = web.StreamResponse(headers=headers)
        self._request, self._head = request, head | {"object": "chat.completion.chunk"}

    async def emit(self, content: str) -> None:
        await self._delta({"content": content})

    async def finish(self, reply: Reply, body: ChatRequest) -> None:
        for index, call in enumerate(reply.tool_calls):
            await self._delta({"tool_calls": [{"index": index, **call}]})
        await self._delta({}, reply.finish_reason)
        if body.stream_options and body.stream_options.include_usage:
            await self._send({"choices": [], "usage": _usage(reply)})
        await self.response.write_eof(b"data: [DONE]\n\n")

    async def _delta(self, delta: dict[str, Any], finish_reason: str | None = None) -> None:
        if not self.response.prepared:
            await self.response.prepare(self._request)
            await self._delta({"role": "assistant", "content": ""})
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        await self._send({"choices": [choice]})

    async def _send(self, chunk: dict[str, Any]) -> None:
        await self.response.write(f"data: {json.dumps(self._head | chunk)}\n\n".encode())


def _usage(reply: Reply) -> dict[str, int]:
    read, written = len(reply.turn.context), len(reply.turn.ids)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


@web.middleware
async def _as_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except APIError as error:
        api_error = error
    except web.HTTPError as error:  # an unknown path or method, or too large a body
        code = error.reason.lower().replace(" ", "_")
        api_error = APIError(error.status, error.text or error.reason, code)
    kind = _ERROR_TYPES.get(api_error.status, "invalid_request_error")
    fields = {
        "message": str(api_error),
        "type": kind,
        "param": api_error.param,
        "code": api_error.code,
    }
    headers = {"Retry-After": "1"} if api_error.status == 429 else None
    return web.json_response({"error": fields}, status=api_error.status, headers=headers)
