"""What a save has to do for the trainer's callbacks."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from transformers import TrainerCallback, TrainerState
from transformers.integrations.integration_utils import MLflowCallback, WandbCallback
from transformers.trainer_callback import ExportableState

# These loggers look at a checkpoint only if this variable asks them to upload it.
_UPLOADS: dict[object, str] = {
    WandbCallback.on_save: "WANDB_LOG_MODEL",
    MLflowCallback.on_save: "HF_MLFLOW_LOG_ARTIFACTS",
}


def folder_users(callbacks: Iterable[Any]) -> list[str]:
    """The callbacks that may read a checkpoint's folder, or add to it, right after the save."""

    def uses_folder(on_save: object) -> bool:
        if on_save in _UPLOADS:
            return os.environ.get(_UPLOADS[on_save], "false").lower() not in ("false", "0", "end")
        return on_save is not TrainerCallback.on_save

    return [type(each).__name__ for each in callbacks if uses_folder(type(each).on_save)]


def record_states(state: TrainerState, callbacks: Iterable[object]) -> None:
    """Put the callbacks' states in the trainer's state.

    Several callbacks of one class are kept as a list, which a resumed run matches by position.
    """
    found: dict[str, list[object]] = {}
    for callback in callbacks:
        if isinstance(callback, ExportableState):
            found.setdefault(type(callback).__name__, []).append(callback.state())
    recorded: Any = state.stateful_callbacks
    recorded.update({name: each if len(each) > 1 else each[0] for name, each in found.items()})
