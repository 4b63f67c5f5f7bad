"""`pmetal serve`: loads a model within a memory plan, and puts the chat endpoint in front of it."""

import contextlib
from collections.abc import Iterator

from pmetal.config.commands import ServeSettings
from pmetal.engine.async_engine import AsyncEngine
from pmetal.engine.build import build_engine, check_draft_model
from pmetal.memory.plan import BatchShape, plan_memory
from pmetal.models import hub
from pmetal.models.adapter_import import read_adapter
from pmetal.models.chat import Chat
from pmetal.models.loading import load_policy
from pmetal.ops import registry
from pmetal.server.addresses import http_url
from pmetal.server.http_thread import HTTPThread, bind
from pmetal.server.routes import Routes, server_key


@contextlib.contextmanager
def serving(settings: ServeSettings) -> Iterator[tuple[str, AsyncEngine]]:
    """Gives the base URL, and the async_engine whose `work` this thread has to keep calling."""
    key, trust = server_key(settings), settings.trust_remote_code
    with bind(settings.host, settings.port, "--host or --port") as listener, HTTPThread() as http:
        folder = hub.locate(settings.model, weights=False, trust_remote_code=trust)
        chat = Chat.load(folder, settings, trust)
        check_draft_model(chat, settings, settings)
        if settings.adapter:
            read_adapter(settings.adapter)  # to refuse a bad one before the weights are fetched
        work = BatchShape(
            settings.max_seq_len, settings.max_completion_length, 1, settings.max_requests
        )
        plan = plan_memory(folder, settings, work)
        plan.enforce()
        registry.check_kernels()
        folder = hub.locate(settings.model, trust_remote_code=trust)
        policy = load_policy(folder, settings, bool(settings.quantise))
        if settings.adapter:
            policy.load_adapter(read_adapter(settings.adapter, policy.model))

        async_engine = AsyncEngine(build_engine(policy, chat, settings, settings, plan.rollout))
        http.serve(Routes(settings, key, chat, async_engine).app, listener)
        yield http_url(settings.host, listener.getsockname()[1]) + "/v1", async_engine
