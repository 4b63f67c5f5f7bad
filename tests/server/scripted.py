"""An engine that writes what a test tells it to, since a random model never calls a tool."""

import contextlib

from openai import OpenAI

from pmetal.commands.serve import server_options
from pmetal.config.commands import ServeSettings
from pmetal.engine.async_engine import AsyncEngine
from pmetal.engine.sequence import Prefix, Sequence
from pmetal.models.chat import Chat
from pmetal.server.http_thread import HTTPThread, bind
from pmetal.server.routes import Routes
from tests.server.threads import pumping
from tests.tiny import checkpoint


class ScriptedEngine:
    """`script` gives a request's text. It is written a byte a step, and then the model stops."""

    def __init__(self, chat, script):
        self.requests = []
        self._script, self._stop, self._rows = script, chat.tokenizer.eos_token_id, {}

    @property
    def busy(self):
        return bool(self._rows)

    def submit(self, request):
        self.requests.append(request)
        row = Sequence(request, Prefix(request.prompt))
        self._rows[row] = [*self._script(request).encode(), self._stop][: request.max_tokens]
        return row

    def cancel(self, row):
        del self._rows[row]

    def step(self):
        rows = list(self._rows)
        for row in rows:
            row.ids.append(self._rows[row].pop(0))
            row.logprobs.append(0.0)
            if not self._rows[row]:
                row.finish = "stop" if row.ids[-1] == self._stop else "length"
                del self._rows[row]
        return rows


@contextlib.contextmanager
def scripted_server(script, family="qwen2", **settings):
    settings = ServeSettings(model="tiny", **settings)
    chat = Chat.load(checkpoint(family), settings, instruction="")
    async_engine = AsyncEngine(ScriptedEngine(chat, script))
    with bind("127.0.0.1", 0, "") as listener, HTTPThread() as http, pumping(async_engine):
        http.serve(Routes(server_options(settings), chat, async_engine).app, listener)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        with OpenAI(base_url=url, api_key=settings.api_key or "unused", max_retries=0) as client:
            yield client, async_engine.engine
