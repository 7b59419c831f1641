"""Plain values, which the table falls back on. A load replaces them."""

from zshard.handlers.base import Handler
from zshard.handlers.context import LoadContext, SaveContext
from zshard.handlers.finish import Finish
from zshard.handlers.retyping import retype
from zshard.spec import values
from zshard.tree.trees import Path


class PlainValueHandler(Handler[object]):
    def loads_in_place(self, value: object) -> bool:
        return False

    def expand(self, value: object, path: Path, context: SaveContext) -> object:
        return value  # it is encoded or refused later, and only if select= keeps it

    def bind(
        self, target: object, stored: object, path: Path, context: LoadContext, loose: bool
    ) -> Finish:
        return replace(target, stored, path, context)


def replace(target: object, stored: object, path: Path, context: LoadContext) -> Finish:
    """Give the stored value in place of a plain target."""
    # This raises for an unknown object, whose tensors would not be loaded.
    values.encode(target, path)
    return retype(target, context.fresh(stored, path), path, context)
