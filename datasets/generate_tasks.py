"""Writes the datasets of docs/recipes.md: `python datasets/generate_tasks.py [FOLDER]`.

Every gold is computed, and no prompt is in both a set and its `_test` file.
"""

import json
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

Row = dict[str, Any]

THINGS = ["film", "book", "meal", "hotel", "concert", "lesson", "game", "trip", "play", "album"]
OPINIONS = {
    "positive": ["wonderful", "great", "superb", "delightful", "excellent", "a joy", "brilliant"],
    "negative": ["awful", "boring", "terrible", "dreadful", "a mess", "disappointing", "poor"],
}
REVIEWS = ["The {} was {}.", "This {} is {}.", "Honestly, the {} was {}.", "That {}? It was {}."]

NAMES = ["Ada", "Ben", "Chen", "Dara", "Emil", "Farah", "Gus", "Hana", "Ivan", "Jun", "Kim", "Leo"]
INTRODUCTIONS = ["{} is {} years old.", "{} turned {} today.", "{}, aged {}, won."]

TABLES = {
    "pets": ("age", "weight"),
    "players": ("age", "goals"),
    "staff": ("age", "salary"),
    "pupils": ("height", "score"),
}
COMPARISONS = {"above": ">", "below": "<", "of at least": ">=", "of at most": "<="}

STEPS = {"plus": "+", "minus": "-", "times": "*", "modulo": "%"}


def reviews() -> Iterator[Row]:
    for label, words in OPINIONS.items():
        for form, thing, word in product(REVIEWS, THINGS, words):
            yield {"text": f"{form.format(thing, word)} Positive or negative?", "label": label}


def people() -> Iterator[Row]:
    for form, name, age in product(INTRODUCTIONS, NAMES, range(18, 70)):
        text = f"{form.format(name, age)} Give the name and age as JSON."
        yield {"text": text, "answer": {"name": name, "age": age}}


def queries() -> Iterator[Row]:
    rng = Random(0)
    for table, columns in TABLES.items():
        values = (rng.sample(range(10, 60, 5), 10) for _ in columns)
        rows = ", ".join(map(str, zip(NAMES, *values, strict=False)))
        schema = (
            f"CREATE TABLE {table} (name TEXT, {' INT, '.join(columns)} INT); "
            f"INSERT INTO {table} VALUES {rows};"
        )
        for column, (words, sign), bound in product(columns, COMPARISONS.items(), range(20, 55, 5)):
            rest = f"FROM {table} WHERE {column} {sign} {bound}"
            having = f"{table} have {column} {words} {bound}?"
            for opening, wanted in (("Which", "name"), ("How many", "count(*)")):
                question, query = f"{opening} {having}", f"SELECT {wanted} {rest}"
                yield {"question": question, "query": query, "schema": schema}


def functions() -> Iterator[Row]:
    compute = {"+": int.__add__, "-": int.__sub__, "*": int.__mul__, "%": int.__mod__}
    for (word, sign), k in product(STEPS.items(), range(3, 43)):
        numbers = [k + 2, 4 * k + 1, 7 * k]
        results = [compute[sign](n, k) for n in numbers]
        tasks = {
            f"x {word} {k}": (f"x {sign} {k}", zip(numbers, results, strict=True)),
            f"a list of each number in x {word} {k}": (
                f"[n {sign} {k} for n in x]",
                [(numbers[:n], results[:n]) for n in (1, 2, 3)],
            ),
        }
        for text, (body, cases) in tasks.items():
            yield {
                "text": f"Write a function f(x) that returns {text}.",
                "code": f"def f(x):\n    return {body}",
                "test_list": [f"assert f({given}) == {wanted}" for given, wanted in cases],
            }


def write(folder: Path) -> None:
    for make, train, test in (
        (reviews, 400, 100),
        (people, 400, 100),
        (queries, 200, 50),
        (functions, 200, 50),
    ):
        lines = [json.dumps(row) + "\n" for row in Random(0).sample(list(make()), train + test)]
        (folder / f"{make.__name__}.jsonl").write_bytes("".join(lines[:train]).encode())
        (folder / f"{make.__name__}_test.jsonl").write_bytes("".join(lines[train:]).encode())


if __name__ == "__main__":
    write(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
