"""Binding modules."""

from __future__ import annotations

from typing import Any

from zshard.errors import MismatchError
from zshard.handlers.torch.modules import split_unexpected
from zshard.loading.binding import Binder, Finish, lookup
from zshard.tree.trees import Path, name_of


def bind_modules(binder: Binder, modules: list[Any], stored: Any, path: Path) -> Finish:
    views, steps = binder.modules.views(modules), []
    for view in views:
        entries, load = view.entries_to_load()
        bound = {
            name: binder.bind(target, lookup(stored, name), (*path, name), loose=view.adapts(name))
            for name, target in entries.items()
        }
        steps.append((load, bound))
        binder.loaded_modules.append((path, view))
    wanted = {name.partition("/")[0] for _, bound in steps for name in bound}
    spare = [str(key) for key in stored if str(key).partition("/")[0] not in wanted]
    unknown, elsewhere = split_unexpected(views, spare)
    binder.problems.unknown += [name_of((*path, name)) for name in unknown]
    if elsewhere and (binder.size == 1 or any(view.spans(binder.size) for view in views)):
        binder.problems.other_stages += [name_of((*path, name)) for name in elsewhere]

    def finish() -> None:
        for load, bound in steps:
            loaded = {name: value() for name, value in bound.items()}
            try:
                load(loaded)
            except RuntimeError as error:
                raise MismatchError(f"the module refused its loaded state: {error}") from error

    return finish
