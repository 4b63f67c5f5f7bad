"""The commands as Python functions. Each keyword is a flag's name with underscores."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, Unpack

from pmetal.commands.inheriting import inherit
from pmetal.config.commands import EvalSettings, GrpoSettings, TrainSettings
from pmetal.config.keywords import EvalKeywords, GrpoKeywords, StrPath, TrainKeywords
from pmetal.config.resolve import resolve
from pmetal.reporting.notices import shown_notices
from pmetal.training.signals import relax_gpu_watchdog


def grpo(*, config: StrPath | None = None, **settings: Unpack[GrpoKeywords]) -> dict[str, Any]:
    """Trains by reinforcement learning, as `pmetal grpo` does, and returns the run's summary.

    `dataset` may be a list of rows, and `reward` may hold functions. Keywords override `config`.
    """
    relax_gpu_watchdog()
    with _notices_on_stderr():
        resolved = resolve(GrpoSettings, settings, config, inherit)
        from pmetal.commands.grpo import run

        return run(resolved)


def train(*, config: StrPath | None = None, **settings: Unpack[TrainKeywords]) -> dict[str, Any]:
    """Warm-starts on worked solutions, as `pmetal train` does, and returns the run's summary."""
    relax_gpu_watchdog()
    with _notices_on_stderr():
        resolved = resolve(TrainSettings, settings, config, inherit)
        from pmetal.commands.train import run

        return run(resolved)


def evaluate(*, config: StrPath | None = None, **settings: Unpack[EvalKeywords]) -> dict[str, Any]:
    """Measures a model, or an adapter against its base. Returns what `pmetal eval --json` does."""
    with _notices_on_stderr():
        resolved = resolve(EvalSettings, settings, config, inherit)
        from pmetal.commands.evaluate import run

        return run(resolved)


def export_run(
    run: StrPath,
    *,
    format: Literal["peft", "mlx", "hf", "gguf", "gguf-lora"],
    output: StrPath,
    model: StrPath | None = None,
    dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    quantise: Literal[8, 4, "q8_0"] | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Writes a run for another program. Returns what `pmetal export --json` does."""
    with _notices_on_stderr():
        from pmetal.export import export

        return export.export_run(
            Path(run),
            format,
            Path(output),
            model=None if model is None else os.fspath(model),
            dtype=dtype,
            quantise=quantise,
            trust_remote_code=trust_remote_code,
        ).summary()


@contextlib.contextmanager
def _notices_on_stderr() -> Iterator[None]:
    """Notices go to stderr, unless the caller has set up logging."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found"
    is_set_up = logging.getLogger("pmetal").hasHandlers()
    with contextlib.nullcontext() if is_set_up else shown_notices():
        yield
