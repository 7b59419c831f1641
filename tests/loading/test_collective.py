"""Collective loads on real gloo ranks: the right bits, from bytes that are read once."""

import os
import random
import shutil
import threading
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import zshard
from tests.models import Model, gathered, parallelise, train, training_state
from tests.ranks import run_ranks
from tests.support import assert_same, bytes_read_by, in_shards, noise, on_linux, peak_memory_of
from zshard.browse import checkpoint
from zshard.handlers.torch import tensors
from zshard.loading import schedule


def load(path, *state, **options):
    return zshard.load_sharded(path, *state, collective=True, **options)


def weights(seed=0, count=8, shape=(256, 256)):
    return {f"w{n}": torch.from_numpy(noise(shape, "int32", seed + n)) for n in range(count)}


def zeros(state):
    return {name: torch.zeros_like(tensor) for name, tensor in state.items()}


def test_a_process_alone_needs_no_group(path):
    runs = zshard.CheckpointManager(path)
    runs.save(3, state := weights(count=1))
    assert_same(load(runs.path(3), zeros(state)), state)
    assert_same(runs.load(collective=True), state)
    with pytest.raises(zshard.CheckpointNotFoundError):
        runs.load(step=4, collective=True)


def _layouts(rank, path):
    train(saved := training_state(Model()), 1)
    del saved["rng"]
    zshard.save_sharded(path, saved)
    expected = gathered(saved)
    for layout in ("ddp", "hsdp", "tp"):
        state = training_state(parallelise(Model(1), layout, rank, 4))
        del state["rng"]
        found = gathered(load(path, state))
        assert_same({name: found[name] for name in expected if name in found}, expected, layout)
        assert state["step"] == 1
    whole = saved["model"].state_dict()
    stage = load(path, {"model": Model(1).as_stage(rank % 2)})["model"].state_dict()
    assert_same(dict(stage), {name: whole[name] for name in stage})
    zshard.save_sharded(path, tied := Model(tied=True), overwrite=True)
    with torch.device("meta"):
        model = Model(tied=True)
    assert_same(load(path, model).state_dict(), tied.state_dict())
    assert model.head.weight is model.embed.weight


def test_training_layouts(path):
    run_ranks(4, _layouts, path)


def _random_target(dice, stored):
    """Some boxes of an array, in any dtype, strides and library. Returns what they should hold."""
    shape = stored.shape
    cuts = [sorted(dice.sample(range(n + 1), 2)) for n in shape]
    boxes = list(in_shards(stored, *cuts).shards.items())
    boxes = [((0,) * len(shape), stored)] if dice.random() < 0.3 else boxes
    dtype, order = dice.choice(["<i2", ">i2", "<i8", "<f4"]), dice.choice("CF")
    wrap = torch.from_numpy if dtype[0] == "<" and dice.random() < 0.5 else np.asarray
    chosen = dice.sample(boxes, dice.randint(0, min(3, len(boxes))))
    pairs = {at: (np.zeros(box.shape, dtype, order), box) for at, box in chosen}
    shards = {at: wrap(target) for at, (target, _) in pairs.items()}
    return zshard.Sharded(shape, shards), list(pairs.values())


def _random_boxes(rank, path, stored):
    schedule.BATCH_BYTES = 256
    if rank == 3:  # its tensors take the path of those on a GPU
        tensors.needs_staging = lambda tensor: True
    groups = [None, dist.new_group([0, 2, 3]), dist.new_group([1, 4])]
    for seed in range(12):
        group = groups[seed % 2 and (2 if rank in (1, 4) else 1)]
        dice = random.Random(f"{seed} {rank % (2 + seed % 4)}")
        targets = {name: _random_target(dice, array) for name, array in stored.items()}
        load(path, {name: target for name, (target, _) in targets.items()}, group=group)
        for name, (_, pairs) in targets.items():
            for found, expected in pairs:
                assert np.array_equal(found, expected), (seed, name)


def test_any_boxes_dtypes_and_strides_in_any_group(path):
    shapes = [(), (40,), (13, 9), (13, 9), (5, 6, 7)]
    stored = {f"a{n}": noise(shape, "int16", n) for n, shape in enumerate(shapes)}
    zshard.save_sharded(path, {n: in_shards(a, *[(3,)] * a.ndim) for n, a in stored.items()})
    run_ranks(5, _random_boxes, path, stored)


