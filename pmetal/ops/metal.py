"""Loads the kernels' Metal source, and launches them."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import mlx.core as mx

# Each source file has its functions above this line, and below it the kernel's body, for which MLX
# writes the signature. A kernel that takes a second launch has a second body, with a name.
_BODY = re.compile(r"// ---- kernel body(?:: (\w+))? ----\n")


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
    body: str | None = None,
) -> list[mx.array]:
    """Launches a grid of `groups` threadgroups. MLX copies any input that is not row-contiguous."""
    return _build(variant.kernel, body, tuple(inputs), tuple(outputs))(
        inputs=list(inputs.values()),
        template=list(variant.template),
        output_shapes=[shape for shape, _ in outputs.values()],
        output_dtypes=[dtype for _, dtype in outputs.values()],
        grid=(threads, *groups),
        threadgroup=(threads, 1, 1),
    )


@functools.cache
def _build(kernel: str, body: str | None, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> Any:
    header, *rest = _BODY.split(source(kernel))
    text = dict(zip(rest[::2], rest[1::2], strict=True))[body]
    options = {"math_mode": "safe"}  # fast math would drop infinities and NaNs
    return mx.fast.metal_kernel(
        f"pmetal_{body or kernel}", inputs, outputs, text, header, compile_options=options
    )
