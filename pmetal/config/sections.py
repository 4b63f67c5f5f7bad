"""Every setting, in the sections that `--help` shows. A package takes the section that it needs."""

from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from pmetal.objective.presets import (
    PRESETS,
    Algorithm,
    AlgorithmName,
    Normaliser,
    RatioLevel,
    Surrogate,
)

S = TypeVar("S", bound="Section")


def setting(
    default: Any, help: str, *, also: tuple[str, ...] = (), metavar: str = "", **bounds: Any
) -> Any:
    """A field whose flag is its name with dashes, and `also` these spellings."""
    extra: dict[str, Any] = {"also": list(also), "metavar": metavar}
    return Field(default, description=help, json_schema_extra=extra, **bounds)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def section(self, kind: type[S], **changes: Any) -> S:
        """Just one section of these settings. A setting that this command lacks has its default."""
        own = {name: value for name, value in self if name in kind.model_fields}
        return kind.model_construct(**own | changes)


class ModelSettings(Section):
    """Model"""

    model: str = setting(..., "Hub id or folder.", also=("-m",), min_length=1)
    adapter: Path | None = setting(None, "An adapter by pmetal, mlx-lm or PEFT.", metavar="DIR")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto", "auto is the checkpoint's type on a GPU, and float32 on a CPU."
    )
    trust_remote_code: bool = setting(False, "Let the model's own Python code run.")
    max_memory: float | None = setting(
        None, "Plan to stay within this. Default: the device's working set.", metavar="GB", gt=0
    )
    wired_limit: bool | None = setting(
        None, "On a Mac, keep the model from being paged out. Default: on."
    )
    seed: int = setting(42, "Decides the order of rows, samples and first weights.", ge=0, lt=2**63)


class PromptSettings(Section):
    """Prompt"""

    system_prompt: str | None = setting(
        None,
        'For rows that have none; "" for none at all. '
        "Default: ask for a boxed answer, if the row has a gold one.",
    )
    thinking: bool | None = setting(
        None, "The template's thinking mode. Default: off, or on with --reasoning-rewards."
    )
    reasoning_rewards: bool = setting(
        False, "Ask for a thinking block and then an answer; reward that form and penalise loops."
    )
    chat_template: str | None = setting(
        None, "A Jinja file in place of the model's, or none for raw text.", metavar="FILE|none"
    )
    max_seq_len: int = setting(
        2048, "Longer prompts are skipped and counted.", also=("--max-prompt-length",), ge=1
    )

    @model_validator(mode="after")
    def _reasoning_needs_thinking(self) -> Self:
        if self.reasoning_rewards and self.thinking is False:
            raise ValueError(
                "--reasoning-rewards rewards a thinking block, which --no-thinking forbids. "
                "Drop one of them."
            )
        return self

    @property
    def thinks(self) -> bool:
        return self.reasoning_rewards or bool(self.thinking)


class DataSettings(Section):
    """Dataset"""

    dataset: str | list[dict[str, Any]] | None = setting(
        None, "A file, a folder of splits or a Hub id.", also=("-d",)
    )
    split: str = setting("train", "Which split, with an optional slice: train[:16].")
    dataset_config: str | None = setting(None, "Which configuration of a Hub dataset.")
    prompt_column: str | None = setting(None, "The column with the prompt. Default: recognised.")
    response_column: str | None = setting(None, "The column with the gold answer.")
    encoding: str = setting("utf-8", "A text file's encoding, unless it has a byte-order mark.")
    skip_bad_rows: bool = setting(False, "Count and skip rows that cannot be used.")


class VisionSettings(Section):
    """Vision"""

    vlm: bool = setting(False, "Load a vision-language model, and show it the rows' images.")
    max_image_size: int = setting(336, "The most pixels on an image's longer side.", ge=28)


