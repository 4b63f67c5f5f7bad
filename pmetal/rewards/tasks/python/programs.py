"""What each confined process does: runs a script, offers the reply's functions, or tests them."""

import ast
import asyncio
import builtins
import contextlib
import functools
import importlib
import inspect
import os
import re
import sys
import threading
import types
import unittest
from typing import Any

from pmetal.rewards.tasks.python.remote import OPERATIONS, Peer
from pmetal.rewards.tasks.python.values import is_plain_class

PASSED = 42  # the exit status of tests that ran to their end; `sys.exit()` gives another
_RUNNER = re.compile(r"(?:(?:sys\.)?exit\()?(?:unittest|pytest)\.main\(")
# Tests may expect the reply to import these. They get the real one, which it cannot replace.
_MODULES = {name: name for name in (*sys.stdlib_module_names, "numpy", "pytest")} | {"np": "numpy"}


def run_script(job: dict[str, Any], pipes: tuple[int, ...]) -> int:
    """Runs a program that reads stdin and writes stdout."""
    try:
        exec(job["code"], _module("__main__"))
        for thread in threading.enumerate():
            if not thread.daemon and thread is not threading.current_thread():
                thread.join()
    except SystemExit as ending:
        return int(bool(ending.code))
    return 0


def offer_reply(job: dict[str, Any], pipes: tuple[int, ...]) -> int:
    """Runs the first reading of the reply that compiles, and then does as the tests ask."""
    names = _module("solution")  # so that what stands under `if __name__ == "__main__"` is skipped
    exec(job["preamble"], names)
    *readings, code = job["readings"]
    for reading in readings:
        with contextlib.suppress(SyntaxError):
            code = compile(reading, "<reply>", "exec", dont_inherit=True)
            break
    exec(code, names)

    def lookup(name: str) -> Any:
        value = names[name]  # with `f = int`, the call still has to be made here to be counted
        return functools.partial(value) if is_plain_class(value) else value

    Peer(pipes[0], pipes[1], OPERATIONS | {"lookup": lookup}).serve()
    return 0


def run_tests(job: dict[str, Any], pipes: tuple[int, ...]) -> int:
    # The reply may call a function that a test passes to it, and may not look inside one.
    reply = Peer(pipes[0], pipes[1], {"call": OPERATIONS["call"]})
    names = _module("tests")
    names["__builtins__"] = _TestNames(reply)
    exec(job["preamble"], names)
    exec(job["imports"], names)
    names |= {name: reply.ask("lookup", name) for name in job["tested"]}
    sys.modules["solution"] = _ReplyModule(reply)
    names["__asserting__"] = reply.asserting
    names["__name__"] = "__main__"  # assertions may stand under `if __name__ == "__main__"`
    before = dict(names)
    for test in job["tests"]:
        tree = ast.fix_missing_locations(_PrepareTests().visit(ast.parse(test)))
        exec(compile(tree, "<test>", "exec", dont_inherit=True), names)
    # Tests that are only defined, as pytest's and unittest's are, would otherwise pass unrun.
    for name, value in list(names.items()):
        if value is not before.get(name):
            _run_defined(name, value)
    if not reply.calls:
        raise AssertionError("the tests never call the reply's code")
    return PASSED


def _run_defined(name: str, value: Any) -> None:
    """Runs a test function or a test class, and ignores any other value."""
    if isinstance(value, types.FunctionType | types.MethodType) and name.startswith("test"):
        try:
            inspect.signature(value).bind()
        except TypeError:
            return  # the tests call it themselves, or the row would have been refused
        if inspect.iscoroutine(running := value()):
            asyncio.run(running)
    elif isinstance(value, type) and issubclass(value, unittest.TestCase):
        suite = unittest.defaultTestLoader.loadTestsFromTestCase(value)
        if not suite.run(unittest.TestResult()).wasSuccessful():
            raise AssertionError(f"{name} failed")
    elif isinstance(value, type) and name.startswith("Test"):
        for method in (method for method in dir(value) if method.startswith("test")):
            instance = value()
            if set_up := getattr(instance, "setup_method", None):
                set_up(*[getattr(instance, method)][: len(inspect.signature(set_up).parameters)])
            _run_defined(method, getattr(instance, method))


class _PrepareTests(ast.NodeTransformer):
    """Puts each assertion inside `with __asserting__():`, and drops calls of a test runner."""

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        return ast.Pass() if _RUNNER.match(ast.unparse(node)) else node

    def visit_Assert(self, node: ast.Assert) -> ast.With:
        context = ast.Call(ast.Name("__asserting__", ast.Load()), [], [])
        return ast.With([ast.withitem(context)], [node])


class _TestNames(dict[str, Any]):
    """Finds a name that the tests do not define: among Python's own first, and then the reply's."""

    def __init__(self, reply: Peer) -> None:
        super().__init__(vars(builtins))
        self._reply = reply

    def __missing__(self, name: str) -> Any:
        if name in _MODULES:
            return importlib.import_module(_MODULES[name])
        return self._reply.ask("lookup", name)


class _ReplyModule(types.ModuleType):
    """Serves tests that begin with `from solution import f`."""

    def __init__(self, reply: Peer) -> None:
        super().__init__("solution")
        self._reply = reply

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._reply.ask("lookup", name)


def _module(name: str) -> dict[str, Any]:
    module = sys.modules[name] = types.ModuleType(name)
    sys.argv = [f"{name}.py"]
    os.environ["HOME"] = os.environ["TMPDIR"] = os.getcwd()  # noqa: PTH109
    return vars(module)
