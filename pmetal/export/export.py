"""Exports a run as an adapter or a fused model. The folder appears complete or not at all."""

import logging
import os
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pmetal.errors import InputError, RunError
from pmetal.export.card import model_card
from pmetal.export.formats import Target, target_of
from pmetal.export.fused import write_fused
from pmetal.export.gguf import require_gguf
from pmetal.export.names import public_name, public_record
from pmetal.export.peft import write_peft
from pmetal.export.quantised import write_quantised
from pmetal.export.rounding import Rounding, squared_distance
from pmetal.export.usage import next_commands
from pmetal.models import hub
from pmetal.models.adapter import CONFIG_FILE, Adapter
from pmetal.models.adapter_import import read_adapter
from pmetal.models.companions import write_companions, write_licences
from pmetal.models.record import TrainingRecord, check_base, fingerprint, read_record, write_record

logger = logging.getLogger(__name__)

_ENOUGH_KEPT = 0.99
_SMALL_AND_WHOLE = {
    "gguf": "use --format gguf-lora over a quantised base",
    "mlx": "give mlx-lm the run as the adapter of a quantised base",
    "hf": "use --format peft",
}


@dataclass(frozen=True)
class Export:
    format: str
    output: Path
    base_model: str
    dtype: str
    quantise: str | None
    size_bytes: int
    # 1 - |stored - exact| / |exact - base|, over the trained weights. None if not measured.
    update_kept: float | None
    commands: dict[str, str]  # the shell command that runs the export, for each program

    def summary(self, url: str | None = None) -> dict[str, Any]:
        """The result as JSON. `url` is where it was uploaded."""
        return {"ok": True, **asdict(self), "output": str(self.output), "url": url}


