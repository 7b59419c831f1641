"""Arrays that are made of other arrays. No data moves until a box of one is read."""

from zshard.engine.views.elementwise import converted
from zshard.engine.views.rearranged import concatenated, named, narrowed, stacked, transposed
from zshard.engine.views.reshaping import reshaped
from zshard.engine.views.shards import ShardedTree, ShardView

__all__ = [
    "ShardView",
    "ShardedTree",
    "concatenated",
    "converted",
    "named",
    "narrowed",
    "reshaped",
    "stacked",
    "transposed",
]
