"""A checkpoint as plain data. Lightning pickles its own, so it may hold anything."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, MutableSequence
from enum import Enum
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule

from zshard.errors import UnsupportedValueError, listing, warn
from zshard.handlers.torch.tensors import is_composite
from zshard.saving.capture import capture
from zshard.tree import structs, trees
from zshard.tree.selection import Selection

_OWNERS = (LightningModule, LightningDataModule)


def as_plain_data(checkpoint: Mapping[str, Any], in_place: Iterable[str] = ()) -> dict[str, Any]:
    """A storable copy of the checkpoint. Hyperparameters that cannot be stored are left out.

    A resumed run does not use them. `in_place` has the keys that will be loaded into targets, and
    so may hold objects.
    """
    plain, dropped = dict(checkpoint), list[str]()
    exempt = {*in_place, *(owner.CHECKPOINT_HYPER_PARAMS_KEY for owner in _OWNERS)}
    _refuse_objects({key: value for key, value in plain.items() if key not in exempt})
    for owner in _OWNERS:
        plain.pop(owner.CHECKPOINT_HYPER_PARAMS_TYPE, None)  # OmegaConf's class
        if isinstance(given := plain.get(owner.CHECKPOINT_HYPER_PARAMS_KEY), Mapping):
            plain[owner.CHECKPOINT_HYPER_PARAMS_KEY] = _storable(given, dropped)
    if dropped:
        warn(
            f"the hyperparameters {listing(dropped)} are not plain data, and are not saved. Pass "
            "them yourself when you rebuild the model, and name them in "
            "save_hyperparameters(ignore=...)"
        )
    return plain


def _refuse_objects(state: dict[str, Any]) -> None:
    """Refuse objects that would come back as plain data, since they are loaded with no target."""
    for path, leaf in trees.leaves(state):
        if _needs_a_target(leaf):
            raise UnsupportedValueError(
                f"{trees.name_of(path)!r} is a {type(leaf).__name__}, which a resumed run would "
                "get back as plain data; save it as dicts, lists, ordinary tensors and plain "
                "values, or use Lightning's own checkpoints"
            )


def _needs_a_target(value: object) -> bool:
    if isinstance(value, Enum):
        # A member that equals its value, as in a StrEnum, loses nothing.
        return bool(value != value.value)
    return is_composite(value) or structs.is_struct(value) or structs.is_stateful(value)


def _storable(hyperparameters: Mapping[Any, object], dropped: list[str]) -> dict[Any, object]:
    kept = {}
    for name in hyperparameters:
        try:
            value = _in_plain_containers(hyperparameters[name])
            # A module would be stored as its weights, and come back as a dict.
            if not trees.holds(value, structs.is_stateful):
                capture({name: value}, Selection())
                kept[name] = value
        except Exception:  # a lazy config raises its own errors for a value that it lacks
            pass
        if name not in kept:
            dropped.append(name)
    return kept


def _in_plain_containers(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _in_plain_containers(value[key]) for key in value}
    if isinstance(value, MutableSequence) and not isinstance(value, bytearray):
        return [_in_plain_containers(member) for member in value]
    return tuple(map(_in_plain_containers, value)) if type(value) is tuple else value
