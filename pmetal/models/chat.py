"""Problems as the model reads them, and its replies as text."""

import logging
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any, Self

from pmetal.config.sections import PromptSettings
from pmetal.errors import InputError
from pmetal.models import template
from pmetal.models.hub import read_optional
from pmetal.models.template import Template, add_to_system, joined
from pmetal.models.tool_prompts import describe, spell_out
from pmetal.models.vocabulary import END_THINK, THINK, Vocabulary, load_tokenizer
from pmetal.records import ImageSource, Message, Problem, Prompt

logger = logging.getLogger(__name__)

ASK_FOR_BOX = "Put your final answer in \\boxed{}."
ASK_FOR_THINKING = f"First reason inside {THINK}...{END_THINK}, then give your answer."

# How rendered prompts of the common families begin, whichever model is being trained.
_OPENINGS = (
    r"<\|im_start\|>(?:system|user)",
    r"<\|start_header_id\|>(?:system|user)",
    r"<start_of_turn>user",
    r"<\|(?:system|user)\|>",
    r"\[INST\]",
)
_THOUGHT = re.compile(rf"\s*{THINK}(.*?){END_THINK}\s*(.*)", re.DOTALL)
_BARE_ANSWER = re.compile(r"(?!.*(?:\\boxed|####|<answer>|Answer:))(?!.*[.!?]$).{1,64}")
_SEAM_TOKENS = 8  # the most that a message's two ends can add, by splitting the template's tokens
_BATCH = 1024


class PromptTooLong(InputError):
    """A prompt is so far over the token limit that it was not tokenised to its end."""

    def __init__(self, limit: int) -> None:
        super().__init__(f"The prompt has more than {limit} tokens, and --max-seq-len is {limit}.")


