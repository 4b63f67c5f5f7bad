"""Reads `--json-schema`, and validates values against it in a worker, since a pattern may hang."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pmetal.errors import InputError
from pmetal.rewards.tasks.json_leaves import parse


def read_schema(given: str) -> dict[str, Any]:
    """`given` is a file's path, or the schema itself."""
    from jsonschema import Draft202012Validator, SchemaError, validators

    name = f"--json-schema {given:.100}"
    try:
        is_inline = given.lstrip().startswith("{")
        content = b"" if is_inline else Path(given).read_bytes()
        schema = parse(given if is_inline else content.decode(json.detect_encoding(content)))
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise InputError(f"{name} is not JSON: {error}. Fix it.") from None
    if isinstance(schema, dict) and schema.get("type") == "json_schema":
        schema = schema.get("json_schema", schema)  # OpenAI's `response_format`
    if isinstance(schema, dict) and isinstance(schema.get("schema"), dict):
        schema = schema["schema"]
    if not isinstance(schema, dict) or not schema.keys() & Draft202012Validator.VALIDATORS.keys():
        raise InputError(f'{name} constrains nothing. Give it a "type" and "properties".')
    try:
        validators.validator_for(schema).check_schema(schema)
    except SchemaError as error:
        raise InputError(f"{name} is not a JSON Schema: {error.message:.200}. Fix it.") from None
    if outside := next(_outside_references(schema), None):
        raise InputError(f"{name} refers to {outside:.100}, which is never read. Copy it in.")
    return schema


def load(schema: dict[str, Any]) -> Callable[[list[Any]], list[str | None]]:
    """Returns the worker's handler, which gives each value's fault, or None if it has none."""
    from jsonschema import exceptions, validators
    from referencing import Registry

    kind = validators.validator_for(schema)
    # The default registry would download what a `$ref` names.
    validator = kind(schema, registry=Registry(), format_checker=kind.FORMAT_CHECKER)

    def fault(value: Any) -> str | None:
        try:
            error = exceptions.best_match(validator.iter_errors(value))
        except (RecursionError, OverflowError) as cause:
            return str(cause)
        return error and f"at {error.json_path:.60}, {error.message:.200}"

    return lambda values: list(map(fault, values))


def _outside_references(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        if isinstance(target := value.get("$ref"), str) and not target.startswith("#"):
            yield target
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _outside_references(item)
