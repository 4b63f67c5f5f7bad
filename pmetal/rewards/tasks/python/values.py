"""Turns Python values into JSON and back, to pass between the tests' process and the reply's.

Decoding makes only the standard types named here. So whatever the reply's process sends, the tests
compare plain values, by Python's own `==`.
"""

import collections
import datetime
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

_Encode = Callable[[Any], Any]


def _items(value: Any) -> list[list[Any]]:
    return [list(pair) for pair in value.items()]


# Each type, before any that it derives from: how to take it apart, and how to put it together.
_TYPES: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    int: (hex, lambda text: int(text, 16)),  # Python limits the length of decimal numbers
    complex: (lambda z: [z.real, z.imag], lambda parts: complex(*parts)),
    bytes: (bytes.hex, bytes.fromhex),
    bytearray: (bytearray.hex, bytearray.fromhex),
    Decimal: (str, Decimal),
    Fraction: (lambda q: [q.numerator, q.denominator], lambda parts: Fraction(*parts)),
    datetime.datetime: (datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.date: (datetime.date.isoformat, datetime.date.fromisoformat),
    datetime.time: (datetime.time.isoformat, datetime.time.fromisoformat),
    datetime.timedelta: (
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    range: (lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    slice: (lambda s: [s.start, s.stop, s.step], lambda parts: slice(*parts)),
    collections.Counter: (_items, lambda items: collections.Counter(dict(items))),
    collections.OrderedDict: (_items, collections.OrderedDict),
    dict: (_items, dict),
    **{kind: (list, kind) for kind in (tuple, set, frozenset, collections.deque)},
}
_BY_NAME = {kind.__name__: build for kind, (_, build) in _TYPES.items()}
_CLASSES = {kind.__name__: kind for kind in (*_TYPES, list, str, float, bool)}
_LARGEST_PLAIN_INT = 2**63


def encode(value: Any, refer: _Encode) -> Any:
    """`refer` gives the form of any other object, which stays in its own process."""
    if value is None or isinstance(value, bool | str | float):
        return value
    if isinstance(value, int) and -_LARGEST_PLAIN_INT < value < _LARGEST_PLAIN_INT:
        return value
    if isinstance(value, list):
        return [encode(item, refer) for item in value]
    for kind, (take_apart, _) in _TYPES.items():
        if isinstance(value, kind):
            return {kind.__name__: encode(take_apart(value), refer)}
    if is_plain_class(value):
        return {"class": value.__name__}
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return encode(value.tolist(), refer)
    return refer(value)


def is_plain_class(value: Any) -> bool:
    return isinstance(value, type) and _CLASSES.get(value.__name__) is value


def decode(data: Any, resolve: Callable[[str, Any], Any]) -> Any:
    """`resolve` takes the key and the value of what the other side's `refer` gave."""
    if isinstance(data, list):
        return [decode(item, resolve) for item in data]
    if not isinstance(data, dict):
        return data
    [(name, content)] = data.items()
    if name == "class":
        return _CLASSES[content]
    if name in _BY_NAME:
        return _BY_NAME[name](decode(content, resolve))
    return resolve(name, content)
