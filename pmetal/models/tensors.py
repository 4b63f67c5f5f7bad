"""Named tensors as safetensors bytes, so that Python does the writing and sees its errors."""

import io
import typing

import mlx.core as mx

Tensors = dict[str, mx.array]


def tensor_bytes(tensors: Tensors) -> bytes:
    buffer = io.BytesIO()
    mx.save_safetensors(buffer, dict(sorted(tensors.items())), {"format": "mlx"})
    return buffer.getvalue()


def tensors_from(content: bytes) -> Tensors:
    buffer = io.BytesIO(content)
    buffer.name = "tensors.safetensors"  # MLX reads the format from it
    tensors = typing.cast(Tensors, mx.load(buffer))
    mx.eval(tensors)
    return tensors
