import json

import mlx.core as mx
import mlx_lm
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

from pmetal.commands.train import instruction_for
from pmetal.config.sections import DataSettings, PromptSettings
from pmetal.data.dataset import load_dataset
from pmetal.models.adapter_import import read_adapter
from pmetal.models.chat import ASK_FOR_BOX, Chat
from pmetal.rewards.rules import form
from pmetal.training.sft import SupervisedExamples
from tests import tiny
from tests.cli.commands import SUMS, events, invoke, result_of, write_rows
from tests.export.trained_runs import make_peft_adapter
from tests.naive import naive_logprobs, tiny_policy

THOUGHTS = [
    {"problem": "2+3", "thinking": "Two, then three more.", "solution": "5"},
    {"problem": "10+11+12", "thinking": "3 × 11", "solution": "33"},
]


def talk(*texts):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}


CHATS = [talk("Hi", "Hello there."), talk("A colour?", "Red.", "Another?", "Blue, I think.")]
STOCK = {"name": "stock", "arguments": {"item": "bolts"}}
TRACE = [
    {"role": "user", "content": "How many bolts?"},
    {"role": "assistant", "content": None, "tool_calls": [{"function": STOCK}]},
    {"role": "tool", "content": "41"},
    {"role": "assistant", "content": "There are 41."},
]
CALLS = [{"messages": TRACE[:end], "tools": [{"name": "stock"}]} for end in (2, 4)]


@pytest.fixture
def taught(monkeypatch):
    """The groups that supervised training is given."""
    groups, next_step = [], SupervisedExamples.next_step

    def watch(self):
        made = next_step(self)
        groups.extend(made.groups)
        return made

    monkeypatch.setattr(SupervisedExamples, "next_step", watch)
    return groups


def train(tmp_path, rows, *flags, family="qwen3"):
    dataset, run = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "warm"
    invoke("train", "-m", tiny.checkpoint(family), "-d", dataset, "-o", run, *flags)
    return run


@pytest.mark.parametrize(
    ("rows", "replies"),
    [
        (
            THOUGHTS,
            {
                "<think>\nTwo, then three more.\n</think>\n\n\\boxed{5}<|im_end|>",
                "<think>\n3 × 11\n</think>\n\n\\boxed{33}<|im_end|>",
            },
        ),
        (CHATS, {"Hello there.<|im_end|>", "Red.<|im_end|>", "Blue, I think.<|im_end|>"}),
        (
            CALLS,
            {
                f"<tool_call>\n{json.dumps(STOCK)}\n</tool_call><|im_end|>",
                "There are 41.<|im_end|>",
            },
        ),
    ],
    ids=["thinking", "chat", "tools"],
)
def test_the_loss_is_the_mean_nll_of_the_replies_tokens(tmp_path, taught, rows, replies):
    run = train(tmp_path, rows, "--prompts-per-step", 2, "--temperature", 0.5)
    tokenizer = Chat.load(tiny.checkpoint(), PromptSettings()).tokenizer
    turns = [turn for group in taught for turn in group.completions[0].turns]
    assert all(group.completions[0].turns[-1].context == group.prompt.ids for group in taught)
    assert {tokenizer.decode(turn.ids) for turn in turns} == replies
    model = tiny_policy(lora=False).model
    expected = -mx.concatenate([naive_logprobs(model, turn) for turn in turns]).mean().item()
    assert events(run, "step")[0]["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_5", "gemma3_text"])
def test_the_reply_is_what_reasoning_rewards_ask_for(tmp_path, taught, family):
    train(tmp_path, THOUGHTS[:1], "--prompts-per-step", 1, family=family)
    (group,) = taught
    assert form(group.completions[0], group.prompt) == 1
    flags = ("-m", tiny.checkpoint(family), "-d", tmp_path / "rows.jsonl", "-o", tmp_path / "rl")
    preview = result_of("grpo", *flags, "--reasoning-rewards", "--dry-run")
    assert preview["prompt"] == group.prompt.text


@pytest.mark.parametrize(
    ("rows", "is_maths"),
    [
        (THOUGHTS, True),
        ([{"question": "Q", "answer": "So 3.\n#### 1,200"}], True),
        ([{"problem": "Q", "answer": r"\frac{\pi}{2} \text{ radians}"}], True),
        ([{"problem": "Q", "solution": r"It is \boxed{x}."}], True),
        (CHATS, False),
        (CALLS, False),
        ([{"prompt": "Q", "answer": "SELECT 1"}], False),
        ([{"prompt": "Q", "answer": "P1"}], False),
        ([{"prompt": "Q", "answer": {"id": 31}}], False),
        ([{"text": "Q", "label": 0}], False),
        ([{"prompt": "Q", "completion": "3"}], False),
    ],
)
def test_only_maths_is_taught_with_the_request_for_a_box(rows, is_maths):
    problems = load_dataset(DataSettings(dataset=rows)).problems
    assert instruction_for(problems) == (ASK_FOR_BOX if is_maths else "")


def test_a_row_with_no_reply_is_refused(tmp_path):
    dataset = write_rows(tmp_path / "rows.jsonl", [{"problem": "Why?"}])
    result = invoke("train", "-m", tiny.checkpoint(), "-d", dataset, "-o", tmp_path / "o", status=2)
    assert "has no reply" in result.stderr


