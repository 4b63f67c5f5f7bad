"""Renames and rearranges mlx-lm's tensors, and an adapter's factors, as llama.cpp expects them."""

import re
from dataclasses import replace

import mlx.core as mx
from gguf import get_tensor_name_map

from pmetal.export.fusing import Fusion, Update
from pmetal.export.gguf import refusal
from pmetal.export.gguf.architectures import Architecture
from pmetal.models.config import Config, text_config

# From mlx-lm's names to those that the gguf package knows.
_RENAMED = {
    r"^language_model\.": "",
    r"(mlp\.switch_mlp|experts\.switch_glu)\.": "mlp.experts.",
    r"dt_bias$": "dt_proj.bias",
    r"layer_scalar$": "layer_scalar.weight",
    r"router\.scale$": "router.proj.scale",
    r"router\.per_expert_scale$": "mlp.experts.down_proj.scale",
}


def to_gguf_layout(fusion: Fusion, architecture: Architecture) -> Fusion:
    """`fusion` is a result of `read_as_loaded`. The result's tensors are still lazy."""
    fusion, text = _with_joined_experts(fusion), text_config(fusion.config)
    names = get_tensor_name_map(architecture.id, text["num_hidden_layers"])
    base, updates = {}, {}
    for name, tensor in fusion.base.items():
        known = name
        for pattern, replacement in _RENAMED.items():
            known = re.sub(pattern, replacement, known)
        if (new := names.get_name(known, try_suffixes=(".weight", ".bias", ".scale"))) is None:
            raise refusal(f"llama.cpp has no place for the tensor {name}")
        if name.endswith("norm.weight") and architecture.offset_norms:
            tensor = tensor + 1
        elif name.endswith("A_log"):
            tensor = -mx.exp(tensor)
        elif name.endswith("conv1d.weight"):
            tensor = tensor.squeeze(-1)

        update = fusion.updates.get(name)
        if (rows := _row_order(name, len(tensor), architecture, text)) is not None:
            tensor, update = tensor[rows], update and Update(update.down, update.up[rows])
        if name.endswith("linear_attn.out_proj.weight"):
            columns = _value_head_order(tensor.shape[1], text)
            tensor = tensor[:, columns]
            update = update and Update(update.down[:, columns], update.up)
        base[new] = tensor
        if update:
            updates[new] = update
    return replace(fusion, base=base, updates=updates)


def _with_joined_experts(fusion: Fusion) -> Fusion:
    """Gemma 4's experts have one tensor for gate and up, whose update has both their ranks."""
    base, updates = dict(fusion.base), dict(fusion.updates)
    for gate in (name for name in fusion.base if name.endswith("switch_glu.gate_proj.weight")):
        up, joined = (gate.replace("gate_proj", other) for other in ("up_proj", "gate_up_proj"))
        rows, halves = base[gate].shape[1], []
        base[joined] = mx.concatenate([base.pop(gate), base.pop(up)], axis=1)
        for name, padding in ((gate, (0, rows)), (up, (rows, 0))):
            if own := updates.pop(name, None):
                halves.append(Update(own.down, mx.pad(own.up, [(0, 0), padding, (0, 0)])))
        if halves:
            downs, ups = [half.down for half in halves], [half.up for half in halves]
            updates[joined] = Update(mx.concatenate(downs, axis=1), mx.concatenate(ups, axis=2))
    return replace(fusion, base=base, updates=updates)


def _row_order(name: str, rows: int, architecture: Architecture, text: Config) -> mx.array | None:
    """The order in which llama.cpp wants a tensor's rows. None if it is mlx-lm's."""
    if architecture.rotates_neighbours and re.search(r"self_attn\.[qk]_proj", name):
        return mx.arange(rows).reshape(-1, 2, text["head_dim"] // 2).swapaxes(1, 2).flatten()
    if re.search(r"linear_attn\.(in_proj_[zab]\b|A_log|dt_bias)", name):
        return _value_head_order(rows, text)
    if re.search(r"linear_attn\.(in_proj_qkv|conv1d)", name):
        start = 2 * text["linear_num_key_heads"] * text["linear_key_head_dim"]  # of the values
        return mx.concatenate([mx.arange(start), start + _value_head_order(rows - start, text)])
    return None


def _value_head_order(size: int, text: Config) -> mx.array:
    """Qwen3.5 keeps a key head's value heads together. llama.cpp cycles through the key heads."""
    keys, values = text["linear_num_key_heads"], text["linear_num_value_heads"]
    return mx.arange(size).reshape(keys, values // keys, -1).swapaxes(0, 1).flatten()
