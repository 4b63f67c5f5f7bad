"""Writes a run's trained weights in the form that mlx-lm loads."""

from pathlib import Path

from mlx.utils import tree_flatten

from pmetal.checkpoints.folder import MODEL_FILE
from pmetal.models.adapter import Adapter, write_adapter
from pmetal.models.companions import write_companions, write_config
from pmetal.models.files import read_config
from pmetal.models.folder_checks import own_code
from pmetal.models.policy import Policy
from pmetal.models.record import TrainingRecord, write_record
from pmetal.models.tensors import Tensors, write_tensors


def write_result(
    policy: Policy,
    record: TrainingRecord,
    source: Path,
    folder: Path,
    weights: Tensors,
    *,
    trust_remote_code: bool = False,
) -> None:
    """Writes the adapter or, for a full run, a whole model with the files of the base, `source`."""
    folder.mkdir(parents=True, exist_ok=True)
    write_record(folder, record)
    if policy.lora_scale is not None:
        write_adapter(
            folder, Adapter(weights, policy.lora_scale), record.model, len(policy.network.blocks)
        )
        return
    # The weights stay in float32: rounding to bfloat16 would drop most of a small update.
    frozen = dict(tree_flatten(policy.model.parameters()))
    write_tensors(folder / MODEL_FILE, frozen | weights)
    # A model that needs its own code has loaded only because the user trusts that code.
    write_companions(folder, source, record, trust_remote_code or bool(own_code(source)))
    write_config(folder, read_config(source), "float32")
