"""From a path or URL to its store."""

import os
import re
from collections.abc import Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote

from zshard.errors import UnsupportedValueError
from zshard.storage.local import LocalStore
from zshard.storage.store import Store

Location: TypeAlias = str | os.PathLike[str]
StorageOptions: TypeAlias = Mapping[str, Any] | None

_SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs"} | {
    scheme: scheme for scheme in ("az", "azure", "abfs", "abfss")
}
_READ_ONLY = ("hf", "https", "http")
_HUB_ID = re.compile(r"\w[\w.-]*/(?!\d+\Z)\w[\w.-]*(@\S+)?")  # but not a run's step


def locate(path: Location, options: StorageOptions = None) -> Store:
    if not isinstance(path, str | os.PathLike) or not (text := os.fsdecode(path)) or "\0" in text:
        shown = repr(path) if isinstance(path, str) else f"a {type(path).__name__}"
        raise UnsupportedValueError(f"expected a path or URL, not {shown}")
    if (flattened := re.match(r"(\w+):/[^/]", text)) and flattened[1] in (*_SCHEMES, *_READ_ONLY):
        raise UnsupportedValueError(
            f"this path starts with '{flattened[1]}:/', as a URL does after pathlib has dropped "
            "one of its slashes; pass URLs as strings"
        )
    if options is not None and not isinstance(options, Mapping):
        raise UnsupportedValueError(
            f"storage_options= takes a dict, not a {type(options).__name__}"
        )
    url = re.fullmatch(r"([A-Za-z][\w+.-]*)://([^/]*)(.*)", text, re.DOTALL)
    if url is None or url[1].lower() == "file":
        if url is not None:
            text = unquote(url[3] if url[2] in ("", "localhost") else url[2] + url[3])
        store = LocalStore(os.path.realpath(os.path.expanduser(text)))
        store.hub_id = text if _HUB_ID.fullmatch(text) else None
        return store
    scheme, host, prefix = url[1].lower(), url[2], url[3].strip("/")
    options = _meant_for(scheme, options or {})
    if scheme == "hf":
        from zshard.storage.web.hub import hub_store

        return hub_store(host + url[3], options)
    if scheme in _READ_ONLY:
        from zshard.storage.web.site import site_store

        return site_store(text, options)
    if scheme not in _SCHEMES:
        raise UnsupportedValueError(
            f"zshard cannot use {scheme}:// URLs; it takes local paths, s3://, gs:// and az://, "
            "and reads hf:// and https://"
        )
    if ":" in host or "?" in text:  # not echoed, since it may hold a secret
        raise UnsupportedValueError(
            "a URL may hold only a bucket and a prefix; pass credentials and endpoints "
            "in storage_options= or in the environment"
        )
    levels = [level for level in prefix.split("/") if level]
    if not host or {".", ".."} & set(levels) or not prefix.isprintable():
        raise UnsupportedValueError(f"{text!r} is not a bucket followed by a plain prefix")
    from zshard.storage.bucket import Bucket
    from zshard.storage.objects import ObjectStore

    return ObjectStore(Bucket(f"{_SCHEMES[scheme]}://{host}", options), "/".join(levels))


def locate_output(path: Location, options: StorageOptions = None) -> Store:
    """For a path that is to be written or deleted."""
    store = locate(path, options)
    store.require_writable()
    return store


def _meant_for(scheme: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Two paths may share their options, and one's credentials must not go to the other's host."""
    kept = dict(options)
    token = kept.get("token")
    if scheme != "hf" and (isinstance(token, bool) or str(token).strip().startswith("hf_")):
        del kept["token"]
    if not scheme.startswith("http"):
        kept.pop("headers", None)
    return kept


def second_options(own: StorageOptions, firsts: StorageOptions) -> StorageOptions:
    """The second of two paths takes the first's options, unless it has its own."""
    return firsts if own is None else own
