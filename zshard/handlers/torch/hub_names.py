"""Between the tensors of a hub folder and those of a transformers model, by that library's table.

Its own operations run on `ViewTensor`s, so zshard knows no architecture and no operation.
"""

from __future__ import annotations

import copy
import re
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from zshard.engine.array import Array
from zshard.errors import MismatchError, UnsupportedValueError, listing
from zshard.handlers.optional import is_a
from zshard.handlers.torch.view_tensors import NoViewError, ViewTensor


class HubNames:
    """`shapes` has each name that the model can be given, with its shape if it is a tensor."""

    def __init__(self, model: PreTrainedModel, shapes: Mapping[str, object]) -> None:
        self._model, self._shapes = model, dict(shapes)
        with _own_classes(model):
            self._table = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in self._table if isinstance(rule, loading.WeightRenaming)]
        self._converters = [r for r in self._table if isinstance(r, loading.WeightConverter)]
        self._by_pattern = {p: rule for rule in self._converters for p in rule.source_patterns}

    def _renamed(self, name: str, *, by_table: bool) -> tuple[str, str | None]:
        """The model's name for it, and the pattern of the converter that takes it, if one does."""
        rules = (self._renamings, self._converters) if by_table else ([], [])
        return loading.rename_source_key(name, *rules, self._model.base_model_prefix, self._shapes)

    def are_used_in(self, stored: Mapping[str, object]) -> bool:
        """Whether the stored names are the hub's: some tensor fits the model only once converted.

        A checkpoint that has the model's own names must not be converted.
        """
        same_names: dict[str, str] = {}
        for name in sorted(stored, key=loading.dot_natural_key):
            own, _ = self._renamed(name, by_table=False)
            if not fits(stored[name], self._shapes.get(own)):
                new, pattern = self._renamed(name, by_table=True)
                if new in self._shapes and new != own:
                    return True
                if new in self._shapes and pattern is not None:
                    same_names[name] = own
        # These names are the same on the hub and in the model, so only their shapes show which they
        # are. A tensor that is to be resized has neither shape.
        for name, own in same_names.items():
            made = self.to_model({name: stored[name]}, by_table=True).get(own)
            if isinstance(leaf := stored[name], Array) and not fits(made, self._shapes[own]):
                raise MismatchError(
                    f"{name!r} is stored with shape {leaf.shape}, not {self._shapes[own]}. resize= "
                    "cannot load it, since transformers tells by its shape whether to rearrange "
                    "it. If the shapes are meant to differ, assign() it a view of the model's shape"
                )
        return bool(same_names)

    def places_of(self, stored: Iterable[str], *, by_table: bool) -> set[str]:
        """The model's names that these stored names give values to."""
        places = set()
        for name in stored:
            new, pattern = self._renamed(name, by_table=by_table)
            places.add(new)
            if pattern is not None:  # it may be split, and `new` is then the first part
                first, *others = self._by_pattern[pattern].target_patterns
                places.update(new.replace(first, other) for other in others)
        return places

    def to_model(self, stored: Mapping[str, object], *, by_table: bool) -> dict[str, object]:
        """The stored values under the model's names. Those with no place in it are kept too."""
        found: list[tuple[str, object]] = []
        pending: dict[str, Any] = {}
        lists: dict[tuple[str, str], list[str]] = {}
        for name in sorted(stored, key=loading.dot_natural_key):
            leaf, (new, pattern) = stored[name], self._renamed(name, by_table=by_table)
            if new not in self._shapes and name in self._shapes:
                new, pattern = name, None
            if pattern is None or not isinstance(leaf, Array):
                found.append((new if pattern is None else name, leaf))
            elif new in self._shapes:
                if new not in pending:
                    pending[new] = copy.deepcopy(self._by_pattern[pattern])
                pending[new].add_tensor(new, name, pattern, ViewTensor.of(leaf))
                lists.setdefault((new, pattern), []).append(name)
            else:
                found.append((name, leaf))
        for names in lists.values():
            _require_no_gap(names)
        for new, converter in pending.items():
            with _explaining(repr(new)):
                made = converter.convert(new, model=self._model, config=self._model.config)
            found += ((name, _array_of(tensor)) for name, tensor in made.items())
        converted: dict[str, object] = {}
        for name, leaf in found:
            if converted.setdefault(name, leaf) is not leaf:
                sources = (getattr(each, "name", name) for each in (converted[name], leaf))
                raise MismatchError(
                    f"transformers would load both {listing(sources)} into {name!r}; choose one "
                    "with select="
                )
        return converted


def _require_no_gap(names: list[str]) -> None:
    """transformers stacks whatever it finds, so a gap would put experts in the wrong places."""
    columns = zip(*(re.findall(r"\d+", name) for name in names), strict=False)
    varying = [list(map(int, column)) for column in columns if len(set(column)) > 1]
    if len(varying) == 1 and varying[0] != list(range(len(names))):
        raise MismatchError(
            f"the {len(names):,} tensors from {names[0]!r} to {names[-1]!r} are to be joined, but "
            "are not numbered from 0 without a gap"
        )


def fits(stored: object, shape: object) -> bool:
    is_tensor = isinstance(stored, Array) and isinstance(shape, tuple)
    return stored.shape == shape if is_tensor else shape is not None  # type: ignore[attr-defined]


def to_hub(model: PreTrainedModel, arrays: Mapping[str, Array]) -> dict[str, Array]:
    tensors = {name: ViewTensor.of(array) for name, array in arrays.items()}
    with _own_classes(model), _explaining("the hub's tensors"):
        reverted = loading.revert_weight_conversion(model, dict(tensors))
    return {name: _array_of(tensor) for name, tensor in reverted.items()}


def _array_of(made: ViewTensor | Collection[ViewTensor]) -> Array:
    (tensor,) = [made] if isinstance(made, ViewTensor) else made
    return tensor.array


@contextmanager
def _own_classes(model: PreTrainedModel) -> Iterator[None]:
    """Undo FSDP2's change of class for a while, since transformers finds its rules by class."""
    with ExitStack() as stack:
        for module in model.modules():
            sharded = type(module)
            if isinstance(module, PreTrainedModel) and is_a(
                module, "torch.distributed.fsdp", "FSDPModule"
            ):
                stack.callback(setattr, module, "__class__", sharded)
                module.__class__ = next(
                    k for k in sharded.__bases__ if issubclass(k, PreTrainedModel)
                )
        yield


@contextmanager
def _explaining(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        callers = (
            frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)
        )
        steps = (type(each).__name__ for each in callers if isinstance(each, loading.ConversionOps))
        start = f"transformers makes {what} with {next(steps, 'a conversion')}"
        if isinstance(error, NoViewError):
            raise UnsupportedValueError(
                f"{start}, whose {error.args[0]!r} zshard has no view for. Convert this model with "
                "from_pretrained and save_pretrained instead"
            ) from None
        raise MismatchError(f"{start}, which the stored tensors do not fit: {error}") from error
