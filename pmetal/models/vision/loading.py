"""From a vision model's folder to a policy."""

from pathlib import Path

from mlx_vlm.utils import load_model

from pmetal.config.sections import ModelSettings
from pmetal.errors import InputError
from pmetal.models import hub
from pmetal.models.adapter import Adapter
from pmetal.models.layer_names import in_language_model
from pmetal.models.loading import prepare_weights
from pmetal.models.lora import LoRAState
from pmetal.models.policy import Policy
from pmetal.models.vision.packed import PackedQwenVLModel, PackedVisionModel
from pmetal.models.vision.processors import Processor, QwenProcessor


class VisionPolicy(Policy):
    def load_adapter(self, adapter: Adapter) -> None:
        """Cached features are right only while the tower never changes."""
        if outside := [layer for layer in adapter.layers if not in_language_model(layer)]:
            raise InputError(
                f"The adapter changes {outside[0]}, but the vision tower stays frozen here. Merge "
                "it into its base model with the tool that made it, and give that as --model."
            )
        super().load_adapter(adapter)


def load_vision_policy(
    folder: Path, settings: ModelSettings, processor: Processor, quantise: bool = False
) -> Policy:
    """The frozen model, with no adapter. `quantise` takes its language model to 4 bits."""
    try:
        model = load_model(folder, lazy=True, trust_remote_code=settings.trust_remote_code)
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError, OSError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"mlx-vlm cannot load {settings.model}: {reason} Use the model's original config.json, "
            "or download the files again if they are damaged."
        ) from None
    config = hub.read_config(folder)
    rotary = (config.get("text_config") or config).get("rope_parameters") or {}
    if (theta := rotary.get("rope_theta")) not in (None, model.config.text_config.rope_theta):
        raise InputError(
            f"mlx-vlm does not read rope_parameters in the config.json of {settings.model}. "
            f'Add "rope_theta": {theta} beside it.'
        )
    prepare_weights(model, settings.dtype, model.language_model if quantise else None)
    network = PackedQwenVLModel if isinstance(processor, QwenProcessor) else PackedVisionModel
    return VisionPolicy(network(model, LoRAState(), processor))
