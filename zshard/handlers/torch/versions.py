"""The versions of modules' state dicts, which torch keeps in a state dict's `_metadata`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from zshard.errors import UnsupportedValueError
from zshard.handlers.torch import compat
from zshard.handlers.torch.compat import Metadata
from zshard.handlers.torch.modules import ModuleAdapter
from zshard.spec import values

_FIRST = {"version": 1}


def _prefix(name: str) -> str:
    return f"{name}." if name else ""


def to_save(adapter: ModuleAdapter, own: Metadata) -> Metadata:
    """Each module's metadata by name, or nothing if no module's loader could want it."""
    later = (adapter.submodules.get(_prefix(adapter.clean(k))) for k in own if own[k] != _FIRST)
    if all(module is None or compat.is_norm_layer(module) for module in later):
        return {}
    try:
        values.encode(own)
    except UnsupportedValueError:  # a hook has added an object
        own = {key: {"version": each.get("version")} for key, each in own.items()}
    return {adapter.clean(key): each for key, each in own.items()}


class Versions(NamedTuple):
    metadata: Metadata  # as load_state_dict takes it
    assumed: list[str]  # the user's own versioned modules that are taken to be current


def to_load(
    adapter: ModuleAdapter, own: Metadata, stored: object, differing: Iterable[str]
) -> Versions:
    """The stored metadata under this model's keys.

    Where none is stored, a module is current if none of the `differing` names is under it.
    Otherwise it gets no version, which torch's loaders take to mean the oldest.
    """
    saved = {
        ".".join(level for level in str(name).split(".") if not compat.is_hidden_level(level)): each
        for name, each in compat.metadata_of(stored).items()
    }
    changed = {""} if (differing := list(differing)) else set()
    changed |= {name[:at] for name in differing for at, c in enumerate(name) if c == "."}
    found = Versions({}, [])
    for key, current in own.items():
        name = adapter.clean(key)
        module = adapter.submodules.get(_prefix(name))
        if isinstance(saved.get(name), dict):
            # An earlier load with assign=True leaves that in the metadata.
            found.metadata[key] = {
                k: v for k, v in saved[name].items() if k != "assign_to_params_buffers"
            }
        elif name not in changed:
            found.metadata[key] = current
            is_users = module is not None and not compat.has_torchs_loader(module)
            if is_users and current.get("version") != 1:
                found.assumed.append(name or type(module).__name__)
    return found
