"""Converts the tools and tool calls in a row to OpenAI's form, which chat templates expect."""

from typing import Any

from pmetal.data.columns import unpacked
from pmetal.data.rows import BadRow
from pmetal.records import Message


def read_tools(cell: Any) -> tuple[Message, ...]:
    """The tool schemas in a cell. Empty if it holds something else, such as source code."""
    value = unpacked(cell)
    if isinstance(value, str) and value.lstrip().startswith(("[{", "{")):
        raise BadRow("the tools start as JSON, but are not valid JSON")
    tools = [unpacked(tool) for tool in _as_list(value)]
    if not any(isinstance(tool, dict) and tool.keys() & {"function", "name"} for tool in tools):
        return ()
    return tuple(_without_nulls(_wrapped(tool, "tool")) for tool in tools)


def read_calls(cell: Any, drop_nulls: bool = False) -> list[Message]:
    """Tool calls, with their arguments as objects, also where the row has them as JSON text."""
    calls = []
    for written in _as_list(unpacked(cell)):
        call = _wrapped(unpacked(written), "tool call")
        function = call["function"]
        arguments = unpacked(function.get("arguments") or function.get("parameters") or {})
        if drop_nulls and not isinstance(function.get("arguments"), str):
            arguments = _without_nulls(arguments)
        named = {"id": str(call["id"])} if call.get("id") else {}
        function = {"name": function["name"], "arguments": arguments}
        calls.append(named | {"type": "function", "function": function})
    return calls


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _wrapped(value: Any, kind: str) -> Message:
    """Puts a bare function inside {"type": "function", "function": ...}."""
    if isinstance(value, dict) and value.get("function") is None:
        bare = {key: item for key, item in value.items() if key not in ("type", "id", "function")}
        value = {"id": value.get("id"), "type": "function", "function": bare}
    function = unpacked(value["function"]) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"a {kind} has no function with a name: {function or value!r:.60}")
    return value | {"function": function}


def _without_nulls(value: Any) -> Any:
    """Parquet gives an object the keys of all the others in its column, filled with nulls."""
    if isinstance(value, dict):
        return {k: _without_nulls(v) for k, v in value.items() if v is not None or k == "default"}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
