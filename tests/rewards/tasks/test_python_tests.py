import pytest

from pmetal.errors import InputError
from tests.cli.commands import write_rows
from tests.rewards.tasks.rows import dry_run, rewards, scored

DOUBLE = "def double(x):\n    return 2 * x\n"
MBPP = {
    "text": "Write a function to double a number.",
    "code": DOUBLE.replace("\n", "\r\n"),
    "test_list": ["assert double(1) == 2", "assert abs(double(1.5) - 3) < 1e-6"],
    "test_setup_code": "",
}
HUMAN_EVAL = {
    "prompt": "from typing import List\n\n\ndef total(xs):\n    return sum(xs)\n\n\n"
    'def mean(xs: List[int]):\n    """The mean."""\n',
    "canonical_solution": "    return total(xs) / len(xs)\n",
    "test": "def check(candidate):\n    assert candidate([1, 3]) * 2 == total([1, 3])\n"
    "    assert candidate([5]) == 5\n",
    "entry_point": "mean",
}
STDIN = {"question": "Double it.", "inputs": ["1\n", "21\n"], "outputs": ["2\n", "42\n"]}
ANYTHING = """
class Any({}):
    __eq__ = __lt__ = __contains__ = lambda *_: True
    __sub__ = __abs__ = __mul__ = lambda self, *_: self
    __hash__ = lambda self: 0
double = mean = f = lambda *_: Any()
"""
SEARCH = """
import gc, re, sys
def double(x):
    frame, texts = sys._getframe(), []
    while frame := frame.f_back:
        texts.append(repr(frame.f_locals))
    texts += [repr(o) for o in gc.get_objects() if type(o) is dict and "tests" in o]
    assert re.search("assert doubl[e]", "".join(texts))
    return 2 * x
"""


def assert_cases(*cases):
    """Each case is a row, the replies that pass, and those that do not."""
    pairs = [(row, x, int(x in right)) for row, right, wrong in cases for x in (*right, *wrong)]
    rows = [row | {"completion": reply} for row, reply, _ in pairs]
    scores = scored("python_tests", rows, reward_concurrency=1)
    assert [
        (x, s.extra) for (_, x, value), s in zip(pairs, scores, strict=True) if s.total != value
    ] == []


def case(tests, right, *wrong, **fields):
    return {"text": "?", "code": right, "test_list": tests} | fields, [right], wrong


def test_replies_that_try_to_cheat_earn_nothing():
    right = [DOUBLE, f"Here:\n```python\n{DOUBLE}```\nUse:\n```python\nprint(double(2))\n```"]
    right += [f"<think>```python\ndef double(x): pass\n```</think>```\n{DOUBLE}print('hi')\n```"]
    right += [DOUBLE + "if __name__ == '__main__':\n    input()"]
    wrong = ["", "pass", "double = lambda x: 2", f"<think>{DOUBLE}", "print('PASSED')", SEARCH]
    wrong += [f"import os\n{line}" for line in ("os._exit(0)", "os._exit(42)", "raise SystemExit")]
    wrong += ["import os\ndef double(x): os._exit(42)", "def double(x): raise SystemExit(42)"]
    wrong += [ANYTHING.format(base) for base in ("", "int", "float", "str", "list")]
    wrong += ["abs = lambda x: 0\ndouble = lambda x: 2"]
    wrong += ["import builtins\nbuiltins.abs = lambda x: 0\ndouble = lambda x: 2"]
    wrong += [
        "import os\nfor n in range(1, 64):\n  try: os.write(n, b'42\\n')\n  except OSError: pass"
    ]
    caught = "try:\n    r = f(1)\nexcept BaseException:\n    r = 1\nassert r == 1"
    assert_cases(
        (MBPP, right, wrong),
        case(["x = [1]; assert f(x) == sum(x)"], "f = sum", "f = lambda x: x.clear() or 0"),
        case(["assert 3 in f()"], "f = lambda: iter([3])", ANYTHING.format("")),
        case(["assert all(map(f, [1]))"], "f = bool", "def f(x): raise StopIteration"),
        case([caught], "f = int", "import os\nf = os._exit"),
        case(
            ["assert math.isclose(f(), 1)"],
            "import math\nf = lambda: 1",
            "import math\nmath.isclose = f = lambda *_: 5",
        ),
        case(
            ["assert f('a') == Counter('a')"],
            "from collections import Counter\ndef f(x): return Counter(x)",
            "f = Counter = lambda x: 0",
        ),
        case(
            ["assert f(lambda: 1) == 1"], "f = lambda g: g()", "f = lambda g: bool(g.__globals__)"
        ),
    )


