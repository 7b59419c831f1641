"""du: stored bytes. The steps of an incremental run share files, which count once."""

from __future__ import annotations

import os
import stat
from argparse import Namespace
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial

from dask.utils import format_bytes

from zshard.browse.display import Display
from zshard.cli import folders
from zshard.cli.outcome import Outcome
from zshard.errors import ZshardError
from zshard.formats.detect import open_contents
from zshard.formats.parallel import on_threads
from zshard.runs.folder import RunFolder
from zshard.storage.failures import failing_as
from zshard.storage.locate import locate
from zshard.storage.store import Store


@dataclass
class _Usage:
    """Some files, each under its inode, or under its URL on an object store."""

    sizes: dict[Hashable, int] = field(default_factory=dict)
    names: Counter[Hashable] = field(default_factory=Counter)  # how many each has among these
    links: dict[Hashable, int] = field(default_factory=dict)  # and how many it has anywhere

    def note(self, file: Hashable, size: int, links: int = 1) -> None:
        self.sizes[file], self.links[file] = size, links
        self.names[file] += 1

    def add(self, other: _Usage) -> None:
        self.sizes |= other.sizes
        self.links |= other.links
        self.names.update(other.names)

    def as_json(self) -> dict[str, int]:
        freed = (size for file, size in self.sizes.items() if self.names[file] >= self.links[file])
        return {"bytes": sum(self.sizes.values()), "bytes_freed": sum(freed)}


def du(args: Namespace) -> Outcome:
    sizes: dict[Hashable, int] = {}
    reports, rows, errors = [], [], []
    for path in args.path:
        try:
            store = locate(path, args.storage_options)
            whole, steps = _measure(store)
        except ZshardError as error:
            errors.append(error)
            continue
        sizes |= whole.sizes
        figures = whole.as_json()
        by_step = [{"step": step, **each} for step, each in steps.items()]
        reports.append({"path": store.url, **figures, "steps": by_step})
        path = path if store.is_writable else store.url  # with no signature
        named = {f"{path.rstrip('/')}/{step}": each for step, each in steps.items()}
        for name, each in (named | {path: figures}).items():
            rows.append([name, *map(format_bytes, each.values())])
    total = sum(sizes.values())
    header = ["path", "size", "freed if deleted"]
    view = Display(
        f"{format_bytes(total)} stored, with shared files counted once", (), header, rows
    )
    return Outcome(view, {"bytes": total, "paths": reports}, errors=errors)


def _measure(store: Store) -> tuple[_Usage, dict[int, dict[str, int]]]:
    """All the files below a path, and the figures of each step if it is a run's folder."""
    whole, steps = _Usage(), {}
    inner, files = store.entries()
    if not inner and not files:
        parent, name = store.split()
        if name and parent.has(name):
            _note_file(whole, parent, name)
        else:
            open_contents(store)  # which says that nothing is there
        return whole, {}
    run = folders.run_at(store)
    if run is None:
        if not store.is_writable:  # a web server's files are known only from their checkpoint
            with suppress(ZshardError):
                open_contents(store)
        return _below(store), {}
    for name in files:
        _note_file(whole, store, name)
    for name, usage in _each_folder(run, folders.in_order(set(inner))):
        whole.add(usage)
        if (step := folders.step_of(name)) is not None:
            steps[step] = usage.as_json()
    return whole, steps


def _each_folder(run: RunFolder, names: list[str]) -> Iterator[tuple[str, _Usage]]:
    """A few at a time, since a long run has millions of names, and far fewer files."""
    threads = folders.threads_for(run.store)
    for start in range(0, len(names), 4 * threads):
        batch = names[start : start + 4 * threads]
        yield from zip(batch, on_threads(partial(_folder, run.store), batch, threads), strict=True)


def _folder(store: Store, name: str) -> _Usage:
    """A symbolic link, such as `best`, takes no room."""
    child = store.child(name)
    return _below(child) if child.url == f"{store.url}/{name}" else _Usage()


def _below(store: Store) -> _Usage:
    usage = _Usage()
    if store.is_folder:
        for key in store.files():
            _note_file(usage, store, key)
    else:
        for file in store.statuses():
            usage.note(file.inode, file.size)
    return usage


def _note_file(usage: _Usage, store: Store, key: str) -> None:
    """In a folder, only a file's count of links tells whether a deletion would free it."""
    path = f"{store.url}/{key}"
    if not store.is_folder:
        with suppress(FileNotFoundError), closing(store.open(key)) as blob:
            usage.note(store.where(key), blob.size())
        return
    with failing_as("list", path), suppress(FileNotFoundError):  # a trainer may have deleted it
        if stat.S_ISREG((status := os.lstat(path)).st_mode):
            usage.note((status.st_dev, status.st_ino), status.st_size, status.st_nlink)
