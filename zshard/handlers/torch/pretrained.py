"""Loading a transformers model as `from_pretrained` would."""

from __future__ import annotations

from collections.abc import Collection
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn

from zshard.engine.array import Array
from zshard.engine.compare import are_equal
from zshard.errors import listing, warn
from zshard.handlers.context import LoadContext
from zshard.handlers.stored import Dict, is_dict, stored_at
from zshard.handlers.torch.modules import ModuleAdapter, split_name
from zshard.handlers.torch.pretrained_init import (
    initial_values,
    is_initialised_by_transformers,
    is_pretrained,
    like,
)
from zshard.handlers.torch.tensors import is_distributed
from zshard.tree import trees
from zshard.tree.trees import Path, name_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def pretrained_load(
    adapters: list[ModuleAdapter], path: Path, context: LoadContext
) -> PretrainedLoad | None:
    is_one = adapters and all(is_pretrained(adapter.submodules[""]) for adapter in adapters)
    return PretrainedLoad(adapters, path, context) if is_one else None


class PretrainedLoad:
    """One model, or its pipeline stages."""

    def __init__(self, adapters: list[ModuleAdapter], path: Path, context: LoadContext) -> None:
        self._adapters, self._path, self._context = adapters, path, context
        self._model = cast("PreTrainedModel", adapters[0].submodules[""])
        self._shapes: dict[str, object] = {}
        for adapter in adapters:
            entries = dict(adapter.own_tensors()) if adapter.flat else adapter.state().entries
            self._shapes |= {name: _shape_of(value) for name, value in entries.items()}
            for part in adapter.flat:
                self._shapes |= dict.fromkeys(part.names, part.member.shape)
        self._untied: list[str] = []
        self._stored: Collection[str] = ()
        self._computed: set[str] = set()  # the names of the state dict that the model can compute
        self.optional: set[str] = set()  # the model's names that need no stored value

    def converted(self, stored: Dict) -> Dict:
        """What is stored, under the model's own names and in its shapes."""
        from zshard.handlers.torch.hub_names import HubNames, fits

        named = {key: leaf for key, leaf in stored.items() if isinstance(key, str)}
        others = {key: leaf for key, leaf in stored.items() if key not in named}
        # The names that select= left out are looked at too. They may be the only ones that show
        # whether the checkpoint has the hub's names or the model's.
        whole = stored_at(self._context.roles.whole, self._path)
        is_part = is_dict(whole) and all(whole.get(key) is leaf for key, leaf in named.items())
        every = {str(key): leaf for key, leaf in cast(Dict, whole if is_part else named).items()}
        if not all(fits(leaf, self._shapes.get(name)) for name, leaf in every.items()):
            names = HubNames(self._model, self._shapes)
            by_table, left_out = names.are_used_in(every), every.keys() - named
            named = names.to_model(named, by_table=by_table)
            self.optional = names.places_of(left_out, by_table=by_table) - named.keys()
        self._stored = named = self._without_obsolete(named)
        self._untie(named)
        result: Dict = trees.rebuild(stored, (*named.items(), *others.items()))
        return result

    def _without_obsolete(self, stored: dict[str, object]) -> dict[str, object]:
        """Drop the names that the model's class lists as obsolete, and note those it computes."""
        spare, absent = stored.keys() - self._shapes, self._shapes.keys() - stored
        report: Any = SimpleNamespace(unexpected_keys=set(spare), missing_keys=set(absent))
        self._model._adjust_missing_and_unexpected_keys(report)
        # A class may also list a parameter that it would leave random, which stays an error.
        parameters = (pair for adapter in self._adapters for pair in adapter.own_tensors())
        trained = {name for name, tensor in parameters if tensor.requires_grad}
        never_saved = set(self._model._keys_to_ignore_on_save or ())
        self._computed = (absent - report.missing_keys - trained) | (absent & never_saved)
        self.optional |= self._computed
        obsolete = spare - report.unexpected_keys
        return {name: leaf for name, leaf in stored.items() if name not in obsolete}

    def _untie(self, stored: dict[str, object]) -> None:
        """Untie a head that the config ties, but that is stored with its own values.

        This is skipped for a sharded or wrapped model, and if the state has an optimizer.
        """
        adapter, undo = self._adapters[0], self._context.index.undo
        leaves = (leaf for _, leaf in self._context.index.leaves())
        if adapter.module is not self._model or any(
            isinstance(leaf, torch.optim.Optimizer) for leaf in leaves
        ):
            return
        tensors, ties = dict(adapter.own_tensors()), self._model.all_tied_weights_keys
        for name, source in list(ties.items()):
            tensor = tensors.get(name)
            if not isinstance(tensor, nn.Parameter) or is_distributed(tensor):
                continue
            if tensor is tensors.get(source) and _differ(stored.get(name), stored.get(source)):
                prefix, field = split_name(name)
                owner = adapter.submodules[prefix]
                undo.callback(setattr, owner, field, tensor)
                undo.callback(ties.update, {name: ties.pop(name)})
                setattr(owner, field, nn.Parameter(tensor.detach().clone(), tensor.requires_grad))
                self._untied.append(name)

    def finish(self) -> None:
        for adapter in self._adapters:
            self._check_buffers(adapter)
            self._compute_tensors(adapter)
        for name in self._untied:
            warn(
                f"{name!r} is tied by the config, but stored with values of its own, so it is now "
                "a parameter of its own, as after from_pretrained. Make any optimizer after this"
            )

    def _never_stored(self, adapter: ModuleAdapter) -> dict[str, torch.Tensor]:
        """The selected tensors that the model computes itself, such as rotary frequencies."""
        return {
            name: tensor
            for name, tensor in adapter.own_tensors()
            if name in self._computed or not (name in self._shapes or name in self._stored)
            if self._context.selection.covers(name_of((*self._path, name)))
            if not is_distributed(tensor)
        }

    def _compute_tensors(self, adapter: ModuleAdapter) -> None:
        """Compute the tensors that are never stored, if they are still on the meta device."""
        device = next((t.device for _, t in adapter.own_tensors() if not t.is_meta), None)
        on_meta = {name: t for name, t in self._never_stored(adapter).items() if t.is_meta}
        for name, value in initial_values(adapter, on_meta) if device else ():
            prefix, field = split_name(name)
            setattr(adapter.submodules[prefix], field, like(on_meta[name], value.to(device)))

    def _check_buffers(self, adapter: ModuleAdapter) -> None:
        """Warn of buffers with unexpected values. They are not changed, since they may be meant."""
        buffers = {
            name: tensor
            for name, tensor in self._never_stored(adapter).items()
            if not tensor.is_meta and name not in self._shapes
            if is_initialised_by_transformers(adapter, split_name(name)[0])
        }
        if wrong := [
            name_of((*self._path, name))
            for name, value in initial_values(adapter, buffers)
            if not _is_close(buffers[name], value)
        ]:
            warn(
                f"the model computes other values for {listing(wrong, 3)}, and no checkpoint holds "
                "them. If it went through to_empty(), they are garbage: load it while it is still "
                "on the meta device, with device="
            )


def _shape_of(value: object) -> object:
    is_tensor = isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)
    return tuple(cast(torch.Tensor, value).size()) if is_tensor else "any"


def _is_close(found: torch.Tensor, computed: torch.Tensor) -> bool:
    """Loose enough for a model that was once cast to 16 bits. A table that has grown passes."""
    if found.shape != computed.shape:
        return True
    return torch.allclose(found.cpu(), computed.to("cpu", found.dtype), rtol=0.01, atol=1e-6)


def _differ(first: object, second: object) -> bool:
    if not (isinstance(first, Array) and isinstance(second, Array)):
        return False
    return first.shape == second.shape and not are_equal(first, second)
