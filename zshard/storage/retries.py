"""Starting again after the passing faults that obstore does not retry."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar

from dask.utils import parse_timedelta
from obstore import exceptions

from zshard.errors import ZshardError

T = TypeVar("T")

_OBSTORE_DEFAULTS: dict[str, Any] = {"max_retries": 10, "retry_timeout": timedelta(minutes=3)}
_CUT_OFF = re.compile(r"HTTP error: (?!builder)|invalid \w+ response")
# The last two answer a repeated request to complete an upload, which met the first one.
_TRY_AGAIN = re.compile(
    r"<Code>(RequestTimeout|OperationAborted|ConditionalRequestConflict|NoSuchUpload|InvalidPart)<"
)
_EFFORT = re.compile(r"Error performing \w+ \S+ in ([\d.]+[mµn]?s)(?:, after (\d+) retries)?")


def _is_worth_repeating(message: str, most: int, seconds: float) -> bool:
    if effort := _EFFORT.search(message):
        elapsed, retries = effort.groups("0")
        if int(retries) >= most or parse_timedelta(elapsed.replace("µ", "u")) > seconds:
            return False
    return bool(_CUT_OFF.search(message) or _TRY_AGAIN.search(message))


def with_retries(work: Callable[[], T], retry_config: Mapping[str, Any] | None) -> T:
    limits = {**_OBSTORE_DEFAULTS, **(retry_config or {})}
    most, seconds = limits["max_retries"], limits["retry_timeout"].total_seconds()
    deadline, pause = None, 0.05
    for _ in range(most):
        try:
            return work()
        except ZshardError:
            raise
        except (exceptions.BaseError, OSError) as error:
            # From the first fault, since a sound upload may itself take longer.
            deadline = deadline or time.monotonic() + seconds
            if time.monotonic() > deadline or not _is_worth_repeating(str(error), most, seconds):
                raise
        time.sleep(pause)
        pause = min(2 * pause, 1.0)
    return work()
