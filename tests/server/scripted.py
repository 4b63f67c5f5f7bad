"""An engine that writes what a test tells it to, since a random model never calls a tool."""

import contextlib

from openai import OpenAI

from pmetal.commands.serve import server_options
from pmetal.config.commands import ServeSettings
from pmetal.engine.async_engine import AsyncEngine
from pmetal.engine.scheduler import Budget, Scheduler
from pmetal.engine.sequence import Prefix, Sequence
from pmetal.models.chat import Chat
from pmetal.server.http_thread import HTTPThread, bind
from pmetal.server.routes import Routes
from tests.server.threads import running
from tests.tiny import checkpoint


class ScriptedEngine:
    """Writes the text that `script` returns for a request, one token a step, and then stops."""

    def __init__(self, chat, script):
        self.requests, self.policy_version, self.scheduler = [], 0, Scheduler(Budget())
        self._encode = lambda text: chat.tokenizer.encode(text, add_special_tokens=False)
        self._script, self._stop, self._remaining = script, chat.tokenizer.eos_token_id, {}

    @property
    def busy(self):
        return bool(self._remaining)

    def restart(self, policy_version=0):
        self.policy_version = policy_version

    def submit(self, request):
        self.requests.append(request)
        seq = Sequence(request, Prefix(request.prompt))
        self._remaining[seq] = [*self._encode(self._script(request)), self._stop][
            : request.max_tokens
        ]
        return seq

    def cancel(self, seq):
        del self._remaining[seq]

    def step(self):
        seqs = list(self._remaining)
        for seq in seqs:
            seq.ids.append(self._remaining[seq].pop(0))
            seq.logprobs.append(0.0)
            if not self._remaining[seq]:
                seq.finish = "stop" if seq.ids[-1] == self._stop else "length"
                del self._remaining[seq]
        return seqs


@contextlib.contextmanager
def scripted_server(script, family="qwen2", folder=None, **settings):
    settings = ServeSettings(model="tiny", **settings)
    chat = Chat.load(folder or checkpoint(family), settings, instruction="")
    async_engine = AsyncEngine(ScriptedEngine(chat, script))
    with bind("127.0.0.1", 0, "") as listener, HTTPThread() as http, running(async_engine):
        http.serve(Routes(server_options(settings), chat, async_engine).app, listener)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        with OpenAI(base_url=url, api_key=settings.api_key or "unused", max_retries=0) as client:
            yield client, async_engine.engine
