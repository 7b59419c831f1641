"""What an error from obstore means. It has few classes, so most of that is in its text."""

from __future__ import annotations

import re
from typing import NamedTuple

from dask.utils import parse_timedelta
from obstore import exceptions

from zshard.errors import ZshardError

_EFFORT = re.compile(r"Error performing \w+ \S+ in ([\d.]+[mµn]?s)(?:, after (\d+) retries)?")
_STATUS = re.compile(r"status code: (\d{3})")
_BARE_REDIRECT = "redirect without LOCATION"
_CUT_OFF = re.compile(r"HTTP error: (?!builder)|invalid \w+ response")
# 501, 505 and 507 say that the store lacks a feature or is full, which waiting does not cure.
_BUSY = frozenset({408, 429, *range(500, 600)}) - {501, 505, 507}
# obstore reports these as an object that exists, but they say nothing of that.
CONFLICT = re.compile("OperationAborted|ConditionalRequestConflict")
# The last three answer a repeated request to complete an upload, which met the first one.
_TRY_AGAIN = re.compile(
    rf"\b(InternalError|SlowDown|RequestTimeout|{CONFLICT.pattern}"
    r"|NoSuchUpload|InvalidPart|InvalidBlockList)(</Code>|\))"
)
# The paths at which AWS, Google and Azure give a machine its credentials.
_METADATA_SERVICE = re.compile(
    r"Error performing \w+ http://[^/\s]+/"
    r"(latest/(api/token|meta-data/)|computeMetadata/|metadata/identity/)"
)
# obstore passes on only the text of a credential provider's error.
PROVIDER_FAILED = "the credential provider raised "
_PROVIDER_ERROR = re.compile(rf"{PROVIDER_FAILED}(\w+)")
_NETWORK_ERROR = re.compile("Connect|Timeout|Transport|ServiceRe(quest|sponse)")


class Fault(NamedTuple):
    """One failed request."""

    passing: bool  # another try may succeed
    answered: bool  # by the store itself
    status: int | None  # HTTP's
    retries: int  # how many obstore made itself
    seconds: float | None  # how long it took, retries included
    from_metadata_service: bool
    provider_error: str | None  # the name of its class


class Setback(OSError):
    """A passing fault that is known for one already, with a message that is fit to show."""

    def __init__(self, message: str, fault: Fault) -> None:
        super().__init__(message)
        self.fault = fault


def fault_with_status(status: int | None) -> Fault:
    """Of another client's request. With no status, no reply came."""
    return Fault(
        status is None or status in _BUSY, status is not None, status, 0, None, False, None
    )


def is_from_obstore(error: BaseException) -> bool:
    if isinstance(error, exceptions.BaseError | OSError):
        return not isinstance(error, ZshardError)
    # It panics on a malformed endpoint or header, and that class cannot be imported.
    return type(error).__name__ == "PanicException"


def is_absence(error: BaseException) -> bool:
    return isinstance(error, FileNotFoundError | exceptions.NotFoundError)


def summary(error: BaseException) -> str:
    return str(error).split("\n\nDebug source")[0]


def fault_of(error: BaseException) -> Fault:
    if isinstance(error, Setback):
        return error.fault
    text = summary(error)
    effort, provider = _EFFORT.search(text), _PROVIDER_ERROR.search(text)
    status = int(found[1]) if (found := _STATUS.search(text)) else None
    if _BARE_REDIRECT in text:
        status = 301
    from_metadata_service = bool(_METADATA_SERVICE.search(text))
    if provider:
        passing = bool(_NETWORK_ERROR.search(provider[1]))
    else:
        passing = status in _BUSY or bool(_CUT_OFF.search(text) or _TRY_AGAIN.search(text))
    return Fault(
        passing=passing,
        answered=(status is not None or is_absence(error)) and not from_metadata_service,
        status=status,
        retries=int(effort[2] or 0) if effort else 0,
        seconds=parse_timedelta(effort[1].replace("µ", "u")) if effort else None,
        from_metadata_service=from_metadata_service,
        provider_error=provider[1] if provider else None,
    )
