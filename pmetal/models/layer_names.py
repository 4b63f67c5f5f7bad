"""Matches the paths that different libraries give to the same layer.

    model.language_model.layers.3.mlp.up_proj    in Qwen3.5's checkpoint
    language_model.model.layers.3.mlp.up_proj    in mlx-lm
    model.layers.3.mlp.up_proj                   in transformers, loaded for text alone

All agree from the block's number on, but for the names of stacked experts and LFM2-MoE's MLPs.
"""

import re
from collections.abc import Iterable

_BESIDE_THE_LANGUAGE_MODEL = re.compile(r"vision|visual|audio|connector|projector|\bmtp\b")
_STACKED = re.compile(r"\b(switch_mlp|experts\.switch_glu)\b")
_NUMBERED = re.compile(r"(feed_forward\.(?:experts\.(?:\d+\.)?)?)w([123])$")
_PROJECTIONS = {"1": "gate_proj", "2": "down_proj", "3": "up_proj"}


class LayerIndex:
    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = set(paths)
        self._by_ending: dict[str, list[str]] = {}
        for path in filter(in_language_model, self._paths):
            self._by_ending.setdefault(_key(path), []).append(path)

    def find(self, path: str) -> str | None:
        if path in self._paths:
            return path
        found = self._by_ending.get(_key(path), []) if in_language_model(path) else []
        return found[0] if len(found) == 1 else None


def in_language_model(path: str) -> bool:
    return not _BESIDE_THE_LANGUAGE_MODEL.search(path)


def ending(path: str) -> str:
    """Returns the part of a path that all libraries share, as `3.mlp.up_proj` or `lm_head`."""
    found = re.search(r"\.(\d+\..*)", path)
    return found[1] if found else path.rpartition(".")[2]


def expert_path(path: str, expert: int) -> str:
    """Returns one expert's path in a Hub checkpoint. MLX stacks a block's experts in one layer."""
    return experts_path(path).replace(".experts.", f".experts.{expert}.")


def experts_path(path: str) -> str:
    """Returns a path with transformers' name for the layer of all of a block's experts."""
    return _STACKED.sub("experts", path)


def _key(path: str) -> str:
    return _NUMBERED.sub(
        lambda found: found[1] + _PROJECTIONS[found[2]], experts_path(ending(path))
    )
