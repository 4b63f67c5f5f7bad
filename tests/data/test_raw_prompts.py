import pytest

from pmetal.config.commands import InputSettings
from pmetal.data.dataset import load_dataset


@pytest.mark.parametrize(("template", "prompt"), [("none", "Q: 1+1\nA:\n"), (None, "Q: 1+1\nA:")])
def test_only_a_raw_prompt_keeps_its_last_line_break(template, prompt):
    settings = InputSettings(
        model="m", dataset=[{"prompt": "Q: 1+1\nA:\n"}], chat_template=template
    )
    assert (
        load_dataset(settings, is_raw=settings.chat_template == "none").problems[0].prompt == prompt
    )
