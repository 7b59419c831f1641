"""Train, save and resume, on every kind of parallelism."""

import warnings

import pytest
import torch

import zshard
from tests.models import Model, gathered, parallelise, train, training_state
from tests.ranks import run_ranks
from tests.support import assert_same
from tests.torch_versions import gathers_fsdp2_over_tp, hsdp_on_cpu

LAYOUTS = [
    ("fsdp2", 2),
    pytest.param("hsdp", 4, marks=hsdp_on_cpu),
    pytest.param("fsdp2+tp", 4, marks=gathers_fsdp2_over_tp),
    ("pipeline", 2),
    ("single", 1),
    ("ddp", 2),
    ("tp", 2),
    ("fsdp1-orig", 3),
]


def build(layout, rank, size, seed, **options):
    state = training_state(parallelise(Model(seed, **options), layout, rank, size))
    torch.manual_seed(100 * seed + (rank // 2 if "tp" in layout else rank))
    return state


def resume(rank, layout, size, source, destination):
    """Return what was loaded, what was saved after more training, and check the later losses."""
    state, loaded = build(layout, rank, size, seed=1), None
    if source:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "'rng' left unchanged")
            zshard.load_sharded(source, state)
        assert state["sched"].last_epoch == state["step"] > 0
        loaded = gathered(state)
    train(state, 2)
    zshard.save_sharded(destination, state)
    saved, uninterrupted = gathered(state), train(state, 3)
    assert (
        train(zshard.load_sharded(destination, build(layout, rank, size, seed=2)), 3)
        == uninterrupted
    )
    return loaded, saved


def run(layout, size, source, destination):
    """The states of all ranks together, which matters for pipeline stages."""
    results = run_ranks(size, resume, layout, size, source, destination)
    merged = [{k: v for result in results for k, v in (result[n] or {}).items()} for n in (0, 1)]
    return [dict(sorted(state.items())) for state in merged]


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    path = tmp_path_factory.mktemp("origin") / "checkpoint"
    return path, run("fsdp2", 3, None, path)[1]


@pytest.mark.parametrize(("layout", "size"), LAYOUTS)
def test_to_and_from_fsdp2_on_three_ranks(tmp_path, origin, layout, size):
    loaded, saved = run(layout, size, origin[0], tmp_path / "there")
    assert len(loaded) == 14 * 5
    assert_same(loaded, origin[1])
    assert_same(run("fsdp2", 3, tmp_path / "there", tmp_path / "back")[0], saved)


def flat_state(layout, rank, size, seed):
    """Without use_orig_params, an optimizer sees only flat parameters, so there is one group."""
    model = parallelise(Model(seed, tied=True), layout, rank, size)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return {
        "model": model,
        "optim": optimizer,
        "sched": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "step": 0,
    }


def resume_flat(rank, layout, size, source, destination):
    state = flat_state(layout, rank, size, size)
    if source:
        state["model"](torch.zeros(1, 1, dtype=torch.long)).sum().backward()
        state["optim"].zero_grad()
        zshard.load_sharded(source, state)
    loaded = source and gathered(state)
    train(state, 2)
    zshard.save_sharded(destination, state)
    return loaded, gathered(state)


def test_fsdp1_with_flat_and_tied_parameters(tmp_path):
    saved = source = None
    for number, (layout, size) in enumerate(
        [("fsdp1", 3), ("fsdp1", 2), ("single", 1), ("fsdp1", 2)]
    ):
        loaded, now = run_ranks(size, resume_flat, layout, size, source, tmp_path / str(number))[0]
        assert_same(loaded and dict(sorted(loaded.items())), saved and dict(sorted(saved.items())))
        saved, source = now, tmp_path / str(number)


def resume_from_meta(rank, path):
    state = build("fsdp2", rank, 2, 0, tied=True)
    train(state, 2)
    zshard.save_sharded(path, state)
    expected = train(state, 2)
    with torch.device("meta"):
        model = Model(tied=True)
    fresh = zshard.load_sharded(path, training_state(parallelise(model, "fsdp2", rank, 2)))
    assert model.head.weight is model.embed.weight
    assert train(fresh, 2) == expected


def test_an_fsdp2_model_and_its_optimizer_resume_from_the_meta_device(path):
    run_ranks(2, resume_from_meta, path)
    assert not (path / "model/head.weight").exists()


def save_ddp_with_batch_norm(rank, path):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(2))
    model(torch.arange(8.0).view(4, 2) * (rank + 1))
    with pytest.warns(zshard.ZshardWarning, match="'running_mean', 'running_var' differ"):
        zshard.save_sharded(path, model)
    assert torch.equal(zshard.load_sharded(path)["running_mean"], model.module.running_mean)


def test_ddp_buffers_that_differ_are_kept_for_each_rank(path):
    run_ranks(2, save_ddp_with_batch_norm, path)
    assert list(zshard.open(path)) == ["weight", "bias", "num_batches_tracked"]


def misuse_fsdp1(rank, path):
    model = parallelise(Model(), "fsdp1")
    with pytest.raises(zshard.UnsupportedValueError, match="compression="):
        zshard.save_sharded(path, model, compression="gzip" if rank else None)
    groups = [torch.distributed.new_group(pair) for pair in ([0, 1], [2, 3])]
    torch.manual_seed(rank // 2)
    stage = type(model)(torch.nn.Linear(4, 4), groups[rank // 2], device_id=torch.device("cpu"))
    with pytest.raises(zshard.MismatchError, match="different values"):
        zshard.save_sharded(path, stage)


def test_fsdp1_neither_hangs_on_a_failed_rank_nor_mixes_stages_that_repeat_a_name(path):
    run_ranks(4, misuse_fsdp1, path)
    assert not path.exists()
