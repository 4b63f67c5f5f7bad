"""The data that crosses package borders, in the order in which a step makes it.

Problem -> Prompt -> Group -> ScoredGroup. Nothing here holds a tensor, so all of it can go to a
worker process, to another machine or into a checkpoint.
"""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Message = dict[str, Any]
ImageSource = Path | bytes  # a file, or an encoded picture
Metrics = dict[str, float | None]


@dataclass(frozen=True, slots=True)
class Problem:
    """A dataset's row. The policy sees `prompt` and `images`, and nothing else."""

    prompt: str | list[Message]  # in messages, a part {"type": "image"} marks each image's place
    gold: str | None = None
    origin: str = ""  # for messages: "train.jsonl line 12"
    columns: Mapping[str, Any] = field(default_factory=dict)  # the row as written, for rewards
    images: tuple[ImageSource, ...] = ()
    thinking: str | None = None  # with `reply`, what supervised training imitates
    reply: str | None = None
    system: str | None = None  # the system prompt of a row whose `prompt` is text
    tools: tuple[Message, ...] = ()  # that the prompt offers, in OpenAI's form

    @property
    def messages(self) -> list[Message]:
        """The prompt as a conversation."""
        if not isinstance(self.prompt, str):
            return self.prompt
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, {"role": "user", "content": self.prompt}]


@dataclass(frozen=True, slots=True)
class Prompt:
    """A problem as the model reads it."""

    ids: tuple[int, ...]
    text: str
    opens_thinking: bool = False  # the template ended inside a thinking block
    images: tuple[ImageSource, ...] = ()  # one for each run of placeholders in `ids`


@dataclass(frozen=True, slots=True)
class Turn:
    """Ids that the policy wrote, the stop token included, and all that it had read before."""

    context: tuple[int, ...]
    ids: tuple[int, ...]
    logprobs: tuple[float, ...]  # the sampler's: tempered, and before top-k and top-p


def mean(values: Iterable[float | None]) -> float | None:
    """Of the values that are not None."""
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    """How many ids two sequences begin with alike."""
    differences = (n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


@dataclass(frozen=True, slots=True)
class Completion:
    """One try at a problem: one turn for a dataset's row, any number for a task app's episode."""

    turns: tuple[Turn, ...]
    text: str  # decoded from the ids, without the stop token
    truncated: bool = False
    task_reward: float | None = None  # what a task app gave the episode
    task_failure: str | None = None  # or why it gave nothing
    transcript: tuple[Message, ...] = ()  # an episode's whole conversation, with tool results

    @property
    def ids(self) -> list[int]:
        return [token for turn in self.turns for token in turn.ids]

    @property
    def length(self) -> int:
        return sum(len(turn.ids) for turn in self.turns)


@dataclass(frozen=True, slots=True)
class Draw:
    """One turn of the shuffled problem stream. Its number keys the group's randomness."""

    number: int
    index: int  # of the problem


@dataclass(frozen=True, slots=True)
class Group:
    problem: Problem
    prompt: Prompt
    completions: tuple[Completion, ...]
    draw: Draw = Draw(0, 0)
    policy_version: int = 0  # steps finished when it was sampled

    @property
    def tokens(self) -> int:
        """As TRL counts them: the prompt once for each completion, and the completions."""
        return sum(len(self.prompt.ids) + completion.length for completion in self.completions)


@dataclass(frozen=True, slots=True)
class Score:
    total: float | None  # None leaves the completion out of its group's statistics and the loss
    terms: Mapping[str, float | None] = field(default_factory=dict)  # by reward, before weights
    failures: Mapping[str, str] = field(default_factory=dict)  # by reward: what went wrong
    extracted: str | None = None  # the answer that `accuracy` graded
    extra: Mapping[str, Any] = field(default_factory=dict)  # from a reward's `log_extra`
    task_total: float | None = None  # `total` without the length and format terms


@dataclass(frozen=True, slots=True)
class ScoredGroup:
    group: Group
    scores: tuple[Score, ...]
    seconds: float = 0.0  # spent in rewards
    metrics: Mapping[str, float] = field(default_factory=dict)  # from a reward's `log_metric`
