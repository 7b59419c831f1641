"""One commit of a repo on the Hugging Face Hub.

The hub's own client finds the token, the commit, the listings and each file's address. The bytes
then come straight from that address, so a file costs one request of the hub, however it is read.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from zshard.errors import (
    CheckpointNotFoundError,
    StorageError,
    UnsupportedValueError,
    needing_extra,
)
from zshard.storage.faults import Setback, fault_with_status
from zshard.storage.store import Range
from zshard.storage.web.server import Address, RefusedError, Server, answer

with needing_extra("hub", "reading from hf://"):
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.hf_api import RepoFile
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

T = TypeVar("T")

_TIMEOUT_SECONDS = 60
_SIGN_IN = "sign in with 'hf auth login', or set HF_TOKEN"


class Commit(NamedTuple):
    sha: str
    time: float  # 0 if the hub does not say


class _Download:
    """Where a file's bytes are. This process's tasks share it, and one of them asks the hub."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.found: tuple[Address, int] | None = None  # with the file's size


@lru_cache(maxsize=1024)
def _download(url: str, token: str | bool | None) -> _Download:
    return _Download()


class Repo:
    """It makes no request until it is first used, and stays at the commit that it finds then."""

    def __init__(
        self, url: str, kind: str, name: str, revision: str | None, options: Mapping[str, Any]
    ) -> None:
        self.url, self._kind, self._name, self._revision = url, kind, name, revision
        # A worker goes to this endpoint too, but finds a token of its own.
        self._endpoint = huggingface_hub.HfApi().endpoint
        self.server = Server(_origin(self._endpoint), options, "token")
        token = options.get("token")
        self._token: str | bool | None = token.strip() if isinstance(token, str) else token
        if not isinstance(token, str | bool | None) or not re.fullmatch("[!-~]+", str(self._token)):
            raise UnsupportedValueError("the option 'token' takes a token, or False to send none")
        self._commit: Commit | None = None
        self._listings: dict[str, dict[str, int | None]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_listings": {}}

    def where(self, path: str) -> str:
        return repr(f"{self.url}/{path}".rstrip("/"))

    @property
    def _api(self) -> huggingface_hub.HfApi:
        return huggingface_hub.HfApi(self._endpoint, token=self._token, library_name="zshard")

    @property
    def commit(self) -> Commit:
        if self._commit is None:
            ask = partial(self._api.repo_info, repo_type=self._kind, timeout=_TIMEOUT_SECONDS)
            info = self._call("", partial(ask, self._name, revision=self._revision))
            if not info.sha:
                raise StorageError(f"cannot read {self.where('')}: the hub names no commit")
            time = info.last_modified.timestamp() if info.last_modified else 0.0
            self._commit = self._commit or Commit(info.sha, time)  # another thread may be first
        return self._commit

    def listing(self, folder: str) -> dict[str, int | None]:
        """The names in a folder, each with its size, or with None if it is a folder itself."""
        if folder not in self._listings:
            parent, _, name = folder.rpartition("/")
            exists = not folder or self.listing(parent).get(name, 0) is None
            self._listings[folder] = self.tree(folder, recursive=False) if exists else {}
        return self._listings[folder]

    def tree(self, folder: str, *, recursive: bool) -> dict[str, int | None]:
        ask = partial(self._api.list_repo_tree, revision=self.commit.sha, repo_type=self._kind)
        listed = self._call(
            folder, lambda: list(ask(self._name, folder or None, recursive=recursive))
        )
        return {
            each.path[len(folder) :].lstrip("/"): each.size if isinstance(each, RepoFile) else None
            for each in listed
        }

    def size(self, path: str) -> int:
        folder, _, name = path.rpartition("/")
        if folder not in self._listings:  # which is not worth listing for one file
            return self.server.retrying([partial(self._find, path, self._file_url(path))])[0][1]
        if (size := self._listings[folder].get(name)) is None:
            raise FileNotFoundError(self.where(path))
        return size

    def fetch(self, path: str, ranges: list[Range]) -> list[memoryview]:
        get = partial(self._get, path, self._file_url(path))
        return self.server.retrying([partial(get, span) for span in ranges])

    def _file_url(self, path: str) -> str:
        return huggingface_hub.hf_hub_url(
            self._name,
            path,
            repo_type=self._kind,
            revision=self.commit.sha,
            endpoint=self._endpoint,
        )

    def _get(self, path: str, url: str, span: Range) -> memoryview:
        address, size = self._find(path, url)
        try:
            stamp, data = self.server.get(address, span, self.where(path))
        except (RefusedError, FileNotFoundError):  # an address is signed, and expires
            address, size = self._find(path, url, stale=address)
            stamp, data = self.server.get(address, span, self.where(path))
        if stamp.size != size:
            raise StorageError(
                f"cannot read {self.where(path)}: the hub says that it has {size:,} bytes, but "
                f"the server sent a file of {stamp.size:,}"
            )
        return data

    def _find(self, path: str, url: str, stale: Address | None = None) -> tuple[Address, int]:
        download = _download(url, self._token)
        with download.lock:
            if download.found is None or download.found[0] is stale:
                download.found = self._try(path, partial(self._resolve, url), is_file=True)
            return download.found

    def _resolve(self, url: str) -> tuple[Address, int]:
        headers = build_hf_headers(token=self._token, library_name="zshard")
        # Without an Accept of our own, the hub describes a file that Xet holds, and gives no URL.
        file = huggingface_hub.get_hf_file_metadata(
            url, token=self._token, timeout=_TIMEOUT_SECONDS, headers={"Accept": "*/*"}
        )
        if file.size is None:
            raise ValueError("no size")
        is_the_hub = _origin(file.location) == self.server.origin
        return Address(file.location, "", headers if is_the_hub else {}), file.size

    def _call(self, path: str, request: Callable[[], T]) -> T:
        return self.server.retrying([partial(self._try, path, request)])[0]

    def _try(self, path: str, request: Callable[[], T], *, is_file: bool = False) -> T:
        try:
            return request()
        except Exception as error:  # the client's errors have no common base
            failure = self._translated(error, self.where(path), is_file)
        raise failure  # outside the handler, since the original holds the request and its token

    def _translated(self, error: Exception, where: str, is_file: bool) -> Exception:
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        repo = f"{self._kind} {self._name!r}"
        if isinstance(error, errors.HFValidationError):
            return UnsupportedValueError(f"{self._name!r} is not a valid name for a repo")
        if isinstance(error, errors.OfflineModeIsEnabled):
            reason = "offline mode is on; unset HF_HUB_OFFLINE, or give a downloaded folder's path"
        elif isinstance(error, errors.LocalTokenNotFoundError):
            reason = f"there is no token; {_SIGN_IN}"
        elif isinstance(error, errors.GatedRepoError):
            reason = f"the {repo} is gated. Ask for access on its page on the hub, and {_SIGN_IN}"
        elif isinstance(error, errors.RevisionNotFoundError):
            revision = self._commit.sha if self._commit else self._revision or "main"
            return CheckpointNotFoundError(f"the {repo} has no branch, tag or commit {revision!r}")
        elif status == 404 and is_file:
            return FileNotFoundError(where)
        elif status == 404 or isinstance(error, errors.RepositoryNotFoundError):
            at = f" at {self._revision!r}" if self._revision else ""
            return CheckpointNotFoundError(
                f"the hub has no {repo}{at}. If it is private, {_SIGN_IN}"
            )
        elif status == 429:
            reason = f"the hub's rate limit was reached. For a higher one, {_SIGN_IN}"
        elif status is not None:
            advice = f"; check that your token may read it, or {_SIGN_IN}" * (status in (401, 403))
            reason = f"the hub answered {answer(status)}{advice}"
        elif any(base.__name__ == "TransportError" for base in type(error).__mro__):
            # By name, since the client's versions use different HTTP libraries.
            reason = f"no reply came from {self.server.origin} ({type(error).__name__})"
            return Setback(f"cannot read {where}: {reason}", fault_with_status(None))
        else:
            reason = f"{self.server.origin} did not answer as the hub does ({type(error).__name__})"
        message = f"cannot read {where}: {reason}"
        if status is not None and (fault := fault_with_status(status)).passing:
            return Setback(message, fault)
        return StorageError(message)


def _origin(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}".lower()
