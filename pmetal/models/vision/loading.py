"""Loads a vision-language model as a policy."""

import json
import tempfile
from pathlib import Path

import mlx.nn as nn
from mlx_vlm.utils import load_model

from pmetal.config.sections import ModelSettings
from pmetal.errors import InputError
from pmetal.models.adapter import Adapter
from pmetal.models.config import Config, mlx_config, text_config
from pmetal.models.corrections import correct_model
from pmetal.models.files import read_config
from pmetal.models.layer_names import in_language_model
from pmetal.models.loading import LOAD_ERRORS, prepare_weights, warn_of_misreading
from pmetal.models.lora import LoRAState
from pmetal.models.policy import Policy
from pmetal.models.vision.packed import PackedQwenVLModel, PackedVisionModel
from pmetal.models.vision.processors import Processor, QwenProcessor


class VisionPolicy(Policy):
    def load_adapter(self, adapter: Adapter) -> None:
        """Refuses an adapter for the vision tower, whose outputs are cached."""
        if outside := [layer for layer in adapter.layers if not in_language_model(layer)]:
            raise InputError(
                f"The adapter changes {outside[0]}, but the vision tower stays frozen here. Merge "
                "it into its base model with the tool that made it, and give that as --model."
            )
        super().load_adapter(adapter)


def load_vision_policy(
    folder: Path, settings: ModelSettings, processor: Processor, quantise: bool = False
) -> Policy:
    """Loads the frozen model, with no adapter. `quantise` takes its language model to 4 bits."""
    written = read_config(folder)
    config = mlx_config(written, settings.model)
    try:
        model = _load_with_config(folder, config, settings.trust_remote_code)
    except LOAD_ERRORS as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"mlx-vlm cannot load {settings.model}: {reason} Use the model's original config.json, "
            "or download the files again if they are damaged."
        ) from None
    misread = [] if "rope_theta" in text_config(written) else ["rope_theta"]
    warn_of_misreading("mlx-vlm", settings.model, misread, correct_model(model, config))
    prepare_weights(model, settings.dtype, model.language_model if quantise else None)
    network = PackedQwenVLModel if isinstance(processor, QwenProcessor) else PackedVisionModel
    return VisionPolicy(network(model, LoRAState(), processor))


def _load_with_config(folder: Path, config: Config, trust_remote_code: bool) -> nn.Module:
    """mlx-vlm takes its config only from a folder, so it gets one with links to the other files."""
    with tempfile.TemporaryDirectory() as temporary:
        for file in folder.iterdir():
            if file.name != "config.json":
                Path(temporary, file.name).symlink_to(file.absolute())
        Path(temporary, "config.json").write_text(json.dumps(config))
        return load_model(Path(temporary), lazy=True, trust_remote_code=trust_remote_code)
