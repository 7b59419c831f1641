"""Reading a DeepSpeed ZeRO checkpoint as a model and an optimizer, by parameter name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from zshard.engine.array import Array
from zshard.engine.views import converted, named
from zshard.formats.contents import Contents
from zshard.formats.deepspeed.files import RankFiles, Saved, mixed, read_files
from zshard.formats.deepspeed.partitions import FlatGroup
from zshard.formats.rank_copies import all_equal_to, shared_or_per_rank
from zshard.formats.strided import checked_shape
from zshard.geometry.box import Shape
from zshard.spec import dtypes, limits
from zshard.spec.limits import is_within
from zshard.spec.manifest import parsing
from zshard.spec.values import Unreadable
from zshard.storage.store import Store
from zshard.tree import trees
from zshard.tree.trees import Tree

# The entries of a model's file that only say how it was partitioned.
_LAYOUT = {
    "module",
    "buffer_names",
    "param_shapes",
    "frozen_param_shapes",
    "frozen_param_fragments",
    "shared_params",
    "dp_world_size",
    "mp_world_size",
    "checkpoint_parallel_dimensions",
    "universal_checkpoint_info",
    "sparse_tensor_module_names",
}
_NONE_IF_UNUSED = {"optimizer", "lr_scheduler", "data_sampler", "random_ltd"}
_WEIGHT = "model/{}"


def read_folder(store: Store, folders: list[str], files: list[str]) -> Contents:
    with parsing(store.where()):
        ranks = read_files(store, folders, files)
        groups = _groups(ranks)
        tree = {"model": _model(store, ranks, groups), "optim": _optimizer(store, ranks, groups)}
        values = _values(ranks.models)
        if taken := {key: values.pop(key) for key in tree if key in values}:
            values["client_state"] = taken
    return Contents(store, "DeepSpeed", tree | values, world_size=len(ranks.optimizers))


def _shapes(saved: Saved) -> dict[str, Shape]:
    return {name: checked_shape(getattr(shape, "value", shape)) for name, shape in saved.items()}


def _groups(ranks: RankFiles) -> list[FlatGroup]:
    shapes = ranks.models[0]["param_shapes"]
    paddings = ranks.optimizers[0].get("param_alignment_paddings") or [()] * len(shapes)
    if not all(is_within(n, 0, limits.ARRAY_BYTES) for each in paddings for n in each):
        raise ValueError("a parameter has invalid padding")
    pairs = zip(shapes, paddings, strict=True)
    return [FlatGroup(_shapes(each), ranks.stage_3, padding) for each, padding in pairs]


def _model(store: Store, ranks: RankFiles, groups: list[FlatGroup]) -> dict[str, Tree]:
    first = ranks.models[0]
    if any(each["global_steps"] != first["global_steps"] for each in ranks.models):
        raise mixed(store, "step")
    module, buffers = first["module"], set(first["buffer_names"])
    found = _weights(store, ranks, groups)
    # Older versions do not list the ties, but outside stage 3 tied names share a storage.
    by_array = {} if ranks.stage_3 else {id(module[n]): n for n in found if n in module}
    ties = {name: by_array.get(id(value)) for name, value in module.items() if name not in found}
    for name, source in (ties | dict(first.get("shared_params") or {})).items():
        if source in found:
            found[name] = found[source]
    own = {
        name: _widened(value) if name in buffers else value
        for name, value in module.items()
        # In stage 3 a module holds only placeholders for its parameters.
        if not ranks.stage_3 or name in buffers or name.endswith("_extra_state")
    }
    values = own | found
    model = {name: values[name] for name in (*module, *found) if name in values}
    return _renamed(model)


def _weights(store: Store, ranks: RankFiles, groups: list[FlatGroup]) -> dict[str, Tree]:
    key = "fp32_flat_groups" if ranks.stage_3 else "single_partition_of_fp32_groups"
    if any(len(each[key]) != len(groups) for each in ranks.optimizers):
        raise mixed(store, "number of parameter groups")
    found: dict[str, Tree] = {}
    frozen = ranks.models[0].get("frozen_param_shapes") if ranks.stage_3 else None
    for name, shape in _shapes(frozen or {}).items():
        fragments = [each["frozen_param_fragments"][name] for each in ranks.models]
        reason = f"cannot read 'model/{name}': its parts in {store.where()} do not fit its shape"
        group = FlatGroup({name: shape}, stage_3=True)
        found[name] = (_split(group, fragments, _WEIGHT) or {}).get(name, Unreadable(reason))
    for number, group in enumerate(groups):
        weights = _split(group, [each[key][number] for each in ranks.optimizers], _WEIGHT)
        if weights is None:
            raise mixed(store, "sizes of the parameters")
        found |= weights
    return found


def _split(group: FlatGroup, partitions: list[Any], name: str) -> dict[str, Array] | None:
    are_arrays = all(isinstance(each, Array) for each in partitions)
    return group.split(partitions, name) if are_arrays else None


def _widened(buffer: Tree) -> Tree:
    """As zero_to_fp32 does, since DeepSpeed may have cast the buffers along with the weights."""
    if isinstance(buffer, Array) and buffer.dtype.name in ("float16", "bfloat16"):
        return converted(buffer, dtypes.named("float32"))
    return buffer


def _renamed(model: dict[str, Tree]) -> dict[str, Tree]:
    """Give each array the name that it has in the tree. Tied names keep one array."""
    arrays: dict[Array, Array] = {}

    def rename(path: trees.Path, leaf: object) -> object:
        name = trees.name_of(("model", *path))
        if not isinstance(leaf, Array) or leaf.name.startswith("model/"):
            return leaf
        return arrays.get(leaf) or arrays.setdefault(leaf, named(leaf, name))

    renamed: dict[str, Tree] = trees.map_leaves(rename, model)
    return renamed


def _optimizer(store: Store, ranks: RankFiles, groups: list[FlatGroup]) -> Tree:
    """The state dict that torch's `get_state_dict` would give."""
    key = "optimizer_state_dict" if ranks.stage_3 else "base_optimizer_state"
    saved: list[Any] = [each.get(key) for each in ranks.optimizers]
    optimizer: dict[str, Any] = {"state": {}}
    if all(type(each) is list for each in saved):  # an elastic checkpoint, which has no settings
        step = ranks.optimizers[0].get("base_optimizer_state_step")
        states, settings = saved, [{} if step is None else {"step": step}] * len(groups)
    elif all(type(each) in trees.DICTS and "param_groups" in each for each in saved):
        owners = [(n, group) for group in saved[0]["param_groups"] for n in group["params"]]
        states = [[each["state"].get(n, {}) for n, _ in owners] for each in saved]
        settings = [group for _, group in owners]
        optimizer["param_groups"] = _named_groups(saved[0]["param_groups"], groups)
    else:
        return Unreadable(f"cannot read 'optim': {store.where()} has no state that zshard knows")
    if any(len(each) != len(groups) for each in states):
        return Unreadable(f"cannot read 'optim': its groups in {store.where()} fit no parameters")
    for number, group in enumerate(groups):
        flat = [each[number] for each in states]
        optimizer["state"] |= _states(store, group, flat, settings[number])
    return optimizer


