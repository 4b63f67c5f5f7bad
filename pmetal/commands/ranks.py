"""Checks that every rank has the same settings and inputs, or their gradients would not add up."""

from pathlib import PurePath
from typing import Any

from pmetal import __version__
from pmetal.commands import fingerprints
from pmetal.commands.prepared import PreparedRun
from pmetal.config.commands import TrainingSettings
from pmetal.config.resolve import MAY_BE_PATHS, to_plain
from pmetal.config.sections import flag
from pmetal.distributed.consistency import check_same
from pmetal.distributed.world import World

_EACH_ITS_OWN = {
    *("max_memory", "gradient_checkpointing", "require_fused_logp", "report_to"),
    *("wired_limit", "reward_concurrency", "judge_url", "database_dir"),
    *("task_url", "callback_host", "callback_url", "max_concurrent_rollouts", "tool_workers"),
    *("model", "dataset", "eval_dataset", "adapter"),  # compared by content, wherever they lie
}


def check_same_settings(world: World, settings: TrainingSettings) -> None:
    def bare(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: bare(item) for name, item in value.items()}
        return [*map(bare, value)] if isinstance(value, list) else PurePath(value).name

    own = {"pmetal's version": __version__, "the command": settings.command}
    for name, value in to_plain(settings).items():
        if name not in _EACH_ITS_OWN:
            own[flag(name)] = bare(value) if name in MAY_BE_PATHS else value
    check_same(world, own | {flag(n): getattr(settings, n) for n in ("resume", "dry_run")})


def check_same_inputs(world: World, run: PreparedRun) -> None:
    if world.size > 1:
        chat = run.model.chat
        sample = chat.render_messages(chat.instruct([{"role": "user", "content": "?"}])).text
        inputs = {
            "the dataset's content": run.dataset.fingerprint,
            "the tokenizer": fingerprints.of_tokenizer(chat),
            "the chat template, or the date in it": fingerprints.digest(
                chat.template_source, sample
            ),
        }
        check_same(
            world, inputs | {f"the content of {n}": x for n, x in run.reward_fingerprints.items()}
        )
