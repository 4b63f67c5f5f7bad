import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from pmetal.cli.main import main
from pmetal.config.sections import WatchSettings
from pmetal.records import Score
from pmetal.reporting import page
from pmetal.reporting.curves import downsample
from pmetal.reporting.facts import RunFacts
from pmetal.reporting.history import Series, read_runs
from pmetal.reporting.reporter import Reporter
from pmetal.reporting.samples import groups_at
from tests.reporting.synthetic import scored_group, write_run

MARKUP = "</script><!--<img src=x onerror=\"document.title='run'\">[/b]\x1b[2J{{ 7 * 7 }}"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("runs") / "first", 20)


@pytest.fixture
def marked_up(tmp_path):
    folder = tmp_path / "<b>[red]"
    with Reporter(folder, WatchSettings(), RunFacts("grpo", 9)) as reporter:
        reporter.start({"model": MARKUP})
        metrics = {"step": 1, "reward": 0.5, f"rewards/{MARKUP}/mean": 1, "time/step_s": 2}
        reporter.step(metrics, [scored_group([MARKUP, "4"], [0, 1], 0, MARKUP, MARKUP)], [[-1, 1]])
    return folder


def report(*arguments, status=0):
    result = CliRunner().invoke(main, ["report", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def data_of(path):
    return json.loads(path.read_text().split('type="application/json">')[1].split("</script>")[0])


def test_the_terminal_shows_curves_and_why_a_completion_earned_its_reward(run):
    shown = report(run).stdout
    for text in ("20 steps, finished", "Held-out accuracy", "Reward: format", "KL", "sampling 6"):
        assert text in shown
    assert "which is right" in shown and "but the gold answer is" in shown
    assert len({c for c in shown if "\u2800" < c <= "\u28ff"}) > 10


def test_a_terminal_without_unicode_still_gets_the_figures(run):
    result = CliRunner(charset="ascii").invoke(main, ["report", str(run)], catch_exceptions=False)
    assert "eval/accuracy  0.100" in result.stdout


def test_json_sums_up_each_run_and_gives_a_steps_groups(run):
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    rewards = [line["reward"] for line in lines if line["event"] == "step"]
    [summary] = json.loads(report(run, "--json", "--step", 7).stdout)["runs"]
    expected = [rewards[0], rewards[-1], np.mean(rewards), min(rewards), max(rewards)]
    assert list(summary["metrics"]["reward"].values()) == pytest.approx(expected)
    assert [(group["step"], len(group["samples"])) for group in summary["groups"]] == [(7, 8)] * 4


def test_bisection_finds_every_completion(run):
    [history] = read_runs([run])
    found = [s.text for step in range(22) for g in groups_at(history, step) for s in g.samples]
    assert found == [
        json.loads(x)["completion"] for x in history.completions.read_text().splitlines()
    ]


@pytest.mark.parametrize("share", [0, 0.001, 0.02, 0.5])
def test_a_run_killed_at_any_byte_is_reported(run, tmp_path, share):
    killed = shutil.copytree(run, tmp_path / "first")
    for path in killed.iterdir():
        os.truncate(path, int(path.stat().st_size * share))
    assert "unfinished" in (result := report(killed)).stdout
    assert not result.stderr
    report(killed, run, "--html", tmp_path / "page.html")
    assert [r["name"] for r in data_of(tmp_path / "page.html")["runs"]] == [
        "first (1)",
        "first (2)",
    ]


def test_damaged_lines_and_values_are_skipped(tmp_path):
    (tmp_path / "m.jsonl").write_text(
        '{"event": "step", "step": 1, "reward": NaN, "kl": "x"}\n[1]\n{"event": "step"}\n'
        '{"event": "step", "step": 2, "reward": 1}\n'
    )
    result = report(tmp_path / "m.jsonl", "--json")
    assert "1 damaged line" in result.stderr
    assert list(json.loads(result.stdout)["runs"][0]["metrics"]) == ["reward"]


def test_a_supervised_run_leads_with_loss(tmp_path):
    with Reporter(tmp_path, WatchSettings(), RunFacts("sft", 2)) as reporter:
        reporter.step({"step": 1, "loss": 2.0})
        reporter.step({"step": 2, "loss": 1.0})
    assert "loss  2.000 → 1.000" in report(tmp_path).stdout


def test_the_report_repeats_the_warnings(tmp_path):
    (tmp_path / "config.toml").write_text("grpo_kv_bits = 2")
    with Reporter(tmp_path, WatchSettings(), RunFacts("grpo", 3)) as reporter:
        for step in (1, 2, 3):
            reporter.step({"step": step, "sampling/logp_diff_mean": 1.0})
    assert "--grpo-kv-bits" in report(tmp_path).stdout


def test_mistakes_exit_2_and_overwrite_nothing(run, tmp_path):
    assert "No such file" in report(tmp_path / "none", status=2).stderr
    assert f"Did you mean {run}?" in report(run.parent, status=2).stderr
    assert "not a run's metrics" in report(run / "completions.jsonl", status=2).stderr
    assert "the last is 20" in report(run, "--step", 21, status=2).stderr
    assert "not a page" in report(run, "--html", run / "metrics.jsonl", status=2).stderr


def test_users_text_stays_text(marked_up, tmp_path):
    shown = report(marked_up).stdout
    assert "\x1b" not in shown
    assert r"[/b]\x1b[2J" in shown
    report(marked_up, "--html", path := tmp_path / "page.html")
    assert "<img src=x" not in path.read_text()
    assert data_of(path)["runs"][0]["groups"][0]["samples"][0]["text"] == MARKUP


def test_the_page_names_files_without_their_paths(tmp_path):
    home = "/Users/Jo Doe/private work"
    failure = f"{home}/rows.jsonl line 2: no '{home}/cache/a.db' at https://a.invalid/v1/x, 3 / 4"
    score = Score(None, failures={"judge": failure}, extra={"files": [f"file://{home}/b.txt"]})
    with Reporter(tmp_path, WatchSettings(), RunFacts("grpo", 1)) as reporter:
        reporter.start({"model": f"{home}/models/tiny/", "dataset": "org/sums"})
        reporter.step({"step": 1}, [replace(scored_group("a", [0]), scores=(score,))])
    report(tmp_path, "--html", path := tmp_path / "page.html")
    assert "Jo Doe" not in (text := path.read_text()) and str(tmp_path) not in text
    assert "grpo · tiny · org/sums" in text
    assert data_of(path)["runs"][0]["groups"][0]["samples"][0]["failures"] == {
        "judge": "rows.jsonl line 2: no 'a.db' at https://a.invalid/v1/x, 3 / 4"
    }


def test_an_episodes_transcript_is_logged_and_shown_with_secrets_masked(tmp_path, monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", "sk-0123456789")
    scored = scored_group(["It is 4."], [1])
    transcript = (
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add"}}]},
        {"role": "tool", "content": "4, by sk-0123456789"},
        {
            "role": "assistant",
            "tool_calls": [{"function": {"name": "f", "arguments": {"a": "[b]"}}}],
        },
        {"role": "tool", "name": "f", "content": "c"},
    )
    episode = replace(scored.group.completions[0], transcript=transcript)
    with Reporter(tmp_path, WatchSettings(), RunFacts("grpo", 1)) as reporter:
        group = replace(scored.group, completions=(episode,))
        reporter.step({"step": 1}, [replace(scored, group=group)])
    logged = json.loads((tmp_path / "completions.jsonl").read_text())["transcript"]
    assert logged[:2] == [transcript[0], {"role": "tool", "content": "4, by ***"}]
    shown = report(tmp_path).stdout
    assert '"name": "add"' in shown and "tool: 4, by ***" in shown
    assert 'assistant: calls f(a="[b]")' in shown and "tool f: c" in shown


def test_downsampling_keeps_spikes():
    values = np.zeros(10_007)
    values[[1234, -1]] = 50, -3
    curve = downsample(Series(np.arange(1, 10_008), values), 100)
    assert (len(curve.steps), max(curve.high), curve.low[-1]) == (100, 50, -3)
    assert curve.steps[curve.high.index(50)] == pytest.approx(1235, abs=51)


def test_a_page_with_little_room_keeps_the_ends_and_the_step_asked_for(run, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "SAMPLE_BYTES", 60_000)
    report(run, "--html", tmp_path / "page.html", "--step", 13)
    groups = data_of(tmp_path / "page.html")["runs"][0]["groups"]
    assert {1, 13, 20} < {group["step"] for group in groups}
    assert len(json.dumps(groups, separators=(",", ":"))) <= 60_000


@pytest.mark.slow
def test_the_page_works_in_chromium_with_no_network(run, marked_up, tmp_path):
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on PATH")
    report(marked_up, run, "--html", path := tmp_path / "page.html")
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    errors, requests = [], []
    with sync_playwright() as playwright:
        flags = [f"--disable-{feature}" for feature in quiet]
        tab = playwright.chromium.launch(executable_path=chromium, args=flags).new_page(
            offline=True
        )
        tab.on("console", lambda message: message.type == "error" and errors.append(message.text))
        tab.on("pageerror", lambda error: errors.append(str(error)))
        tab.on("request", lambda request: requests.append(request.url))
        tab.goto(path.as_uri())
        tab.wait_for_selector("[data-drawn]")

        plots = tab.locator(".plot")
        assert tab.locator(".plot:has(.scatterlayer .point)").count() == plots.count() > 12
        assert plots.first.locator(".scatterlayer .trace").count() == 2
        assert set(tab.locator("#time .ytick").all_text_contents()) == {"<b>[red]", "first"}
        assert tab.locator(".sample pre").all_text_contents() == ["4", MARKUP]
        assert tab.locator("img").count() == 0

        box = plots.first.locator(".trace").last.locator(".point").nth(9).bounding_box()
        tab.mouse.move(box["x"] + 2, box["y"] + 2)
        tab.wait_for_selector(".hoverlayer .legend")
        tab.mouse.click(box["x"] + 2, box["y"] + 2)
        tab.wait_for_selector("#step-label:text-is('Step 10')")
        assert tab.locator(".sample").count() == 8

        tab.select_option("#filter", "truncated")
        assert tab.text_content("#group") == "No group matches."
    assert (errors, requests) == ([], [path.as_uri()])
