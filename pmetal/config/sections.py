"""Declares every setting, in the sections that `--help` shows. A docstring is a section's title."""

import math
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

# Each of these reads its own columns of a row, and puts its own instruction in the prompt.
TASK_REWARDS = ("exact", "json", "sql", "python_tests")
TAUGHT_LEARNING_RATE = 1e-4  # where every token has a target or a teacher
_FULL_LEARNING_RATE = 1e-5


def setting(
    default: Any, help: str, *, also: tuple[str, ...] = (), metavar: str = "", **bounds: Any
) -> Any:
    """Declares a setting. Its flag is its name with dashes; `also` lists other spellings."""
    extra: dict[str, Any] = {"also": list(also), "metavar": metavar}
    return Field(default, description=help, json_schema_extra=extra, **bounds)


def learning_rate_setting(default: float, *exceptions: str) -> Any:
    others = ", and ".join([*exceptions, f"{_FULL_LEARNING_RATE} with --train-mode full"])
    return setting(default, f"AdamW's peak learning rate. The default is {others}.", gt=0)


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

    model: str = setting(..., "The model's Hugging Face id or folder.", also=("-m",), min_length=1)
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto",
        "The type to compute in. auto is the checkpoint's type on a GPU, and float32 on a CPU.",
    )
    trust_remote_code: bool = setting(
        False, "Run the model's own Python code. A config file cannot turn this on."
    )
    max_memory: float | None = setting(
        None,
        "Plan to use no more memory than this. Default: what the device can spare.",
        metavar="GB",
        gt=0,
    )
    wired_limit: bool | None = setting(
        None, "On a Mac, wire the model into memory so that it is never paged out. Default: on."
    )
    seed: int = setting(
        42,
        "Seeds the order of the rows, the sampling and the adapter's initial weights.",
        ge=0,
        lt=2**63,
    )


class AdapterSettings(Section):
    """Model"""

    adapter: Path | None = setting(
        None, "A LoRA adapter made by pmetal, mlx-lm or PEFT, or a run's folder.", metavar="DIR"
    )


class PromptSettings(Section):
    """Prompt"""

    system_prompt: str | None = setting(
        None,
        'The system prompt of rows that have none; "" for none at all. '
        "Default: with the accuracy reward, a request for a boxed answer. The instruction of "
        "exact, json, sql or python_tests follows it.",
    )
    thinking: bool | None = setting(
        None, "Set the chat template's thinking mode. Default: off, or on with --reasoning-rewards."
    )
    reasoning_rewards: bool = setting(
        False,
        "Ask for a thinking block before the answer. Reward that format, and penalise repetition.",
    )
    chat_template: str | None = setting(
        None,
        "A Jinja file to use as the chat template, or none to give prompts as raw text.",
        metavar="FILE|none",
    )
    max_seq_len: int = setting(
        2048,
        "The most tokens in a prompt. Longer rows are skipped and counted.",
        also=("--max-prompt-length",),
        ge=1,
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
        None,
        "A JSONL, JSON, CSV or Parquet file, a folder of splits, or a Hugging Face id.",
        also=("-d",),
    )
    split: str = setting("train", "The split to read, with an optional slice: train[:16].")
    dataset_config: str | None = setting(None, "The configuration of a Hugging Face dataset.")
    prompt_column: str | None = setting(
        None, "The column that holds the prompt. Default: found by its name."
    )
    response_column: str | None = setting(
        None, "The column that holds the gold answer. Default: found by its name."
    )
    encoding: str = setting("utf-8", "A text file's encoding, unless it has a byte-order mark.")
    skip_bad_rows: bool = setting(
        False, "Skip and count rows that cannot be used, and do not stop at them."
    )


class VisionSettings(Section):
    """Vision"""

    vlm: bool = setting(False, "Load a vision-language model, and show it the rows' images.")
    max_image_size: int = setting(
        336, "Scale images down to this many pixels on the longer side.", ge=28
    )


