"""Renders problems and clients' conversations as prompts, and decodes completions."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any, Self

from pmetal.config.sections import PromptSettings
from pmetal.errors import InputError
from pmetal.models import prompt_checks, template
from pmetal.models.instructions import (
    ASK_FOR_BOX,
    ASK_FOR_THINKING,
    add_instructions,
    thinking_request,
)
from pmetal.models.messages import as_parts, split_prefill, trimmed
from pmetal.models.prompt_checks import naming_row
from pmetal.models.stop_tokens import StopTokens
from pmetal.models.template import Template
from pmetal.models.thinking_marks import marks_of_tokens
from pmetal.models.vocabulary import END_THINK, SEAM_TOKENS, THINK, Vocabulary, load_tokenizer
from pmetal.records import ImageSource, Message, Problem, Prompt

__all__ = ["ASK_FOR_BOX", "ASK_FOR_THINKING", "Chat", "PromptTooLong"]

logger = logging.getLogger(__name__)

_BATCH = 1024  # prompts that are tokenised in one call


class PromptTooLong(InputError):
    """A prompt is so far over the token limit that it was not tokenised to its end."""

    def __init__(self, limit: int) -> None:
        super().__init__(f"The prompt has more than {limit} tokens, and --max-seq-len is {limit}.")


class Chat:
    """A model's tokenizer and chat template, with the prompt settings of a run."""

    def __init__(
        self,
        folder: Path,
        tokenizer: Any,
        settings: PromptSettings,
        instruction: str = ASK_FOR_BOX,
        saved_template: str | dict[str, str] | None = None,
        today: date | None = None,
    ) -> None:
        """`instruction` is what the rewards ask of a reply. `add_instructions` places it.

        `saved_template` is the text of the template that an adapter was trained with. `today` is
        the date that the template sees, which stays the same for a run and its resumes.
        """
        self.tokenizer, self.settings, self.instruction = tokenizer, settings, instruction
        self.today = today or date.today()
        self.is_raw = settings.chat_template == "none"
        source = saved_template or template.with_thinking_switch(
            template.own_source(folder, tokenizer) or template.TRANSCRIPT
        )
        if settings.chat_template and not self.is_raw:
            source = template.read_source(settings.chat_template)
        self.template_source = source
        self._ask_to_think = thinking_request(source)
        self.is_transcript = source == template.TRANSCRIPT and not self.is_raw
        if self.is_transcript:
            logger.info("The model has no chat template: prompts take the form User: / Assistant:.")

        # Raw prompts are often this template's output, so its end-of-turn token stops them too.
        dialect = Template(tokenizer, source, settings.thinks, self.today)
        self.template = (
            Template(tokenizer, template.RAW, False, self.today) if self.is_raw else dialect
        )
        self.vocabulary = Vocabulary(tokenizer, dialect.sample + dialect.after_reply)
        self._stops = StopTokens.find(folder, tokenizer.eos_token_id, dialect, self.vocabulary)
        self.stop_ids = self._stops.ids
        added = tokenizer.get_added_vocab()
        self.marks = marks_of_tokens(added) or dialect.marks  # those that the model may write
        self._hidden = self.vocabulary.special - {added.get(token) for token in self.marks.tokens}
        if settings.thinking is False and self.marks.are_open(self.template.sample):
            logger.warning(
                "This model's template always opens a thinking block: --no-thinking has no effect."
            )

    @classmethod
    def load(
        cls, folder: Path, settings: PromptSettings, trust_remote_code: bool = False, **options: Any
    ) -> Self:
        return cls(folder, load_tokenizer(folder, trust_remote_code), settings, **options)

    def with_thinking(self, thinks: bool) -> Self:
        """The same chat in this thinking mode. With thinking off, no prompt asks for it."""
        other = copy.copy(self)
        asks = thinks and self.settings.reasoning_rewards
        other.settings = self.settings.section(
            PromptSettings, thinking=thinks, reasoning_rewards=asks
        )
        if not self.is_raw:
            other.template = Template(self.tokenizer, self.template_source, thinks, self.today)
        return other

    def render(self, problem: Problem) -> Prompt:
        """A row's prompt, with its tools and the run's instructions. A prefill is left open."""
        with naming_row(problem):
            messages, prefill = split_prefill(self.conversation(problem))
            return self.prompt(messages, problem.tools, problem.images, prefill)

    def render_messages(self, messages: list[Message], tools: list[Any] | None = None) -> Prompt:
        """A client's conversation, with no instruction added.

        Raises `PromptTooLong` if it is far over --max-seq-len. The caller checks the exact length.
        """
        limit = self.settings.max_seq_len
        messages = [self._plain(message) for message in messages]
        if self.surely_too_long(messages, limit):
            raise PromptTooLong(limit)
        text, mark = self._text(messages, tools or ())
        if self.vocabulary.surely_over(text, limit, mark=mark):
            raise PromptTooLong(limit)
        return self._encoded(text, mark, self.marks.are_open(text), ())

    def instruct(self, messages: list[Message], has_gold: bool = True) -> list[Message]:
        """Adds the run's system prompt and instructions. Training and serving both call this."""
        is_idle = self.instruction == ASK_FOR_BOX and not has_gold
        instruction = "" if is_idle else self.instruction
        return add_instructions(messages, self.settings, instruction, self._ask_to_think)

    def conversation(self, problem: Problem) -> list[Message]:
        """The row's messages, trimmed unless prompts are raw, with the run's instructions."""
        messages = problem.messages
        if not self.is_raw:
            whole = len(messages) - (messages[-1]["role"] == "assistant")  # a prefill stays as is
            messages = [*map(trimmed, messages[:whole]), *messages[whole:]]
        return self.instruct(list(map(self._plain, messages)), problem.gold is not None)

    def prompt(
        self,
        messages: list[Message],
        tools: Sequence[Message],
        images: tuple[ImageSource, ...] = (),
        prefill: str = "",
    ) -> Prompt:
        """Renders and tokenises exactly these messages."""
        text, mark = self._text(messages, tools, prefill)
        start = self._text(messages, tools)[0] if prefill else text
        ending = THINK * self.marks.are_open(start) + prefill
        opens = ending.rfind(THINK) > ending.rfind(END_THINK) or self.marks.are_open(prefill)
        return self._encoded(text, mark, opens, images)

    def apply_template(
        self, messages: list[Message], tools: Sequence[Message], *, reply: bool = True
    ) -> str:
        """Runs the template. What it has no place for, such as tools, becomes text."""
        return self.template.render(*self.template.fit(messages, tools), reply=reply)

    def completion_text(self, ids: Sequence[int]) -> str:
        """The text that rewards and logs get: no special tokens, and thinking in `<think>` tags."""
        return self.marks.read(self.decode([token for token in ids if token not in self._hidden]))

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, with its control tokens, but without a final stop token."""
        return self.vocabulary.decode(ids[:-1] if len(ids) and ids[-1] in self.stop_ids else ids)

    def stop_after(self, prompt: Prompt, has_calls: bool = False) -> int:
        """The token that ends a reply: the end of turn if the prompt uses one, or else EOS."""
        stop, calling = self._stops.end_of_turn, self._stops.end_of_call
        if stop is None or (self.is_raw and stop not in prompt.ids):
            return self._stops.eos
        return calling if has_calls and calling is not None else stop

    def check(self, problems: Sequence[Problem]) -> None:
        """Refuses prompts that are already rendered, and those that the template rejects."""
        own = filter(self.vocabulary.control_pattern.search, self.template.openings())
        rendered = prompt_checks.rendered_pattern(own, self.tokenizer.bos_token)
        seen = set()
        for problem in problems:
            texts = prompt_checks.texts(problem)
            if not self.is_raw and (found := next(filter(None, map(rendered.match, texts)), None)):
                raise InputError(
                    f"{problem.origin or 'A prompt'} starts with {found[0].strip()!r}, so it has "
                    "been through a chat template already. Pass --chat-template none to use "
                    "prompts as they are, or give plain questions."
                )
            is_blank = all(not text or text.isspace() for text in texts)
            is_new = (shape := prompt_checks.shape(problem)) not in seen
            if (is_new or is_blank) and not self._is_far_over(problem, self.settings.max_seq_len):
                seen.add(shape)
                self.render(problem)

    def lengths(self, problems: Sequence[Problem]) -> list[int]:
        """The exact number of tokens in each problem's prompt."""
        lengths = [0] * len(problems)
        for start in range(0, len(problems), _BATCH):
            texts = {}
            for index, problem in enumerate(problems[start : start + _BATCH], start):
                text, mark = self._row_text(problem)
                if mark or problem.images:
                    lengths[index] = len(self.render(problem).ids)
                else:
                    texts[index] = text
            encoded = self.vocabulary.encode_all(list(texts.values())) if texts else []
            for index, ids in zip(texts, encoded, strict=True):
                lengths[index] = len(self.vocabulary.with_one_bos(ids))
        return lengths

    def too_long(self, problems: Sequence[Problem], limit: int) -> list[int]:
        """The indices of the prompts with more than `limit` tokens.

        A token is at least a byte, so most rows are known to fit without being tokenised.
        """
        costs: dict[Any, tuple[int, int]] = {}
        over: list[int] = []
        doubtful: list[int] = []
        for index, problem in enumerate(problems):
            if prompt_checks.is_short_text(problem, limit):
                if (shape := prompt_checks.shape(problem)) not in costs:
                    costs[shape] = self._template_cost(problem)
                overhead, copies = costs[shape]
                if overhead + copies * prompt_checks.most_bytes(problem) <= limit:
                    continue
            (over if self._is_far_over(problem, limit) else doubtful).append(index)
        lengths = self.lengths([problems[index] for index in doubtful])
        return sorted(over + [i for i, n in zip(doubtful, lengths, strict=True) if n > limit])

    def surely_too_long(self, messages: list[Message], limit: int) -> bool:
        """Whether the last user message alone is far over `limit` tokens. It copies no long text.

        Other messages are not counted, since a template may leave them out.
        """
        content = next((m.get("content") for m in reversed(messages) if m["role"] == "user"), "")
        parts = as_parts(content or "")
        texts = (part.get("text") or "" for part in parts)
        return any(self.vocabulary.surely_over(text, limit, trim=True) for text in texts)

    def content(self, parts: list[Message]) -> str | list[Message]:
        """The content to give the template for a message that is a list of parts."""
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            raise InputError("A message has a part that is not text. For images, pass --vlm.")
        return "".join(part["text"] for part in parts)

    def expand(self, prompt: Prompt) -> Prompt:
        """Replaces the one placeholder that the template wrote for each image with a full run."""
        raise InputError("The prompt has an image. Pass --vlm, with a vision-language model.")

    def _is_far_over(self, problem: Problem, limit: int) -> bool:
        if self.surely_too_long(problem.messages, limit):
            return True
        text, mark = self._row_text(problem)
        return self.vocabulary.surely_over(text, limit, mark=mark)

    def _row_text(self, problem: Problem) -> tuple[str, str]:
        with naming_row(problem):
            messages, prefill = split_prefill(self.conversation(problem))
            return self._text(messages, problem.tools, prefill)

    def _text(
        self, messages: list[Message], tools: Sequence[Message], prefill: str = ""
    ) -> tuple[str, str]:
        """The rendered text, and the marker in any control token that the messages contain."""
        mark = ""
        if not self.is_raw:
            (messages, tools, prefill), mark = self.vocabulary.shield((messages, tools, prefill))
        text = self.apply_template(messages, tools)
        if prefill:
            marks, is_open = self.template.marks, self.marks.are_open(text)
            if THINK in prefill and is_open:  # open the block only once
                text, is_open = text.rstrip().removesuffix(marks.start), False
            prefill = marks.write(prefill, is_open)
            text += ("\n\n" if self.is_raw else " " if self.is_transcript else "") + prefill
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError("The prompt has half of a surrogate pair. Remove it.") from None
        return text, mark

    def _encoded(
        self, text: str, mark: str, opens_thinking: bool, images: tuple[ImageSource, ...]
    ) -> Prompt:
        ids = self.vocabulary.with_one_bos(self.vocabulary.encode(text, mark))
        if not ids:
            raise InputError("The prompt is empty. Give it some text.")
        prompt = Prompt(tuple(ids), text.replace(mark, ""), opens_thinking, images)
        return self.expand(prompt) if images else prompt

    def _plain(self, message: Message) -> Message:
        content = message.get("content") or ""
        return message | {
            "content": self.content(content) if isinstance(content, list) else content
        }

    def _template_cost(self, problem: Problem) -> tuple[int, int]:
        """The most tokens that the template adds to such a row, and how often it repeats a text."""
        roles = [message["role"] for message in problem.messages]
        hollow = [{"role": role, "content": f"({n})"} for n, role in enumerate(roles)]
        # A row that gets no instruction may get a longer default system prompt from the template.
        prompts = [self.render(replace(problem, prompt=hollow, gold=g)) for g in (None, "1")]
        copies = max(1, *(p.text.count(message["content"]) for p in prompts for message in hollow))
        return max(len(p.ids) for p in prompts) + SEAM_TOKENS * copies * len(roles), copies