def export_run(
    run: Path,
    format: str,
    output: Path,
    *,
    model: str | None = None,
    dtype: str | None = None,
    quantise: str | int | None = None,
    trust_remote_code: bool = False,
) -> Export:
    """`model` replaces the base model that the run names, and may have other weights."""
    target = target_of(format, dtype, quantise)
    if target.is_gguf:
        require_gguf()
    run, output = run.expanduser(), output.expanduser().resolve()
    if not run.is_dir():
        raise InputError(f"{run} is not a folder. Give the output folder of a run.")
    finders = output / ".DS_Store"  # macOS leaves this in any folder that Finder has shown
    if output.exists() and (not output.is_dir() or set(output.iterdir()) - {finders}):
        raise InputError(f"{output} is not an empty folder. Choose another -o, or remove it.")
    record = read_record(run)
    is_full = (run / "config.json").is_file() and not (run / CONFIG_FILE).is_file()
    _check_run(run, target, record, is_full)
    adapter = None if is_full else read_adapter(run)
    base = model or (record.model if record else _base_of(run))
    checks_base = bool(record and record.model_fingerprint and not model and not is_full)
    source = hub.locate(
        str(run) if is_full else base,
        weights=format != "peft" or checks_base,
        trust_remote_code=trust_remote_code,
    )
    if record and checks_base:
        check_base(record, source)
    qlora, vision = bool(record and record.quantise), bool(record and record.vlm)
    is_rounded_whole = is_full and target.precision != "float32"
    update = _whole_update(source, record, model, trust_remote_code) if is_rounded_whole else None
    rounding = Rounding(update)
    if record:
        record = _exported_record(record, None if is_full else model, source, not target.is_adapter)

    partial = output.with_name(f".{output.name}.{os.getpid()}.partial")
    try:
        partial.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}. Choose another -o.") from None
    try:
        if target.is_gguf:
            _write_gguf(
                partial, target, source, adapter, rounding, qlora, record, trust_remote_code
            )
        else:
            _write_safetensors(partial, target, source, adapter, rounding, base, qlora, vision)
            write_companions(partial, source, record, trust_remote_code)
        kept = rounding.kept if adapter or update is not None else None
        if record:
            write_record(partial, record)
        config = hub.read_optional(partial, "config.json") or hub.read_config(source)
        card = model_card(target, public_name(base), record, kept, config["model_type"])
        (partial / "README.md").write_text(card, encoding="utf-8")
        finders.unlink(missing_ok=True)
        if output == Path.cwd():  # replacing it would leave the shell in a deleted folder
            for file in list(partial.iterdir()):
                shutil.move(file, output)
        else:
            partial.replace(output)
    except OSError as error:
        raise RunError(f"Cannot write {output}: {error}. Make room, or change -o.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)

    if kept is not None and kept < _ENOUGH_KEPT:
        _warn_of_rounding(target, kept, is_full)
    size = sum(file.stat().st_size for file in output.iterdir())
    commands = next_commands(format, output, base, has_tools=bool(record and record.tool_flags))
    return Export(format, output, base, target.dtype, target.quantise, size, kept, commands)


def _whole_update(
    source: Path, record: TrainingRecord | None, model: str | None, trust_remote_code: bool
) -> float | None:
    """A whole model's squared distance from its base. None if it has none, or that is unusable."""
    if not (base := model or (record and record.model)):
        return None
    qlora = bool(record and record.details.get("train_mode") == "qlora")
    try:
        folder = hub.locate(base, trust_remote_code=trust_remote_code)
        if record and not model:
            check_base(record, folder)
        return squared_distance(source, folder, qlora=qlora)
    except (InputError, RunError) as error:
        logger.warning(
            "Rounding may erase the update, so test the result. That could not be measured: %s "
            "If the base has moved, name it with --model.",
            error,
        )
        return None


def _warn_of_rounding(target: Target, kept: float, is_full: bool) -> None:
    remedy = "drop --quantise" if target.quantise else "drop --dtype"
    remedy += "" if is_full else f", or {_SMALL_AND_WHOLE[target.format]}"
    meaning = "" if kept else ": its error is larger than the update, so test the result"
    logger.warning(
        "Rounding to %s kept %.1f%% of the update%s. To keep it all, %s.",
        *(target.precision, 100 * kept, meaning, remedy),
    )


def _check_run(run: Path, target: Target, record: TrainingRecord | None, is_full: bool) -> None:
    if is_full and target.is_adapter:
        raise InputError(f"{run} is a whole model, with no adapter. Use --format mlx, hf or gguf.")
    if not (record and record.vlm):
        return
    if record.quantise and target.format != "peft":
        raise InputError("A --vlm run with --train-mode qlora cannot be fused. Use --format peft.")
    if target.is_gguf or target.quantise:
        raise InputError(
            "GGUF and quantised exports have no vision encoder, which a --vlm run needs. "
            "Use --format mlx or hf, without --quantise."
        )


def _write_safetensors(
    folder: Path,
    target: Target,
    source: Path,
    adapter: Adapter | None,
    rounding: Rounding,
    base: str,
    qlora: bool,
    vision: bool,
) -> None:
    if adapter and target.is_adapter:
        config = hub.read_config(source)
        write_peft(folder, adapter, public_name(base), config, qlora=qlora, vision=vision)
    elif target.quantise:
        bits = int(target.quantise)
        write_quantised(folder, source, adapter, target.dtype, bits, rounding, qlora=qlora)
    else:
        for_hub = target.format == "hf"
        write_fused(folder, source, adapter, target.dtype, rounding, for_hub=for_hub, qlora=qlora)


def _write_gguf(
    folder: Path,
    target: Target,
    source: Path,
    adapter: Adapter | None,
    rounding: Rounding,
    qlora: bool,
    record: TrainingRecord | None,
    trust_remote_code: bool,
) -> None:
    from pmetal.export.gguf import prompting, writing

    chat = prompting.trained_chat(source, record, trust_remote_code)
    write_licences(folder, source)
    if adapter and target.is_adapter:
        writing.write_adapter(folder, source, adapter, chat, qlora=qlora)
    else:
        writing.write_model(folder, source, adapter, chat, target.precision, rounding, qlora=qlora)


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
