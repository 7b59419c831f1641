"""Dataclasses and namespaces, which are stored as dicts of their fields."""

from zshard.errors import listing, warn
from zshard.handlers import retyping, table
from zshard.handlers.base import Handler
from zshard.handlers.context import LoadContext, SaveContext
from zshard.handlers.finish import Constant, Finish
from zshard.handlers.stored import ABSENT, is_dict
from zshard.tree import structs, trees
from zshard.tree.trees import Path


class StructHandler(Handler[object]):
    """A load sets a struct's fields. A frozen one is replaced by a copy with the same tensors."""

    def accepts(self, value: object) -> bool:
        return structs.is_struct(value)

    def expand(self, value: object, path: Path, context: SaveContext) -> object:
        if not context.may_select(path) or structs.contains_itself(value):
            return value  # it is refused later, and only if select= keeps it
        others = structs.other_attributes(value)
        if lost := [name for name, each in others.items() if trees.holds(each, table.is_required)]:
            warn(
                f"not saved, since they are not fields of {type(value).__name__}: "
                f"{listing(lost)}. Declare them with dataclasses.field(init=False)"
            )
        return context.expand(structs.fields_of(value), path)

    def bind(
        self, target: object, stored: object, path: Path, context: LoadContext, loose: bool
    ) -> Finish:
        if not is_dict(stored):
            if (stored is None or loose) and not self.is_required(target):
                return Constant(context.fresh(stored, path))
            context.misfit(path, stored, f"a {type(target).__name__}")
            return Constant(target)
        kind: type = type(target)
        own, hints = structs.fields_of(target), retyping.hints_of(kind)
        gained = retyping.check_fields(kind, own, stored, path, context)
        bound: dict[str, Finish] = {}
        for name in (*own, *gained):
            field, saved, below = own.get(name), stored.get(name, ABSENT), trees.descend(path, name)
            if _goes_by_hint(field, saved, hints.get(name)):
                loaded = context.fresh(saved, below)
                bound[name] = retyping.retype(field, loaded, below, context, hints[name])
            else:
                bound[name] = context.bind(field, saved, below, loose=loose)
        # An object's load_state_dict may compare what it is given with what it has.
        is_replaced = structs.is_frozen(target) or context.inside_object
        # A struct that has two names, with different stored values, is copied for the second.
        first = context.index.adapter(_stored_fields, target)
        first.update(stored | first)
        is_taken = not all(_are_alike(first[name], each) for name, each in stored.items())

        def finish() -> object:
            loaded = {name: step() for name, step in bound.items()}
            changed = {n: value for n, value in loaded.items() if value is not own.get(n, ABSENT)}
            if is_taken or (is_replaced and changed):
                return structs.with_fields(target, loaded)
            return structs.set_fields(target, changed)

        return finish

    def loads_in_place(self, value: object) -> bool:
        fields = structs.fields_of(value)
        return not structs.is_frozen(value) or trees.holds(fields, table.is_loaded_in_place)

    def is_required(self, value: object) -> bool:
        fields = structs.fields_of(value)
        return not structs.contains_itself(value) and trees.holds(fields, table.is_required)

    def has_members(self, value: object) -> bool:
        return bool(structs.fields_of(value)) and not structs.contains_itself(value)


def _stored_fields(_: object) -> dict[object, object]:
    """Makes the dict in which a load notes the first stored value of each field of a struct."""
    return {}


def _are_alike(first: object, second: object) -> bool:
    try:
        return first is second or bool(first == second)
    except ValueError:  # it holds NumPy arrays
        return False


def _goes_by_hint(field: object, saved: object, hint: object) -> bool:
    """Whether a field's types must come from its annotation, as when it is None or empty."""
    is_whole = saved is not ABSENT and type(saved) is not trees.Group
    if not (is_whole and retyping.names_types(hint)) or retyping.is_typed(field):
        return False
    return not trees.holds(field, table.is_loaded_in_place)


table.register(StructHandler(), object)