class Chat:
    """A subclass for images overrides `content`, to keep their parts, and `expand`."""

    def __init__(
        self,
        folder: Path,
        tokenizer: Any,
        settings: PromptSettings,
        instruction: str = ASK_FOR_BOX,
        saved_template: str | dict[str, str] | None = None,
        today: date | None = None,
    ) -> None:
        """`instruction` is the system prompt where neither the row nor the settings give one.

        `saved_template` is the text of the template that an adapter was trained with. `today` is
        the date that the template sees, which stays the same for a run and its resumes.
        """
        self.tokenizer, self.settings, self.instruction = tokenizer, settings, instruction
        self.today = today or date.today()
        self._raw = settings.chat_template == "none"
        source = saved_template or _own_template(folder, tokenizer) or template.TRANSCRIPT
        if settings.chat_template and not self._raw:
            source = template.read_source(settings.chat_template)
        self.template_source = source
        self._is_transcript = source == template.TRANSCRIPT and not self._raw
        if self._is_transcript:
            logger.info("The model has no chat template: prompts take the form User: / Assistant:.")

        # Raw text is often this template's output, so its end of turn counts there too.
        dialect = Template(tokenizer, source, settings.thinks, self.today)
        self._template = (
            Template(tokenizer, template.RAW, False, self.today) if self._raw else dialect
        )
        self._vocabulary = Vocabulary(tokenizer, dialect.sample + dialect.after_reply)
        ending = self._vocabulary.control_pattern.match(dialect.after_reply.lstrip())
        self._end_of_turn = self._vocabulary.control[ending[0]] if ending else None
        self._stops = [t for t in (tokenizer.eos_token_id, self._end_of_turn) if t is not None]
        self._stops += _configured_stops(folder)
        self.stop_ids = frozenset(self._stops)
        if not self.stop_ids:
            raise InputError(f"{folder} names no EOS token. Add eos_token_id to its config.json.")

    @classmethod
    def load(
        cls, folder: Path, settings: PromptSettings, trust_remote_code: bool = False, **options: Any
    ) -> Self:
        return cls(folder, load_tokenizer(folder, trust_remote_code), settings, **options)

    def render(self, problem: Problem) -> Prompt:
        with _naming(problem):
            return self._prompt(self._messages(problem), None, problem.images)

    def render_messages(self, messages: list[Message], tools: list[Any] | None = None) -> Prompt:
        """A client's conversation, with nothing added to it."""
        messages = [self._plain(message) for message in messages]
        if not self._template.takes_tools:
            messages = spell_out(add_to_system(messages, describe(tools)) if tools else messages)
            tools = None
        text, mark = self._text(messages, tools)
        if self._vocabulary.surely_over(text, self.settings.max_seq_len, mark=mark):
            raise PromptTooLong(self.settings.max_seq_len)
        return self._prompt(messages, tools, ())

    def instruct(self, messages: list[Message], has_gold: bool = True) -> list[Message]:
        """Adds what the settings ask of the model. Training and serving both call this."""
        system, messages = self.settings.system_prompt, list(messages)
        if system is None and has_gold and not self._raw:
            system = self.instruction or None
        request = ASK_FOR_THINKING if self.settings.reasoning_rewards and not self._raw else ""
        if messages[0]["role"] != "system" and (system or (request and system is None)):
            messages.insert(0, {"role": "system", "content": system or ""})
        if request:  # with no system message allowed, it follows the first question
            at = next((n for n, m in enumerate(messages) if m["role"] in ("system", "user")), 0)
            messages[at] = messages[at] | {"content": joined(messages[at]["content"], request)}
        return messages

    def completion_text(self, ids: Sequence[int]) -> str:
        """What rewards and logs see: no special tokens, as in TRL, except the thinking marks."""
        return self.decode([token for token in ids if token not in self._vocabulary.special])

    def decode(self, ids: Sequence[int]) -> str:
        return self._vocabulary.decode(ids[:-1] if len(ids) and ids[-1] in self.stop_ids else ids)

    def reply_ids(self, problem: Problem) -> tuple[int, ...]:
        """What supervised training teaches the model to write after `render(problem)`."""
        prompt = self.render(problem)
        reply = problem.reply or problem.gold
        if reply is None:
            raise InputError(f"{problem.origin} has no reply. Name it with --response-column.")
        closed = prompt.text.rstrip().endswith(END_THINK)
        thinking = problem.thinking if self.settings.thinks or prompt.opens_thinking else None
        if (written := _THOUGHT.fullmatch(reply)) and (thinking or closed or prompt.opens_thinking):
            thinking, reply = thinking or written[1], written[2]
        if ASK_FOR_BOX in prompt.text and reply == problem.gold and _BARE_ANSWER.fullmatch(reply):
            reply = f"\\boxed{{{reply.strip('$')}}}"
        if prompt.opens_thinking or (thinking and not closed):
            thought = _THOUGHT.sub(r"\1", thinking or "").strip()
            reply = f"{thought}\n{END_THINK}\n\n{reply}"
            reply = reply if prompt.opens_thinking else f"{THINK}\n{reply}"
        text, mark = self._vocabulary.shield(f" {reply}" if self._is_transcript else reply)
        stop = self._end_of_turn
        if stop is None or (self._raw and stop not in prompt.ids):
            stop = self._stops[0]
        return (*self._vocabulary.encode(text, mark), stop)

    def check(self, problems: Sequence[Problem]) -> None:
        """Refuses prompts that are rendered already, and conversations that the template does."""
        own = filter(self._vocabulary.control_pattern.search, self._template.openings())
        bos = re.escape(self.tokenizer.bos_token or "<s>")
        openings = [*_OPENINGS, *(re.escape(o) for o in own if o != self.tokenizer.bos_token)]
        rendered = re.compile(
            rf"\s*(?:{bos}|<s>|<bos>|<\|begin_of_text\|>)?\s*(?:{'|'.join(openings)})"
        )
        seen = set()
        for problem in problems:
            texts = _texts(problem)
            if not self._raw and (found := next(filter(None, map(rendered.match, texts)), None)):
                raise InputError(
                    f"{problem.origin or 'A prompt'} starts with {found[0].strip()!r}, so it has "
                    "been through a chat template already. Pass --chat-template none to use "
                    "prompts as they are, or give plain questions."
                )
            if (shape := _shape(problem)) not in seen or not "".join(texts).strip():
                seen.add(shape)
                self.render(problem)

    def lengths(self, problems: Sequence[Problem]) -> list[int]:
        lengths = [0] * len(problems)
        for start in range(0, len(problems), _BATCH):
            texts = {}
            for index, problem in enumerate(problems[start : start + _BATCH], start):
                with _naming(problem):
                    text, mark = self._text(self._messages(problem), None)
                if mark or problem.images:
                    lengths[index] = len(self.render(problem).ids)
                else:
                    texts[index] = text
            encoded = self._vocabulary.encode_all(list(texts.values())) if texts else []
            for index, ids in zip(texts, encoded, strict=True):
                lengths[index] = len(self._vocabulary.with_one_bos(ids))
        return lengths

    def too_long(self, problems: Sequence[Problem], limit: int) -> list[int]:
        """Indices of prompts over `limit`. A token is a byte or more, which clears most rows."""
        costs: dict[Any, tuple[int, int]] = {}
        doubtful = []
        for index, problem in enumerate(problems):
            if not problem.images and _is_text(problem):
                if (shape := _shape(problem)) not in costs:
                    costs[shape] = self._template_cost(problem)
                overhead, copies = costs[shape]
                if overhead + copies * sum(map(_most_bytes, _texts(problem))) <= limit:
                    continue
            doubtful.append(index)
        lengths = self.lengths([problems[index] for index in doubtful])
        return [index for index, length in zip(doubtful, lengths, strict=True) if length > limit]

    def content(self, parts: list[Message]) -> str | list[Message]:
        """What the template gets for a message that is a list of parts."""
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            raise InputError("A message has a part that is not text. For images, pass --vlm.")
        return "".join(part["text"] for part in parts)

    def expand(self, prompt: Prompt) -> Prompt:
        """Gives each of `prompt.images` its run of placeholders, where the template left one."""
        raise InputError("The prompt has an image. Pass --vlm, with a vision-language model.")

    def _prompt(
        self, messages: list[Message], tools: list[Any] | None, images: tuple[ImageSource, ...]
    ) -> Prompt:
        text, mark = self._text(messages, tools)
        ids = self._vocabulary.with_one_bos(self._vocabulary.encode(text, mark))
        if not ids:
            raise InputError("The prompt is empty. Give it some text.")
        text = text.replace(mark, "")
        prompt = Prompt(tuple(ids), text, text.rstrip().endswith(THINK), images)
        return self.expand(prompt) if images else prompt

    def _text(self, messages: list[Message], tools: list[Any] | None) -> tuple[str, str]:
        mark = ""
        if not self._raw:
            (messages, tools), mark = self._vocabulary.shield((messages, tools))
        text = self._filled(messages, tools)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError("The prompt has half of a surrogate pair. Remove it.") from None
        return text, mark

    def _filled(self, messages: list[Message], tools: list[Any] | None) -> str:
        return self._template.render(messages, tools)

    def _messages(self, problem: Problem) -> list[Message]:
        """The row's conversation, with what the settings ask of the model."""
        messages = [self._plain(message) for message in problem.messages]
        return self.instruct(messages, problem.gold is not None)

    def _plain(self, message: Message) -> Message:
        content = message.get("content") or ""
        return message | {
            "content": self.content(content) if isinstance(content, list) else content
        }

    def _template_cost(self, problem: Problem) -> tuple[int, int]:
        """Tokens around a conversation of this shape, and how often a message may be repeated."""
        roles, _ = _shape(problem)
        hollow = [{"role": role, "content": f"({n})"} for n, role in enumerate(roles)]
        prompt = self.render(replace(problem, prompt=hollow))
        copies = max(1, *(prompt.text.count(message["content"]) for message in hollow))
        return len(prompt.ids) + _SEAM_TOKENS * copies * len(roles), copies


