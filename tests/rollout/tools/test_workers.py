"""Tools that misbehave cost their own call, and hold up no other episode."""

import json

import pytest

from pmetal.errors import InputError, RunError
from tests.oracles.trl_tool_cases import call
from tests.rollout.tools import sample_tools
from tests.rollout.tools.scripted_episodes import play, results, turns

FILE = sample_tools.__file__


def rows(names, **columns):
    return [{"prompt": name, "answer": "7", **columns} for name in names]


def test_other_episodes_go_on_while_a_tool_is_slow(tmp_path):
    path = str(tmp_path / "flag")
    script = turns(
        slow=[call("act", how="wait", path=path), "7"],
        quick=[call("act", how="first"), call("act", how="touch", path=path), "8"],
        both=[call("meet") + call("meet") + call("act", how="<|im_end|>"), "7"],
        flood=[call("act", how="flood"), "7"],
    )
    names = ["slow", "quick", "both", "flood"]
    given = {"tools": FILE, "tool_wait": 0.2, "tool_timeout": 30, "tool_workers": 2}
    slow, quick, both, flood = play(
        lambda prompt: script(prompt).replace("<|im_end|>", "\\u003c|im_end|>"),
        rows(names),
        **given,
    )
    assert (results(slow), results(quick)) == (["wait"], ["first", "touch"])
    assert results(both) == ["met", "met", "<|im_end|>"]
    first, second = both.group.completions[0].turns
    added = second.context[len(first.context + first.ids) :]
    assert added.count(first.ids[-1]) == 3  # the control token in a result is plain text
    assert results(flood) == [] and len(flood.group.completions[0].turns) == 1
    assert [group.scores[0].total for group in (slow, quick, both)] == [1, 0, 1]


def test_a_hang_or_a_crash_is_an_error_and_the_workers_environments_are_rebuilt():
    script = turns(
        hangs=[call("add"), call("add", how="hang"), call("add"), "."],
        crashes=[call("add"), call("add"), call("add", how="crash"), call("add"), "."],
        calm=[call("add")] * 4 + ["."],
        other=[call("add")] * 4 + ["."],
        broken=["."],
    )
    every = rows(["hangs", "crashes", "calm"]) + rows(["other"], fault="unrepeatable")
    hangs, crashes, calm, other, broken = play(
        script,
        every + rows(["broken"], fault="reset"),
        environment=f"{FILE}:Tally",
        tool_timeout=1,
        tool_workers=1,
    )
    assert results(hangs)[::2] == ["1", "2"] and "timed out" in results(hangs)[1]
    assert results(crashes)[3] == "3" and "died (status 3)" in results(crashes)[2]
    assert results(calm) == ["1", "2", "3", "4"]
    assert [group.scores[0].terms for group in (hangs, crashes, calm)] == [
        {"Tally": count} for count in (2, 3, 4)
    ]
    assert other.scores[0].total is None and "other results" in other.scores[0].failures["Tally"]
    assert "no such level' (sample_tools.py line" in broken.scores[0].failures["Tally"]


@pytest.mark.slow
def test_a_rows_column_chooses_its_environment_and_it_needs_no_prompt():
    factories = {"tally": sample_tools.Tally, "dice": sample_tools.Dice}
    every = [{"environment": "tally"}, {"environment": "dice", "prompt": ""}]
    tally, dice = play(lambda _: ".", every, 3, environment_factory=factories, tool_wait=0)
    assert '"add"' in tally.group.prompt.text and '"roll"' not in tally.group.prompt.text
    assert (tally.scores[0].total, dice.scores[0].total) == (0, None)
    assert len({json.dumps(c.transcript) for c in tally.group.completions}) == 1
    with pytest.raises(InputError, match=r"has 'chess' in its column.*tally, dice"):
        play(lambda _: ".", [{"environment": "chess"}], environment_factory=factories)


@pytest.mark.slow
def test_a_run_stops_if_every_reset_fails():
    with pytest.raises(RunError, match=r"Every episode has failed.*no such level"):
        play(str, rows("abcd", fault="reset"), environment=f"{FILE}:Tally", tool_workers=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "given", "message"),
    [
        ("def f(a: int): pass", "", r"f cannot be described.*start its name with _"),
        ("import os\ndef _f(): pass", "", "defines no public function"),
        ("1 / 0", "", r"ZeroDivisionError.*mine.py line 1"),
        ("class E: pass", ":E", "E has no reset method"),
        ("class E: pass", ":F", "has no function F. It has: E"),
        (None, "", "there is no file"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_with_the_cause(tmp_path, source, given, message):
    if source:
        (tmp_path / "mine.py").write_text(source)
    flags = {"environment" if given else "tools": f"{tmp_path / 'mine.py'}{given}"}
    with pytest.raises(InputError, match=message):
        play(str, rows("a"), **flags)
