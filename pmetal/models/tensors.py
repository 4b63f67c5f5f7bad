"""Named tensors as safetensors bytes, so that Python does the writing and sees its errors."""

import io

import mlx.core as mx

Tensors = dict[str, mx.array]


def tensor_bytes(tensors: Tensors) -> bytes:
    buffer = io.BytesIO()
    mx.save_safetensors(buffer, dict(sorted(tensors.items())), {"format": "mlx"})
    return buffer.getvalue()
