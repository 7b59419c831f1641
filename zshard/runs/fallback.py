"""Loading the newest step that is sound for all ranks.

A step is checked before the state is touched. Loading first and falling back on an error would be
cheaper, but an older step cannot be relied on to overwrite all that a damaged one has left behind,
and load hooks would run twice.
"""

from __future__ import annotations

import time
from functools import partial
from typing import NamedTuple

from zshard.browse.checkpoint import Checkpoint
from zshard.engine.progress import check_progress
from zshard.errors import CheckpointNotFoundError, CorruptCheckpointError, warn
from zshard.formats.contents import Contents
from zshard.formats.detect import open_contents
from zshard.handlers.problems import cut_short
from zshard.loading.load import Keywords, load_among
from zshard.loading.peers import Peers
from zshard.runs.damage import Damage
from zshard.runs.folder import RunFolder, Step
from zshard.runs.latest import PATIENCE_SECONDS, no_steps
from zshard.runs.soundness import Finding, find_damage, has_lost_manifest

_SHOWN = 5


class _Offer(NamedTuple):
    step: int  # the next to check
    damaged: list[int]  # the newer steps, which are damaged
    reasons: str


class _Search:
    """The first rank's search for a sound step, from the newest down."""

    def __init__(self, run: RunFolder, highest: int | None) -> None:
        self._run, self._highest = run, highest
        self._deadline = time.monotonic() + PATIENCE_SECONDS
        self._offered: Step | None = None
        self._reasons: dict[int, str] = {}

    def offer(self, finding: str) -> _Offer:
        """The next step to check. `finding` is what was wrong with the last one."""
        run, last = self._run, self._offered
        if last is not None and run.committed(last.number) == last:
            self._reasons[last.number] = finding
            step = run.before(last.number)
        elif last is not None and time.monotonic() > self._deadline:
            raise CorruptCheckpointError(
                f"the steps of {run.store.where()} go faster than they can be read; raise keep_last"
            )
        else:  # at first, and after a trainer elsewhere has deleted or replaced the last offer
            self._reasons = {}
            step = run.latest() if self._highest is None else run.before(self._highest + 1)
        self._note_lost_manifests(-1 if step is None else step.number)
        if self._highest not in (None, step and step.number, *self._reasons):
            raise CheckpointNotFoundError(f"{run.store.where()} has no step {self._highest}")
        if step is None:
            raise self._none_is_sound() if self._reasons else no_steps(run)
        self._offered = step
        return _Offer(step.number, list(self._reasons), self._in_words())

    def _note_lost_manifests(self, floor: int) -> None:
        numbers = [n for n in reversed(self._run.numbers()) if n > floor and n not in self._reasons]
        if self._highest is not None:
            numbers = [n for n in numbers if n <= self._highest]
        for number in numbers[: self._run.few]:
            if has_lost_manifest(store := self._run.child(number)):
                self._reasons[number] = f"{store.where()} has lost its manifest"

    def _in_words(self) -> str:
        lines = [f"step {n}: {self._reasons[n]}" for n in sorted(self._reasons, reverse=True)]
        return "".join(f"\n  {line}" for line in cut_short(lines, _SHOWN))

    def _none_is_sound(self) -> CorruptCheckpointError:
        which = "" if self._highest is None else f" up to {self._highest}"
        return CorruptCheckpointError(
            f"every step of {self._run.store.where()}{which} is damaged, so the state is "
            f"unchanged. 'zshard salvage' writes what is left of one.{self._in_words()}"
        )


def load_sound(
    run: RunFolder, damage: Damage, peers: Peers, state: object, step: int | None, given: Keywords
) -> object:
    """Load the newest sound step, up to `step` if there is one. Inside `peers.run`."""
    check_progress(given.progress)
    peers.require_same_step(step, fallback=True)
    # Ranks divide the check, unless they have copies of the run at different paths.
    part, parts = (0, 1) if peers.differ(run.store.url) else (peers.rank, peers.size)
    search, finding = _Search(run, step), Finding()
    suspects: set[str] = set()
    while True:
        offer = peers.from_first_rank(_Offer, partial(search.offer, finding.reason))
        try:
            contents = _open(run, offer.step)
            # The steps of an incremental run share files, so the chunks that were damaged in newer
            # steps are tried first.
            finding = find_damage(contents, part, parts, among=suspects) if suspects else Finding()
        except (CorruptCheckpointError, CheckpointNotFoundError) as error:
            finding = Finding(str(error))
        if not (finding := peers.first_finding(finding)).reason:
            finding = find_damage(contents, part, parts, progress=given.progress)
            if not (finding := peers.first_finding(finding)).reason:
                break
        suspects.add(finding.chunk)
    damage.suspects |= suspects
    damage.forget(offer.step)
    for number in offer.damaged:
        damage.note(run.committed(number), agreed=True)
    if offer.damaged:
        warn(
            f"falling back to step {offer.step} of {run.store.where()}, since newer steps are "
            f"damaged:{offer.reasons}\nA later job may count them among the last or the best, so "
            "delete those that this one will not save again"
        )
    return load_among(peers, Checkpoint(contents), state, given)


def _open(run: RunFolder, step: int) -> Contents:
    contents = open_contents(store := run.child(step))
    if contents.save_id is None:  # only files that a deletion leaves, such as `model.safetensors`
        raise CheckpointNotFoundError(f"{store.where()} has lost its manifest")
    return contents
