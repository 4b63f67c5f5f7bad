"""Lists the Metal kernels, and says which of them are in use on this machine."""

from pmetal.errors import InputError
from pmetal.ops import (
    attention,
    device,
    dispatch,
    expert_lora,
    kv_format,
    logprob,
    lora,
    sample,
    swiglu,
)

KERNELS = {
    "logprob": logprob.KERNEL,
    "sample": sample.KERNEL,
    "attention": attention.KERNEL,
    "swiglu": swiglu.KERNEL,
    "quantise": kv_format.KERNEL,
    "lora": lora.KERNEL,
    "expert_lora": expert_lora.KERNEL,
}
FALLBACK = "twin"  # the spelling in summary.json and in `pmetal doctor --json`


def check_kernels() -> None:
    """Checks each kernel now, so that the delay and any warning come before the first step."""
    for kernel in KERNELS.values():
        dispatch.choose(kernel, kernel.variants[0])


def choices() -> dict[str, str]:
    """Maps each kernel to "metal", or to `FALLBACK` if any call has used its fallback."""
    check_kernels()
    unused = {*dispatch.replaced, *dispatch.declined} if device.on_gpu() else KERNELS
    return {name: FALLBACK if name in unused else "metal" for name in KERNELS}


def require_fused_logp() -> None:
    kernel = logprob.KERNEL
    if all(dispatch.choose(kernel, variant) is kernel.fused for variant in kernel.variants):
        return
    reason = dispatch.replaced.get("logprob", f"it needs an Apple GPU, and this is {device.name()}")
    raise InputError(
        f"--require-fused-logp asks for the Metal log-prob kernel, but {reason}. "
        "Leave the flag out to train with plain MLX, which computes the same values."
    )
