"""Range requests to a web server: the checks on its replies, their retries, and their errors.

No message quotes a request's URL or a reply's body, since either may hold a signature.
"""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from http.client import responses
from typing import Any, NamedTuple, TypeVar

import obstore
from obstore import exceptions
from obstore.store import HTTPStore

from zshard.errors import StorageError, UnsupportedValueError, listing
from zshard.storage import faults
from zshard.storage.clients import REQUEST_TIMEOUT, history_of, require_unforked
from zshard.storage.faults import Fault, Setback
from zshard.storage.retries import History, Policy, with_retries
from zshard.storage.store import Range

T = TypeVar("T")

_log = logging.getLogger("zshard")
_SILENT_SECONDS = 5.0  # how long a request is retried before a warning says so
_WARNING_SECONDS = 60.0  # the least between two warnings about one server
_REQUESTS_AT_ONCE = 10  # for one thread, as obstore makes of an object store
_MARKUP = re.compile(rb"\s*<[!?a-zA-Z][-\w]")
_NO_LENGTH = "Content-Length Header missing"
# obstore gives the reason for a failed connection only among its details.
_CAUSE = re.compile(r'InvalidCertificate|TimedOut|dns error|(?<=message: ")[\w ]+(?=")')
_A_PAGE = (
    "the server sent a web page, such as a form to sign in, and not a file. Give the file's "
    "direct URL, or hf://org/model for a model on the Hugging Face Hub"
)
_COMPRESSED = "the server compresses it, so it cannot be read by range; download it first"
_NO_RANGES = "the server ignores range requests, and would send all of it; download it first"


class RefusedError(StorageError):
    """The server gave no such file. Many answer like this for one that does not exist."""


class Address:
    """Where to ask for a file. It is no tuple, whose repr would show the secrets."""

    def __init__(self, base: str, key: str, headers: Mapping[str, str]) -> None:
        self.base, self.key, self.headers = base, key, headers


class Stamp(NamedTuple):
    """What each reply says of the whole file."""

    size: int
    etag: str | None = None
    modified: float = 0.0  # if the server does not say


class Reply(NamedTuple):
    stamp: Stamp
    data: memoryview  # shorter than was asked for only where the file ends


