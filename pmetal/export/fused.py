"""Writes a fused model as safetensors, one shard at a time."""

import math
import typing
from pathlib import Path

import mlx.core as mx

from pmetal.export import layout
from pmetal.export.fusing import read_fusion
from pmetal.models.adapter import Adapter
from pmetal.models.companions import write_config
from pmetal.models.tensors import write_tensors


def write_fused(
    folder: Path, source: Path, adapter: Adapter | None, dtype: str, *, for_hub: bool, qlora: bool
) -> float | None:
    """Writes the weights and config.json. Returns the share of the update that rounding kept."""
    fusion = read_fusion(source, adapter, for_hub=for_hub, qlora=qlora)
    stored = {name: _as_stored(name, tensor, dtype) for name, tensor in fusion.base.items()}
    shards, size = layout.plan_shards(stored), sum(tensor.nbytes for tensor in stored.values())
    del stored  # or each tensor would stay in memory once it had been read
    error = total = 0.0
    for file, names in shards.items():
        shard = {}
        for name in names:
            exact = fusion.base.pop(name)
            update = fusion.updates[name].product() if name in fusion.updates else None
            exact = exact if update is None else exact + update
            shard[name] = _as_stored(name, exact, dtype)
            if update is not None:
                error += typing.cast(float, mx.square(shard[name] - exact).sum().item())
                total += typing.cast(float, mx.square(update).sum().item())
            mx.eval(shard[name])
        write_tensors(folder / file, shard, "mlx" if fusion.is_mlx else "pt")
    layout.write_index(folder, shards, size)
    write_config(folder, fusion.config, dtype)
    if adapter is None:
        return None
    return max(0.0, 1 - math.sqrt(error / total)) if total else 1.0


def _as_stored(name: str, tensor: mx.array, dtype: str) -> mx.array:
    # A recurrent layer's decay rate is float32 in every checkpoint.
    keep = tensor.dtype != mx.float32 or name.endswith("A_log")
    return tensor if keep else tensor.astype(getattr(mx, dtype))
