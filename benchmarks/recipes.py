"""Held-out reward before and after reinforcement learning, for configs in examples/.

NAME-warm.toml, if there is one, is run first with `pmetal train`, and "before" is measured
after it. Flags after `--` go to `pmetal grpo`. A run that was stopped goes on where it was.
"""

import json
import subprocess
import sys
from pathlib import Path

import click

ROOT = Path(__file__).parents[1]
RECIPES = ("classification", "extraction", "sql", "python")


def run(command: str, config: Path, folder: Path, *flags) -> dict:
    """Returns the run's summary. One that has finished is not run again."""
    summary = folder / "summary.json"
    if not (summary.is_file() and json.loads(summary.read_text())["ok"]):
        arguments = [command, "--config", config, "-o", folder, "--resume", *flags]
        python = [sys.executable, "-m", "pmetal"]
        subprocess.run([*python, *arguments], cwd=ROOT, check=True, stdout=sys.stderr)
    return json.loads(summary.read_text())


def run_recipe(
    name: str, seed: int, model: str | None, output: Path, flags: tuple[str, ...]
) -> dict:
    examples, folder = ROOT / "examples", output / f"{name}-seed-{seed}"
    shared = ("--seed", str(seed), *(("--model", model) if model else ()))
    warm_start, flags = None, (*shared, *flags)
    if (config := examples / f"{name}-warm.toml").is_file():
        warm_start = run("train", config, folder / "warm-start", *shared)
        flags += ("--adapter", str(folder / "warm-start"))
    summary = run("grpo", examples / f"{name}.toml", folder / "grpo", *flags)
    result = {"recipe": name, "seed": seed, "warm_start": warm_start, "grpo": summary}
    (folder / "result.json").write_text(json.dumps(result, indent=2) + "\n")
    return summary


@click.command(help=__doc__)
@click.option("--recipe", "names", multiple=True, default=RECIPES, show_default=True)
@click.option("--seed", "seeds", multiple=True, default=[42], show_default=True)
@click.option(
    "--output", default="output/recipes", show_default=True, type=click.Path(path_type=Path)
)
@click.option("--model", help="Default: the one that the recipe names.")
@click.argument("flags", nargs=-1)
def main(names, seeds, model, output, flags):
    print("| Recipe | Seed | Before | After | p | Seconds |\n|---|--:|--:|--:|--:|--:|")
    for name in names:
        for seed in seeds:
            summary = run_recipe(name, seed, model, output.absolute(), flags)
            held_out, compared = summary["held_out"], summary["held_out_comparison"]
            sides = (
                "{:.2f} [{:.2f}, {:.2f}]".format(held_out[side], *compared[f"interval_{side}"])
                for side in ("before", "after")
            )
            cells = [name, seed, *sides, f"{compared['p_value']:.2g}", f"{summary['wall_s']:.0f}"]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
