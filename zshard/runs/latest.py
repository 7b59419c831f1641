"""Loading a run's latest step, which a trainer elsewhere may delete at any moment."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from zshard.errors import CheckpointNotFoundError, ZshardError, warn
from zshard.formats.native.reader import open_stored
from zshard.handlers.process_group import process_place
from zshard.loading.load import Keywords, load_among, load_sharded
from zshard.loading.peers import Peers
from zshard.runs.folder import RunFolder, Step
from zshard.spec import keys
from zshard.tree import trees

PATIENCE_SECONDS = 600


class _Latest(NamedTuple):
    number: int


def load_latest(run: RunFolder, state: object, keywords: dict[str, Any]) -> object:
    """Load the latest step. If it is deleted during the load, start again with its successor."""
    if isinstance(keywords["select"], Iterator):  # a second attempt needs it too
        keywords = keywords | {"select": list(keywords["select"])}
    first = step = _latest(run)
    deadline = time.monotonic() + PATIENCE_SECONDS
    touched: Step | None = None  # the last step whose values may be in the state
    while True:
        try:
            loaded = load_sharded(run.source(step.number), state, **keywords)
            if not _may_be_foreign(run, step.number):
                break
            touched = step
        except ZshardError as error:
            if run.committed(step.number) == step:
                raise
            if not isinstance(error, CheckpointNotFoundError):
                touched = step
        newer = run.latest()
        if newer is None or newer.number < step.number:
            raise _gone(run, step.number, "no later step has taken its place")
        if time.monotonic() > deadline:
            raise _gone(run, step.number, "steps go faster than they can be read; raise keep_last")
        if state is not None and touched and not _replaces(run, newer, touched, keywords):
            raise _gone(run, step.number, f"step {newer.number} would not replace all that it held")
        step = newer
    if step is not first and len(process_place(keywords["group"])[0]) > 1:
        warn(
            f"step {first.number} went while this rank read it, so it loaded step {step.number}. "
            "Other ranks may have loaded another; agree on one, and pass it as step="
        )
    return loaded


def load_agreed(
    run: RunFolder, peers: Peers, state: object, step: int | None, given: Keywords
) -> object:
    """Load the step that all ranks give, or else the latest that the first rank finds."""
    peers.require_same_step(step, fallback=False)
    if (number := step) is None:
        number = peers.from_first_rank(_Latest, lambda: _Latest(_latest(run).number)).number
    loaded = load_among(peers, run.source(number), state, given)
    if step is None and _may_be_foreign(run, number):
        raise _gone(run, number, "a collective load does not start again")
    return loaded


def _latest(run: RunFolder) -> Step:
    if (step := run.latest()) is None:
        raise no_steps(run)
    return step


def no_steps(run: RunFolder) -> CheckpointNotFoundError:
    return CheckpointNotFoundError(
        f"no step has been saved in {run.store.where()}; check latest() before loading"
    )


def _may_be_foreign(run: RunFolder, step: int) -> bool:
    """Whether the step has lost its manifest but not all its files.

    A load may then have read what a deletion left, such as a `model.safetensors`.
    """
    store = run.child(step)
    return not store.has(keys.METADATA) and any(store.entries())


def _replaces(run: RunFolder, newer: Step, older: Step, keywords: dict[str, Any]) -> bool:
    """Whether a load of `newer` either overwrites all that `older` put in a state, or raises."""
    new, old = (open_stored(run.child(step.number), step.root) for step in (newer, older))
    if new.world_size != old.world_size:
        return False  # PerRank targets may be filled from one, and left alone by the other
    new_paths, old_paths = ({path for path, _ in trees.leaves(each.tree)} for each in (new, old))
    return bool(keywords["strict"]) or new_paths >= old_paths


def _gone(run: RunFolder, step: int, reason: str) -> CheckpointNotFoundError:
    return CheckpointNotFoundError(
        f"step {step} of {run.store.where()} went while it was read, and {reason}. "
        "The state may be partly filled, so load into a new one"
    )
