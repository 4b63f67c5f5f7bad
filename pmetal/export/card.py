"""Writes an export's model card, README.md."""

import json
import textwrap
from pathlib import Path

from huggingface_hub import ModelCardData

from pmetal.export.formats import Target
from pmetal.export.names import is_on_hub
from pmetal.export.usage import next_commands
from pmetal.models.instructions import task_instruction, thinking_request
from pmetal.models.record import TrainingRecord

_LIBRARIES = {"peft": "peft", "mlx": "mlx", "hf": "transformers"}


def model_card(
    target: Target, base: str, record: TrainingRecord | None, kept: float | None, model_type: str
) -> str:
    """`base` and `record` must be free of private paths. `kept` is as `Export.update_kept`.

    `model_type` is that of the model that transformers will load.
    """
    vision, details = bool(record and record.vlm), record.details if record else {}
    header = ModelCardData(
        base_model=base if is_on_hub(base) else None,
        library_name="gguf" if target.is_gguf else _LIBRARIES[target.format],
        pipeline_tag="image-text-to-text" if vision else "text-generation",
        tags=["pmetal", *map(str, filter(None, [details.get("algorithm")]))],
    )
    kind = "A LoRA adapter" if target.is_adapter else f"A whole model in {target.precision}"
    summary = f"{kind}, exported by pmetal. Its base model, whose licence applies, is:"
    sections = [f"---\n{header.to_yaml()}\n---", "# Model card", summary, _block(base)]
    if not target.is_adapter and kept is not None:
        sections.append(f"Rounding kept {kept:.1%} of the update from training.")
    if target.is_gguf:
        commands = "\n".join(next_commands(target.format, Path("THIS_MODEL"), base).values())
        sections += ["## Use", f"```sh\n{commands}\n```"]
    else:
        sections += ["## Use", f"```python\n{_usage(target.format, vision, model_type)}\n```"]
    if record:
        shown = details | record.model_dump(include={"max_completion_length", "reasoning_rewards"})
        lines = (f"{name} = {json.dumps(value)}" for name, value in shown.items())
        sections += [*_prompting(record), "## Training", _block("\n".join(lines))]
    return "\n\n".join(sections) + "\n"


def _usage(format: str, vision: bool, model_type: str) -> str:
    if format == "mlx":
        module, second = ("mlx_vlm", "processor") if vision else ("mlx_lm", "tokenizer")
        return f'from {module} import load\n\nmodel, {second} = load("THIS_MODEL")'
    has_tower = vision or model_type == "mistral3"  # which has no class for text alone
    auto = "AutoModelForImageTextToText" if has_tower else "AutoModelForCausalLM"
    if format == "hf":
        return f'from transformers import {auto}\n\nmodel = {auto}.from_pretrained("THIS_MODEL")'
    return (
        f"from peft import PeftModel\nfrom transformers import {auto}\n\n"
        f'model = PeftModel.from_pretrained({auto}.from_pretrained("BASE_MODEL"), "THIS_MODEL")'
    )


def _prompting(record: TrainingRecord) -> list[str]:
    """Tells the reader how to prompt the model as it was prompted in training."""
    if record.is_raw:
        lines = ["It was trained on raw text. Its chat template only joins the messages' text."]
        requests = [record.system_prompt]
    else:
        lines = [
            "It was trained with the chat template of this export, and with "
            f"`enable_thinking={record.thinking}`."
        ]
        task = task_instruction(record.instruction, record.system_prompt)
        system = record.instruction if record.system_prompt is None else record.system_prompt
        requests = [
            system,
            None if task in system else task,
            thinking_request(record.template) if record.reasoning_rewards else None,
        ]
    if any(requests):
        lines += ["Prompts with no system message of their own were given this instruction:"]
        lines += [_block("\n\n".join(filter(None, requests)))]
    if record.vlm:
        lines += [f"Images were scaled down to at most {record.max_image_size} pixels a side."]
    return lines


def _block(text: str) -> str:
    """Indents the text as a code block, so that none of it is read as Markdown."""
    return textwrap.indent(text, "    ")
