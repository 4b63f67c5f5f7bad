"""The reward functions of the learning experiments."""

import re
from random import Random

from benchmarks.trainers.job import last_number


def shuffled(completions, solution, completion_ids, trainer_state, **_):
    """The control: a group's marks for right answers, dealt to its completions at random."""
    marks = last_number(completions, completion_ids, solution)
    Random(f"{trainer_state.global_step} {solution[0]}").shuffle(marks)
    return marks


def first_word(completions, solution, **_):
    words = (re.findall(r"\w+", reply[0]["content"].lower())[:1] for reply in completions)
    return [float(word == [gold]) for word, gold in zip(words, solution, strict=True)]
