"""The values that a transformers model gives its own tensors when it is initialised."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, cast

import torch
from torch import nn

from zshard.handlers.optional import is_a
from zshard.handlers.torch import compat
from zshard.handlers.torch.modules import ModuleAdapter, split_name

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def is_pretrained(module: nn.Module) -> bool:
    # Earlier versions of transformers have no table of conversions.
    return is_a(module, "transformers.modeling_utils", "PreTrainedModel") and hasattr(
        module, "all_tied_weights_keys"
    )


def like(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    return nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data


def is_initialised_by_transformers(adapter: ModuleAdapter, prefix: str) -> bool:
    """Whether transformers' own code initialises it. That touches only the module it is given."""
    return str(_model_above(adapter, prefix)._init_weights.__module__).startswith("transformers.")


def initial_values(
    adapter: ModuleAdapter, names: Iterable[str]
) -> Iterator[tuple[str, torch.Tensor]]:
    """The initial values of these tensors, on the CPU. Unset and random ones are left out."""
    wanted: dict[str, list[str]] = {}
    for prefix, field in map(split_name, names):
        wanted.setdefault(prefix, []).append(field)
    for prefix, fields in wanted.items():
        first, second = (_initialised(adapter, prefix, fields, fill) for fill in (0, 1))
        for field, value in first.items():
            if field in second and torch.equal(value, second[field]):
                yield prefix + field, value


def _model_above(adapter: ModuleAdapter, prefix: str) -> PreTrainedModel:
    starts = [prefix[: at + 1] for at, letter in enumerate(prefix) if letter == "."]
    above = (adapter.submodules[start] for start in ("", *starts) if start in adapter.submodules)
    *_, model = filter(is_pretrained, above)
    return cast("PreTrainedModel", model)


def _initialised(
    adapter: ModuleAdapter, prefix: str, fields: list[str], fill: int
) -> dict[str, torch.Tensor]:
    """What the model's own initialisation makes of some of a module's tensors.

    The others are on the meta device meanwhile, so that it cannot change what was loaded.
    """
    owner, model = adapter.submodules[prefix], _model_above(adapter, prefix)
    within_reach = owner if is_initialised_by_transformers(adapter, prefix) else model
    with ExitStack() as stack, torch.no_grad():
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(fill)
        for module, field, tensor in list(_tensors_in(within_reach)):
            stack.callback(setattr, module, field, tensor)
            device = "cpu" if module is owner and field in fields else "meta"
            data = torch.full(tensor.shape, fill, dtype=tensor.dtype, device=device)
            setattr(module, field, like(tensor, data))
        try:
            model._init_weights(owner)
        except Exception:  # it may need the values of another tensor, or a layer that was replaced
            return {}
        made = {field: getattr(owner, field).detach() for field in fields}
        return {field: tensor for field, tensor in made.items() if not tensor.is_meta}


def _tensors_in(root: nn.Module) -> Iterator[tuple[nn.Module, str, torch.Tensor]]:
    for module in root.modules():
        for name, tensor in compat.direct_tensors(module):
            if tensor is not None:
                yield module, name, tensor
