"""`--reward-model`, as the trainer's process sees it. `classifier.py` runs it."""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pmetal.config.sections import RewardSettings
from pmetal.errors import InputError
from pmetal.models.families import FAMILIES, family_of
from pmetal.records import Group, Problem
from pmetal.rewards.reward import Progress, Reward, Verdict
from pmetal.rewards.worker import CallError, Worker

BATCH_TOKENS = 16384  # a larger group takes several passes, so that the memory plan holds
_FIELDS = {"prompt", "completion"}
_CLASSES = {
    name: f"{family.classifier}ForSequenceClassification"
    for name, family in FAMILIES.items()
    if family.classifier
}


class RewardModel(Reward):
    def __init__(self, settings: RewardSettings) -> None:
        template = settings.reward_model_template
        fields = set(re.findall(r"(?<![\w}])\{([a-z_]{2,})\}", template or ""))  # not LaTeX's
        if template is not None and (fields - _FIELDS or "{completion}" not in template):
            raise InputError(
                "--reward-model-template must hold {completion}, and may hold {prompt}; "
                "no other field is filled in."
            )
        self._settings = settings
        self._name = str(settings.reward_model)
        self._folder: Path | None = None
        self._worker: Worker | None = None

    async def check(self, problems: Sequence[Problem]) -> Mapping[int, str]:
        self._folder = _inspect(self._name)
        return {}

    async def score(self, group: Group, progress: Progress) -> Sequence[Verdict]:
        settings = self._settings
        if self._worker is None:  # not in `check`, since a dry run loads no weights
            self._worker = Worker(
                "pmetal.rewards.model.classifier:load",
                self._folder or _inspect(self._name),
                settings.reward_model_template,
                settings.reward_model_max_length,
            )
            await self._worker.start(f"reward model {self._name}")
        prompt = group.problem.messages if group.problem.system else group.problem.prompt
        request = (prompt, [completion.text for completion in group.completions])
        try:
            return await self._worker.call(request, settings.reward_timeout)
        except CallError as error:
            return [Verdict(failure=str(error))] * len(group.completions)

    def close(self) -> None:
        if self._worker:
            self._worker.close()


def reward_model_bytes(settings: RewardSettings) -> int:
    """What the reward model's process will hold: its weights, and one pass's activations."""
    if not settings.reward_model:
        return 0
    from pmetal.models import hub

    folder = hub.locate(settings.reward_model, weights=False)
    config = hub.read_config(folder)
    _check_architecture(settings.reward_model, config)
    weights = hub.weight_bytes(settings.reward_model, folder) or 0
    is_half = "16" in str(config.get("dtype") or config.get("torch_dtype"))
    widened = is_half and sys.platform != "darwin"  # a CPU runs it in float32
    if widened and "quantization" not in config:
        weights *= 2
    hidden = config.get("hidden_size") or config.get("dim") or 0
    inner = config.get("intermediate_size") or config.get("hidden_dim") or 0
    width = 2 if is_half and not widened else 4
    return weights + BATCH_TOKENS * (4 * hidden + 3 * inner) * width


def _inspect(name: str) -> Path:
    """The model's folder, once its config and the weights' headers show a usable classifier."""
    from safetensors import safe_open

    from pmetal.models import hub

    config = hub.read_config(hub.locate(name, weights=False))
    _check_architecture(name, config)  # before the weights are downloaded
    folder = hub.locate(name)
    head = "classifier.weight" if family_of(config).is_encoder else "score.weight"
    for file in hub.weight_files(folder):
        tensors: Any = safe_open(file, "numpy")
        if head in tensors.keys():  # noqa: SIM118  (not a dict)
            if (labels := tensors.get_slice(head).get_shape()[0]) > 2:
                raise InputError(
                    f"--reward-model {name} has {labels} labels, so no one output is the reward. "
                    "Use a model with one or two, or call this one from a --reward function."
                )
            return folder
    raise InputError(
        f"--reward-model {name} has no trained head: its weights lack {head}. "
        "Use a checkpoint that was trained as a reward model or classifier."
    )


def _check_architecture(name: str, config: Mapping[str, Any]) -> None:
    expected = _CLASSES.get(config["model_type"])
    found = config.get("architectures") or [expected or config["model_type"]]
    if expected not in found:
        fault = "has no trained head that pmetal can read" if expected else "is not supported"
        raise InputError(
            f"--reward-model {name} is a {found[0]}, which {fault}. "
            f"Use one of {', '.join(_CLASSES.values())}."
        )
