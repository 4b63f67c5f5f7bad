"""Opens a row's SQLite database so that a query can only read it, and only for a limited time."""

import contextlib
import sqlite3
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

ResultRow = tuple[Any, ...]

_HEAP_BYTES = 2**30
_VALUE_BYTES = 2**24
_STEPS = 1000  # of SQLite's virtual machine, between two looks at the clock
_READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION}
_READING |= {sqlite3.SQLITE_RECURSIVE}
# These run native code, or touch files in builds that have them.
_UNSAFE_FUNCTIONS = {"load_extension", "fts3_tokenizer", "readfile", "writefile", "edit"}
_SETTINGS = f"""
    PRAGMA temp_store = MEMORY; PRAGMA trusted_schema = OFF; PRAGMA cell_size_check = ON;
    PRAGMA hard_heap_limit = {_HEAP_BYTES};
"""


class QueryError(Exception):
    """SQLite refused a statement, or it ran out of time or memory."""


@dataclass(frozen=True, slots=True)
class Database:
    """A SQLite file, or the statements that build a database in memory."""

    source: Path | str


class Connection:
    """A connection to a `Database`. Each query, and the building, may take `seconds`."""

    def __init__(self, database: Database, seconds: float) -> None:
        self.has_read_table = False  # whether the latest query read any of the database's tables
        self._seconds, source = seconds, database.source
        # An immutable file is neither locked nor given a journal, so nothing is made beside it.
        uri = ":memory:" if isinstance(source, str) else f"{source.as_uri()}?mode=ro&immutable=1"
        with self._limited():
            # A cached statement would not be shown to the authorizer again.
            connection = sqlite3.connect(uri, uri=True, isolation_level=None, cached_statements=0)
            self._connection = connection
            connection.text_factory = lambda raw: raw.decode(errors="surrogateescape")
            connection.set_progress_handler(lambda: time.monotonic() > self._deadline, _STEPS)
            connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # VACUUM INTO attaches too
            connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _VALUE_BYTES)
            if sys.version_info >= (3, 12):  # some builds refuse "text", which Spider's golds use
                connection.setconfig(sqlite3.SQLITE_DBCONFIG_DQS_DML, True)
            connection.executescript(_SETTINGS)
            if isinstance(source, str):
                connection.set_authorizer(_authorise_building)
                connection.executescript(source)
                connection.set_authorizer(None)
            tables = connection.execute(
                "SELECT name, sql FROM sqlite_master WHERE type IN ('table', 'view') "
                "AND name NOT LIKE 'sqlite~_%' ESCAPE '~'"
            ).fetchall()
            # These set themselves up at first use, in a way that the authorizer would refuse.
            with contextlib.suppress(sqlite3.OperationalError):
                connection.execute("SELECT * FROM json_each('[]'), json_tree('[]')").fetchall()
            connection.execute("PRAGMA query_only = ON")
            connection.set_authorizer(self._authorise_reading)
        self.definitions = [str(sql) for _, sql in tables]
        self._names = {str(name).lower() for name, _ in tables}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._connection.close()

    def rows(self, query: str) -> Iterator[ResultRow]:
        """Yields the rows of one statement, as they are computed."""
        self.has_read_table = False
        with self._limited():
            for row in self._connection.execute(query):
                yield tuple(map(_comparable, row))

    @contextlib.contextmanager
    def _limited(self) -> Iterator[None]:
        self._deadline = time.monotonic() + self._seconds
        try:
            yield
        except (sqlite3.Error, ValueError, OverflowError, MemoryError) as error:
            if time.monotonic() > self._deadline:
                raise QueryError(f"it ran past --execution-timeout {self._seconds:g}") from None
            raise QueryError(f"{str(error) or 'out of memory':.200}") from None

    def _authorise_reading(
        self, action: int, first: str | None, second: str | None, *_: Any
    ) -> int:
        if action == sqlite3.SQLITE_READ and str(first).lower() in self._names:
            self.has_read_table = True
        is_allowed = action in _READING and not _is_unsafe(action, second)
        return sqlite3.SQLITE_OK if is_allowed else sqlite3.SQLITE_DENY


def _authorise_building(action: int, first: str | None, second: str | None, *_: Any) -> int:
    if action == sqlite3.SQLITE_PRAGMA:  # a dump starts with one
        return sqlite3.SQLITE_IGNORE
    is_refused = action in (sqlite3.SQLITE_ATTACH, sqlite3.SQLITE_CREATE_VTABLE)
    return sqlite3.SQLITE_DENY if is_refused or _is_unsafe(action, second) else sqlite3.SQLITE_OK


def _is_unsafe(action: int, name: str | None) -> bool:
    return action == sqlite3.SQLITE_FUNCTION and str(name).lower() in _UNSAFE_FUNCTIONS


def _comparable(value: Any) -> Any:
    """Rounds a float to 12 digits, since a sum's last ones depend on the order of its terms."""
    return float(f"{value:.12g}") if isinstance(value, float) and abs(value) < 1e12 else value
