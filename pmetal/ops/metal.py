"""Finds the Metal source, and launches it."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import mlx.core as mx

_BODY = "// ---- kernel body ----\n"  # above it, functions; below it, what MLX gives a signature


@dataclass(frozen=True)
class Variant:
    """A kernel with its template arguments. Apple's compiler builds each one separately."""

    kernel: str
    template: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, kernel: str, **template: mx.Dtype | int | bool) -> Self:
        return cls(kernel, tuple(template.items()))

    def __str__(self) -> str:
        words = []
        for name, value in self.template:
            if isinstance(value, mx.Dtype):
                words.append(str(value).removeprefix("mlx.core."))
            elif value:
                words.append(name.lower() if value is True else f"{name.lower()}={value}")
        return " ".join(words)


def source(kernel: str) -> str:
    here = Path(__file__).resolve().parent
    in_wheel, in_checkout = here / "kernels", here.parents[1] / "kernels"
    folder = in_wheel if in_wheel.is_dir() else in_checkout
    return "\n".join((folder / f"{name}.metal").read_text("utf-8") for name in ("common", kernel))


def launch(
    variant: Variant,
    inputs: dict[str, mx.array],
    outputs: dict[str, tuple[tuple[int, ...], mx.Dtype]],
    threads: int,
    groups: tuple[int, int],
) -> list[mx.array]:
    """Runs a y by z grid of threadgroups. MLX first copies an input that is not row-contiguous."""
    return _build(variant.kernel, tuple(inputs), tuple(outputs))(
        inputs=list(inputs.values()),
        template=list(variant.template),
        output_shapes=[shape for shape, _ in outputs.values()],
        output_dtypes=[dtype for _, dtype in outputs.values()],
        grid=(threads, *groups),
        threadgroup=(threads, 1, 1),
    )


@functools.cache
def _build(kernel: str, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> Any:
    header, body = source(kernel).split(_BODY)
    options = {"math_mode": "safe"}  # masked logits are infinite, and a NaN has to show
    return mx.fast.metal_kernel(
        f"pmetal_{kernel}", inputs, outputs, body, header, compile_options=options
    )
