"""Tools, an environment and rewards as they are written for TRL, and what the policy will say."""

import json
import signal
import sqlite3
from typing import Literal

MAX_TOKENS = 300
MAX_ITERATIONS = 2
DATABASE = sqlite3.connect(":memory:")  # it works only on the thread that opened it


def multiply(a: int, b: int = 2) -> int:
    """Multiplies two integers.

    Args:
        a: The first.
        b: The second.

    Returns:
        Their product.
    """
    signal.alarm(0)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # this works only on the main thread
    return DATABASE.execute("select ? * ?", (a, b)).fetchone()[0]


async def weather(city: Literal["Oslo", "Lima"]) -> dict:
    """Tells the weather.

    Args:
        city: Where.
    """
    return {"Oslo": {"sky": "grå"}, "Lima": {"sky": "x" * 500}}[city]


class Counter:
    def reset(self, target, **row):
        self.count, self.target = 0, target
        return f" Count to {target}." if target else None

    def add(self, step: int) -> int:
        """Adds to the count.

        Args:
            step: How much.
        """
        if step < 0:
            raise ValueError("Only upwards.")
        self.count += step
        return self.count

    def get_reward(self):
        return float(self.count == self.target)

    @property
    def unevaluated(self):
        raise AssertionError

    def _private(self):
        pass


def seen(prompts, completions, completion_ids, environments, target, log_extra, **kwargs):
    """Logs all that it is given."""
    given = zip(prompts, completions, completion_ids, environments, target, strict=True)
    log_extra(
        "seen", [json.dumps([p, c, ids, e.count, t], sort_keys=True) for p, c, ids, e, t in given]
    )
    return [float(environment.count) for environment in environments]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


SCRIPTS = {
    "plain": ["Nothing to call."],
    "one": [call("multiply", a=3, b=4), "12"],
    "text first": ["Let me see.\n" + call("multiply", a=3), "6"],
    "async": [call("weather", city="Oslo"), "Grey."],
    "parallel": [call("add", step=1) + "\n" + call("add", step=2), "3"],
    "two turns": [call("add", step=1), call("add", step=2), "Done."],
    "raises": [call("add", step=-1), "Sorry."],
    "async raises": [call("weather", city="Rome"), "Sorry."],
    "unknown tool": [call("divide", a=1), "Sorry."],
    "private": [call("reset", target=0), "Sorry."],
    "wrong argument": [call("multiply", c=1), "Sorry."],
    "malformed": ['<tool_call>\n{"name": "add", "arguments": \n</tool_call>'],
    "long result": [call("weather", city="Lima"), "Never said."],
    "cut off": [call("add", step=3), "y" * 400],
    "too many turns": [call("add", step=1)] * 4,
}
ROWS = [
    {"prompt": [{"role": "user", "content": f"({name})"}], "target": 3 * (name != "plain")}
    for name in SCRIPTS
]


def next_turn(prompt):
    """What the policy says after the text of `prompt`."""
    turns = next(turns for name, turns in SCRIPTS.items() if f"({name})" in prompt)
    return turns[prompt.count("<|im_start|>assistant") - 1]
