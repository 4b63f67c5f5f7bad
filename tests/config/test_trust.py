import pytest
import tomli_w

from pmetal.config.commands import GrpoSettings
from pmetal.config.resolve import resolve
from pmetal.errors import InputError

URL = "http://127.0.0.1:9/v1"
JUDGE = {"dataset": "d", "reward": ["judge"], "judge_model": "m", "judge_url": URL}


@pytest.fixture
def open_run(tmp_path, monkeypatch):
    """Writes a run's folder with these settings, and reads it as --resume or --config would."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    run = tmp_path / "run"
    run.mkdir()
    monkeypatch.chdir(run)
    for name in ("metrics.jsonl", "own.py", "../mine.py"):
        (run / name).touch()

    def read(saved, resumes=True, **given):
        (run / "config.toml").write_text(tomli_w.dumps({"model": "m", **saved}))
        given |= {"resume": True, "output": run} if resumes else {}
        return resolve(GrpoSettings, given, None if resumes else run / "config.toml")

    return read


@pytest.mark.parametrize("resumes", [True, False])
@pytest.mark.parametrize(
    ("saved", "name", "variable"),
    [
        (JUDGE, "judge_url", "PMETAL_JUDGE_API_KEY"),
        ({"task_url": URL}, "task_url", "ENVIRONMENT_API_KEY"),
    ],
)
def test_a_key_goes_only_to_a_url_that_the_user_has_given(
    open_run, monkeypatch, saved, name, variable, resumes
):
    monkeypatch.delenv(variable, raising=False)
    open_run(saved, resumes)  # with no key there is nothing to lose, and nothing is remembered
    monkeypatch.setenv(variable, "secret")
    with pytest.raises(InputError, match=f"add: --{name.replace('_', '-')} {URL}"):
        open_run(saved, resumes)
    open_run(saved, resumes, **{name: URL})
    assert getattr(open_run(saved, resumes), name) == URL
    with pytest.raises(InputError, match=variable):
        open_run(saved | {name: "http://127.0.0.1:10"}, resumes)


@pytest.mark.parametrize(
    "code",
    [
        {"reward": ["own.py:f@2"]},
        {"reward": ["own:f"]},
        {"tools": ["../run/own.py"]},
        {"environment": "own.py:Env"},
    ],
)
def test_code_in_the_runs_folder_has_to_be_asked_for(open_run, code):
    open_run({"dataset": "d", "reward": ["../mine.py:f"]})
    with pytest.raises(InputError, match="run that folder's code"):
        open_run({"dataset": "d", **code})
    open_run({"dataset": "d", **code}, **code)
    open_run({"dataset": "d", **code})
