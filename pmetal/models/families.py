"""Everything that pmetal knows about a model family, by the `model_type` of its config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

_TEXT, _NESTED = "model.layers", "model.language_model.layers"


@dataclass(frozen=True)
class Family:
    """The defaults describe a family with no entry, which takes the unbatched path."""

    packed: bool = False  # its blocks can run on packed tokens
    scales_embeddings: bool = False  # by the square root of the hidden size
    offset_norms: bool = False  # the Hub stores a norm's weight less 1
    saved_head_wins: bool = False  # mlx-lm uses a saved `lm_head` even if embeddings are tied
    # How mlx-lm's tensors differ from the Hub's. None if that is not known.
    hub_layout: Literal["same", "stacked_experts", "qwen3_5"] | None = None
    text_blocks: str | None = None  # where transformers keeps the blocks, when loaded for text
    vision_blocks: str | None = None  # and when loaded with the vision tower
    image_processor: Literal["qwen", "idefics"] | None = None  # None: --vlm cannot train it
    classifier: str | None = None  # its transformers class's prefix, if it can be a reward model
    is_encoder: bool = False


FAMILIES = {
    "llama": Family(packed=True, hub_layout="same", text_blocks=_TEXT, classifier="Llama"),
    "mistral": Family(packed=True, hub_layout="same", text_blocks=_TEXT),
    "qwen2": Family(packed=True, hub_layout="same", text_blocks=_TEXT, classifier="Qwen2"),
    "qwen3": Family(packed=True, hub_layout="same", text_blocks=_TEXT, classifier="Qwen3"),
    "qwen3_moe": Family(packed=True, hub_layout="stacked_experts", text_blocks=_TEXT),
    "qwen3_5": Family(
        packed=True,
        offset_norms=True,
        hub_layout="qwen3_5",
        text_blocks=_TEXT,
        vision_blocks=_NESTED,
    ),
    "qwen3_5_moe": Family(packed=True),
    "gemma3": Family(
        packed=True, scales_embeddings=True, text_blocks=_NESTED, vision_blocks=_NESTED
    ),
    "gemma3_text": Family(
        packed=True,
        scales_embeddings=True,
        saved_head_wins=True,
        hub_layout="same",
        text_blocks=_TEXT,
    ),
    **dict.fromkeys(("gemma2", "phi3", "smollm3"), Family(hub_layout="same", text_blocks=_TEXT)),
    **dict.fromkeys(
        ("qwen2_vl", "qwen2_5_vl", "qwen3_vl"),
        Family(image_processor="qwen", vision_blocks=_NESTED),
    ),
    **dict.fromkeys(
        ("idefics3", "smolvlm"),
        Family(image_processor="idefics", vision_blocks="model.text_model.layers"),
    ),
    "bert": Family(classifier="Bert", is_encoder=True),
    "distilbert": Family(classifier="DistilBert", is_encoder=True),
}


def family_of(config: Mapping[str, Any]) -> Family:
    return FAMILIES.get(config["model_type"], Family())


def can_pack(config: Mapping[str, Any]) -> bool:
    """A model that brings its own code may differ from its family in any way."""
    return family_of(config).packed and "model_file" not in config
