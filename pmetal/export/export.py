"""A run as a PEFT adapter or a fused model, in a folder that appears whole or not at all."""

import logging
import os
import shutil
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pmetal.errors import InputError, RunError
from pmetal.export.card import model_card
from pmetal.export.fused import write_fused
from pmetal.export.peft import write_peft
from pmetal.models import hub
from pmetal.models.adapter import CONFIG_FILE
from pmetal.models.adapter_import import read_adapter
from pmetal.models.files import companion_files

logger = logging.getLogger(__name__)

_ENOUGH_KEPT = 0.99


@dataclass(frozen=True)
class Export:
    format: str
    output: Path
    base_model: str
    dtype: str
    size_bytes: int
    # 1 - |stored - exact| / |exact - base|, over the adapted weights. None with no adapter.
    update_kept: float | None


def export_run(
    run: Path,
    format: str,
    output: Path,
    *,
    model: str | None = None,
    dtype: str = "float32",
    trust_remote_code: bool = False,
) -> Export:
    """`model` stands in for the base model that the run names."""
    run, output = run.expanduser(), output.expanduser().resolve()
    finders = output / ".DS_Store"  # which macOS leaves in a folder that it has shown
    if output.exists() and (not output.is_dir() or set(output.iterdir()) - {finders}):
        raise InputError(f"{output} is not an empty folder. Choose another -o, or remove it.")
    settings = _settings(run)
    is_full = (run / "config.json").is_file() and not (run / CONFIG_FILE).is_file()
    if is_full and format == "peft":
        raise InputError(f"{run} is a whole model, with no adapter. Use --format mlx or hf.")
    if dtype != "float32" and format == "peft":
        raise InputError("A PEFT adapter is always float32. Drop --dtype.")
    adapter = None if is_full else read_adapter(run)
    base = model or settings.get("model") or _base_of(run)
    qlora, vision = settings.get("train_mode") == "qlora", bool(settings.get("vlm"))
    if qlora and vision and format != "peft":
        raise InputError("A --vlm run with --train-mode qlora cannot be fused. Use --format peft.")
    source = hub.locate(
        str(run) if is_full else base, weights=format != "peft", trust_remote_code=trust_remote_code
    )

    partial = output.with_name(f".{output.name}.{os.getpid()}.partial")
    try:
        partial.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}. Choose another -o.") from None
    try:
        kept: float | None = 1.0
        if adapter and format == "peft":
            write_peft(partial, adapter, base, hub.read_config(source), qlora=qlora, vision=vision)
        else:
            kept = write_fused(partial, source, adapter, dtype, for_hub=format == "hf", qlora=qlora)
            for file in companion_files(source, with_code=trust_remote_code):
                shutil.copyfile(file, partial / file.name)
        card = model_card(format, base, settings, dtype, kept)
        (partial / "README.md").write_text(card, encoding="utf-8")
        finders.unlink(missing_ok=True)
        partial.replace(output)
    except OSError as error:
        raise RunError(f"Cannot write {output}: {error}. Make room, or change -o.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)

    if kept is not None and kept < _ENOUGH_KEPT:
        logger.warning(
            "Rounding to %s kept %.1f%% of the update. Drop --dtype to keep it.", dtype, 100 * kept
        )
    size = sum(file.stat().st_size for file in output.iterdir())
    return Export(format, output, base, dtype, size, kept)


def _settings(run: Path) -> dict[str, Any]:
    """Empty for an adapter made elsewhere."""
    run = run.resolve()
    path = (run.parent if run.name == "best" else run) / "config.toml"
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig")) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}. Mend that file.") from None


def _base_of(run: Path) -> str:
    config = hub.read_optional(run, CONFIG_FILE)
    if base := config.get("model") or config.get("base_model_name_or_path"):
        return base
    if config:
        raise InputError(f"{run} does not name its base model. Give it as --model.")
    return str(run)
