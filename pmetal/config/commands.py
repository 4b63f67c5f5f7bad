"""Puts each command's settings together from sections, with the checks that span them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import model_validator

from pmetal.config.sections import (
    TASK_REWARDS,
    TAUGHT_LEARNING_RATE,
    AdapterSettings,
    AsyncSettings,
    CurriculumSettings,
    DataSettings,
    EngineSettings,
    GroupSettings,
    ModelSettings,
    ObjectiveSettings,
    PromptSettings,
    RewardChoice,
    RewardSettings,
    RunSettings,
    SamplingSettings,
    Section,
    TaskSettings,
    ToolCallSettings,
    ToolSettings,
    VisionSettings,
    WatchSettings,
    WeightSettings,
    learning_rate_setting,
    setting,
)


class ModelCommandSettings(ModelSettings):
    """The settings of every command that runs a model."""

    command: ClassVar[str]

    @property
    def adapters(self) -> list[Path]:
        given = getattr(self, "adapter", None)
        return given if isinstance(given, list) else [given] if given else []

    @property
    def quantises(self) -> bool:
        """Whether the model is quantised to 4 bits as it loads."""
        return getattr(self, "train_mode", "") == "qlora" or bool(getattr(self, "quantise", None))


class InputSettings(
    ModelCommandSettings, DataSettings, PromptSettings, VisionSettings, ToolSettings
):
    """The settings of every command that shows a dataset's rows to a model."""


def _check_tools_can_run(settings: ToolSettings) -> None:
    own = dict(settings)
    conflicts = {
        "--task-url, whose app offers its own tools": own.get("task_url"),
        "--vlm, since an episode's later turns are not shown its images": own["vlm"],
        "--chat-template none, which has no turns": own["chat_template"] == "none",
        "--partial-rollouts, which cannot pause an episode": own.get("partial_rollouts"),
    }
    if settings.has_tools and (conflict := next(filter(conflicts.get, conflicts), None)):
        given = "--tools" if settings.offered else "--environment"
        raise ValueError(f"{given} cannot be used with {conflict}. Drop one of them.")


class RolloutSettings(ToolCallSettings, TaskSettings):
    """The settings of the commands that can run episodes."""

    @property
    def has_problems(self) -> bool:
        """Whether one thing supplies them: a dataset, an app, or an environment by itself."""
        has_rows = getattr(self, "dataset", None) is not None
        if self.task_url:
            return not has_rows
        return has_rows or not isinstance(self.environment, dict | None)

    @model_validator(mode="after")
    def _can_call_tools(self) -> Self:
        _check_tools_can_run(self)
        if self.environment == {}:
            raise ValueError("environment_factory is an empty dict. Give it an environment.")
        return self


class TrainingSettings(
    InputSettings, AdapterSettings, RunSettings, WeightSettings, WatchSettings, SamplingSettings
):
    """The settings that `pmetal grpo` and `pmetal train` share."""

    @property
    def method(self) -> str:
        return getattr(self, "algorithm", "sft")

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        if self.train_mode == "full" and self.adapter:
            raise ValueError(
                "--train-mode full cannot start from --adapter. Fuse it first with "
                "`pmetal export --format mlx`, and give that folder as --model."
            )
        if self.eval_fraction and self.eval_dataset is not None:
            raise ValueError(
                "--eval-fraction and --eval-dataset both give held-out rows. Drop one."
            )
        if self.eval_fraction and self.dataset is None:
            raise ValueError("--eval-fraction needs a --dataset. Use --eval-every in its place.")
        if self.eval_every and self.dataset is not None and not self.has_eval_rows:
            raise ValueError(
                "--eval-every needs rows to evaluate on. Add --eval-dataset or --eval-fraction."
            )
        return self


