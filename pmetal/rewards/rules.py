"""The built-in rewards that need no gold answer: format, repetition, overlong and task."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pmetal.data.marks import final_marks
from pmetal.records import Completion, Group, Prompt
from pmetal.rewards.reward import Progress, Reward, Verdict
from pmetal.rewards.thinking import split_thinking

# Text without spaces is also cut into pieces, so that repetition is detected in any script.
_PIECE = re.compile(r"[A-Za-z]{1,16}|\d{1,4}|\S")
_WINDOW = 12  # the length of the n-grams that are compared, in pieces
_ORDINARY_REPEATS = 0.2  # this share is free, since good solutions restate equations


@dataclass(frozen=True, slots=True)
class Rule(Reward):
    """A reward that applies a plain function to each completion."""

    judge: Callable[[Completion, Prompt], float]

    async def score(self, group: Group, progress: Progress) -> Sequence[Verdict]:
        return [Verdict(self.judge(completion, group.prompt)) for completion in group.completions]


def form(completion: Completion, prompt: Prompt, needs_mark: bool = True) -> float:
    """The `format` reward, which is 1 for one thinking block followed by a marked answer.

    A quarter each is given for a non-empty block, for closing it, for its being the only block
    with nothing before it, and for the marked answer. Without `needs_mark`, any reply will do.
    """
    parts = split_thinking(completion.text, prompt.opens_thinking)
    thinks = parts.opened > 0 and bool(parts.thought.strip())
    closes = thinks and parts.reply is not None
    once = closes and parts.opened == parts.closed == 1 and not parts.before.strip()
    reply = parts.reply or ""
    answers = bool(final_marks(reply, completion.truncated) if needs_mark else reply.strip())
    return (thinks + closes + once + answers) / 4


def repetition(completion: Completion, prompt: Prompt) -> float:
    """The `repetition` reward, which falls from 0 to -1 as the share of repeated n-grams grows."""
    pieces = _PIECE.findall(completion.text)
    phrases = [tuple(pieces[at : at + _WINDOW]) for at in range(len(pieces) - _WINDOW + 1)]
    repeated = 1 - len(set(phrases)) / len(phrases) if phrases else 0.0
    return min(0.0, (_ORDINARY_REPEATS - repeated) / (1 - _ORDINARY_REPEATS))


def overlong(limit: int, fraction: float) -> Rule:
    """DAPO's soft length penalty (arXiv 2503.14476, equation 13)."""
    ramp = limit * fraction

    def judge(completion: Completion, prompt: Prompt) -> float:
        length = max((len(turn.ids) for turn in completion.turns), default=0)
        length = len(completion.ids_with_results) if completion.tool_use else length
        return max(-1.0, min(0.0, (limit - length) / ramp - 1))

    return Rule(judge)


class TaskReward(Reward):
    """Passes on the reward that the task app gave to each episode."""

    async def score(self, group: Group, progress: Progress) -> Sequence[Verdict]:
        return [self._verdict(completion) for completion in group.completions]

    def _verdict(self, completion: Completion) -> Verdict:
        if completion.task_failure is not None:
            return Verdict(failure=completion.task_failure or "the app gave no reward")
        if not math.isfinite(completion.task_reward or 0):
            return Verdict(failure=f"the app's reward was {completion.task_reward}")
        return Verdict(completion.task_reward)
