"""What is trained in each `--train-mode`: setting it up, and writing out the result."""

import json
import logging
from pathlib import Path

from mlx.utils import tree_flatten

from pmetal.checkpoints.folder import MODEL_FILE
from pmetal.config.commands import TrainingSettings
from pmetal.errors import InputError
from pmetal.files import write_atomically
from pmetal.models import hub
from pmetal.models.adapter import Adapter, write_adapter
from pmetal.models.files import companion_files
from pmetal.models.policy import Policy
from pmetal.models.tensors import Tensors, write_tensors

logger = logging.getLogger(__name__)


def make_trainable(policy: Policy, settings: TrainingSettings, start: Adapter | None) -> None:
    if settings.train_mode == "full":
        if any(hasattr(module, "bits") for module in policy.model.modules()):
            raise InputError(
                f"{settings.model} is quantised, and --train-mode full needs float weights. "
                "Use the float model, or --train-mode lora."
            )
        for part in policy.network.text_parts:
            part.unfreeze()
    elif start:
        policy.load_adapter(start)
        logger.info("Starting from an adapter of rank %d, whose shape is kept.", start.rank)
    else:
        policy.add_lora(settings.lora_r, settings.lora_alpha, settings.lora_targets, settings.seed)
    policy.network.lora_state.dropout = settings.lora_dropout


def write_result(policy: Policy, name: str, source: Path, folder: Path, weights: Tensors) -> None:
    """An adapter, or else a whole model like the one in `source`."""
    if policy.lora_scale is not None:
        write_adapter(folder, Adapter(weights, policy.lora_scale), name, len(policy.network.blocks))
        return
    folder.mkdir(parents=True, exist_ok=True)
    # In float32: rounding to bfloat16 would drop most of what small steps have learned.
    frozen = dict(tree_flatten(policy.model.parameters()))
    write_tensors(folder / MODEL_FILE, frozen | weights)
    for file in companion_files(source, with_code=True):
        write_atomically(folder / file.name, file.read_bytes())
    config = hub.read_config(source)
    config |= {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
    write_atomically(folder / "config.json", json.dumps(config, indent=2))
