"""Loads into new tensors, each in a process of its own."""

import shutil
from functools import partial

import torch
from safetensors.torch import load_file

import zshard
from benchmarks.files import warm
from benchmarks.measure import NOISY_ROUNDS, in_turn, medians, over_past, seconds, speeds
from benchmarks.workloads import Workload, memory_of
from tests.ranks import run_ranks
from zshard.spec.chunk import crc32c
from zshard.storage.posix import cores_per_rank


def _checksums(tensors):
    return {key: (t.shape, t.dtype, crc32c(memory_of(t))) for key, t in tensors.items()}


def _save_for_one_process(rank, folder, name):
    whole = Workload(name, 0, filled=True).locals
    zshard.save_sharded(f"{folder}/whole", whole)
    zshard.reshard(f"{folder}/whole", f"{folder}/zshard", zshard.Sharding({"x": 2}, {"*": ["x"]}))
    zshard.export(f"{folder}/zshard", f"{folder}/safetensors")
    shutil.rmtree(f"{folder}/whole")
    return _checksums(whole)


def _load_and_copy(path):
    return {key: t.clone() for key, t in load_file(f"{path}/model.safetensors").items()}


def _first_load(rank, version, path):
    load = version.imported().load_sharded if version else _load_and_copy
    torch.set_num_threads(cores_per_rank())
    warm(path)
    tensors = {}
    return seconds(lambda: tensors.update(load(path))), _checksums(tensors)


def _time_in_a_new_process(version, path, expected):
    """In one process, a peer's tensors would get the huge pages that zshard had asked for."""
    [(elapsed, found)] = run_ranks(1, _first_load, version, path)
    assert found == expected, f"{path} loaded wrong"
    return elapsed


def run(folder, options):
    for name in options.workloads:
        [expected] = run_ranks(1, _save_for_one_process, saved := f"{folder}/{name}", name)
        timed = partial(_time_in_a_new_process, expected=expected)
        ours = {each.label: partial(timed, each, f"{saved}/zshard") for each in options.versions}
        peers = {"safetensors": partial(timed, None, f"{saved}/safetensors")}
        times = in_turn(ours | peers, options.rounds_for(ours, peers, NOISY_ROUNDS))
        shutil.rmtree(saved)
        yield medians(what := f"{name}: one process, into new tensors", times)
        yield from speeds(what, times, {"safetensors": 1.5})
        yield from over_past(what, times, options.past)