class RunSettings(Section):
    """Run"""

    output: Path | None = setting(
        None, "The run's folder. Default: a new one in ./output.", also=("-o",), metavar="DIR"
    )
    epochs: int = setting(1, "The number of passes over the dataset.", ge=1)
    max_steps: int | None = setting(None, "The number of steps to take. Overrides --epochs.", ge=1)
    prompts_per_step: int = setting(4, "The number of problems in a step, over all machines.", ge=1)
    checkpoint_every: int = setting(50, "Write a checkpoint after this many steps.", ge=1)
    checkpoint_minutes: float = setting(
        10.0, "Also write a checkpoint after this many minutes; 0 for never.", ge=0
    )
    resume: bool = setting(False, "Resume from the run's latest checkpoint.")
    overwrite: bool = setting(False, "Replace the run that is in the folder.")
    timeout: float | None = setting(None, "Save and stop after this long.", metavar="SECONDS", gt=0)
    dry_run: bool = setting(
        False, "Check the inputs and print the plan, without loading the weights."
    )

    def total_steps(self, problems: int) -> int:
        return self.max_steps or math.ceil(problems * self.epochs / self.prompts_per_step)

    @model_validator(mode="after")
    def _resume_or_overwrite(self) -> Self:
        if self.resume and self.overwrite:
            raise ValueError("--resume keeps the run and --overwrite discards it. Choose one.")
        return self


class EngineSettings(Section):
    """Rollout engine"""

    grpo_kv_bits: Literal[2, 4, 8] | None = setting(
        None, "Quantise the KV cache to this many bits while sampling."
    )
    speculative: bool = setting(
        False, "Use speculative decoding, with n-gram drafts. The output is the same."
    )
    speculative_draft_tokens: int = setting(
        3, "The most tokens to draft for each forward pass.", ge=1, le=32
    )
    draft_model: str | None = setting(
        None, "Use speculative decoding, with drafts by this small model."
    )


class SamplingSettings(Section):
    """Sampling"""

    max_completion_length: int = setting(1024, "The most tokens in a completion.", ge=1)
    temperature: float = setting(1.0, "The sampling temperature. 0 is greedy.", ge=0)
    top_p: float = setting(
        1.0, "Sample from the likeliest tokens that add up to this probability.", gt=0, le=1
    )
    top_k: int = setting(0, "Sample from this many of the likeliest tokens; 0 for all.", ge=0)


class GroupSettings(SamplingSettings):
    """Sampling"""

    num_generations: int = setting(
        8, "The number of completions for each prompt: the group's size.", ge=1
    )


class ObjectiveSettings(Section):
    """Objective (what is left unset comes from the algorithm's preset)"""

    algorithm: AlgorithmName = setting("grpo", "The preset that fills in the settings below.")
    beta: float = setting(0.0, "The weight of the KL penalty towards the starting policy.", ge=0)
    epsilon: float | None = setting(
        None, "Clip the importance ratio below at 1 - epsilon.", gt=0, le=1
    )
    epsilon_high: float | None = setting(None, "Clip the importance ratio above at 1 + this.", gt=0)
    ratio_level: RatioLevel | None = setting(
        None, "Compute an importance ratio for each token, or one for each sequence as GSPO does."
    )
    surrogate: Surrogate | None = setting(
        None,
        "clip is PPO's clipped objective. cispo clips the importance weight instead, so that "
        "every token keeps its gradient.",
    )
    normaliser: Normaliser | None = setting(
        None,
        "Average the loss within each sequence, over all tokens, or over the constant length "
        "limit as Dr. GRPO does.",
    )
    scale_rewards: bool | None = setting(
        None, "Divide advantages by the standard deviation of the group's rewards."
    )
    updates_per_step: int | None = setting(
        None,
        "Split a step's completions into this many minibatches, with an update for each.",
        ge=1,
    )
    mask_truncated: bool | None = setting(None, "Leave truncated completions out of the loss.")
    dynamic_sampling: bool | None = setting(
        None, "Replace groups with no reward variance by new ones, as DAPO does."
    )
    overlong_fraction: float | None = setting(
        None,
        "Penalise completions that reach into this last fraction of the length limit; 0 for never.",
        ge=0,
        le=1,
    )
    teacher: str | None = setting(
        None,
        "Also teach the policy to choose the tokens that this model would: a Hugging Face id, a "
        "folder or a run. It needs the policy's vocabulary.",
        metavar="MODEL",
    )
    teacher_weight: float = setting(
        1.0, "A token's advantage gains this times the teacher's log-prob less the policy's.", gt=0
    )

    @property
    def objective(self) -> Algorithm:
        parts = {part.name: getattr(self, part.name) for part in fields(Algorithm)}
        chosen = {name: value for name, value in parts.items() if value is not None}
        return replace(PRESETS[self.algorithm], **chosen)


