"""An optimizer's state for a parameter that `resize=` gives another shape."""

from __future__ import annotations

import math
from collections.abc import Iterable

from zshard.engine.array import Array
from zshard.engine.views.resizing import resized
from zshard.geometry.box import Shape
from zshard.handlers.context import LoadContext
from zshard.handlers.stored import lookup
from zshard.handlers.torch.modules import Parameter
from zshard.tree.trees import Path, name_of


def following(
    parameter: Parameter,
    modules: Iterable[str],
    stored: Array,
    where: Path,
    is_moment: bool,
    context: LoadContext,
) -> Array:
    """A field of the parameter's state, cut or padded with zeros as the parameter is."""
    old, new = _stored_shape(parameter, modules, context), parameter.shape
    if old == new or not (old or context.resizing.names(name_of(where))):
        return stored
    if len(stored.shape) == len(new) and stored.shape == old:
        return resized(stored, new)
    if len(stored.shape) == len(new) and is_moment:  # a factored one has dims of length 1
        return resized(
            stored, tuple(1 if n == 1 else m for n, m in zip(stored.shape, new, strict=True))
        )
    if math.prod(stored.shape) > 1 and stored.shape != new:
        context.problems.misfits.append(
            f"{name_of(where)!r}, of shape {stored.shape}, cannot follow its parameter to shape "
            f"{new}; leave that parameter's state out with select="
        )
    return stored


def _stored_shape(
    parameter: Parameter, modules: Iterable[str], context: LoadContext
) -> Shape | None:
    names = (f"{module}/{name}".lstrip("/") for module in modules for name in parameter.names)
    found = (lookup(context.index.stored, name) for name in names)
    return next((array.shape for array in found if isinstance(array, Array)), None)
