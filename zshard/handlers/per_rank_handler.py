"""Values of which each rank has its own."""

from zshard.errors import UnsupportedValueError
from zshard.formats.contents import RankValues, for_rank
from zshard.handlers import table
from zshard.handlers.base import Handler
from zshard.handlers.context import LoadContext, SaveContext
from zshard.handlers.finish import Finish
from zshard.handlers.markers import PerRank, PerRankTree
from zshard.handlers.reads import read_now
from zshard.handlers.value_handler import PlainValueHandler
from zshard.tree.trees import Path, name_of


class PerRankHandler(Handler[PerRank]):
    sees_all_ranks = True

    def expand(self, value: PerRank, path: Path, context: SaveContext) -> object:
        return PerRankTree(context.expand(value.value, path))

    def outline(self, value: PerRank) -> object:
        inner = table.handler_for(value.value).outline(value.value)
        return value.value if inner is None else inner

    def bind(
        self, target: PerRank, stored: object, path: Path, context: LoadContext, loose: bool
    ) -> Finish:
        if isinstance(stored, RankValues):
            saved = stored
        else:
            ranks = range(context.saved_world_size)
            saved = RankValues([ranks], lambda rank: for_rank(stored, rank))
        context.found += 1
        loaded = None
        if context.saved_rank in saved:
            own = context.for_this_rank(saved, path) if saved is stored else stored
            loaded = context.bind(target.value, own, path, loose=True)
        else:
            context.problems.not_restored.append(name_of(path))

        def finish() -> PerRank:
            if loaded is not None:
                target.value = loaded()
            target.restored, target.saved = loaded is not None, saved.map(read_now)
            return target

        return finish


class RankValuesHandler(PlainValueHandler):
    """What an opened checkpoint shows for a value that was saved for each rank."""

    def expand(self, value: object, path: Path, context: SaveContext) -> object:
        raise UnsupportedValueError(
            f"{name_of(path)!r} has a value for each rank of an earlier save; choose one by "
            "its rank, or copy the checkpoint with reshard"
        )


table.register(PerRankHandler(), PerRank)
table.register(RankValuesHandler(), RankValues)
