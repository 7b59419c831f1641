"""Tensors on a device: what is copied where, and what memory that takes."""

import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import zshard
from tests.handlers.torch.gpus import KINDS, gpu_of
from tests.models import Model
from tests.ranks import run_ranks
from tests.support import assert_same, flip_bit, noise, on_linux
from zshard.engine.buffers import in_host_memory
from zshard.engine.scratch import WINDOW
from zshard.geometry.box import Box
from zshard.handlers.torch import tensors
from zshard.handlers.torch.devices import SLOTS
from zshard.saving import snapshot
from zshard.saving.fingerprint import fingerprint
from zshard.saving.saver import saver


@pytest.fixture(params=KINDS)
def gpu(request):
    with gpu_of(request.param) as gpu:
        yield gpu


@pytest.fixture
def fake():
    with gpu_of("fake") as gpu:
        yield gpu


def save_async(path, state):
    zshard.save_sharded_async(path, state, overwrite=True).result()


both_saves = pytest.mark.parametrize("save", [zshard.save_sharded, save_async])


def random(*shape, dtype="float32"):
    return torch.from_numpy(noise(shape, dtype))


def take(state):
    """Where a snapshot puts each tensor."""
    tree = {name: tensors.describe(name, tensor) for name, tensor in state.items()}
    saver._snapshot.take(tree)
    return {
        name: in_host_memory(shards.pieces[0].buffer, Box.whole(shards.shape))
        for name, shards in tree.items()
    }


def odd_state(put):
    large = put(random(2100, 2048))  # more than two windows
    return {
        "large": large,
        "strided": large.T[1:],
        "on the host": random(3, 5),
        "bf16": put(random(9, dtype="int16").view(torch.bfloat16)),
        "mask": put(random(7, dtype="bool")),
        "complex": put(random(3, 2, dtype="complex128")).T,
        "scalar": large[1, 1],
        "empty": large[:0],
    }


@both_saves
def test_a_round_trip_keeps_every_bit(path, gpu, save):
    save(path, odd_state(gpu.put))
    expected = odd_state(lambda tensor: tensor)
    assert_same(zshard.load_sharded(path), expected)
    target = zshard.load_sharded(path, odd_state(lambda tensor: gpu.put(torch.zeros_like(tensor))))
    assert_same({name: gpu.read(tensor) for name, tensor in target.items()}, expected)


def test_new_tensors_are_cast_on_their_way_to_the_device(path, gpu):
    zshard.save_sharded(path, {"w": (w := torch.arange(99.0))})
    fresh = zshard.load_sharded(path, device="cuda:0", dtype="float64")["w"]
    assert fresh.device == torch.device("cuda:0")
    assert_same(gpu.read(fresh), w.double())


def test_meta_tensors_are_materialised_on_the_device(path, gpu):
    zshard.save_sharded(path, Model())
    with torch.device("meta"):
        model = Model()
    zshard.load_sharded(path, model, device="cuda:0")
    assert model.head.weight.device == torch.device("cuda:0")
    assert_same({k: gpu.read(v) for k, v in model.state_dict().items()}, {**Model().state_dict()})


@both_saves
def test_several_devices(path, gpu, save):
    values = {name: torch.arange(9.0) + number for number, name in enumerate(gpu.devices)}
    state = {name: gpu.put(value - 1, name) for name, value in values.items()}
    for tensor in state.values():
        gpu.queue(tensor, lambda tensor: tensor.add_(1))
    save(path, state)
    for tensor in state.values():
        gpu.queue(tensor, torch.Tensor.zero_)
    zshard.load_sharded(path, state)
    assert_same({name: gpu.read(tensor) for name, tensor in state.items()}, values)


def test_a_failed_load_returns_its_buffers(path, gpu):
    zshard.save_sharded(path, {"w": torch.ones(99)})
    flip_bit(path / "w/c.0", 5)
    for _ in range(SLOTS + 1):
        with pytest.raises(zshard.CorruptCheckpointError):
            zshard.load_sharded(path, device="cuda:0")


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta"])
def test_a_device_that_is_not_there(path, device):
    zshard.save_sharded(path, {"w": torch.ones(1)})
    with pytest.raises(zshard.UnsupportedValueError, match=device):
        zshard.load_sharded(path, device=device)


