"""Plays an episode in each family's own marks, with real tools and rewards."""

import pytest

from tests.dialects import WRITING, RunOnEngine, chat_in
from tests.rollout.tools.scripted_episodes import play_with, results

TOOL = '''
def look(at: str):
    """Looks.

    Args:
        at: What.
    """
    return f"a cat at {at}"
'''


@pytest.mark.parametrize(
    "dialect", [d if d == "gemma4" else pytest.param(d, marks=pytest.mark.slow) for d in WRITING]
)
def test_the_tool_runs_and_only_the_last_answer_is_graded(dialect, tmp_path):
    (tmp_path / "tools.py").write_text(TOOL)
    chat, writing = chat_in(dialect, reasoning_rewards=True), WRITING[dialect]

    def script(request):
        prompt = request.prompt
        text, thought = chat.decode(prompt.ids), writing.thought("\\boxed{1}", prompt)
        if "a cat at" not in text:
            return thought + writing.call
        if "Unfinished" in text:
            return thought.removesuffix(writing.closing) + writing.answer.partition("%s")[2]
        return thought + writing.answer % "\\boxed{2}"

    asked = [("Right", "2"), ("Only thought", "1"), ("Unfinished", "1")]
    rows = [{"problem": question, "solution": gold} for question, gold in asked]
    options = {"tools": str(tmp_path / "tools.py"), "reasoning_rewards": True, "tool_workers": 1}
    groups = play_with(chat, RunOnEngine(chat, script), rows, **options)
    scored = {s.group.problem.prompt: s for s in groups}
    terms = [scored[question].scores[0].terms for question, _ in asked]
    assert [(t["accuracy"], t["format"]) for t in terms] == [(1, 1), (0, 1), (0, 0.25)]
    assert results(scored["Right"]) == ["a cat at é"]
    *_, called, _, answer = scored["Right"].group.completions[0].transcript
    assert (called["content"], called["reasoning_content"]) == ("", "\\boxed{1}")
    assert (answer["content"], answer["reasoning_content"]) == ("\\boxed{2}", "\\boxed{1}")
