"""Reads a row's tests, in MBPP's, HumanEval's or the stdin form, and says what its prompt lacks."""

import ast
import builtins
import re
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pmetal.data.columns import unpacked
from pmetal.data.row_view import SourceRow
from pmetal.data.rows import BadRow

_TEST_COLUMNS = ("tests", "test_list", "test")
_CHECKS = re.compile(r"assert|raise")


@dataclass(frozen=True, slots=True)
class Assertions:
    """Tests that call the reply's functions."""

    tests: tuple[str, ...]  # pieces of code, which run in order after the reply
    tested: tuple[str, ...]  # names that mean the reply's, even if Python or `preamble` has them
    preamble: str = ""  # runs before the reply, and again in the tests' own process
    imports: str = ""  # runs only in the tests' process
    stub: str = ""  # a prompt that ends in a function's signature, which a bare body continues
    hint: str = ""  # for the prompt


@dataclass(frozen=True, slots=True)
class Transcripts:
    """Tests that give a program its stdin, and compare its stdout."""

    cases: tuple[tuple[str, str], ...]
    hint: str = "Read the input from stdin, and print the answer."


def read_suite(row: SourceRow, question: str, solution: str) -> Assertions | Transcripts:
    if not (tests := _texts(row.take("tests", *_TEST_COLUMNS))):
        return _transcripts(row)
    if not _CHECKS.search("\n".join(tests)):
        raise BadRow("the tests assert nothing")
    imports = "\n".join(_texts(row.take("tests", "test_imports")))
    setup = _texts(row.take("tests", "test_setup_code"))
    nodes = [node for piece in (imports, *setup, *tests) for node in ast.walk(_parse(piece))]
    _refuse_unrun(nodes)
    if name := str(row.take("tests", "entry_point") or "").strip():
        return _with_entry_point(name, question, imports, [*setup, *tests], _bound(nodes))

    # MBPP's tests use what its solutions import. They get the real thing, and not the reply's.
    reference = _tree(solution).body
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    borrowed = [node for node in reference if _is_library_import(node, used)]
    calls = {
        n.func.id: n for n in nodes if isinstance(n, ast.Call) and isinstance(n.func, ast.Name)
    }
    own = {node.name for node in reference if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    bound = _bound(nodes) | (_bound(borrowed) - own)
    if "check" in bound and "check" not in calls:
        raise BadRow("the tests define `check` and never call it; add an entry_point column")
    # A built-in name, such as `sum`, is the reply's only if the task is to define it.
    free = [name for name in calls if name not in bound]
    tested = [n for n in free if n in own] or [n for n in free if not hasattr(builtins, n)]
    if used <= bound | vars(builtins).keys():
        tested = tested or free[-1:]  # the innermost call
    asserts = list(dict.fromkeys(ast.unparse(n) for n in nodes if isinstance(n, ast.Assert)))
    hint = ""
    if len(asserts) > 1:
        hint = "\n".join(["It must pass tests such as:", *setup, asserts[0]])
    elif tested:  # to show the only assertion would be to give away all that is checked
        hint = f"It is called like this: {ast.unparse(calls[tested[0]])}"
    own_imports = "\n".join(map(ast.unparse, borrowed))
    return Assertions((*setup, *tests), tuple(tested), imports, own_imports, hint=hint)


def _with_entry_point(
    name: str, question: str, imports: str, tests: list[str], bound: set[str]
) -> Assertions:
    """HumanEval's form, where the prompt is code, and the tests only define `check`."""
    if not name.isidentifier():
        raise BadRow(f"the entry_point {name!r:.60} is not a function's name")
    if "check" in bound:  # which may be the name of the reply's function too
        tests = [*tests, f"check(__import__('solution').{name})"]
    if name in _bound(_tree(question).body):
        return Assertions(tuple(tests), (name,), f"{imports}\n{question}", stub=question)
    return Assertions(tuple(tests), (name,), imports, hint=f"Name the function {name}.")


def _transcripts(row: SourceRow) -> Transcripts:
    if not row.find("outputs")[0]:
        raise row.missing("tests", *_TEST_COLUMNS, "outputs")
    cells = [row.take("tests", name) or "" for name in ("inputs", "outputs")]
    # A table stores lists as text, but one case's stdin may look like a list too.
    if all(_is_texts(unpacked(cell)) for cell in cells):
        cells = list(map(unpacked, cells))
    inputs, outputs = (
        ["\n".join(map(str, case)) if isinstance(case, list) else str(case) for case in cases]
        for cases in (cell if isinstance(cell, list) else [cell] for cell in cells)
    )
    if len(inputs) != len(outputs):
        raise BadRow(f"there are {len(inputs)} inputs and {len(outputs)} outputs")
    if not "".join(outputs).strip():
        raise BadRow("every output is empty, so a program that does nothing would pass")
    return Transcripts(tuple(zip(inputs, outputs, strict=True)))


def _is_texts(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)


def _texts(cell: Any) -> list[str]:
    value = unpacked(cell) or []
    if not _is_texts(value := [value] if isinstance(value, str) else value):
        raise BadRow(f"tests must be Python code, or a list of pieces of it, not {cell!r:.60}")
    return list(value)


def _tree(code: str) -> ast.Module:
    """The code's syntax tree, which is empty if it is not Python."""
    try:
        return _parse(code)
    except BadRow:
        return ast.parse("")


def _parse(code: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # about backslashes in patterns
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise BadRow(f"the test {code!r:.60} is not Python ({error})") from None


def _is_library_import(node: ast.AST, used: set[str]) -> bool:
    """Whether it imports from the standard library, or else binds a name that the tests use."""
    if not isinstance(node, ast.Import | ast.ImportFrom):
        return False
    modules = [x.name for x in node.names] if isinstance(node, ast.Import) else [node.module or ""]
    is_standard = all(name.partition(".")[0] in sys.stdlib_module_names for name in modules)
    return is_standard or any((x.asname or x.name).partition(".")[0] in used for x in node.names)


def _refuse_unrun(nodes: list[ast.AST]) -> None:
    """A test that waits for pytest to supply its arguments would never run, and so never fail."""
    named = {node.id for node in nodes if isinstance(node, ast.Name)}
    named |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    in_unittest = {
        member
        for node in nodes
        if isinstance(node, ast.ClassDef) and "TestCase" in "".join(map(ast.unparse, node.bases))
        for member in node.body
    }
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node not in in_unittest:
            needed = sum(x.arg != "self" for x in node.args.args) - len(node.args.defaults)
            if node.name.startswith("test") and needed > 0 and node.name not in named:
                raise BadRow(
                    f"{node.name} takes arguments and is never called; pytest's fixtures and "
                    "parametrize are not run, so call it, or write its cases as assertions"
                )


def _bound(nodes: Iterable[ast.AST]) -> set[str]:
    """The names that these define, assign or import, other than from the reply."""
    names = set()
    for node in nodes:
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.arg(arg=name):
                names.add(name)
            case ast.Name(id=name, ctx=ast.Store()):
                names.add(name)
            case ast.ImportFrom(module=module, names=aliases) if module != "solution":
                names |= {alias.asname or alias.name for alias in aliases}
    return names
