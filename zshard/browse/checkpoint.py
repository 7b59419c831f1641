"""zshard.open."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from zshard.browse.assigning import assign
from zshard.browse.display import Display, Shown
from zshard.browse.lazy import LazyArray
from zshard.browse.overview import checkpoint_overview
from zshard.browse.plan import Plan
from zshard.browse.stats import Stats, stats
from zshard.browse.verify import VerifyReport, verify
from zshard.engine.array import Array, arrays_in, located_arrays
from zshard.engine.progress import Progress
from zshard.errors import UnknownNameError, UnsupportedValueError, nearest
from zshard.formats.contents import Contents, RankValues
from zshard.formats.dequantize import dequantize
from zshard.formats.detect import open_contents
from zshard.geometry.sharding import Sharding
from zshard.handlers.optional import revive
from zshard.spec.dtypes import float_option
from zshard.storage.locate import Location, StorageOptions, locate
from zshard.tree import trees
from zshard.tree.selection import Rename, Select, Selection
from zshard.tree.trees import Tree

if TYPE_CHECKING:
    import zarr
    from distributed import Client


def open(path: Location, *, storage_options: StorageOptions = None) -> Checkpoint:
    """Open a checkpoint in any format that `load_sharded` reads, reading only its metadata.

    `path` is local, or an `s3://`, `gs://`, `az://`, `hf://` or `https://` URL. Opening needs no
    process group, and no torch.
    """
    return Checkpoint(open_contents(locate(path, storage_options)))


class Checkpoint(Shown, Mapping[str, LazyArray]):
    """An opened checkpoint: a mapping from each tensor's name to a lazy array."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._arrays = arrays_in(contents.tree)

    def __getitem__(self, name: str) -> LazyArray:
        if name not in self._arrays:
            below = f"{name}/"
            leaves = (trees.name_of(path) for path, _ in trees.leaves(self._contents.tree))
            if any(f"{leaf}/".startswith(below) or below.startswith(f"{leaf}/") for leaf in leaves):
                raise UnknownNameError(f"{name!r} is not one stored tensor; look for it in .tree")
            raise UnknownNameError(f"no tensor is named {name!r}{nearest(str(name), self._arrays)}")
        return LazyArray(name, self._arrays[name])

    def __contains__(self, name: object) -> bool:
        return name in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __eq__(self, other: object) -> bool:
        return self is other  # `diff` compares contents

    __hash__ = object.__hash__

    def _ipython_key_completions_(self) -> list[str]:
        return list(self._arrays)

    @property
    def path(self) -> str:
        """Its absolute path or URL, or that of the checkpoint that it was derived from."""
        return self._contents.store.url

    @property
    def world_size(self) -> int:
        """The number of ranks that saved it, or 1 if the format does not say."""
        return self._contents.world_size

    @property
    def nbytes(self) -> int:
        """The size of its tensors in memory, tied ones counted once."""
        return sum(array.nbytes for array in set(self._arrays.values()))

    @cached_property
    def stored_bytes(self) -> int:
        """What its own files take at `path`, those that it shares with other checkpoints included.

        In another format, that is its file, or all in its folder but hidden ones such as git's.
        """
        return self._contents.stored_bytes()

    @property
    def layout(self) -> str | None:
        """`"plain"` or `"packed"`, as stored at `path`. None in another format."""
        return self._contents.layout

    @property
    def compression(self) -> str | None:
        """`"lz4"`, `"zstd"` or None, as stored at `path`. None in another format."""
        return self._contents.compression

    @cached_property
    def attrs(self) -> dict[Any, Any]:
        """What the save was given as `attrs`."""
        return dict(revive(self._contents.attrs))

    @cached_property
    def tree(self) -> Any:
        """The saved tree with lazy arrays. A per-rank value is a mapping from rank to value."""
        return _lazy_tree(self._contents.view(Selection()), ())

    @property
    def files(self) -> Mapping[str, bytes]:
        """The files beside its tensors, such as `config.json`, each read when it is asked for."""
        return self._contents.files

    def assign(self, changes: Mapping[str, object]) -> Checkpoint:
        """A new checkpoint with these names added or replaced, or dropped where the value is None.

        A value is a lazy array or a view, a NumPy, Dask or torch array, a plain value, or a tree of
        those. Nothing is read or written until a verb takes the result in place of a path.
        """
        return Checkpoint(assign(self._contents, changes))

    def dequantize(self, dtype: object = "bfloat16") -> Checkpoint:
        """A new checkpoint in which FP8 and MXFP4 weights are views of their values, as `dtype`.

        Their scales are dropped, and so is the config's `quantization_config`. Other tensors stay
        as they are. Any other kind of quantization is refused by name.
        """
        if (wanted := float_option(dtype)) is None or wanted.is_float8:
            raise UnsupportedValueError("dequantize takes a float dtype of 16 bits or more")
        return Checkpoint(dequantize(self._contents, wanted))

    def plan(
        self,
        sharding: Sharding,
        *,
        rank: int | None = None,
        select: Select = None,
        rename: Rename = None,
    ) -> Plan:
        """What a load onto `sharding` would read, for one rank or for all."""
        return Plan(self._contents.view(Selection(select, rename)), sharding, rank, self.world_size)

    def verify(self, *, client: Client | None = None, progress: Progress = None) -> VerifyReport:
        """Read everything against its checksums, and report all the damage, not just the first."""
        return verify(self._contents, client, progress)

    def stats(
        self, select: Select = None, client: Client | None = None, *, progress: Progress = None
    ) -> Stats:
        """Each tensor's `min`, `max`, `mean`, `std`, `norm`, `zeros` and `nonfinite`, by name.

        It reads the selected tensors once, in bounded memory, on threads or on `client`'s workers.
        """
        return stats(self._contents, select, client, progress)

    def to_zarr(self, *, select: Select = None) -> zarr.Group:
        """The arrays as a read-only Zarr group, in either layout."""
        from zshard.browse.zarr_view import to_group

        return to_group(located_arrays(self._contents.view(Selection(select))))

    def _display(self, folded: bool = True) -> Display:
        return checkpoint_overview(self._contents, folded)


Source: TypeAlias = Location | Checkpoint


def contents_of(source: Source, storage_options: StorageOptions) -> Contents:
    """What a verb reads. An opened checkpoint keeps the options that it was opened with."""
    if isinstance(source, Checkpoint):
        return source._contents
    return open_contents(locate(source, storage_options))


def _lazy_tree(tree: Tree, base: trees.Path) -> Tree:
    names = {path: name for name, (path, _) in located_arrays(tree).items()}

    def lazy(path: trees.Path, leaf: object) -> object:
        if isinstance(leaf, Array):
            return LazyArray(trees.name_of((*base, *path)) if base else names[path], leaf)
        if type(leaf) is RankValues:
            return leaf.map(lambda value: _lazy_tree(value, path))
        return leaf

    return revive(trees.map_leaves(lazy, tree))
