"""Trains a small random model under the memory plan, and measures what each run really took."""

import json
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any

import click
import psutil

TOLERANCE = 0.25
MOST_GROWTH = 0.02
MOST_UPDATE_GROWTH = 0.1

# Qwen3-0.6B's proportions at a quarter of its width, with fewer blocks and a smaller vocabulary.
SHAPE = {
    "num_hidden_layers": 8,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "vocab_size": 16384,
    "tie_word_embeddings": True,
}
# Prompt tokens, group size, completion tokens, and further settings.
CASES: list[tuple[int, int, int, dict[str, Any]]] = [
    (64, 4, 64, {}),
    (64, 16, 64, {}),
    (64, 4, 256, {}),
    (512, 8, 64, {}),
    (64, 16, 64, {"max_memory": 0.5}),
    (64, 4, 256, {"max_memory": 0.5}),
    (512, 8, 64, {"max_memory": 0.45}),
    (64, 2, 640, {"max_memory": 0.45}),
    (64, 16, 64, {"gradient_checkpointing": "on", "lora_dropout": 0.1}),
    (64, 4, 64, {"train_mode": "full", "max_steps": 2}),
    (32, 4, 32, {"train_mode": "full", "max_steps": 2, "updates_per_step": 2, "beta": 0.01}),
    (32, 4, 32, {"train_mode": "qlora"}),
]

# The published widths, with a few layers of each kind and a smaller vocabulary.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen3.5-4B": ("qwen3_5", {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}),
    "Gemma-4-E2B": (
        "gemma4_text",
        {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
        | {"vocab_size_per_layer_input": 16384},
    ),
    "SmolLM3-3B": ("smollm3", {"no_rope_layers": [1, 1, 1, 0], "layer_types": None}),
}
FAMILY_BATCH = 640, 8, 24  # the prompt is past Gemma 4's window


@click.command()
@click.option("--only", type=int, multiple=True, help="A case's number; repeatable.")
@click.option("--grid/--no-grid", default=True, help="Compare peaks with the plan.")
@click.option("--steps", default=500, show_default=True, help="Of the long run; 0 for none.")
@click.option("--groups", is_flag=True, help="Also compare updates of 8 and 32 completions.")
@click.option("--family", "families", type=click.Choice(list(FAMILIES)), multiple=True)
@click.option("--child", hidden=True)
def main(
    only: tuple[int, ...],
    grid: bool,
    steps: int,
    groups: bool,
    families: tuple[str, ...],
    child: str | None,
) -> None:
    """Exits 1 if a peak is over its budget or 25% from its plan, or if memory grows."""
    if child:
        print(json.dumps(_train(json.loads(child))))
        return
    from benchmarks.trainers.weights import QWEN3_4_LAYERS
    from tests.tiny import checkpoint

    passed = True
    with tempfile.TemporaryDirectory() as scratch:
        if grid:
            passed &= _grid(checkpoint("qwen3", **SHAPE), Path(scratch), only)
        if steps:
            passed &= _long_run(checkpoint("qwen3"), Path(scratch), steps)
        if groups:
            shape = {name: QWEN3_4_LAYERS[name] for name in SHAPE}
            passed &= _groups(checkpoint("qwen3", **shape), Path(scratch), 512)
        for name in families:
            passed &= _family(name, Path(scratch))
    sys.exit(not passed)


def _grid(model: Path, scratch: Path, only: tuple[int, ...]) -> bool:
    print("| | Prompt + group x length | Flags | Rows | Pass | Plan, MB | Resident | Arrays |")
    print("|---|---|---|---|---|---|---|---|")
    passed = True
    for number, (prompt, group, length, flags) in enumerate(CASES, start=1):
        if only and number not in only:
            continue
        try:
            result = _measure(model, scratch, prompt, group, length, {"max_steps": 1, **flags})
        except click.ClickException as error:  # the other cases are still worth their time
            click.echo(f"Case {number} failed: {error.message}", err=True)
            passed = False
            continue
        plan = result["plan"]
        planned = plan["peak_gb"] * 1e9
        arrays = planned - (plan["process_gb"] + plan["buffer_cache_gb"]) * 1e9
        ratios = result["resident"] / planned, result["arrays"] / arrays
        passed &= result["resident"] <= plan["budget_gb"] * 1e9
        passed &= all(abs(ratio - 1) <= TOLERANCE for ratio in ratios)
        spelled = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in flags.items())
        print(
            f"| {number} | {prompt} + {group} x {length} | {f'`{spelled}`' if flags else ''} "
            f"| {plan['rollout_rows']} | {plan['micro_batch_tokens']}"
            f"{', checkpointed' * plan['gradient_checkpointing']} | {planned / 1e6:.0f} "
            f"| {result['resident'] / 1e6:.0f} ({ratios[0]:.2f}) "
            f"| {result['arrays'] / 1e6:.0f} ({ratios[1]:.2f}) |",
            flush=True,
        )
    return passed