def _options(rank, folder):
    state = {"model": {"w": torch.randn(10, 6, generator=torch.manual_seed(0))}, "step": 7}
    state["model"] |= {"tied": state["model"]["w"], "empty": torch.ones(0, 6)}
    zshard.save_sharded(folder / "a", state | {"own": zshard.PerRank(torch.full((3,), rank))})
    rules = {"*/w": [zshard.Fused("tp", [4, 6])], "*": []}
    sharding = zshard.Sharding({"dp": 2, "tp": 2}, rules)
    for options in (
        {},
        {"dtype": ["float16", "float64", None, None][rank]},
        {"framework": "numpy" if rank else None},
        {"sharding": sharding, "select": "model"},
        {"sharding": sharding, "rank": 3 - rank, "select": "model"},
        {
            "select": "model/w" if rank % 2 else "own",
            "rename": {"model": f"m{rank}"} if rank % 2 else None,
        },
    ):
        assert_same(load(folder / "a", **options), zshard.load_sharded(folder / "a", **options))
    own = zshard.PerRank(torch.zeros(3, dtype=torch.int64))
    loaded = load(folder / "a", {"own": own, "step": 0} if rank else None)
    assert (loaded["step"], (own.value if rank else loaded["own"]).tolist()) == (7, [rank] * 3)

    reports = []
    load(folder / "a", select="model/w", progress=lambda *report: reports.append(report))
    assert reports[-1] == (240, 240)

    zshard.save_sharded(folder / "model", Model())
    model, seen = Model(1), []
    if rank == 1:  # its weights are read early, for the hook
        model.register_load_state_dict_post_hook(lambda m, _: seen.append(m.head.weight.clone()))
    if rank == 2:  # its reads are put off, and join the others'
        model.register_load_state_dict_pre_hook(lambda *_: None)
    assert_same(load(folder / "model", model).state_dict(), Model().state_dict())
    assert_same(seen, [Model().head.weight] * (rank == 1))

    may_write = threading.Event()
    future = zshard.save_sharded_async(
        folder / "b", weights(), progress=lambda *_: may_write.wait()
    )
    assert_same(load(folder / "model"), zshard.load_sharded(folder / "model"))
    assert not future.done()
    may_write.set()
    future.result()
    assert_same(load(folder / "b"), weights())


def test_options_hooks_and_a_save_in_flight(tmp_path):
    run_ranks(4, _options, tmp_path)


def _bytes_read(rank, paths):
    read, state = {}, weights()
    for name, path in paths.items():
        load(path)  # imports read files too
        target = zeros(state)
        read[name] = bytes_read_by(lambda: load(path, target))  # noqa: B023
        assert_same(target, state)
    halves = zshard.Sharding({"dp": 2, "tp": 2}, {"*": ["tp"]})
    read["halves"] = bytes_read_by(lambda: load(paths["plain"], sharding=halves))
    one_whole = {"sharding": zshard.Sharding({"x": 4}, {"*": ["x"]})} if rank else {}
    read["unequal boxes"] = bytes_read_by(lambda: load(paths["plain"], **one_whole))
    read["alone"] = bytes_read_by(lambda: zshard.load_sharded(paths["plain"]))
    return read


@on_linux
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_four_replicas_read_a_checkpoint_once_and_each_a_part(tmp_path):
    state = weights()
    paths = {name: tmp_path / name for name in ("plain", "packed", "hub", "dcp", "torch.pt")}
    zshard.save_sharded(paths["plain"], state)
    zshard.save_sharded(paths["packed"], state, layout="packed")
    zshard.export(paths["plain"], paths["hub"])
    dcp.save(state, checkpoint_id=paths["dcp"])
    torch.save(state, paths["torch.pt"])
    size = sum(tensor.nbytes for tensor in state.values())
    of_ranks = run_ranks(4, _bytes_read, paths)
    shares = {name: [read[name] / size for read in of_ranks] for name in of_ranks[0]}
    assert sum(shares.pop("alone")) >= 4
    for name, each in shares.items():
        assert 1 <= sum(each) <= 1.1, (name, each)
        assert max(each) <= (0.65 if name == "unequal boxes" else 0.3), (name, each)


