"""What a handler may ask of the save or the load that calls it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Protocol, TypeVar, cast

from zshard.engine.array import Array
from zshard.formats.contents import RankValues
from zshard.formats.roles import Roles
from zshard.handlers.finish import Finish
from zshard.handlers.problems import Problems
from zshard.handlers.resizing import Resizing
from zshard.handlers.shards import LocalShards
from zshard.tree import structs, trees
from zshard.tree.selection import Selection
from zshard.tree.trees import Path

if TYPE_CHECKING:
    import torch

_Value = TypeVar("_Value")
_Adapter = TypeVar("_Adapter")


class StateIndex:
    """Lets one leaf find the others, as an optimizer must to name its parameters."""

    def __init__(self, state: object, stored: object = None) -> None:
        self.stored = stored  # in a load, the whole stored tree
        self.undo = ExitStack()  # undoes what binding had to change, if the load is refused
        self._trees: list[tuple[Path, object]] = [((), state)]
        self._adapters: dict[Hashable, tuple[object, object]] = {}
        self._made_once: dict[Hashable, object] = {}

    def include(self, path: Path, state_dict: object) -> object:
        """Add an object's state dict to what `leaves` walks, and return it."""
        self._trees.append((path, state_dict))
        return state_dict

    def leaves(self) -> Iterator[tuple[Path, object]]:
        found = [pair for path, tree in self._trees for pair in trees.leaves(tree, path)]
        yield from found
        for path, leaf in found:
            if structs.is_struct(leaf):
                yield from structs.leaves_inside(leaf, path)

    def adapter(self, make: Callable[[_Value], _Adapter], value: _Value) -> _Adapter:
        """`make(value)`, computed once in a save or a load."""
        if (key := (make, id(value))) not in self._adapters:
            self._adapters[key] = value, make(value)  # keeping the value keeps its id unique
        _, adapter = self._adapters[key]
        return cast(_Adapter, adapter)

    def once(self, make: Callable[[], _Value]) -> _Value:
        """`make()`, computed once in a save or a load, for what a handler must remember."""
        if make not in self._made_once:
            self._made_once[make] = make()
        return cast(_Value, self._made_once[make])


class SaveContext(Protocol):
    index: StateIndex
    world_size: int

    def expand(self, node: object, path: Path) -> object:
        """Have the node's own handler expand it."""

    def may_select(self, path: Path) -> bool:
        """False if select= is sure to leave out all that is under the path."""

    def are_same(self, first: object, second: object, path: Path) -> bool:
        """Whether two nodes would be stored alike."""

    def trust_copies(self, tensor_ids: Iterable[int]) -> None:
        """Declare these tensors equal on every rank, so that their copies are not compared."""

    def wait_for_ranks(self) -> None:
        """Wait until every rank has entered this save, or raise."""


class PendingReads(Protocol):
    """The reads that will run once the whole state is bound."""

    device: torch.device | None  # where new tensors go

    def fill(
        self, name: str, array: Array, target: object, shards: LocalShards | None = None
    ) -> str | None:
        """Plan to fill what a target has in common with the array, or return why it cannot be."""

    def note_new(self, shards: LocalShards) -> None:
        """Say that this load has allocated a tensor, which nothing has touched yet."""

    def targets(self) -> list[object]:
        """What is still to be filled."""

    def run_early(self) -> list[str]:
        """Run and forget the reads planned so far. If tied targets conflict, only report that."""

    def branch(self) -> PendingReads:
        """New reads that run separately. Their tied targets are still checked against these."""

    def note_filled(self, name: str, array: Array, target: object) -> list[str]:
        """Note that a hook fills a parameter from the array. Returns conflicts with tied names."""


class LoadContext(Protocol):
    index: StateIndex
    world_size: int
    saved_world_size: int
    saved_rank: int | None  # this rank, if the save had the same number of ranks
    selection: Selection
    resizing: Resizing
    strict: bool
    roles: Roles
    problems: Problems
    reads: PendingReads
    text_keys: bool  # the checkpoint went through DCP, which turns dict keys into strings
    inside_object: bool  # what is being bound came from an object's state_dict()
    has_objects: bool  # something bound so far is restored only after the reads
    found: int  # how many stored leaves have a target

    def bind(self, target: object, stored: object, path: Path, *, loose: bool = False) -> Finish:
        """Have the target's own handler bind it. `stored` may be ABSENT or RankValues."""

    def for_this_rank(self, stored: RankValues, path: Path, *, learned: bool = False) -> object:
        """This rank's value, or else another rank's, which is a misfit if it is `learned`."""

    def take(self, stored: object, path: Path) -> object:
        """A stored subtree that a target takes whole, with this rank's per-rank values."""

    def fresh(self, stored: object, path: Path) -> object:
        """As `take`, with a new tensor for each array. The reads will fill them."""

    def misfit(self, path: Path, stored: object, wanted: str) -> None:
        """Report that the target needs `wanted`, such as "a dict", and something else is stored."""

    def before_reads(self, step: Callable[[], None], *, doubtful: bool) -> None:
        """Run a step before the reads, once all else fits.

        The step may change the state, and add reads and problems. Steps run in the state's order,
        and an object is restored only after the reads. So a step that follows an object is skipped
        here, and left to its `Finish`. It still runs here if it, or a later step, is `doubtful`:
        likely to find a problem.
        """

    def watch_meta_tensors(self, names: Callable[[], Iterable[str]]) -> None:
        """After the load, `names` says which tensors still have no memory, for a warning."""


@contextmanager
def inside_object(context: LoadContext) -> Iterator[None]:
    """What is bound within this will be given to an object's `load_state_dict`."""
    was_inside, context.inside_object = context.inside_object, True
    try:
        yield
    finally:
        context.inside_object, context.has_objects = was_inside, True
