"""Finding and reading the files of one DeepSpeed ZeRO checkpoint."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from zshard.errors import CorruptCheckpointError, UnsupportedValueError
from zshard.formats.parallel import on_threads
from zshard.formats.pickled.torch_save import read_saved
from zshard.spec import limits
from zshard.spec.limits import is_within
from zshard.spec.values import Unreadable
from zshard.storage.store import Store
from zshard.tree import trees

Saved = dict[str, Any]

_FILE = re.compile(
    r"(.*mp_rank_\d+_(model|optim)_states|layer_\d+-model_(\d+-model_)?states)\.pt", re.DOTALL
)
_MODEL = "mp_rank_00_model_states.pt"
_RANK_MODEL = "zero_pp_rank_{}_" + _MODEL  # in stage 3
_RANK_OPTIMIZER = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
_BF16 = "bf16_"  # before the name of an optimizer's file
_OPTIMIZER = re.compile(f"({_BF16})?" + _RANK_OPTIMIZER.format(r"\d+"))
# What each kind of parallelism that zshard cannot undo adds to the files' names.
_SIGNS = {
    "a mixture of experts": re.compile(r"expert_\d|expp_rank_\d"),
    "pipeline parallelism": re.compile(r"^layer_\d+-"),
    "tensor or pipeline parallelism": re.compile(r"mp_rank_0*[1-9]"),
}


class RankFiles(NamedTuple):
    models: list[Saved]  # one for each rank in stage 3, and otherwise one
    optimizers: list[Saved]  # one for each rank
    stage_3: bool


def is_folder(files: list[str]) -> bool:
    return any(map(_FILE.fullmatch, files))


def read_files(store: Store, folders: list[str], files: list[str]) -> RankFiles:
    names = set(filter(_FILE.fullmatch, files))
    for what, sign in _SIGNS.items():
        if found := sorted(filter(sign.search, names)):
            raise _refusal(store, f"{what}, as {found[0]!r} shows")
    if "offloaded_tensors" in folders:
        raise _refusal(store, "its optimizer offloaded to NVMe")
    if "zero" in folders:
        raise UnsupportedValueError(
            f"{store.where()} is one of DeepSpeed's universal checkpoints, which zshard does not "
            "read; give the ZeRO checkpoint that it was converted from"
        )
    stage_3 = any(name.startswith("zero_pp_rank_") and name.endswith(_MODEL) for name in names)
    prefixes = {match[1] or "" for name in names if (match := _OPTIMIZER.fullmatch(name))}
    if len(prefixes) > 1 or (stage_3 and _MODEL in names):
        raise mixed(store, "stage or dtype")
    read = partial(_read, store, names)
    (model,) = read([_RANK_MODEL.format(0) if stage_3 else _MODEL])
    _require_data_parallel(store, model)
    optimizer = "".join(prefixes) + _RANK_OPTIMIZER
    optimizers = [read([optimizer.format(0)])[0]["optimizer_state_dict"]]
    others = range(1, size := _size(store, optimizers[0]))
    optimizers += (saved["optimizer_state_dict"] for saved in read(map(optimizer.format, others)))
    if any(_size(store, each) != size for each in optimizers):
        raise mixed(store, "number of ranks")
    models = [model, *read(map(_RANK_MODEL.format, others if stage_3 else ()))]
    if stage_3 != ("fp32_flat_groups" in optimizers[0]):
        raise mixed(store, "stage")
    return RankFiles(models, optimizers, stage_3)


def mixed(store: Store, what: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"the files in {store.where()} disagree about the {what}, so the folder mixes files from "
        "different saves; restore it from a copy, or use another checkpoint"
    )


def _read(store: Store, present: set[str], names: Iterable[str]) -> list[Saved]:
    keys = []
    for key in names:
        if key not in present:
            raise CorruptCheckpointError(
                f"{store.where(key)} is missing, and each rank's files hold a part of the float32 "
                "weights; copy it from the node that wrote it, or use another checkpoint"
            )
        keys.append(key)
    found = on_threads(partial(read_saved, "", store), keys, store.read_threads)
    for key, saved in zip(keys, found, strict=True):
        if type(saved) is Unreadable:
            raise UnsupportedValueError(saved.reason)
        if type(saved) not in trees.DICTS:
            raise ValueError(f"{key!r} holds no dict")
    return found


def _require_data_parallel(store: Store, model: Saved) -> None:
    degrees = model.get("checkpoint_parallel_dimensions") or {}
    if max([model.get("mp_world_size") or 1, *degrees.values()]) > 1:
        raise _refusal(store, "tensor or pipeline parallelism")
    if model.get("ds_autoep_layers") or model.get("autoep_layers") or "num_experts" in model:
        raise _refusal(store, "a mixture of experts")
    if type(model.get("param_shapes")) is not list:
        raise UnsupportedValueError(
            f"{store.where()} does not list the parameters of a ZeRO optimizer: it was saved "
            "without one, or by an early DeepSpeed. Unless that was in stage 3, open "
            f"{_MODEL!r} itself, whose 'module' has the weights"
        )


def _size(store: Store, optimizer: Saved) -> int:
    counts = optimizer["partition_count"]
    size, *others = set(counts) if type(counts) is list else [counts]
    if others or optimizer.get("ds_zero_partition_groups"):
        raise _refusal(store, "a mixture of experts")
    if not is_within(size, 1, limits.WORLD_SIZE):
        raise ValueError("it has an invalid number of ranks")
    return int(size)


def _refusal(store: Store, what: str) -> UnsupportedValueError:
    return UnsupportedValueError(
        f"{store.where()} was saved by DeepSpeed with {what}, and zshard reads only ZeRO's own "
        "partitions; load it with DeepSpeed, and save the gathered weights from there"
    )
