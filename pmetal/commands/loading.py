"""Finds a command's model, and loads it. Every command that runs a model does so here."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pmetal.config.commands import ModelCommandSettings
from pmetal.config.sections import ModelSettings, PromptSettings, VisionSettings
from pmetal.memory.plan import MemoryPlan
from pmetal.models import hub, vision
from pmetal.models.adapter import Adapter
from pmetal.models.chat import ASK_FOR_BOX, Chat
from pmetal.models.loading import load_policy
from pmetal.models.policy import Policy
from pmetal.models.record import fingerprint
from pmetal.models.vocabulary import load_tokenizer
from pmetal.ops import registry

if TYPE_CHECKING:
    from pmetal.models.vision.processors import Processor


@dataclass(frozen=True)
class ModelFiles:
    """A model's config and tokenizer. Its weights may not have been downloaded yet."""

    settings: ModelSettings
    quantise: bool
    folder: Path
    chat: Chat
    processor: "Processor | None" = None  # of images, with --vlm

    @classmethod
    def find(cls, settings: ModelCommandSettings) -> "ModelFiles":
        own, prompt = settings.section(ModelSettings), settings.section(PromptSettings)
        images, trust = settings.section(VisionSettings), settings.trust_remote_code
        options: dict[str, Any] = {
            "instruction": ASK_FOR_BOX if getattr(settings, "dataset", None) else ""
        }
        if images.vlm:
            vision.require_extra()
        folder = hub.locate(own.model, weights=False, trust_remote_code=trust)
        if not images.vlm:
            return cls(own, settings.quantises, folder, Chat.load(folder, prompt, trust, **options))
        from pmetal.models.vision.chat import VisionChat
        from pmetal.models.vision.processors import load_processor

        processor = load_processor(folder, own.model, images.max_image_size)
        chat = VisionChat(folder, load_tokenizer(folder, trust), prompt, processor, **options)
        return cls(own, settings.quantises, folder, chat, processor)

    def load(self) -> Policy:
        folder = self._with_weights()
        if self.processor is None:
            return load_policy(folder, self.settings, self.quantise)
        from pmetal.models.vision.loading import load_vision_policy

        return load_vision_policy(folder, self.settings, self.processor, self.quantise)

    def fingerprint(self) -> str:
        return fingerprint(self._with_weights())

    def _with_weights(self) -> Path:
        return hub.locate(self.settings.model, trust_remote_code=self.settings.trust_remote_code)


def load_model(files: ModelFiles, plan: MemoryPlan, adapter: Adapter | None) -> Policy:
    """Applies the memory plan, checks the Metal kernels, and loads the weights and the adapter."""
    plan.enforce(wire=files.settings.wired_limit is not False)
    registry.check_kernels()
    policy = files.load()
    if adapter:
        policy.load_adapter(adapter)
    return policy
