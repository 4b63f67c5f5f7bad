"""Ranks that differ in what they train would add up gradients that mean nothing."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import mlx.core as mx
import numpy as np

from pmetal import __version__
from pmetal.config.commands import TrainingSettings
from pmetal.config.resolve import MAY_BE_PATHS, to_plain
from pmetal.config.sections import flag
from pmetal.distributed.world import World
from pmetal.errors import InputError
from pmetal.models.tensors import Tensors
from pmetal.records import Problem

_EACH_ITS_OWN = {
    *("max_memory", "gradient_checkpointing", "require_fused_logp", "report_to"),
    *("task_url", "callback_host", "callback_url", "max_concurrent_rollouts"),
    *("model", "dataset", "eval_dataset", "adapter"),  # compared by content, wherever they lie
}


def check_same_settings(world: World, settings: TrainingSettings) -> None:
    def bare(value: Any) -> Any:
        return [*map(bare, value)] if isinstance(value, list) else PurePath(value).name

    own = {"pmetal's version": __version__, "the command": settings.command}
    for name, value in to_plain(settings).items():
        if name not in _EACH_ITS_OWN:
            own[flag(name)] = bare(value) if name in MAY_BE_PATHS else value
    check_same(world, own | {flag(n): getattr(settings, n) for n in ("resume", "dry_run")})


def check_same(world: World, own: Mapping[str, Any]) -> None:
    first, *others = world.gather(own)
    for rank, other in enumerate(others, 1):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise InputError(
                    f"The ranks differ in {name}: {first.get(name)} on rank 0, {other.get(name)} "
                    f"on rank {rank}. Give every machine the same files and flags."
                )


def digest_of_rows(problems: Sequence[Problem]) -> str:
    rows = [(problem.prompt, problem.gold) for problem in problems]
    return hashlib.sha256(ascii(rows).encode()).hexdigest()[:16]


def digest_of_tensors(tensors: Tensors) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode() + np.asarray(tensors[name].astype(mx.float32)).tobytes())
    return digest.hexdigest()[:16]
