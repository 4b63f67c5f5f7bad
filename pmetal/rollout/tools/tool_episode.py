"""Plays one episode: a turn, then its calls' results, until a turn calls nothing."""

import asyncio
import json
from dataclasses import replace

from pmetal.errors import InputError
from pmetal.models.chat import Chat
from pmetal.models.messages import as_parts
from pmetal.models.vocabulary import END_THINK, THINK
from pmetal.ops.noise import key_of
from pmetal.records import Completion, Message, Problem, Prompt, ToolUse
from pmetal.rollout.episode import Episode
from pmetal.rollout.tools.host import Invocation, ToolResult
from pmetal.rollout.tools.results import result_ids
from pmetal.rollout.tools.toolbox import Environment, Toolbox
from pmetal.server.completer import Reply
from pmetal.server.schema import ReplyOptions

_TOKEN_CHARACTERS = 128  # the most that a token is taken to stand for


class ToolEpisode:
    """Adds each turn and its results to the ids before them, within one limit for the whole."""

    def __init__(
        self,
        episode: Episode,
        chat: Chat,
        toolbox: Toolbox,
        environment: Environment | None,
        seed: int,
    ) -> None:
        self.lost_results = False  # the last calls' results did not fit
        self.messages: list[Message] = []  # the turns and the results so far
        self._episode, self._chat, self._toolbox = episode, chat, toolbox
        self._environment, self._seed = environment, seed
        self._results: list[ToolResult] = []

    async def play(self, problem: Problem, prompt: Prompt, max_tokens: int) -> Completion:
        """`max_tokens` limits the turns and the results together."""
        episode, chat, tools = self._episode, self._chat, problem.tools
        end, messages = len(prompt.ids) + max_tokens, self.messages
        was_open = prompt.opens_thinking
        while True:
            options = ReplyOptions(tools, earlier_calls=len(self._results))
            reply = await episode.take_turn(prompt, end - len(prompt.ids), options)
            messages.append(_assistant_message(reply, prompt))
            if not reply.tool_calls or episode.is_over:
                break
            calls = messages[-1]["tool_calls"]
            texts = await self._call(problem, calls, _TOKEN_CHARACTERS * max_tokens)
            named = [
                c | {"id": sent["id"]} for c, sent in zip(calls, reply.tool_calls, strict=True)
            ]
            added = await asyncio.to_thread(result_ids, chat, tools, named, texts)
            ids = prompt.ids + reply.turn.ids + added
            if len(ids) >= end:  # as in TRL, the episode ends with the call
                self.lost_results = not episode.truncated
                break
            prompt = Prompt(ids, "", chat.marks.are_open(chat.decode(added)))
            messages += [
                {"role": "tool", "name": call["function"]["name"], "content": text}
                for call, text in zip(calls, texts, strict=True)
            ]
        failures = sum(result.failed for result in self._results)
        # Rewards know only of the first prompt, and Gemma 4 opens a block after a result alone.
        start = THINK if prompt.opens_thinking and not was_open else ""
        return Completion(
            tuple(episode.turns),
            start + chat.completion_text(reply.turn.ids),
            episode.truncated,
            transcript=(*problem.messages, *messages),
            tool_use=ToolUse(len(problem.messages), len(self._results), failures),
        )

    async def _call(self, problem: Problem, calls: list[Message], max_characters: int) -> list[str]:
        """Runs plain tools in order, and then async ones together, as TRL does."""
        async_tools = self._toolbox.description(problem).async_tools
        made = [
            Invocation(
                **call["function"], seed=key_of(self._seed, n), max_characters=max_characters
            )
            for n, call in enumerate(calls, len(self._results))
        ]
        results = {
            call.seed: await self._toolbox.call(self._environment, call, is_async=False)
            for call in made
            if call.name not in async_tools
        }
        others = [call for call in made if call.name in async_tools]
        running = (self._toolbox.call(self._environment, call, is_async=True) for call in others)
        results |= zip((c.seed for c in others), await asyncio.gather(*running), strict=True)
        self._results += results.values()
        return [results[call.seed].text for call in made]


def opening(chat: Chat, problem: Problem, observation: str) -> tuple[Problem, Prompt]:
    """The row with the text from `reset` added to its last message, and that as a prompt."""
    if observation:
        *earlier, last = problem.messages
        content = last["content"]
        if not isinstance(content, str):
            content = [*content, *as_parts(observation)]
        elif "prompt" not in problem.columns and content.strip() in observation:
            content = observation  # TRL reads no other column, so `reset` has repeated this one
        else:
            content += observation
        problem = replace(problem, prompt=[*earlier, last | {"content": content}])
    if not any(message["content"] for message in problem.messages):
        raise InputError("the row has no prompt, and reset returned none")
    limit = chat.settings.max_seq_len
    if observation and chat.too_long([problem], limit):
        raise InputError(f"the prompt, with the text from reset, is over --max-seq-len {limit}")
    return problem, chat.render(problem)


def _assistant_message(reply: Reply, prompt: Prompt) -> Message:
    """The turn in the form that TRL gives to reward functions."""
    message: Message = {"role": "assistant", "content": reply.content}
    if prompt.opens_thinking or reply.content.lstrip().startswith(THINK):
        thought, _, rest = reply.content.lstrip().removeprefix(THINK).partition(END_THINK)
        message |= {"content": rest.strip(), "reasoning_content": thought.strip()}
    functions = (call["function"] for call in reply.tool_calls)
    calls = [
        {"type": "function", "function": f | {"arguments": json.loads(f["arguments"])}}
        for f in functions
    ]
    return message | ({"tool_calls": calls} if calls else {})
