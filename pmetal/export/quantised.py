"""Writes a fused model in MLX's quantised format, one shard at a time."""

from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from pmetal.export import layout
from pmetal.export.loaded import read_as_loaded
from pmetal.export.rounding import Rounding
from pmetal.models.adapter import Adapter
from pmetal.models.companions import write_config
from pmetal.models.tensors import Tensors, write_tensors

GROUP_SIZE = 64


def write_quantised(
    folder: Path,
    source: Path,
    adapter: Adapter | None,
    dtype: str,
    bits: int,
    rounding: Rounding,
    *,
    qlora: bool,
) -> None:
    """Writes the weights and config.json.

    `dtype` is the type of the scales, and of the tensors that are not quantised.
    """
    model, fusion = read_as_loaded(source, adapter, qlora=qlora)
    usual = {"group_size": GROUP_SIZE, "bits": bits, "mode": "affine"}
    schemes = _schemes(model, usual)
    castable = getattr(model, "cast_predicate", None) or (lambda name: True)

    def stored(name: str, exact: mx.array) -> Tensors:
        if exact.dtype == mx.float32 and castable(name):
            exact = exact.astype(getattr(mx, dtype))
        if name not in schemes:
            return {name: exact}
        names = (name.removesuffix("weight") + part for part in ("weight", "scales", "biases"))
        return dict(zip(names, mx.quantize(exact, **schemes[name]), strict=True))

    planned = {
        n: t for name, tensor in fusion.base.items() for n, t in stored(name, tensor).items()
    }
    shards, size = layout.plan_shards(planned), sum(tensor.nbytes for tensor in planned.values())
    del planned  # or each tensor would stay in memory once it had been read
    ready = Tensors()
    unread = sorted(fusion.base, reverse=True)
    for file, names in shards.items():
        while not ready.keys() >= set(names):
            name = unread.pop()
            exact = fusion.base.pop(name)
            update = fusion.updates[name].product() if name in fusion.updates else None
            exact = exact if update is None else exact + update
            parts = stored(name, exact)
            if rounding.counts(update):
                rounding.add(_restored(parts, schemes.get(name)), exact, update)
            mx.eval(parts)
            ready |= parts
        write_tensors(folder / file, {name: ready.pop(name) for name in names})
    layout.write_index(folder, shards, size)

    own = {n.removesuffix(".weight"): scheme for n, scheme in schemes.items() if scheme != usual}
    # A program that finds these keys looks for the encoders' weights.
    config = {k: v for k, v in fusion.config.items() if k not in ("vision_config", "audio_config")}
    write_config(folder, config | {"quantization": usual | own}, dtype)


def _schemes(model: nn.Module, usual: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """How mlx-lm would quantise each weight. Some families keep their routers in 8 bits."""
    choose = getattr(model, "quant_predicate", None) or (lambda path, module: True)
    choices = {
        f"{path}.weight": choose(path, module)
        for path, module in model.named_modules()
        if hasattr(module, "to_quantized") and module.weight.shape[-1] % GROUP_SIZE == 0
    }
    return {name: usual if own is True else usual | own for name, own in choices.items() if own}


def _restored(parts: Tensors, scheme: dict[str, Any] | None) -> mx.array:
    weight, *others = parts.values()
    if scheme is None:
        return weight
    scales, biases = (part.astype(mx.float32) for part in others)
    return mx.dequantize(weight, scales, biases, **scheme)
