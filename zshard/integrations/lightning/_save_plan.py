"""How to save to a path, given what Lightning will do with it as soon as the call returns."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from zshard.integrations import _paths

CallbackState = Mapping[str, Any]


class SavePlan(NamedTuple):
    path: str
    background: bool
    hidden: bool


def plan_save(checkpoint: Mapping[str, Any], path: str, async_save: bool) -> SavePlan:
    # Lightning takes any name with "hpc_ckpt_" in it for a checkpoint, even a temporary one.
    is_requeued = "hpc_ckpt_" in os.path.basename(path)
    hidden = (is_requeued and _paths.can_hide(path)) or _holds_lightnings_own(path)
    return SavePlan(path, async_save and _can_commit_later(checkpoint, path), hidden)


def _holds_lightnings_own(path: str) -> bool:
    """Whether a file, a link or a DCP checkpoint is there. Lightning would replace those too."""
    if os.path.isdir(path) and not os.path.islink(path):
        names = os.listdir(path)
        own = [name for name in names if name.endswith((".distcp", ".metadata", "meta.pt"))]
        return bool(names) and own == names
    return os.path.lexists(path)


def _can_commit_later(checkpoint: Mapping[str, Any], path: str) -> bool:
    """Whether the save may run in the background.

    Only a `ModelCheckpoint`'s may. Other callers go on to read the checkpoint, or to end the job.
    """
    callbacks = checkpoint.get("callbacks")
    states = [
        state
        for state in (callbacks.values() if isinstance(callbacks, Mapping) else ())
        if isinstance(state, Mapping) and "best_k_models" in state
    ]
    owner = next((state for state in states if path in _paths_of(state)), None)
    if owner is None or _has_links(owner["dirpath"]):
        return False  # save_last="link" would point at the path before anything is there
    # A name counts as free until its save commits, so no other save may be about to choose it.
    neighbours = [s for s in states if s is not owner and s["dirpath"] == owner["dirpath"]]
    if any(_may_choose(state, path) for state in neighbours):
        return False
    is_meant_to_repeat = path == owner["last_model_path"] or (
        owner["kth_best_model_path"] and len(owner["best_k_models"]) == 1
    )
    has_step = re.search(rf"step\D?0*{checkpoint['global_step']}(?!\d)", os.path.basename(path))
    return bool(is_meant_to_repeat or has_step)


def _paths_of(state: CallbackState) -> set[str]:
    return {state["best_model_path"], state["last_model_path"], *state["best_k_models"]} - {""}


def _may_choose(state: CallbackState, path: str) -> bool:
    """Whether another callback may save to this path.

    Its state lacks its `filename`, so this goes by the names that it has chosen so far.
    """

    def pattern(name: str) -> str:
        return re.sub(r"-v\d+|-?\d+", "", os.path.basename(name))

    return not state["best_model_path"] or pattern(path) in map(pattern, _paths_of(state))


def _has_links(folder: str) -> bool:
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        return any(entry.is_symlink() for entry in entries)
    return False
