"""An example multi-turn task app, in which the policy does long arithmetic with a calculator tool.

Start it with:

ENVIRONMENT_API_KEY=choose-a-key python examples/calculator_app.py
"""

import json
import operator
import random

from math_app import grade, serve

OPERATIONS = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
CALCULATOR = {
    "type": "function",
    "function": {
        "name": "calculator",
        "description": "Does one operation on two whole numbers.",
        "parameters": {
            "type": "object",
            "properties": {
                "operation": {"type": "string", "enum": list(OPERATIONS)},
                "a": {"type": "integer"},
                "b": {"type": "integer"},
            },
            "required": ["operation", "a", "b"],
        },
    },
}


async def play(seed, turns, ask):
    a, b, c = random.Random(seed).sample(range(1000, 10_000), 3)
    question = f"What is {a} * {b} + {c}? Use the calculator, and end with the number."
    messages = [{"role": "user", "content": question}]
    for _ in range(turns):
        choice = await ask(messages=messages, tools=[CALCULATOR])
        if not (calls := choice["message"].get("tool_calls")):
            return grade(choice, a * b + c)
        messages.append(choice["message"])
        for call in calls:
            result = calculate(call["function"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return 0.0


def calculate(function):
    """Runs one tool call. A bad call gets an error text as its result, and the episode goes on."""
    if function["name"] != "calculator":
        return "Error: the only tool is calculator."
    try:
        given = json.loads(function["arguments"])
        return str(OPERATIONS[given["operation"]](int(given["a"]), int(given["b"])))
    except (KeyError, TypeError, ValueError):
        return f"Error: give whole numbers a and b, and an operation: {', '.join(OPERATIONS)}."


if __name__ == "__main__":
    serve(play)
