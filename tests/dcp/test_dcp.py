"""zshard.dcp.Writer and Reader, under DCP's stock planners."""

import types
import uuid
from http import HTTPStatus
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import zshard
import zshard.dcp
from tests.models import Model, gathered, parallelise, train, training_state
from tests.ranks import run_ranks
from tests.support import assert_same, files_in, flip_bit
from tests.torch_versions import gathers_fsdp2_over_tp, hsdp_on_cpu, needs_torch
from zshard.saving import rank_writer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def build(layout, rank, size, seed):
    state = training_state(parallelise(Model(seed), layout, rank, size))
    del state["rng"]
    return state


def as_dcp(state, options=None):
    weights, moments = get_state_dict(state["model"], state["optim"], options=options)
    return {"model": weights, "optim": moments, "step": state["step"]}


def save(rank, path, how, size):
    train(state := build("hsdp" if size == 4 else "fsdp2", rank, size, 0), 2)
    writer = zshard.dcp.Writer(path, layout="packed" if how == "thread" else "plain")
    if how == "zshard":
        zshard.save_sharded(path, state)
    elif how == "sync":
        dcp.save(as_dcp(state), storage_writer=writer)
    elif how == "thread":
        dcp.async_save(as_dcp(state), storage_writer=writer).result()
    else:
        process = dcp.state_dict_saver.AsyncCheckpointerType.PROCESS
        dcp.async_save(
            as_dcp(state), storage_writer=writer, async_checkpointer_type=process
        ).result()
    return gathered(state)


def load(rank, path, how, layout, size):
    state = build(layout, rank, size, 1)
    if how == "zshard":
        del state["sched"]
        zshard.load_sharded(path, state)
    else:
        options = StateDictOptions(flatten_optimizer_state_dict=how == "flattened")
        dcp.load(loaded := as_dcp(state, options), storage_reader=zshard.dcp.Reader(path))
        dicts = {"model_state_dict": loaded["model"], "optim_state_dict": loaded["optim"]}
        set_state_dict(state["model"], state["optim"], **dicts, options=options)
        state["step"] = loaded["step"]
    assert state["step"] == 2
    return gathered(state)


@pytest.mark.parametrize(
    ("saver", "size", "loader", "layout", "target_size"),
    [
        pytest.param("sync", 4, "zshard", "fsdp2", 3, marks=hsdp_on_cpu),
        ("thread", 2, "dcp", "fsdp2", 3),
        pytest.param(
            "process", 2, "zshard", "single", 1, marks=needs_torch("2.7", "saves in a process")
        ),
        pytest.param("zshard", 3, "dcp", "fsdp2+tp", 4, marks=gathers_fsdp2_over_tp),
        ("zshard", 2, "dcp", "pipeline", 2),
        ("zshard", 2, "flattened", "fsdp2", 2),
    ],
)
def test_either_side_reads_what_the_other_wrote(path, saver, size, loader, layout, target_size):
    expected = run_ranks(size, save, path, saver, size)[0]
    assert zshard.open(path).verify().ok
    found = {
        k: v
        for rank in run_ranks(target_size, load, path, loader, layout, target_size)
        for k, v in rank.items()
    }
    assert_same(dict(sorted(found.items())), dict(sorted(expected.items())))


def test_values_are_stored_with_no_pickle(path):
    def state(n):
        return {
            "a.b": {"c": [torch.full((2,), n), n]},
            "pair": (n, torch.full((1,), n)),
            "log": [n] * 5000,
            "array": np.full(2, n),
        }

    dcp.save(state(1), storage_writer=zshard.dcp.Writer(path, attrs={"by": "dcp"}))
    assert not any(
        b"PK\x03\x04" in data or data.startswith(b"\x80") for data in files_in(path).values()
    )
    assert_same(zshard.load_sharded(path), state(1))
    dcp.load(target := state(0), storage_reader=zshard.dcp.Reader(path))
    assert_same(target, state(1))


def test_the_reader_gives_the_member_of_an_int_enum_or_an_error(path):
    def state(status):
        return {"status": status, "nested": {"all": [status], "pair": (1, status)}}

    zshard.save_sharded(path, state(HTTPStatus.GONE) | {"n": 7})
    dcp.load(target := state(HTTPStatus.OK), storage_reader=zshard.dcp.Reader(path))
    assert repr(target) == repr(state(HTTPStatus.GONE))
    with pytest.raises(dcp.CheckpointException, match="'n' is stored as 7, which is no HTTPStatus"):
        dcp.load({"n": HTTPStatus.OK}, storage_reader=zshard.dcp.Reader(path))


