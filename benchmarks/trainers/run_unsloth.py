"""Unsloth's MLX trainer, through its classes: off a Mac, `unsloth` itself would choose PyTorch."""

import os
import time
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


def train(job: Job) -> Report:
    import mlx.core as mx
    import unsloth  # noqa: F401  (unsloth_zoo refuses to load without it)
    from transformers import TrainerCallback
    from unsloth_zoo.mlx.loader import FastMLXModel
    from unsloth_zoo.mlx.trainer import MLXGRPOConfig, MLXGRPOTrainer

    steps: list[Step] = []
    lengths: list[int] = []

    def reward(completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        lengths.extend(map(len, completion_ids))
        return checksum(completions)

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.perf_counter()

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "reward" in logs:
                now = time.perf_counter()
                steps.append(Step(now - self.start, sum(lengths), len(lengths), logs.get("kl")))
                self.start = now
                lengths.clear()

    longest = job.longest_prompt + job.max_tokens
    model, tokenizer = FastMLXModel.from_pretrained(
        job.model, max_seq_length=longest, dtype=mx.float32, load_in_4bit=False
    )
    model = FastMLXModel.get_peft_model(
        model, r=LORA_RANK, lora_alpha=LORA_ALPHA, use_gradient_checkpointing=job.lean
    )
    micro_batch = 1 if job.lean else job.group_size  # a whole group, so that it shares its prompt
    settings = MLXGRPOConfig(
        output_dir=job.folder,
        max_steps=job.steps,
        num_generations=job.group_size,
        max_seq_length=longest,
        max_completion_length=job.max_tokens,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=job.rows // micro_batch,
        gradient_checkpointing=job.lean,
        prefix_grouper=not job.lean,
        beta=job.beta,
        loss_type="grpo",
        learning_rate=job.learning_rate,
        lr_scheduler_type="constant",
        warmup_steps=0,
        shuffle_dataset=False,
        seed=job.seed,
    )
    rows = [{"prompt": text} for text in job.prompts]
    trainer = MLXGRPOTrainer(
        model, tokenizer, rows, args=settings, reward_funcs=[reward], callbacks=[Clock()]
    )
    trainer.train()
    return mlx_report(model, steps)


if __name__ == "__main__":
    os.environ |= {"UNSLOTH_DISABLE_STATISTICS": "1", "HF_HUB_OFFLINE": "1"}
    share_blas()
    serve(train)
