"""The `sql` reward: 1 if the reply's query returns the gold query's rows, and else 0."""

import asyncio
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pmetal.data.cells import cell_text
from pmetal.data.columns import GOLD, unpacked
from pmetal.data.row_view import SourceRow
from pmetal.data.rows import BadRow
from pmetal.data.shapes import add_to_question
from pmetal.errors import InputError
from pmetal.records import Completion, Group, Problem
from pmetal.rewards.reward import Progress, Reward, Ungradable, Verdict
from pmetal.rewards.tasks.replies import code_blocks, reply_of
from pmetal.rewards.tasks.sql.database import Connection, Database, QueryError
from pmetal.rewards.tasks.sql.results import QueryRequest, TrivialResult
from pmetal.rewards.thinking import split_thinking
from pmetal.rewards.worker import CallError, Worker, WorkerLost
from pmetal.rewards.worker_pool import WorkerPool

_ASK_FOR_QUERY = "Reply with only one SQLite query."
_LANGUAGES = ("sql", "sqlite", "sqlite3", "mysql", "postgresql")
# Where Spider and BIRD keep their databases, beside their rows.
_FOLDERS = ("database", "test_database", "dev_databases", "train_databases")
_QUERIES_A_CALL = 4  # the building, the gold, the gold's ties and the reply
_TRIVIAL = "the gold query returns nothing, 0 or NULL, as many a wrong query does"


class SqlMatch(Reward):
    """A problem's `reference` is its `Database`."""

    def __init__(self, folder: str | None, seconds: float, concurrency: int) -> None:
        if folder and not Path(folder).is_dir():
            raise InputError(f"--database-dir {folder} is not a folder. Check the path.")
        self._folder, self._seconds = Path(folder).resolve() if folder else None, seconds
        self._tables: dict[Database, str] = {}
        entry = "pmetal.rewards.tasks.sql.results:load"
        self._workers = WorkerPool(lambda: Worker(entry, seconds), concurrency)

    def view(self, row: SourceRow) -> Problem:
        # BIRD's `SQL` is its gold, and Spider's `sql` is a parse tree. `query` may be the question.
        is_text = isinstance(unpacked(row.find("sql")[1]), str)
        has_question = row.find("question", "prompt", "problem", "instruction", "text")[0]
        names = ("query", *GOLD) if has_question else (*GOLD, "query")
        problem, cell = row.with_gold(*["sql"] * is_text, *names)
        written = problem.reply if problem.continuation else cell_text(cell)
        if not (blocks := code_blocks(split_thinking(written or "").reply or "", _LANGUAGES))[:1]:
            raise BadRow(f"the gold {written!r:.60} holds no SQL")
        if not (gold := blocks[-1].strip()):
            raise row.missing("gold query", "query", "sql", "answer")
        database = self._database(row)
        hint = cell_text(row.take("hint", "evidence"))
        prompt = add_to_question(problem.prompt, f"Hint: {hint}") if hint else problem.prompt
        if (tables := self._describe(database)) not in str(problem.prompt):
            prompt = add_to_question(prompt, f"\nThe tables are:\n{tables}")
        return replace(problem, prompt=prompt, gold=gold, reply=gold, reference=database)

    def instruction(self, problems: Iterable[Problem], trained: str | None) -> str:
        return _ASK_FOR_QUERY

    async def check(self, problems: Sequence[Problem]) -> Mapping[int, str]:
        requests = [QueryRequest(problem.reference, problem.gold or "") for problem in problems]
        distinct = list(dict.fromkeys(requests))
        found = await asyncio.gather(*map(self._gold_fault, distinct))
        faults = dict(zip(distinct, found, strict=True))
        return {at: fault for at, request in enumerate(requests) if (fault := faults[request])}

    async def score(self, group: Group, progress: Progress) -> Sequence[Verdict]:
        return await asyncio.gather(*(self._verdict(each, group) for each in group.completions))

    def close(self) -> None:
        self._workers.close()

    async def _verdict(self, completion: Completion, group: Group) -> Verdict:
        blocks = code_blocks(reply_of(completion, group) or "", _LANGUAGES, completion.truncated)
        request = QueryRequest(
            group.problem.reference, group.problem.gold or "", "".join(blocks[-1:])
        )
        try:
            fault = await self._run(request)
        except CallError as error:
            return Verdict(failure=f"the gold query: {error}")
        return Verdict(0.0, extra={"sql": str(fault)}) if fault else Verdict(1.0)

    async def _gold_fault(self, request: QueryRequest) -> str | None:
        try:
            fault: Exception | None = await self._run(request)
        except CallError as error:
            fault = error
        if isinstance(fault, TrivialResult):
            return Ungradable(_TRIVIAL)
        return f"the gold query does not score 1: {fault}" if fault else None

    async def _run(self, request: QueryRequest) -> Exception | None:
        try:  # SQLite looks at the clock between its steps, and a single step can be slow
            return await self._workers.call(request, _QUERIES_A_CALL * self._seconds)
        except WorkerLost as error:
            return error

    def _database(self, row: SourceRow) -> Database:
        if written := cell_text(row.take("database", "database")):
            return Database(_checked(_locate(row, [written.replace("\\", "/")])))
        if not (self._folder and row.find("db_id")[0]) and row.find("schema")[0]:
            schema = unpacked(row.take("database", "schema"))
            statements = schema if isinstance(schema, list) else [schema]
            if not all(isinstance(statement, str) for statement in statements):
                raise BadRow("'schema' must hold the SQL statements that build the database")
            return Database("\n;".join(statements))
        if not (name := cell_text(row.take("database", "db_id"))):
            raise row.missing("database", "database", "schema", "db_id")
        file = f"{name}/{name}.sqlite"
        if "/" in name or name == "..":
            raise BadRow(f"the db_id {name!r:.60} is a path, and not a name")
        if not self._folder:
            return Database(_checked(_locate(row, [f"{folder}/{file}" for folder in _FOLDERS])))
        for folder in ("", *_FOLDERS):
            if os.path.isfile(path := self._folder / folder / file):  # noqa: PTH113  (never raises)
                if not path.resolve().is_relative_to(self._folder):
                    raise BadRow(f"{path} is a link to a file outside --database-dir")
                return Database(_checked(path))
        raise BadRow(f"--database-dir {self._folder} has no {file:.200}")

    def _describe(self, database: Database) -> str:
        """The statements that define the tables. No row is shown, or a reply could copy it."""
        if database not in self._tables:
            try:
                with Connection(database, self._seconds) as connection:
                    self._tables[database] = "\n".join(f"{sql};" for sql in connection.definitions)
            except QueryError as error:
                raise BadRow(f"the database cannot be opened or built: {error}") from None
        if not self._tables[database]:
            raise BadRow("the database has no tables")
        return self._tables[database]


def _locate(row: SourceRow, candidates: Sequence[str]) -> Path:
    for written in candidates:
        try:
            if (path := row.locate(written)).is_file():
                return path
        except (BadRow, OSError):
            continue
    raise BadRow(
        f"the dataset's folder has no database {candidates[0]!r:.200}, and no file outside it is "
        "read; copy it there, or give rows a db_id and name its folder with --database-dir"
    )


def _checked(path: Path) -> Path:
    log = Path(f"{(path := path.resolve())}-wal")
    if log.is_file() and log.stat().st_size:
        raise BadRow(f"{log} holds changes that are not in the database; close what has it open")
    return path
