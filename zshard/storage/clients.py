"""obstore's clients, which keep their connections and credentials from one call to the next."""

from __future__ import annotations

import os
import urllib.error
import urllib.request
from collections import defaultdict
from collections.abc import Mapping
from http.client import HTTPException
from typing import Any, TypeAlias

import obstore

from zshard.errors import StorageError
from zshard.storage import credentials
from zshard.storage.retries import History, Policy
from zshard.storage.settings import Settings

Client: TypeAlias = obstore.store.ObjectStore

# S3 names a bucket's region in any reply, even a refusal, at any of its endpoints.
_S3_ENDPOINT = "https://s3.amazonaws.com"
_REGION_SECONDS = 5.0
REQUEST_TIMEOUT = "180s"  # which covers the body too

_first_user: int | None = None
_connections: list[Connection] = []
_histories: defaultdict[tuple[str, str | None], History] = defaultdict(History)


def history_of(url: str, endpoint: str | None) -> History:
    return _histories[url, endpoint]


class Connection:
    """This process's clients for one bucket and set of options."""

    def __init__(self, bucket: str, options: Mapping[str, Any]) -> None:
        self.bucket, self.options = bucket, options
        self.settings = Settings(bucket, options)
        self.history = history_of(bucket, self.settings.endpoint)
        self.policy = Policy.of(options.get("retry_config"))
        found = credentials.keywords_for(self.settings)
        self._keywords = {**self.settings.keywords, **found}
        self._endpoint = str(found.get("endpoint") or self.settings.endpoint or "")
        defaults: dict[str, object] = {"timeout": REQUEST_TIMEOUT}
        if self._endpoint.startswith("http://"):
            defaults["allow_http"] = True
        self._keywords["client_options"] = defaults | (options.get("client_options") or {})
        self._clients: dict[tuple[bool, str | None], Client] = {}
        self.client(quick_retries=False)  # which checks the options

    def client(self, *, quick_retries: bool) -> Client:
        region = None if self.settings.option("region") else self.history.region
        if (quick_retries, region) not in self._clients:
            retries = self.policy.for_obstore(quick=quick_retries)
            keywords: dict[str, Any] = self._keywords | {"retry_config": retries}
            if region:
                keywords["region"] = region
            self._clients[quick_retries, region] = obstore.store.from_url(self.bucket, **keywords)
        return self._clients[quick_retries, region]

    def find_region(self) -> str | None:
        """Ask S3 where the bucket is, unless the options say. Later clients go there."""
        if self.settings.cloud != "aws" or self.settings.option("region"):
            return None
        url = f"{(self._endpoint or _S3_ENDPOINT).rstrip('/')}/{self.settings.bucket_name}"
        request = urllib.request.Request(url, method="HEAD")
        try:
            reply = urllib.request.build_opener().open(request, timeout=_REGION_SECONDS)
        except urllib.error.HTTPError as refusal:
            reply = refusal
        except (OSError, HTTPException):
            return None
        with reply:
            if region := reply.headers.get("x-amz-bucket-region"):
                self.history.region = str(region)
        return self.history.region


def require_unforked() -> None:
    global _first_user
    _first_user = _first_user or os.getpid()
    if _first_user != os.getpid():
        raise StorageError(
            "a forked process cannot use an object store after its parent has, or it would "
            "hang; start it with multiprocessing's 'spawn' method"
        )


def connection_to(bucket: str, options: Mapping[str, Any]) -> Connection:
    require_unforked()
    for known in _connections:
        if (known.bucket, known.options) == (bucket, options):
            return known
    connection = Connection(bucket, options)
    _connections[:] = [connection, *_connections[:7]]
    return connection


def forget_connections() -> None:
    """After a failure, so that credentials renewed in the environment are picked up."""
    _connections.clear()
