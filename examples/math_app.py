"""An example single-turn task app, in which the policy adds two numbers.

Start it with:

ENVIRONMENT_API_KEY=choose-a-key python examples/math_app.py
"""

import argparse
import hmac
import os
import random
import re
import socket

import aiohttp
from aiohttp import web

PAIRS = [(a, b) for a in range(10, 100) for b in range(10, 100)]
random.Random(0).shuffle(PAIRS)  # so each of the first 8,100 seeds has a question of its own


async def play(seed, turns, ask):
    """Plays one episode and returns its reward. `ask` sends a chat request to the policy."""
    a, b = PAIRS[seed % len(PAIRS)]
    choice = await ask(messages=[{"role": "user", "content": f"What is {a} + {b}?"}])
    return grade(choice, a + b)


def grade(choice, answer):
    """Returns 1 if the reply was not cut off and its last number is the answer, and otherwise 0."""
    numbers = re.findall(r"\d+", (choice["message"]["content"] or "").replace(",", ""))
    return float(choice["finish_reason"] == "stop" and numbers[-1:] == [str(answer)])


def serve(play):
    """Serves the two routes of a task app, /health and /rollout, with `play` as the episode."""
    parser = argparse.ArgumentParser(description="A task app for `pmetal grpo --task-url`.")
    parser.add_argument("--port", type=int, default=8001)
    port = parser.parse_args().port
    if not (key := os.environ.get("ENVIRONMENT_API_KEY", "").strip()):
        parser.error("set ENVIRONMENT_API_KEY, to the same value here and for the trainer")

    @web.middleware
    async def check_key(request, handler):
        if not hmac.compare_digest(ascii(request.headers.get("X-API-Key")), ascii(key)):
            return web.json_response({"error": "wrong key"}, status=400)
        return await handler(request)

    async def health(request):
        return web.json_response({"healthy": True})

    async def rollout(request):
        body = await request.json()
        url = body["policy"]["config"]["inference_url"] + "/v1/chat/completions"

        async def ask(**chat):
            no_limit = aiohttp.ClientTimeout()  # the request may wait behind many others
            async with aiohttp.request("POST", url, json=chat, timeout=no_limit) as response:
                response.raise_for_status()
                return (await response.json())["choices"][0]

        reward = await play(body["env"]["seed"], len(body["ops"]) // 2, ask)
        metrics = {"mean_return": reward, "episode_returns": [reward], "num_episodes": 1}
        return web.json_response({"run_id": body["run_id"], "metrics": metrics})

    app = web.Application(middlewares=[check_key])
    app.add_routes([web.get("/health", health), web.post("/rollout", rollout)])
    listener = socket.create_server(("127.0.0.1", port))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    web.run_app(app, sock=listener, handler_cancellation=True, print=None)


if __name__ == "__main__":
    serve(play)
