"""Tests an episode that an environment in the same process drives, with no HTTP."""

import asyncio
import json

import grimp
import pytest

from pmetal.config.sections import SamplingSettings
from pmetal.engine.async_engine import AsyncEngine
from pmetal.rollout.task_app.chat_episode import ChatEpisode
from pmetal.server.completer import MessageCompleter
from pmetal.server.prompts import PromptRenderer
from pmetal.server.schema import APIError, ChatRequest
from tests.server.scripted import ScriptedEngine
from tests.server.test_prompts import CALL, TOOLS, chat_of
from tests.server.threads import running


def user(text):
    return {"role": "user", "content": text}


def play(environment, *replies):
    chat, script = chat_of("qwen2"), iter(replies)
    engine = AsyncEngine(ScriptedEngine(chat, lambda _: next(script)))
    complete = MessageCompleter(chat, engine).complete
    episode = ChatEpisode(SamplingSettings(), len(replies), PromptRenderer(chat), complete, (0,))

    async def ask(messages):
        return (await episode.respond(ChatRequest(messages=messages, tools=TOOLS), None)).message

    with running(engine):
        asyncio.run(environment(ask))
    return episode


def test_an_episode_imports_nothing_that_needs_aiohttp():
    graph = grimp.build_graph(
        "pmetal", include_external_packages=True, exclude_type_checking_imports=True, cache_dir=None
    )
    assert graph.chain_exists("pmetal.server.endpoint", "aiohttp")
    for module in ("pmetal.rollout.episode", "pmetal.rollout.tools.source", "pmetal.server"):
        assert not graph.chain_exists(module, "aiohttp")


def test_two_turns_with_a_tool_result():
    async def environment(ask):
        reply = await ask([user("Look")])
        [call] = reply["tool_calls"]
        result = f"a cat at {json.loads(call['function']['arguments'])['at']}"
        await ask(
            [user("Look"), reply, {"role": "tool", "tool_call_id": call["id"], "content": result}]
        )

    episode = play(environment, CALL, "A cat.")
    first, second = episode.turns
    assert second.context[: len(first.context + first.ids)] == first.context + first.ids
    call_id = episode.transcript[1]["tool_calls"][0]["id"]
    function = {"name": "look", "arguments": {"at": "é"}}
    call = {"id": call_id, "type": "function", "function": function}
    assert episode.transcript == [
        user("Look"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "a cat at é", "tool_call_id": call_id},
        {"role": "assistant", "content": "A cat."},
    ]
    assert play(environment, CALL, "A cat.").transcript == episode.transcript


@pytest.mark.parametrize("kept", [0, 1, 2, 100])
def test_the_transcript_has_each_message_once_however_much_history_is_sent(kept):
    async def environment(ask):
        history = []
        for question in "abc":
            recent = history[max(0, len(history) - kept) :]
            reply = await ask([{"role": "system", "content": "S"}, *recent, user(question)])
            history += [user(question), reply]

    transcript = play(environment, "1", "2", "3").transcript
    assert "".join(message["content"] for message in transcript) == "Sa1b2c3"


def test_an_apps_image_is_refused():
    async def environment(ask):
        with pytest.raises(APIError, match="Send text alone"):
            await ask([user([{"type": "image_url", "image_url": "data:image/png;base64,"}])])

    assert not play(environment, "unused").turns
