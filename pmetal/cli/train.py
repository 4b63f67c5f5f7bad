"""`pmetal train`"""

from pmetal.cli.options import settings_command
from pmetal.cli.training import run_and_print
from pmetal.config.commands import TrainSettings


@settings_command(TrainSettings)
def train(settings: TrainSettings, as_json: bool) -> None:
    """Fine-tune on worked solutions or chats (SFT). The sampling flags apply to --eval-dataset."""
    run_and_print(settings, as_json)
