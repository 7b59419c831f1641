"""Any object with state_dict and load_state_dict methods, such as a scheduler."""

from typing import Any, Protocol

from zshard.handlers import table
from zshard.handlers.base import Handler
from zshard.handlers.context import LoadContext, SaveContext, inside_object
from zshard.handlers.finish import Finish, restoring
from zshard.tree.structs import is_stateful
from zshard.tree.trees import Path


class Stateful(Protocol):
    def state_dict(self) -> object: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class StateDictHandler(Handler[Stateful]):
    def accepts(self, value: object) -> bool:
        return is_stateful(value)

    def expand(self, value: Stateful, path: Path, context: SaveContext) -> object:
        return context.expand(context.index.include(path, value.state_dict()), path)

    def outline(self, value: Stateful) -> object:
        return value.state_dict()

    def bind(
        self, target: Stateful, stored: object, path: Path, context: LoadContext, loose: bool
    ) -> Finish:
        state = context.index.include(path, target.state_dict())
        with inside_object(context):
            loaded = context.bind(state, stored, path, loose=loose)
        return restoring(target, target.load_state_dict, loaded)


STATE_DICTS = StateDictHandler()
table.register(STATE_DICTS, object)
