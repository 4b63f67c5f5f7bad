"""Loads a tiny checkpoint in transformers, for the scripts that record its results."""

import json
from pathlib import Path

import torch
import transformers


def load_pretrained(folder, dtype=torch.float32):
    """Every tensor must be there, and every one that is there must be used."""
    config = json.loads(Path(folder, "config.json").read_text())
    # The tiny Qwen3.5 and Gemma 4 have no tower.
    has_tower = config.get("vision_config") and not config["model_type"].startswith("qwen3_5")
    auto = "AutoModelForImageTextToText" if has_tower else "AutoModelForCausalLM"
    model, report = getattr(transformers, auto).from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), (folder, report)
    # MXFP4 is dequantised to bfloat16, which holds it exactly.
    return model.float() if dtype == torch.float32 else model
