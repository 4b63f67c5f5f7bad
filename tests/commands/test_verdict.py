"""A run says whether it improved, on held-out rows or on the problems that were new to it."""

import json
from dataclasses import replace

import mlx.core as mx
import pytest

from pmetal.errors import InputError
from pmetal.training.update import Updater
from tests.cli.commands import invoke, result_of
from tests.tiny import checkpoint
from tests.training import runs

QUICK = {"max_completion_length": 1, "num_generations": 2, "prompts_per_step": 10}


async def rising(group, step):
    return [step + n / 10 for n in range(len(group.completions))]


def test_only_first_draws_count_before_any_filtering_and_across_a_resume(tmp_path, monkeypatch):
    async def by_draw(group, step):  # dynamic sampling drops every other group
        number = group.draw.number
        return [number if number < 30 else 99] * 2 if number % 2 else [number - 1, number + 1]

    runs.use_reward(monkeypatch, by_draw)
    runs.write_rows(tmp_path / "rows.jsonl", 30)
    early = runs.start(tmp_path, **QUICK, dynamic_sampling=True, max_steps=1)
    assert early["verdict"] == "unclear" and "Too few" in early["verdict_details"]["text"]
    summary = runs.resume(tmp_path, max_steps=3)
    details = summary["verdict_details"]
    assert (summary["verdict"], details["basis"], details["gain"]) == (
        "improved",
        "first_draws",
        20,
    )

    report = result_of("report", tmp_path / "run")["runs"][0]
    assert report["verdict"] == "improved"
    assert runs.resume(tmp_path, max_steps=4, temperature=0.5)["verdict_details"]["problems"] == 0


@pytest.mark.parametrize(("last", "verdict"), [(3, "improved"), (0, "unclear")])
def test_a_collapse_after_the_first_epoch_withdraws_its_verdict(
    tmp_path, monkeypatch, last, verdict
):
    runs.use_reward(monkeypatch, lambda group, step: rising(group, step if step < 6 else last))
    runs.write_rows(tmp_path / "rows.jsonl", 30)
    runs.start(tmp_path, **QUICK, max_steps=6)
    summary = runs.resume(tmp_path)
    assert (summary["verdict"], summary["verdict_details"]["gain"]) == (verdict, pytest.approx(2))
    assert ("first epoch" if last else "latest scores") in summary["verdict_details"]["text"]


def test_a_resume_forgets_only_the_scores_that_no_longer_compare(tmp_path, monkeypatch, caplog):
    runs.use_reward(monkeypatch, rising)
    runs.write_rows(tmp_path / "rows.jsonl", 30)
    runs.start(tmp_path, **QUICK, max_steps=3)
    held_out = runs.write_rows(tmp_path / "test.jsonl", 10, first=100)
    assert runs.resume(tmp_path, max_steps=4, eval_dataset=held_out)["verdict"] == "improved"

    template = tmp_path / "template.jinja"
    template.write_text("{% for message in messages %}{{ message.content }}{% endfor %}:")
    summary = runs.resume(tmp_path, max_steps=5, chat_template=str(template))
    assert summary["verdict"] == "unclear" and "pmetal eval" in summary["verdict_details"]["text"]
    assert "leaves out the training problems up to step 4" in caplog.text


def test_a_fraction_is_held_out_by_prompt_and_stays_so(tmp_path, monkeypatch):
    seen = []

    async def note(group, step):
        seen.append((len(group.completions) == 1, group.problem.prompt))
        return await rising(group, step)

    runs.use_reward(monkeypatch, note)
    rows = tmp_path / "rows.jsonl"
    runs.write_rows(rows, 20)
    rows.write_text(rows.read_text() * 2)
    runs.start(tmp_path, **QUICK, eval_fraction=0.4, max_steps=1)
    summary = runs.resume(tmp_path, max_steps=3)
    held_out, trained = ({p for is_eval, p in seen if is_eval == side} for side in (True, False))
    assert (len(held_out), len(trained), held_out & trained) == (8, 12, set())
    assert (summary["problems"], summary["skipped_rows"]) == (24, 0)
    assert (summary["verdict"], summary["verdict_details"]["basis"]) == ("improved", "held_out")

    with pytest.raises(InputError, match="--eval-fraction"):
        runs.resume(tmp_path, max_steps=4, eval_fraction=0.5)
    with pytest.raises(InputError, match="leaves none to evaluate on"):
        runs.start(tmp_path, eval_fraction=0.01, overwrite=True)