class RunSettings(Section):
    """Run"""

    output: Path | None = setting(
        None, "The run's folder. Default: a new one in ./output.", also=("-o",), metavar="DIR"
    )
    epochs: int = setting(1, "Passes over the dataset.", ge=1)
    max_steps: int | None = setting(None, "Steps to take; overrides --epochs.", ge=1)
    prompts_per_step: int = setting(4, "Problems a step, over all ranks.", ge=1)
    checkpoint_every: int = setting(50, "Steps between checkpoints.", ge=1)
    checkpoint_minutes: float = setting(
        10.0, "Also write a checkpoint after this many minutes; 0 for never.", ge=0
    )
    resume: bool = setting(False, "Go on from the run's last checkpoint.")
    overwrite: bool = setting(False, "Replace the run that is in the folder.")
    timeout: float | None = setting(None, "Save and stop after this long.", metavar="SECONDS", gt=0)
    dry_run: bool = setting(False, "Check everything and print the plan; load no weights.")

    @model_validator(mode="after")
    def _resume_or_overwrite(self) -> Self:
        if self.resume and self.overwrite:
            raise ValueError("--resume keeps the run and --overwrite discards it. Choose one.")
        return self


class EngineSettings(Section):
    """Rollout engine"""

    grpo_kv_bits: Literal[2, 4, 8] | None = setting(None, "Quantise the KV cache while sampling.")
    speculative: bool = setting(False, "Draft tokens from text already seen; same output.")
    speculative_draft_tokens: int = setting(3, "The most tokens drafted a pass.", ge=1, le=32)
    draft_model: str | None = setting(None, "Draft with this small model; implies --speculative.")


class SamplingSettings(Section):
    """Sampling"""

    max_completion_length: int = setting(1024, "The most tokens in a completion.", ge=1)
    temperature: float = setting(1.0, "Divides the logits.", ge=0)
    top_p: float = setting(1.0, "Sample within this much probability.", gt=0, le=1)
    top_k: int = setting(0, "Sample among this many tokens; 0 for all.", ge=0)


class GroupSettings(SamplingSettings):
    """Sampling"""

    num_generations: int = setting(8, "Completions for each prompt.", ge=1)


class ObjectiveSettings(Section):
    """Objective (what is left unset comes from the algorithm's preset)"""

    algorithm: AlgorithmName = setting("grpo", "The preset.")
    beta: float = setting(0.0, "Weight of the KL from the starting policy.", ge=0)
    epsilon: float | None = setting(None, "The ratio's lower bound is 1 - this.", gt=0, le=1)
    epsilon_high: float | None = setting(None, "The ratio's upper bound is 1 + this.", gt=0)
    ratio_level: RatioLevel | None = setting(None, "One ratio for each token, or each sequence.")
    surrogate: Surrogate | None = setting(None, "Clip the objective, or cap a constant weight.")
    normaliser: Normaliser | None = setting(None, "What the summed loss is divided by.")
    scale_rewards: bool | None = setting(None, "Divide advantages by the group's deviation.")
    updates_per_step: int | None = setting(None, "Minibatch updates from one sampling.", ge=1)
    mask_truncated: bool | None = setting(None, "Leave truncated completions out of the loss.")
    dynamic_sampling: bool | None = setting(None, "Replace groups that are all right or all wrong.")
    overlong_fraction: float | None = setting(
        None, "Penalise length over this last part of the limit; 0 for never.", ge=0, le=1
    )

    @property
    def objective(self) -> Algorithm:
        parts = {part.name: getattr(self, part.name) for part in fields(Algorithm)}
        chosen = {name: value for name, value in parts.items() if value is not None}
        return replace(PRESETS[self.algorithm], **chosen)


class WeightSettings(Section):
    """Weights and optimiser"""

    train_mode: Literal["lora", "qlora", "full"] = setting(
        "lora", "qlora quantises the model to 4 bits at load; full trains every weight."
    )
    lora_r: int = setting(16, "The adapter's rank.", ge=1)
    lora_alpha: float = setting(32.0, "The adapter's scale is this over its rank.", gt=0)
    lora_dropout: float = setting(0.0, "Dropout on the adapter's input.", ge=0, lt=1)
    lora_targets: str | None = setting(
        None, "Layers to adapt, as q_proj,v_proj. Default: all linear layers of the blocks."
    )
    learning_rate: float = setting(1e-5, "AdamW's peak rate.", gt=0)
    lr_schedule: Literal["constant", "linear", "cosine"] = setting("constant", "How it decays.")
    warmup_steps: int = setting(0, "Steps over which the rate rises to its peak.", ge=0)
    max_grad_norm: float = setting(1.0, "Clip gradients to this norm; 0 for never.", ge=0)
    gradient_checkpointing: Literal["auto", "on", "off"] = setting(
        "auto", "Recompute activations to save memory."
    )
    require_fused_logp: bool = setting(False, "Exit 2 unless the Metal log-prob kernel is in use.")


