"""The built-in rewards that read one completion, and need no gold answer."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pmetal.records import Completion, Group, Prompt
from pmetal.rewards.math.extraction import marked_answer
from pmetal.rewards.reward import Progress, Reward, Verdict
from pmetal.rewards.thinking import split_thinking

# A long run with no space is cut into pieces, so that loops show in any script.
_PIECE = re.compile(r"[A-Za-z]{1,16}|\d{1,4}|\S")
_WINDOW = 12
_ORDINARY_REPEATS = 0.2  # honest working restates equations and the question


@dataclass(frozen=True, slots=True)
class Rule(Reward):
    judge: Callable[[Completion, Prompt], float]

    async def score(self, group: Group, progress: Progress) -> Sequence[Verdict]:
        return [Verdict(self.judge(completion, group.prompt)) for completion in group.completions]


def form(completion: Completion, prompt: Prompt) -> float:
    """1 for one thinking block and then a marked answer, in four equal parts."""
    parts = split_thinking(completion.text, prompt.opens_thinking)
    thinks = parts.opened > 0 and bool(parts.thought.strip())
    closes = thinks and parts.reply is not None
    once = closes and parts.opened == parts.closed == 1 and not parts.before.strip()
    answers = marked_answer(parts.reply or "", completion.truncated) is not None
    return (thinks + closes + once + answers) / 4


def repetition(completion: Completion, prompt: Prompt) -> float:
    """From 0 for ordinary text down to -1, by the share of phrases that were said before."""
    pieces = _PIECE.findall(completion.text)
    phrases = [tuple(pieces[at : at + _WINDOW]) for at in range(len(pieces) - _WINDOW + 1)]
    repeated = 1 - len(set(phrases)) / len(phrases) if phrases else 0.0
    return min(0.0, (_ORDINARY_REPEATS - repeated) / (1 - _ORDINARY_REPEATS))


def overlong(limit: int, fraction: float) -> Rule:
    """DAPO's soft length penalty (arXiv 2503.14476, equation 13)."""
    ramp = limit * fraction

    def judge(completion: Completion, prompt: Prompt) -> float:
        length = max((len(turn.ids) for turn in completion.turns), default=0)
        return max(-1.0, min(0.0, (limit - length) / ramp - 1))

    return Rule(judge)


class TaskReward(Reward):
    """What a task app gave the episode."""

    async def score(self, group: Group, progress: Progress) -> Sequence[Verdict]:
        return [self._verdict(completion) for completion in group.completions]

    def _verdict(self, completion: Completion) -> Verdict:
        if completion.task_failure is not None:
            return Verdict(failure=completion.task_failure or "the app gave no reward")
        if not math.isfinite(completion.task_reward or 0):
            return Verdict(failure=f"the app's reward was {completion.task_reward}")
        return Verdict(completion.task_reward)
