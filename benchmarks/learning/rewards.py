"""The reward functions of the learning experiments."""

import re
from random import Random

from benchmarks.trainers.job import last_number

FIRST_FEW = 4  # of a group's 8 completions


def shuffled(completions, solution, completion_ids, trainer_state, **_):
    """The control: a group's marks for right answers, dealt to its completions at random."""
    marks = last_number(completions, completion_ids, solution)
    Random(f"{trainer_state.global_step} {solution[0]}").shuffle(marks)
    return marks


def first_word(completions, solution, **_):
    words = (re.findall(r"\w+", reply[0]["content"].lower())[:1] for reply in completions)
    return [float(word == [gold]) for word, gold in zip(words, solution, strict=True)]


def first_few(completions, solution, completion_ids, log_metric, **_):
    """`first_word`, as if a group were abandoned when its first few rewards are equal."""
    marks = first_word(completions, solution)
    is_abandoned = len(set(marks[:FIRST_FEW])) == 1
    log_metric("tokens_saved", is_abandoned * sum(map(len, completion_ids[FIRST_FEW:])))
    return marks[:1] * len(marks) if is_abandoned else marks