def _family(name: str, scratch: Path) -> bool:
    """Compares each phase's arrays with the plan's, without the weights and the training state."""
    from tests import real_configs
    from tests.tiny import checkpoint

    (family, cut), config = FAMILIES[name], real_configs.CONFIGS[name]
    sizes = config.get("text_config", config) | cut | {"num_hidden_layers": 4, "vocab_size": 16384}
    own = {key: x for key, x in sizes.items() if not re.search("model_type|dtype|token_id", key)}
    model, passed = checkpoint(family, **own), True
    print(f"\n| {name}, 4 layers | Plan, MB | Arrays |\n|---|--:|--:|")
    for mode in ("off", "on"):
        flags = {"max_steps": 1, "gradient_checkpointing": mode}
        result = _measure(model, scratch, *FAMILY_BATCH, flags)
        plan = {key: 1e9 * value for key, value in result["plan"].items()}
        phases = {f"Update, checkpointing {mode}": ("training_pass_gb", "update")}
        for title, (planned, measured) in (phases | {"Rollout": ("rollout_gb", "rollout")}).items():
            used = result[measured] - plan["weights_gb"]
            used -= plan["training_state_gb"] * (measured == "update")  # the first update makes it
            passed &= used <= plan[planned] * (1 + TOLERANCE)
            if mode == "on" or title != "Rollout":
                cells = f"{plan[planned] / 1e6:.0f} | {used / 1e6:.0f} ({used / plan[planned]:.2f})"
                print(f"| {title} | {cells} |", flush=True)
    return passed


def _long_run(model: Path, scratch: Path, steps: int) -> bool:
    flags = {"max_steps": steps, "prompts_per_step": 2, "beta": 0.01}
    trace = _measure(model, scratch, 32, 4, 8, flags)["trace"]
    fifth = len(trace) // 5
    print(f"\n| Median over {steps} steps, MB | Second fifth | Last fifth |\n|---|---|---|")
    passed = True
    for name, series in zip(("MLX's arrays", "Resident"), zip(*trace, strict=True), strict=True):
        early, late = map(statistics.median, (series[fifth : 2 * fifth], series[-fifth:]))
        print(f"| {name} | {early / 1e6:.2f} | {late / 1e6:.2f} |")
        passed &= late <= early * (1 + MOST_GROWTH)
    return passed


def _groups(model: Path, scratch: Path, length: int) -> bool:
    """A run uses the room that it is given, so both have one budget: the larger's least."""
    prompt, groups = 96, (8, 32)
    budget = _least_budget(model, scratch, prompt, max(groups), length)
    flags = {"max_steps": 1, "beta": 0, "max_memory": budget}
    print(f"\n| Completions, in {budget} GB | The update's arrays above the weights, MB |")
    print("|---|---|")
    peaks = []
    for group in groups:
        result = _measure(model, scratch, prompt, group, length, flags)
        peaks.append(result["update"] - result["plan"]["weights_gb"] * 1e9)
        print(f"| {group} x {length} | {peaks[-1] / 1e6:.1f} |", flush=True)
    return peaks[1] < peaks[0] * (1 + MOST_UPDATE_GROWTH)


def _least_budget(model: Path, scratch: Path, prompt: int, group: int, length: int) -> float:
    try:
        _measure(model, scratch, prompt, group, length, {"beta": 0, "max_memory": 0.001})
    except click.ClickException as refusal:
        if match := re.search(r"at least ([\d.]+) GB", refusal.message):
            return float(match[1])
        raise
    raise click.ClickException("A budget of 1 MB was not refused.")


def _measure(
    model: Path, scratch: Path, prompt: int, group: int, length: int, flags: dict[str, Any]
) -> dict[str, Any]:
    """In a fresh process. A random model seldom stops, so completions are as long as allowed."""
    rows = scratch / "rows.jsonl"
    lines = (json.dumps({"prompt": f"{n:02} ".ljust(prompt, "x")}) for n in range(16))
    rows.write_text("\n".join(lines))
    settings = {
        "model": str(model),
        "dataset": str(rows),
        "output": str(scratch / "run"),
        "overwrite": True,
        "chat_template": "none",
        "system_prompt": "",
        "prompts_per_step": 1,
        "num_generations": group,
        "max_completion_length": length,
        "reward": ["benchmarks.memory:checksum"],
    }
    command = [sys.executable, "-m", "benchmarks.memory", "--child", json.dumps(settings | flags)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise click.ClickException(done.stderr)
    return json.loads(done.stdout)


def checksum(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that never ties, so that every completion is trained on."""
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]


def _train(given: dict[str, Any]) -> dict[str, Any]:
    from unittest.mock import patch

    from pmetal.commands.grpo import run
    from pmetal.config.commands import GrpoSettings
    from pmetal.training.recorder import Recorder
    from pmetal.training.update import Updater

    # isort: split
    import mlx.core as mx

    trace, record, process = [], Recorder.record, psutil.Process()
    before_updates, of_updates, step = [], [], Updater.step

    def watched(*arguments: Any) -> None:
        record(*arguments)
        trace.append((mx.get_active_memory(), process.memory_info().rss))

    def isolated(*arguments: Any) -> Any:
        before_updates.append(mx.get_peak_memory())
        mx.reset_peak_memory()
        metrics = step(*arguments)
        of_updates.append(mx.get_peak_memory())
        return metrics

    with patch.object(Recorder, "record", watched), patch.object(Updater, "step", isolated):
        summary = run(GrpoSettings(**given))
    arrays = max(mx.get_peak_memory(), *before_updates)
    peaks = {"resident": peak_resident(), "arrays": arrays, "update": max(of_updates)}
    peaks["rollout"] = max(before_updates)
    return {"plan": summary["memory_plan"], "trace": trace, **peaks}


def peak_resident() -> int:
    """On Linux `ru_maxrss` starts from the parent's figure, and this one does not."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


if __name__ == "__main__":
    main()
