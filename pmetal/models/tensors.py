"""Writes safetensors files."""

from pathlib import Path

import mlx.core as mx

from pmetal.files import open_atomically

Tensors = dict[str, mx.array]


def write_tensors(path: Path, tensors: Tensors, format: str = "mlx") -> None:
    """Writes atomically, through a Python file, so that a full disk raises an `OSError`."""
    with open_atomically(path) as file:
        mx.save_safetensors(file, dict(sorted(tensors.items())), {"format": format})