class WeightSettings(Section):
    """Weights and optimiser"""

    train_mode: Literal["lora", "qlora", "full"] = setting(
        "lora",
        "lora trains an adapter. qlora also quantises the model to 4 bits. full trains every "
        "weight.",
    )
    lora_r: int = setting(16, "The LoRA rank.", ge=1)
    lora_alpha: float = setting(
        32.0, "The adapter's output is scaled by this divided by --lora-r.", gt=0
    )
    lora_dropout: float = setting(0.0, "Dropout on the adapter's input.", ge=0, lt=1)
    lora_targets: str | None = setting(
        None, "Layers to adapt, as q_proj,v_proj. Default: all linear layers of the blocks."
    )
    learning_rate: float = learning_rate_setting(4e-5, f"{TAUGHT_LEARNING_RATE} with --teacher")
    lr_schedule: Literal["constant", "linear", "cosine"] = setting(
        "constant", "How the learning rate decays."
    )
    warmup_steps: int = setting(
        0, "The number of steps over which the learning rate rises to its peak.", ge=0
    )
    max_grad_norm: float = setting(1.0, "Clip gradients to this norm; 0 for never.", ge=0)
    gradient_checkpointing: Literal["auto", "on", "off"] = setting(
        "auto", "Recompute activations in the backward pass, to save memory."
    )
    require_fused_logp: bool = setting(False, "Exit 2 unless the Metal log-prob kernel is in use.")

    @model_validator(mode="after")
    def _has_a_suitable_learning_rate(self) -> Self:
        if "learning_rate" not in self.model_fields_set:  # the model is frozen, hence __dict__
            if self.train_mode == "full":
                self.__dict__["learning_rate"] = _FULL_LEARNING_RATE
            elif getattr(self, "teacher", None):
                self.__dict__["learning_rate"] = TAUGHT_LEARNING_RATE
        return self


class RewardChoice(Section):
    """Rewards"""

    reward: list[str | Callable[..., Any]] = setting(
        [],
        "accuracy, exact, json, sql, python_tests, judge, format, repetition, file.py:function or "
        "module:function. Repeatable. Default: accuracy.",
        metavar="SPEC[@WEIGHT]",
    )
    gold_list: Literal["any", "all"] | None = setting(
        None, "For exact: whether any one of a row's list of golds is right, or only all of them."
    )
    json_schema: str | None = setting(
        None, "For json: a JSON Schema that a reply must follow.", metavar="FILE"
    )
    database_dir: str | None = setting(
        None,
        "For sql: the folder that holds ID/ID.sqlite for each db_id. Default: database/ beside "
        "the rows.",
        metavar="DIR",
    )
    execution_timeout: float = setting(
        10.0,
        "For sql and python_tests: how long a query or program may run, within --reward-timeout.",
        metavar="SECONDS",
        gt=0,
    )

    @property
    def built_in_rewards(self) -> list[str]:
        """The names of the chosen rewards that are not functions, without their weights."""
        specs = (spec for spec in self.reward if isinstance(spec, str) and ":" not in spec)
        return [spec.partition("@")[0] for spec in specs]


class RewardSettings(RewardChoice):
    """Rewards"""

    judge_url: str | None = setting(
        None,
        "For judge: an OpenAI-compatible endpoint. Its key is $PMETAL_JUDGE_API_KEY.",
        metavar="URL",
    )
    judge_model: str | None = setting(None, "For judge: the model's name at that endpoint.")
    judge_rubric: str | None = setting(
        None, "For judge: what makes a reply good. Default: that it is right.", metavar="FILE"
    )
    reward_messages: bool = setting(
        False, "Give reward functions lists of messages, even where the prompts are plain text."
    )
    reward_model: str | None = setting(
        None, "A sequence classifier to use as a reward: a Hugging Face id or a folder."
    )
    reward_model_weight: float = setting(1.0, "The reward model's weight in the total reward.")
    reward_model_max_length: int = setting(
        2048, "The most tokens that the reward model reads. The prompt is cut first.", ge=8
    )
    reward_model_template: str | None = setting(
        None, "The reward model's input text, with {prompt} and {completion} in it."
    )
    reward_timeout: float = setting(
        60.0, "How long one call of a reward may take.", metavar="SECONDS", gt=0
    )
    reward_concurrency: int | None = setting(
        None,
        "How many calls of each reward run at once. Default: 1 for a plain function, no limit "
        "for an async one, 8 for judge, and up to 4 for sql and python_tests.",
        ge=1,
        le=1024,
    )


class CurriculumSettings(Section):
    """Sampling"""

    curriculum: bool = setting(
        False,
        "Stop a group at half its size if its rewards are all equal, and pass over that problem "
        "in the next epochs.",
    )


