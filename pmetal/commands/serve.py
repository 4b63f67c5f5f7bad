"""`pmetal serve`: loads a model, and puts the chat endpoint in front of it."""

import contextlib
from collections.abc import Iterator

from pmetal.commands.engine import build_engine, check_draft_model
from pmetal.commands.loading import ModelFiles, load_model
from pmetal.commands.planning import describe_workload, fit_or_refuse
from pmetal.config.commands import ServeSettings
from pmetal.config.sections import SamplingSettings
from pmetal.engine.async_engine import AsyncEngine
from pmetal.errors import InputError
from pmetal.memory.costs import BatchShape
from pmetal.models.adapter_import import read_adapter
from pmetal.server.addresses import http_url, is_loopback, read_key
from pmetal.server.http_thread import HTTPThread, bind
from pmetal.server.routes import KEY_VARIABLE, Routes, ServerOptions


@contextlib.contextmanager
def serving(settings: ServeSettings) -> Iterator[tuple[str, AsyncEngine]]:
    """Yields the base URL and the engine. The caller must keep calling the engine's `work`."""
    options = server_options(settings)
    with bind(settings.host, settings.port, "--host or --port") as listener, HTTPThread() as http:
        model = ModelFiles.find(settings)
        check_draft_model(model.chat, settings)
        adapter = read_adapter(settings.adapter) if settings.adapter else None
        lengths = model.chat.settings.max_seq_len, settings.max_completion_length
        batch = BatchShape(*lengths, group_size=1, groups=settings.max_requests)
        plan = fit_or_refuse(describe_workload(model.folder, settings, batch, adapter), settings)
        policy = load_model(model, plan, adapter)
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
    return ServerOptions(settings.model, key, settings.max_requests, sampling, settings.seed)
