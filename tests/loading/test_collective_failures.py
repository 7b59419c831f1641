"""A collective load that fails on one rank raises on all, and leaves the group fit for use."""

import itertools
import os
import shutil
import signal
import sys
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import zshard
from tests.loading.test_collective import load, weights, zeros
from tests.models import Model
from tests.ranks import DIED, run_ranks
from tests.support import assert_same, flip_bit
from zshard.coordination import store_coordinator
from zshard.handlers.torch import links
from zshard.loading import peers, schedule
from zshard.storage import cancellation

STATE = weights(count=12, shape=(8, 8))


def _fails(kind, cause, culprit, path, *state, **options):
    with pytest.raises(kind, match=cause) as caught:
        load(path, *state, **options)
    assert f"rank {culprit}" in "".join([str(caught.value), *caught.value.__notes__])


def _require_working_group(folder):
    dist.all_reduce(total := torch.ones(1))
    assert total == dist.get_world_size()
    assert_same(load(folder / "sound"), STATE)
    assert not [thread for thread in threading.enumerate() if thread.name == "zshard-load"]


def _before_reads(rank, folder):
    sound = folder / "sound"
    for culprit, kind, cause, path, change, options in (
        (1, zshard.UnsupportedValueError, "progress= takes", sound, {}, {"progress": 3}),
        (0, zshard.CheckpointNotFoundError, "no checkpoint at", folder / "absent", {}, {}),
        (2, zshard.MismatchError, "'w3' is stored as", sound, {"w3": torch.ones(2)}, {}),
        (0, zshard.MismatchError, "'x' is not in the", sound, {"x": torch.ones(2)}, {}),
    ):
        target = zeros(STATE)
        if rank == culprit:
            _fails(kind, cause, culprit, path, target | change, **options)
        else:
            _fails(kind, cause, culprit, sound, target)
        assert_same(target, zeros(STATE))
        _require_working_group(folder)

    model = Model(1)
    model.register_load_state_dict_post_hook(lambda *_: None)
    state = {"model": model} | ({"x": torch.ones(1)} if rank == 1 else {})
    _fails(zshard.MismatchError, "'x' is not in the", 1, folder / "model", state)
    assert_same(model.state_dict(), Model(1).state_dict())


def _during_reads(rank, folder):
    schedule.BATCH_BYTES = 512
    sound, copy = folder / "sound", folder / ("damaged" if rank == 1 else "sound")
    _fails(zshard.CorruptCheckpointError, "w[6-9]", 1, copy, zeros(STATE))
    _require_working_group(folder)

    # Rank 2 shares nothing with the others, and rank 1 has two cohorts.
    names = [["w0", "w1", "w2"], ["w1", "w2", "w3", "w4"], ["w5"]][rank]
    for culprit in range(3):
        dtype = torch.int8 if rank == culprit else torch.int64
        target = {name: torch.zeros(8, 8, dtype=dtype) for name in names}
        _fails(zshard.MismatchError, "does not fit int8", culprit, sound, target)

    def divide(done, total):
        return 1 / (rank != 2 or done < total / 2)

    kind = ZeroDivisionError if rank == 2 else zshard.ZshardError
    _fails(kind, "division by zero", 2, sound, progress=divide)

    class Refuses:
        def state_dict(self):
            return {"epoch": 0}

        def load_state_dict(self, state):
            if rank == 1:
                load(sound)

    _fails(zshard.UnsupportedValueError, "already in a", 1, folder / "model", {"data": Refuses()})

    swap = links.Link.swap

    def swap_and_damage(link, target, outgoing, source, incoming):
        swap(link, target, outgoing, source, incoming)
        incoming[-1][:1] ^= rank == 0

    links.Link.swap = swap_and_damage
    _fails(zshard.StorageError, "is not what it sent", 0, sound)
    links.Link.swap = swap
    _require_working_group(folder)
    zshard.save_sharded(folder / "after", STATE)


def _errors(rank, folder):
    _before_reads(rank, folder)
    _during_reads(rank, folder)


@pytest.fixture
def folder(tmp_path):
    zshard.save_sharded(tmp_path / "sound", STATE)
    return tmp_path


def test_an_error_on_one_rank_is_raised_on_all(folder):
    zshard.save_sharded(folder / "model", {"model": Model(), "data": {"epoch": 1}})
    shutil.copytree(folder / "sound", folder / "damaged")
    for number in range(6, 10):
        flip_bit(folder / f"damaged/w{number}/c.0.0", 5)
    run_ranks(3, _errors, folder)