def test_a_checksum_sees_every_byte_and_its_place_but_not_the_device(gpu):
    def checksum(tensor):
        return fingerprint(tensors.describe("w", tensor))

    data = random(WINDOW + 1, dtype="uint8")
    changed = [data.clone() for _ in range(4)]
    changed[0][0] ^= 1
    changed[1][-1] ^= 128
    changed[2][[7, 15]] ^= 128
    changed[3][:16] = data[:16].roll(8)
    on_the_host = [checksum(tensor) for tensor in (data, *changed)]
    assert len(set(on_the_host)) == 5
    assert [checksum(gpu.put(tensor)) for tensor in (data, *changed)] == on_the_host
    z = torch.complex(torch.arange(12.0), torch.ones(12)).view(3, 4)
    assert checksum(gpu.put(z).mH) == checksum(z.mH) == checksum(z.mH.resolve_conj().contiguous())


def replicas_on_and_off_a_device(rank, kind, folder):
    with gpu_of(kind) as gpu:
        put = gpu.put if rank else torch.clone
        for save in (zshard.save_sharded, save_async):
            save(folder / save.__name__, {"w": put(random(9, 9))})  # a warning would be an error
            with pytest.warns(zshard.ZshardWarning, match="differ between ranks"):
                save(folder / f"{save.__name__} again", {"w": put(torch.arange(9) + rank)})


@pytest.mark.parametrize("kind", KINDS)
def test_equal_replicas_are_equal_on_any_mix_of_devices(tmp_path, kind):
    run_ranks(2, replicas_on_and_off_a_device, kind, tmp_path)


@on_linux
def test_a_snapshot_is_one_pinned_copy_of_each_tensor_and_one_wait(fake):
    large, small = fake.put(random(3 * WINDOW, dtype="uint8")), fake.put(random(3))
    state = {"host": random(1 << 20), "small": small, "tied": small, "large": large}
    copies = take(state)
    moved = [(copies[name].ctypes.data, state[name].nbytes, True) for name in ("small", "large")]
    assert fake.log == [*moved, "wait"]
    assert all(copy.ctypes.data % 64 == 0 for copy in copies.values())
    assert [copy.tobytes() for copy in copies.values()] == [
        tensor.numpy().tobytes() for tensor in state.values()
    ]
    assert sum(fake.registered.values()) < 1.04 * large.nbytes
    assert fake.peak_bytes == 0


def test_every_device_is_copying_before_any_is_waited_for(fake):
    take({str(number): fake.put(random(3), f"cuda:{number % 2}") for number in range(4)})
    assert fake.log == [*fake.transfers, "wait", "wait"]


@on_linux
@pytest.mark.gpu
def test_cuda_sees_the_snapshot_as_pinned():
    for length in (1 << 10, 1 << 24, 1 << 26):
        (copy,) = take({"w": torch.ones(length, dtype=torch.uint8, device="cuda")}).values()
        assert torch.from_numpy(copy).is_pinned()
        assert copy.all()


@on_linux
def test_pinned_memory_is_kept_until_the_state_outgrows_it(path, fake):
    def registrations_after(device_bytes, host_bytes):
        values = {"w": random(device_bytes, dtype="uint8"), "h": random(host_bytes, dtype="uint8")}
        save_async(path, {**values, "w": fake.put(values["w"])})
        assert_same(zshard.load_sharded(path), values)
        assert len(fake.registered) == 1
        return fake.registrations

    sizes = [(100, 1), (100, 1), (101, 1), (5, 90), (200, 1), (200, 300), (400, 1)]
    counts = [registrations_after(device << 12, host << 12) for device, host in sizes]
    assert counts == [1, 1, 1, 1, 2, 3, 4]
    assert all(transfer.is_pinned for transfer in fake.transfers)


@on_linux
def test_memory_that_cannot_be_pinned_warns_once_and_still_serves(path, fake):
    fake.can_register, w = False, random(4, 6)
    with pytest.warns(zshard.ZshardWarning, match="could not pin 4,096 bytes"):
        save_async(path, {"w": fake.put(w).T})
    assert_same(zshard.load_sharded(path), {"w": w.T})
    save_async(path, {"w": fake.put(w)})
    assert_same(zshard.load_sharded(path), {"w": w})


