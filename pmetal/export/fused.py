"""Writes a fused model as safetensors, one shard at a time."""

from pathlib import Path

import mlx.core as mx

from pmetal.export import layout
from pmetal.export.fusing import read_fusion
from pmetal.export.rounding import Rounding
from pmetal.models.adapter import Adapter
from pmetal.models.companions import write_config
from pmetal.models.tensors import write_tensors


def write_fused(
    folder: Path,
    source: Path,
    adapter: Adapter | None,
    dtype: str,
    rounding: Rounding,
    *,
    for_hub: bool,
    qlora: bool,
) -> None:
    """Writes the weights and config.json."""
    fusion = read_fusion(source, adapter, for_hub=for_hub, qlora=qlora)
    stored = {name: _as_stored(name, tensor, dtype) for name, tensor in fusion.base.items()}
    shards, size = layout.plan_shards(stored), sum(tensor.nbytes for tensor in stored.values())
    del stored  # or each tensor would stay in memory once it had been read
    for file, names in shards.items():
        shard = {}
        for name in names:
            exact = fusion.base.pop(name)
            update = fusion.updates[name].product() if name in fusion.updates else None
            exact = exact if update is None else exact + update
            shard[name] = _as_stored(name, exact, dtype)
            if rounding.counts(update):
                rounding.add(shard[name], exact, update)
            mx.eval(shard[name])
        write_tensors(folder / file, shard, "mlx" if fusion.is_mlx else "pt")
    layout.write_index(folder, shards, size)
    write_config(folder, fusion.config, dtype)


def _as_stored(name: str, tensor: mx.array, dtype: str) -> mx.array:
    # A recurrent layer's decay rate and a router's bias are float32 in every checkpoint.
    keep = tensor.dtype != mx.float32 or name.endswith(("A_log", "expert_bias"))
    return tensor if keep else tensor.astype(getattr(mx, dtype))
