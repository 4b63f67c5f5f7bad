"""mlx-lm-lora, through `train_grpo`: its command line cannot turn top-k and top-p off.

Its `batch_size` is the prompts a step, and also sets how many rows it decodes and trains on at
once, so checkpointing is the only setting left to choose.
"""

import time
from pathlib import Path
from typing import Any

from benchmarks.trainers.job import (
    LORA_ALPHA,
    LORA_RANK,
    Job,
    Report,
    Step,
    checksum,
    mlx_report,
    serve,
    share_blas,
)


class Clock:
    """A training callback that ends a step at each report."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.completions = 0
        self.start = time.perf_counter()

    def reward(self, completions: list[str], **_: Any) -> list[float]:
        self.completions = len(completions)
        return checksum(completions)

    def on_train_loss_report(self, info: dict[str, Any]) -> None:
        now = time.perf_counter()
        tokens = info["trained_tokens"] - sum(step.tokens for step in self.steps)
        self.steps.append(Step(now - self.start, tokens, self.completions, info["train_kl"]))
        self.start = now


def train(job: Job) -> Report:
    import mlx.core as mx
    import numpy as np
    from mlx.optimizers import Adam
    from mlx_lm import load
    from mlx_lm_lora.trainer.grpo_trainer import GRPOTrainingArgs, train_grpo
    from mlx_lm_lora.utils import from_pretrained

    mx.random.seed(job.seed)
    np.random.seed(job.seed)
    lora = {"rank": LORA_RANK, "scale": LORA_ALPHA / LORA_RANK, "num_layers": -1}
    model, tokenizer, _ = from_pretrained(job.model, None, job.folder, lora)
    reference = load(job.model)[0].freeze() if job.beta else None
    mx.eval(model.parameters())
    rows = [(tokenizer.encode(text), [], text, "") for text in job.prompts]
    settings = GRPOTrainingArgs(
        batch_size=job.prompts_per_step,
        iters=job.steps,
        group_size=job.group_size,
        max_completion_length=job.max_tokens,
        beta=job.beta,
        epsilon=0.2,
        temperature=1.0,
        top_p=1.0,
        top_k=0,
        grad_checkpoint=job.lean,
        steps_per_report=1,
        steps_per_save=job.steps + 1,
        adapter_file=str(Path(job.folder, "adapters.safetensors")),
    )
    clock = Clock()
    train_grpo(
        model,
        reference,
        tokenizer,
        Adam(job.learning_rate),
        rows,
        reward_funcs=[clock.reward],
        args=settings,
        training_callback=clock,
        end_answer_token="",
    )
    return mlx_report(model, clock.steps)


if __name__ == "__main__":
    share_blas()
    serve(train)
