"""transformers' Trainer, with its methods that save and load a checkpoint replaced."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from transformers.trainer import TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_jit_checkpoint import JITCheckpointCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, HubStrategy, sort_checkpoints
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.import_utils import is_sagemaker_mp_enabled, is_torch_xla_available

from zshard.browse import checkpoint as checkpoints
from zshard.errors import CheckpointNotFoundError, UnsupportedValueError, listing, warn
from zshard.handlers.markers import PerRank
from zshard.handlers.torch import compat
from zshard.integrations import _paths, _random_states
from zshard.integrations._saves import Saves
from zshard.integrations._steps import Steps
from zshard.integrations.transformers import _adapters, _callbacks
from zshard.loading.load import load_sharded
from zshard.storage.store import Store

_PREFIX = f"{PREFIX_CHECKPOINT_DIR}-"
_MODEL, _OPTIMIZER, _SCHEDULER, _SCALER = "model", "optimizer", "scheduler", "scaler"


class Trainer(transformers.Trainer):
    """transformers' `Trainer`, with its arguments, whose `checkpoint-N` folders are zshard's.

    `save_model` still writes a folder for `from_pretrained`.

    Args:
        async_save: Let training go on while a checkpoint is written.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *more: Any,
        async_save: bool = False,
        **kwargs: Any,
    ) -> None:
        self._async_save, self._saves = async_save, Saves()
        self._saved_step: int | None = None
        # transformers refuses to save the optimizer of a model that from_pretrained has sharded.
        is_sharded = getattr(model, "is_distributed_loading_by_transformers", False)
        with _setting(args, "save_only_model", True, when=is_sharded and args is not None):
            super().__init__(model, args, *more, **kwargs)
        self._refuse_what_cannot_work()
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, JITCheckpointCallback) and callback.jit_manager is not None:
                manager: Any = callback.jit_manager
                manager.execute_jit_checkpoint = partial(self._save_on_signal, manager)

    def _refuse_what_cannot_work(self) -> None:
        args = self.args
        if self.is_deepspeed_enabled or is_torch_xla_available() or is_sagemaker_mp_enabled():
            raise UnsupportedValueError(
                "DeepSpeed, XLA and SageMaker keep the training state where zshard cannot save "
                "it; use transformers.Trainer"
            )
        if args.save_on_each_node:
            raise UnsupportedValueError(
                "the ranks write one checkpoint between them, so save_on_each_node cannot work; "
                "drop it, and put output_dir on storage that all nodes share"
            )
        if args.push_to_hub and args.hub_strategy != HubStrategy.END:
            raise UnsupportedValueError(
                "a zshard checkpoint has no model files to push at each save; "
                "pass hub_strategy='end'"
            )
        if args.enable_jit_checkpoint and args.world_size > 1:
            raise UnsupportedValueError(
                "enable_jit_checkpoint lets each rank save at another step, but they must save "
                "together; drop it, and set control.should_save on all ranks from a callback"
            )

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._saves.wait()
        self._saved_step = None
        if resume_from_checkpoint is True:
            # With True, transformers raises its own error.
            resume_from_checkpoint = self._latest() or True
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._saves.wait()

    def _latest(self) -> str | None:
        steps = _steps_in(str(self.args.output_dir))
        if not (numbers := steps.numbers()):
            return None
        if (step := next(filter(steps.is_whole, reversed(numbers)), None)) is None:
            raise CheckpointNotFoundError(
                f"no checkpoint in {self.args.output_dir!r} was written to its end; "
                "train without resume_from_checkpoint"
            )
        return steps.path(step)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._saves.wait()
        # With a limit of 1, transformers would now delete the last step and keep only the best.
        would = self.args.save_total_limit == 1 and self.state.best_model_checkpoint is not None
        with _setting(self.args, "save_total_limit", 2, when=would):
            return super()._finalize_training(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self._saves.wait()
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        folder = self._get_output_dir(trial)
        steps, step, best = _steps_in(folder), self.state.global_step, self.state.best_global_step
        if best and (best == step or steps.is_whole(best)):
            self.state.best_model_checkpoint = steps.path(best)
        _callbacks.record_states(self.state, [*self.callback_handler.callbacks, self.control])

        state: dict[str, object] = {_MODEL: self._whole_model()}
        if not self.args.save_only_model:
            state |= self._optimizer_and_scheduler()
            state[_random_states.KEY] = PerRank(_random_states.collect())
            if self.accelerator.scaler is not None:
                state[_SCALER] = self.accelerator.scaler
        left_out = _names(_adapters.unchanged_parameters(self._bare_model()))
        with tempfile.TemporaryDirectory() as files:
            if self.args.should_save:
                self._write_files(files)
            self._saves.save(
                steps.path(step),
                state,
                background=self._can_commit_later(),
                hidden=steps.make_way(step),
                select=_all_but(left_out),
                files={
                    file.relative_to(files).as_posix(): file
                    for file in Path(files).rglob("*")
                    if file.is_file()
                },
            )
        self._saved_step = step
        if (limit := self.args.save_total_limit or 0) > 0:
            keep = partial(_rotate, folder, limit, step, self.state.best_model_checkpoint)
            self._saves.after_commit(keep)

    def _save_on_signal(self, manager: Any) -> None:
        """transformers would first mark the step's folder as incomplete, even if it is whole."""
        manager.is_checkpoint_requested = False
        self._saves.wait()
        if self._saved_step != self.state.global_step:
            self._save_checkpoint(self.model, None)

    def _can_commit_later(self) -> bool:
        if not self._async_save or self.control.should_training_stop:
            return False
        if users := _callbacks.folder_users(self.callback_handler.callbacks):
            warn(
                f"saves are not async, since {listing(users)} may use a checkpoint's folder in "
                "on_save, before a background save would have written it"
            )
        return not users

    def _write_files(self, folder: str) -> None:
        """What transformers puts beside the weights."""
        self.state.save_to_json(os.path.join(folder, TRAINER_STATE_NAME))
        torch.save(self.args, os.path.join(folder, TRAINING_ARGS_NAME))
        model = self._bare_model()
        for name, adapter in getattr(model, "peft_config", {}).items():
            adapter.save_pretrained(folder if name == "default" else os.path.join(folder, name))
        if isinstance(model, transformers.PreTrainedModel):
            model.config.save_pretrained(folder)
            if model.can_generate():
                model.generation_config.save_pretrained(folder)
        tokenizer = getattr(self.data_collator, "tokenizer", None)
        processor = tokenizer if self.processing_class is None else self.processing_class
        if processor is not None:
            processor.save_pretrained(folder)

    def _whole_model(self) -> Any:
        """The model, with any DDP wrapper, which tells zshard that the ranks' copies are equal."""
        is_ddp = isinstance(self.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        return self.model_wrapped if is_ddp else self.model

    def _bare_model(self) -> Any:
        return self.accelerator.unwrap_model(self.model, keep_torch_compile=False)

    def _optimizer_and_scheduler(self) -> dict[str, object]:
        return {_OPTIMIZER: self.optimizer, _SCHEDULER: self.lr_scheduler}

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not self._load_model(os.fspath(resume_from_checkpoint)):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if not self._load_model(str(self.state.best_model_checkpoint)):
            super()._load_best_model()

    def _load_model(self, path: str) -> bool:
        """Load the model. Returns False for a checkpoint that transformers should load itself."""
        self._saves.wait()
        if _paths.is_committed(path):
            stored = checkpoints.open(path)
            absent = _names(_adapters.base_parameters(self._bare_model())) - set(stored)
            state = {_MODEL: self.model}
            load_sharded(stored, state, select=_all_but(absent), collective=True)
        elif self._is_hub_folder(path):
            # transformers saves under the hub's names, but would not convert them back here. A
            # mixture of experts would then keep its first weights, with only a line in the log.
            # It also keeps the wrapper's level in the names of a model that it was given compiled.
            given: Any = self.model
            level, bare = compat.state_dict_prefix(given), self._bare_model()
            load_sharded(path, bare, rename=lambda name: name.removeprefix(level), collective=True)
        else:
            return False
        return True

    def _is_hub_folder(self, path: str) -> bool:
        names = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)
        return (
            isinstance(self._bare_model(), transformers.PreTrainedModel)
            and not self.is_fsdp_enabled  # accelerate has its own copy of the weights
            and any(os.path.isfile(os.path.join(path, name)) for name in names)
        )

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not _paths.is_committed(checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
        elif _OPTIMIZER in (stored := checkpoints.open(checkpoint)).tree:
            # The model is there to name the optimizer's parameters.
            state = {_MODEL: self.model, **self._optimizer_and_scheduler()}
            load_sharded(stored, state, select=[_OPTIMIZER, _SCHEDULER], collective=True)
        else:
            warn(
                f"{stored.path!r} was saved with save_only_model, so the optimizer and the "
                "learning rate start afresh"
            )

    def _load_scaler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not _paths.is_committed(checkpoint):
            super()._load_scaler(checkpoint)
        elif self.accelerator.scaler is not None:
            _load_if_stored(checkpoint, _SCALER, self.accelerator.scaler)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint is None or not _paths.is_committed(checkpoint):
            super()._load_rng_state(checkpoint)
            return
        _load_if_stored(checkpoint, _random_states.KEY, generators := PerRank(None))
        if generators.restored:
            _random_states.restore(generators.value)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        self._saves.wait()
        plugin = self.accelerator.state.fsdp_plugin if self.is_fsdp_enabled else None
        if plugin is not None and "FULL_STATE_DICT" not in str(plugin.state_dict_type):
            # transformers would write nothing, and leave the weights to a sharded checkpoint.
            options = StateDictOptions(full_state_dict=True, cpu_offload=True)
            self._save(output_dir, get_model_state_dict(self._whole_model(), options=options))
        super().save_model(output_dir, _internal_call)


@contextmanager
def _setting(args: object, name: str, value: object, *, when: bool) -> Iterator[None]:
    """Change an argument for a while, to skip a step that has no method of its own to override."""
    if not when:
        yield
        return
    old = getattr(args, name)
    setattr(args, name, value)
    try:
        yield
    finally:
        setattr(args, name, old)


def _names(parameters: Iterable[str]) -> set[str]:
    return {f"{_MODEL}/{name}" for name in parameters}


def _all_but(names: set[str]) -> Callable[[str], bool]:
    """A select= function that leaves out these names, and what is below them, such as scales."""
    return lambda name: names.isdisjoint(accumulate(name.split("."), "{}.{}".format))


def _load_if_stored(path: str, key: str, target: object) -> None:
    if key in (stored := checkpoints.open(path)).tree:
        load_sharded(stored, {key: target}, select=key)


def _steps_in(folder: str) -> Steps:
    return Steps(folder, _PREFIX, _is_finished)


def _is_finished(folder: Store) -> bool:
    """transformers writes its state last, and marks a save that a signal began."""
    return folder.has(TRAINER_STATE_NAME) and not folder.has("checkpoint-is-incomplete.txt")


def _rotate(folder: str, limit: int, saved: int, best: str | None) -> None:
    """Delete old steps by age, as transformers does, so an abandoned run's later steps go first."""
    steps = _steps_in(folder)
    by_name = {f"{_PREFIX}{step}": step for step in steps.numbers()}
    names = map(os.path.basename, sort_checkpoints(folder, use_mtime=True))
    order = [by_name[name] for name in names if name in by_name]
    steps.keep_last(limit, order, {saved, by_name.get(os.path.basename(best or ""), saved)})