class Server:
    """It holds no client, so it can be pickled."""

    def __init__(self, origin: str, options: Mapping[str, Any], own_option: str) -> None:
        self.origin = origin
        known = (own_option, "client_options", "retry_config")
        if unknown := [name for name in options if name not in known]:
            raise UnsupportedValueError(
                f"storage_options for {origin!r} take {listing(known)}, not {listing(unknown)}; "
                "where there are two paths, give the second its own"
            )
        try:
            self._policy = Policy.of(options.get("retry_config"))
            self._client_options = tuple(dict(options.get("client_options") or {}).items())
        except (TypeError, ValueError) as error:
            raise UnsupportedValueError(
                f"storage_options for {origin!r} are invalid: {error}"
            ) from None

    def __getstate__(self) -> tuple[dict[str, Any], bool]:
        return vars(self), self.history.answered

    def __setstate__(self, state: tuple[dict[str, Any], bool]) -> None:
        vars(self).update(state[0])
        self.history.answered |= state[1]  # so that a worker waits out an outage

    @property
    def history(self) -> History:
        return history_of(self.origin, None)

    def retrying(self, requests: Sequence[Callable[[], T]]) -> list[T]:
        """Make some requests at once, and again those that meet a passing fault."""
        done: dict[int, T] = {}
        began, trouble = time.monotonic(), ""

        def make(number: int) -> None:
            nonlocal trouble
            try:
                done[number] = requests[number]()
            except Setback as setback:
                trouble = str(setback)
                raise

        def attempt(_: Fault | None) -> None:
            if trouble:
                self._say_retrying(trouble, began)
            left = [number for number in range(len(requests)) if number not in done]
            if len(left) == 1:
                return make(left[0])
            with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
                list(pool.map(make, left))
            return None

        try:
            with_retries(attempt, self._policy, self.history)
        except Setback as error:
            doubt = "" if self.history.answered else ". It has never answered, so check the address"
            raise StorageError(f"{error}{doubt}") from None
        return [done[number] for number in range(len(requests))]

    def _say_retrying(self, trouble: str, began: float) -> None:
        now, history = time.monotonic(), self.history
        if now - began >= _SILENT_SECONDS and now - history.last_warning >= _WARNING_SECONDS:
            history.last_warning = now
            _log.warning("still trying after %.0f s: %s", now - began, trouble)

    def get(self, address: Address, span: Range, where: str) -> Reply:
        """One try at a range. Raises EOFError if it starts past the end of the file."""
        client = self._client(address)
        try:
            return self._get(client, address.key, span, where)
        except BaseException as error:
            if not faults.is_from_obstore(error):
                raise
            if span[0] == 0 and faults.fault_of(error).status == 416:
                return Reply(Stamp(0), memoryview(b""))  # an empty file has no first byte
            failure = _translated(error, where)
        raise failure  # outside the handler, so that it carries no original with secrets in it

    def _client(self, address: Address) -> HTTPStore:
        require_unforked()
        try:
            return _client(address.base, tuple(address.headers.items()), self._client_options)
        except BaseException as error:
            if not (isinstance(error, TypeError | ValueError) or faults.is_from_obstore(error)):
                raise
        raise UnsupportedValueError(
            f"the URL, the headers or the client_options for {self.origin!r} are invalid"
        )

    def _get(self, client: HTTPStore, key: str, span: Range, where: str) -> Reply:
        start, stop = span[0], sum(span)
        if stop >= 1 << 62:
            raise EOFError
        try:
            reply, is_whole = obstore.get(client, key, options={"range": (start, stop)}), False
        except exceptions.NotSupportedError:
            reply, is_whole = None, True
        # The headers of a whole reply say what is wrong. Its body is fetched only if it is wanted.
        reply = reply or obstore.get(client, key)
        self.history.answered = True
        meta, headers = reply.meta, reply.attributes
        stamp = Stamp(meta["size"], meta["e_tag"], meta["last_modified"].timestamp())
        is_html = headers.get("Content-Type", "").startswith("text/html")
        is_html &= not where.endswith((".html'", ".htm'"))
        if is_html and is_whole:
            raise RefusedError(f"cannot read {where}: {_A_PAGE}")
        if headers.get("Content-Encoding", "identity") != "identity":
            raise StorageError(f"cannot read {where}: {_COMPRESSED}")
        if is_whole and (start > 0 or stop < stamp.size):
            raise StorageError(f"cannot read {where}: {_NO_RANGES}")
        data, due = memoryview(reply.bytes()), min(stop, stamp.size) - start
        if is_html and start == 0 and _MARKUP.match(data):
            raise RefusedError(f"cannot read {where}: {_A_PAGE}")
        if len(data) != due:
            how = "cut short" if len(data) < due else "too long"
            raise StorageError(
                f"cannot read {where}: the server's reply is {how}, with {len(data):,} bytes "
                f"for a range of {due:,}"
            )
        return Reply(stamp, data)


@lru_cache(maxsize=64)  # each keeps its connections open
def _client(
    base: str, headers: tuple[tuple[str, str], ...], options: tuple[tuple[str, Any], ...]
) -> HTTPStore:
    settings: Any = {
        "timeout": REQUEST_TIMEOUT,
        "allow_http": base.startswith("http://"),  # so no redirect leads from https to http
        **dict(options),
        "default_headers": {**dict(headers), "accept-encoding": "identity"},
    }
    retries = Policy.of(None).for_obstore(quick=False)
    return HTTPStore.from_url(base, client_options=settings, retry_config=retries)


def answer(status: int) -> str:
    """An HTTP status in words."""
    return f"{status} {responses.get(status, '')}".strip()


def _translated(error: BaseException, where: str) -> Exception:
    fault, text = faults.fault_of(error), faults.summary(error)
    if fault.status in (404, 410):
        return FileNotFoundError(where)
    if fault.status == 416:
        return EOFError()
    if fault.status == 429:
        reason = "the server's rate limit was reached"
    elif fault.status is not None:
        reason = f"the server answered {answer(fault.status)}"
    elif _NO_LENGTH in text:
        return RefusedError(
            f"cannot read {where}: the server sent a reply of no stated length, such as a web "
            "page or a compressed stream, and not a range of a file"
        )
    elif "following redirect" in text:
        return StorageError(
            f"cannot read {where}: the server redirects in a circle, or from https:// to http://"
        )
    elif "body error" in text:
        reason = "the server's reply was cut short"
    else:
        cause = _CAUSE.search(str(error))
        reason = re.sub(r"\w+://\S+", "the URL", text.rpartition(" - ")[2])
        reason += f" ({cause[0]})" if cause else ""
    message = f"cannot read {where}: {reason}"
    if fault.passing:
        return Setback(message, fault)
    if fault.status in (401, 403):
        message += ". Its signature or credentials may be missing, expired or for another file"
    return (RefusedError if fault.status else StorageError)(message)