class TrainSettings(TrainingSettings, RewardChoice):
    command = "train"

    learning_rate: float = learning_rate_setting(TAUGHT_LEARNING_RATE)
    reward: list[str | Callable[..., Any]] = setting(
        [],
        "Teach the golds of exact, json, sql or python_tests, under that reward's prompt.",
        metavar="NAME",
    )

    @model_validator(mode="after")
    def _names_a_task(self) -> Self:
        if self.reward not in [[], *([name] for name in TASK_REWARDS)]:
            raise ValueError(
                f"In `pmetal train`, --reward takes one of {', '.join(TASK_REWARDS)}. Other "
                "rewards have no prompt or columns of their own, so leave them out."
            )
        return self

    @model_validator(mode="after")
    def _has_rows(self) -> Self:
        if self.dataset is None:
            raise ValueError("--dataset is required: a file, a folder of splits or a Hub id.")
        return self


class GrpoSettings(
    TrainingSettings,
    GroupSettings,
    EngineSettings,
    ObjectiveSettings,
    RewardSettings,
    CurriculumSettings,
    AsyncSettings,
    RolloutSettings,
):
    command = "grpo"

    @property
    def halves_groups(self) -> bool:
        """Whether a group's first half is scored before its second half is sampled.

        Fewer than four samples agree by chance too often.
        """
        return self.curriculum and not self.lag and self.num_generations >= 8

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        if not self.has_problems:
            raise ValueError(
                "Give either --dataset or --task-url: that is where problems come from."
            )
        if self.dataset is None and not self.task_url and not self.max_steps:
            raise ValueError("With no --dataset, only --max-steps can end the run. Give it.")
        if self.task_url and self.eval_dataset is not None:
            raise ValueError(
                "A task app is evaluated on held-out seeds. Replace --eval-dataset with "
                "--eval-every or --task-eval-seeds."
            )
        if not self.task_url and (self.task_env or self.task_eval_seeds or self.callback_url):
            raise ValueError("--task-env, --task-eval-seeds and --callback-url need --task-url.")
        if self.partial_rollouts and self.task_url:
            raise ValueError(
                "--partial-rollouts cannot pause an episode for an update. Drop it, or --task-url."
            )
        if self.teacher and self.vlm:
            raise ValueError("A --teacher is not shown images. Drop it, or --vlm.")
        if self.teacher and self.curriculum:
            raise ValueError(
                "--curriculum passes over groups that a --teacher can teach from. Drop one of them."
            )
        if self.num_generations < 2 and not self.teacher:
            raise ValueError(
                "--num-generations must be 2 or more: a completion's advantage is measured "
                "against the others of its group."
            )
        if self.temperature == 0 or self.top_k == 1:
            raise ValueError(
                "With --temperature 0 or --top-k 1 a group's completions are all the same, "
                "and teach nothing. Raise it."
            )
        return self


