import pytest

from pmetal.errors import InputError
from tests.cli.commands import write_rows
from tests.rewards.tasks.rows import assert_rewards, dry_run, scored

LABELS = ["card_not_working", "virtual_card_not_working", "Refund_not_showing_up", "lost_card?"]


@pytest.fixture
def banking(tmp_path):
    """In Banking77's shape: sorted by its label."""
    lines = [f'"My card, number {n} {at}",{x}' for at, x in enumerate(LABELS) for n in range(3)]
    (path := tmp_path / "train.csv").write_text("\n".join(["text,category", *lines]))
    return path


def test_only_the_whole_label_is_right():
    right = [
        "card_not_working",
        ' "Card_Not_Working".\n',
        "`card_not_working.`",
        "“card_not_working”",
    ]
    right += ["<think>lost_card?</think>\ncard_not_working"]
    wrong = ["virtual_card_not_working", "card_not_working, lost_card?", "not card_not_working", ""]
    wrong += [
        "\n".join(LABELS),
        "<think>card_not_working",
        "<think>card_not_working</think>",
        "card",
    ]
    wanted = dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)
    assert_rewards("exact", {"text": "Help", "category": LABELS[0]}, wanted)


def test_punctuation_that_carries_meaning_counts():
    assert_rewards("exact", {"answer": "C++"}, {"c++.": 1, "C": 0, "C#": 0})
    assert_rewards("exact", {"answer": "."}, {".": 1, '""': 0, " ": 0})
    assert_rewards("exact", {"answer": "1.5"}, {"1.5.": 1, "15": 0, "-1.5": 0})


def test_a_reply_that_was_cut_off_is_wrong():
    [score] = scored("exact", [{"label": "card", "completion": "card", "truncated": True}])
    assert score.total == 0


@pytest.mark.parametrize(
    "cell", [["how", "pin"], "['how', 'pin']", {"text": ["how", "pin", "PIN"]}]
)
def test_the_user_says_what_a_list_of_golds_means(cell):
    row = {"text": "How do I change my PIN?", "intents": cell}
    with pytest.raises(InputError, match="--gold-list any"):
        assert_rewards("exact", row, {"pin": 1})
    assert_rewards("exact", row, {"pin": 1, "how": 1, "how, pin": 0}, gold_list="any")
    wanted = {"pin, how.": 1, '["how", "pin"]': 1, "how\npin": 1, "pin": 0, "how, pin, card": 0}
    assert_rewards("exact", row, wanted, gold_list="all")


def test_a_row_of_nlu_plus_plus_may_have_no_label():
    rows = [{"text": "Yes", "intents": ["affirm"], "completion": "none"}]
    rows += [{"text": "At 5", "completion": reply} for reply in ("None.", "", "affirm")]
    assert [s.total for s in scored("exact", rows, gold_list="all")] == [0, 1, 0, 0]
    with pytest.raises(InputError, match="No row has a gold label"):
        scored("exact", rows[1:], gold_list="all")


def test_the_prompt_lists_every_label_though_a_slice_holds_one(banking):
    result = dry_run(banking, "--reward", "exact", "--split", "train[:2]")
    assert result["problems"] == 2 and "boxed" not in result["prompt"]
    assert ", ".join(sorted(LABELS, key=str.lower)) in result["prompt"]


def test_the_labels_follow_a_system_prompt_unless_that_is_empty(banking):
    prompt = dry_run(banking, "--reward", "exact", "--system-prompt", "Be a bank.")["prompt"]
    assert "Be a bank.\n\nReply with only one of these labels: card_not" in prompt
    assert "labels" not in dry_run(banking, "--reward", "exact", "--system-prompt", "")["prompt"]


def test_answers_that_are_not_labels_stay_out_of_the_prompt(tmp_path):
    rows = [{"question": f"Capital {n}?", "answer": f"City{n % 30}"} for n in range(40)]
    prompt = dry_run(write_rows(tmp_path / "qa.jsonl", rows), "--reward", "exact")["prompt"]
    assert "Reply with only the answer." in prompt and "City" not in prompt


def test_the_format_reward_asks_for_no_box_beside_a_label():
    row = {"label": "a", "completion": "<think>hm</think>a"}
    [score] = scored("exact", [row], reasoning_rewards=True)
    assert score.terms == {"exact": 1, "format": 1, "repetition": 0}


def test_a_conversations_gold_is_its_last_turn_and_not_its_category():
    turns = [{"role": "user", "content": "Spam?"}, {"role": "assistant", "content": "yes"}]
    assert_rewards("exact", {"messages": turns, "category": "mail"}, {"yes": 1, "mail": 0})
