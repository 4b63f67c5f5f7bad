"""How the paged KV cache stores a token: its keys and values side by side, as one record.

One scatter then writes a layer's new tokens, whether or not they are quantised.
"""

import math
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from pmetal.ops import dispatch, metal
from pmetal.ops.check import Kernel

_THREADS = 32  # as in quantise.metal


def group_size(head_size: int) -> int:
    """Returns how many quantised elements share a scale and a bias."""
    return 64 if head_size % 64 == 0 else 32


@dataclass(frozen=True)
class KVFormat:
    """Describes records of shape [2, kv heads, width]: the keys, and then the values.

    If `bits` is not 0, a head is uint32: the codes of `mx.quantize`, and then each group's scale
    and bias in `dtype`.
    """

    dtype: mx.Dtype
    size: int  # of a head
    bits: int = 0

    @classmethod
    def of(cls, template: dict[str, Any]) -> "KVFormat":
        return cls(template["T"], template["SIZE"], template["BITS"])

    @property
    def template(self) -> dict[str, Any]:
        group = group_size(self.size) if self.bits else 0
        return {"T": self.dtype, "SIZE": self.size, "BITS": self.bits, "GROUP": group}

    @property
    def width(self) -> int:
        factors = self.size // group_size(self.size) * self.dtype.size // 2
        return self.size * self.bits // 32 + factors if self.bits else self.size

    def empty(self, tokens: int, kv_heads: int) -> mx.array:
        return mx.zeros((tokens, 2, kv_heads, self.width), mx.uint32 if self.bits else self.dtype)

    def pack(self, keys: mx.array, values: mx.array) -> mx.array:
        """Makes records from keys and values, each [tokens, kv heads, head size]."""
        if self.bits:
            return dispatch.choose(KERNEL, variant(self))(keys, values, self)
        return _side_by_side(keys, values)

    def unpack(self, records: mx.array) -> mx.array:
        """Returns records [..., width] as [..., head size]. Quantised ones become float32."""
        if not self.bits:
            return records
        codes, factors = mx.split(records, [self.size * self.bits // 32], axis=-1)
        factors = factors.view(self.dtype).astype(mx.float32)
        scales, biases = factors[..., ::2], factors[..., 1::2]
        return mx.dequantize(codes, scales, biases, group_size(self.size), self.bits)


def _side_by_side(keys: mx.array, values: mx.array) -> mx.array:
    """Stacks in one launch, where `mx.stack` takes one for each array."""
    return mx.where(mx.array([[[True]], [[False]]]), keys[:, None], values[:, None])


def variant(kv_format: KVFormat) -> metal.Variant:
    return metal.Variant.of("quantise", **kv_format.template)


def fused(keys: mx.array, values: mx.array, kv_format: KVFormat) -> mx.array:
    tokens, kv_heads, size = keys.shape
    return metal.launch(
        variant(kv_format),
        inputs={"keys": keys, "values": values},
        outputs={"records": ((tokens, 2, kv_heads, kv_format.width), mx.uint32)},
        threads=_THREADS,
        groups=(math.ceil(2 * keys.size / group_size(size) / _THREADS), 1),
    )[0]


def fallback(keys: mx.array, values: mx.array, kv_format: KVFormat) -> mx.array:
    both = _side_by_side(keys, values)
    codes, *factors = mx.quantize(both, group_size(kv_format.size), kv_format.bits)
    paired = mx.stack(factors, axis=-1).flatten(-2).astype(kv_format.dtype)
    return mx.concatenate([codes, paired.view(mx.uint32)], axis=-1)


def _random_arguments(template: dict[str, Any], rows: int, full_size: bool) -> list[Any]:
    """Each group lies near a grid whose step is a power of 2, so no result hangs on rounding."""
    random, kv_format = np.random.default_rng(0), KVFormat.of(template)
    steps, groups = 2**kv_format.bits - 1, (2, rows, 8, kv_format.size // template["GROUP"])
    codes = random.integers(1, steps, (*groups, template["GROUP"])).astype(np.float32)
    codes += random.choice([-0.25, 0, 0.25], codes.shape)
    codes[..., :2] = 0, steps
    zero = random.integers(0, steps + 1, (*groups, 1))
    x = (random.permuted(codes, axis=-1) - zero) * 2.0 ** random.integers(-6, 2, (*groups, 1))
    return [*mx.array(x).astype(kv_format.dtype).flatten(-2), kv_format]


_FORMATS = [KVFormat(mx.bfloat16, 128, 8), KVFormat(mx.float16, 64, 4), KVFormat(mx.float32, 32, 2)]
KERNEL = Kernel(fused, fallback, _random_arguments, [variant(each) for each in _FORMATS])
