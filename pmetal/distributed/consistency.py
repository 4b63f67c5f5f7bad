"""Checks that all ranks have the same inputs, without which their summed gradient is wrong."""

import hashlib
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import numpy as np

from pmetal.distributed.world import World
from pmetal.errors import InputError
from pmetal.models.tensors import Tensors


def check_same(world: World, own: Mapping[str, Any]) -> None:
    """Raises InputError on every rank if any value in `own` differs from rank 0's."""
    first, *others = world.gather(own)
    for rank, other in enumerate(others, 1):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise InputError(
                    f"The ranks differ in {name}: {first.get(name)} on rank 0, {other.get(name)} "
                    f"on rank {rank}. Give every machine the same files and flags."
                )


def digest_of_tensors(tensors: Tensors) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode() + np.asarray(tensors[name].astype(mx.float32)).tobytes())
    return digest.hexdigest()[:16]
