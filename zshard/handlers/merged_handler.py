"""`Merged` and `Trainable`. The handler of the modules or optimizers inside does the work."""

from typing import Any

from zshard.handlers import table
from zshard.handlers.base import Handler, MergeableHandler
from zshard.handlers.context import LoadContext, SaveContext
from zshard.handlers.finish import Finish, restoring
from zshard.handlers.markers import Merged, Trainable, parts_of
from zshard.tree.trees import Path


class MergedHandler(Handler[Merged | Trainable]):
    def expand(self, value: Merged | Trainable, path: Path, context: SaveContext) -> object:
        merged = _as_merged(value)
        return _handler_of_parts(merged).expand_parts(merged.parts, path, context)

    def bind(
        self,
        target: Merged | Trainable,
        stored: object,
        path: Path,
        context: LoadContext,
        loose: bool,
    ) -> Finish:
        merged = _as_merged(target)
        loaded = _handler_of_parts(merged).bind_as_one(merged, merged.parts, stored, path, context)
        return restoring(target, lambda _: None, loaded)

    def is_learned(self, value: Merged | Trainable) -> bool:
        return True

    def has_members(self, value: Merged | Trainable) -> bool:
        return True


def _as_merged(value: Merged | Trainable) -> Merged:
    return value if isinstance(value, Merged) else Merged([value])


def _handler_of_parts(merged: Merged) -> MergeableHandler[Any]:
    handler = table.handler_for(parts_of(merged)[0].value)
    assert isinstance(handler, MergeableHandler)  # Merged takes only modules or optimizers
    handler.check_merged(merged)
    return handler


table.register(MergedHandler(), Merged, Trainable)
