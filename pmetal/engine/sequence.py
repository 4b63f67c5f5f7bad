"""What the engine is asked for, and what it has written so far."""

from dataclasses import dataclass, field
from typing import Literal

from pmetal.records import Prompt, Turn

Finish = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int = 0
    top_p: float = 1.0


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    key: int  # with a token's position, all of that token's randomness
    max_tokens: int
    sampling: SamplingParams = SamplingParams()
    cache_prefix: bool = False  # a later prompt is likely to go on from this completion


@dataclass(eq=False)
class Prefix:
    """A prompt, for as long as any seq needs it. All those seqs share its one KV."""

    prompt: Prompt
    seqs: int = 0  # waiting or live
    filled: int = 0  # tokens prefilled

    @property
    def length(self) -> int:
        return len(self.prompt.ids)


@dataclass(eq=False)
class Sequence:
    request: Request
    prefix: Prefix
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish: Finish | None = None

    @property
    def room(self) -> int:
        return self.request.max_tokens - len(self.ids)

    @property
    def turn(self) -> Turn:
        return Turn(self.request.prompt.ids, tuple(self.ids), tuple(self.logprobs))


@dataclass(frozen=True)
class Feed:
    """`count` tokens for a decode pass to read, from position `start` of the seq's completion."""

    seq: Sequence
    start: int
    count: int = 1
