"""TRL's GRPOTrainer with PEFT, on the device that PyTorch finds.

Four defaults that slow it on a CPU are changed: bfloat16 autocast, activation checkpointing,
padding to a multiple of 128, and micro-batches of 8 rows.
"""

import time
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.trainers.job import (
    EVAL_EVERY,
    LORA_ALPHA,
    LORA_RANK,
    Job,
    Report,
    Step,
    gflops,
    serve,
)


class Clock(TrainerCallback):
    """Ends a step at each line that the trainer logs."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.steps: list[Step] = []
        self.lengths: list[int] = []
        self.start = 0.0

    def reward(self, completion_ids: list[list[int]], **columns: Any) -> list[float]:
        self.lengths = [len(ids) for ids in completion_ids]
        return self.job.reward(completion_ids=completion_ids, **columns)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "reward" in logs:
            seconds = time.perf_counter() - self.start
            self.steps.append(Step(seconds, sum(self.lengths), len(self.lengths), logs.get("kl")))


def torch_gflops(device: torch.device, size: int = 2048) -> float:
    matrix = torch.randn(size, size, device=device)
    return gflops(lambda: (matrix @ matrix)[0, 0].item(), size)


def train(job: Job) -> Report:
    on_gpu = torch.backends.mps.is_available() or torch.cuda.is_available()
    micro_batch = job.micro_batch(on_gpu)
    settings = GRPOConfig(
        output_dir=job.folder,
        model_init_kwargs={"dtype": "float32"},
        max_steps=job.steps,
        num_generations=job.group_size,
        max_completion_length=job.max_tokens,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=job.rows // micro_batch,
        beta=job.beta,
        loss_type="grpo",
        learning_rate=job.learning_rate,
        lr_scheduler_type="constant",
        seed=job.seed,
        bf16=False,
        activation_checkpointing=job.lean,
        pad_to_multiple_of=None,
        logging_steps=1,
        save_strategy="steps" if job.held_out else "no",  # after the step's clock has stopped
        save_steps=EVAL_EVERY,
        save_only_model=True,
        report_to="none",
    )
    clock = Clock(job)
    columns = {"prompt": job.prompts} | ({"solution": job.answers} if job.answers else {})
    trainer = GRPOTrainer(
        job.model,
        reward_funcs=clock.reward,
        args=settings,
        train_dataset=Dataset.from_dict(columns),
        peft_config=LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear"),
        callbacks=[clock],
    )
    trainer.train()
    parameters = list(trainer.model.parameters())
    return Report(
        clock.steps,
        sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
        "+".join(sorted({str(parameter.dtype).split(".")[-1] for parameter in parameters})),
        torch_gflops(trainer.accelerator.device),
        allocator_gb=None,
    )


if __name__ == "__main__":
    serve(train)
