"""What the tests of all three frameworks share."""

import os
import threading
import warnings
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import zshard
from zshard.formats.native.output import Output


def regroup(rank, size, folder):
    """Go on with the first `size` ranks, which spares importing a framework again.

    Every rank calls it, and those that are left out get False.
    """
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
    if rank >= size:
        return False
    store = dist.FileStore(str(folder / f"ranks-{size}"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    own, all_ = str(rank), str(size)
    os.environ.update(RANK=own, LOCAL_RANK=own, WORLD_SIZE=all_, LOCAL_WORLD_SIZE=all_)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    return True


def credentials_in(options):
    """The frameworks pass no storage options, so zshard and fsspec read the environment."""
    names = {"endpoint": "endpoint_url"}
    return {f"AWS_{names.get(key, key)}".upper(): value for key, value in options.items()}


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def weights_and_moments(model, *optimizers):
    found = {name: whole(tensor) for name, tensor in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        for optimizer in optimizers:
            for field, value in optimizer.state.get(parameter, {}).items():
                found[f"{name}:{field}"] = whole(value)
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return found | {"lr": torch.tensor([float(group["lr"]) for group in groups], dtype=float)}


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_close(found, expected):
    """Another number of ranks sums the same gradients in another order."""
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@contextmanager
def zshard_warnings():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", zshard.ZshardWarning)
        yield messages
    messages += [str(each.message) for each in caught if each.category is zshard.ZshardWarning]


def visible(folder):
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


class HeldCommit:
    """Keeps the save of the checkpoint with this name from committing, until it is released."""

    def __init__(self, name, fails=False):
        self._name, self._fails = name, fails
        self._reached, self._released = threading.Event(), threading.Event()

    def __enter__(self):
        commit = Output.commit

        def held(output, *args):
            if self._name in output.url:
                self._reached.set()
                assert self._released.wait(60), "the save was not in the background"
                if self._fails:
                    raise zshard.StorageError("the disk is full")
            return commit(output, *args)

        self._patch = mock.patch.object(Output, "commit", held)
        self._patch.start()
        return self

    def __exit__(self, *_):
        self.release()
        self._patch.stop()

    def look(self, folder, how=visible):
        """What the folder shows while the save is in flight. The save then goes on."""
        assert self._reached.wait(60)
        found = how(folder)
        self.release()
        return found

    def release(self):
        self._released.set()