class ProbeSettings(GrpoSettings):
    """Probe"""

    command = "probe"

    problems: int = setting(32, "The number of problems to sample a group for.", ge=1)
    keep: Path | None = setting(
        None,
        "Write the rows whose rewards varied to this new .jsonl or .parquet file.",
        metavar="FILE",
    )

    @model_validator(mode="before")
    @classmethod
    def _starts_afresh(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("resume") or values.get("dry_run"):
            raise ValueError(
                "probe takes neither --resume nor --dry-run. To probe a trained policy, give "
                "--config RUN/config.toml --adapter RUN."
            )
        return values


class QuantiseSettings(Section):
    """Model"""

    quantise: bool | None = setting(
        None, "Quantise the model to 4 bits as it loads. Default: as the adapter was trained."
    )


class AdaptersSettings(Section):
    """Model"""

    adapter: list[Path] = setting(
        [], "An adapter or a run's folder, to compare with its base; repeatable.", metavar="DIR"
    )


class EvalSettings(
    InputSettings,
    AdaptersSettings,
    QuantiseSettings,
    GroupSettings,
    EngineSettings,
    RewardSettings,
    RolloutSettings,
):
    """Evaluation"""

    command = "eval"

    output: Path | None = setting(
        None,
        "Save every sample, with its rewards, in this JSONL file.",
        also=("-o",),
        metavar="FILE",
    )
    split: str = setting(
        "", "The split to read, or a slice: test[:100]. Default: test, else validation."
    )
    reasoning_rewards: bool = setting(False, "Ask for a thinking block and then an answer.")
    num_generations: int = setting(
        4, "The number of samples for each problem: the largest k of pass@k.", ge=1
    )

    @model_validator(mode="after")
    def _has_problems(self) -> Self:
        if not self.has_problems:
            raise ValueError(
                "--dataset is required: a file, a folder or a Hub id. Or give --task-url alone."
            )
        return self


class InferenceSettings(
    ModelCommandSettings,
    AdapterSettings,
    QuantiseSettings,
    PromptSettings,
    VisionSettings,
    SamplingSettings,
    EngineSettings,
):
    """The settings of the commands that answer a user's own messages."""

    system_prompt: str | None = setting(
        None, 'The system prompt; "" for none at all. Default: as the model was trained.'
    )
    vlm: bool = setting(False, "Load a vision-language model, so that messages may have images.")
    reasoning_rewards: bool = setting(False, "Ask for a thinking block and then an answer.")


class ChatSettings(InferenceSettings, ToolSettings):
    """Chat"""

    command = "chat"

    prompt: str | None = setting(
        None, "Print the reply to this message, and exit.", also=("-p",), metavar="TEXT"
    )
    compare: bool = setting(
        False, "Show the base model's reply beside the adapter's, from the same random numbers."
    )
    image: list[Path] = setting(
        [], "Show this image with the first message. Repeatable. Implies --vlm.", metavar="FILE"
    )
    max_seq_len: int = setting(
        8192, "The most tokens in a conversation.", also=("--max-prompt-length",), ge=1
    )
    max_completion_length: int = setting(
        4096, "The most tokens in a reply, with its tools' results.", ge=1
    )
    max_turns: int | None = setting(
        None, "With tools, the most turns in a reply. Default: no limit.", ge=1
    )
    tool_timeout: float = ToolCallSettings.model_fields["tool_timeout"]  # type: ignore[assignment]

    @model_validator(mode="before")
    @classmethod
    def _sees_images(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values | {"vlm": True} if values.get("image") else values

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        if self.compare and not self.adapter:
            raise ValueError(
                f"--compare switches an adapter off, and {self.model} is a whole model. Give a "
                "run that has an adapter, or drop --compare."
            )
        if self.compare and self.draft_model:
            raise ValueError("--compare would load --draft-model twice. Use --speculative alone.")
        _check_tools_can_run(self)
        return self


class ServeSettings(InferenceSettings):
    """Server"""

    command = "serve"

    host: str = setting(
        "127.0.0.1", "The address to listen on. Any but loopback needs a key.", min_length=1
    )
    port: int = setting(8080, "The port to listen on; 0 for any that is free.", ge=0, le=65535)
    api_key: str | None = setting(None, "The key that clients must send. Default: $PMETAL_API_KEY.")
    max_requests: int = setting(
        128, "The most requests that may be running or waiting. More get status 429.", ge=1
    )
    max_seq_len: int = setting(
        8192,
        "The most tokens in a prompt. Longer ones get status 400.",
        also=("--max-prompt-length",),
        ge=1,
    )
    max_completion_length: int = setting(
        4096, "The default and the upper limit for a request's max_tokens.", ge=1
    )


class ScoreSettings(DataSettings, RewardSettings):
    """Scoring"""

    reasoning_rewards: bool = setting(
        False, "Also reward a thinking block before the answer, and penalise repetition."
    )

    @model_validator(mode="after")
    def _has_rows(self) -> Self:
        if self.dataset is None:
            raise ValueError("--dataset is required: a file whose rows each have a completion.")
        return self