def _own_template(folder: Path, tokenizer: Any) -> str | dict[str, str] | None:
    """A vision model's is its processor's. A base one's may take bare parts, and know no roles."""
    source = template.own_source(folder, tokenizer)
    if "vision_config" not in read_optional(folder, "config.json"):
        return source
    source = read_optional(folder, "chat_template.json").get("chat_template") or source
    return source if "role" in str(source) else None


def _configured_stops(folder: Path) -> list[int]:
    config = read_optional(folder, "config.json")
    sources = (config, config.get("text_config"), read_optional(folder, "generation_config.json"))
    found = [source.get("eos_token_id") for source in sources if source]
    found = [token for ids in found for token in (ids if isinstance(ids, list) else [ids])]
    return [token for token in found if isinstance(token, int) and token >= 0]


def _shape(problem: Problem) -> tuple[tuple[str, ...], tuple[bool, bool]]:
    prompt = problem.prompt
    roles = ("user",) if isinstance(prompt, str) else tuple([m["role"] for m in prompt])
    return roles, (problem.gold is None, not problem.images)


def _is_text(problem: Problem) -> bool:
    prompt = problem.prompt
    return isinstance(prompt, str) or all(
        len(message) == 2 and isinstance(message.get("content"), str) for message in prompt
    )


def _texts(problem: Problem) -> list[str]:
    if isinstance(problem.prompt, str):
        return [problem.prompt]
    return [m["content"] for m in problem.prompt if isinstance(m.get("content"), str)]


def _most_bytes(text: str) -> int:
    if text.isascii():
        return len(text)
    forms = (text, unicodedata.normalize("NFKD", text))  # a tokenizer may normalise first
    return max(len(form.encode(errors="surrogatepass")) for form in forms)


@contextmanager
def _naming(problem: Problem) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        named = not problem.origin or problem.origin in str(error)
        raise InputError(str(error) if named else f"{problem.origin}: {error}") from None
