"""Plays episodes with real workers and rewards, and a policy that says what a test tells it to."""

import contextlib

from pmetal.commands.inputs import has_gold
from pmetal.commands.rewarding import make_scorer
from pmetal.commands.tools import open_toolbox, read_rows_for, source_maker
from pmetal.config.commands import EvalSettings
from pmetal.config.resolve import resolve
from pmetal.distributed.world import World
from pmetal.evaluation.evaluator import sample_all
from tests.server.scripted import ScriptedEngine
from tests.server.test_prompts import chat_of


def play(script, rows, group_size=1, **given):
    """Returns the scored groups. `script` takes the text of a prompt, and returns the next turn."""
    chat = chat_of("qwen2")
    engine = ScriptedEngine(chat, lambda request: script(chat.decode(request.prompt.ids)))
    return play_with(chat, engine, rows, group_size, **given)


def play_with(chat, engine, rows, group_size=1, **given):
    settings = resolve(EvalSettings, {"model": "tiny", "dataset": rows, **given})
    with contextlib.ExitStack() as stack:
        toolbox = open_toolbox(settings, stack)
        problems = read_rows_for(toolbox, settings).problems
        scorer = stack.enter_context(make_scorer(settings, has_gold(problems), toolbox))
        scorer.check(problems)
        make_source = source_maker(settings, chat, toolbox, scorer, total_steps=1)
        source = make_source(problems=problems, engine=engine, group_size=group_size, key=0)
        return list(sample_all(source, scorer, World()))


def turns(**scripts):
    """A script that has a list of turns for each prompt that starts with one of these names."""

    def script(prompt):
        said = next(said for name, said in scripts.items() if f"user\n{name}" in prompt)
        return said[prompt.count("<|im_start|>assistant") - 1]

    return script


def results(scored, sample=0):
    transcript = scored.group.completions[sample].transcript
    return [message["content"] for message in transcript if message["role"] == "tool"]
