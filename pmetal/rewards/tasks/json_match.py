"""The `json` reward: F1 over the leaves of the gold object, which may be a tool call."""

import contextlib
import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pmetal.data.columns import GOLD, unpacked
from pmetal.data.row_view import SourceRow
from pmetal.data.rows import BadRow
from pmetal.data.tools import read_calls
from pmetal.errors import InputError
from pmetal.records import Completion, Group, Problem
from pmetal.rewards.reward import CallReader, Progress, Reward, Verdict
from pmetal.rewards.tasks.json_leaves import f1, parse, type_name, unordered_f1
from pmetal.rewards.tasks.json_schema import read_schema
from pmetal.rewards.tasks.replies import code_blocks, reply_of
from pmetal.rewards.thinking import split_thinking
from pmetal.rewards.worker import CallError, Worker, WorkerLost

logger = logging.getLogger(__name__)

_GOLD_COLUMNS = (*GOLD, "answers", "json", "tool_calls", "tool_call", "function_call")
_ASK_FOR_JSON = "Reply with only JSON"
_ASK_BY_SCHEMA = f"{_ASK_FOR_JSON} that follows this schema: "
_ASK_BY_SHAPE = f"{_ASK_FOR_JSON} of this form: "
_KEY = re.compile(r'"(?:[^"\\]|\\.)*": ')
_CALL_KEYS = {"id", "index", "type", "function", "name", "arguments", "parameters"}
_MOST_KEYS = 64  # more are data, such as names, and listing them would give answers away
_BATCH = 500  # golds that are validated in one call


@dataclass(frozen=True, slots=True)
class GoldValue:
    value: Any
    is_calls: bool = False  # it is a list of {"name": ..., "arguments": ...}, in no order


class JsonMatch(Reward):
    """A problem's `reference` is a `GoldValue`, or None if the schema alone decides."""

    def __init__(self, schema: str | None, timeout: float) -> None:
        self._schema = read_schema(schema) if schema else None
        self._validator = Worker("pmetal.rewards.tasks.json_schema:load", self._schema)
        self._timeout = timeout
        self._read_calls: CallReader = lambda completion, group, tools: []

    def view(self, row: SourceRow) -> Problem:
        problem, cell = row.with_gold(*_GOLD_COLUMNS)
        if problem.continuation:
            cell = problem.continuation[-1].get("tool_calls") or problem.reply
        if cell is None:
            if self._schema is None:
                raise BadRow(f"{row.missing('gold object', 'answer')}, and no --json-schema")
            return problem
        value = _gold_value(cell)
        if not _are_calls(value, bool(problem.tools)):
            gold = json.dumps(value, ensure_ascii=False)
            return replace(problem, gold=gold, reply=gold, reference=GoldValue(value))
        calls = read_calls(value)
        functions = [call["function"] for call in calls]
        if calls and problem.tools and not problem.continuation:  # the template writes them
            turn = {"role": "assistant", "content": "", "tool_calls": calls}
            problem = replace(problem, reply=None, continuation=(turn,))
        gold = json.dumps(functions, ensure_ascii=False)
        return replace(problem, gold=gold, reference=GoldValue(functions, is_calls=True))

    def instruction(self, problems: Iterable[Problem], trained: str | None) -> str:
        if self._schema:
            return _ASK_BY_SCHEMA + json.dumps(self._schema, ensure_ascii=False)
        golds = [p.reference.value for p in problems if not p.reference.is_calls]
        if not golds:
            return ""  # the chat template lists the tools, and says how to call one
        keys = set(_KEY.findall(shape := _shape(golds)))
        if trained and trained.startswith(_ASK_FOR_JSON):
            known = set(_KEY.findall(trained))
            if not known or 2 * len(keys & known) >= len(keys):  # it is the same task
                return trained
        return _ASK_BY_SHAPE + shape if len(keys) <= _MOST_KEYS else f"{_ASK_FOR_JSON}."

    def read_calls_with(self, reader: CallReader) -> None:
        self._read_calls = reader

    async def check(self, problems: Sequence[Problem]) -> Mapping[int, str]:
        if self._schema is None:
            return {}  # `view` has parsed every gold, and a value's F1 with itself is 1
        golds = {at: _as_written(p.reference) for at, p in enumerate(problems) if p.reference}
        values: list[Any] = [{}, *golds.values()]
        faults: list[str | None] = []
        try:
            for start in range(0, len(values), _BATCH):
                faults += await self._validator.call(values[start : start + _BATCH], self._timeout)
        except CallError as error:
            raise InputError(f"--json-schema cannot be applied: {error}. Fix it.") from None
        if faults.pop(0) is None and len(golds) < len(problems):
            logger.warning(
                "{} follows --json-schema, so it earns 1 on every row with no gold. "
                'List the "required" keys in the schema.'
            )
        pairs = zip(golds, faults, strict=True)
        return {at: f"the gold breaks --json-schema {fault}" for at, fault in pairs if fault}

    async def score(self, group: Group, progress: Progress) -> Sequence[Verdict]:
        return [await self._verdict(completion, group) for completion in group.completions]

    def close(self) -> None:
        self._validator.close()

    async def _verdict(self, completion: Completion, group: Group) -> Verdict:
        gold: GoldValue | None = group.problem.reference
        try:
            given = self._given(completion, group, gold)
            if self._schema:
                [fault] = await self._validator.call([_as_written(given)], self._timeout)
                if fault:
                    return Verdict(0.0, extra={"json": f"breaks the schema {fault}"})
        except (ValueError, RecursionError, BadRow, WorkerLost) as error:
            return Verdict(0.0, extra={"json": f"unreadable: {error!s:.200}"})
        except CallError as error:
            return Verdict(failure=str(error))
        if gold is None:
            return Verdict(1.0)
        return Verdict((unordered_f1 if gold.is_calls else f1)(given.value, gold.value))

    def _given(self, completion: Completion, group: Group, gold: GoldValue | None) -> GoldValue:
        if (reply := reply_of(completion, group)) is None:
            raise ValueError("the thinking block is not closed")
        if not (gold and gold.is_calls):
            return GoldValue(_one_value(reply))
        tools = group.problem.tools or [{"type": "function", "function": f} for f in gold.value]
        calls = self._read_calls(completion, group, tools)
        declines = not gold.value and reply.strip() and not completion.truncated
        if not calls and not declines:
            calls = [call["function"] for call in read_calls(_one_value(reply))]
        return GoldValue(calls, is_calls=True)


