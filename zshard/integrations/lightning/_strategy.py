"""The strategy for models that are sharded, where each rank saves and loads its own part."""

from __future__ import annotations

import os
from typing import Any

from lightning.pytorch import strategies
from lightning.pytorch.trainer.states import TrainerFn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.optim import Optimizer

from zshard.browse import checkpoint as checkpoints
from zshard.errors import UnsupportedValueError
from zshard.geometry.sharded import Sharded
from zshard.handlers.markers import PerRank
from zshard.handlers.torch import compat, tensors
from zshard.integrations import _paths, _random_states
from zshard.integrations._saves import Saves
from zshard.integrations.lightning._plain_data import as_plain_data
from zshard.integrations.lightning._save_plan import plan_save
from zshard.loading.load import load_sharded
from zshard.storage.locate import Location, StorageOptions
from zshard.tree import trees

_MODEL, _OPTIMIZERS = "state_dict", "optimizer_states"


class ModelParallelStrategy(strategies.ModelParallelStrategy):
    """Lightning's strategy of this name, with its arguments, and zshard's checkpoints.

    Args:
        async_save: Let training go on while `ModelCheckpoint`'s saves are written.
    """

    def __init__(self, *args: Any, async_save: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self._save_distributed_checkpoint:
            raise UnsupportedValueError(
                "drop save_distributed_checkpoint=False: a zshard checkpoint needs no gathering, "
                "and loads on any number of ranks"
            )
        self._async_save, self._saves = async_save, Saves()
        self._random_states: dict[str, Any] | None = None  # to restore as training starts

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Lightning would first copy every tensor to the host."""
        assert self.model is not None
        return get_model_state_dict(self.model)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """torch's usual layout, which DDP loads too. Lightning's would step a fresh optimizer."""
        assert self.model is not None
        state = optimizer.state_dict()
        names = {id(p): compat.without_wrappers(name) for name, p in self.model.named_parameters()}
        for packed, group in zip(state["param_groups"], optimizer.param_groups, strict=True):
            if all(id(p) in names for p in group["params"]):
                packed.setdefault("param_names", [names[id(p)] for p in group["params"]])
        return state

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Location, storage_options: StorageOptions = None
    ) -> None:
        self._saves.wait()  # the plan depends on what the last save leaves at the path
        plan, state = None, self._with_own_values(as_plain_data(checkpoint, (_MODEL, _OPTIMIZERS)))
        if self.is_global_zero:
            plan = plan_save(checkpoint, os.fspath(filepath), self._async_save)
        else:  # the rest is the first rank's, as in Lightning's own checkpoints
            state = {key: value for key, value in state.items() if _needs_all_ranks(key, value)}
        plan = self.broadcast(plan)
        assert plan is not None
        self._saves.save(
            plan.path,
            state,
            background=plan.background,
            hidden=plan.hidden,
            storage_options=storage_options,
        )

    def _with_own_values(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Add each rank's generators, and mark its position in the data as its own.

        Lightning saves no generators, and would give every rank the first rank's position.
        """
        assert self.lightning_module is not None
        state: dict[str, Any] = checkpoint | {_random_states.KEY: PerRank(_random_states.collect())}
        loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
        datamodule = getattr(self.lightning_module.trainer, "datamodule", None)
        for holder, key in ((loop, "combined_loader"), (state, type(datamodule).__qualname__)):
            if key in holder and not isinstance(holder[key], PerRank):
                holder[key] = PerRank(holder[key])
        return state

    def load_checkpoint(
        self, checkpoint_path: Location, weights_only: bool | None = None
    ) -> dict[str, Any]:
        self._saves.wait()
        path = os.fspath(checkpoint_path)
        path, is_ours = self.broadcast((path, self.is_global_zero and _paths.is_committed(path)))
        if not is_ours:
            return super().load_checkpoint(path, weights_only)
        module, stored = self.lightning_module, checkpoints.open(path)
        assert module is not None
        is_fitting = module.trainer.state.fn == TrainerFn.FITTING
        names = list(stored.tree)

        targets: dict[str, object] = {_MODEL: self.model}
        if is_fitting and _OPTIMIZERS in names:
            targets[_OPTIMIZERS] = list(self.optimizers)
        generators = PerRank(None)
        if is_fitting and _random_states.KEY in names:
            targets[_random_states.KEY] = generators
        rest = {key: None for key in names if key not in (_MODEL, _OPTIMIZERS, _random_states.KEY)}
        loaded = load_sharded(stored, targets | rest, strict=module.strict_loading, collective=True)

        if generators.restored:
            # A resumed run draws a seed as it starts. Between epochs, the original run drew one
            # there too. Within an epoch it did not, so `on_train_start` restores the generators
            # again.
            _random_states.restore(generators.value)
            progress = loaded["loops"]["fit_loop"]["epoch_loop.batch_progress"]
            self._random_states = None if progress["is_last_batch"] else generators.value
        return {key: loaded[key] for key in rest}

    def on_train_start(self) -> None:
        super().on_train_start()
        if self._random_states is not None:
            _random_states.restore(self._random_states)
            self._random_states = None

    def remove_checkpoint(self, filepath: Location) -> None:
        if self.is_global_zero:
            self._saves.remove(os.fspath(filepath))

    def teardown(self) -> None:
        try:
            self._saves.wait()
        finally:
            super().teardown()


def _needs_all_ranks(key: str, value: object) -> bool:
    return key in (_MODEL, _OPTIMIZERS) or trees.holds(
        value, lambda leaf: isinstance(leaf, PerRank | Sharded) or tensors.is_distributed(leaf)
    )
