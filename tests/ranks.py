"""Runs a function on real gloo processes. The benchmarks use it too."""

import multiprocessing
import os
import pickle
import sys
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

import zshard
from tests.executors import in_a_child
from tests.torch_versions import let_fsdp2_train_on_cpu

# Forking from a server that has imported torch starts a rank in a tenth of a second.
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(
    [
        "dask.array",
        "hypothesis",
        "ml_dtypes",
        "pytest",
        "torch._dynamo",
        "torch.testing._internal.distributed.fake_pg",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
        "zarr",
        *(f"zshard.{module}" for module in zshard._MODULES),
    ]
)

DIED = "died"


def _main(rank, size, port, backend, pipe, function, args):
    os.environ.update(LOCAL_WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME=_loopback())
    torch.set_num_threads(1)
    let_fsdp2_train_on_cpu()
    warnings.simplefilter("error", zshard.ZshardWarning)
    try:
        store = dist.TCPStore("127.0.0.1", port, is_master=False)
        timeout = timedelta(minutes=30)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        outcome = True, function(rank, *args)
    except BaseException:
        outcome = False, traceback.format_exc()
    pipe.send_bytes(pickle.dumps(outcome))
    pipe.recv()  # stay until every rank is done, so that none loses a peer in a collective


def _loopback():
    return "lo0" if sys.platform == "darwin" else "lo"


def run_ranks(size, function, *args, backend="gloo", may_die=False):
    """Each rank's result of `function(rank, *args)`, or DIED. The first failure is raised.

    The "fake" backend has real processes and a real store, but no collectives.
    """
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    processes, ranks, results = [], {}, [DIED] * size
    try:
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (rank, size, store.port, backend, theirs, in_a_child(function), args)
            processes.append(context.Process(target=_main, args=arguments))
            processes[-1].start()
            theirs.close()
            ranks[ours] = rank
        waiting = set(ranks)
        while waiting:
            for pipe in wait(waiting):
                waiting.remove(pipe)
                try:
                    succeeded, results[ranks[pipe]] = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    assert may_die, f"rank {ranks[pipe]} died"
                else:
                    assert succeeded, f"rank {ranks[pipe]} failed:\n{results[ranks[pipe]]}"
        return results
    finally:
        for process in processes:
            process.kill()
            process.join()
