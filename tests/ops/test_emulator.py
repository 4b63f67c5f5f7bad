"""Breaks one of Metal's rules at a time in a kernel, and checks that the emulator names it."""

import mlx.core as mx
import pytest

from pmetal.ops import attention, check, logprob, registry
from pmetal.ops.kv_format import KVFormat
from pmetal.ops.scoring import Scoring
from tests.emulator import REAL_GPU, as_gpu
from tests.emulator.compiler import CLANG, KernelError

pytestmark = pytest.mark.skipif(REAL_GPU, reason="a Mac runs the kernels on its GPU")

BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
VARIANTS = {
    "logprob": logprob.variant(mx.bfloat16, True),
    "sample": registry.KERNELS["sample"].variants[0],
    "attention": attention.variant(KVFormat(mx.float32, 32), 2),
    "lora": registry.KERNELS["lora"].variants[2],
}
LINTED = pytest.mark.skipif(not CLANG, reason="only clang keeps address spaces apart")


@pytest.mark.parametrize(
    ("kernel", "old", "new", "complaint"),
    [
        ("logprob", BARRIER, "", "`peaks` is read before it is written"),
        ("sample", "mem_threadgroup", "mem_none", "race on `scores`"),
        ("lora", "mem_threadgroup", "mem_none", "race on `sums`"),
        ("attention", "if (split >= splits) return;", "", "race on|out of bounds"),
        ("logprob", "if (me == 0) {", "if (me < 2) {", "race on `logprobs`"),
        ("logprob", BARRIER, f"{BARRIER} if (me < 32) {BARRIER}", "diverge"),
        ("logprob", "i < vocab ?", "i <= vocab ?", "out of bounds: byte 9002 of `logits`"),
        ("logprob", "float x[RUN];", "float x[RUN - 1];", "out of bounds"),
        ("logprob", "first + i < vocab; i++", "first + i + 1 < vocab; i++", "never written"),
        ("logprob", "peaks[LANES / SIMD];", "peaks[8192];", "32 KB"),
        ("logprob", "slopes[i] = T(", "slopes[i] = float(", "error:"),
        ("logprob", "const float inv_temp", "const double inv_temp", "poisoned"),
        ("logprob", "vocab - 1)", "int(vocab) - 1)", "ambiguous"),
        pytest.param(
            "logprob",
            "uint(tokens[row])",
            "uint(*static_cast<const device int*>(tokens))",
            "not allowed",
            marks=LINTED,
        ),
    ],
)
def test_a_mutant_is_caught(mutate, kernel, old, new, complaint):
    mutate(kernel, old, new)
    variant = VARIANTS[kernel]
    with as_gpu(), pytest.raises(KernelError, match=complaint):
        kernel = registry.KERNELS[variant.kernel]
        check._errors(kernel, kernel.random_arguments(dict(variant.template), 1, False))


def test_a_kernel_has_no_derivative_as_on_a_mac():
    def total(logits):
        return logprob.token_logprobs(logits, mx.array([1]), 1.0, True)[0].sum()

    with as_gpu(), pytest.raises(ValueError, match="Not implemented for CustomKernel"):
        mx.grad(total)(mx.zeros((1, 9)))


def test_a_kv_buffer_that_mlx_would_copy_is_refused():
    pool, table = mx.ones((32, 2, 2, 64))[..., :32], mx.array([[4, 4, 0, 0]])
    with as_gpu(), pytest.raises(AssertionError, match="would copy pool0"):
        stored = KVFormat(mx.float32, 32)
        attention.paged_attention(mx.ones((1, 4, 32)), [pool], table, stored, Scoring(1.0))
