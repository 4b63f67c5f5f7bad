"""The work that every trainer is given."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.trainers.job import SYSTEM_PROMPT


@dataclass(frozen=True)
class Workload:
    prompts_per_step: int
    group_size: int
    max_tokens: int = 64
    beta: float = 0.001
    steps: int = 3
    prompt_tokens: int | None = None  # worked examples lengthen each prompt to this
    memory: bool = False  # Qwen3-0.6B's shape at 4 layers, and each trainer's leanest settings

    def __str__(self) -> str:
        shape = f"{self.prompts_per_step} x {self.group_size} x {self.max_tokens} tokens"
        return f"{shape}, beta {self.beta:g}"


WORKLOADS = {
    "gsm8k": Workload(2, 8),
    "gsm8k-8x4": Workload(8, 4),
    "long-prompt": Workload(1, 8, prompt_tokens=1000),
    "gsm8k-1x8": Workload(1, 8),
    "gsm8k-10x8": Workload(10, 8),
    # At beta 0, so that no peer is charged for a second copy of the weights.
    "memory-8": Workload(1, 8, max_tokens=512, beta=0, steps=1, memory=True),
    "memory-32": Workload(1, 32, max_tokens=512, beta=0, steps=1, memory=True),
    # Shows in seconds that every trainer runs. Its figures mean little.
    "smoke": Workload(1, 4, max_tokens=6, steps=2),
}


def questions(workload: Workload, count: int, gsm8k: Path, tokenizer: Any) -> list[str]:
    with gsm8k.open(encoding="utf-8") as lines:
        rows = [
            {key: " ".join(text.split()) for key, text in json.loads(line).items()}
            for line in lines
        ]
    first = [row["question"] for row in itertools.islice(itertools.cycle(rows), count)]
    if not workload.prompt_tokens:
        return first
    examples = itertools.cycle(f"{row['question']}\n{row['answer']}\n" for row in rows[::-1])
    return [_lengthen(question, workload.prompt_tokens, examples, tokenizer) for question in first]


def render(question: str, tokenizer: Any, system_prompt: str = SYSTEM_PROMPT) -> str:
    messages = [{"role": "system", "content": system_prompt}, {"role": "user", "content": question}]
    return tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
    )


def _lengthen(question: str, length: int, examples: Iterator[str], tokenizer: Any) -> str:
    ending = f"\nQuestion: {question}"
    missing = length - len(tokenizer.encode(render("." + ending, tokenizer))) + 1
    ids: list[int] = []
    while len(ids) < missing:
        ids += tokenizer.encode(next(examples), add_special_tokens=False)
    return tokenizer.decode(ids[:missing]) + ending
