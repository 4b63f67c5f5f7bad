"""The engine's records: requests, and the sequences that are sampled for them."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from pmetal.records import Prompt, Turn

Finish = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0  # the least probability to sample, as a share of the likeliest token's


@dataclass(frozen=True)
class Request:
    """Asks for one completion of a prompt."""

    prompt: Prompt
    key: int  # the seed; a token's noise depends only on this and its position
    max_tokens: int
    sampling: SamplingParams = SamplingParams()
    cache_prefix: bool = False  # whether to add the finished sequence to the prefix cache


@dataclass(eq=False)
class Prefix:
    """A prompt that waiting or running sequences use. They all share one copy of its KV."""

    prompt: Prompt
    policy_version: int = 0  # when it was first asked for; its KV is never older than that
    seqs: int = 0  # how many sequences use it
    num_computed: int = 0  # how many of its tokens are prefilled

    @property
    def length(self) -> int:
        return len(self.prompt.ids)


@dataclass(eq=False)
class Sequence:
    """A request's state: the tokens sampled so far, their log-probs, and why it finished."""

    request: Request
    prefix: Prefix
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: Counter[int] = field(default_factory=Counter)  # tokens, by the policy that sampled
    finish: Finish | None = None

    @property
    def remaining(self) -> int:
        """The number of tokens that may still be sampled."""
        return self.request.max_tokens - len(self.ids)

    @property
    def turn(self) -> Turn:
        return Turn(self.request.prompt.ids, tuple(self.ids), tuple(self.logprobs))


@dataclass(frozen=True)
class DecodeInput:
    """A sequence's part of a decode pass: `count` tokens from index `start` of its completion."""

    seq: Sequence
    start: int
    count: int = 1
