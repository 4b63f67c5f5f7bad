"""A task app built with synth-ai, for that package's own environment. It prints its address."""

import socket

import httpx
import uvicorn
from synth_ai.sdk.task.contracts import (
    RolloutMetrics,
    RolloutResponse,
    RolloutStep,
    RolloutTrajectory,
    TaskInfo,
)
from synth_ai.sdk.task.server import TaskAppConfig, create_task_app
from synth_ai.sdk.task.validators import normalize_inference_url


async def rollout(order, request):
    config = order.policy.config
    url = normalize_inference_url(config["inference_url"])
    body = {
        "model": config["model"],
        "messages": [{"role": "user", "content": f"Say something, {order.env.seed}."}],
        "temperature": 0,
        "max_completion_tokens": config["max_tokens"],
        "tool_choice": "required",
    }
    async with httpx.AsyncClient(timeout=60, verify=False) as client:  # plain HTTP: load no CAs
        answer = (await client.post(url, json=body)).raise_for_status().json()
    text = answer["choices"][0]["message"]["content"]
    reward = sum(map(str.isascii, text)) / config["max_tokens"]
    step = RolloutStep(obs={}, reward=reward, done=True)
    return RolloutResponse(
        run_id=order.run_id,
        trajectories=[
            RolloutTrajectory(
                env_id="ascii", policy_id="p", steps=[step], length=1, inference_url=url
            )
        ],
        metrics=RolloutMetrics(episode_returns=[reward], mean_return=reward, num_steps=1),
    )


if __name__ == "__main__":
    parts = {name: {} for name in ("dataset", "rubric", "inference", "limits")}
    info = TaskInfo(task={"id": "ascii", "name": "ASCII"}, environment="ascii", **parts)
    app = create_task_app(TaskAppConfig("ascii", "ASCII", "", info, dict, list, rollout))
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
