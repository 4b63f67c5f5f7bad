"""Every pair of features in one run, each leaving its own mark in the log, or refused."""

import itertools
import json

import pytest

from pmetal.errors import InputError
from tests import tiny, tiny_vision
from tests.distributed.on_ranks import finish_runs, outcome
from tests.engine.eager import draft_every_guess
from tests.rewards.model.classifiers import RECORDED, write_classifier
from tests.rollout.tools import sample_tools
from tests.training import runs

pytestmark = pytest.mark.slow

STEPS = 3
SETTINGS = {
    "dapo": {"algorithm": "dapo", "dynamic_sampling": True, "overlong_fraction": 0.2},
    "gspo": {"algorithm": "gspo"},  # beside DAPO, it keeps DAPO's sampling and length penalty
    "kv": {"grpo_kv_bits": 4},
    "speculation": {"speculative": True},
    "reward-model": {},
    "async": {"async_rewards": True},
    "partial": {"partial_rollouts": True},
    "vision": {"vlm": True, "chat_template": None},
    "qlora": {"train_mode": "qlora"},
    "recurrent": {},
    "sliding": {},
    "fallback": {},
    "curriculum": {"curriculum": True, "num_generations": 8},
    "teacher": {},
    "held-out": {"eval_fraction": 0.2},
    "tools": {"tools": [sample_tools.__file__], "chat_template": None, "tool_workers": 1},
    "resume": {"max_steps": STEPS - 1},
    "ranks": {},
}
MODELS = {"recurrent": "qwen3_5", "sliding": "gemma4", "fallback": tiny.PLAIN_FAMILY}
REFUSED = {
    ("partial", "tools"): "cannot pause an episode",
    ("vision", "teacher"): "not shown images",
    ("vision", "tools"): "--tools cannot be used with --vlm",
    ("curriculum", "teacher"): "passes over groups that a --teacher",
}
PAIRS = [
    pair
    for pair in itertools.combinations(SETTINGS, 2)
    if pair not in REFUSED and not set(pair) <= {"vision", *MODELS}
]


def settings_for(folder, pair):
    folder.mkdir(parents=True)
    given = {"max_steps": STEPS, "max_completion_length": 6, "temperature": 0.7, "beta": 0.1}
    given |= SETTINGS[pair[0]] | SETTINGS[pair[1]]
    rows = [{"prompt": f"{n} a a a a b b b b a b a b"} for n in range(5)]
    family = next((MODELS[name] for name in pair if name in MODELS), None)
    if family:
        given["model"] = str(tiny.checkpoint(family))
    if "teacher" in pair:
        given["teacher"] = str(tiny.checkpoint(family, seed=1) if family else runs.model(seed=1))
    if "vision" in pair:
        given["model"] = str(tiny_vision.checkpoint("qwen2_vl"))
        for n, row in enumerate(rows[1:]):
            row["image"] = f"{n}.png"
            (folder / row["image"]).write_bytes(tiny_vision.picture((56 + 28 * n, 56), n))
    if "reward-model" in pair:
        judge = json.loads(RECORDED.read_text())["qwen3"]
        write_classifier(folder / "judge", judge["config"], judge["shapes"])
        given["reward_model"] = str(folder / "judge")
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return runs.settings_for(folder, **given)


def check(folder, pair):
    summary, steps = runs.summary(folder), runs.lines(folder, "step")
    assert summary["ok"] and runs.logged_steps(folder) == list(range(1, STEPS + 1))
    assert all(step["grad_norm"] > 0 and not step["update/skipped"] for step in steps)
    assert steps[-1]["kl"] > 0
    gap = steps[0]["sampling/logp_diff_mean"]  # before any policy is stale
    marks = {
        "dapo": "rewards/overlong/mean" in steps[0],
        "gspo": summary["method"] == "gspo",
        "kv": gap > 1e-3,
        "speculation": any(step["speculative/acceptance_rate"] is not None for step in steps),
        "reward-model": any("reward_model" in name for name in steps[0]),
        "async": runs.config(folder)["async_rewards"] and steps[-1]["policy_age"] > 0,
        "partial": runs.config(folder)["max_policy_age"] > 1,
        "vision": "vision_gb" in summary["memory_plan"],
        "qlora": "loading_gb" in summary["memory_plan"],
        **{name: family in summary["model"].split("/")[-1] for name, family in MODELS.items()},
        "curriculum": "curriculum/half_groups" in steps[0],
        "teacher": steps[0].get("teacher/kl", 0) > 0,
        "held-out": len(runs.lines(folder, "eval")) >= 2,
        "tools": "tools/call_frequency" in steps[0],
        "resume": len(runs.lines(folder, "start")) == 2,
        "ranks": summary["ranks"] == 2,
    }
    off = {"kv", "speculation"} if "fallback" in pair else set()  # as its warning says
    assert {name for name, is_there in marks.items() if is_there} == set(pair) - off
    assert gap < 0.5


@pytest.mark.parametrize("pair", [pair for pair in PAIRS if "ranks" not in pair], ids="+".join)
@pytest.mark.usefixtures("on_cpu")
def test_a_pair_trains(tmp_path, monkeypatch, pair):
    runs.use_reward(monkeypatch)
    draft_every_guess(monkeypatch)
    runs.run_with("grpo", settings_for(tmp_path / "parts", pair))
    if "resume" in pair:
        runs.resume(tmp_path / "parts", max_steps=STEPS)
    check(tmp_path / "parts", pair)
    if "resume" in pair and "speculation" not in pair and "partial" not in pair:
        # Speculation's passes follow the clock, and unfinished sequences are sampled again.
        runs.run_with("grpo", settings_for(tmp_path / "whole", pair) | {"max_steps": STEPS})
        assert runs.result(tmp_path / "parts") == runs.result(tmp_path / "whole")


@pytest.mark.parametrize("pair", REFUSED, ids="+".join)
def test_a_pair_that_cannot_work_is_refused_at_the_start(tmp_path, pair):
    with pytest.raises(InputError, match=REFUSED[pair]):
        runs.run_with("grpo", settings_for(tmp_path / "parts", pair))
    assert not (tmp_path / "parts/run").exists()


def test_every_feature_trains_on_two_ranks(tmp_path):
    pairs, plans = [pair for pair in PAIRS if "ranks" in pair], {}
    for pair in pairs:
        plans[pair[0]] = ["grpo", settings_for(tmp_path / pair[0], pair)]
    plans["resumed"] = ["grpo", plans["resume"][1] | {"resume": True, "max_steps": STEPS}]
    finish_runs(tmp_path, 2, plans)
    for pair in pairs:
        assert outcome(tmp_path, 1, pair[0])["ok"]
        check(tmp_path / pair[0], pair)
