"""Real DeepSpeed engines on the CPU: what is refused, and that each message's advice works."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import zshard
import zshard.dcp
from tests.ranks import run_ranks
from tests.support import assert_same, skip_outside_ci

pytestmark = pytest.mark.slow

BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "loss_scale": 1}}
# Each has another of DeepSpeed's optimizer classes, or another dtype.
WITH_MASTERS = [
    (1, {}),
    (2, BF16),
    (1, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
    (0, BF16),
    (0, FP16),
]


@pytest.fixture(autouse=True)
def needs_deepspeed():
    if importlib.util.find_spec("deepspeed") is None:
        skip_outside_ci("DeepSpeed is not installed")


def import_deepspeed(rank):
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE="2")
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # or DeepSpeed spends seconds importing the compiler
    import deepspeed.comm.torch

    # It would compile an extension. `deepspeed.comm.torch`, as an attribute, is torch itself.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    # DeepSpeed allows float16 only on some processors, though torch computes it on any.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    return deepspeed


def network(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2))
    model.register_buffer("nothing", torch.empty(0))
    return model


def start(deepspeed, model, stage, config):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    zero |= dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], 1000)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, **config}
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], eps=1e-3)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def step(engine):
    engine.backward(engine(torch.ones(1, 4, dtype=engine.module[0].weight.dtype)).sum())
    engine.step()
    return engine


def weights(deepspeed, engine):
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        return {name: tensor.clone() for name, tensor in engine.module.state_dict().items()}


def refused(match):
    return pytest.raises(zshard.UnsupportedValueError, match=match)


def check_advice_to_load_first(deepspeed, path, stage, config):
    model = network(1)
    zshard.load_sharded(path, model)
    loaded, original = (step(start(deepspeed, m, stage, config)) for m in (model, network(0)))
    assert_same(weights(deepspeed, loaded), weights(deepspeed, original))


def check_optimizers(deepspeed, folder, engine, stage, config):
    from accelerate import Accelerator
    from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper

    Accelerator(cpu=True)
    zshard.save_sharded(folder / "optim", {"optim": {"state": {}}}, overwrite=True)
    wrapped = DeepSpeedOptimizerWrapper(engine.optimizer)
    for optimizer in (engine.optimizer, engine.basic_optimizer, wrapped):
        state = {"optim": optimizer, "model": engine.module}
        with refused("engine.save_checkpoint and engine.load_checkpoint"):
            zshard.save_sharded(folder / "refused", state)
        with refused("engine.save_checkpoint and engine.load_checkpoint"):
            zshard.load_sharded(folder / "optim", state)
    engine.save_checkpoint(folder / "own")
    resumed = start(deepspeed, network(2), stage, config)
    resumed.load_checkpoint(folder / "own")
    assert_same(weights(deepspeed, step(resumed)), weights(deepspeed, step(engine)))


def zero3(rank, folder):
    deepspeed = import_deepspeed(rank)
    zshard.save_sharded(source := folder / "source", network(0))
    with deepspeed.zero.Init():
        unstarted = network(1)
    with refused("ZeRO-3 has partitioned"):
        zshard.save_sharded(folder / "refused", unstarted.state_dict())
    with refused("outside deepspeed.zero.Init"):
        zshard.load_sharded(source, unstarted)

    engine = start(deepspeed, network(1), 3, {})
    stale = engine.module.state_dict()
    model = step(engine).module
    parameters = dict(model.named_parameters())
    for state in (engine, model, parameters, model.state_dict(), stale):
        with refused("GatheredParameters"):
            zshard.save_sharded(folder / "refused", state)
        with refused("before deepspeed.initialize"):
            zshard.load_sharded(source, state)
    with refused("GatheredParameters"):
        zshard.save_sharded(folder / "refused", [p.data for p in model.parameters()])
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        zshard.save_sharded(folder / "gathered", engine.module)
        with refused("before deepspeed.initialize"):
            zshard.load_sharded(source, model)
    saved = zshard.load_sharded(folder / "gathered", network(2))
    assert_same(dict(saved.state_dict()), weights(deepspeed, engine))
    check_advice_to_load_first(deepspeed, source, 3, {})
    check_optimizers(deepspeed, folder, engine, 3, {})


def test_zero3_is_refused_with_advice_that_works(tmp_path):
    run_ranks(2, zero3, tmp_path)
    assert not (tmp_path / "refused").exists()


def with_masters(rank, folder):
    deepspeed = import_deepspeed(rank)
    zshard.save_sharded(source := folder / "source", network(0))
    for index, (stage, config) in enumerate(WITH_MASTERS):
        (model := network(1))[1].bias.requires_grad_(stage == 0)
        engine = step(start(deepspeed, model, stage, config))
        before = weights(deepspeed, engine)
        for state in (engine, model, dict(model.named_parameters()), model.state_dict()):
            with refused("would undo a load.*before deepspeed.initialize"):
                zshard.load_sharded(source, state)
        with pytest.raises(dcp.CheckpointException, match="would undo a load"):
            dcp.load(model.state_dict(), storage_reader=zshard.dcp.Reader(source))
        zshard.save_sharded(saved := folder / f"saved-{index}", model)
        assert_same(zshard.load_sharded(saved), before)
        if stage:  # a frozen parameter has no master copy
            zshard.load_sharded(source, model, select="1.bias")
            expected = network(0)[1].bias.to(model[1].bias.dtype)
            assert_same(step(engine).module[1].bias, expected)
        check_advice_to_load_first(deepspeed, source, stage, config)
        engine = step(start(deepspeed, network(1), stage, config))
        check_optimizers(deepspeed, folder / str(index), engine, stage, config)

    # In float32 and without ZeRO, DeepSpeed steps the parameters themselves.
    first, second = (start(deepspeed, network(seed), 0, {}) for seed in (0, 1))
    zshard.save_sharded(folder / "plain", {"model": step(first), "optim": first.optimizer})
    zshard.load_sharded(folder / "plain", {"model": second, "optim": second.optimizer})
    assert_same(weights(deepspeed, step(second)), weights(deepspeed, step(first)))


def test_a_load_that_master_weights_would_undo_is_refused_with_advice_that_works(tmp_path):
    run_ranks(2, with_masters, tmp_path)


def test_zshard_does_not_import_deepspeed(path):
    program = (
        "import sys, torch, zshard\n"
        "model = torch.nn.Linear(2, 2)\n"
        "state = {'model': model, 'optim': torch.optim.Adam(model.parameters())}\n"
        "zshard.save_sharded(sys.argv[1], state)\n"
        "zshard.load_sharded(sys.argv[1], state)\n"
        "assert 'deepspeed' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, path], check=True)
