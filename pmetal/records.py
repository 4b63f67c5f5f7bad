"""The records that packages pass to one another, in the order in which a step makes them.

Problem -> Prompt -> Group -> ScoredGroup. No record holds a tensor, so each can be sent to a worker
process or another machine, or saved in a checkpoint. Checkpoints store the fields by name.
"""

import statistics
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

Message = dict[str, Any]
ImageSource = Path | bytes  # an image file's path, or its bytes
Metrics = dict[str, float | None]

ASK_FOR_LETTER = "Answer with the letter of the right option."  # ends a multiple-choice prompt


@dataclass(frozen=True, slots=True)
class Problem:
    """A dataset's row. The policy sees only `prompt`, `system`, `tools` and `images`.

    `prompt` keeps its white space as written. If its last message is the assistant's, that is a
    prefill, which the model continues.
    """

    prompt: str | list[Message]  # in messages, a part {"type": "image"} marks each image's place
    gold: str | None = None  # the reference answer that `accuracy` compares with
    origin: str = ""  # names the row in messages: "train.jsonl line 12"
    columns: Mapping[str, Any] = field(default_factory=dict)  # the row as written, for rewards
    images: tuple[ImageSource, ...] = ()
    thinking: str | None = None  # the reasoning that supervised training teaches before `reply`
    reply: str | None = None  # the text of the last reply that supervised training teaches
    system: str | None = None  # the system prompt of a row whose `prompt` is text
    tools: tuple[Message, ...] = ()  # the tools that the prompt offers, in OpenAI's form
    continuation: tuple[Message, ...] = ()  # the row's messages after `prompt`, ending in `reply`
    is_chat: bool = False  # supervised training also teaches the assistant's turns in `prompt`
    has_environment: bool = False  # the row's other columns set the problem too, through `reset`
    reference: Any = None  # what a reward with its own view of the row grades by, such as tests

    @property
    def messages(self) -> list[Message]:
        """The prompt as a conversation."""
        if not isinstance(self.prompt, str):
            return self.prompt
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, {"role": "user", "content": self.prompt}]


@dataclass(frozen=True, slots=True)
class Prompt:
    """A problem after the chat template and the tokenizer."""

    ids: tuple[int, ...]
    text: str
    opens_thinking: bool = False  # the prompt ends inside a thinking block
    images: tuple[ImageSource, ...] = ()  # one for each run of placeholders in `ids`


@dataclass(frozen=True, slots=True)
class Turn:
    """One assistant message: its token ids, with the stop token, and the context before them."""

    context: tuple[int, ...]
    ids: tuple[int, ...]
    logprobs: tuple[float, ...]  # from the sampler: after temperature, before top-k and top-p


def mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are not None, or None. Its sum cannot overflow."""
    known = [value for value in values if value is not None]
    return float(statistics.mean(known)) if known else None


def image_key(source: ImageSource) -> Hashable:
    """Stands for an image in a cache, which so keeps no client's bytes. Python hashes them once."""
    return (len(source), hash(source)) if isinstance(source, bytes) else source


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    """The length of the longest common prefix of two sequences."""
    differences = (n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


@dataclass(frozen=True, slots=True)
class ToolUse:
    """What an episode with tools adds to its completion."""

    prompt_messages: int  # how many of the transcript's messages are the prompt
    calls: int
    failures: int
    # By reward, the fields of the verdict that it gave in the environment's worker.
    verdicts: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Completion:
    """One attempt at a problem. An episode or a taught chat may have several turns."""

    turns: tuple[Turn, ...]
    text: str  # decoded from the ids, without the stop token
    truncated: bool = False
    task_reward: float | None = None  # the reward that a task app gave the episode
    task_failure: str | None = None  # why the episode has no reward
    transcript: tuple[Message, ...] = ()  # an episode's whole conversation, with tool results
    tool_use: ToolUse | None = None  # with --tools or --environment; `text` is then the last turn

    @property
    def ids_with_results(self) -> list[int]:
        """All the ids after the prompt, of an episode with tools."""
        first, last = self.turns[0], self.turns[-1]
        return [*last.context[len(first.context) :], *last.ids]

    @property
    def ids(self) -> list[int]:
        return [token for turn in self.turns for token in turn.ids]

    @property
    def length(self) -> int:
        return sum(len(turn.ids) for turn in self.turns)


@dataclass(frozen=True, slots=True)
class Draw:
    """One problem drawn from the shuffled dataset. `number` seeds the sampling of its group."""

    number: int  # how many draws came before this one
    index: int  # the problem's position in the dataset


@dataclass(frozen=True, slots=True)
class Group:
    """The completions that were sampled for one prompt."""

    problem: Problem
    prompt: Prompt
    completions: tuple[Completion, ...]
    draw: Draw = Draw(0, 0)
    policy_version: int = 0  # how many steps had finished when its first token was sampled
    # With partial rollouts, how many of its tokens each later policy version sampled.
    later_tokens: Mapping[int, int] = field(default_factory=dict)

    def stale_tokens(self, policy_version: int) -> int:
        """How many of its tokens an older policy than this one sampled."""
        if self.policy_version == policy_version:
            return 0
        sampled = sum(completion.length for completion in self.completions)
        return sampled - self.later_tokens.get(policy_version, 0)

    @property
    def tokens(self) -> int:
        """The number of tokens as TRL counts it: each completion with a copy of the prompt."""
        return sum(len(self.prompt.ids) + completion.length for completion in self.completions)


@dataclass(frozen=True, slots=True)
class Score:
    """The rewards of one completion."""

    total: float | None  # None leaves the completion out of its group's statistics and the loss
    terms: Mapping[str, float | None] = field(default_factory=dict)  # by reward, before weights
    failures: Mapping[str, str] = field(default_factory=dict)  # by reward: what went wrong
    extracted: str | None = None  # the answer that `accuracy` graded
    extra: Mapping[str, Any] = field(default_factory=dict)  # from a reward's `log_extra`
    task_total: float | None = None  # `total` without the length and format terms


@dataclass(frozen=True, slots=True)
class ScoredGroup:
    """A group, with a score for each of its completions."""

    group: Group
    scores: tuple[Score, ...]
    seconds: float = 0.0  # time spent computing the rewards
    metrics: Mapping[str, float] = field(default_factory=dict)  # from a reward's `log_metric`


class ProblemScore(NamedTuple):
    """How the policy did on one problem. Each value is a mean over the problem's samples."""

    problem: int  # tells the problems of one comparison apart
    score: float
    truncated: float = 0.0
    truncated_score: float = 0.0  # the part of `score` that the cut-off samples earned
