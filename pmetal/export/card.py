"""An export's README.md. It may be published, so it gives a local file's name and not its path."""

import json
import textwrap
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from pmetal.models.chat import ASK_FOR_BOX, ASK_FOR_THINKING
from pmetal.models.hub import is_hub_id

_LIBRARIES = {"peft": "peft", "mlx": "mlx", "hf": "transformers"}
_SHOWN = (
    "dataset",
    "algorithm",
    "train_mode",
    "lora_r",
    "lora_alpha",
    "learning_rate",
    "beta",
    "prompts_per_step",
    "num_generations",
    "max_completion_length",
    "temperature",
    "epochs",
    "max_steps",
    "reasoning_rewards",
    "chat_template",
    "seed",
)
_FILES = ("dataset", "chat_template")


def model_card(
    format: str, base: str, settings: dict[str, Any], dtype: str, kept: float | None
) -> str:
    vision = bool(settings.get("vlm"))
    header = ModelCardData(
        base_model=base if _on_hub(base) else None,
        library_name=_LIBRARIES[format],
        pipeline_tag="image-text-to-text" if vision else "text-generation",
        tags=["pmetal", *filter(None, [settings.get("algorithm")])],
    )
    kind = "A LoRA adapter" if format == "peft" else f"A whole model in {dtype}"
    summary = f"{kind}, exported by pmetal. Its base model, whose licence applies, is:"
    sections = [f"---\n{header.to_yaml()}\n---", "# Model card", summary, _block(_public(base))]
    if format != "peft" and kept is not None:
        sections.append(f"The adapter is fused in. Rounding kept {kept:.1%} of its update.")
    sections += ["## Use", f"```python\n{_usage(format, vision)}\n```"]
    if settings:
        shown = {name: settings[name] for name in _SHOWN if name in settings}
        shown |= {name: _public(str(shown[name])) for name in _FILES if name in shown}
        lines = (f"{name} = {json.dumps(value, default=str)}" for name, value in shown.items())
        sections += [*_prompting(settings), "## Training", _block("\n".join(lines))]
    return "\n\n".join(sections) + "\n"


def _usage(format: str, vision: bool) -> str:
    if format == "mlx":
        module, second = ("mlx_vlm", "processor") if vision else ("mlx_lm", "tokenizer")
        return f'from {module} import load\n\nmodel, {second} = load("THIS_MODEL")'
    auto = "AutoModelForImageTextToText" if vision else "AutoModelForCausalLM"
    if format == "hf":
        return f'from transformers import {auto}\n\nmodel = {auto}.from_pretrained("THIS_MODEL")'
    return (
        f"from peft import PeftModel\nfrom transformers import {auto}\n\n"
        f'model = PeftModel.from_pretrained({auto}.from_pretrained("BASE_MODEL"), "THIS_MODEL")'
    )


def _prompting(settings: dict[str, Any]) -> list[str]:
    if settings.get("chat_template") == "none":
        return ["It was trained on raw text, with no chat template."]
    reasons = bool(settings.get("reasoning_rewards"))
    thinks = reasons or bool(settings.get("thinking"))
    lines = [f"It was trained with the chat template's `enable_thinking={thinks}`."]
    requests = [settings.get("system_prompt", ASK_FOR_BOX), ASK_FOR_THINKING if reasons else ""]
    if any(requests):
        lines += ["Problems with a gold answer and no system message were given this instruction:"]
        lines += [_block("\n\n".join(filter(None, requests)))]
    return lines


def _block(text: str) -> str:
    """Indented, where no text of the user's can be read as Markdown."""
    return textwrap.indent(text, "    ")


def _on_hub(name: str) -> bool:
    return "/" in name and is_hub_id(name) and not Path(name).exists()


def _public(name: str) -> str:
    return name if _on_hub(name) else Path(name).name
