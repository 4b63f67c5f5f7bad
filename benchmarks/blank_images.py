"""Shows the vision demo's adapter its held-out rows with every image white, where chance is 0.25.

`python -m benchmarks.blank_images RUN`
"""

import json
import tomllib
from pathlib import Path

import click
from PIL import Image

import pmetal

KEPT = ("model", "vlm", "max_image_size", "system_prompt", "max_completion_length", "temperature")


@click.command(help=__doc__)
@click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(run: Path) -> None:
    config = tomllib.loads((run / "config.toml").read_text())
    held_out = Path(config["eval_dataset"])
    rows = list(map(json.loads, held_out.read_text().splitlines()))
    for row in rows:
        with Image.open(held_out.parent / row["image"]) as image:
            row["image"] = Image.new("RGB", image.size, "white")
    settings = {name: config[name] for name in KEPT if name in config}
    click.echo(json.dumps(pmetal.evaluate(adapter=run, dataset=rows, **settings), indent=2))


if __name__ == "__main__":
    main()