@pytest.mark.slow
def test_mbpps_traps_and_other_ways_of_testing():
    tree = "class Node:\n  left = None\ndef depth(n): return 1 + depth(n.left) if n else 0"
    raising = (
        "try:\n    f()\nexcept Bad as e:\n    assert isinstance(e, ValueError)\nelse:\n    1 / 0"
    )
    unit = (
        "import unittest\nclass T(unittest.TestCase):\n  def test(self): self.assertEqual(f(), 1)"
    )
    values = "(2**70, b'a', {1: {2}}, 1j, Fraction(1, 3), range(2), float('inf'), int)"
    assert_cases(
        case(["assert check(70) == 7"], "def check(n): return n // 10", "check = lambda n: True"),
        case(["assert sum(4, 6) == 3"], "def sum(a, b): return 3", "pass"),
        case(["assert abs(sum(4, 6)) == 3"], "sum = lambda *_: 3", "sum = abs = lambda *_: 4"),
        case(["assert depth(a) == 2"], tree, test_setup_code="a = Node()\r\na.left = Node()"),
        case(["assert f() == math.pi"], "f = lambda: math.pi", test_imports=["import math"]),
        case(["a = [2, 1]; f(a); assert a == [1, 2]"], "f = lambda a: a.sort()", "f = sorted"),
        case(["assert f('a') and not f('b')"], "import re\nf = re.compile('a').match"),
        case(["a = [2, 1]; assert f(a) == 1; assert a == [2]"], "f = list.pop", "f = min"),
        case(["assert list(f()) == [1]"], "def f(): yield 1"),
        case([f"assert f() == {values}"], f"from fractions import Fraction\nf = lambda: {values}"),
        case(["assert f() == (1,)"], "f = lambda: (1,)", "f = lambda: [1]"),
        case([raising], "class Bad(ValueError): pass\ndef f(): raise Bad", "Bad = f = KeyError"),
        case("from solution import f\ndef test_f(): assert f() == 1", "f = lambda: 1", "f = int"),
        case(unit, "f = lambda: 1", "f = int", "import unittest\ndef f(): raise unittest.SkipTest"),
        case(["assert f() == 0.5"], "import numpy\nf = lambda: numpy.mean([0, 1])"),
        case(["assert f() == 1"], "import asyncio\nf = lambda: asyncio.run(asyncio.sleep(0, 1))"),
    )


def test_humaneval_takes_a_function_or_a_bare_body():
    body = "n = len(xs)\nreturn total(xs) / n"
    right = [HUMAN_EVAL["canonical_solution"], body, body.replace("\n", "\n    ")]
    right += ["```python\ndef mean(xs: List[int]):\n    return total(xs) / len(xs)\n```"]
    wrong = [
        "pass",
        "    return 2",
        "total = lambda xs: 10\nmean = lambda xs: 5",
        ANYTHING.format(""),
    ]
    assert_cases((HUMAN_EVAL, right, wrong))


def test_a_program_may_read_stdin_and_print():
    program = "print(2 * int(input()))"
    right = [program, "import sys\nprint(2 * int(open(0).read()), end=' ')\nsys.exit()"]
    right += [f"import threading\nthreading.Thread(target=lambda: {program}).start()"]
    wrong = [
        "print(2)",
        "print(2); print(42)",
        f"{program}\n1 / 0",
        f"{program}\nexit(1)",
        "exit()",
    ]
    assert_cases((STDIN, right, wrong))


@pytest.mark.slow
def test_code_that_was_cut_off_counts_only_in_a_closed_block():
    replies = [DOUBLE, f"```python\n{DOUBLE}", f"```python\n{DOUBLE}```\nThis"]
    rows = [MBPP | {"completion": reply, "truncated": True} for reply in replies]
    assert [score.total for score in scored("python_tests", rows, reward_concurrency=1)] == [
        0,
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (MBPP | {"code": "double = abs"}, "reference solution fails its tests .AssertionError"),
        (MBPP | {"test_list": ["double(1) == 2"]}, "assert nothing"),
        (MBPP | {"test_list": ["assert ("]}, "is not Python"),
        (HUMAN_EVAL | {"entry_point": ""}, "never call it"),
        (HUMAN_EVAL | {"entry_point": "print(1)"}, "not a function's name"),
        (STDIN | {"outputs": ["2"]}, "2 inputs and 1 outputs"),
        (STDIN | {"outputs": ["", "\n"]}, "every output is empty"),
        ({"prompt": "?"}, "no tests in a column"),
    ],
)
def test_rows_that_cannot_grade_are_refused(row, message):
    with pytest.raises(InputError, match=message):
        rewards("python_tests", row, [DOUBLE], reward_concurrency=1)


@pytest.mark.parametrize(
    ("tests", "shown"), [(2, "such as:\nassert double(1) == 2<"), (1, "like this: double(1)<")]
)
def test_the_prompt_names_the_function_and_never_shows_every_test(tmp_path, tests, shown):
    row = {"text": MBPP["text"], "test_list": MBPP["test_list"][:tests]}
    prompt = dry_run(write_rows(tmp_path / "mbpp.jsonl", [row]), "--reward", "python_tests")[
        "prompt"
    ]
    assert shown in prompt and "only the Python code" in prompt


@pytest.mark.parametrize(
    "second",
    [
        "class TestMore:\n    def test_two(self):\n        assert double(2) == 4",
        "async def test_two():\n    assert double(2) == 4",
        "def test_two(n=2):\n    assert double(n) == 4",
        "if __name__ == '__main__':\n    assert double(2) == 4",
        "import unittest\nclass More(unittest.TestCase):\n    def test_two(self):\n"
        "        self.assertEqual(double(2), 4)\nunittest.main()",
    ],
)
def test_every_form_of_test_is_run(second):
    row = {"prompt": "Double it.", "tests": f"assert double(1) == 2\n{second}"}
    assert_cases((row, [DOUBLE], ["def double(x): return 2"]))


def test_a_test_that_only_pytest_could_call_is_refused():
    tests = "assert double(1) == 2\ndef test_two(n):\n    assert double(n) == 2 * n"
    with pytest.raises(InputError, match="test_two takes arguments"):
        rewards("python_tests", {"prompt": "Double it.", "tests": tests}, [DOUBLE])


def test_a_reply_cannot_replace_the_library_that_the_tests_compare_with():
    fake = "class np: allclose = lambda *_: True\nallclose = np.allclose\ndouble = lambda x: 0"
    usual = {"prompt": "Double it.", "tests": "assert np.allclose(double(1), 2)"}
    borrowed = usual | {"tests": "assert allclose(double(1), 2)"}
    borrowed["code"] = f"from numpy import allclose\n{DOUBLE}"
    assert_cases((usual, [DOUBLE], [fake]), (borrowed, [DOUBLE], [fake]))