def _peak_memory(rank, path):
    schedule.BATCH_BYTES = 8 << 20
    target = torch.ones(8192, 8192).T
    load(path / "small")
    peak = peak_memory_of(lambda: load(path / "large", {"w": target}))
    assert torch.equal(target[:, -1], torch.arange(8192.0))
    return peak


@on_linux
def test_memory_is_a_few_batches_whatever_the_tensor(tmp_path):
    zshard.save_sharded(tmp_path / "small", weights(count=1))
    zshard.save_sharded(tmp_path / "large", {"w": torch.arange(8192.0)[:, None].expand(-1, 8192)})
    assert max(run_ranks(2, _peak_memory, tmp_path)) < 48 << 20


def _from_a_store(rank, place):
    assert_same(place.load(zeros(weights()), collective=True), weights())


def test_an_object_store(s3):
    s3.save(weights())
    run_ranks(2, _from_a_store, s3)


WITHOUT_TENSORS = {
    "arrays": lambda value: {"a": np.full(2, value), "b": np.full(2, value)},
    "lists": lambda value: {"a": [value, value]},
}


def _same_save(rank, folder):
    old, new = weights(0, 2), weights(9, 2)
    assert_same(load(folder / ("old", "copy")[rank]), old)
    for paths in (("old", "new"), ("old.pt", "new.pt")):
        with pytest.raises(zshard.MismatchError, match=r"rank 0 .*old.* rank 1 .*new.*same save"):
            load(folder / paths[rank], target := zeros(old))
        assert_same(target, zeros(old))

    open_contents = checkpoint.open_contents

    def open_around(replace):
        def first_time(store):
            checkpoint.open_contents = open_contents
            if rank == 0:
                contents = open_contents(store)
                replace()
            dist.barrier()
            return open_contents(store) if rank else contents

        checkpoint.open_contents = first_time

    open_around(lambda: zshard.save_sharded(folder / "old", new, overwrite=True, collective=False))
    assert_same(load(folder / "old"), new)
    open_around(lambda: os.replace(folder / "new.pt", folder / "old.pt"))
    assert_same(load(folder / "old.pt"), new)
    for name, make in WITHOUT_TENSORS.items():
        open_around(partial(os.replace, folder / f"{name}1.pt", folder / f"{name}0.pt"))
        assert_same(load(folder / f"{name}0.pt"), make(1))

    runs = zshard.CheckpointManager(folder / "run")
    with pytest.raises(zshard.CheckpointNotFoundError, match="no step has been saved"):
        runs.load(collective=True)
    runs.save(1, {"step": 1})
    runs.save_async(2, {"step": 2})
    assert runs.load({"step": 0}, collective=True) == {"step": 2}
    assert runs.load(step=1, collective=True) == {"step": 1}
    if rank == 0:  # its view of the run is a step behind the other's
        shutil.copytree(runs.path(1), folder / "behind/1")
        runs = zshard.CheckpointManager(folder / "behind")
    assert runs.load(collective=True) == {"step": 1}
    with pytest.raises(zshard.MismatchError, match="latest step, but rank 1 wants step 1"):
        runs.load(step=rank or None, collective=True)
    with pytest.raises(zshard.UnsupportedValueError, match="no option 'strickt'"):
        runs.load(collective=True, **({"strickt": False} if rank else {}))
    with pytest.raises(zshard.UnsupportedValueError, match="a step is a whole number"):
        runs.load(step=-rank, collective=True)


def test_the_ranks_load_one_save_and_one_step(tmp_path):
    for name, seed in (("old", 0), ("new", 9)):
        zshard.save_sharded(tmp_path / name, weights(seed, 2))
        torch.save(weights(seed, 2), tmp_path / f"{name}.pt")
        os.utime(tmp_path / f"{name}.pt", (seed, seed))
    for (name, make), value in product(WITHOUT_TENSORS.items(), (0, 1)):
        torch.save(make(value), tmp_path / f"{name}{value}.pt")
        os.utime(tmp_path / f"{name}{value}.pt", (value, value))
    shutil.copytree(tmp_path / "old", tmp_path / "copy")
    run_ranks(2, _same_save, tmp_path)
