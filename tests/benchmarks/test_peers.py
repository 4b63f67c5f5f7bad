import json
import sys
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from benchmarks.trainers import launch
from benchmarks.trainers.job import Job, Report, Step
from benchmarks.trainers.results import check, combine, table
from benchmarks.trainers.weights import Weights, stage
from benchmarks.trainers.workloads import WORKLOADS, questions, render
from tests import tiny

JOB = Job("", ["a", "b"], ["a", "b"], 10, 1, 4, 6, beta=0.001, lean=False, seed=0, folder="")
WEIGHTS = Weights(None, total=250_000_000, blocks=10**8, head=10**7, lora=1000)
STEP = Step(seconds=2.0, tokens=24, completions=4, kl=1e-6)
REPORT = Report([STEP, STEP], trainable=1000, dtype="float32", gflops=10.0, allocator_gb=None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"trainable": 500}, "500 parameters"),
        ({"dtype": "bfloat16+float32"}, "bfloat16"),
        ({"steps": [STEP]}, "1 steps"),
        ({"steps": [STEP, replace(STEP, completions=2)]}, "completions"),
        ({"steps": [STEP, replace(STEP, tokens=25)]}, "token limit"),
        ({"steps": [STEP, replace(STEP, kl=0.0)]}, "reference"),
    ],
)
def test_a_trainer_that_did_other_work_gets_no_row(change, message):
    check(JOB, WEIGHTS, REPORT)
    with pytest.raises(RuntimeError, match=message):
        check(JOB, WEIGHTS, replace(REPORT, **change))


def test_the_table_has_medians_and_ratios():
    slow = replace(REPORT, steps=[replace(STEP, seconds=seconds) for seconds in (5, 6, 40)])
    results = [
        combine(name, [(report, 1.5)], WEIGHTS, prompt_tokens=10, reference=True)
        for name, report in [("pmetal", REPORT), ("trl", slow)]
    ]
    # 4 passes x 2 x (1e8 x 34 + 1e7 x 24) FLOP, at 10 GFLOP/s, take 2.91 s.
    row = "| trl | 6.0 | 5.0-40.0 | 3.00 | 2.06 | 24 | 1.50 | 0.50 |  | 10 |"
    assert table(results).splitlines()[-1] == row


def test_a_long_prompt_has_its_length_and_ends_with_its_question(tmp_path):
    file = tmp_path / "train.jsonl"
    rows = [{"question": f"What is {n} + 1?", "answer": f"#### {n + 1}"} for n in range(3)]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    weights = stage(tiny.checkpoint(dtype="bfloat16"), tmp_path / "model", random_qwen3=False)
    tokenizer = AutoTokenizer.from_pretrained(weights.folder)
    asked = questions(WORKLOADS["long-prompt"], 2, file, tokenizer)
    texts = [render(question, tokenizer) for question in asked]
    assert [len(tokenizer.encode(text)) for text in texts] == [1000, 1000]
    assert "What is 1 + 1?<|im_end|>" in texts[1]
    assert (weights.folder / "model.safetensors").stat().st_size > 4 * weights.total


def test_memory_counts_a_trainers_children(tmp_path):
    child = "import time; block = b'x' * 100_000_000; time.sleep(1)"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    assert 0.1 < launch.watch([sys.executable, "-c", parent], tmp_path / "log.txt") < 0.3
