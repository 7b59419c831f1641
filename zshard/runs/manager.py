"""A folder of checkpoints, one for each training step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from zshard.engine.progress import Progress
from zshard.errors import (
    CorruptCheckpointError,
    StorageError,
    UnsupportedValueError,
    listing,
    nearest,
    warn,
)
from zshard.loading.load import Keywords as LoadKeywords
from zshard.loading.load import load_sharded
from zshard.loading.peers import Peers, peers_in
from zshard.runs.best import best_step
from zshard.runs.damage import Damage
from zshard.runs.fallback import load_sound
from zshard.runs.folder import RunFolder
from zshard.runs.latest import load_agreed, load_latest
from zshard.runs.policy import Policy
from zshard.runs.removal import clear_if_damaged, delete_step
from zshard.runs.retention import Retention
from zshard.runs.schedule import Schedule, checked_step
from zshard.runs.stats import RunStats
from zshard.runs.stats_reading import run_stats
from zshard.saving.report import SaveReport
from zshard.saving.request import BaseChoice, Keywords, SaveRequest
from zshard.saving.save import save_sharded, save_sharded_async
from zshard.saving.saver import saver
from zshard.storage.locate import Location, StorageOptions, locate
from zshard.tree.selection import Select

if TYPE_CHECKING:
    from distributed import Client


class CheckpointManager:
    """Saves steps to `path/<step>`, finds the latest and the best, and deletes old ones.

    Every rank makes its own manager and calls `save` on it. An old step is deleted only after a
    new one has committed, and files that zshard did not write are never deleted.

    Args:
        path: The run's folder, or a URL.
        keep_last: How many steps to keep, up to the one just saved. By default, all.
        keep_every: With `keep_last` or `keep_best`, also keep the multiples of this.
        keep_best: Also keep this many steps with the best `metric`. Without `keep_last`, only
            the step just saved stays beside them.
        metric: The name in a save's `metrics` that ranks steps, for `keep_best` and `best`.
        mode: `"min"` if a lower `metric` is better, or `"max"`.
        incremental: Give each save the latest step as its `base`.
        every: For `due`: the steps that are multiples of this.
        every_seconds: For `due`: a step once this long has passed since the last save.
        signals: For `due`: a step soon after one of these has reached any rank.
        storage_options: Settings and credentials for an object store.
    """

    def __init__(
        self,
        path: Location,
        *,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: int | None = None,
        metric: str | None = None,
        mode: str = "min",
        incremental: bool = False,
        every: int | None = None,
        every_seconds: float | timedelta | None = None,
        signals: Iterable[int] | int = (),
        storage_options: StorageOptions = None,
    ) -> None:
        self._policy = Policy(keep_last, keep_every, keep_best, metric, mode)
        if incremental not in (True, False):
            raise UnsupportedValueError(f"incremental= takes True or False, not {incremental!r}")
        self._incremental = incremental
        self._run = RunFolder(locate(path, storage_options))
        self._storage_options = storage_options
        self._damage = Damage(self._run)
        self._retention = Retention(self._run, self._policy, self._damage)
        # Last, so that a manager which is refused has installed no signal handler.
        self._schedule = Schedule(self._run.store.url, every, every_seconds, signals)

    def __repr__(self) -> str:
        policy = self._policy
        keep = f"keep_last={policy.keep_last}, keep_every={policy.keep_every}"
        if policy.metric is not None:
            keep += (
                f", keep_best={policy.keep_best}, metric={policy.metric!r}, mode={policy.mode!r}"
            )
        return f"CheckpointManager({self._run.store.where()}, {keep})"

    def path(self, step: int) -> str:
        """Where a step is, or would be, saved."""
        return self._run.path(checked_step(step))

    def steps(self) -> list[int]:
        """The committed steps, in order."""
        return self._run.steps()

    def latest(self) -> int | None:
        """The highest committed step, or None."""
        step = self._run.latest()
        return None if step is None else step.number

    def best(self) -> int | None:
        """The committed step with the best `metric`, or None. NaN is never best."""
        if self._policy.metric is None:
            raise UnsupportedValueError("best() needs a manager with metric=, to rank steps by")
        return best_step(self._run, self._policy, self._damage)

    def due(self, step: int) -> bool:
        """Whether to save this step. Every rank asks at every step, and all get the same answer."""
        return self._schedule.due(step)

    @property
    def preempted(self) -> bool:
        """True on every rank from the step that one of `signals` made due."""
        return self._schedule.preempted

    def save(
        self,
        step: int,
        state: object,
        *,
        metrics: Mapping[str, Any] | None = None,
        **options: object,
    ) -> SaveReport:
        """Save a step as `save_sharded` does, with its options, and then delete old steps.

        `metrics` are numbers or one-element tensors by name, and the first rank's are stored.
        A step that exists needs `overwrite=True`, unless it is damaged.
        """
        keywords = self._keywords("save", save_sharded, options)
        return saver.save(self._request(step, state, metrics, keywords))

    def save_async(
        self,
        step: int,
        state: object,
        *,
        metrics: Mapping[str, Any] | None = None,
        **options: object,
    ) -> Future[SaveReport]:
        """Like `save`, but in the background, as `save_sharded_async`."""
        keywords = self._keywords("save", save_sharded_async, options)
        future = saver.save_async(self._request(step, state, metrics, keywords))
        # Even if the manager is dropped, a repeated signal must not end this save.
        held = [self._schedule]
        future.add_done_callback(lambda _: held.clear())
        return future

    def wait(self) -> None:
        """Wait for the background save, and raise its failure if nobody has seen it."""
        saver.wait()

    def load(
        self, state: Any = None, *, step: int | None = None, fallback: bool = False, **options: Any
    ) -> Any:
        """Load a step, by default the latest, as `load_sharded` does, with its options.

        With `fallback=True`, check the step first, and if it is damaged, warn and go on to the
        next older one. That is a collective load: every rank calls it, and all get the same step.
        If none is sound, it raises `CorruptCheckpointError`, and the state is unchanged.
        """
        try:
            return self._load(state, step, fallback, options)
        except CorruptCheckpointError:
            if not fallback:  # so that retention keeps a sound step in its stead
                with suppress(StorageError):
                    tried = self._run.latest() if step is None else self._run.committed(int(step))
                    self._damage.note(tried, agreed=False)
            raise

    def delete(self, step: int) -> None:
        """Delete a step, sound or damaged, once any background save has ended.

        One rank may call it, or all. A step that is not there is no error.
        """
        step = checked_step(step)
        self._run.store.require_writable()
        saver.settle()
        self._retention.forget(step)
        delete_step(self._run, step)

    def stats(
        self, select: Select = None, client: Client | None = None, *, progress: Progress = None
    ) -> RunStats:
        """`Checkpoint.stats` for every step, once any background save has ended.

        A step that is deleted meanwhile is left out. So is a damaged one, with a warning.
        """
        saver.settle()
        found = run_stats(self._run, select, client, progress)
        for step, error in found._damaged.items():
            warn(f"step {step} is damaged, and is left out of the statistics: {error}")
        return found

    def _load(
        self, state: object, step: int | None, fallback: bool, options: dict[str, Any]
    ) -> object:
        if fallback or options.get("collective"):
            peers = peers_in(options.get("group"), collective=True)
            return peers.run(partial(self._load_among, peers, state, step, fallback, options))
        keywords = self._keywords("load", load_sharded, options)
        saver.settle()
        if step is None:
            return load_latest(self._run, state, keywords)
        return load_sharded(self._run.source(checked_step(step)), state, **keywords)

    def _load_among(
        self,
        peers: Peers,
        state: object,
        step: int | None,
        fallback: bool,
        options: dict[str, object],
    ) -> object:
        keywords = self._keywords("load", load_sharded, options)
        del keywords["collective"]
        given = LoadKeywords(**keywords)
        if fallback not in (True, False):
            raise UnsupportedValueError(f"fallback= takes True or False, not {fallback!r}")
        saver.settle()
        if step is not None:
            step = checked_step(step)
        if fallback:
            return load_sound(self._run, self._damage, peers, state, step, given)
        return load_agreed(self._run, peers, state, step, given)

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

    def _request(
        self, step: int, state: object, metrics: object, keywords: dict[str, object]
    ) -> SaveRequest:
        self._schedule.saving(step)
        # A failed save's traceback keeps these callbacks. They must not keep the signal handlers.
        run, damage, retention = self._run, self._damage, self._retention
        base = BaseChoice(run.store, partial(_base, run, damage))
        return SaveRequest(
            run.path(step),
            state,
            Keywords.among(keywords),
            check=partial(checked_step, step),  # so that a bad step fails on every rank
            before_writing=lambda: clear_if_damaged(
                run, damage, int(step), overwrite=bool(keywords["overwrite"])
            ),
            after_commit=lambda: retention.tidy(int(step)),
            metrics=metrics,
            default_base=base if self._incremental else None,
        )


def _base(run: RunFolder, damage: Damage) -> str | None:
    step = run.latest()
    while step is not None and damage.is_known(step.number):
        step = run.before(step.number)
    return None if step is None else str(step.number)
