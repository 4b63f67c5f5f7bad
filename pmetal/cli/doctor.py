"""`pmetal doctor`: describes this machine, and checks the Metal kernels on it."""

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
    if any(check["fault"] for check in report["attention_backward"]):
        raise RunError(
            "MLX's attention gives wrong gradients on this machine, so training here cannot be "
            "trusted. Try another version of MLX, and please report it, with this output."
        )
    if wrong := sorted({check["kernel"] for check in report["trials"] if check["fault"]}):
        raise RunError(
            f"These kernels are wrong on this machine: {', '.join(wrong)}. Training uses plain "
            "MLX in their place. Please report it, with this output."
        )


def _examine() -> dict[str, Any]:
    import psutil

    from pmetal.ops import causal_check, device, dispatch, registry

    variants = (
        [v for kernel in registry.KERNELS.values() for v in kernel.variants]
        if device.on_gpu()
        else []
    )
    hidden = not variants or not sys.stderr.isatty()
    with click.progressbar(
        variants, label="Checking kernels", file=sys.stderr, hidden=hidden
    ) as bar:
        checks = {
            variant: dispatch.run_check(registry.KERNELS[variant.kernel], variant)
            for variant in bar
        }
    cases = causal_check.CASES if device.on_gpu() else []
    backward = [causal_check.check_backward(*case) for case in cases]
    rejected = {variant.kernel for variant, check in checks.items() if check.rejection}
    macos = platform.mac_ver()[0]
    return {
        "ok": not any(check.fault for check in checks.values())
        and not any(check.fault for check in backward),
        "versions": {"pmetal": __version__, "python": platform.python_version(), **_installed()},
        "system": f"macOS {macos} {platform.machine()}" if macos else platform.platform(),
        "device": device.name(),
        "memory": {
            "total_gb": psutil.virtual_memory().total / 1e9,
            "working_set_gb": device.working_set_bytes() / 1e9,
        },
        "blas": {"name": blas.load(), "gflops": device.blas_gflops()},
        "kernels": {
            k: "metal" if checks and k not in rejected else registry.FALLBACK
            for k in registry.KERNELS
        },
        "trials": [
            {"kernel": variant.kernel, "variant": str(variant), **dataclasses.asdict(check)}
            for variant, check in checks.items()
        ],
        "attention_backward": [dataclasses.asdict(check) for check in backward],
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
        "Kernels": ", ".join(
            f"{name}: {'metal' if choice == 'metal' else 'fallback'}"
            for name, choice in report["kernels"].items()
        ),
    }
    lines = [f"{label:<10}{text}" for label, text in facts.items()] + [""]
    if not report["trials"]:
        lines.append(
            "No Apple GPU: the Metal kernels were not run. Their plain-MLX fallbacks are in use."
        )
        return "\n".join(lines)
    lines.append(f"{'kernel':<11}{'error':<9}{'speed':<8}{'result':<8}variant")
    for check in report["trials"]:
        error = "-" if check["error"] is None else f"{check['error']:.1e}"
        speed = "-" if check["speedup"] is None else f"{check['speedup']:.2f}x"
        result = "WRONG" if check["fault"] else "slower" if check["speedup"] < 1 else "ok"
        lines.append(f"{check['kernel']:<11}{error:<9}{speed:<8}{result:<8}{check['variant']}")
        if check["fault"]:
            lines.append(f"{'':<11}{check['fault']}")
    lines += ["", "Error and speed are measured against the kernel's fallback in plain MLX.", ""]
    lines.append("MLX's attention backward pass, against the unfused gradient:")
    for check in report["attention_backward"]:
        error = "-" if check["error"] is None else f"{check['error']:.1e}"
        path = "fused" if check["fused"] else "unfused"
        result = "WRONG" if check["fault"] else "ok"
        lines.append(f"{path:<11}{error:<17}{result:<8}{check['variant']}")
        if check["fault"]:
            lines.append(f"{'':<11}{check['fault']}")
    return "\n".join(lines)
