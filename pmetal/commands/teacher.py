"""Finds and loads the model that `--teacher` names."""

from dataclasses import dataclass
from pathlib import Path

from pmetal.commands.inheriting import find_record
from pmetal.commands.loading import ModelFiles
from pmetal.config.commands import GrpoSettings
from pmetal.config.sections import ModelSettings
from pmetal.errors import InputError
from pmetal.models import hub
from pmetal.models.adapter import Adapter
from pmetal.models.adapter_import import read_adapter
from pmetal.models.config import text_config
from pmetal.models.loading import load_policy
from pmetal.models.policy import Policy
from pmetal.models.record import TrainingRecord, check_base
from pmetal.models.vocabulary import load_tokenizer


@dataclass(frozen=True)
class TeacherFiles:
    """A teacher's config and any adapter. Its weights may not have been downloaded yet."""

    settings: ModelSettings
    folder: Path
    adapter: Adapter | None
    record: TrainingRecord | None  # of that adapter

    @property
    def quantise(self) -> bool:
        return bool(self.record and self.record.quantise)

    @classmethod
    def find(cls, settings: GrpoSettings, policy: ModelFiles) -> "TeacherFiles | None":
        """Refuses a teacher that would read the policy's token ids as other tokens."""
        if not (name := settings.teacher):
            return None
        record, trust = find_record(name), settings.trust_remote_code
        record = None if record and record.is_whole_model else record
        own = settings.section(ModelSettings, model=record.model if record else name)
        folder = hub.locate(own.model, weights=False, trust_remote_code=trust)
        is_alike = load_tokenizer(folder, trust).get_vocab() == policy.chat.tokenizer.get_vocab()
        if not is_alike or _output_size(folder) < _output_size(policy.folder):
            raise InputError(
                f"--teacher {name} has another vocabulary than {settings.model}. "
                "Choose a larger or better trained model of the same family."
            )
        return cls(own, folder, read_adapter(Path(name)) if record else None, record)

    def load(self, longest: int | None) -> Policy:
        folder = hub.locate(self.settings.model, trust_remote_code=self.settings.trust_remote_code)
        if self.record:
            check_base(self.record, folder)
        teacher = load_policy(folder, self.settings, self.quantise, longest)
        if self.adapter:
            teacher.load_adapter(self.adapter)
        return teacher


def _output_size(folder: Path) -> int:
    """The output layer may have more rows than the tokenizer has tokens, and can sample them."""
    return text_config(hub.read_config(folder)).get("vocab_size", 0)
