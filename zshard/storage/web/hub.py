"""A folder or a file in a repo on the Hugging Face Hub."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from zshard.errors import UnsupportedValueError
from zshard.storage.store import FileStatus, Range
from zshard.storage.web.read_only import ReadOnlyStore

if TYPE_CHECKING:
    from zshard.storage.web.hub_repo import Repo

_URL = re.compile(
    r"(?:(?P<kind>model|dataset|space)s/)?(?P<name>[\w.-]+(?:/[\w.-]+|(?=@|/?\Z)))"
    r"(?:@(?P<revision>refs/[^/?]+/[^/?]+|[^/?]+))?(?P<path>(?:/[^?]*)?)"
)


def hub_store(text: str, options: Mapping[str, Any]) -> HubStore:
    """From what follows `hf://`."""
    parts = _URL.fullmatch(text) if text.isprintable() else None
    levels = [level for level in parts["path"].split("/") if level] if parts else []
    if parts is None or {".", ".."} & set(levels):  # not echoed, since it may hold a secret
        raise UnsupportedValueError(
            "expected hf://org/model[@revision][/folder]; a token goes in HF_TOKEN, or in "
            "storage_options="
        )
    from zshard.storage.web.hub_repo import Repo

    url, revision = f"hf://{text[: parts.start('path')]}", parts["revision"]
    kind = parts["kind"] or "model"
    repo = Repo(url, kind, parts["name"], revision and unquote(revision), options)
    return HubStore(repo, "/".join(levels))


class HubStore(ReadOnlyStore):
    def __init__(self, repo: Repo, folder: str) -> None:
        self._repo, self._folder = repo, folder
        self.url = f"{repo.url}/{folder}".rstrip("/")

    def _path(self, key: str) -> str:
        return f"{self._folder}/{key}".strip("/")

    def child(self, name: str) -> HubStore:
        return HubStore(self._repo, self._path(name))

    def split(self) -> tuple[HubStore, str]:
        parent, _, name = self._folder.rpartition("/")
        return HubStore(self._repo, parent), name

    def assume_reachable(self) -> None:
        self._repo.server.history.answered = True

    def size(self, key: str) -> int:
        if "/" not in key:
            self._repo.listing(self._folder)  # which answers for all of a model's files at once
        return self._repo.size(self._path(key))

    def version(self, key: str, *, just_read: bool) -> str:
        return self._repo.commit.sha

    def fetch(self, key: str, ranges: list[Range]) -> list[memoryview]:
        return self._repo.fetch(self._path(key), ranges)

    def entries(self) -> tuple[list[str], list[str]]:
        listed = self._repo.listing(self._folder)
        folders = [name for name, size in listed.items() if size is None]
        return folders, [name for name, size in listed.items() if size is not None]

    def statuses(self) -> Iterator[FileStatus]:
        listed = self._repo.listing(self._folder)
        if None in listed.values():
            listed = self._repo.tree(self._folder, recursive=True)
        sha, time = self._repo.commit
        return (
            FileStatus(key, size, time, (self.where(key), sha))
            for key, size in listed.items()
            if size is not None
        )
