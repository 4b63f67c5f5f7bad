from dataclasses import replace
from pathlib import Path

import pytest
import tomli_w

from pmetal.config.commands import EvalSettings, GrpoSettings, TrainSettings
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


@pytest.fixture
def run(tmp_path):
    (tmp_path / "best").mkdir()
    given = {"system_prompt": "", "reasoning_rewards": True, "chat_template": "none", "vlm": True}
    given |= {"train_mode": "qlora", "trust_remote_code": True, "split": "train[:9]"}
    save(tmp_path / "config.toml", **to_plain(resolve(GrpoSettings, LEAST | given)))
    return tmp_path


def evaluation(**given):
    return resolve(EvalSettings, {"dataset": "held-out"} | given)


@pytest.mark.parametrize("inside", [".", "best"])
def test_evaluation_loads_and_prompts_the_model_as_its_run_did(run, inside):
    s = evaluation(adapter=run / inside)
    assert (s.model, s.system_prompt, s.chat_template) == ("m", "", "none")
    assert s.reasoning_rewards and s.vlm and s.quantise
    assert (s.dataset, s.split, s.num_generations) == ("held-out", "", 4)


def test_a_runs_file_cannot_allow_remote_code(run):
    assert not evaluation(adapter=run).trust_remote_code


def test_what_is_given_overrides_the_run(run):
    s = evaluation(adapter=run, model="other", thinking=False, quantise=False)
    assert (s.model, s.thinks, s.quantise, s.system_prompt) == ("other", False, False, "")


def test_a_full_run_is_a_model_with_its_own_prompt(tmp_path):
    save(tmp_path / "config.toml", model="base", train_mode="full", system_prompt="Be brief.")
    for s in (evaluation(model=tmp_path), evaluation(adapter=tmp_path)):
        assert (s.model, s.adapter, s.system_prompt) == (str(tmp_path), None, "Be brief.")
    with pytest.raises(InputError, match="is a whole model"):
        evaluation(model="base", adapter=tmp_path)


def test_an_adapter_given_as_the_model_is_refused(run):
    with pytest.raises(InputError, match="Give it as --adapter"):
        evaluation(model=run)


def test_another_tools_adapter_needs_a_model(tmp_path):
    with pytest.raises(InputError, match="--model is required"):
        evaluation(adapter=tmp_path)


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