def _named_groups(saved: list[Saved], groups: list[FlatGroup]) -> list[Saved]:
    """Stage 3 divides a group of the optimizer among several flat tensors."""
    result, at = [], 0
    for settings in saved:
        own = groups[at : (at := at + len(settings["params"]))]
        kept = {key: value for key, value in settings.items() if key != "param_names"}
        result.append(kept | {"params": [name for group in own for name in group.shapes]})
    return result


def _states(
    store: Store, group: FlatGroup, flat: Sequence[Saved], settings: Saved
) -> dict[str, Saved]:
    """Each parameter's state, from each rank's state for their flat tensor."""
    if len(set(map(tuple, flat))) > 1 or not _is_shared("step", flat):
        raise mixed(store, "optimizer's step")
    # Some fused optimizers count the steps for each group, and not for each parameter.
    counted = {"step": settings["step"]} if flat[0] and "step" in settings else {}
    states: dict[str, Saved] = {name: dict(counted) for name in group.shapes if flat[0]}
    for field, first in flat[0].items():
        label = f"optim/state/{{}}/{field}"
        is_scalar = first.shape == () if isinstance(first, Array) else not trees.children(first)
        parts: Mapping[str, object] | None = None
        if is_scalar and (field == "step" or _is_shared(field, flat)):
            parts = {name: _own_copy(first, label.replace("{}", name, 1)) for name in states}
        elif not (settings.get("use_muon") and field == "momentum_buffer"):  # laid out otherwise
            parts = _split(group, [state[field] for state in flat], label)
        for name, state in states.items():
            state[field] = parts[name] if parts else _undivided(label.replace("{}", name, 1))
    return states


def _is_shared(field: str, flat: Sequence[Saved]) -> bool:
    return all_equal_to(flat[0].get(field), (state.get(field) for state in flat[1:]))


def _own_copy(value: object, name: str) -> object:
    """Were it one tensor for all the parameters, each would add to the same count of steps."""
    return named(value, name) if isinstance(value, Array) else value


def _undivided(name: str) -> Unreadable:
    return Unreadable(
        f"cannot read {name!r}: the optimizer kept it for a rank's whole partition, and not for "
        "each element"
    )


def _values(models: list[Saved]) -> Saved:
    """DeepSpeed's counters, the scheduler and the client's state. Stage 3 has each rank's."""
    copies: dict[str, dict[int, Tree]] = {}
    for rank, model in enumerate(models):
        for key, value in model.items():
            if key not in _LAYOUT and not (key in _NONE_IF_UNUSED and value is None):
                copies.setdefault(key, {})[rank] = value
    return {
        key: shared_or_per_rank({rank: rank for rank in by_rank}, by_rank.__getitem__)
        for key, by_rank in copies.items()
    }
