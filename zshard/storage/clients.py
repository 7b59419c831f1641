"""obstore's clients, which keep their connections from one call to the next."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, TypeAlias

import obstore

from zshard.errors import StorageError

Client: TypeAlias = obstore.store.ObjectStore

_FSSPEC_NAMES = {"key": "access_key_id", "secret": "secret_access_key", "anon": "skip_signature"}
_first_user: int | None = None
_clients: list[tuple[str, Mapping[str, Any], Client]] = []


def client_for(bucket: str, options: Mapping[str, Any]) -> Client:
    """One client, with its connections, for each bucket and set of options in this process."""
    global _first_user
    _first_user = _first_user or os.getpid()
    if _first_user != os.getpid():
        raise StorageError(
            "a forked process cannot use an object store after its parent has, or it would "
            "hang; start it with multiprocessing's 'spawn' method"
        )
    for known_bucket, known_options, client in _clients:
        if (known_bucket, known_options) == (bucket, options):
            return client
    # A key pasted or read from a file often ends in a newline.
    settings: dict[str, Any] = {
        k: v.strip() if isinstance(v, str) else v for k, v in options.items()
    }
    if bucket.startswith("s3"):
        settings = {_FSSPEC_NAMES.get(name, name): value for name, value in settings.items()}
    endpoints = [value for name, value in settings.items() if "endpoint" in name.lower()]
    endpoints += [os.environ.get(name, "") for name in ("AWS_ENDPOINT", "AWS_ENDPOINT_URL")]
    defaults: dict[str, Any] = {"timeout": "180s"}  # which covers the body too
    if any(str(endpoint).startswith("http://") for endpoint in endpoints):
        defaults["allow_http"] = True
    settings["client_options"] = {**defaults, **settings.get("client_options", {})}
    client = obstore.store.from_url(bucket, **settings)
    _clients[:] = [(bucket, options, client), *_clients[:7]]
    return client


def forget_clients() -> None:
    """After a failure, so that credentials renewed in the environment are picked up."""
    _clients.clear()
