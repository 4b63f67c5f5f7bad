"""Exports a run as a PEFT adapter or a fused model. The folder appears complete or not at all."""

import logging
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pmetal.errors import InputError, RunError
from pmetal.export.card import model_card
from pmetal.export.fused import write_fused
from pmetal.export.names import public_name, public_record
from pmetal.export.peft import write_peft
from pmetal.models import hub
from pmetal.models.adapter import CONFIG_FILE
from pmetal.models.adapter_import import read_adapter
from pmetal.models.companions import write_companions
from pmetal.models.record import TrainingRecord, check_base, fingerprint, read_record, write_record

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
    """`model` replaces the base model that the run names, and may have other weights."""
    run, output = run.expanduser(), output.expanduser().resolve()
    finders = output / ".DS_Store"  # macOS leaves this in any folder that Finder has shown
    if output.exists() and (not output.is_dir() or set(output.iterdir()) - {finders}):
        raise InputError(f"{output} is not an empty folder. Choose another -o, or remove it.")
    record = read_record(run)
    is_full = (run / "config.json").is_file() and not (run / CONFIG_FILE).is_file()
    if is_full and format == "peft":
        raise InputError(f"{run} is a whole model, with no adapter. Use --format mlx or hf.")
    if dtype != "float32" and format == "peft":
        raise InputError("A PEFT adapter is always float32. Drop --dtype.")
    adapter = None if is_full else read_adapter(run)
    base = model or (record.model if record else _base_of(run))
    qlora, vision = bool(record and record.quantise), bool(record and record.vlm)
    if qlora and vision and format != "peft":
        raise InputError("A --vlm run with --train-mode qlora cannot be fused. Use --format peft.")
    checks_base = bool(record and record.model_fingerprint and not model and not is_full)
    source = hub.locate(
        str(run) if is_full else base,
        weights=format != "peft" or checks_base,
        trust_remote_code=trust_remote_code,
    )
    if record and checks_base:
        check_base(record, source)
    if record:
        record = _exported_record(record, None if is_full else model, source, format != "peft")

    partial = output.with_name(f".{output.name}.{os.getpid()}.partial")
    try:
        partial.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}. Choose another -o.") from None
    try:
        kept: float | None = 1.0
        if adapter and format == "peft":
            config = hub.read_config(source)
            write_peft(partial, adapter, public_name(base), config, qlora=qlora, vision=vision)
        else:
            kept = write_fused(partial, source, adapter, dtype, for_hub=format == "hf", qlora=qlora)
        write_companions(partial, source, record, trust_remote_code)
        if record:
            write_record(partial, record)
        card = model_card(format, public_name(base), record, dtype, kept)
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


def _exported_record(
    record: TrainingRecord, other_base: str | None, source: Path, is_fused: bool
) -> TrainingRecord:
    """The run's record, changed to describe the export and to hold nothing private."""
    changes: dict[str, Any] = {"is_whole_model": True, "quantise": False} if is_fused else {}
    if other_base:
        known = fingerprint(source) if hub.weight_files(source) else None
        changes |= {"model": other_base, "model_fingerprint": known}
    return public_record(record.model_copy(update=changes))


def _base_of(run: Path) -> str:
    """The base model of weights that pmetal did not train, and that therefore have no record."""
    config = hub.read_optional(run, CONFIG_FILE)
    if base := config.get("model") or config.get("base_model_name_or_path"):
        return base
    if config:
        raise InputError(f"{run} does not name its base model. Give it as --model.")
    return str(run)
