"""Whatever happens to an incremental run, every step that remains loads right."""

import shutil
import tempfile
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import zshard
from tests import faults
from tests.executors import in_a_child
from tests.ranks import context
from tests.support import assert_same, in_shards, noise

SHAPES = {"large": (48, 256), "medium": (24, 64), "small": (12,)}
names = st.sampled_from(list(SHAPES))
layouts = st.sampled_from(["plain", "packed"])
picks = st.integers(0, 100)
losses = st.sampled_from([1.0, 2.0, 3.0, float("nan")])
with_steps = precondition(lambda self: self.saved)


def manager(folder):
    return zshard.CheckpointManager(folder, incremental=True, keep_last=3, keep_best=1, metric="l")


def save(folder, step, state, layout, loss):
    return manager(folder).save(step, state, layout=layout, metrics={"l": loss})


def with_a_fault(kind, at, patch, action):
    faults.watch(patch, faults.Fault(kind, at))
    with suppress(zshard.ZshardError), warnings.catch_warnings(action="ignore"):
        action()


def crash(kind, at, action):
    if kind != "kill":
        with pytest.MonkeyPatch.context() as patching:
            return with_a_fault(kind, at, patching.setattr, action)
    process = context.Process(target=in_a_child(with_a_fault), args=(kind, at, setattr, action))
    process.start()
    process.join()
    assert process.exitcode in (0, -9)
    return None


class Run(RuleBasedStateMachine):
    def __init__(self, root, seen):
        super().__init__()
        self.folder, self.seen = Path(tempfile.mkdtemp(dir=root)) / "run", seen
        self.arrays = {name: noise(shape) for name, shape in SHAPES.items()}
        self.cuts = dict.fromkeys(SHAPES, ())
        self.step, self.saved, self.copies, self.losses = 0, {}, {}, {}

    @initialize(layout=layouts)
    def begin(self, layout):
        self.layout = layout
        self.save_a_step(None, 2.0, False)

    def next_save(self, changed, loss):
        if changed:
            self.arrays[changed] = self.arrays[changed].copy()
            self.arrays[changed].view("u1").flat[self.step] ^= 1
        self.step += 1
        self.saved[self.step], self.losses[self.step] = (dict(self.arrays), self.layout), loss
        return {name: in_shards(array, self.cuts[name]) for name, array in self.arrays.items()}

    def pick(self, number):
        return sorted(self.saved)[number % len(self.saved)]

    def keep(self, steps):
        self.saved = {step: self.saved[step] for step in steps}

    def retained(self):
        ranked = sorted((loss, n) for n in self.saved if not np.isnan(loss := self.losses[n]))
        return set(sorted(self.saved)[-3:]), ranked and ranked[0][0]

    def assert_retained(self, steps):
        last, best = self.retained()
        assert last <= set(steps) <= set(self.saved)
        assert not best or best in [self.losses[step] for step in steps]

    @rule(changed=st.none() | names, loss=losses, background=st.booleans())
    def save_a_step(self, changed, loss, background):
        runs, state = manager(self.folder), self.next_save(changed, loss)
        call = runs.save_async if background else runs.save
        done = call(self.step, state, layout=self.layout, metrics={"l": loss})
        if (done.result() if background else done).bytes_reused:
            self.seen.add(f"reused, {self.layout}")
        self.assert_retained(steps := runs.steps())
        assert len(steps) <= 4
        self.keep(steps)

    @rule(changed=names, kind=st.sampled_from(["kill", "error", "full"]), at=st.integers(0, 70))
    def crash_in_a_save(self, changed, kind, at):
        state = self.next_save(changed, 2.0)
        crash(kind, at, partial(save, self.folder, self.step, state, self.layout, 2.0))
        if self.step not in (steps := manager(self.folder).steps()):
            del self.saved[self.step]
            self.seen.add(f"crashed, {kind}")
        self.assert_retained(steps)
        self.keep(steps)

    @rule(name=names, cuts=st.sampled_from([(), (6,), (4, 8), (5, 7)]))
    def change_the_sharding(self, name, cuts):
        self.cuts[name] = cuts

    @rule(layout=layouts)
    def change_the_layout(self, layout):
        self.layout = layout

    @with_steps
    @rule(number=picks, by_hand=st.booleans())
    def remove_a_step(self, number, by_hand):
        del self.saved[step := self.pick(number)]
        if by_hand:
            shutil.rmtree(self.folder / str(step))
        else:
            manager(self.folder).delete(step)

    @with_steps
    @rule(number=picks, crash_at=st.none() | st.integers(0, 30), goes_on_there=st.booleans())
    def copy_a_step(self, number, crash_at, goes_on_there):
        step = self.pick(number)
        other = Path(tempfile.mkdtemp(dir=self.folder.parent))
        copy = partial(zshard.copy, self.folder / str(step), other / str(step))
        if crash_at is not None:
            crash("error", crash_at, copy)
        copy()
        if goes_on_there:
            self.copies |= {self.folder / str(n): saved for n, saved in self.saved.items()}
            self.folder = other
            self.keep([step])
        else:
            self.copies[other / str(step)] = self.saved[step]
        self.copies = dict(list(self.copies.items())[-2:])

    @invariant()
    def every_step_loads_right(self):
        assert manager(self.folder).steps() == sorted(self.saved)
        steps = {self.folder / str(step): saved for step, saved in self.saved.items()}
        for path, (arrays, layout) in (steps | self.copies).items():
            assert zshard.open(path).verify().ok
            assert_same(zshard.load_sharded(path), arrays)
            for name, stored in zshard.open(path).items() if layout == "plain" else ():
                if len(set(stored.chunks[0])) == 1:  # this zarr has no rectilinear grids
                    assert_same(zarr.open_array(path / name, mode="r")[...], arrays[name])


def test_every_remaining_step_loads_right(tmp_path):
    seen = set()
    length = settings(max_examples=25, stateful_step_count=16)
    run_state_machine_as_test(partial(Run, tmp_path, seen), settings=length)
    crashes = {f"crashed, {kind}" for kind in ("kill", "error", "full")}
    assert seen == {"reused, plain", "reused, packed", *crashes}
