"""dequantize, against the same arithmetic in torch and against transformers' own."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import zshard
from tests.support import assert_same, in_shards
from zshard import MismatchError, UnsupportedValueError


def codes(*shape, dtype=torch.float8_e4m3fn):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(1)) * 50).to(dtype)


def scales(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(2)) / 100


def exponents(*shape):
    return (scales(*shape) * 2000 + 115).to(torch.uint8)


def reference(weight, scale, block, dtype=torch.bfloat16):
    scale = scale.float().reshape(
        [-(-n // edge) for n, edge in zip(weight.shape, block, strict=True)]
    )
    for dim, edge in enumerate(block):
        scale = scale.repeat_interleave(edge, dim).narrow(dim, 0, weight.shape[dim])
    return (weight.float() * scale).to(dtype)


def hub_folder(path, tensors, **quantization):
    """Each tensor is in a file of its own."""
    path.mkdir()
    files = {name: f"{number}.safetensors" for number, name in enumerate(tensors)}
    for name, file in files.items():
        save_file({name: tensors[name].contiguous()}, path / file)
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    if quantization:
        config = {"model_type": "test", "quantization_config": quantization}
        (path / "config.json").write_text(json.dumps(config))
    return zshard.open(path)


def assert_every_shard(derived, name, expected):
    for dim in range(expected.ndim):
        sharding = zshard.Sharding({"a": 3}, {name: [None] * dim + ["a"]})
        for rank, part in enumerate(expected.chunk(3, dim)):
            assert_same(zshard.load_sharded(derived, sharding=sharding, rank=rank)[name], part)


@pytest.mark.parametrize(
    ("shape", "scale_name", "scale", "block"),
    [
        ((300, 200), "weight_scale", scales(), (300, 200)),
        ((300, 200), "weight_scale", scales(1).bfloat16(), (300, 200)),
        ((200, 200), "weight_scale", scales(200), (1, 200)),
        ((300, 200), "weight_scale", scales(300, 1), (1, 200)),
        ((300, 200), "scale", scales(1, 200), (300, 1)),
        ((576, 385), "weight_scale_inv", scales(5, 4), (128, 128)),
        ((300, 385), "weight_scale_inv", scales(3, 4), (128, 128)),  # 100 rows would fit too
        ((30, 64), "weight_scale_inv", scales(3, 2), (10, 32)),
        ((4, 256, 130), "weight_scale_inv", scales(4, 2, 3), (1, 128, 64)),
        ((4, 50, 70), "weight_scale", scales(4), (1, 50, 70)),
        ((50, 96), "scale", exponents(50, 3).view(torch.float8_e8m0fnu), (1, 32)),
        ((2100, 2304), "weight_scale_inv", scales(17, 18), (128, 128)),  # several windows
    ],
)
def test_float8_with_its_scales_in_another_file(path, shape, scale_name, scale, block):
    weight, norm = codes(*shape), scales(5)
    tensors = {"m.weight": weight, f"m.{scale_name}": scale, "m.input_scale": scales(), "n": norm}
    derived = hub_folder(path, tensors).dequantize("bfloat16")
    assert list(derived) == ["m.weight", "n"]
    assert_every_shard(derived, "m.weight", reference(weight, scale, block))
    assert_same(zshard.load_sharded(derived)["n"], norm)


@pytest.mark.parametrize("stored_as", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_stored_shards_may_cut_through_blocks(path, tmp_path, stored_as, dtype, where):
    weight, scale = codes(384, 256, dtype=stored_as), scales(3, 2)
    state = {"w": in_shards(weight, [100, 129], [7]), "w_scale_inv": in_shards(scale, [1])}
    zshard.save_sharded(path, {"model": state})
    copy = zshard.reshard(zshard.open(path).dequantize(dtype), tmp_path / "copy", **where)
    expected = reference(weight, scale, (128, 128), dtype)
    assert_same(zshard.load_sharded(copy), {"model": {"w": expected}})


def test_a_scale_may_be_a_float_and_tied_weights_stay_tied(path):
    weight, scale = codes(4, 4), scales()
    tied = {"weight": weight, "weight_scale": scale}
    zshard.save_sharded(path, {"a": tied, "b": tied, "c": {"weight": weight, "scale": 0.25}})
    loaded = zshard.load_sharded(zshard.open(path).dequantize("float32"))
    assert loaded["a"]["weight"] is loaded["b"]["weight"]
    assert_same(loaded["a"], {"weight": weight.float() * scale})
    assert_same(loaded["c"], {"weight": weight.float() / 4})


@pytest.mark.parametrize("edge", [96, 128])
def test_the_config_settles_a_block_that_the_shapes_leave_open(tmp_path, edge):
    tensors = {"m.weight": codes(192, 192), "m.weight_scale_inv": scales(2, 2)}
    with pytest.raises(MismatchError, match="weight_block_size"):
        hub_folder(tmp_path / "bare", tensors).dequantize()
    with pytest.raises(MismatchError, match="weight_block_size"):
        hub_folder(tmp_path / "wrong", tensors, weight_block_size=[64, 64]).dequantize()
    derived = hub_folder(tmp_path / "in", tensors, weight_block_size=[edge, edge]).dequantize()
    zshard.export(derived, tmp_path / "out")
    expected = {"m.weight": reference(*tensors.values(), (edge, edge))}
    assert_same(zshard.load_sharded(tmp_path / "out"), expected)
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())


def test_mxfp4_in_each_of_its_layouts(path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (3, 160, 5, 16), "uint8"))
    scale = exponents(3, 160, 5)
    tensors = {
        "experts.down_proj_blocks": blocks,
        "experts.down_proj_scales": scale,
        "mlp1_weight.blocks": blocks,
        "mlp1_weight.scales": scale,
        "m.weight_packed": blocks[0].flatten(1),
        "m.weight_scale": scale[0],
    }
    derived = hub_folder(path, tensors).dequantize()
    expected = convert_moe_packed_tensors(blocks, scale)
    assert sorted(derived) == ["experts.down_proj", "m.weight", "mlp1_weight"]
    assert_every_shard(derived, "experts.down_proj", expected)
    assert_every_shard(derived, "mlp1_weight", expected.mT)
    assert_every_shard(derived, "m.weight", expected[0].T)
    odd = derived["m.weight"].narrow(1, 31, 3).astype("float32")
    assert_same(odd[...], expected[0].T[:, 31:34].float().numpy())


BYTES = exponents(8, 16)


@pytest.mark.parametrize(
    ("tensors", "error", "match"),
    [
        ({"weight": codes(4, 4)}, MismatchError, "no scale for 'm.weight'"),
        ({"weight": codes(6, 4), "weight_scale": scales(3)}, MismatchError, "how it divides"),
        ({"weight": codes(6, 4), "weight_scale": scales(7, 1)}, MismatchError, "how it divides"),
        ({"weight": BYTES, "weight_scale": exponents(8, 2)}, MismatchError, "how it divides"),
        ({"_data": codes(4, 4), "_scale": scales()}, UnsupportedValueError, "'m._scale'"),
        ({"qweight": BYTES.int(), "scales": scales(1, 16)}, UnsupportedValueError, "int32"),
        ({"weight": BYTES.char(), "weight_scale": scales(8, 1)}, UnsupportedValueError, "int8"),
        (
            {"weight": BYTES, "weight_scale": codes(8, 2), "weight_scale_2": scales()},
            UnsupportedValueError,
            "weight_scale_2",
        ),
        (
            {"weight": codes(4, 4), "weight_scale": scales(), "weight_zero_point": scales()},
            UnsupportedValueError,
            "weight_zero_point",
        ),
    ],
)
def test_what_is_not_known_for_sure_is_refused(path, tensors, error, match):
    with pytest.raises(error, match=match):
        hub_folder(path, {f"m.{name}": each for name, each in tensors.items()}).dequantize()


@pytest.mark.parametrize(("scale", "dtype"), [(1e4, "float16"), (1e38, "bfloat16")])
def test_a_value_that_overflows_is_an_error(path, scale, dtype):
    derived = hub_folder(path, {"w": codes(4, 4), "w_scale": torch.tensor(scale)}).dequantize(dtype)
    with pytest.raises(MismatchError, match="does not fit"):
        derived["w"][...]


def test_a_plain_model_is_left_alone_with_a_warning(path):
    stored = hub_folder(path, {"w": scales(2), "q_scale": scales(1)})
    with pytest.warns(zshard.ZshardWarning, match="no quantized weights"):
        assert list(stored.dequantize()) == ["w", "q_scale"]
    with pytest.raises(UnsupportedValueError, match="16 bits or more"):
        stored.dequantize("float8_e4m3fn")


def test_no_file_still_says_that_the_model_is_quantized(path, tmp_path):
    hub_folder(path, {"w": codes(4, 4), "w_scale": scales()})
    for name in ("hf_quant_config.json", "tokenizer.json"):
        (path / name).write_text("{}")
    zshard.export(zshard.open(path).dequantize(), tmp_path / "out")
    assert dict(zshard.open(tmp_path / "out").files) == {"tokenizer.json": b"{}"}
