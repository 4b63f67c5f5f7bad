"""Chooses between each Metal kernel and its twin, by a trial on this machine."""

import contextlib
import dataclasses
import hashlib
import logging
import platform
from pathlib import Path

import mlx.core as mx
from pydantic import TypeAdapter

from pmetal import __version__
from pmetal.errors import InputError
from pmetal.files import cache_folder, write_atomically
from pmetal.ops import device, metal
from pmetal.ops.metal import Variant

log = logging.getLogger(__name__)

KERNELS = ("logprob", "sample", "attention")


@dataclasses.dataclass(frozen=True)
class Trial:
    """How one variant of a kernel did against its twin."""

    fault: str | None  # why it is wrong; None if it is right
    error: float | None = None
    speedup: float | None = None

    @property
    def objection(self) -> str | None:
        if self.speedup is not None and self.speedup < 1:
            return f"runs at {self.speedup:.2f} times the speed of plain MLX"
        return self.fault


_TRIAL_JSON = TypeAdapter(Trial)
_passed: set[Variant] = set()
_replaced: dict[str, str] = {}  # kernel -> why it is not used at all
_declined: set[str] = set()  # kernels that met an input which they do not take


def use_metal(variant: Variant) -> bool:
    """Tries a variant when it is first met. One that fails puts its whole kernel out of use.

    A trial evaluates only arrays of its own, so it can run inside `mx.grad` or `mx.compile`.
    """
    if not device.on_gpu() or variant.kernel in _replaced:
        return False
    if variant not in _passed:
        if objection := (_recall(variant) or try_afresh(variant)).objection:
            reason = f"the {variant.kernel} kernel ({variant}) {objection}"
            _replaced[variant.kernel] = reason
            log.warning("Using plain MLX, since %s. `pmetal doctor` tries it again.", reason)
            return False
        _passed.add(variant)
    return True


def decline(kernel: str, what: str) -> None:
    """Notes that a call goes to the twin because the kernel does not take `what`."""
    if device.on_gpu() and kernel not in _declined:
        _declined.add(kernel)
        log.info("Using plain MLX, since the %s kernel does not take %s.", kernel, what)


def settle() -> None:
    """Tries each kernel now, so that its notice and its delay come before the first step."""
    if device.on_gpu():
        from pmetal.ops import trials  # which imports the kernels, which import this

        for kernel in KERNELS:
            use_metal(trials.VARIANTS[kernel][0])


def choices() -> dict[str, str]:
    """For each kernel, "metal", or "twin" if any call has gone to plain MLX."""
    settle()
    on_twin = {*_replaced, *_declined} if device.on_gpu() else set(KERNELS)
    return {kernel: "twin" if kernel in on_twin else "metal" for kernel in KERNELS}


def require_fused_logp() -> None:
    from pmetal.ops import trials

    if all(map(use_metal, trials.VARIANTS["logprob"])):
        return
    reason = _replaced.get("logprob", f"it needs an Apple GPU, and this is {device.name()}")
    raise InputError(
        f"--require-fused-logp asks for the Metal log-prob kernel, but {reason}. "
        "Leave the flag out to train with plain MLX, which computes the same values."
    )


def try_afresh(variant: Variant) -> Trial:
    """Runs the trial, and keeps its result for later runs."""
    from pmetal.ops import trials

    trial = trials.run(variant)
    with contextlib.suppress(OSError):  # with no cache, the next run only repeats the trial
        path = _record(variant)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _TRIAL_JSON.dump_json(trial))
    return trial


def _recall(variant: Variant) -> Trial | None:
    try:
        return _TRIAL_JSON.validate_json(_record(variant).read_bytes())
    except (OSError, ValueError):
        return None


def _record(variant: Variant) -> Path:
    system = (device.name(), platform.release(), mx.__version__, __version__)  # type: ignore[attr-defined]
    digest = hashlib.sha256(repr((system, str(variant), metal.source(variant.kernel))).encode())
    return cache_folder() / "kernels" / f"{variant.kernel}-{digest.hexdigest()[:24]}.json"