class AsyncSettings(Section):
    """Sampling ahead of training"""

    partial_rollouts: bool = setting(
        False,
        "Fill the batch's free slots with the next steps' prompts. Unfinished completions go on "
        "under the new weights.",
    )
    async_rewards: bool = setting(
        False, "Sample the next steps' groups ahead, so that their scoring overlaps training."
    )
    max_policy_age: int = setting(
        1,
        "How many steps sampling may run ahead of training. With --partial-rollouts the default "
        "is 2, or 3 if --async-rewards is on too.",
        ge=0,
    )

    @model_validator(mode="after")
    def _can_fill_the_batch(self) -> Self:
        least = 1 + self.async_rewards
        if self.partial_rollouts and "max_policy_age" not in self.model_fields_set:
            self.__dict__["max_policy_age"] = least + 1  # the model is frozen
        elif self.partial_rollouts and self.max_policy_age < least:
            flags = "--partial-rollouts" + " with --async-rewards" * self.async_rewards
            raise ValueError(f"{flags} needs a --max-policy-age of {least} or more. Raise it.")
        return self

    @property
    def lag(self) -> int:
        return self.max_policy_age if self.async_rewards or self.partial_rollouts else 0


class ToolSettings(Section):
    """Tools"""

    tools: list[str | Callable[..., Any]] = setting(
        [],
        "Offer the model this file's public functions. They run unconfined, on arguments that it "
        "chooses. Repeatable.",
        metavar="FILE.py",
    )
    environment: str | Callable[..., Any] | dict[str, str | Callable[..., Any]] | None = setting(
        None,
        "Make an instance of this class for each rollout, and offer its public methods as tools.",
        also=("--environment-factory",),
        metavar="FILE.py:Class",
    )

    @property
    def offered(self) -> list[str | Callable[..., Any]]:
        """`--tools none` tells `pmetal eval` to do without those that a run was trained with."""
        return [spec for spec in self.tools if spec != "none"]

    @property
    def has_tools(self) -> bool:
        return bool(self.offered) or self.environment is not None


class ToolCallSettings(ToolSettings):
    """Tools"""

    tool_timeout: float = setting(
        60.0, "How long one call of a tool may take.", metavar="SECONDS", gt=0
    )
    tool_workers: int = setting(8, "The most processes that run tools, on each machine.", ge=1)
    tool_wait: float = setting(
        1.0,
        "How long a call may run before the other episodes take their next turns without it. If "
        "none takes longer, timing has no effect on a run.",
        metavar="SECONDS",
        ge=0,
    )


class EpisodeSettings(Section):
    """Episodes"""

    max_turns: int | None = setting(
        None,
        "The most turns in an episode. Default: 8 with a task app, and no limit with tools.",
        ge=1,
        le=10_000,
    )
    max_concurrent_rollouts: int = setting(
        32, "The most episodes that run at once, on each machine.", ge=1
    )


class TaskSettings(EpisodeSettings):
    """Task apps"""

    task_url: str | None = setting(
        None, "The address of a task app, whose episodes take the place of a dataset.", min_length=1
    )
    task_env: str | None = setting(None, "The environment's name in the app.")
    task_seeds: str = setting("0:1000", "The seeds to train on.", metavar="FIRST:END")
    task_eval_seeds: str | None = setting(
        None, "Seeds to evaluate on. Default, with --eval-every: the next 64.", metavar="FIRST:END"
    )
    task_timeout: float = setting(
        120.0, "How long the app may be silent, or down.", metavar="SECONDS", gt=0
    )
    task_retries: int = setting(3, "How many times to retry an episode that failed.", ge=0)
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
    def app_turns(self) -> int:
        return self.max_turns or 8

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
    """Logging and evaluation"""

    log_metrics: Path | bool = setting(
        False,
        "Also write the metrics to PATH. With no PATH, print where they go.",
        metavar="[PATH]",
    )
    eval_dataset: str | list[dict[str, Any]] | None = setting(
        None, "Held-out rows to evaluate on. The best adapter is kept in best/."
    )
    eval_fraction: float | None = setting(
        None, "Hold this share of the dataset's problems out, and evaluate on them.", gt=0, lt=1
    )
    eval_every: int | None = setting(
        None, "Evaluate after this many steps. Default: only at the start and the end.", ge=1
    )
    report_to: list[Literal["wandb", "tensorboard"]] = setting(
        [], "Also log the metrics to this tracker. Repeatable."
    )

    @property
    def has_eval_rows(self) -> bool:
        return self.eval_dataset is not None or self.eval_fraction is not None