def reinforce(tmp_path, *flags):
    """Runs two GRPO steps, with a reward that varies within every group."""
    reward, run = tmp_path / "reward.py", tmp_path / "rl"
    reward.write_text("def ids(completion_ids, **_):\n    return list(map(sum, completion_ids))\n")
    invoke(
        *("grpo", "-m", tiny.checkpoint(), "-d", write_rows(tmp_path / "sums.jsonl", SUMS)),
        *("-o", run, "--reward", f"{reward}:ids", "--system-prompt", "", "--max-steps", 2),
        *("--prompts-per-step", 1, "--num-generations", 4, "--max-completion-length", 4),
        *("--beta", 0.1, "--learning-rate", 1e-3, *flags),
    )
    first, second = events(run, "step")
    assert first["kl"] == pytest.approx(0, abs=1e-9) and second["kl"] > 1e-6
    return run


def by_pmetal(tmp_path):
    return train(tmp_path, SUMS, "--max-steps", 1, "--learning-rate", 0.05, "--lora-r", 4)


def by_mlx_lm(tmp_path):
    model, _ = mlx_lm.load(str(tiny.checkpoint()))
    parameters = {"rank": 2, "scale": 20.0, "dropout": 0.0}
    model.freeze()
    linear_to_lora_layers(model, 1, parameters)
    weights = {name: x + 0.02 for name, x in tree_flatten(model.trainable_parameters())}
    (folder := tmp_path / "theirs").mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    config = {"num_layers": 1, "lora_parameters": parameters}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def by_peft(tmp_path):
    return make_peft_adapter(tmp_path / "theirs")


@pytest.mark.parametrize("make", [by_pmetal, by_mlx_lm, by_peft])
def test_grpo_continues_from_an_adapter_with_no_kl_at_first(tmp_path, make):
    folder = make(tmp_path)
    start, end = read_adapter(folder), read_adapter(reinforce(tmp_path, "--adapter", folder))
    assert (start.scale, start.weights.keys()) == (end.scale, end.weights.keys())
    moved = max(mx.abs(end.weights[name] - x).max().item() for name, x in start.weights.items())
    assert 0 < moved < 2.1e-3  # each Adam step moves a weight by at most the learning rate


def supervise(tmp_path, *flags):
    steps = ("--max-steps", 2, "--prompts-per-step", 1, "--learning-rate", 1e-3)
    run = train(tmp_path, CHATS[:1], *steps, *flags)
    first, second = events(run, "step")
    assert second["loss"] < first["loss"]
    return run


def test_qlora_trains_on_the_quantised_model(tmp_path, taught):
    run = supervise(tmp_path, "--train-mode", "qlora")
    (turn,) = taught[0].completions[0].turns
    quantised, plain = (
        -naive_logprobs(tiny_policy(bits=bits, lora=False).model, turn).mean().item()
        for bits in (4, None)
    )
    assert events(run, "step")[0]["loss"] == pytest.approx(quantised, rel=1e-5)
    assert quantised != pytest.approx(plain, rel=1e-4)


def test_grpo_trains_a_qlora_adapter(tmp_path):
    assert (reinforce(tmp_path, "--train-mode", "qlora") / "adapters.safetensors").is_file()


@pytest.mark.parametrize("command", [supervise, reinforce])
def test_full_training_moves_every_weight_and_mlx_lm_loads_it(tmp_path, command):
    run = command(tmp_path, "--train-mode", "full")
    start, end = (
        dict(tree_flatten(mlx_lm.load(str(folder))[0].parameters()))
        for folder in (tiny.checkpoint(), run)
    )
    assert start.keys() == end.keys()
    assert all(0 < mx.abs(end[name] - x).max() < 2.1e-3 for name, x in start.items())


def test_rows_that_are_not_maths_choose_the_best_adapter_by_held_out_loss(tmp_path):
    held_out = write_rows(tmp_path / "held_out.jsonl", [talk("Hey", "Hello there, Zq.")])
    flags = ["--eval-dataset", held_out, "--eval-every", 1, "--max-completion-length", 2]
    flags += ["--learning-rate", 0.03, "--lr-schedule", "constant", "--warmup-steps", 0]
    run = train(tmp_path, CHATS[:1], *flags, "--max-steps", 6)
    losses = [line["eval/loss"] for line in events(run, "eval")]
    best = losses.index(min(losses))
    assert 0 < best < 6  # the model first learns the greeting, and then overfits
    kept = mx.load(str(run / "best/adapters.safetensors"))
    mx.eval(kept)
    train(tmp_path, CHATS[:1], *flags, "--max-steps", best, "--overwrite")
    then = mx.load(str(run / "adapters.safetensors"))
    assert all(mx.array_equal(kept[name], then[name]) for name in then)


def test_a_row_whose_reply_runs_past_the_models_context_is_skipped_and_counted(tmp_path, taught):
    model = tiny.checkpoint(max_position_embeddings=128)
    rows = write_rows(tmp_path / "rows.jsonl", [talk("Hi", "x" * 128), talk("Hi", "Hello.")])
    flags = ["train", "-m", model, "-d", rows, "-o", tmp_path / "run", "--max-steps", 1]
    result = invoke(*flags, "--json")
    assert "Skipping 1 of 2 rows" in result.stderr and "rows.jsonl line 1" in result.stderr
    assert json.loads(result.stdout)["skipped_rows"] == 1
    assert {group.problem.origin for group in taught} == {"rows.jsonl line 2"}

    write_rows(rows, [talk("Hi", "x" * 128)])
    assert "context of 128 tokens" in invoke(*flags, "--overwrite", status=2).stderr
