"""Works out which results count as the gold query's, and grades queries. It runs in a worker.

Repeated rows and the order of columns count. Rows that the gold's ORDER BY leaves tied may come in
any order, and any of them may fill a LIMIT.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from pmetal.rewards.tasks.sql.database import Connection, Database, QueryError, ResultRow

_MOST_ROWS = 1_000_000
_TOKEN = re.compile(
    r"""--[^\n]* | /\*.*?(?:\*/|\Z) | '[^']*' | "[^"]*" | `[^`]*` | \[[^\]]*\] | \w+ | \S""",
    re.VERBOSE | re.DOTALL,
)
_WINDOW = re.compile(r"|limit (?:(\d+) , \d+|\d+(?: offset (\d+))?)")


@dataclass(frozen=True, slots=True)
class Tie:
    """Rows that the gold query leaves in no order. A result has `count` of them in a row."""

    rows: Counter[ResultRow]
    count: int


@dataclass(frozen=True, slots=True)
class QueryRequest:
    database: Database
    gold: str
    query: str | None = None  # None asks whether the gold is fit to grade by


class TrivialResult(QueryError):
    """The gold query's result is one that a query can have without answering the question."""


def load(seconds: float) -> Callable[[QueryRequest], QueryError | None]:
    """Returns the worker's handler, which gives the reason why a query is wrong, if it is."""
    latest: dict[tuple[Database, str], tuple[list[Tie], bool]] = {}

    def handle(request: QueryRequest) -> QueryError | None:
        key = request.database, request.gold
        with Connection(request.database, seconds) as connection:
            try:
                if key not in latest:
                    latest.clear()
                    latest[key] = expected(connection, request.gold)
            except QueryError as error:
                if request.query is None:
                    return error
                raise
            ties, needs_table = latest[key]
            try:
                query = request.gold if request.query is None else request.query
                if not fits(connection.rows(query), ties):
                    return QueryError("it returned other rows")
            except QueryError as error:
                return error
            # Otherwise `SELECT 3` would earn a point for a guess.
            return (
                QueryError("it read no table") if needs_table > connection.has_read_table else None
            )

    return handle


def expected(connection: Connection, gold: str) -> tuple[list[Tie], bool]:
    """The rows that a right query returns, and whether it takes a table to get them."""
    rows = list(islice(connection.rows(gold), _MOST_ROWS + 1))
    needs_table = connection.has_read_table
    if len(rows) > _MOST_ROWS:
        raise QueryError(f"it returns over {_MOST_ROWS:,} rows")
    if not rows or (len(rows) == 1 and not any(rows[0])):
        raise TrivialResult
    ordered, limit = _split_at_limit(gold)
    if not ordered:
        return [Tie(Counter(rows), len(rows))], needs_table
    try:
        if window := _WINDOW.fullmatch(limit):
            offset = int(window[1] or window[2] or 0)
            ties = list(_ties(connection, ordered, len(rows[0]), offset, offset + len(rows)))
            if fits(rows, ties):
                return ties, needs_table
    except QueryError:
        pass  # without its limit the query may be too slow, and then its own order is required
    return [Tie(Counter([row]), 1) for row in rows], needs_table


def fits(rows: Iterable[ResultRow], ties: Sequence[Tie]) -> bool:
    """Stops at the first wrong row, so that an endless result costs nothing."""
    rows = iter(rows)
    for tie in ties:
        left = tie.rows.copy()
        for _ in range(tie.count):
            if (row := next(rows, None)) is None or not left[row]:
                return False
            left[row] -= 1
    return next(rows, None) is None


def _ties(connection: Connection, ordered: str, width: int, start: int, end: int) -> Iterator[Tie]:
    """The ties that reach into rows `start` to `end` of an ordered query with no limit.

    The query runs twice, with its ties broken in opposite ways. A tie ends where both runs have
    returned the same rows.
    """
    ascending, descending = (
        connection.rows(ordered + "".join(f", {n + 1} COLLATE BINARY {way}" for n in range(width)))
        for way in ("ASC", "DESC")
    )
    first, ours, theirs = 0, Counter[ResultRow](), Counter[ResultRow]()
    unmatched = 0  # rows that one run has returned and the other has not
    for seen, (a, b) in enumerate(islice(zip(ascending, descending, strict=False), _MOST_ROWS), 1):
        ours[a] += 1
        unmatched += 1 if ours[a] > theirs[a] else -1
        theirs[b] += 1
        unmatched += 1 if theirs[b] > ours[b] else -1
        if not unmatched:
            if seen > start:
                yield Tie(ours, min(seen, end) - max(first, start))
            if seen >= end:
                return
            first, ours, theirs = seen, Counter(), Counter()


def _split_at_limit(query: str) -> tuple[str, str]:
    """The query to the end of its outermost ORDER BY, or "" if it has none; and its LIMIT."""
    depth, is_ordered, end = 0, False, 0
    limit: list[str] = []
    for token in _TOKEN.finditer(query):
        if (word := token[0].lower()).startswith(("--", "/*")) or word == ";":
            continue
        depth += (word == "(") - (word == ")")
        is_ordered |= word == "order" and not depth
        if limit or (word == "limit" and not depth):
            limit.append(word)
        else:
            end = token.end()
    return query[:end] if is_ordered else "", " ".join(limit)