def test_supervised_training_is_judged_by_the_loss_on_new_rows(tmp_path):
    rows = [{"prompt": f"q{n}", "completion": "aaaa"} for n in range(27)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    summary = runs.start(tmp_path, "train", prompts_per_step=1, max_steps=30, learning_rate=1e-3)
    details = summary["verdict_details"]
    assert (summary["verdict"], details["metric"], details["problems"]) == ("improved", "loss", 9)


@pytest.mark.parametrize(("rate", "warns"), [(1e-6, True), (1e-1, False)])
def test_a_policy_that_hardly_moved_names_the_flag(tmp_path, monkeypatch, caplog, rate, warns):
    runs.use_reward(monkeypatch, runs.first)
    runs.start(tmp_path, max_steps=2, learning_rate=rate)
    assert ("hardly moved" in caplog.text and "--learning-rate" in caplog.text) == warns


def test_the_kl_takes_every_group_and_no_one_token_swamps_it(tmp_path, monkeypatch):
    found, measure = [], Updater.divergence

    def in_two_sizes(updater, groups):
        found.extend(measure(replace(updater, micro_batch_tokens=n), groups) for n in (1, 1024))
        logprobs = iter([mx.array([-11.0] + [-1.0] * 9), mx.full(10, -1.0)])
        monkeypatch.setattr(Updater, "_logprobs", lambda *_: next(logprobs))
        return measure(updater, groups[:1])

    runs.use_reward(monkeypatch, runs.first)
    monkeypatch.setattr(Updater, "divergence", in_two_sizes)
    summary = runs.start(tmp_path, max_steps=2, learning_rate=1e-2)
    assert found[0] == pytest.approx(found[1], rel=1e-3) and found[0] > 0
    assert summary["verdict_details"]["kl_from_start"] == pytest.approx(10**2 / 2 / 10)


def test_resuming_a_finished_run_keeps_its_kl(tmp_path, monkeypatch):
    runs.use_reward(monkeypatch, runs.first)
    kl = runs.start(tmp_path, max_steps=2)["verdict_details"]["kl_from_start"]
    assert runs.resume(tmp_path)["verdict_details"]["kl_from_start"] == kl > 0


def test_a_teacher_alone_gives_no_verdict_and_says_why(tmp_path):
    (rows := tmp_path / "prompts.jsonl").write_text('{"prompt": "Hi"}')
    flags = ("-d", rows, "-o", tmp_path / "run", "--max-steps", 1, "--max-completion-length", 2)
    summary = result_of("grpo", "-m", checkpoint(), "--teacher", checkpoint(seed=1), *flags)
    assert summary["verdict_details"]["text"].startswith("No reward can tell")


def test_the_kl_is_taken_on_the_latest_groups_that_taught_in_any_step(tmp_path, monkeypatch):
    async def varies_seldom(group, step):
        return [group.draw.number in (0, 2, 4) and n == 0 for n in range(len(group.completions))]

    measured = []
    runs.use_reward(monkeypatch, varies_seldom)
    monkeypatch.setattr(Updater, "divergence", lambda _, groups: measured.extend(groups))
    runs.start(tmp_path, max_steps=3)
    assert [group.draw.number for group in measured] == [4, 0, 2]


def test_a_report_gives_the_verdicts_and_the_settings_that_differ(tmp_path, monkeypatch):
    runs.use_reward(monkeypatch)
    rows, page = runs.write_rows(tmp_path / "rows.jsonl"), tmp_path / "report.html"
    for name in ("<b>", "plain"):
        runs.start(
            tmp_path, max_steps=1, dataset=rows, system_prompt=name, output=str(tmp_path / name)
        )
    folders = tmp_path / "<b>", tmp_path / "plain"
    result = result_of("report", *folders, "--html", page)
    assert result["differing_settings"] == {"system_prompt": ["<b>", "plain"]}
    assert "<td>system_prompt</td><td>&lt;b&gt;</td>" in page.read_text()
    for text in (page.read_text(), invoke("report", *folders).stdout):
        assert "Too few problems" in text and "system_prompt" in text
