"""What the rest of zshard may ask about torch without importing it."""

import importlib.util
import sys
from typing import Any

from zshard.spec.values import TorchValue
from zshard.tree import trees


def imported_class(module: str, name: str) -> type | None:
    """A class, or None if nothing has imported its module yet."""
    return getattr(sys.modules.get(module), name, None)


def is_a(value: object, module: str, name: str) -> bool:
    """isinstance, for a class whose module may be costly or impossible to import."""
    kind = imported_class(module, name)
    return kind is not None and isinstance(value, kind)


def is_imported() -> bool:
    return sys.modules.get("torch") is not None


def is_installed() -> bool:
    return is_imported() or importlib.util.find_spec("torch") is not None


def revive(node: object) -> Any:
    """Turn stored torch dtypes, devices and sizes back into torch's own, if it is installed."""
    if type(node) is TorchValue and is_installed():
        from zshard.handlers.torch.values import from_torch_value

        return from_torch_value(node)
    if type(node) is set or type(node) is frozenset:
        return type(node)(map(revive, node))
    if members := trees.children(node):
        return trees.rebuild(node, [(revive(key), revive(member)) for key, member in members])
    return node
