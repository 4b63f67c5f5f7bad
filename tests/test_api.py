import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import pmetal
from pmetal import blas
from tests import tiny
from tests.cli.commands import SUMS, events

SMALL = {"dataset": SUMS, "system_prompt": "", "max_completion_length": 3}


def python(*arguments, cwd=None):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return done


def reinforce(output, offset=100):
    def ids(completion_ids, **_):
        return [offset + sum(ids) / 1000 for ids in completion_ids]

    return pmetal.grpo(model=tiny.checkpoint(), reward=[ids], max_steps=1, output=output, **SMALL)


def test_importing_the_package_loads_no_library():
    modules = set(python("-c", "import sys, pmetal; print(*sys.modules)").stdout.split())
    assert "pmetal.errors" in modules and not modules & {"mlx", "pydantic", "numpy", "click"}
    assert {"grpo", "train", "evaluate"} <= set(dir(pmetal)) and not hasattr(pmetal, "ppo")


def test_a_closure_and_a_list_train_alike_in_an_event_loop_and_in_a_thread(tmp_path):
    async def cell():
        return reinforce(tmp_path / "loop")

    summary = asyncio.run(cell())
    assert summary == json.loads((tmp_path / "loop/summary.json").read_text())
    assert 100 < summary["reward_mean"] < 101
    with ThreadPoolExecutor() as pool:
        pool.submit(reinforce, str(tmp_path / "thread")).result()
    assert events(tmp_path / "thread", "step")[0]["grad_norm"] > 0
    loop, thread = (
        (tmp_path / n / "adapters.safetensors").read_bytes() for n in ("loop", "thread")
    )
    assert loop == thread


def test_keywords_override_a_config_file_and_a_result_feeds_the_next_call(tmp_path):
    (tmp_path / "run.toml").write_text(f'model = "{tiny.checkpoint()}"\nmax_steps = 9')
    warm = pmetal.train(config=tmp_path / "run.toml", max_steps=1, output=tmp_path / "w", **SMALL)
    assert (warm["method"], warm["steps"]) == ("sft", 1)
    result = pmetal.evaluate(adapter=warm["output"], num_generations=2, **SMALL)
    assert result["problems"] == len(SUMS) and "pass@2" in result["adapter"]


def test_a_mistake_raises_an_input_error():
    with pytest.raises(pmetal.InputError, match="Did you mean 'learning_rate'"):
        pmetal.grpo(model="m", dataset=SUMS, learning_rat=1e-4)


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_sees_each_warning_once(tmp_path):
    held_out = [*SUMS, {"problem": "9+9", "solution": "18"}]
    script = f"""
import pmetal

def ids(completion_ids, **_):
    return list(map(sum, completion_ids))

for _ in range(2):
    run = pmetal.grpo(
        model={str(tiny.checkpoint())!r}, reward=ids, max_steps=1, eval_dataset={held_out},
        **{SMALL}
    )
    print(run["output"])
"""
    (tmp_path / "script.py").write_text(script)
    done = python("script.py", cwd=tmp_path)
    assert done.stdout.split() == ["output/grpo", "output/grpo-2"]
    assert done.stderr.count("Warning: 8 of 9 evaluation problems") == 2


@pytest.mark.skipif(sys.platform != "linux", reason="a Mac has Accelerate")
def test_mlx_imported_first_has_the_reference_blas_unless_a_fast_one_came_before():
    late = "import mlx.core, pmetal.blas; print(pmetal.blas.load())"
    assert python("-c", late).stdout.strip() == blas.REFERENCE
    early = f"import runpy; runpy.run_path({blas.__file__!r})['load'](); {late}"
    is_fast = python("-c", early).stdout.strip() != blas.REFERENCE
    assert is_fast == (blas.load() != blas.REFERENCE)


@pytest.mark.slow
def test_a_type_checker_knows_the_keywords(tmp_path):
    calls = [
        "pmetal.grpo(model=Path('m'), dataset=[{'problem': 'a'}], reward=[len, 'format'])",
        "pmetal.grpo(model='m', algorithm='ppo')",
        "pmetal.evaluate(model='m', lora_r=8)",
    ]
    (tmp_path / "user.py").write_text(
        "\n".join(["import pmetal; from pathlib import Path", *calls])
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "user.py"]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    assert [line.split(":")[1] for line in lines if ": error:" in line] == ["3", "4"]
