"""ls: a run's steps, or the checkpoints in any folder."""

from __future__ import annotations

import os
from argparse import Namespace
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from functools import partial

from dask.utils import format_bytes

from zshard.browse.checkpoint import Checkpoint
from zshard.browse.display import Display, count
from zshard.cli import folders
from zshard.cli.folders import Found, State
from zshard.cli.outcome import Outcome
from zshard.formats.contents import Contents
from zshard.formats.detect import open_contents
from zshard.formats.native.documents import manifest_in
from zshard.formats.parallel import on_threads
from zshard.spec import keys
from zshard.storage.locate import locate
from zshard.storage.store import Store

_ITSELF = "."


@dataclass
class _Row:
    """Its fields are the keys of `--json`."""

    name: str
    step: int | None
    state: State
    reason: str | None = None
    latest: bool = False
    saved: str | None = None
    bytes: int | None = None
    tensors: int | None = None
    world_size: int | None = None
    format: str | None = None
    layout: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)

    def cells(self) -> list[object]:
        notes = ["latest"] * self.latest
        if self.bytes is None:
            notes.append(f"{self.state}: {self.reason}")
            return [self.name, *[""] * 6, ", ".join(notes)]
        when = datetime.fromisoformat(self.saved).astimezone() if self.saved else None
        return [
            self.name,
            f"{when:%Y-%m-%d %H:%M:%S}" if when else "",
            format_bytes(self.bytes),
            f"{self.tensors:,}",
            f"{self.world_size:,}",
            self.layout or self.format,
            " ".join(f"{name}={value:.6g}" for name, value in self.metrics.items()),
            "".join(notes),
        ]


def ls(args: Namespace) -> Outcome:
    store = locate(args.path, args.storage_options)
    rows = _rows(store)
    if not rows:
        open_contents(store)  # which says what is there instead
    # As for the manager, a step whose manifest is damaged can be the latest.
    steps = (row for row in reversed(rows) if row.step is not None and row.state != "unfinished")
    latest = next((r for r in steps if manifest_in(store.child(r.name)) is not None), None)
    if latest is not None:
        latest.latest = True
    noun = "checkpoint" if any(row.step is None for row in rows) else "step"
    states = [row.state for row in rows]
    tally = [count(states.count("committed"), noun)]
    tally += [
        f"{n:,} {s}" for s in ("damaged", "unreadable", "unfinished") if (n := states.count(s))
    ]
    tally += [count(states.count("run"), "run")] * ("run" in states)
    first = "step" if noun == "step" else "name"
    header = [first, "saved", "size", "tensors", "ranks", "layout", "metrics", ""]
    view = Display(f"{store.url}: {', '.join(tally)}", (), header, [row.cells() for row in rows])
    report = {"path": store.url, "latest": latest and latest.step}
    return Outcome(view, {**report, "checkpoints": list(map(asdict, rows))})


def _rows(store: Store) -> list[_Row]:
    itself = folders.look_into(store)
    # A DeepSpeed or Megatron run opens as its newest checkpoint, which gets a row of its own.
    is_elsewhere = itself and itself.contents and itself.contents.store.url != store.url
    own = [] if itself is None or itself.state == "run" else [_row(_ITSELF, itself)]
    if own and store.has(keys.METADATA):  # the folders in it are its tensors
        return own
    staged = folders.staged_in(store)
    names = {name for name in store.commits.child_names() if ".zshard-" not in name} | staged
    look = partial(_child_row, store, staged)
    rows = filter(None, on_threads(look, folders.in_order(names), folders.threads_for(store)))
    return (list(rows) or own) if is_elsewhere else [*own, *rows]


def _child_row(store: Store, staged: set[str], name: str) -> _Row | None:
    found = folders.look_into(store.child(name), is_step=folders.step_of(name) is not None)
    if found is None and name in staged:
        found = Found("unfinished", reason=folders.UNFINISHED)
    return found and _row(name, found)


def _row(name: str, found: Found) -> _Row:
    if found.contents is None:
        return _Row(name, folders.step_of(name), found.state, found.reason)
    checkpoint = Checkpoint(found.contents)
    return _Row(
        name,
        folders.step_of(name),
        found.state,
        saved=_when_saved(found.contents),
        bytes=checkpoint.nbytes,
        tensors=len(checkpoint),
        world_size=checkpoint.world_size,
        format=found.contents.format,
        layout=checkpoint.layout,
        metrics=found.contents.metrics,
    )


def _when_saved(contents: Contents) -> str | None:
    """When its manifest was written. A file that it shares with an earlier step is older."""
    store, seconds = contents.store, None
    if contents.save_id is None:
        seconds = max((file.modified for file in store.statuses()), default=None)
    elif store.is_folder:  # with no walk through its thousands of files
        with suppress(OSError):
            seconds = os.path.getmtime(f"{store.url}/{keys.METADATA}")
    else:
        seconds = next((f.modified for f in store.statuses() if f.key == keys.METADATA), None)
    return None if not seconds else datetime.fromtimestamp(int(seconds), UTC).isoformat()
