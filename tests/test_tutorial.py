import json
import re
import runpy
import shlex
from pathlib import Path

import pytest

from tests import tiny
from tests.cli.commands import invoke
from tests.export.gguf.bases import base_model

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = pytest.mark.slow


def blocks(page, language, model):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    text = text.replace(MODEL, str(model))
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def test_the_tutorials_commands_run_as_written(tmp_path, monkeypatch):
    (tmp_path / "datasets").symlink_to(ROOT / "datasets")
    monkeypatch.chdir(tmp_path)
    model = base_model(tmp_path / "base", "llama")  # with a tokenizer that GGUF can hold
    lines = "".join(blocks("tutorial.md", "sh", model)).replace("\\\n", "").splitlines()
    commands = [shlex.split(line, comments=True) for line in lines]
    assert {c[1] for c in commands} == {"train", "grpo", "eval", "report", "chat", "export"}
    for program, *arguments in commands:
        assert program == "pmetal"
        invoke(*arguments)
    assert json.loads(Path("output/sums/summary.json").read_text())["ok"]
    assert Path("output/sums.html").is_file()
    assert Path("output/sums-model/model.gguf").is_file()


def test_the_python_example_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text(blocks("python.md", "python", tiny.checkpoint("llama"))[0])
    names = runpy.run_path("example.py", run_name="__main__")
    assert names["run"]["steps"] == 2 and names["result"]["problems"] == 20
