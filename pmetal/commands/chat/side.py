"""One model's side of a chat: its conversation, and the reply that it is writing."""

import asyncio
import json
from dataclasses import replace

from pmetal.commands.loading import ModelFiles
from pmetal.config.commands import ChatSettings
from pmetal.config.sections import SamplingSettings
from pmetal.engine.async_engine import AsyncEngine
from pmetal.engine.sequence import Request
from pmetal.errors import InputError
from pmetal.models.vocabulary import END_THINK, THINK
from pmetal.ops.noise import key_of
from pmetal.records import Message, Problem, Prompt, Turn
from pmetal.reporting.chat import Passage
from pmetal.rewards.worker import CallError
from pmetal.rollout.episode import Episode
from pmetal.rollout.tools.tool_episode import ToolEpisode, opening
from pmetal.rollout.tools.toolbox import Environment, Toolbox
from pmetal.server.completer import Emit, MessageCompleter, Reply
from pmetal.server.prompts import PromptRenderer
from pmetal.server.schema import APIError, ChatMessage, ReplyOptions
from pmetal.server.streaming import before_any


class Side:
    """Its coroutines run on an event loop. The main thread reads `passages` to show them."""

    def __init__(
        self,
        model: ModelFiles,
        settings: ChatSettings,
        engine: AsyncEngine,
        toolbox: Toolbox | None,
    ) -> None:
        self.engine = engine
        self.history: list[Message] = []
        self.passages: list[Passage] = []  # of the latest reply; replaced, and never changed
        self.cut_short: str | None = None  # why the latest reply did not end by itself
        self._chat, self._settings, self._toolbox = model.chat, settings, toolbox
        self._context = engine.engine.scheduler.budget.max_model_len
        self._renderer = PromptRenderer(model.chat)
        self._completer = MessageCompleter(model.chat, engine)
        self._turns: list[Turn] = []
        self._environment: Environment | None = None
        self._episode: ToolEpisode | None = None
        self._turn: Message | None = None  # the assistant's latest message, until it has results

    async def prepare(self, message: Message, seed: int) -> tuple[Problem, Prompt]:
        """The conversation with this message, and its prompt. An error changes no history."""
        messages = [*self.history, message]
        problem = Problem(messages, origin="The chat", columns={"prompt": messages})
        if self._toolbox:
            [problem] = self._toolbox.offer([problem])
        if not self.history:
            self._turns = []
            problem = await self._reset(problem, seed)
        try:
            prompt = self._renderer.render_messages(problem.messages, problem.tools, self._turns)
        except APIError as error:
            is_full = error.code == "context_length_exceeded"
            raise InputError(self._why_full() if is_full else str(error)) from None
        return problem, prompt

    async def reply(self, problem: Problem, prompt: Prompt, seed: int) -> None:
        """Samples the reply, and runs its calls. If cancelled, it keeps what has been written."""
        settings, sampling = self._settings, self._settings.section(SamplingSettings)
        limit = min(settings.max_completion_length, self._context - len(prompt.ids))
        episode = Episode(sampling, settings.max_turns, self._complete, (seed,))
        earlier, self.history = self.history, list(problem.messages)
        try:
            if self._toolbox:
                parts = self._chat, self._toolbox, self._environment, key_of(seed, "tools")
                self._episode = ToolEpisode(episode, *parts)
                await self._episode.play(problem, prompt, limit)
            else:
                await episode.take_turn(prompt, limit, ReplyOptions())
        except asyncio.CancelledError:
            self.cut_short = "Stopped."
            if self._toolbox and self._turn and "tool_calls" in self._turn:
                self._toolbox.workers.close()  # or a call that hangs would hold up the next
            raise
        else:
            self.cut_short = self._why_cut_short(episode, limit)
        finally:
            self._turns += episode.turns
            if self._turn and self.passages:
                # A template may refuse calls that have no results, and a message with no text.
                last = {k: v for k, v in self._turn.items() if k != "tool_calls"}
                self.history.append(last | {"content": last["content"] or "..."})
            else:
                self.history = earlier
            self._turn = None

    async def _reset(self, problem: Problem, seed: int) -> Problem:
        """Gives a new conversation its own environment, whose text joins the first message."""
        if not (self._toolbox and self._toolbox.has_environments):
            return problem
        toolbox = self._toolbox
        if self._environment:
            await toolbox.forget(self._environment)
        self._environment = toolbox.reserve(toolbox.workers.least_loaded(), problem, seed)
        try:
            return opening(self._chat, problem, await toolbox.reset(self._environment))[0]
        except CallError as error:
            raise InputError(
                f"The environment fails: {error}. In a chat, reset is given only `prompt`."
            ) from None

    async def _complete(self, request: Request, options: ReplyOptions, _: Emit | None) -> Reply:
        """Samples one turn, and keeps `passages` and the history up to date as it is written."""
        self._add_results()
        self._turn, shown, text = {"role": "assistant", "content": ""}, self.passages, ""

        def show(has_ended: bool) -> None:
            thought, answer = _split(text, request.prompt.opens_thinking, has_ended)
            self._turn = {"role": "assistant", "content": answer if thought else text}
            self._turn |= {"reasoning_content": thought} if thought else {}
            passages = [Passage("thinking", thought), Passage("answer", answer.strip())]
            self.passages = [*shown, *(passage for passage in passages if passage.text)]

        async def emit(piece: str) -> None:
            nonlocal text
            text += piece
            show(has_ended=False)

        # The calls' ids are numbered through the whole conversation.
        earlier_calls = sum(len(message.get("tool_calls", ())) for message in self.history)
        reply = await self._completer.complete(
            replace(request, cache_prefix=True), replace(options, earlier_calls=earlier_calls), emit
        )
        show(has_ended=True)
        if calls := ChatMessage.model_validate(reply.message).for_template().get("tool_calls"):
            self._turn |= {"tool_calls": calls}
            self.passages = [*self.passages, *(Passage("call", _as_text(c)) for c in calls)]
        return reply

    def _add_results(self) -> None:
        """Moves the last turn into the history, with the results that its calls have returned."""
        if not (self._turn and self._episode):
            return
        calls = self._turn["tool_calls"]
        results = self._episode.messages[-len(calls) :]
        answers = (r | {"tool_call_id": c["id"]} for r, c in zip(results, calls, strict=True))
        self.history += [self._turn, *answers]
        self.passages = [*self.passages, *(Passage("result", r["content"]) for r in results)]

    def _why_full(self) -> str:
        limit = self._chat.settings.max_seq_len
        subject = "The conversation" if self.history else "The message"
        remedy = "Type /new to start another" if self.history else "Shorten it"
        if limit + 1 == self._context:
            return (
                f"{subject} does not fit the model's context of {self._context} tokens. {remedy}."
            )
        return f"{subject} is over --max-seq-len, {limit} tokens. {remedy}, or raise that limit."

    def _why_cut_short(self, episode: Episode, limit: int) -> str | None:
        if episode.truncated or (self._episode and self._episode.lost_results):
            subject = "The reply" if episode.truncated else "The tools' results"
            if limit < self._settings.max_completion_length:
                return f"{subject} filled the model's context of {self._context} tokens."
            return f"{subject} reached --max-completion-length, {limit} tokens."
        if self._turn and "tool_calls" in self._turn:
            return (
                f"The reply reached --max-turns {len(episode.turns)}, so its last call did not run."
            )
        return None


def _as_text(call: Message) -> str:
    function = call["function"]
    return f"{function['name']}({json.dumps(function['arguments'], ensure_ascii=False)})"


def _split(text: str, opens_thinking: bool, has_ended: bool) -> tuple[str, str]:
    """The thinking and the answer in a reply's content. More text only ever adds to each."""
    text = text if has_ended else before_any(text, (THINK, END_THINK))
    if not (opens_thinking or text.lstrip().startswith(THINK)):
        return "", text
    thought, _, answer = text.lstrip().removeprefix(THINK).partition(END_THINK)
    return thought.strip(), answer.strip()
