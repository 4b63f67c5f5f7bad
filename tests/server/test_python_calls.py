import pytest

from pmetal.server.python_calls import parse_python_calls


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", {}),
        ("from='a', a-b=-1.5,", {"from": "a", "a-b": -1.5}),
        ("""a='it\\'s, (so)', b="true", c=''""", {"a": "it's, (so)", "b": "true", "c": ""}),
        ("a='x\ny', b='''it's'''", {"a": "x\ny", "b": "it's"}),
        ('a={"b": [true, null]}, c=(1, False)', {"a": {"b": [True, None]}, "c": (1, False)}),
    ],
)
def test_literals_are_read_as_python_or_json_writes_them(arguments, expected):
    calls = [{"name": "get-time", "arguments": expected}, {"name": "g", "arguments": {}}]
    assert parse_python_calls(f"[get-time({arguments}), g()]") == calls
    assert parse_python_calls(f"get-time({arguments})\ng()\n") == calls


@pytest.mark.parametrize(
    "text",
    [
        "f(1)",
        "f(a=1, 2)",
        "f(a=b)",
        "f(a=g())",
        "f(a=2**3)",
        "f(a='x)",
        "f(a=1",
        "f(), 1",
        "f(**a)",
    ],
)
def test_a_call_is_never_read_in_part(text):
    with pytest.raises((ValueError, SyntaxError)):
        parse_python_calls(f"[{text}]")
