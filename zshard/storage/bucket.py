"""Making requests of a bucket: their retries, and their errors in zshard's terms."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import obstore
from obstore import exceptions

from zshard.errors import StorageError, UnsupportedValueError
from zshard.storage import credentials, faults, waiting
from zshard.storage.clients import Client, Connection, connection_to, forget_connections, history_of
from zshard.storage.faults import Fault, fault_of
from zshard.storage.retries import History, with_retries
from zshard.storage.settings import Settings

T = TypeVar("T")

# How S3 answers a request that was meant for another region.
_WRONG_REGION = (301, 307, 400)
_NO_BUCKET = re.compile("NoSuchBucket|ContainerNotFound")


class Bucket:
    """It holds no client, so it can be pickled. Each process finds its own credentials."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url, self._options = url, dict(options)

    def __getstate__(self) -> tuple[str, dict[str, Any], bool]:
        return self.url, self._options, self.history.answered

    def __setstate__(self, state: tuple[str, dict[str, Any], bool]) -> None:
        self.url, self._options, answered = state
        if answered:  # so that a worker whose first request meets an outage waits it out
            self.history.answered = True

    def is_same(self, other: Bucket) -> bool:
        """With other options, a bucket of the same name may be on another server."""
        return (self.url, self._options) == (other.url, other._options)

    @property
    def _settings(self) -> Settings:
        return Settings(self.url, self._options)

    @property
    def history(self) -> History:
        return history_of(self.url, self._settings.endpoint)

    def connect(self) -> Connection:
        """It checks the options, and makes no request."""
        try:
            return connection_to(self.url, self._options)
        except StorageError as error:
            failure: Exception = StorageError(f"cannot use {self.url!r}: {error}")
        except BaseException as error:
            is_refusal = isinstance(error, ValueError | TypeError | AttributeError)
            if not (is_refusal or faults.is_from_obstore(error)):
                raise
            reason = self.without_secrets(error)
            failure = UnsupportedValueError(
                f"storage_options for {self.url!r} are invalid: {reason}"
            )
        raise failure  # outside the handler, so that it carries no original with secrets in it

    def without_secrets(self, error: BaseException) -> str:
        text = re.sub(r"://[^/\s]*@", "://", faults.summary(error))
        text = re.sub(r"(https?://[^\s?]*)\?\S*", r"\1", text)
        # An error body can echo credentials, so keep only its code and message.
        if (start := text.find("<")) >= 0:
            text = text[:start] + " ".join(re.findall(r"<(?:Code|Message)>([^<]*)", text))
        for secret in self._settings.secrets():
            text = text.replace(secret, "***")
        return text

    def retrying(self, work: Callable[[Client], T], path: str, *, several: bool) -> T:
        """Do some work at about `path`, and start it again after a passing fault.

        Work of `several` requests might never get through a store that refuses a share of them,
        so obstore retries each of those for a moment first.
        """
        connection, is_down = self.connect(), False

        def attempt(last: Fault | None) -> T:
            nonlocal is_down
            if is_down := is_down or (last is not None and last.retries > 0):
                # obstore's retries did not help, so make one request at a time until one does.
                with suppress(FileNotFoundError):
                    obstore.head(connection.client(quick_retries=False), path or "_")
                is_down = False
            return work(connection.client(quick_retries=several and waiting.patience() > 0))

        def attempt_in_the_right_region(last: Fault | None) -> T:
            tried = connection.history.region
            try:
                return attempt(last)
            except exceptions.BaseError as error:
                fault = fault_of(error)
                misdirected = fault.status in _WRONG_REGION and not fault.passing
                if not misdirected or (tried and tried == connection.history.region):
                    raise
                if not connection.find_region():
                    raise
            return attempt(last)

        return with_retries(attempt_in_the_right_region, connection.policy, connection.history)

    def call(
        self, doing: str, path: str, request: Callable[[Client, str], T], *, several: bool = False
    ) -> T:
        """Like `retrying`, with the errors that a `Store` raises."""
        try:
            return self.retrying(lambda client: request(client, path), path, several=several)
        except BaseException as error:
            if not faults.is_from_obstore(error):
                raise
            failure = self._translated(error, doing, repr(f"{self.url}/{path}".rstrip("/")))
        raise failure  # outside the handler, as above

    def _translated(self, error: BaseException, doing: str, where: str) -> BaseException:
        text = faults.summary(error)
        if doing == "read" and faults.is_absence(error) and not _NO_BUCKET.search(text):
            return FileNotFoundError(where)
        taken = isinstance(error, exceptions.AlreadyExistsError | exceptions.PreconditionError)
        if doing == "create" and taken and not faults.CONFLICT.search(text):
            return FileExistsError(where)
        fault = fault_of(error)
        if fault.status == 416 or "Wanted range" in text:
            return EOFError()
        if fault.provider_error == KeyboardInterrupt.__name__:
            return KeyboardInterrupt()
        if not fault.passing or not self.history.answered:
            forget_connections()
        return StorageError(f"cannot {doing} {where}: {self._explained(error, fault)}")

    def _explained(self, error: BaseException, fault: Fault) -> str:
        cloud, reason = self._settings.cloud, self.without_secrets(error)
        if fault.provider_error:
            return credentials.failed(cloud, fault.provider_error)
        if fault.from_metadata_service:
            return f"{credentials.missing(cloud)}. This machine's metadata service: {reason}"
        if fault.passing and not self.history.answered:
            return f"the store has never answered, so check its endpoint: {reason}"
        return reason
