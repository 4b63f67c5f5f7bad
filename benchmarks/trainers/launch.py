"""Builds each peer's environment, and runs a trainer while watching its memory."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from benchmarks.trainers import run_pmetal
from benchmarks.trainers.job import ROOT, Job, Report, Step

HOME = ROOT / ".peers"
SPARE_BYTES = 10**9  # a trainer that leaves less is stopped, before it takes the machine down
_MLX = (
    "mlx==0.32.5; sys_platform == 'darwin'",
    "mlx[cpu]==0.32.5; sys_platform == 'linux'",
    "scipy-openblas32; sys_platform == 'linux'",
    "mlx-lm==0.32.2",
)
_TRANSFORMERS = "transformers==5.27.1"


@dataclass(frozen=True)
class Peer:
    runner: str
    requirements: tuple[str, ...]


PEERS = {
    "mlx-lm-lora": Peer("run_mlx_lm_lora", ("mlx-lm-lora==5.10.2", *_MLX, _TRANSFORMERS)),
    "trl": Peer("run_trl", ("trl==1.20.0", "peft==0.22.0", "torch==2.16.0", _TRANSFORMERS)),
    "inductive-mlxrl": Peer("run_mlxrl", ("inductive-mlxrl==0.2.4", *_MLX, _TRANSFORMERS)),
    "unsloth": Peer(
        "run_unsloth",
        ("unsloth==2026.10.9", "unsloth-zoo==2026.12.13", *_MLX, "transformers==5.17.0"),
    ),
}
TRAINERS = ("pmetal", *PEERS)


def environment(name: str) -> Path:
    """The peer's Python, installed now unless its requirements are already there."""
    folder = HOME / name
    python, stamp = folder / "bin" / "python", folder / "requirements.txt"
    requirements = PEERS[name].requirements
    if not (stamp.exists() and stamp.read_text() == "\n".join(requirements)):
        uv = shutil.which("uv") or shutil.which("uv", path=ROOT / ".tools" / "bin")
        if uv is None:
            raise RuntimeError("uv builds the peers' environments. Install it: pip install uv")
        subprocess.run([uv, "venv", "-q", "--clear", "-p", sys.executable, folder], check=True)
        subprocess.run([uv, "pip", "install", "-q", "-p", python, *requirements], check=True)
        stamp.write_text("\n".join(requirements))
    return python


def run(name: str, job: Job) -> tuple[Report, float]:
    """Returns the trainer's report, and the peak resident GB of its processes together."""
    folder = Path(job.folder)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    if name == "pmetal":
        peak = watch(run_pmetal.command(job), folder / "log.txt")
        return run_pmetal.read(job), peak
    (folder / "job.json").write_text(json.dumps(asdict(job)))
    module = f"benchmarks.trainers.{PEERS[name].runner}"
    command = [str(environment(name)), "-m", module, str(folder / "job.json")]
    peak = watch(command, folder / "log.txt")
    report = json.loads((folder / "report.json").read_text())
    return Report(**report | {"steps": [Step(**step) for step in report["steps"]]}), peak


def watch(command: list[str], log: Path) -> float:
    with log.open("w") as output:
        process = psutil.Popen(command, cwd=ROOT, stdout=output, stderr=output)
    peak, listed = 0, 0.0
    tree = [process]
    try:
        while process.poll() is None:
            with suppress(psutil.Error):  # one has just ended
                if time.monotonic() > listed + 0.5:  # listing costs far more than reading
                    tree, listed = [process, *process.children(recursive=True)], time.monotonic()
                peak = max(peak, sum(member.memory_info().rss for member in tree))
            if psutil.virtual_memory().available < SPARE_BYTES:
                raise RuntimeError(f"stopped at {peak / 1e9:.1f} GB, as the machine ran out")
            time.sleep(0.02)
    finally:
        if process.poll() is None:
            process.kill()
            process.wait()
    if process.returncode:
        raise RuntimeError(f"exit status {process.returncode}; see {log}")
    return peak / 1e9
