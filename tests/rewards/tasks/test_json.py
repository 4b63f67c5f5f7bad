import json
import subprocess
import sys

import pytest

from pmetal.errors import InputError
from tests.cli.commands import write_rows
from tests.rewards.tasks.rows import assert_rewards, dry_run, rewards, scored

GOLD = {"name": "Ada", "age": 1, "pets": [{"kind": "cat"}], "member": True}
TEXT = json.dumps(GOLD)
SCHEMA = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}
TOOLS = [{"name": "add", "parameters": {"type": "object", "properties": {}}}]


def changed(**fields):
    return json.dumps(GOLD | fields)


def call(a, b, name="add"):
    return {"name": name, "arguments": {"a": a, "b": b}}


def tagged(*calls):
    return "\n".join(f"<tool_call>\n{json.dumps(each)}\n</tool_call>" for each in calls)


@pytest.fixture
def schema(tmp_path):
    (path := tmp_path / "schema.json").write_text(json.dumps(SCHEMA), encoding="utf-8-sig")
    return str(path)


@pytest.mark.parametrize("gold", [GOLD, TEXT, repr(GOLD), f"```json\n{TEXT}\n```"])
def test_the_reward_is_f1_over_leaves(gold):
    right = [json.dumps(dict(reversed(GOLD.items()))), changed(age=1.0), f"```json {TEXT}```"]
    right += [f"Here:\n```JSON\n{TEXT}\n```\nDone.", f"<think>{{}}</think>```\n{TEXT}\n```"]
    wanted = dict.fromkeys(right, 1) | {'{"name": "Ada"}': 2 / 5, changed(more=0): 8 / 9}
    wanted |= {changed(more={}): 8 / 9, changed(pets=[{"kind": "cat"}] * 2): 8 / 9}
    unlike = [changed(age=True), changed(age="1"), changed(member=1), changed(name="ada")]
    unlike += [changed(pets={"0": {"kind": "cat"}}), changed(age=[1])]
    assert_rewards("json", {"text": "…", "answer": gold}, wanted | dict.fromkeys(unlike, 3 / 4))


def test_hedges_and_what_is_not_json_earn_nothing():
    replies = ["{}", "[]", "null", "", f"[{TEXT}]", f"{TEXT}\n{TEXT}", TEXT[:-1], "[" * 100_000]
    replies += [f"```json\n{TEXT}\n```\n```json\n{{}}\n```", f"<think>{TEXT}", json.dumps(TEXT)]
    replies += ['{"name": "Bo", "name": "Ada"}', '{"name": "Ada", "age": NaN}']
    replies += ['{"name": "Ada", "age": 1e999}', f'{{"name": "Ada", "age": {"9" * 5000}}}']
    assert set(rewards("json", {"answer": GOLD}, replies).values()) == {0}


def test_a_list_of_one_and_long_integers_are_kept():
    assert_rewards(
        "json", {"answer": [2**60]}, {f"[{2**60}]": 1, f"[{2**60 + 1}]": 0, f"{2**60}": 0}
    )


def test_a_schema_gates_the_reward_and_needs_no_gold(schema):
    assert_rewards("json", {"answer": GOLD}, {TEXT: 1, changed(age="1"): 0}, json_schema=schema)
    assert_rewards("json", {"text": "I am 5"}, {'{"age": 5}': 1, "{}": 0}, json_schema=schema)
    with pytest.raises(InputError, match=r"row 1: the gold breaks --json-schema at \$.age"):
        rewards("json", {"answer": {"age": "old"}}, ["{}"], json_schema=schema)


@pytest.mark.slow
def test_a_schema_that_pays_for_nothing_or_hangs_is_handled(caplog):
    lax = json.dumps({"properties": {"a": {"pattern": "^(a+)+$"}}})
    wanted = {json.dumps({"a": "a" * 60 + "!"}): 0, '{"a": "a"}': 1}
    assert_rewards("json", {"text": "?"}, wanted, json_schema=lax, execution_timeout=0.5)
    assert "{} follows --json-schema" in caplog.text


@pytest.mark.parametrize(
    ("row", "given", "message"),
    [
        ({"answer": "{'a': }"}, None, "is not JSON"),
        ({"answer": "12"}, None, "no object or list"),
        ({"text": "?"}, None, "no gold object"),
        ({"answer": GOLD}, "missing.json", "Cannot read --json-schema"),
        ({"answer": GOLD}, '{"name": "string"}', "constrains nothing"),
        ({"answer": GOLD}, '{"type": "text"}', "not a JSON Schema"),
        ({"answer": GOLD}, '{"$ref": "other.json"}', "never read"),
    ],
)
def test_bad_golds_and_schemas_are_refused(row, given, message):
    with pytest.raises(InputError, match=message):
        rewards("json", row, ["{}"], json_schema=given)


def test_the_prompt_has_the_schema_or_the_keys_and_no_value(tmp_path, schema):
    golds = write_rows(tmp_path / "golds.jsonl", [{"text": "Hello", "answer": GOLD}])
    shape = '{"name": string, "age": number, "pets": [{"kind": string}], "member": boolean}'
    assert shape in dry_run(golds, "--reward", "json")["prompt"]
    bare = write_rows(tmp_path / "bare.jsonl", [{"text": "Hello"}])
    assert (
        json.dumps(SCHEMA) in dry_run(bare, "--reward", "json", "--json-schema", schema)["prompt"]
    )


@pytest.mark.parametrize("form", ["chat", "columns"])
def test_tool_calls_are_objects_in_no_order(form):
    calls = [call(1, 2), call(3, 4)]
    row = {"query": "Add.", "tools": json.dumps(TOOLS), "answers": json.dumps(calls)}
    if form == "chat":
        turns = [{"role": "user", "content": "Add."}, {"role": "assistant", "tool_calls": calls}]
        row = {"messages": turns, "tools": TOOLS}
    wanted = {tagged(*calls[::-1]): 1, json.dumps(calls): 1, tagged(calls[0]): 2 / 3}
    wanted |= {tagged(call(1, 4), call(3, 2)): 2 / 3, tagged(*calls, *calls): 2 / 3}
    wanted |= {f"<think>{tagged(*calls)}</think>Done.": 0, '{"a": 1}': 0, "[]": 0, "5": 0}
    assert_rewards("json", row, wanted)


def test_a_prefill_is_part_of_the_object():
    prompt = [{"role": "user", "content": "?"}, {"role": "assistant", "content": '{"a":'}]
    assert (
        scored("json", [{"prompt": prompt, "answer": {"a": 1}, "completion": " 1}"}])[0].total == 1
    )


def test_a_row_may_want_no_call():
    row = {"query": "Hello.", "tools": TOOLS, "answers": "[]"}
    assert_rewards("json", row, {"Hello!": 1, "": 0, tagged(call(1, 2)): 0})


def test_scoring_tool_calls_exits_cleanly(tmp_path):
    row = {"prompt": "Add.", "answer": [call(1, 2)], "completion": tagged(call(1, 2))}
    write_rows(path := tmp_path / "rows.jsonl", [row])
    command = [sys.executable, "-m", "pmetal", "score", "-d", path, "--reward", "json", "--json"]
    ended = subprocess.run(command, capture_output=True, check=True)
    assert json.loads(ended.stdout)["reward_mean"] == 1
