"""Trains SmolLM2-135M against a sentiment model, and prints its score on held-out prompts."""

import itertools
import tempfile

import pmetal

THINGS = ["film", "novel", "album", "hotel", "meal", "concert", "phone", "flight", "play", "game"]
HELD_OUT = ["museum", "lecture", "car", "café", "series", "laptop", "festival", "gym"]
OPENINGS = [
    "Review: I have to say that the {} was",
    'A critic wrote of the {}: "It is',
    "My honest opinion of this {} is that it",
    "After two hours, the {} left me feeling",
    "We paid a lot for the {}, and",
]


def prompts(things: list[str]) -> list[dict[str, str]]:
    return [{"prompt": text.format(thing)} for thing, text in itertools.product(things, OPENINGS)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as output:
        summary = pmetal.grpo(
            model="HuggingFaceTB/SmolLM2-135M-Instruct",
            dataset=prompts(THINGS),
            eval_dataset=prompts(HELD_OUT),
            chat_template="none",
            reward_model="distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            reward_model_template="{completion}",
            max_steps=8,
            max_completion_length=12,
            learning_rate=3e-4,
            output=output,
        )
    print(summary["held_out"])
