"""Checkpoints for torchtitan: put `CheckpointManager.Config(...)` in place of its own."""

from __future__ import annotations

import gc
from dataclasses import dataclass, replace
from typing import Any

import torchtitan

from zshard.browse import checkpoint as checkpoints
from zshard.handlers.markers import PerRank
from zshard.integrations import _paths, _random_states
from zshard.integrations._saves import Saves
from zshard.integrations._steps import Steps
from zshard.loading.load import load_sharded
from zshard.storage.store import Store
from zshard.tree.structs import is_stateful
from zshard.tree.trees import Group

__all__ = ["CheckpointManager"]

# Another version may find or load its steps by other methods, and would then start afresh.
if torchtitan.__version__.split(".")[:2] not in (["0", "3"], ["0", "4"]):
    raise ImportError(
        f"zshard works with torchtitan 0.3 and 0.4, and this is {torchtitan.__version__}. "
        "A checkout has a version once pip has installed it"
    )

from torchtitan.components import checkpointer
from torchtitan.components.checkpointer import DATALOADER, MODEL, TRAIN_STATE

_PREFIX = "step-"


class CheckpointManager(checkpointer.CheckpointManager):
    """torchtitan's manager, with its options, and zshard's checkpoints under the same names."""

    @dataclass(kw_only=True, slots=True)
    class Config(checkpointer.CheckpointManager.Config):
        def __post_init__(self) -> None:
            # torchtitan refuses to keep only one step, since it deletes before a save has ended.
            count: int = self.keep_latest_k
            self.keep_latest_k = 2 if count == 1 else count
            checkpointer.CheckpointManager.Config.__post_init__(self)
            self.keep_latest_k = count

    def __init__(self, config: Config, **parts: Any) -> None:
        self._saves = Saves()
        self._async_save, self._keep = config.async_mode != "disabled", config.keep_latest_k
        # So that torchtitan starts no process group, stager or deleting thread of its own.
        super().__init__(replace(config, async_mode="disabled", keep_latest_k=0), **parts)

    def __del__(self) -> None:
        """Closing here would swallow a background save's failure."""

    def maybe_wait_for_saving(self) -> None:
        self._saves.wait()

    def close(self) -> None:
        try:
            self._saves.wait()
        finally:
            super().close()

    def load(self, step: int = -1) -> bool:
        self._saves.wait()
        return bool(super().load(step))

    def _steps(self, folder: str = "") -> Steps:
        return Steps(folder or self.folder, _PREFIX, _is_finished)

    def _find_load_step(self, folder: str = "", **limit: int | None) -> int:
        own: int = super()._find_load_step(folder, **limit)
        steps, highest = self._steps(folder), limit.get("max_step")
        later = (n for n in steps.numbers()[::-1] if n > own and (highest is None or n <= highest))
        return next((n for n in later if _paths.is_committed(steps.path(n))), own)

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        if not self._should_save(curr_step, last_step):
            return False
        self._saves.wait()
        if last_step and self.last_save_model_only:
            # A run cannot resume from weights alone, so no older step is deleted for this one.
            self._save_last_step(curr_step)
            return True
        states = self._flattened_model_states_sd()
        states[_random_states.KEY] = PerRank(_random_states.collect())
        self._write(self._steps(), curr_step, states, self._async_save and not last_step)
        if self._keep:
            self._saves.after_commit(lambda: self._delete_steps_before(curr_step))
        return True

    def dcp_save(
        self,
        state_dict: dict[str, Any],
        checkpoint_id: str,
        async_mode: Any,
        enable_garbage_collection: bool = False,
        to_hf: bool = False,
    ) -> Any:
        """torchtitan calls it for the last step's weights."""
        folder, _, step = checkpoint_id.rpartition(f"/{_PREFIX}")
        if to_hf or not step.isdecimal():
            collects = enable_garbage_collection
            return super().dcp_save(state_dict, checkpoint_id, async_mode, collects, to_hf)
        self._write(self._steps(folder), int(step), state_dict, background=False)
        return None

    def _write(self, steps: Steps, step: int, states: dict[str, Any], background: bool) -> None:
        hidden = steps.make_way(step)
        self._saves.save(steps.path(step), _expanded(states), background=background, hidden=hidden)
        gc.collect(1)  # torchtitan turns the collector off, and a state dict may hold copies

    def _delete_steps_before(self, saved: int) -> None:
        steps = self._steps()
        is_exempt = getattr(self, "purge_exempt", None) or (lambda _: False)  # from 0.4
        earlier = [n for n in steps.numbers() if n < saved and not is_exempt(n)]
        steps.keep_last(self._keep, [*earlier, saved], {saved})

    def dcp_load(
        self, state_dict: dict[str, Any], checkpoint_id: str, from_hf: bool, from_quantized: bool
    ) -> None:
        """How 0.3 loads."""
        if from_hf or not _paths.is_committed(checkpoint_id):
            super().dcp_load(state_dict, checkpoint_id, from_hf, from_quantized)
        else:
            self._read(checkpoint_id, state_dict)

    def _load_checkpoint(self, states: dict[str, Any], checkpoint_id: str, **source: bool) -> None:
        """How 0.4 loads."""
        if source["from_hf"] or not _paths.is_committed(checkpoint_id):
            super()._load_checkpoint(states, checkpoint_id, **source)  # type: ignore[misc]
        else:
            self._read(checkpoint_id, self._flattened_model_states_sd(states))

    def _read(self, path: str, wanted: dict[str, Any]) -> None:
        state = _expanded(wanted)
        generators = PerRank(None)
        if TRAIN_STATE in wanted and _random_states.KEY in checkpoints.open(path).tree:
            state[_random_states.KEY] = generators
        positions = {f"{DATALOADER}/{key}" for key in state.get(DATALOADER) or ()}

        def is_wanted(name: str) -> bool:
            """False for other ranks' positions in the data."""
            head = "/".join(name.split("/")[:2])
            return head in positions or not head.startswith(f"{DATALOADER}/dp_rank_")

        load_sharded(path, state, select=is_wanted, collective=True)
        for key, value in wanted.items():
            if is_stateful(value):
                value.load_state_dict(dict(state[key]))
        self.states[MODEL].load_state_dict(state)
        if generators.restored:
            _random_states.restore(generators.value)


def _expanded(states: dict[str, Any]) -> dict[str, Any]:
    """Each object's state dict as a `Group`.

    A save merges groups key by key, so any rank finds the values of its stage and its data rank.
    """
    return {k: Group(v.state_dict()) if is_stateful(v) else v for k, v in states.items()}


def _is_finished(folder: Store) -> bool:
    return folder.has(".metadata") or folder.has("model.safetensors.index.json")
