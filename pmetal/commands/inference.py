"""Loads the model of `pmetal chat` or `pmetal serve`, whose prompts are not known beforehand."""

from pmetal.commands.engine import check_draft_model
from pmetal.commands.loading import ModelFiles, load_model
from pmetal.commands.planning import describe_workload, fit_or_refuse
from pmetal.config.commands import InferenceSettings
from pmetal.memory.costs import BatchShape
from pmetal.memory.plan import MemoryPlan
from pmetal.models.adapter_import import read_adapter
from pmetal.models.policy import Policy


def load_for_inference(
    model: ModelFiles, settings: InferenceSettings, sequences: int
) -> tuple[Policy, MemoryPlan]:
    """Plans memory for up to this many sequences at the length limits, and loads the weights."""
    check_draft_model(model.chat, settings)
    adapter = read_adapter(settings.adapter) if settings.adapter else None
    lengths = model.chat.settings.max_seq_len, settings.max_completion_length
    batch = BatchShape(*lengths, group_size=1, groups=sequences)
    plan = fit_or_refuse(describe_workload(model.folder, settings, batch, adapter), settings)
    return load_model(model, plan, adapter), plan
