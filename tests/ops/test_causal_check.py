import mlx.core as mx
import pytest

from pmetal.ops import causal
from pmetal.ops.causal_check import CASES, check_backward
from tests.emulator import REAL_GPU


@pytest.mark.skipif(not REAL_GPU, reason="only Metal has the fused backward pass")
@pytest.mark.parametrize(("dtype", "head_size"), CASES, ids=str)
def test_metals_fused_backward_pass_gives_the_unfused_gradient(dtype, head_size):
    result = check_backward(dtype, head_size)
    assert result.fault is None
    assert result.fused or dtype == mx.float32


def test_the_check_passes_on_this_device_with_more_queries_than_a_tile():
    result = check_backward(mx.float32, 64, queries=causal.TILE + 3, keys=causal.TILE + 40)
    assert result.fault is None and result.error < 1e-4


def test_a_mask_that_is_aligned_to_the_first_key_is_caught(monkeypatch):
    def misaligned(q, k, v, scoring):
        mask = mx.arange(q.shape[2])[:, None] >= mx.arange(k.shape[2])
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=scoring.scale, mask=mask)

    monkeypatch.setattr(causal, "_attend", misaligned)
    assert "differs" in check_backward(mx.bfloat16, 64, queries=17, keys=29).fault
