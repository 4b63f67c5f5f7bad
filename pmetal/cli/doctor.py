"""`pmetal doctor`: what pmetal runs on, and whether its Metal kernels are right there."""

import dataclasses
import importlib.metadata
import platform
import sys
from typing import Any

import click

from pmetal import __version__, blas
from pmetal.cli.options import print_json
from pmetal.errors import RunError

_PACKAGES = ("mlx", "mlx-lm", "mlx-vlm", "transformers", "numpy")


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def doctor(as_json: bool) -> None:
    """Check the device, BLAS and the Metal kernels. Paste the output into a bug report."""
    report = _examine()
    if as_json:
        print_json(report)
    else:
        click.echo(_render(report))
    if wrong := sorted({trial["kernel"] for trial in report["trials"] if trial["fault"]}):
        raise RunError(
            f"These kernels are wrong on this machine: {', '.join(wrong)}. Training uses plain "
            "MLX in their place. Please report it, with this output."
        )


def _examine() -> dict[str, Any]:
    import psutil

    from pmetal.ops import device, dispatch, registry

    variants = (
        [v for kernel in registry.KERNELS.values() for v in kernel.variants]
        if device.on_gpu()
        else []
    )
    hidden = not variants or not sys.stderr.isatty()
    with click.progressbar(variants, label="Trying kernels", file=sys.stderr, hidden=hidden) as bar:
        tried = {
            variant: dispatch.run_check(registry.KERNELS[variant.kernel], variant)
            for variant in bar
        }
    lost = {variant.kernel for variant, trial in tried.items() if trial.objection}
    macos = platform.mac_ver()[0]
    return {
        "ok": not any(trial.fault for trial in tried.values()),
        "versions": {"pmetal": __version__, "python": platform.python_version(), **_installed()},
        "system": f"macOS {macos} {platform.machine()}" if macos else platform.platform(),
        "device": device.name(),
        "memory": {
            "total_gb": psutil.virtual_memory().total / 1e9,
            "working_set_gb": device.working_set_bytes() / 1e9,
        },
        "blas": {"name": blas.load(), "gflops": device.blas_gflops()},
        "kernels": {
            k: "metal" if tried and k not in lost else registry.FALLBACK for k in registry.KERNELS
        },
        "trials": [
            {"kernel": variant.kernel, "variant": str(variant), **dataclasses.asdict(trial)}
            for variant, trial in tried.items()
        ],
    }


def _installed() -> dict[str, str]:
    found = {name: list(importlib.metadata.distributions(name=name)) for name in _PACKAGES}
    return {name: copies[0].version for name, copies in found.items() if copies}


def _render(report: dict[str, Any]) -> str:
    memory, library = report["memory"], report["blas"]
    facts = {
        "Versions": ", ".join(map(" ".join, report["versions"].items())),
        "System": report["system"],
        "Device": report["device"],
        "Memory": f"{memory['total_gb']:.1f} GB, {memory['working_set_gb']:.1f} usable by MLX",
        "BLAS": f"{library['name']}, {library['gflops']:.0f} GFLOP/s in float32 on the CPU",
        "Kernels": ", ".join(map(": ".join, report["kernels"].items())),
    }
    lines = [f"{label:<10}{text}" for label, text in facts.items()] + [""]
    if not report["trials"]:
        lines.append(
            "No Apple GPU: the Metal kernels were not run. Their plain-MLX fallbacks are in use."
        )
        return "\n".join(lines)
    lines.append(f"{'kernel':<11}{'error':<9}{'speed':<8}{'result':<8}variant")
    for trial in report["trials"]:
        error = "-" if trial["error"] is None else f"{trial['error']:.1e}"
        speed = "-" if trial["speedup"] is None else f"{trial['speedup']:.2f}x"
        result = "WRONG" if trial["fault"] else "slower" if trial["speedup"] < 1 else "ok"
        lines.append(f"{trial['kernel']:<11}{error:<9}{speed:<8}{result:<8}{trial['variant']}")
        if trial["fault"]:
            lines.append(f"{'':<11}{trial['fault']}")
    return "\n".join([*lines, "", "Error and speed are against the kernel's plain-MLX fallback."])
