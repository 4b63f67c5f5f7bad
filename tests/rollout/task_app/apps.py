"""A task app that runs on a thread of the test process, and a function to train against it."""

import json

import aiohttp
from aiohttp import web
from click.testing import CliRunner

from pmetal.cli.main import main
from pmetal.server.http_thread import HTTPThread, bind
from tests.tiny import checkpoint

KEY = "sesame-0123456789abcdef"
HELLO = [{"role": "user", "content": "Hi"}]


async def one_turn(order, ask):
    message = await ask(HELLO)
    return sum(message["content"].encode()) % 7


class App:
    """`play(order, ask)` returns a reward or an HTTP response. `ask` returns the policy's reply."""

    def __init__(self, play=one_turn, ending="/v1/chat/completions"):
        self.play, self.orders, self.most_at_once = play, [], 0
        self._ending, self._at_once = ending, 0
        self._http = self.site = None

    def __enter__(self):
        self._http, listener = HTTPThread(), bind("127.0.0.1", 0, "")
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._http.start(self._open(listener)).result()
        return self

    def __exit__(self, *exception):
        self._http.__exit__()

    async def die(self):
        await self.site.stop()
        for connection in self._runner.server.connections:
            connection.force_close()

    async def revive(self):
        self.site = web.TCPSite(self._runner, "127.0.0.1", self.port)
        await self.site.start()

    async def _open(self, listener):
        app = web.Application(middlewares=[self._check_key])
        app.add_routes([web.get("/health", self._health), web.post("/rollout", self._rollout)])
        self._runner = web.AppRunner(app, handler_cancellation=True)
        await self._runner.setup()
        self._http.resources.push_async_callback(self._runner.cleanup)
        self.site = web.SockSite(self._runner, listener)
        await self.site.start()

    @web.middleware
    async def _check_key(self, request, handler):
        if (given := request.headers.get("X-API-Key")) != KEY:
            return web.json_response({"allowed": KEY[:15], "got": given}, status=400)
        return await handler(request)

    async def _health(self, request):
        return web.json_response({"healthy": True})

    async def _rollout(self, request):
        self.orders.append(order := await request.json())
        url = order["policy"]["config"]["inference_url"] + self._ending

        async def ask(messages, **fields):
            body = {"messages": messages, **fields}
            async with aiohttp.request("POST", url, json=body) as response:
                if not response.ok:
                    raise web.HTTPBadGateway
                return (await response.json())["choices"][0]["message"]

        self._at_once += 1
        self.most_at_once = max(self.most_at_once, self._at_once)
        try:
            result = await self.play(order, ask)
        finally:
            self._at_once -= 1
        if isinstance(result, web.Response):
            return result
        return web.json_response({"metrics": {"mean_return": result}})


def train(url, folder, *flags, key=KEY, **settings):
    settings = {
        "model": checkpoint("qwen2"),
        "max_steps": 2,
        "prompts_per_step": 2,
        "num_generations": 2,
        "max_completion_length": 4,
        "learning_rate": 1e-3,
        "task_seeds": "0:4",
    } | settings
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    arguments += ["--task-url", url, "-o", str(folder), "--json", *flags]
    environment = {"ENVIRONMENT_API_KEY": key}
    return CliRunner().invoke(main, ["grpo", *arguments], env=environment, catch_exceptions=False)


def lines(folder, event="step"):
    written = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in written if line["event"] == event]


def completions(folder):
    return list(map(json.loads, (folder / "completions.jsonl").read_text().splitlines()))
