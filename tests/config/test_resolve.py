from dataclasses import replace
from pathlib import Path

import pytest
import tomli_w

from pmetal.config.commands import GrpoSettings, TrainSettings
from pmetal.config.resolve import resolve, to_plain
from pmetal.config.sections import flag
from pmetal.errors import InputError
from pmetal.objective.presets import PRESETS

LEAST = {"model": "m", "dataset": "d"}


def save(path, **values):
    path.write_text(tomli_w.dumps(values))
    return path


def test_flags_override_the_file_and_the_file_overrides_the_preset(tmp_path):
    file = save(tmp_path / "run.toml", **LEAST, dapo=True, epsilon=0.1, updates_per_step=3)
    objective = resolve(GrpoSettings, {"updates_per_step": 5}, file).objective
    assert (objective.updates_per_step, objective.epsilon, objective.epsilon_high) == (5, 0.1, 0.28)


@pytest.mark.parametrize(
    ("kind", "given", "rate"),
    [
        (GrpoSettings, {}, 4e-5),
        (GrpoSettings, {"train_mode": "qlora"}, 4e-5),
        (TrainSettings, {}, 1e-4),
        (GrpoSettings, {"teacher": "larger"}, 1e-4),
        (GrpoSettings, {"teacher": "larger", "train_mode": "full"}, 1e-5),
        (GrpoSettings, {"train_mode": "full"}, 1e-5),
        (TrainSettings, {"train_mode": "full"}, 1e-5),
        (GrpoSettings, {"train_mode": "full", "learning_rate": 4e-5}, 4e-5),
    ],
)
def test_the_default_learning_rate_suits_the_command_and_is_saved(kind, given, rate):
    assert to_plain(resolve(kind, LEAST | given))["learning_rate"] == rate


def test_saved_settings_resolve_to_themselves(tmp_path):
    given = LEAST | {"algorithm": "gspo", "reward": "format", "max_prompt_length": 9}
    plain = to_plain(resolve(GrpoSettings, given))
    assert (plain["reward"], plain["max_seq_len"]) == (["format"], 9)
    assert to_plain(resolve(GrpoSettings, {}, save(tmp_path / "run.toml", **plain))) == plain


def test_a_tilde_in_a_path_is_the_home_folder():
    settings = resolve(GrpoSettings, LEAST | {"output": "~/run", "system_prompt": "~/run"})
    assert (settings.output, settings.system_prompt) == (Path.home() / "run", "~/run")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lora-r = 8", "Did you mean 'lora_r'"),
        ("zzz = 8", "See --help"),
        ("lora_r = 0", "--lora-r should be greater than or equal to 1, not 0"),
        ("beta = nan", "--beta should be a finite number"),
        ("algorithm = 'ppo'", "--algorithm should be 'grpo'"),
        ("algorithm = 'gspo'\ndapo = true", "--dapo contradicts"),
        ("lora_r 8", "is not TOML"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        resolve(GrpoSettings, LEAST, tmp_path / "run.toml")


@pytest.mark.parametrize("earlier", PRESETS)
@pytest.mark.parametrize("later", PRESETS)
def test_another_algorithm_over_a_runs_config_keeps_only_what_was_chosen(tmp_path, earlier, later):
    saved = to_plain(resolve(GrpoSettings, LEAST | {"algorithm": earlier, "beta": 0.5}))
    settings = resolve(GrpoSettings, {"algorithm": later}, save(tmp_path / "run.toml", **saved))
    assert settings.objective == replace(PRESETS[later], beta=0.5)


@pytest.mark.parametrize(
    ("idle", "switch"),
    [
        ({"max_image_size": 512}, {"vlm": True}),
        ({"max_policy_age": 2}, {"async_rewards": True}),
        ({"speculative_draft_tokens": 8}, {"draft_model": "small"}),
        ({"reward_model_max_length": 64}, {"reward_model": "judge"}),
        ({"max_turns": 2}, {"task_url": "http://127.0.0.1:1", "dataset": None}),
    ],
)
def test_a_setting_that_has_no_effect_is_named(caplog, idle, switch):
    resolve(GrpoSettings, LEAST | idle | switch)
    assert not caplog.text
    resolve(GrpoSettings, LEAST | idle)
    assert f"{flag(*idle)} has no effect without --" in caplog.text


@pytest.mark.parametrize(
    ("kind", "chosen", "in_use", "why"),
    [
        (GrpoSettings, {"epsilon_high": 0.3}, {"dapo": True}, "with --updates-per-step 1"),
        (GrpoSettings, {"lora_r": 4, "train_mode": "full"}, {"train_mode": "qlora"}, "with --tr"),
        (TrainSettings, {"top_k": 5}, {"eval_dataset": "e"}, "without --eval-dataset"),
    ],
)
def test_a_setting_that_a_mode_leaves_idle_is_named(caplog, kind, chosen, in_use, why):
    resolve(kind, LEAST | chosen | in_use)
    assert not caplog.text
    resolve(kind, LEAST | chosen)
    assert f"{flag(next(iter(chosen)))} has no effect {why}" in caplog.text


def test_a_presets_own_parts_are_not_called_idle(caplog):
    saved = to_plain(resolve(GrpoSettings, LEAST | {"algorithm": "gspo", "updates_per_step": 1}))
    resolve(GrpoSettings, saved)
    assert not caplog.text


def test_only_the_command_line_can_allow_a_models_code(tmp_path, caplog):
    file = save(tmp_path / "config.toml", **LEAST, trust_remote_code=True)
    assert not resolve(GrpoSettings, {}, file).trust_remote_code
    assert not resolve(GrpoSettings, {"resume": True, "output": tmp_path}).trust_remote_code
    assert caplog.text.count("Pass --trust-remote-code") == 2
    trusting = resolve(GrpoSettings, {"trust_remote_code": True}, file)
    assert trusting.trust_remote_code and "trust_remote_code" not in to_plain(trusting)


def test_a_resume_with_nothing_to_resume_names_the_real_cause(tmp_path):
    def refusal(folder):
        with pytest.raises(InputError) as error:
            resolve(GrpoSettings, {"resume": True, "output": folder})
        return str(error.value)

    assert "there is no such folder" in refusal(tmp_path / "typo")
    assert "it has no config.toml" in refusal(tmp_path)
    (tmp_path / "config.toml").touch()
    assert "config.toml is empty" in refusal(tmp_path)


@pytest.mark.parametrize("in_file", [True, False])
def test_a_run_resumed_with_a_config_file_keeps_what_the_file_does_not_name(tmp_path, in_file):
    run, mine = tmp_path / "run", tmp_path / "mine.toml"
    run.mkdir()
    (run / "config.toml").write_text("model='m'\ndataset='d'\nlearning_rate=1e-5\nmax_steps=1")
    mine.write_text(f"output='{run}'\nmax_steps=9\n" + "resume=true" * in_file)
    settings = resolve(GrpoSettings, {} if in_file else {"resume": True}, mine)
    assert (settings.learning_rate, settings.max_steps) == (1e-5, 9)
