import json
from urllib.parse import quote, quote_plus

import pytest

from pmetal.masking import mask_secrets

KEY = "sk-A1b2/C3d4+E5f6=G7h8 I9j0"


@pytest.mark.parametrize(
    "name", ["JUDGE_API_KEY", "HF_TOKEN", "PGPASSWORD", "aws_secret_access_key", "API_KEY_2"]
)
@pytest.mark.parametrize("value", [KEY, "FAKE", "hunter2", 'pa"ss\\wörd-12', "swordfish"])
def test_a_secret_is_masked_in_every_spelling(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    for spelling in (value, quote(value), quote_plus(value), json.dumps(value)[1:-1]):
        assert mask_secrets(f"429 for /v1?k={spelling}&n=1") == "429 for /v1?k=***&n=1"
        assert mask_secrets(f"k%3D{spelling}") == "k%3D***"


def test_a_truncated_secret_is_masked(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", KEY)
    assert mask_secrets(f"bad key {KEY[:13]}... or ...{KEY[-12:]}!") == "bad key ***... or ...***!"


def test_the_password_in_a_url_is_masked_whatever_the_variable_is_called(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgres://jo:s3cr%40t-9@db/main")
    assert mask_secrets("jo:s3cr%40t-9@db, s3cr@t-9") == "jo:***@db, ***"


def test_a_secret_that_is_an_ordinary_word_is_masked_only_as_a_credential(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "test")
    assert mask_secrets("a test of test.jsonl?key=test") == "a test of test.jsonl?key=***"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TOKENIZERS_PARALLELISM", "false"),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"),
        ("USE_AUTH", "TRUE"),
        ("MAX_TOKENS", "100000000"),
        ("PIN_KEY", "1234"),
        ("EOS_TOKEN", "<|im_end|>"),
        ("HF_TOKEN_PATH", "/home/jo/token"),
        ("PWD", "/home/jo/work"),
        ("KEYBOARD", "us-intl-2"),
        ("EMPTY_KEY", ""),
    ],
)
def test_ordinary_text_is_left_alone(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert mask_secrets(f"It is {value}.") == f"It is {value}."
