"""What ranks send each other: named tuples, as JSON. Reading one runs no code of the sender's.

A message's annotations say how to read it back. Its fields may be scalars, bytes, `Json`, other
named tuples, and lists, tuples and text-keyed dicts of those. A union may have one member that is
a list or tuple, beside scalars and None.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Callable
from functools import cache
from types import UnionType
from typing import TypeVar, Union, get_args, get_origin, get_type_hints

from zshard.spec.values import Json

M = TypeVar("M", bound=tuple[object, ...])

_Reader = Callable[[Json], Json]
_ENCODER = json.JSONEncoder(separators=(",", ":"), default=lambda b: base64.b64encode(b).decode())


def encode(message: tuple[object, ...]) -> str:
    return _ENCODER.encode(message)


def decode(kind: type[M], text: str | bytes) -> M:
    return from_json(kind, json.loads(text))


def from_json(kind: type[M], document: Json) -> M:
    hint: object = kind
    message: M = _reader(hint)(document)
    return message


def _unchanged(document: Json) -> Json:
    return document


@cache
def _reader(hint: object) -> _Reader:
    """The function that turns parsed JSON back into a value of this type."""
    if hint is bytes:
        return base64.b64decode
    if isinstance(hint, type) and issubclass(hint, tuple):
        fields = list(map(_reader, get_type_hints(hint).values()))
        return lambda row: hint(*[read(each) for read, each in zip(fields, row, strict=True)])
    origin, members = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        (read,) = set(map(_reader, members)) - {_unchanged} or {_unchanged}
        return lambda value: read(value) if type(value) is list else value
    if origin is dict:
        read = _reader(members[1])
        return read if read is _unchanged else lambda d: {k: read(v) for k, v in d.items()}
    if origin in (list, tuple):
        read = _reader(members[0])
        return origin if read is _unchanged else lambda items: origin(map(read, items))
    return _unchanged
