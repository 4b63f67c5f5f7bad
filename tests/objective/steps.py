"""Builds the records of a step from plain numbers."""

from pmetal.records import Completion, Group, Problem, Prompt, Turn


def group(completions, prompt=(5, 6), limit=None, logprobs=None):
    """Builds a group from lists of token ids. A completion of `limit` tokens is truncated."""
    logprobs = logprobs or [[0.0] * len(ids) for ids in completions]
    return Group(
        Problem("question"),
        Prompt(tuple(prompt), "question"),
        tuple(
            Completion((Turn(tuple(prompt), tuple(ids), tuple(sampler)),), "", len(ids) == limit)
            for ids, sampler in zip(completions, logprobs, strict=True)
        ),
    )


def of_lengths(*lengths, limit=None):
    return group([[7] * length for length in lengths], limit=limit)


def in_groups(values, size):
    return [values[first : first + size] for first in range(0, len(values), size)]
