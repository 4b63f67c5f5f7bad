"""Finds a command's model, and loads it. Every command that runs a model does so here."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pmetal.commands.inheriting import find_record
from pmetal.config.commands import ModelCommandSettings
from pmetal.config.sections import ModelSettings, PromptSettings, VisionSettings
from pmetal.errors import InputError
from pmetal.memory.plan import MemoryPlan
from pmetal.models import hub, vision
from pmetal.models.adapter import Adapter
from pmetal.models.chat import Chat
from pmetal.models.context import context_length
from pmetal.models.loading import load_policy
from pmetal.models.policy import Policy
from pmetal.models.record import TrainingRecord, check_base, fingerprint
from pmetal.models.vocabulary import load_tokenizer
from pmetal.ops import registry

if TYPE_CHECKING:
    from pmetal.models.vision.processors import Processor

logger = logging.getLogger(__name__)

# Takes the instruction that the model was trained under, or None, and returns the one to use.
Instruct = Callable[[str | None], str]


@dataclass(frozen=True)
class ModelFiles:
    """A model's config and tokenizer. Its weights may not have been downloaded yet."""

    settings: ModelSettings
    quantise: bool
    folder: Path
    chat: Chat
    context_length: int | None
    record: TrainingRecord | None  # of the adapter or model that the command starts from
    base_must_match: bool  # the record named the base model, and the user did not
    processor: "Processor | None"  # of images, with --vlm

    @classmethod
    def find(
        cls,
        settings: ModelCommandSettings,
        instruction: Instruct = lambda trained: trained or "",
        record: TrainingRecord | None = None,
    ) -> "ModelFiles":
        """`instruction` chooses what prompts ask of a reply. By default, that is as in training.

        `record` is that of a run that is being resumed.
        """
        own, images = settings.section(ModelSettings), settings.section(VisionSettings)
        if images.vlm:
            vision.require_extra()
        inherited = "model" not in settings.model_fields_set
        try:
            folder = hub.locate(own.model, weights=False, trust_remote_code=own.trust_remote_code)
        except InputError as error:
            if not inherited:
                raise
            raise InputError(
                f"{error} That is the adapter's base model. If it is elsewhere, give --model."
            ) from None
        prompt, context = settings.section(PromptSettings), context_length(hub.read_config(folder))
        if context and context <= prompt.max_seq_len:  # a prompt must leave room for a token
            prompt = settings.section(PromptSettings, max_seq_len=context - 1)
        record = record or next(filter(None, map(find_record, [*settings.adapters, folder])), None)
        options: dict[str, Any] = {
            "instruction": instruction(record.instruction if record else None)
        }
        if record:
            _warn_if_changed(record.instruction, options["instruction"], prompt)
            options |= {"saved_template": record.template, "today": record.date}

        processor = None
        if images.vlm:
            from pmetal.models.vision.chat import VisionChat
            from pmetal.models.vision.processors import load_processor

            processor = load_processor(folder, own.model, images.max_image_size)
            tokenizer = load_tokenizer(folder, own.trust_remote_code)
            chat: Chat = VisionChat(folder, tokenizer, prompt, processor, **options)
        else:
            chat = Chat.load(folder, prompt, own.trust_remote_code, **options)
        return cls(own, settings.quantises, folder, chat, context, record, inherited, processor)

    def load(self, longest: int | None = None) -> Policy:
        folder = self._with_weights()
        if self.record and self.base_must_match:
            check_base(self.record, folder)
        if self.processor is None:
            return load_policy(folder, self.settings, self.quantise, longest)
        from pmetal.models.vision.loading import load_vision_policy

        return load_vision_policy(folder, self.settings, self.processor, self.quantise)

    def fingerprint(self) -> str:
        return fingerprint(self._with_weights())

    def _with_weights(self) -> Path:
        return hub.locate(self.settings.model, trust_remote_code=self.settings.trust_remote_code)


def _warn_if_changed(trained: str, instruction: str, prompt: PromptSettings) -> None:
    if trained != instruction and prompt.system_prompt != "" and prompt.chat_template != "none":
        logger.warning(
            "The model was trained under %s, and its prompts now say %.100r. For one prompt "
            "throughout, give every command the same --reward, `pmetal train` included.",
            f"the instruction {trained!r:.100}" if trained else "no instruction",
            instruction,
        )


def load_model(files: ModelFiles, plan: MemoryPlan, adapter: Adapter | None) -> Policy:
    """Applies the memory plan, checks the Metal kernels, and loads the weights and the adapter."""
    plan.enforce(wire=files.settings.wired_limit is not False)
    registry.check_kernels()
    policy = files.load(plan.longest)
    if adapter:
        policy.load_adapter(adapter)
    return policy
