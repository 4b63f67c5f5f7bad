"""Builds pmetal, installs it in a new environment and runs it, as a user would."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.programs import UV
from tests.tiny import checkpoint

ROOT = Path(__file__).parents[1]
FIND_KERNELS = """
import pathlib, pmetal.ops
print(*sorted(p.name for p in pathlib.Path(pmetal.ops.__file__).parent.rglob("*.metal")))
"""


def run(*command, cwd):
    done = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def one_step(pmetal, output, *flags, cwd):
    arguments = ["-m", checkpoint(), "-d", ROOT / "datasets" / "addition.jsonl", "-o", output]
    short = ["--max-steps", 1, "--max-completion-length", 4, "--json"]
    return json.loads(run(*pmetal, "grpo", *arguments, *short, *flags, cwd=cwd))


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_and_has_its_kernels(source, tmp_path):
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(UV, "build", "--wheel", "--out-dir", tmp_path, ROOT, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    run(UV, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    pins = ["-c", ROOT / "constraints.txt"]
    run(UV, "pip", "install", "--python", "env", *pins, package, cwd=tmp_path)

    programs = tmp_path / "env" / "bin"
    assert one_step([programs / "pmetal"], "run", cwd=tmp_path)["ok"]
    assert (tmp_path / "run" / "adapters.safetensors").is_file()
    shipped = run(programs / "python", "-c", FIND_KERNELS, cwd=tmp_path).split()
    assert shipped == sorted(path.name for path in (ROOT / "kernels").glob("*.metal")) != []


@pytest.mark.slow
@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
def test_every_dependency_is_pinned_and_has_a_wheel_for_macos_14(python, monkeypatch):
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", "14.0")  # the oldest that MLX supports
    wanted = ["pyproject.toml", "--all-extras", "-c", "constraints.txt", "--only-binary", ":all:"]
    mac = ["--python-platform", "aarch64-apple-darwin", "--python-version", python]
    resolved = run(UV, "pip", "compile", *wanted, *mac, "--no-header", "--no-annotate", cwd=ROOT)
    assert "mlx-metal" in resolved
    assert set(resolved.split()) <= set((ROOT / "constraints.txt").read_text().split())


@pytest.mark.slow
def test_the_repositorys_kernels_and_datasets_folders_shadow_no_package(tmp_path):
    assert one_step([sys.executable, "-m", "pmetal"], tmp_path / "run", cwd=ROOT)["ok"]


@pytest.mark.slow
def test_three_steps_run_on_gsm8k_as_it_is(public_data, tmp_path):
    flags = {
        "--model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "--dataset": public_data / "gsm8k" / "train.jsonl",
        "--max-steps": 3,
        "--prompts-per-step": 1,
        "--num-generations": 2,
        "--max-completion-length": 8,
        "--beta": 0.001,
    }
    arguments = [f"{flag}={value}" for flag, value in flags.items()]
    summary = json.loads(
        run(sys.executable, "-m", "pmetal", "grpo", *arguments, "--json", cwd=tmp_path)
    )
    assert (summary["ok"], summary["steps"], summary["problems"]) == (True, 3, 2000)
