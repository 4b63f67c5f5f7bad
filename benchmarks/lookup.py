"""Held-out reward on the lookup task: after the warm start, after RL, and with blanked results.

Chance is 1/8. Run it from the repository's root. If it is stopped, it goes on from its checkpoints.
"""

import functools
import json
import tempfile
from pathlib import Path

import click

import pmetal
from examples.lookup_tools import lookup
from pmetal.export.export import export_run


@functools.wraps(lookup)
def blanked(box: int):
    return ""


def without_results(run: Path, seed: int) -> dict:
    """Has the rows and the sampling noise of the run's own evaluations."""
    saved = run.with_name("blanked.json")
    if not saved.exists():
        with tempfile.TemporaryDirectory() as fused:  # `eval` would measure an adapter's base too
            export_run(run, "mlx", Path(fused))
            result = pmetal.evaluate(
                model=fused,
                dataset="datasets/lookup_test.jsonl",
                tools=blanked,
                reward="exact",
                num_generations=1,
                seed=seed,
            )
        saved.write_text(json.dumps(result["base"]))
    return json.loads(saved.read_text())


@click.command(help=__doc__)
@click.option("--seed", default=42, show_default=True)
@click.option(
    "--output",
    default="output/lookup-benchmark",
    show_default=True,
    type=click.Path(path_type=Path),
)
def main(seed: int, output: Path) -> None:
    warm, run = output / f"seed-{seed}/warm", output / f"seed-{seed}/rl"
    shared = {"seed": seed, "resume": True, "checkpoint_every": 2}
    pmetal.train(config="examples/lookup-warm.toml", output=warm, **shared)
    summary = pmetal.grpo(config="examples/lookup.toml", adapter=warm, output=run, **shared)
    figures = {name: summary[name] for name in ("held_out", "held_out_comparison")}
    click.echo(json.dumps(figures | {"blanked": without_results(run, seed)}, indent=2))


if __name__ == "__main__":
    main()