def test_pages_that_a_fork_would_share_are_never_pinned(path, fake, monkeypatch):
    monkeypatch.setattr(snapshot, "keep_from_children", lambda memory: False)
    save_async(path, {"w": fake.put(w := random(9))})
    assert_same(zshard.load_sharded(path), {"w": w})
    assert not fake.registrations


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_shares_no_snapshot_and_leaves_the_device_alone(path, gpu):
    (copy,) = take({"w": gpu.put(torch.ones(99))}).values()
    if not (child := os.fork()):
        status = 1
        try:
            sees_nothing = not copy.any()
            save_async(path, {"w": (larger := random(9999))})
            assert_same(
                zshard.load_sharded(path, {"w": torch.zeros(9999)})["w"].numpy(), larger.numpy()
            )
            status = int(not sees_nothing)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert copy.all()
    save_async(path, {"w": gpu.put(w := random(99))})
    assert_same(zshard.load_sharded(path), {"w": w})


@both_saves
def test_a_tensor_is_gathered_on_its_device_a_window_at_a_time(path, fake, save):
    z = fake.put(torch.zeros(1500, 1500, dtype=torch.complex64))
    save(path, {"conjugated": z.conj(), "expanded": z[0].expand(1500, 1500)})
    assert 0 < fake.peak_bytes <= (1 if save is save_async else 4) * WINDOW


def test_a_snapshot_that_fails_leaves_no_copy_in_flight(path, fake):
    w, fake.out_of_memory = fake.put(random(4, 6)), True
    with pytest.raises(torch.OutOfMemoryError):
        zshard.save_sharded_async(path, {"first": w, "second": w.T})
    assert fake.transfers
    assert fake.is_idle


def test_saves_and_loads_use_the_pinned_memory_itself(fake):
    (piece,) = tensors.describe("w", fake.put(random(4, 6))).pieces
    box, filled = Box((1, 0), (2, 6)), []
    fetched = piece.buffer.fetch(box)
    for _ in range(3 * SLOTS):
        piece.buffer.fill(box, filled.append)
    assert fake.transfers == [(each.ctypes.data, 48, True) for each in (fetched, *filled)]
    assert len({each.ctypes.data for each in filled}) == SLOTS


def test_no_thread_opens_a_context_on_another_device(path, fake):
    state = {name: fake.put(random(9), "cuda:1") for name in "ab"}
    with ThreadPoolExecutor(1) as thread:  # which starts on device 0, as zshard's own do
        thread.submit(zshard.save_sharded, path, state).result()
        thread.submit(zshard.load_sharded, path, state).result()
        thread.submit(save_async, path, state).result()
        thread.submit(save_async, path, {"w": fake.put(random(9999), "cuda:1")}).result()
    assert fake.contexts == {torch.device("cuda:1")}


def test_mps_gets_one_copy_at_a_time(fake):
    (piece,) = tensors.describe(
        "w", w := fake.put(torch.zeros(40, dtype=torch.uint8), "mps:0")
    ).pieces

    def round_trip(at):
        piece.buffer.fill(box := Box((at,), (1,)), lambda out: out.fill(at))
        return piece.buffer.fetch(box).item()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(round_trip, range(40))) == w.tolist() == list(range(40))


def test_a_signal_handler_may_save_during_a_copy_to_mps(tmp_path, fake, monkeypatch):
    state, copy, count = {"w": fake.put(random(9), "mps:0")}, fake._copy_alone, itertools.count()
    zshard.save_sharded(tmp_path / "first", state)

    def interrupted(*args):
        if not next(count):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        return copy(*args)

    monkeypatch.setattr(fake, "_copy_alone", interrupted)
    before = signal.signal(signal.SIGUSR1, lambda *_: save_async(tmp_path / "second", state))
    try:
        zshard.load_sharded(tmp_path / "first", state)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert_same(zshard.load_sharded(tmp_path / "second"), {"w": random(9)})
