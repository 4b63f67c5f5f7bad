"""Writes the trained weights in the form that mlx-lm loads."""

import json
from pathlib import Path

from mlx.utils import tree_flatten

from pmetal.checkpoints.folder import MODEL_FILE
from pmetal.files import write_atomically
from pmetal.models import hub
from pmetal.models.adapter import Adapter, write_adapter
from pmetal.models.files import companion_files
from pmetal.models.policy import Policy
from pmetal.models.record import TrainingRecord, write_record
from pmetal.models.tensors import Tensors, write_tensors


def write_result(
    policy: Policy, record: TrainingRecord, source: Path, folder: Path, weights: Tensors
) -> None:
    """An adapter, or else a whole model like the one in `source`."""
    folder.mkdir(parents=True, exist_ok=True)
    write_record(folder, record)
    if policy.lora_scale is not None:
        write_adapter(
            folder, Adapter(weights, policy.lora_scale), record.model, len(policy.network.blocks)
        )
        return
    # In float32: rounding to bfloat16 would drop most of what small steps have learned.
    frozen = dict(tree_flatten(policy.model.parameters()))
    write_tensors(folder / MODEL_FILE, frozen | weights)
    for file in companion_files(source, with_code=True):
        write_atomically(folder / file.name, file.read_bytes())
    config = hub.read_config(source)
    config |= {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
    write_atomically(folder / "config.json", json.dumps(config, indent=2))
