import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pmetal.checkpoints.folder import claim
from pmetal.config.sections import RunSettings
from pmetal.errors import InputError
from tests.training import runs
from tests.training.runs import logged_steps, start


@pytest.fixture(autouse=True)
def in_an_empty_directory(tmp_path, monkeypatch):
    runs.use_reward(monkeypatch)
    monkeypatch.chdir(tmp_path)


def claimed(adapter=None, **given):
    return claim(RunSettings(**given), "grpo", {"--adapter": adapter})


def test_without_a_name_each_run_gets_the_next_folder_and_resume_takes_the_newest(tmp_path):
    outputs = [start(tmp_path, output=None, max_steps=1)["output"] for _ in range(2)]
    assert outputs == ["output/grpo", "output/grpo-2"]
    Path("output/grpo-3").mkdir()
    Path("output/grpo-3/.lock").touch()  # all that a run leaves if it is killed while loading
    summary = runs.run_with("grpo", {"resume": True, "max_steps": 2})
    assert (summary["output"], summary["steps"]) == ("output/grpo-2", 2)


def test_runs_that_start_at_the_same_moment_get_different_folders():
    together = threading.Barrier(6, timeout=20)

    def begin(_):
        together.wait()
        with claimed() as folder:
            together.wait()
            return folder.name

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(begin, range(6))) == {"grpo", *(f"grpo-{n}" for n in range(2, 7))}


@pytest.mark.parametrize("given", [{}, {"resume": True}, {"overwrite": True}], ids=str)
def test_two_runs_cannot_share_a_folder(given):
    with claimed(output="run"):
        for _ in range(2):  # a refused run leaves the lock as it is
            with pytest.raises(InputError, match="Another run"), claimed(output="run", **given):
                pass
    with claimed(output="run", **given) as folder:
        assert folder.is_dir()


def test_a_run_is_replaced_only_with_overwrite_and_only_once_its_successor_can_start(tmp_path):
    start(tmp_path, max_steps=2)
    Path("run/notes.txt").write_text("mine")
    kept = runs.contents(tmp_path)
    with pytest.raises(InputError, match=r"already holds a run.*--resume.*--overwrite"):
        start(tmp_path)
    with pytest.raises(InputError, match="no 'absent'"):  # found only once the model is loaded
        start(tmp_path, overwrite=True, lora_targets="absent")
    start(tmp_path, overwrite=True, dry_run=True)
    assert runs.contents(tmp_path) == kept

    Path("run/.adapters.safetensors.123.partial").touch()
    start(tmp_path, overwrite=True, max_steps=1)
    assert (logged_steps(tmp_path), runs.checkpoints(tmp_path)) == ([1], ["step-000001"])
    assert Path("run/notes.txt").read_text() == "mine"
    assert not list(tmp_path.rglob("*.partial"))


def test_nothing_of_a_whole_model_is_left_to_the_run_that_replaces_it(tmp_path):
    model = shutil.copytree(runs.model(), tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    start(tmp_path, "train", model=str(model), train_mode="full", max_steps=1)
    assert Path("run/chat_template.jinja").exists()
    start(tmp_path, "train", overwrite=True, max_steps=1)
    assert not [file.name for file in model.iterdir() if Path("run", file.name).exists()]


def test_a_folder_that_would_be_harmed_or_cannot_be_made_is_refused():
    shutil.copytree(runs.model(), "model")
    Path("file").touch()
    Path("nowhere").symlink_to("gone")
    Path("run/best").mkdir(parents=True)
    if not Path("Run").exists():  # as it does on a Mac
        Path("Run").symlink_to("run")
    for given, message in [
        ({"output": "file/run"}, "file is not a folder"),
        ({"output": "nowhere"}, "nowhere is not a folder"),
        ({"output": "a/" + "x" * 300}, "Cannot write to"),
        ({"output": "model", "overwrite": True}, "config.json that no run wrote"),
        ({"output": "run", "adapter": "run/best", "overwrite": True}, "replace its own --adapter"),
        ({"output": "run", "adapter": "Run", "overwrite": True}, "replace its own --adapter"),
    ]:
        with pytest.raises(InputError, match=message), claimed(**given):
            pass
    assert {path.name.lower() for path in Path().iterdir()} == {"file", "model", "nowhere", "run"}


def test_overwrite_removes_all_that_a_full_run_copied_and_none_of_the_users_code(tmp_path):
    base = shutil.copytree(runs.model(), tmp_path / "base")
    config = json.loads((base / "config.json").read_text())
    config["auto_map"] = {"AutoModel": "modeling_own.Model"}
    (base / "config.json").write_text(json.dumps(config))
    copied = ["modeling_own.py", "own.tiktoken", "LICENSE"]
    for name in copied:
        (base / name).touch()
    runs.start(tmp_path, model=str(base), train_mode="full", max_steps=1, trust_remote_code=True)
    assert all((tmp_path / "run" / name).exists() for name in copied)
    (tmp_path / "run/my_reward.py").touch()
    runs.start(tmp_path, overwrite=True, max_steps=1)
    assert not any((tmp_path / "run" / name).exists() for name in [*copied, "tokenizer.json"])
    assert (tmp_path / "run/my_reward.py").exists()
