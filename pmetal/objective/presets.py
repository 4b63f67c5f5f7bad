"""The algorithms' presets. Each one is a set of values for the options of the shared loss."""

from dataclasses import dataclass
from typing import Literal

AlgorithmName = Literal["grpo", "dapo", "gspo", "dr-grpo", "cispo"]
RatioLevel = Literal["token", "sequence"]
Surrogate = Literal["clip", "cispo"]
Normaliser = Literal["sequence", "token", "constant"]


@dataclass(frozen=True)
class Algorithm:
    """The options in which algorithms differ. The defaults are GRPO's (arXiv 2402.03300).

    As in TRL, there is no KL term unless `beta` is set.
    """

    beta: float = 0.0
    epsilon: float = 0.2
    epsilon_high: float | None = None  # None means the same as `epsilon`
    ratio_level: RatioLevel = "token"
    surrogate: Surrogate = "clip"
    normaliser: Normaliser = "sequence"
    scale_rewards: bool = True
    updates_per_step: int = 1
    mask_truncated: bool = False
    dynamic_sampling: bool = False
    overlong_fraction: float = 0.0
    teacher_weight: float = 1.0  # counts only where there is a teacher

    @property
    def ratio_bounds(self) -> tuple[float, float]:
        high = self.epsilon if self.epsilon_high is None else self.epsilon_high
        return 1 - self.epsilon, 1 + high


PRESETS: dict[AlgorithmName, Algorithm] = {
    "grpo": Algorithm(),
    # arXiv 2503.14476
    "dapo": Algorithm(
        epsilon_high=0.28,
        normaliser="token",
        updates_per_step=4,
        dynamic_sampling=True,
        overlong_fraction=0.2,
    ),
    # arXiv 2507.18071
    "gspo": Algorithm(epsilon=3e-4, epsilon_high=4e-4, ratio_level="sequence", updates_per_step=4),
    # arXiv 2503.20783
    "dr-grpo": Algorithm(normaliser="constant", scale_rewards=False),
    # arXiv 2506.13585
    "cispo": Algorithm(epsilon_high=4.0, surrogate="cispo", normaliser="token", updates_per_step=4),
}
