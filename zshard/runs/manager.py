"""A folder of checkpoints, one for each training step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

from zshard.errors import (
    CheckpointNotFoundError,
    UnsupportedValueError,
    ZshardError,
    listing,
    nearest,
    warn,
)
from zshard.formats.native.ownership import CHECKPOINT
from zshard.geometry.sharding import is_count
from zshard.loading.load import load_sharded
from zshard.saving.request import Keywords, SaveRequest
from zshard.saving.save import save_sharded, save_sharded_async
from zshard.saving.saver import saver
from zshard.spec import keys, limits
from zshard.spec.manifest import Manifest, is_bare_zarr
from zshard.storage.commit.janitor import Janitor
from zshard.storage.locate import Location, StorageOptions, locate


class CheckpointManager:
    """Saves steps to `path/<step>`, finds the latest, and deletes old ones.

    Every rank makes its own manager and calls `save` on it. An old step is deleted only after a
    new one has committed, and files that zshard did not write are never deleted.

    Args:
        path: The run's folder, or a URL.
        keep_last: How many steps to keep, up to the one just saved. By default, all.
        keep_every: With `keep_last`, also keep every step that is a multiple of this.
        storage_options: Settings and credentials for an object store.
    """

    def __init__(
        self,
        path: Location,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        for name, value in (("keep_last", keep_last), ("keep_every", keep_every)):
            if value is not None and not is_count(value, 1):
                raise UnsupportedValueError(f"{name}= takes a whole number from 1, not {value!r}")
        if keep_every is not None and keep_last is None:
            raise UnsupportedValueError(
                "keep_every= needs keep_last=, since without it every step is kept"
            )
        self._store = locate(path, storage_options)
        self._storage_options = storage_options
        self._keep_last, self._keep_every = keep_last, keep_every
        self._committed: set[int] = set()  # so that tidying reads no old manifest twice
        self._janitor = Janitor(self._store, CHECKPOINT)

    def __repr__(self) -> str:
        keep = f"keep_last={self._keep_last}, keep_every={self._keep_every}"
        return f"CheckpointManager({self._store.where()}, {keep})"

    def path(self, step: int) -> str:
        """Where a step is, or would be, saved."""
        if not is_count(step):
            raise UnsupportedValueError(f"a step is a whole number from 0, not {step!r}")
        return f"{self._store.url}/{int(step)}"

    def steps(self) -> list[int]:
        """The committed steps, in order."""
        return list(filter(self._is_committed, self._folders()))

    def latest(self) -> int | None:
        """The highest committed step, or None."""
        return next(filter(self._is_committed, reversed(self._folders())), None)

    def save(self, step: int, state: object, **options: object) -> None:
        """Save a step as `save_sharded` does, with its options, and then delete old steps."""
        saver.save(self._request(step, state, self._keywords("save", save_sharded, options)))

    def save_async(self, step: int, state: object, **options: object) -> Future[None]:
        """Like `save`, but in the background, as `save_sharded_async`."""
        keywords = self._keywords("save", save_sharded_async, options)
        return saver.save_async(self._request(step, state, keywords))

    def wait(self) -> None:
        """Wait for the background save, and raise its failure if nobody has seen it."""
        saver.wait()

    def load(self, state: Any = None, *, step: int | None = None, **options: Any) -> Any:
        """Load a step, by default the latest, as `load_sharded` does, with its options."""
        keywords = self._keywords("load", load_sharded, options)
        saver.settle()
        if step is None and (step := self.latest()) is None:
            raise CheckpointNotFoundError(
                f"no step has been saved in {self._store.where()}; check latest() before loading"
            )
        return load_sharded(self.path(step), state, **keywords)

    def _keywords(
        self, verb: str, function: Callable[..., object], options: dict[str, object]
    ) -> dict[str, Any]:
        defaults = function.__kwdefaults__ or {}
        known = defaults.keys() - {"storage_options"}
        if unknown := options.keys() - known:
            raise UnsupportedValueError(
                f"{verb} takes no option {listing(unknown)}{nearest(min(unknown), known)}"
                + "; give storage_options= to the manager itself" * ("storage_options" in unknown)
            )
        return defaults | options | {"storage_options": self._storage_options}

    def _request(self, step: int, state: object, keywords: dict[str, object]) -> SaveRequest:
        return SaveRequest(
            f"{self._store.url}/{step}",
            state,
            Keywords.among(keywords),
            check=partial(self.path, step),  # so that a bad step fails on every rank
            after_commit=lambda: self._tidy(int(step)),
        )

    def _folders(self) -> list[int]:
        names = (name for name in self._store.commits.child_names() if name.isdecimal())
        return sorted(int(name) for name in names if name == str(int(name)))

    def _root(self, step: int) -> bytes | None:
        for store in self._store.child(str(step)).commits.places_to_read():
            root = store.get(keys.METADATA, limits.DOCUMENT_BYTES)
            if root is not None and not is_bare_zarr(root):
                return root
        return None

    def _is_committed(self, step: int) -> bool:
        return self._root(step) is not None

    def _opens(self, step: int) -> bool:
        """A step with a damaged manifest must not take the place of a sound one."""
        with _only_warning(f"step {step} does not count among those to keep"):
            root = self._root(step)
            return root is not None and bool(Manifest.decode(root, self._store.where(str(step))))
        return False

    def _tidy(self, saved: int) -> None:
        """Runs on rank 0. The step is already committed, so a failure here is only a warning."""
        with _only_warning(f"step {saved} is saved, but cleaning up after it failed"):
            folders = self._folders()
            known = self._committed & set(folders) | {saved}
            self._committed = known | set(filter(self._is_committed, set(folders) - known))
            steps = sorted(self._committed, reverse=True)
            if later := [step for step in reversed(steps) if step > saved]:
                warn(
                    f"saved step {saved}, but later steps exist: {listing(later)}. They are kept, "
                    f"and latest() gives {later[-1]}; delete them if the run was rolled back"
                )
            if self._keep_last is not None:
                self._retain([step for step in steps if step < saved], self._keep_last - 1)
            self._janitor.visit([self._store.child(str(s)) for s in folders if s not in steps])

    def _retain(self, newest_first: list[int], wanted: int) -> None:
        for step in newest_first:
            if wanted:
                wanted -= self._opens(step)
            elif not (self._keep_every and step % self._keep_every == 0):
                self._committed.remove(step)
                self._delete(step)

    def _delete(self, step: int) -> None:
        target = self._store.child(str(step))
        if target.url != self.path(step):
            return  # a link to a checkpoint that lives elsewhere is not this run's to delete
        with _only_warning(f"could not delete step {step}"):
            if kept := target.commits.delete(CHECKPOINT):
                warn(
                    f"deleted step {step}, but left files that zshard did not write: "
                    f"{listing(kept)}"
                )


@contextmanager
def _only_warning(what: str) -> Iterator[None]:
    try:
        yield
    except ZshardError as error:
        warn(f"{what}: {error}")