@pytest.mark.parametrize("value", [uuid.SafeUUID.safe, types.SimpleNamespace(lr=0.5)])
def test_the_writer_refuses_a_type_that_the_reader_could_not_give_back(path, value):
    with pytest.raises(dcp.CheckpointException, match="could not give 'v' its type back"):
        dcp.save({"v": value}, storage_writer=zshard.dcp.Writer(path))


def test_failures_reach_the_caller_and_the_next_save_works(path):
    with pytest.raises(dcp.CheckpointException, match="stores no pickles"):
        dcp.save({"bad": ValueError()}, storage_writer=zshard.dcp.Writer(path))
    assert not path.exists()
    dcp.save({"w": torch.ones(4)}, storage_writer=zshard.dcp.Writer(path))
    assert list(path.parent.iterdir()) == [path]
    with pytest.raises(dcp.CheckpointException, match="overwrite=True"):
        dcp.save({"w": torch.ones(4)}, storage_writer=zshard.dcp.Writer(path))
    flip_bit(path / "w/c.0", 0)
    with pytest.raises(dcp.CheckpointException, match="fails its checksum"):
        dcp.load({"w": torch.ones(4)}, storage_reader=zshard.dcp.Reader(path))


@pytest.mark.parametrize("writer", [zshard.dcp.Writer, dcp.FileSystemWriter])
def test_keys_that_dcp_made_strings_get_their_types_back(tmp_path, path, writer):
    saved = training_state(Model())["sched"]
    dcp.save({"sched": saved}, storage_writer=writer(path))
    for source in (path, zshard.reshard(path, tmp_path / "copy").path):
        loaded = zshard.load_sharded(source, {"sched": training_state(Model())["sched"]})["sched"]
        assert_same(loaded.milestones, saved.milestones)


def test_the_reader_refuses_to_merge_groups_that_differ(path):
    train(saved := training_state(Model()), 1)
    zshard.save_sharded(path, saved)
    model = Model()
    state = {"model": model, "optim": torch.optim.AdamW(model.parameters()), "step": 0}
    with pytest.raises(dcp.CheckpointException, match="saved with different 'weight_decay'"):
        dcp.load(as_dcp(state), storage_reader=zshard.dcp.Reader(path))


def test_a_quantized_weight_is_not_widened_without_its_scale(path):
    weight, scale = torch.tensor([[1, -2], [3, 4]], dtype=torch.int8), torch.full((1, 1), 0.5)
    zshard.save_sharded(path, {"up": {"weight": weight, "weight_scale": scale}})
    target = {"up": {"weight": torch.zeros(2, 2)}}
    with pytest.raises(dcp.CheckpointException, match="weight_scale.*dequantize"):
        dcp.load(target, storage_reader=zshard.dcp.Reader(path))
    assert not target["up"]["weight"].any()
    target["up"]["weight_scale"] = torch.zeros(1, 1)
    dcp.load(target, storage_reader=zshard.dcp.Reader(path))
    assert_same(target, {"up": {"weight": weight.float(), "weight_scale": scale}})


@pytest.mark.parametrize("writer", [zshard.dcp.Writer, dcp.FileSystemWriter])
def test_the_reader_says_which_save_it_reads(path, writer):
    saved = dcp.save({"w": torch.ones(2)}, storage_writer=writer(path)).storage_meta
    first, second = (zshard.dcp.Reader(path).read_metadata().storage_meta for _ in range(2))
    assert str(saved.checkpoint_id) == first.checkpoint_id == str(path)
    assert first.save_id == second.save_id == saved.save_id is not None
    assert first.load_id != second.load_id


@pytest.mark.parametrize("threads", [1, 3])
def test_the_writer_takes_the_options_of_dcps_own(path, monkeypatch, threads):
    monkeypatch.setattr(rank_writer, "run", spy := Mock(wraps=rank_writer.run))
    options = {"single_file_per_rank": True, "sync_files": False, "per_thread_copy_ahead": 0}
    writer = zshard.dcp.Writer(path, thread_count=threads, cache_staged_state_dict=True, **options)
    dcp.save(state := {"w": torch.ones(2)}, storage_writer=writer)
    assert spy.call_args.kwargs["threads"] == threads
    assert_same(zshard.load_sharded(path), state)
    with pytest.raises(zshard.UnsupportedValueError, match="thread_count"):
        zshard.dcp.Writer(path, thread_count=0)
