import json
import shutil

import pytest

from pmetal.commands import evaluate
from pmetal.config.sections import RewardSettings
from pmetal.records import Completion, Group, Problem, Prompt, Score, ScoredGroup
from pmetal.rewards.choice import choose_rewards
from pmetal.rewards.scorer import Scorer
from tests import tiny
from tests.cli.commands import SUMS, events, invoke, result_of, write_rows

SHORT = ("--max-completion-length", 3)
STEPS = 32


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("rows") / "sums.jsonl", SUMS)


@pytest.fixture(scope="module")
def reworded(tmp_path_factory):
    """The same sums with a word before them, so that none is a training problem."""
    rows = [row | {"problem": "=" + row["problem"]} for row in SUMS]
    return write_rows(tmp_path_factory.mktemp("rows") / "reworded.jsonl", rows)


def learn(rows, output, *flags, steps=STEPS):
    """A tiny model learns the eight sums by heart, under a prompt that is not the default."""
    return invoke(
        *("train", "-m", tiny.checkpoint("llama"), "-d", rows, "-o", output, *SHORT),
        *("--system-prompt", "", "--max-steps", steps, "--prompts-per-step", 8),
        *("--learning-rate", 1e-2, "--lr-schedule", "linear", *flags),
    )


@pytest.fixture(scope="module")
def run(rows, reworded, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    learn(rows, folder, "--eval-dataset", reworded, "--eval-every", 10)
    return folder


def test_an_adapter_is_set_beside_its_base(rows, run):
    result = result_of("eval", "--adapter", run, "-d", rows, *SHORT)
    base, adapter, change = result["base"], result["adapter"], result["difference"]
    assert (result["problems"], result["samples"]) == (8, 4)
    assert base["accuracy"] < 0.1 < 0.5 < adapter["accuracy"] == adapter["pass@1"]
    assert adapter["pass@1"] <= adapter["pass@2"] <= adapter["pass@4"]
    assert adapter["interval"][0] < adapter["accuracy"] <= adapter["interval"][1]
    assert base["clipped_ratio"] > 0.8 and adapter["clipped_ratio"] < 0.2
    assert change["accuracy"] == pytest.approx(adapter["accuracy"] - base["accuracy"])
    assert change["significant"] and change["p_value"] == 2 / 2 ** change["better"]


def test_the_table_goes_to_stdout_and_progress_to_stderr(rows, run):
    result = invoke("eval", "--adapter", run, "-d", rows, *SHORT)
    assert result.stdout.startswith("8 problems, 4 samples each")
    assert "majority vote" in result.stdout and "exceeds the noise" in result.stdout
    assert "base: 8/8" in result.stderr and "adapter: 8/8" in result.stderr
    assert "of the base's samples were cut off" in result.stderr


@pytest.fixture
def sampled(monkeypatch):
    """The groups of each side that is evaluated."""
    sides, sample_all = [], evaluate.sample_all

    def watch(*arguments, **options):
        scored = list(sample_all(*arguments, **options))
        sides.append([one.group for one in scored])
        return scored

    monkeypatch.setattr(evaluate, "sample_all", watch)
    return sides


def test_the_base_side_is_the_model_alone_under_the_runs_prompt(rows, run, sampled):
    invoke("eval", "--adapter", run / "best", "-d", rows, *SHORT)
    invoke("eval", "-m", tiny.checkpoint("llama"), "--system-prompt", "", "-d", rows, *SHORT)
    base, adapter, alone = sampled
    assert base == alone != adapter


def test_both_sides_have_the_same_noise(rows, tmp_path, sampled):
    learn(rows, tmp_path, "--learning-rate", 1e-12, steps=1)
    change = result_of("eval", "--adapter", tmp_path, "-d", rows, *SHORT)["difference"]
    base, adapter = ([c.ids for group in side for c in group.completions] for side in sampled)
    assert base == adapter and len(set(map(tuple, base))) > 16
    assert (change["p_value"], change["significant"]) == (1, False)


def test_a_qlora_run_is_evaluated_on_a_quantised_base(rows, tmp_path, sampled):
    learn(rows, tmp_path, "--train-mode", "qlora", steps=1)
    flags = ("-d", rows, "--split", "[:1]", *SHORT)
    invoke("eval", "--adapter", tmp_path, *flags)
    for choice in ("--quantise", "--no-quantise"):
        invoke("eval", "-m", tiny.checkpoint("llama"), "--system-prompt", "", choice, *flags)
    base, _, quantised, plain = sampled
    assert base == quantised != plain


def test_a_full_run_is_evaluated_alone(rows, tmp_path):
    learn(rows, tmp_path, "--train-mode", "full", steps=1)
    result = result_of("eval", "--adapter", tmp_path, "-d", rows, *SHORT)
    assert result["model"] == str(tmp_path) and "adapter" not in result


@pytest.mark.slow
def test_a_vision_run_is_evaluated_with_its_pictures(tmp_path, sampled):
    tiny_vision = pytest.importorskip("tests.tiny_vision")
    for n in range(2):
        (tmp_path / f"{n}.png").write_bytes(tiny_vision.picture((60, 60), n))
    flags = ("-d", write_rows(tmp_path / "rows.jsonl", [SUMS[0] | {"image": "0.png"}]), *SHORT)
    model = ("-m", tiny_vision.checkpoint(), "--vlm", "--system-prompt", "")
    invoke("train", *model, *flags, "-o", tmp_path / "run")
    invoke("eval", "--adapter", tmp_path / "run", *flags)
    write_rows(tmp_path / "rows.jsonl", [SUMS[0] | {"image": "1.png"}])
    invoke("eval", *model, *flags)
    (one,), _, (other,) = sampled
    assert one.prompt.ids == other.prompt.ids and one.completions != other.completions


def test_temperature_zero_samples_once_whatever_the_seed(rows, run, sampled):
    flags = ("eval", "--adapter", run, "-d", rows, "--temperature", 0, *SHORT)
    result = result_of(*flags)
    assert result["samples"] == 1 and result["adapter"]["majority"] == result["adapter"]["accuracy"]
    assert "sampled once" in invoke(*flags, "--seed", 7, "--num-generations", 4).stderr
    assert sampled[:2] == sampled[2:]


@pytest.mark.parametrize(
    ("splits", "flags", "problems", "read"),
    [
        (("train", "validation", "test"), (), 3, "test"),
        (("train", "validation"), (), 2, "validation"),
        (("train", "validation", "test"), ("--split", "train"), 1, "train"),
        (("train", "validation", "test"), ("--split", "[:2]"), 2, "test"),
    ],
)
def test_a_folders_test_split_is_preferred(tmp_path, splits, flags, problems, read):
    for count, split in enumerate(splits, 1):
        write_rows(tmp_path / f"{split}.jsonl", SUMS[:count])
    model = ("-m", tiny.checkpoint("llama"), "--system-prompt", "", *SHORT)
    result = result_of("eval", *model, "-d", tmp_path, *flags)
    assert (result["problems"], result["split"]) == (problems, read)


def test_a_train_split_is_read_only_when_asked_for(tmp_path):
    write_rows(tmp_path / "train.jsonl", SUMS)
    refusal = invoke("eval", "-m", tiny.checkpoint("llama"), "-d", tmp_path, status=2).stderr
    assert "--split" in refusal


def test_rows_with_no_gold_answer_are_left_out(tmp_path):
    flags = ("eval", "-m", tiny.checkpoint("llama"), "-d", tmp_path / "rows.jsonl", *SHORT)
    write_rows(tmp_path / "rows.jsonl", [SUMS[0], {"problem": "Why?", "solution": None}])
    result = result_of(*flags)
    assert (result["problems"], result["skipped_rows"]) == (1, 1)
    write_rows(tmp_path / "rows.jsonl", [{"problem": "Why?"}])
    assert "--response-column" in invoke(*flags, status=2).stderr


def test_equal_answers_vote_together_and_a_failed_grade_is_left_out():
    answers = [("3", 0.0), ("0.5", 1.0), ("3", 0.0), ("1/2", 1.0), (".50", 1.0), ("3", None)]
    scores = tuple(Score(total, {"accuracy": total}, extracted=answer) for answer, total in answers)
    group = Group(Problem(""), Prompt((), ""), (Completion((), ""),) * 6)
    with Scorer(choose_rewards(RewardSettings(), has_gold=True)) as scorer:
        outcome = evaluate.ProblemResult.of(ScoredGroup(group, scores), scorer)
    assert (sum(outcome.scores), len(outcome.scores), outcome.majority_is_right) == (3, 5, True)


def test_training_evaluates_from_step_0_and_keeps_the_best(reworded, run):
    accuracies = {line["step"]: line["eval/accuracy"] for line in events(run, "eval")}
    assert list(accuracies) == [0, 10, 20, 30, STEPS]
    summary = json.loads((run / "summary.json").read_text())
    assert summary["best_step"] == max(accuracies, key=accuracies.get) > 0
    scores = {"before": accuracies[0], "after": accuracies[STEPS]}
    assert summary["held_out"] == {"metric": "accuracy", **scores, "step": STEPS}
    again = result_of(
        "eval", "--adapter", run / "best", "-d", reworded, "--num-generations", 1, *SHORT
    )
    assert again["base"]["accuracy"] == accuracies[0]
    assert again["adapter"]["accuracy"] == max(accuracies.values())


def test_the_best_adapter_outlives_worse_steps(rows, reworded, run, tmp_path):
    start = shutil.copytree(run / "best", tmp_path / "start")
    flags = ("--adapter", start, "--eval-dataset", reworded, "--learning-rate", 1)
    learn(rows, tmp_path / "worse", *flags, steps=1)
    first, last = (line["eval/accuracy"] for line in events(tmp_path / "worse", "eval"))
    assert first > last
    kept = (tmp_path / "worse/best/adapters.safetensors").read_bytes()
    assert kept == (start / "adapters.safetensors").read_bytes()


@pytest.mark.parametrize("extra", [(), ("--async-rewards", "--lora-dropout", 0.1)])
def test_evaluation_leaves_the_trained_adapter_as_it_would_be(rows, run, tmp_path, extra):
    held_out = write_rows(tmp_path / "held.jsonl", [{"problem": "2+2", "solution": "4"}])
    flags = ("grpo", "-m", tiny.checkpoint("llama"), "--adapter", run, "-d", rows, *SHORT, *extra)
    flags += (
        "--system-prompt",
        "",
        "--temperature",
        1.2,
        "--max-steps",
        3,
        "--learning-rate",
        1e-3,
    )
    invoke(*flags, "-o", tmp_path / "plain")
    result = invoke(
        *flags, "-o", tmp_path / "watched", "--eval-dataset", held_out, "--eval-every", 1
    )
    assert len(events(tmp_path / "watched", "eval")) == 4
    assert "training problems too" not in result.stderr
    start, plain, watched = (
        (folder / "adapters.safetensors").read_bytes()
        for folder in (run, tmp_path / "plain", tmp_path / "watched")
    )
    assert start != plain == watched
