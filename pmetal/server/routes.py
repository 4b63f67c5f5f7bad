"""The HTTP routes of `pmetal serve`, with their authentication and request limit."""

import asyncio
import hmac
import itertools
import time
from dataclasses import dataclass
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from pmetal.config.sections import SamplingSettings
from pmetal.engine.async_engine import AsyncEngine
from pmetal.engine.sequence import Request, SamplingParams
from pmetal.errors import InputError
from pmetal.models.chat import Chat
from pmetal.ops.noise import key_of
from pmetal.records import Prompt
from pmetal.server import endpoint
from pmetal.server.addresses import is_loopback
from pmetal.server.completer import Emit, MessageCompleter, Reply
from pmetal.server.images import IMAGE_BODY_BYTES, check_images
from pmetal.server.prompts import PromptRenderer
from pmetal.server.schema import APIError, ChatRequest

KEY_VARIABLE = "PMETAL_API_KEY"
# These are refused, because ignoring them would give a reply that the client did not ask for.
_UNSUPPORTED = ("logprobs", "logit_bias", "frequency_penalty", "presence_penalty", "functions")


@dataclass(frozen=True)
class ServerOptions:
    model: str  # the name that clients see
    key: str | None
    max_requests: int
    sampling: SamplingSettings  # the defaults for requests
    seed: int
    takes_images: bool


class Routes:
    """Builds `app`, the aiohttp application that serves one model."""

    def __init__(self, options: ServerOptions, chat: Chat, async_engine: AsyncEngine) -> None:
        self._options, self._key = options, options.key
        self._completer = MessageCompleter(chat, async_engine)
        # By a request's `enable_thinking`.
        self._renderers: dict[bool | None, PromptRenderer] = {None: PromptRenderer(chat)}
        self._renderers |= {on: PromptRenderer(chat.with_thinking(on)) for on in (False, True)}
        self._numbers, self._open = itertools.count(), 0
        created = int(time.time())
        self._card = {"id": options.model, "object": "model", "created": created}
        self._card["owned_by"] = "pmetal"
        self.app = endpoint.application(
            chat.settings.max_seq_len,
            self._authorise,
            image_bytes=IMAGE_BODY_BYTES * options.takes_images,
        )
        self.app.router.add_post("/v1/chat/completions", self._complete)
        self.app.router.add_get("/v1/models", self._list_models)
        self.app.router.add_get("/v1/models/{name:.+}", self._describe_model)

    @web.middleware
    async def _authorise(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if self._key:
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            is_right = given.isascii() and hmac.compare_digest(given, self._key)
            if scheme.lower() != "bearer" or not is_right:
                message = "Send the server's key as Authorization: Bearer KEY."
                raise APIError(401, message, "invalid_api_key")
        elif not _is_local(request):
            message = f"With no {KEY_VARIABLE}, only programs on the server's machine may call it."
            raise APIError(403, message, "not_local")
        return await handler(request)

    async def _list_models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._card]})

    async def _describe_model(self, request: web.Request) -> web.Response:
        if request.match_info["name"] != self._options.model:
            raise APIError(
                404, f"This server has only the model {self._options.model}.", "model_not_found"
            )
        return web.json_response(self._card)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        if self._open >= self._options.max_requests:
            message = f"{self._open} requests are in progress, the limit of --max-requests. Retry."
            raise APIError(429, message, "queue_full")
        self._open += 1
        try:
            return await endpoint.complete(request, self._options.model, self._respond)
        finally:
            self._open -= 1

    async def _respond(self, body: ChatRequest, emit: Emit | None) -> Reply:
        _refuse_unsupported(body)
        settings = self._options.sampling
        sampling = SamplingParams(
            settings.temperature if body.temperature is None else body.temperature,
            settings.top_k if body.top_k is None else max(0, body.top_k),
            settings.top_p if body.top_p is None else body.top_p,
            body.min_p or 0.0,
        )
        if min(sampling.temperature, sampling.top_p) < 1e-5:  # dividing by it could overflow
            sampling = SamplingParams(temperature=0)
        limit = settings.max_completion_length
        length = min(limit, body.max_completion_tokens or body.max_tokens or limit)
        seed = (self._options.seed, next(self._numbers)) if body.seed is None else body.seed
        prompt = await asyncio.to_thread(self._render, body)
        request = Request(prompt, key_of(seed), length, sampling, cache_prefix=True)
        return await self._completer.complete(request, body.reply_options, emit)

    def _render(self, body: ChatRequest) -> Prompt:
        if body.images and self._options.takes_images:
            try:
                check_images(body.images)
            except InputError as error:
                raise APIError(400, str(error), "invalid_value", "messages") from None
        return self._renderers[body.thinks].render(body)


def _refuse_unsupported(body: ChatRequest) -> None:
    extra = body.model_extra or {}
    asked = [name for name in _UNSUPPORTED if extra.get(name)]
    if extra.get("response_format") not in (None, {"type": "text"}):
        asked.append("response_format")
    if asked:
        message = f"{asked[0]} is not supported. Leave it out."
        raise APIError(400, message, "unsupported_parameter", asked[0])


def _is_local(request: web.Request) -> bool:
    """Checks that the Host and Origin headers both name this machine.

    A web page can make a browser post to a loopback address, but one of these then names its site.
    """
    places = (f"//{request.host}", request.headers.get("Origin", "//localhost"))
    try:
        return all(is_loopback(urlsplit(place).hostname or "") for place in places)
    except ValueError:
        return False
