"""`Checkpoint.stats`, against the same statistics through `to_dask()`."""

import math
from functools import partial

import dask
import dask.array as da
import ml_dtypes
import numpy as np
import torch

import zshard
from benchmarks.files import warm
from benchmarks.measure import in_turn, medians, seconds, speeds
from benchmarks.workloads import WORKLOADS

LEAST_SPEED = 3
DASK = "to_dask()"
_ROUNDS, _DASK_ROUNDS = 3, 1
_BLOCK_ELEMENTS = 1 << 21  # of 2**20 to 2**24, this took Dask the least CPU time


def save_weights(path, name):
    """Normal values, since the workloads' own random bits have a NaN in every tensor."""
    _, shapes = WORKLOADS[name]
    values = np.random.default_rng(0).standard_normal(1 << 24, np.float32) * 0.02
    values = values.astype(ml_dtypes.bfloat16)
    state = {}
    for number, (key, shape) in enumerate(shapes.items()):
        # Rows overlap in memory, so that the whole model need not be made.
        strides = (2 * 101, 2)[-len(shape) :]
        state[key] = np.ndarray(shape, values.dtype, values, 2 * number, strides)
    zshard.save_sharded(path, state)


def through_dask(ckpt, block_elements=_BLOCK_ELEMENTS):
    """One graph that reads each block once. The norm comes free, from the mean and the std."""
    lazy = {}
    for name, w in ckpt.items():
        rows = max(block_elements // math.prod(w.shape[1:]), 1)
        x = w.to_dask(chunks=(rows, *w.shape[1:]))
        mean, std = x.mean(dtype="f8"), x.std(dtype="f8")
        norm = da.hypot(mean, std) * math.sqrt(x.size)
        zeros, finite = (
            each.map_blocks(_count, chunks=(1,) * x.ndim) for each in (x == 0, da.isfinite(x))
        )
        lazy[name] = x.min(), x.max(), mean, std, norm, zeros.sum(), x.size - finite.sum()
    return dask.compute(lazy, scheduler="threads")[0]


def _count(block):
    """Several times as fast as Dask's sum of bools."""
    return np.full((1,) * block.ndim, np.count_nonzero(block))


def run(folder, options):
    for name in options.workloads:
        if WORKLOADS[name][0] == torch.bfloat16:
            yield from _compare(folder, name, options)


def _compare(folder, name, options):
    path, found = f"{folder}/stats", {}
    save_weights(path, name)

    def timed(contender, compute):
        warm(path)
        return seconds(lambda: found.update({contender: compute(zshard.open(path))}), fresh=1 << 28)

    contenders = {"zshard": zshard.Checkpoint.stats, DASK: through_dask}
    rounds = options.rounds_for(["zshard"], [DASK], _ROUNDS, _DASK_ROUNDS)
    times = in_turn({each: partial(timed, each, contenders[each]) for each in rounds}, rounds)
    zshard.delete(path)
    for key, theirs in found.get(DASK, {}).items():
        np.testing.assert_allclose(found["zshard"][key], theirs, rtol=1e-9, err_msg=key)
    yield medians(f"{name}: stats", times)
    yield from speeds(f"{name}: stats", times, {DASK: LEAST_SPEED})
