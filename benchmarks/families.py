"""Times a step of tiny Qwen3.5, Gemma 4 and LFM2 models, here and at an earlier commit."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from benchmarks.trainers.job import ROOT
from tests.tiny import checkpoint

AS_PUBLISHED = {"num_hidden_layers": 4, "full_attention_interval": 4}
AS_PUBLISHED |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
MODELS = {  # the tests' tiny checkpoints
    "Qwen3.5": ("qwen3_5", {}),
    "Qwen3.5, with the published heads and 3 recurrent blocks in 4": ("qwen3_5", AS_PUBLISHED),
    "Gemma 4": ("gemma4_text", {}),
    "LFM2": ("lfm2", {}),
}
PROMPT, LENGTH, STEPS = 64, 128, 4  # the first step, which warms up, is left out
TARGET = 3
REWARD = """
import zlib

def checksum(completion_ids, **_):
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]
"""


@click.command(help=__doc__)
@click.option("--commit", default="fbdc551", show_default=True)
def main(commit):
    print(f"| Model | `{commit}`, s | Now, s | Ratio |\n|---|--:|--:|--:|")
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        scratch, earlier = Path(folder), Path(folder, "earlier")
        earlier.mkdir()
        archive = subprocess.run(["git", "archive", commit], capture_output=True, check=True)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive.stdout, check=True)
        rows = (json.dumps({"prompt": f"{n:02} ".ljust(PROMPT, "x")}) for n in range(4 * STEPS))
        (scratch / "rows.jsonl").write_text("\n".join(rows))
        (scratch / "reward.py").write_text(REWARD)
        for name, (family, changes) in MODELS.items():
            model = checkpoint(family, **changes)
            before, now = (step_seconds(code, model, scratch) for code in (earlier, ROOT))
            ratios.append(before / now)
            print(f"| {name} | {before:.2f} | {now:.2f} | {ratios[-1]:.1f} |", flush=True)
    sys.exit(min(ratios) < TARGET)


def step_seconds(code, model, scratch):
    """The median step of 4 prompts and 8 completions each, with the pmetal in the folder `code`."""
    flags = f"""-d rows.jsonl -o run --overwrite --reward reward.py:checksum --chat-template none
        --max-completion-length {LENGTH} --max-steps {STEPS} --beta 0"""
    command = [sys.executable, "-m", "pmetal", "grpo", "-m", model, *flags.split()]
    environment = os.environ | {"PYTHONPATH": str(code)}
    subprocess.run(command, cwd=scratch, env=environment, check=True, stdout=sys.stderr)
    lines = map(json.loads, (scratch / "run/metrics.jsonl").read_text().splitlines())
    _, *seconds = (line["time/step_s"] for line in lines if line["event"] == "step")
    return statistics.median(seconds)


if __name__ == "__main__":
    main()