class RewardSettings(Section):
    """Rewards"""

    reward: list[str | Callable[..., Any]] = setting(
        [],
        "A built-in name, file.py:function or module:function; repeatable. Default: accuracy.",
        metavar="SPEC[@WEIGHT]",
    )
    reward_messages: bool = setting(
        False, "Give reward functions lists of messages, even where the prompts are plain text."
    )
    reward_model: str | None = setting(None, "A sequence classifier: Hub id or folder.")
    reward_model_weight: float = setting(1.0, "Its weight in the total.")
    reward_model_max_length: int = setting(2048, "Its most tokens; the prompt is cut first.", ge=8)
    reward_model_template: str | None = setting(None, "Its input, with {prompt} and {completion}.")
    reward_timeout: float = setting(60.0, "How long one call may take.", metavar="SECONDS", gt=0)


class AsyncSettings(Section):
    """Asynchronous scoring"""

    async_rewards: bool = setting(False, "Sample and update while earlier groups are scored.")
    max_policy_age: int = setting(1, "How many steps sampling then runs ahead.", ge=0)

    @property
    def lag(self) -> int:
        return self.max_policy_age if self.async_rewards else 0


class TaskSettings(Section):
    """Task apps"""

    task_url: str | None = setting(
        None, "Train on this app's episodes, in place of a dataset.", min_length=1
    )
    task_env: str | None = setting(None, "The environment's name in the app.")
    task_seeds: str = setting("0:1000", "The seeds to train on.", metavar="FIRST:END")
    task_eval_seeds: str | None = setting(
        None, "Seeds to evaluate on. Default, with --eval-every: the next 64.", metavar="FIRST:END"
    )
    max_turns: int = setting(8, "The most turns in an episode.", ge=1, le=10_000)
    max_concurrent_rollouts: int = setting(32, "The most episodes at once, on each rank.", ge=1)
    task_timeout: float = setting(
        120.0, "How long the app may be silent, or down.", metavar="SECONDS", gt=0
    )
    task_retries: int = setting(3, "Further tries at an episode that failed.", ge=0)
    callback_host: str = setting(
        "127.0.0.1", "Where to listen for the app's calls.", metavar="HOST[:PORT]"
    )
    callback_url: str | None = setting(None, "The address that the app is given for its calls.")

    @model_validator(mode="after")
    def _seeds_are_apart(self) -> Self:
        ours, held_out = self.training_seeds, self.held_out_seeds
        if ours.start < held_out.stop and held_out.start < ours.stop:
            raise ValueError(
                f"--task-eval-seeds {self.task_eval_seeds} overlaps --task-seeds "
                f"{self.task_seeds}. Evaluate on seeds that are not trained on."
            )
        return self

    @property
    def training_seeds(self) -> range:
        return _seeds("--task-seeds", self.task_seeds)

    @property
    def held_out_seeds(self) -> range:
        end = self.training_seeds.stop
        return _seeds("--task-eval-seeds", self.task_eval_seeds or f"{end}:{end + 64}")


def _seeds(flag: str, text: str) -> range:
    first, _, end = text.partition(":")
    if not (first.isdecimal() and end.isdecimal() and 0 < int(end) - int(first) <= 10**7):
        raise ValueError(f"{flag} takes FIRST:END with 1 to 10,000,000 seeds, as 0:1000 has 1000.")
    return range(int(first), int(end))


class WatchSettings(Section):
    """Watching"""

    log_metrics: Path | bool = setting(
        False, "Also write metrics.jsonl to PATH; alone, print where it is.", metavar="[PATH]"
    )
    eval_dataset: str | list[dict[str, Any]] | None = setting(
        None, "Held-out rows to evaluate on; the best adapter is kept."
    )
    eval_every: int | None = setting(
        None, "Steps between evaluations. Default: at the start and the end.", ge=1
    )
    report_to: list[Literal["wandb", "tensorboard"]] = setting([], "Also log there; repeatable.")
