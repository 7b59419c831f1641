"""The files that go in an export beside its weights: those given, the source's, and the user's."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import partial

from zshard.errors import MismatchError, listing, warn
from zshard.formats.contents import Contents
from zshard.formats.given_files import FileReader
from zshard.formats.hub.folder import is_side_file, other_tensor_files
from zshard.formats.hub.model_config import CONFIG, contradicts, with_dtype
from zshard.formats.hub.weight_files import Model, WeightFile, may_be_needed
from zshard.formats.side_files import SideFiles, carry, names_to_carry, read_file
from zshard.jobs.export_index import export_kind
from zshard.storage.commit.ownership import foreign_files, in_the_way, owner_of
from zshard.storage.locate import StorageOptions
from zshard.storage.store import Store

# What trainers leave in a folder. Optimizers and the like have the extensions of weights.
_TRAINING = re.compile(
    r"(checkpoint-\d+|global_step\d+|runs)/.*|zarr\.json|latest"
    r"|(.*/)?(trainer_state\.json|zero_to_fp32\.py|random_states_\d+\.pkl|.*\.tfevents\..*)"
)


def _belongs(name: str) -> bool:
    """Whether a file that nobody asked for by name goes with an exported model."""
    return is_side_file(name) and not _TRAINING.fullmatch(name)


class ExportFiles:
    """A file of `files=` comes before the source's of that name, and so does one of the user's."""

    def __init__(
        self,
        files: object,
        source: Contents,
        stores: list[tuple[Store, StorageOptions]],
        overwrite: bool,
    ) -> None:
        """`stores` starts with the export's own."""
        self._source, self._target = source.files, stores[0][0]
        unwanted = set()
        if isinstance(files, Mapping):
            unwanted = {name for name, content in files.items() if content is None}
            files = {name: files[name] for name in files if name not in unwanted}
        self.given = FileReader(stores, _belongs, partial(_in_source, source)).read(files)
        self._carried = [name for name in filter(_belongs, self._source) if name not in unwanted]
        self._users = SideFiles(self._target, self._added_later() if overwrite else ())
        self._restated: dict[str, bytes] = {}
        settled = {*self.given, *self._carried, *self._users, *unwanted}
        tensors = [*filter(may_be_needed, self._source), *other_tensor_files(source)]
        if left_out := [name for name in tensors if name not in settled]:
            warn(
                f"the export leaves out the source's {listing(left_out)}; name in files= any that "
                "the model needs"
            )

    def _added_later(self) -> Iterator[str]:
        kind = export_kind(self._target, self.given)
        if self._target.is_folder and (owns := owner_of(self._target, kind)):
            yield from foreign_files(self._target, kind, owns)

    def get(self, name: str) -> bytes | None:
        """What the folder will hold under this name."""
        source = self._source if name in self._carried else {}
        places = (self._restated, self.given, self._users, source)
        return next((files[name] for files in places if name in files), None)

    def leave_out(self, name: str) -> bool:
        """Do not carry this file of the source. Returns whether it would have come."""
        before, self._carried = self._carried, [each for each in self._carried if each != name]
        return name in before and name not in self.given

    def carries_other_dtype(self, dtype: str) -> bool:
        return CONFIG not in self.given and contradicts(self.get(CONFIG), dtype)

    def state_dtype(self, dtype: str) -> None:
        if (config := self.get(CONFIG)) is None:
            return
        restated = with_dtype(config, dtype)
        if CONFIG in self.given or CONFIG not in self._users:
            self._restated[CONFIG] = restated
        elif restated != config:
            warn(
                f"{self._target.where(CONFIG)} is kept as you left it, and does not say that the "
                f"weights are now {dtype}; change its dtype, or delete it and export again"
            )

    def names(self, model: Model) -> list[str]:
        """The files to write beside this model's weights."""

        def is_the_models(name: str) -> bool:
            return (file := WeightFile.parse(name)) is not None and file.model == model

        for name in filter(is_the_models, self.given):
            raise MismatchError(f"files= would put a second {name!r} in the export")
        # Weights that were put here under the model's name would be loaded in place of the new.
        rivals = [name for name in self._users if is_the_models(name)]
        rivals += [n for n in self.given if n in self._users and self._users[n] != self.get(n)]
        if rivals:
            raise in_the_way(self._target, rivals)
        names = names_to_carry(list(dict.fromkeys([*self.given, *self._carried])))
        both = [name for name in names if name in self._users and name not in self.given]
        if ours := [name for name, data in carry(self._source, both) if data != self._users[name]]:
            warn(
                f"{self._target.where()} keeps your {listing(ours)} in place of the source's; for "
                "the source's, delete yours and export again"
            )
        return [name for name in names if name not in self._users]

    def read(self, names: list[str]) -> Iterator[tuple[str, bytes]]:
        own = self.given | self._restated
        yield from ((name, own[name]) for name in names if name in own)
        yield from carry(self._source, (name for name in names if name not in own))


def _in_source(source: Contents, name: str) -> bytes | None:
    if name in source.files:
        return source.files[name]
    return read_file(source.store, name) if name and source.store.has(name) else None
