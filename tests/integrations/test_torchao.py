"""torchao's optimizers and weights, with the real library."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, empty
from torchao.float8 import (
    Float8LinearConfig,
    convert_to_float8_training,
    precompute_float8_dynamic_scale_for_fsdp,
)
from torchao.optim import AdamW4bit, AdamW8bit, AdamWFp8
from torchao.quantization import (
    Float8WeightOnlyConfig,
    Int8WeightOnlyConfig,
    PerGroup,
    quantize_,
    to_nf4,
)

import zshard
import zshard.dcp
from tests.ranks import run_ranks
from tests.support import assert_same
from zshard import MismatchError

OPTIMIZERS = [AdamW8bit, AdamW4bit, AdamWFp8]
MOMENTS = ["exp_avg", "exp_avg_sq"]


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    """torchao asks for a compiled step, which would take most of the time."""
    monkeypatch.setattr(torch, "compile", as_it_is)


def as_it_is(function, **options):
    return function


def mlp(seed, widths=(64, 384, 64), bias=True):
    torch.manual_seed(seed)
    return nn.Sequential(*map(nn.Linear, widths, widths[1:], [bias] * len(widths)))


def train(model, optimizer, steps, after=lambda model: None):
    first = model[0].weight
    for step in steps:
        batch = torch.randn(16, first.shape[1], generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(batch.to(first.dtype)).square().mean().backward()
        optimizer.step()
        after(model)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def values(tensor):
    """All of a tensor that is plain or quantized, and whole or sharded by rows."""
    with torch.no_grad():
        part = local(tensor)
        if hasattr(part, "get_original_weight"):
            part = part.get_original_weight()
        elif hasattr(part, "scale"):
            part = part.dequantize()
        part = torch.empty(part.shape).copy_(part)
    if not isinstance(tensor, DTensor):
        return part
    parts = [None] * tensor.device_mesh.size()
    dist.all_gather_object(parts, part, tensor.device_mesh.get_group())
    return torch.cat(parts)


def everything(model, optimizer=None):
    found = {name: values(p) for name, p in model.named_parameters()}
    for name, p in model.named_parameters() if optimizer else ():
        found |= {f"{name}/{field}": values(t) for field, t in optimizer.state[p].items()}
    return found


def kinds(model, optimizer):
    return [type(local(optimizer.state[p]["exp_avg"])) for p in model.parameters()]


# One process


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("steps_taken", [0, 1])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_low_bit_optimizer_resumes_exactly(path, kind, steps_taken, dtype):
    first, second = mlp(0).to(dtype), mlp(1).to(dtype)
    old, new = kind(first.parameters()), kind(second.parameters())
    train(first, old, range(2))
    train(second, new, range(steps_taken))
    saving = zshard.save_sharded_async(path, {"model": first, "optim": old})
    train(first, old, range(2, 4))
    saving.result()
    zshard.load_sharded(path, {"model": second, "optim": new})
    train(second, new, range(2, 4))
    assert kinds(second, new) == kinds(first, old)
    assert_same(everything(second, new), everything(first, old))


def test_a_model_on_the_meta_device_resumes_with_its_optimizer(path):
    train(first := mlp(0), old := AdamW4bit(first.parameters()), range(2))
    zshard.save_sharded(path, {"model": first, "optim": old})
    new = AdamW4bit((second := mlp(1).to("meta")).parameters())
    zshard.load_sharded(path, {"optim": new, "model": second})
    train(first, old, [2]), train(second, new, [2])
    assert_same(everything(second, new), everything(first, old))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: AdamW8bit(p, block_size=128), "blocks of 256.*block_size=128"),
        (lambda p: AdamW4bit(p, block_size=256), "OptimState8bit, not as a OptimState4bit"),
        (lambda p: torch.optim.AdamW(p), "exp_avg' is stored as a tensor subclass"),
    ],
)
def test_another_optimizer_refuses_quantized_moments(path, make, message):
    first, second = mlp(0), mlp(1)
    train(first, old := AdamW8bit(first.parameters()), range(1))
    zshard.save_sharded(path, {"model": first, "optim": old})
    new = make(second.parameters())
    with pytest.raises(MismatchError, match=message):
        zshard.load_sharded(path, {"model": second, "optim": new})
    assert not new.state
    assert_same(everything(second), everything(mlp(1)))


def test_a_low_bit_optimizer_goes_on_from_plain_adam(path):
    first, second = mlp(0), mlp(1)
    train(first, old := torch.optim.AdamW(first.parameters(), lr=0.01), range(2))
    zshard.save_sharded(path, {"model": first, "optim": old})
    zshard.load_sharded(path, {"model": second, "optim": (new := AdamW8bit(second.parameters()))})
    train(first, old, [2]), train(second, new, [2])
    torch.testing.assert_close(everything(second), everything(first))


def test_signed_codes_do_not_load_as_unsigned(path):
    train(model := mlp(0), optimizer := AdamW8bit(model.parameters()), range(1))
    state = optimizer.state[model[0].weight]
    zshard.save_sharded(path, {"moment": state["exp_avg"]})
    with pytest.raises(MismatchError, match="stored as True, and is False here"):
        zshard.load_sharded(path, {"moment": state["exp_avg_sq"]})


@pytest.mark.filterwarnings("ignore:dtype= leaves quantized weights")
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_cast_leaves_codes_scales_and_tables(tmp_path, kind):
    first, second = mlp(0, bias=False), mlp(1, bias=False)
    train(first, old := kind(first.parameters()), range(2))
    zshard.save_sharded(tmp_path / "a", {"model": first, "optim": old})
    smaller = zshard.reshard(tmp_path / "a", tmp_path / "b", dtype="bfloat16")
    assert smaller["model/0.weight"].dtype.name == "bfloat16"
    zshard.load_sharded(
        tmp_path / "b", {"model": second, "optim": (new := kind(second.parameters()))}
    )
    for p, q in zip(first.parameters(), second.parameters(), strict=True):
        assert_same(*({f: values(s[f]) for f in MOMENTS} for s in (new.state[q], old.state[p])))


def nf4(model):
    for layer in model:
        layer.weight = nn.Parameter(to_nf4(layer.weight.detach(), 64, 16), requires_grad=False)


QUANTIZERS = {
    "int8": lambda model: quantize_(model, Int8WeightOnlyConfig()),
    "int8 groups": lambda model: quantize_(model, Int8WeightOnlyConfig(granularity=PerGroup(32))),
    "float8": lambda model: quantize_(model, Float8WeightOnlyConfig()),
    "nf4": nf4,
}


def quantized(seed, name):
    QUANTIZERS[name](model := mlp(seed).bfloat16())
    return model


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", QUANTIZERS)
def test_quantized_weights_come_back(path, name, device):
    zshard.save_sharded(path, saved := quantized(0, name))
    with torch.device(device):
        model = quantized(1, name)
    weight = model[0].weight
    zshard.load_sharded(path, model)
    assert model[0].weight is weight and type(weight) is type(saved[0].weight)
    batch = torch.randn(2, 64).bfloat16()
    assert_same(model(batch), saved(batch))


@pytest.mark.parametrize(
    ("saved", "target", "message"),
    [
        ("int8", "int8 groups", r"block_size is stored as \[1, 64\], and is \[1, 32\] here"),
        ("int8", "float8", "stored as a Int8Tensor, not as a Float8Tensor"),
        ("int8", None, "stored as a tensor subclass"),
        (None, "nf4", "stored as a plain tensor"),
    ],
)
def test_weights_of_another_kind_are_refused(path, saved, target, message):
    zshard.save_sharded(path, quantized(0, saved) if saved else mlp(0))
    with pytest.raises(MismatchError, match=message):
        zshard.load_sharded(path, quantized(1, target) if target else mlp(1))


def float8(model):
    config = Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True)
    return convert_to_float8_training(model, config=config)


def test_float8_training_weights_are_stored_as_plain_ones(tmp_path):
    expected = everything(mlp(0))
    zshard.save_sharded(tmp_path / "float8", float8(mlp(0)))
    assert_same(everything(zshard.load_sharded(tmp_path / "float8", mlp(1))), expected)
    zshard.export(tmp_path / "float8", tmp_path / "hub")
    assert_same(
        dict(sorted(load_file(tmp_path / "hub/model.safetensors").items())),
        dict(sorted(expected.items())),
    )
    model = zshard.load_sharded(tmp_path / "hub", float8(mlp(1)))
    assert type(model[0].weight).__name__ == "WeightWithDynamicFloat8CastTensor"
    assert_same(everything(model), expected)


# Under FSDP2. Each scenario saves on two of three ranks, and loads on two, three and one.


def sharded(model, mesh):
    for layer in (*model, model):
        fully_shard(layer, mesh=mesh)
    return model


def resume_low_bit(folder, meshes, kind, widths):
    def make(seed, mesh):
        model = mlp(seed, widths)
        model = sharded(model, mesh) if mesh else model
        return {"model": model, "optim": kind(model.parameters())}

    two, three = meshes
    at_save = [None]
    if two.get_coordinate():
        group = two.get_group()
        train(*(old := make(0, two)).values(), range(2))
        at_save = [everything(*old.values())]
        zshard.save_sharded(folder / "two", old, group=group)
        zshard.load_sharded(folder / "two", new := make(1, two), group=group)
        assert kinds(*new.values()) == kinds(*old.values())
        train(*old.values(), range(2, 4))
        train(*new.values(), range(2, 4))
        assert_same(everything(*new.values()), everything(*old.values()))
    dist.broadcast_object_list(at_save)
    zshard.load_sharded(folder / "two", wider := make(2, three))
    assert_same(everything(*wider.values()), at_save[0])
    found = kinds(*wider.values())
    train(*wider.values(), [2])
    zshard.save_sharded_async(folder / "three", wider).result()
    zshard.load_sharded(folder / "three", whole := make(3, None))
    assert_same(everything(*whole.values()), everything(*wider.values()))
    train(*whole.values(), [3])
    return [kind is not torch.Tensor for kind in found[::2]]


def resume_float8(folder, meshes):
    def make(mesh, device="cpu"):
        with torch.device(device):
            model = sharded(float8(mlp(0 if device == "cpu" else 1, (48, 96, 48))), mesh)
        return {"model": model, "optim": torch.optim.AdamW(model.parameters())}

    two, three = meshes
    after = precompute_float8_dynamic_scale_for_fsdp
    train(*(old := make(three)).values(), range(2), after)
    at_save = everything(*old.values())
    zshard.save_sharded(folder / "three", old)
    dcp.save(old["model"].state_dict(), storage_writer=zshard.dcp.Writer(folder / "dcp"))
    train(*old.values(), range(2, 4), after)
    expected = everything(*old.values())
    # The second has scales that were worked out from later weights.
    for state in (make(three, "meta"), old):
        zshard.load_sharded(folder / "three", state)
        train(*state.values(), range(2, 4), after)
        assert_same(everything(*state.values()), expected)
    dcp.load(old["model"].state_dict(), storage_reader=zshard.dcp.Reader(folder / "dcp"))
    assert_same(everything(old["model"]), {n: t for n, t in at_save.items() if "/" not in n})
    if two.get_coordinate():
        zshard.load_sharded(folder / "three", fewer := make(two), group=two.get_group())
        assert_same(everything(*fewer.values()), at_save)
        train(*fewer.values(), [2], after)


def reshard_weights(folder, two, name):
    if two.get_coordinate():
        zshard.save_sharded(folder, sharded(quantized(0, name), two), group=two.get_group())
    dist.barrier()
    expected = everything(quantized(0, name))
    assert_same(everything(zshard.load_sharded(folder, quantized(1, name))), expected)
    if two.get_coordinate():
        model = sharded(quantized(1, name), two)
        zshard.load_sharded(folder, model, group=two.get_group())
        batch = torch.ones(2, 64).bfloat16()
        assert_same(model(batch), quantized(0, name)(batch))


# On three ranks the first has equal shards, the second has unequal ones of whole blocks, and the
# third has shards that cut through blocks. On two, only one shard of the fourth is quantized.
WIDTHS = {"equal": (128, 192), "unequal": (256, 64), "cut": (72, 128), "mixed": (256, 31)}


def reshard_rows(rank, folder, meshes, name):
    """Each rank quantizes its own rows, as under tensor parallelism."""

    def rows(seed, mesh):
        layer = mlp(seed, (64, 96))[0].bfloat16()
        layer.weight = nn.Parameter(layer.weight.detach().chunk(mesh.size())[rank])
        QUANTIZERS[name](nn.Sequential(layer))
        like = empty(96, 64, dtype=torch.bfloat16, device_mesh=mesh, placements=[Shard(0)])
        return DTensor(layer.weight.detach(), like._spec, requires_grad=False)

    two, three = meshes
    zshard.save_sharded(folder, {"w": (saved := rows(0, three))})
    expected = values(saved)
    if two.get_coordinate():
        loaded = zshard.load_sharded(folder, {"w": rows(1, two)}, group=two.get_group())
        assert_same(values(loaded["w"]), expected)


def on_three_ranks(rank, folder):
    torch.compile = as_it_is
    meshes = DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [0, 1, 2])
    found = {}
    for kind in OPTIMIZERS:
        for name, widths in WIDTHS.items():
            place = folder / f"{kind.__name__}-{name}"
            found[kind.__name__, name] = resume_low_bit(place, meshes, kind, widths)
    resume_float8(folder / "float8", meshes)
    reshard_weights(folder / "nf4", meshes[0], "nf4")
    for name in ("int8", "int8 groups", "float8"):
        reshard_rows(rank, folder / f"{name} rows", meshes, name)
    return found


def test_training_resumes_under_fsdp2_on_any_number_of_ranks(tmp_path):
    for found in run_ranks(3, on_three_ranks, tmp_path):
        for (kind, name), is_quantized in found.items():
            assert is_quantized == [name in ("equal", "unequal")], (kind, name)
