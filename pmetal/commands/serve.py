"""`pmetal serve`: loads a model, and puts the chat endpoint in front of it."""

import contextlib
from collections.abc import Iterator

from pmetal.commands.engine import build_engine
from pmetal.commands.inference import load_for_inference
from pmetal.commands.loading import ModelFiles
from pmetal.config.commands import ServeSettings
from pmetal.config.sections import SamplingSettings
from pmetal.engine.async_engine import AsyncEngine
from pmetal.errors import InputError
from pmetal.server.addresses import http_url, is_loopback, read_key
from pmetal.server.http_thread import HTTPThread, bind
from pmetal.server.routes import KEY_VARIABLE, Routes, ServerOptions


@contextlib.contextmanager
def serving(settings: ServeSettings) -> Iterator[tuple[str, AsyncEngine]]:
    """Yields the base URL and the engine. The caller must keep calling the engine's `work`."""
    options = server_options(settings)
    with bind(settings.host, settings.port, "--host or --port") as listener, HTTPThread() as http:
        model = ModelFiles.find(settings)
        policy, plan = load_for_inference(model, settings, settings.max_requests)
        engine = AsyncEngine(
            build_engine(policy, model.chat, settings, plan.rollout, model.context_length)
        )
        http.serve(Routes(options, model.chat, engine).app, listener)
        yield http_url(settings.host, listener.getsockname()[1]) + "/v1", engine


def server_options(settings: ServeSettings) -> ServerOptions:
    key = read_key(KEY_VARIABLE, settings.api_key)
    if not key and not is_loopback(settings.host):
        raise InputError(
            f"--host {settings.host} lets other machines use the model, so it needs a key. "
            f"Set {KEY_VARIABLE}, or give --api-key."
        )
    sampling = settings.section(SamplingSettings)
    return ServerOptions(
        settings.model, key, settings.max_requests, sampling, settings.seed, settings.vlm
    )
