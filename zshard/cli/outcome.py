"""What a command returns."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from zshard.browse.display import Display, summary
from zshard.errors import ZshardError


class Outcome(NamedTuple):
    view: Display
    json: Mapping[str, object]  # the same, for `--json`
    clean: bool = True  # nothing is damaged, different or lost
    errors: Sequence[ZshardError] = ()  # those that a command with several paths went on after


def jsonable(value: object) -> object:
    """Strict JSON. What it cannot hold, such as infinity or bytes, becomes text."""
    if isinstance(value, dict):
        return {str(key): jsonable(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return list(map(jsonable, value))
    if isinstance(value, float) and math.isfinite(value):
        return value
    if value is None or isinstance(value, str) or (isinstance(value, int) and abs(value) < 2**1023):
        return value
    return summary(value)
