"""Several modules or optimizers under one set of names. Their own handler does the work."""

from typing import Any

from zshard.handlers import table
from zshard.handlers.base import Handler, MergeableHandler
from zshard.handlers.context import LoadContext, SaveContext
from zshard.handlers.finish import Finish
from zshard.handlers.markers import Merged
from zshard.tree.trees import Path


class MergedHandler(Handler[Merged]):
    def expand(self, value: Merged, path: Path, context: SaveContext) -> object:
        return _handler_of_parts(value).expand_parts(value.parts, path, context)

    def bind(
        self, target: Merged, stored: object, path: Path, context: LoadContext, loose: bool
    ) -> Finish:
        return _handler_of_parts(target).bind_as_one(target, target.parts, stored, path, context)

    def is_learned(self, value: Merged) -> bool:
        return True

    def has_members(self, value: Merged) -> bool:
        return True


def _handler_of_parts(merged: Merged) -> MergeableHandler[Any]:
    handler = table.handler_for(merged.parts[0])
    assert isinstance(handler, MergeableHandler)  # Merged takes only modules or optimizers
    handler.check_merged(merged)
    return handler


table.register(MergedHandler(), Merged)
