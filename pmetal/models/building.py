"""Builds mlx-lm's model for a config, without weights."""

import copy

import mlx.nn as nn
from mlx_lm.utils import _get_classes

from pmetal.models.config import Config


def build_model(config: Config) -> nn.Module:
    """MLX is lazy, so this allocates nothing."""
    model, arguments = _get_classes(config)
    return model(arguments.from_dict(copy.deepcopy(config)))
