"""Any object with state_dict and load_state_dict methods, such as a scheduler."""

from typing import Any, Protocol

from zshard.handlers import table
from zshard.handlers.base import Handler
from zshard.handlers.context import LoadContext, SaveContext
from zshard.handlers.finish import Finish, restoring
from zshard.tree.trees import Path


class Stateful(Protocol):
    def state_dict(self) -> object: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class StateDictHandler(Handler[Stateful]):
    def accepts(self, value: object) -> bool:
        return (
            not isinstance(value, type)
            and callable(getattr(value, "state_dict", None))
            and callable(getattr(value, "load_state_dict", None))
        )

    def expand(self, value: Stateful, path: Path, context: SaveContext) -> object:
        return context.expand(context.index.include(path, value.state_dict()), path)

    def outline(self, value: Stateful) -> object:
        return value.state_dict()

    def bind(
        self, target: Stateful, stored: object, path: Path, context: LoadContext, loose: bool
    ) -> Finish:
        state = context.index.include(path, target.state_dict())
        was_inside, context.inside_object = context.inside_object, True
        loaded = context.bind(state, stored, path, loose=loose)
        context.inside_object, context.has_objects = was_inside, True
        return restoring(target, target.load_state_dict, loaded)


STATE_DICTS = StateDictHandler()
table.register(STATE_DICTS, object)
