"""What a trainer is asked to do, and what it reports. Peers' environments import this file."""

import json
import re
import runpy
import sys
import time
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
LORA_RANK = 16
LORA_ALPHA = 32
EVAL_EVERY = 5
ANSWER_TOKENS = 24
SYSTEM_PROMPT = (
    "You are a careful assistant who solves maths word problems. Think step by step, show each "
    "calculation, and only then give the final answer as a single number on its own line "
    "after ####."
)


@dataclass(frozen=True)
class Job:
    """GRPO at temperature 1, with one update a step and LoRA on every block's linear layers."""

    model: str  # a folder of float32 weights
    questions: list[str]  # each is used once
    prompts: list[str]  # the same in the chat template, which is what every model must read
    longest_prompt: int  # in tokens
    prompts_per_step: int
    group_size: int
    max_tokens: int
    beta: float
    lean: bool  # choose the trainer's leanest settings, in place of its fastest
    seed: int
    folder: str  # for whatever the trainer writes
    system_prompt: str = SYSTEM_PROMPT
    learning_rate: float = 1e-5
    # Only pmetal and TRL take these, which make the job one of learning.
    answers: list[str] | None = None  # to the questions, for `last_number` in place of `checksum`
    held_out: str | None = None  # a dataset, to measure on after every `EVAL_EVERY` steps

    @property
    def steps(self) -> int:
        return len(self.prompts) // self.prompts_per_step

    @property
    def rows(self) -> int:
        return self.prompts_per_step * self.group_size

    @property
    def reward(self) -> Callable[..., list[float]]:
        return last_number if self.answers else checksum

    def micro_batch(self, on_gpu: bool) -> int:
        """Rows a pass, for peers that can choose. They divide a step evenly."""
        # Both TRL and mlxrl were fastest on a CPU at about 700 tokens. The GPU's is an estimate.
        tokens = 3072 if on_gpu else 768
        fit = 1 if self.lean else max(1, tokens // (self.longest_prompt + self.max_tokens))
        return max(rows for rows in range(1, fit + 1) if self.rows % rows == 0)


@dataclass(frozen=True)
class Step:
    seconds: float
    tokens: int  # of completions: sampled, and trained on
    completions: int
    kl: float | None


@dataclass(frozen=True)
class Report:
    steps: list[Step]
    trainable: int  # parameters
    dtype: str
    gflops: float
    allocator_gb: float | None  # MLX's own peak, which covers buffers that a GPU holds


def checksum(completions: list[str], **_: Any) -> list[float]:
    """A reward that costs nothing and never ties, so that no trainer can skip a group."""
    return [zlib.crc32(text.encode()) / 2**32 for text in completions]


def last_number(
    completions: list[str], completion_ids: list[list[int]], solution: list[str], **_: Any
) -> list[float]:
    """One for a completion that ends before the limit, with the answer as its last number."""
    return [
        float(len(ids) < ANSWER_TOKENS and re.findall(r"\d+", text)[-1:] == [gold])
        for text, ids, gold in zip(completions, completion_ids, solution, strict=True)
    ]


def gflops(multiply: Callable[[], object], size: int) -> float:
    """The best rate of several products of square matrices."""
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        multiply()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds) / 1e9


def mlx_gflops(size: int = 2048) -> float:
    import mlx.core as mx

    matrix = mx.random.normal((size, size))
    rate = gflops(lambda: mx.eval(matrix @ matrix), size)
    mx.clear_cache()
    return rate


def share_blas() -> None:
    """Gives an MLX peer pmetal's OpenBLAS, without pmetal's own kernel. Call it before MLX."""
    if sys.platform == "linux":
        blas = runpy.run_path(str(ROOT / "pmetal" / "blas.py"))
        blas["load_wheel"](Path(__file__).with_name("openblas.c"))


def mlx_report(model: Any, steps: list[Step]) -> Report:
    import mlx.core as mx
    from mlx.utils import tree_flatten

    peak = mx.get_peak_memory() / 1e9
    trainable = sum(value.size for _, value in tree_flatten(model.trainable_parameters()))
    dtypes = {str(value.dtype).split(".")[-1] for _, value in tree_flatten(model.parameters())}
    return Report(steps, trainable, "+".join(sorted(dtypes)), mlx_gflops(), peak)


def serve(train: Callable[[Job], Report]) -> None:
    """A runner's main function: job.json in, report.json out."""
    job = Job(**json.loads(Path(sys.argv[1]).read_text()))
    Path(job.folder, "report.json").write_text(json.dumps(asdict(train(job))))
