"""Builds the inference engine, with the KV cache and speculation that the settings ask for."""

from dataclasses import replace

from pmetal.config.commands import ModelCommandSettings
from pmetal.config.sections import EngineSettings, ModelSettings, PromptSettings
from pmetal.engine.engine import Engine
from pmetal.engine.fallback import FallbackRunner
from pmetal.engine.model_runner import ModelRunner
from pmetal.engine.scheduler import Budget
from pmetal.engine.speculative.draft_model import ModelDrafter
from pmetal.engine.speculative.ngram import NgramDrafter
from pmetal.engine.speculative.speculation import Drafter, Speculation
from pmetal.errors import InputError
from pmetal.models import hub
from pmetal.models.chat import Chat
from pmetal.models.loading import load_policy
from pmetal.models.packed import PackedModel
from pmetal.models.policy import Policy


def build_engine(
    policy: Policy,
    chat: Chat,
    command: ModelCommandSettings,
    budget: Budget,
    context_length: int | None = None,
) -> Engine:
    budget = replace(budget, max_model_len=policy.context or context_length or budget.max_model_len)
    settings = command.section(EngineSettings)
    if not isinstance(policy.network, PackedModel):  # loading has warned of this
        return Engine(FallbackRunner(policy.network), chat.stop_ids, budget)
    runner = ModelRunner(policy.network, settings.grpo_kv_bits, budget.prefix_cache_bytes)
    speculation = None
    if settings.speculative or settings.draft_model:
        drafter = _drafter(chat, command.section(ModelSettings), settings, budget)
        speculation = Speculation(drafter, settings.speculative_draft_tokens)
    return Engine(runner, chat.stop_ids, budget, speculation)


def check_draft_model(chat: Chat, model: ModelCommandSettings) -> None:
    """Refuses a draft model whose vocabulary is not the policy's. Loads no weights."""
    settings = model.section(EngineSettings)
    if not settings.draft_model:
        return
    trust = model.trust_remote_code
    folder = hub.locate(settings.draft_model, weights=False, trust_remote_code=trust)
    theirs = Chat.load(folder, PromptSettings(), trust).tokenizer.get_vocab()
    if theirs != chat.tokenizer.get_vocab():
        raise InputError(
            f"--draft-model {settings.draft_model} has another vocabulary than {model.model}. "
            "Choose a smaller model of the same family, or use --speculative alone."
        )


def _drafter(chat: Chat, model: ModelSettings, settings: EngineSettings, budget: Budget) -> Drafter:
    if not settings.draft_model:
        return NgramDrafter()
    folder = hub.locate(settings.draft_model, trust_remote_code=model.trust_remote_code)
    own = model.model_copy(update={"model": settings.draft_model})
    network = load_policy(folder, own, longest=1).network  # a poor draft changes only the speed
    if not isinstance(network, PackedModel):
        raise InputError(
            f"--draft-model {settings.draft_model} cannot roll back a rejected draft. Choose a "
            "model that takes the fast path, or use --speculative alone."
        )
    runner = ModelRunner(network, settings.grpo_kv_bits)
    return ModelDrafter(runner, len(chat.tokenizer), budget.prefill_tokens)
