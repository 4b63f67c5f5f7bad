"""Reads from a model's config how many tokens its context holds."""

from typing import Any

_LENGTHS = ("max_position_embeddings", "n_positions", "max_sequence_length", "seq_length")


def context_length(config: dict[str, Any]) -> int | None:
    """Returns the most tokens that fit, or None if there is no limit, as for a recurrent model."""
    config = config | (config.get("text_config") or {})
    lengths = (config[key] for key in _LENGTHS if isinstance(config.get(key), int))
    if (length := next(lengths, 0)) < 2:
        return None
    # RoPE scaling stretches the context, and some configs leave the unstretched length in place.
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    is_stretched = rope.get("rope_type", rope.get("type")) in ("llama3", "longrope")
    if is_stretched or str(config.get("model_type")).startswith("gemma3"):
        return length
    original = rope.get("original_max_position_embeddings") or length
    return max(length, int(original * (rope.get("factor") or 1)))