def _one_value(text: str) -> Any:
    """The value that is the whole text, or its only code block. Several would hedge."""
    with contextlib.suppress(ValueError):
        return parse(text)
    if len(blocks := code_blocks(text, ("json",))) != 1:
        raise ValueError("there is not exactly one block of JSON")
    return parse(blocks[0])


def _gold_value(cell: Any) -> Any:
    try:
        if isinstance(cell, str) and not isinstance(parsed := unpacked(cell), str):
            cell = parsed
        if isinstance(cell, str):
            value = _one_value(split_thinking(cell).reply or "")
        else:
            value = parse(json.dumps(cell, default=str))
    except (ValueError, TypeError) as error:
        raise BadRow(f"the gold answer {cell!r:.60} is not JSON ({error})") from None
    if not isinstance(value, dict | list):
        raise BadRow(f"the gold answer {cell!r:.60} is no object or list, so use --reward exact")
    return value


def _are_calls(value: Any, has_tools: bool) -> bool:
    """A run's log leaves a row's tools out, and has its gold as a list of names and arguments."""
    if has_tools:
        listed = value if isinstance(value, list) else [value]
        return all(isinstance(x, dict) and x and x.keys() <= _CALL_KEYS for x in listed)
    items = value if isinstance(value, list) and value else [None]
    return all(isinstance(x, dict) and x.keys() == {"name", "arguments"} for x in items)


def _as_written(given: GoldValue) -> Any:
    return given.value[0] if given.is_calls and len(given.value) == 1 else given.value


def _shape(values: Sequence[Any]) -> str:
    """The keys and types that the values have between them: {"name": string, "tags": [string]}."""
    fields: dict[str, list[Any]] = {}
    for value in values:
        for key, item in value.items() if isinstance(value, dict) else ():
            fields.setdefault(key, []).append(item)
    items = [item for value in values if isinstance(value, list) for item in value]
    listed = (f"{json.dumps(key, ensure_ascii=False)}: {_shape(x)}" for key, x in fields.items())
    forms = {"object": f"{{{', '.join(listed)}}}", "array": f"[{_shape(items) if items else ''}]"}
    return " or ".join(forms.get(name, name) for name in dict.fromkeys(map(type_name, values)))