def _two_versions(rank, folder):
    for name in ("dcp", "arrays.npz"):
        if rank == 0:
            opened = zshard.open(folder / name)
            os.rename(folder / name, folder / f"old-{name}")
            os.rename(folder / f"new-{name}", folder / name)
        dist.barrier()
        if rank == 1:
            opened = zshard.open(folder / name)
        with pytest.raises(zshard.MismatchError, match="not the same save"):
            load(opened, target := zeros(STATE))
        assert_same(target, zeros(STATE))
        assert_same(load(folder / name, target), weights(9, 12, (8, 8)))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_ranks_that_opened_two_versions_of_a_replaced_source_are_refused(tmp_path):
    for prefix, seed in (("", 0), ("new-", 9)):
        state = weights(seed, 12, (8, 8))
        dcp.save(state, checkpoint_id=tmp_path / f"{prefix}dcp")
        np.savez_compressed(
            tmp_path / f"{prefix}arrays.npz", **{n: state[n].numpy() for n in state}
        )
    run_ranks(2, _two_versions, tmp_path)


def _interrupt_at_line(number):
    """Raise at that line of the caller's side of the protocol, once the ranks have met."""
    lines, has_met = itertools.count(), False

    def trace(frame, event, _):
        nonlocal has_met
        file = frame.f_code.co_filename
        has_met |= frame.f_code.co_name == "load_among"
        if not file.endswith(("coordinator_thread.py", "loading/load.py")):
            return None
        if has_met and event == "line" and next(lines) == number:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)


def _interrupts(rank, folder):
    schedule.BATCH_BYTES = 512

    def outcome(**options):
        try:
            loaded = load(folder / "sound", zeros(STATE), **options)
        except KeyboardInterrupt:
            return "interrupted"
        except zshard.MismatchError as error:
            return str(error)
        finally:
            sys.settrace(None)
        assert_same(loaded, STATE)
        return "loaded"

    def ctrl_c(done, total):
        if rank == 1 and done == 1024:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            while not cancellation.is_requested():
                os.sched_yield()

    signal.signal(signal.SIGINT, signal.default_int_handler)
    outcomes = [outcome(progress=ctrl_c)]
    for number in itertools.count():
        if rank == number % 2:
            _interrupt_at_line(number)
        dist.all_gather_object(both := [None, None], outcome())
        if both == ["loaded", "loaded"]:
            break
        outcomes.append(both[1 - number % 2].replace(f"rank {number % 2}", "it"))
    _require_working_group(folder)
    return outcomes


def test_an_interrupt_at_any_line_or_in_mid_transfer_stops_the_other_rank(folder):
    (told, *outcomes), (own, *_) = run_ranks(2, _interrupts, folder)
    assert (told, own) == ("rank 1 failed: it was interrupted", "interrupted")
    assert set(outcomes) == {"it failed: it was interrupted", "loaded"}
    assert len(outcomes) > 50
    assert "loaded" not in outcomes[:-10]  # only once the ranks have agreed that all is done


def _one_dies(rank, folder):
    store_coordinator._PARTING_SECONDS = 0.1  # rank 0 would wait so long for the dead one
    schedule.BATCH_BYTES = 512

    def die(done, total):
        if rank == 2 and done >= 1024:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(zshard.RankTimeoutError, match="lost the connection to rank 2"):
        load(folder / "sound", progress=die)


def test_a_rank_that_dies_in_mid_transfer_is_named_by_all(folder):
    assert run_ranks(4, _one_dies, folder, may_die=True) == [None, None, DIED, None]


def _one_is_absent(rank, folder):
    peers.TIMEOUT_SECONDS = 0.2
    if rank == 0:
        with pytest.raises(zshard.RankTimeoutError, match=r"load .* rank 1.* collective=True"):
            load(folder / "sound")
    else:
        assert_same(zshard.load_sharded(folder / "sound"), STATE)
    dist.barrier()
    peers.TIMEOUT_SECONDS = 600
    _require_working_group(folder)


def test_an_absent_rank_is_a_timeout_that_names_it(folder):
    run_ranks(2, _one_is_absent, folder)


def _without_transfers(rank, folder):
    with pytest.raises(zshard.StorageError, match="does not carry data intact"):
        load(folder / "sound")


def test_a_backend_that_moves_no_data_is_an_error(folder):
    run_ranks(2, _without_transfers, folder, backend="fake")
