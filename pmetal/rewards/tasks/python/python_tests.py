"""The `python_tests` reward: 1 if the reply's code passes all of the row's tests, and else 0."""

import asyncio
import contextlib
import os
import re
import shutil
import subprocess
import tempfile
import textwrap
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from pmetal.data.columns import GOLD
from pmetal.data.conversation import text_of
from pmetal.data.row_view import SourceRow
from pmetal.data.shapes import add_to_question
from pmetal.errors import InputError
from pmetal.records import Completion, Group, Problem
from pmetal.rewards.reward import Progress, Reward, Verdict
from pmetal.rewards.tasks.python.launcher import Job
from pmetal.rewards.tasks.python.programs import PASSED
from pmetal.rewards.tasks.python.remote import REPLY_ENDED
from pmetal.rewards.tasks.python.suites import Assertions, Transcripts, read_suite
from pmetal.rewards.tasks.replies import code_blocks, reply_of
from pmetal.rewards.thinking import split_thinking
from pmetal.rewards.worker import CallError, Worker
from pmetal.rewards.worker_pool import WorkerPool

_ASK_FOR_CODE = "Reply with only the Python code, in one code block."
_LANGUAGES = ("python", "python3", "py")
_REFERENCES_CHECKED = 32
_SPARE_SECONDS = 30.0  # the launcher keeps the time limit, so this is only for its own failure
_VARIABLES = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OPENBLAS_NUM_THREADS": "1"}
_NEEDED_TO_START = ("PYTHONHOME", "LD_LIBRARY_PATH")


class PythonTests(Reward):
    """A problem's `reference` is its tests, and its `gold` is a solution, if the row has one."""

    def __init__(self, seconds: float, concurrency: int) -> None:
        self._seconds, self._slots = seconds, asyncio.Semaphore(concurrency)
        entry = "pmetal.rewards.tasks.python.launcher:load"
        variables = _VARIABLES | {n: os.environ[n] for n in _NEEDED_TO_START if n in os.environ}
        self._workers = WorkerPool(lambda: Worker(entry, seconds, variables=variables), concurrency)

    def view(self, row: SourceRow) -> Problem:
        problem, cell = row.with_gold("canonical_solution", "code", "solution", *GOLD)
        written = problem.reply if problem.continuation else cell
        written = split_thinking(written).reply if isinstance(written, str) else None
        code = "".join(code_blocks((written or "").replace("\r\n", "\n"), _LANGUAGES)[:1])
        question = text_of([m for m in problem.messages if m["role"] == "user"][-1]["content"])
        suite = read_suite(row, question, code)
        if code and isinstance(suite, Assertions) and not _defines(code, suite.tested):
            code = suite.stub + code
        code = code.strip("\n").rstrip()
        return replace(
            problem,
            prompt=add_to_question(problem.prompt, suite.hint) if suite.hint else problem.prompt,
            gold=code or None,
            reply=f"```python\n{code}\n```" if code else None,
            reference=suite,
        )

    def instruction(self, problems: Iterable[Problem], trained: str | None) -> str:
        return _ASK_FOR_CODE

    async def check(self, problems: Sequence[Problem]) -> Mapping[int, str]:
        solved = [at for at, problem in enumerate(problems) if problem.gold]
        sample = solved[:: -(-len(solved) // _REFERENCES_CHECKED) or 1]
        try:
            if fault := await self._fault("print(1)", Transcripts((("", "1"),))):
                raise CallError(f"a program that only prints fails in the sandbox: {fault}")
            runs = (self._fault(problems[at].gold or "", problems[at].reference) for at in sample)
            faults = await asyncio.gather(*runs)
        except CallError as error:
            raise InputError(f"--reward python_tests cannot start: {error}") from None
        pairs = zip(sample, faults, strict=True)
        return {at: f"the reference solution fails its tests ({why})" for at, why in pairs if why}

    async def score(self, group: Group, progress: Progress) -> Sequence[Verdict]:
        return await asyncio.gather(*(self._verdict(each, group) for each in group.completions))

    def close(self) -> None:
        self._workers.close()

    async def _verdict(self, completion: Completion, group: Group) -> Verdict:
        suite = group.problem.reference
        blocks = code_blocks(reply_of(completion, group) or "", _LANGUAGES, completion.truncated)
        if isinstance(suite, Assertions):  # a later block often only shows how to call it
            blocks = [block for block in blocks if _defines(block, suite.tested)] or blocks[:1]
        code = "".join(blocks[-1:])
        try:
            fault = await self._fault(code, suite) if code.strip() else "there is no finished code"
        except (CallError, OSError) as error:
            return Verdict(failure=str(error))
        return Verdict(0.0, extra={"python_tests": fault}) if fault else Verdict(1.0)

    async def _fault(self, code: str, suite: Assertions | Transcripts) -> str | None:
        """Why the code fails, or None if it passes."""
        if isinstance(suite, Assertions):
            async with self._jobs(2) as (tests, reply):
                tests.write("run_tests", **asdict(suite))
                reply.write("offer_reply", preamble=suite.preamble, readings=_readings(code, suite))
                return await self._run([tests, reply], PASSED)
        for stdin, stdout in suite.cases:
            async with self._jobs(1) as (script,):
                script.write("run_script", stdin, code=code)
                if fault := await self._run([script], 0):
                    return fault
                if _lines(script.printed("stdout")) != _lines(stdout):
                    return "it printed something else"
        return None

    async def _run(self, jobs: list[Job], wanted: int) -> str | None:
        status = await self._workers.call(jobs, self._seconds + _SPARE_SECONDS)
        if isinstance(status, str) or status == wanted:
            return None if status == wanted else status
        said = [job.printed("stderr").strip().rpartition("\n")[2][:200] for job in jobs]
        if said[0] == REPLY_ENDED:
            said.reverse()
        return next(filter(None, said), f"it ended with status {status}")

    @contextlib.asynccontextmanager
    async def _jobs(self, count: int) -> AsyncIterator[list[Job]]:
        async with self._slots:
            folder = Path(tempfile.mkdtemp(prefix="pmetal-")).resolve()
            try:
                yield [Job(folder / str(number)) for number in range(count)]
            finally:
                _remove(folder)


def _defines(code: str, names: Sequence[str]) -> bool:
    """Whether the code defines any of these at its top level."""
    listed = "|".join(map(re.escape, names))
    pattern = rf"^ ?(?:(?:async +)?def|class) +(?:{listed})\b|^(?:{listed}) *=(?!=)"
    return bool(re.search(pattern, code, re.MULTILINE))


def _readings(code: str, suite: Assertions) -> list[str]:
    """The programs that the reply may mean. A bare body may have lost some of its indentation."""
    if not suite.stub or _defines(code, suite.tested):
        return [code, code.lstrip()]
    stub = suite.stub.rstrip() + "\n"
    if code.lstrip("\n").startswith(("  ", "\t")):
        return [stub + code]
    return [stub + textwrap.indent(code.lstrip(), "    "), f"{stub}    {code.lstrip()}"]


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().split("\n")]


def _remove(folder: Path) -> None:
    try:
        shutil.rmtree(folder)
    except (OSError, RecursionError):  # the program made folders that are locked, or very deep
        for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
            subprocess.run([*command, folder], capture_output=True, check=False)
