"""What `dtype=` casts, and what it leaves, in each verb."""

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import zshard
from tests.ranks import run_ranks
from tests.support import assert_same
from zshard import MismatchError, UnsupportedValueError, ZshardWarning
from zshard.cli.main import main
from zshard.tree import trees

FP8 = torch.tensor([[448.0, -96.0], [3.5, 20.0]]).to(torch.float8_e4m3fn)
SCALE = torch.tensor([[0.0012345]])
BYTES, WORDS = torch.ones(2, 2, dtype=torch.uint8), torch.ones(2, 2, dtype=torch.int32)
ROWS = zshard.Sharding({"x": 1}, {"*": []})


def flat(tree):
    found = trees.leaves(tree)
    return {trees.name_of(path): leaf for path, leaf in found if hasattr(leaf, "dtype")}


def types(tensors):
    return {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in tensors.items()}


@pytest.fixture(params=["load", "sharded load", "reshard", "export"])
def convert(request, tmp_path):
    """A verb, as a function that gives the resulting tensors by name."""

    def convert(source, **options):
        if request.param.endswith("load"):
            more = {} if request.param == "load" else {"sharding": ROWS, "rank": 0}
            return flat(zshard.load_sharded(source, **more, **options))
        getattr(zshard, request.param)(source, tmp_path / "out", overwrite=True, **options)
        return flat(zshard.load_sharded(tmp_path / "out"))

    return convert


def trained(kind, **settings):
    model = nn.Linear(3, 2)
    model.logit_scale = nn.Parameter(torch.tensor(2.6593))
    optimizer = kind(model.parameters(), **settings)
    (model(torch.ones(3)).sum() * model.logit_scale).backward()
    optimizer.step()
    for state in optimizer.state.values():
        state["step"].fill_(1001)
    return model, optimizer


def write(layout, path, model, optimizer):
    if layout == "zshard":
        zshard.save_sharded(path, {"model": model, "optim": optimizer})
    elif layout == "torch.save":
        torch.save({"model": model.state_dict(), "optim": optimizer.state_dict()}, path)
    elif layout == "safetensors":
        write("zshard", path.with_name("first"), model, optimizer)
        zshard.export(path.with_name("first"), path)
    else:
        options = StateDictOptions(flatten_optimizer_state_dict=layout == "flat DCP")
        optim = get_optimizer_state_dict(model, optimizer, options=options)
        dcp.save({"model": model.state_dict(), "optim": optim}, checkpoint_id=path, no_dist=True)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("layout", ["zshard", "torch.save", "safetensors", "DCP", "flat DCP"])
@pytest.mark.parametrize("kind", [torch.optim.NAdam, torch.optim.ASGD])
def test_step_counts_survive_in_every_layout(path, layout, kind):
    write(layout, path, *trained(kind, lr=torch.tensor(0.0012345)))
    before = flat(zshard.load_sharded(path))
    kept = ("step", "mu_product", "eta", "mu", "lr")
    expected = {n: t if n.endswith(kept) else t.bfloat16() for n, t in before.items()}
    assert_same(after := flat(zshard.load_sharded(path, dtype="bfloat16")), expected)
    assert [float(t) for name, t in after.items() if name.endswith("step")] == [1001] * 3
    assert after["model/logit_scale"].dtype == torch.bfloat16


def test_counters_and_settings_stay_and_scalar_weights_are_cast(path, convert):
    def scalar():
        return torch.tensor(1001.0)

    kept = {
        "global_step": scalar(),
        "tokens_seen": scalar().reshape(1),
        "scaler": {"scale": scalar()},
        "amp": {"_scale": scalar(), "_growth_tracker": torch.tensor(3)},
        "schedule": {"base_lrs": [scalar()], "gamma": scalar()},
        "optim": {
            "state": {"w": {"distance": scalar(), "ints": torch.arange(3)}},
            "param_groups": [{"betas": (scalar(), scalar()), "d0": scalar()}],
        },
    }
    model = {"scale": scalar(), "mu": scalar(), "temperature": scalar(), "step": torch.ones(4)}
    zshard.save_sharded(path, {"state": {"model": model}, **kept})
    expected = flat(kept) | {f"state/model/{name}": t.bfloat16() for name, t in model.items()}
    found = convert(path, dtype="bfloat16")
    assert_same(dict(sorted(found.items())), dict(sorted(expected.items())))


def test_a_renamed_step_count_stays_unless_it_is_named(path, convert):
    write("zshard", path, *trained(torch.optim.Adam))
    options = {"select": "optim/state/bias/step", "rename": lambda name: "t"}
    assert_same(convert(path, dtype="bfloat16", **options), {"t": torch.tensor(1001.0)})
    assert types(convert(path, dtype={"t": "float64"}, **options)) == {"t": "float64"}


QUANTIZED = {
    "block FP8": {"weight": FP8, "weight_scale_inv": SCALE},
    "tensor FP8": {"weight": FP8, "weight_scale": SCALE, "input_scale": SCALE, "k_scale": SCALE},
    "FP8 with a plain name": {"weight": FP8, "scale": SCALE},
    "FP8 for diffusion": {"weight": FP8, "scale_weight": SCALE, "scale_input": SCALE},
    "MXFP4": {"proj_blocks": BYTES, "proj_scales": BYTES},
    "NVFP4": {"weight": BYTES, "weight_scale": FP8, "weight_scale_2": SCALE},
    "GPTQ": {"qweight": WORDS, "qzeros": WORDS, "scales": SCALE.half(), "g_idx": WORDS},
    "packed": {"weight_packed": WORDS, "weight_scale": SCALE, "weight_zero_point": SCALE},
    "8-bit": {"weight": BYTES.char(), "SCB": SCALE},
    "4-bit in floats": {
        "weight": torch.rand(2, 1),
        "weight.absmax": SCALE,
        "weight.quant_map": SCALE,
        "weight.nested_absmax": SCALE,
        "weight.nested_quant_map": SCALE,
    },
}


@pytest.mark.parametrize("kind", QUANTIZED)
def test_quantized_weights_and_their_companions_stay(path, convert, kind):
    layer = {f"up.{name}": tensor.clone() for name, tensor in QUANTIZED[kind].items()}
    plain = {"up.bias": torch.rand(2), "norm.weight": torch.rand(2), "norm.scale": torch.rand(2)}
    save_file(layer | plain, path)
    with pytest.warns(ZshardWarning, match=f"leaves quantized.*'{next(iter(layer))}'"):
        found = convert(path, dtype="bfloat16")
    expected = layer | {name: tensor.bfloat16() for name, tensor in plain.items()}
    assert_same({name: found[name] for name in expected}, expected)


@pytest.fixture
def fp8(path):
    zshard.save_sharded(path, {"up": {"weight": FP8, "weight_scale_inv": SCALE}})
    return path


def test_other_names_do_not_part_a_weight_from_its_scale(fp8, convert):
    names = {"up/weight": "a", "up/weight_scale_inv": "b"}
    with pytest.warns(ZshardWarning, match="leaves quantized.*'a'"):
        found = convert(fp8, dtype="bfloat16", rename=names.get)
    assert_same({name: found[name] for name in "ab"}, {"a": FP8, "b": SCALE})
    assert_same(convert(fp8, dtype="bfloat16", select="*_inv"), {"up/weight_scale_inv": SCALE})
    assert types(convert(fp8, dtype={"*weight": None, "*": "bfloat16"})) == types(convert(fp8))


def test_a_cast_without_the_scale_is_refused(fp8, convert):
    for options in (
        {"select": "up/weight", "dtype": "bfloat16"},
        {"dtype": {"up/weight": "bfloat16"}},
        {"dtype": {"*weight": "bfloat16"}},
    ):
        with pytest.raises(MismatchError, match="'up/weight'.*weight_scale_inv.*dequantize"):
            convert(fp8, **options)
    assert_same(convert(fp8, select="up/weight"), {"up/weight": FP8})


@pytest.mark.parametrize(
    "options", [{}, {"select": "up/weight"}, {"strict": False}, {"sharding": ROWS, "rank": 0}]
)
@pytest.mark.parametrize("weight", [FP8, BYTES.char()], ids=["FP8", "int8"])
def test_a_wider_target_without_the_scale_is_refused(path, options, weight):
    zshard.save_sharded(path, {"up": {"weight": weight, "weight_scale": SCALE}})
    module = nn.Linear(2, 2, bias=False, dtype=torch.bfloat16)
    for target in (module, {"weight": module.weight.detach()}):
        before = module.weight.detach().clone()
        with pytest.raises(MismatchError, match="'up/weight'.*weight_scale.*dequantize"):
            zshard.load_sharded(path, {"up": target}, **options)
        assert_same(module.weight, before)


def test_a_weight_loads_with_its_scale_or_in_its_own_type(fp8):
    pair = {"weight": torch.zeros(2, 2), "weight_scale_inv": torch.zeros(1, 1)}
    zshard.load_sharded(fp8, {"up": pair})
    assert_same(pair, {"weight": FP8.float(), "weight_scale_inv": SCALE})
    zshard.load_sharded(fp8, {"up": (alone := {"weight": torch.zeros_like(FP8)})})
    assert_same(alone["weight"], FP8)


def test_fp8_with_no_scale_and_a_wide_weight_with_one_are_cast(path, convert):
    state = {"a.weight": FP8, "b.weight": torch.rand(2), "b.weight_scale": SCALE}
    zshard.save_sharded(path, state)
    assert_same(convert(path, dtype="bfloat16"), {n: t.bfloat16() for n, t in state.items()})
    target = zshard.load_sharded(path, {"a.weight": torch.zeros(2, 2)})
    assert_same(target["a.weight"], FP8.float())


def save_per_rank(rank, path):
    own = {"weight": FP8, "weight_scale": SCALE + rank, "step": torch.tensor(1001.0 + rank)}
    zshard.save_sharded(path, {"own": zshard.PerRank({**own, "bias": torch.ones(2)})})


def test_per_rank_values_follow_the_same_rules(tmp_path, path):
    run_ranks(2, save_per_rank, path)
    with pytest.warns(ZshardWarning, match="leaves quantized.*'own/weight'"):
        copy = zshard.reshard(path, tmp_path / "copy", dtype={"own/*": "bfloat16"})
    expected = {"weight": "float8_e4m3fn", "weight_scale": "float32", "step": "float32"}
    found = [types(own) for own in copy.tree["own"].values()]
    assert found == [expected | {"bias": "bfloat16"}] * 2


@pytest.fixture
def mixed(path):
    tied = torch.rand(3)
    state = {"embed": tied, "head": tied, "also": tied, "norm": torch.rand(3), "n": torch.arange(2)}
    zshard.save_sharded(path, state)
    return state


def test_the_first_pattern_wins_and_ties_get_their_own_types(path, mixed, convert):
    found = convert(path, dtype={"norm": None, "head": torch.float64, "*": "bf16"})
    half = mixed["embed"].bfloat16()
    expected = mixed | {"embed": half, "also": half, "head": mixed["head"].double()}
    assert_same({name: found[name] for name in expected}, expected)


def test_ties_of_one_type_stay_tied(tmp_path, path, mixed):
    rules = {"head": None, "*": np.float16}
    zshard.reshard(path, tmp_path / "copy", dtype=rules)
    for tree in (zshard.load_sharded(path, dtype=rules), zshard.load_sharded(tmp_path / "copy")):
        assert tree["embed"] is tree["also"] is not tree["head"]


def test_patterns_see_the_new_names_and_mistakes_are_reported(path, mixed, convert):
    found = convert(path, select="norm", rename={"norm": "ln"}, dtype={"ln": "float16"})
    assert types(found) == {"ln": "float16"}
    with pytest.raises(MismatchError, match="match nothing: 'nrm'.*nearest: 'norm'"):
        convert(path, dtype={"nrm": None, "*": "float16"})
    for idle in ({"*": "float16", "norm": None}, {"n": "float16"}):
        with pytest.warns(ZshardWarning, match="apply to no tensor"):
            convert(path, dtype=idle)
    for bad in ({3: "float16"}, {"*": "int8"}, {"*": "float61"}, {"*": {"a": None}}):
        with pytest.raises(UnsupportedValueError):
            convert(path, dtype=bad)


def test_scatter_follows_the_same_rules(path, client):
    state = {"w": torch.rand(4), "v": torch.rand(4), "step": torch.tensor(1001.0)}
    zshard.save_sharded(path, state)
    rows, rules = zshard.Sharding({"x": 2}, {"*": ["x"]}), {"v": None, "*": torch.float16}
    second = zshard.scatter(path, rows, client=client, dtype=rules, framework="numpy")[1].result()
    expected = {"w": state["w"][2:].half(), "v": state["v"][2:], "step": state["step"]}
    assert_same(second, {name: tensor.numpy() for name, tensor in expected.items()})


@pytest.mark.parametrize("verb", ["reshard", "export"])
def test_the_flag_can_be_repeated(tmp_path, path, mixed, verb, capsys):
    def run(*dtypes):
        flags = [f"--dtype={dtype}" for dtype in dtypes]
        return main([verb, str(path), str(tmp_path / "out"), "--overwrite", *flags])

    assert run("bf16", "norm=none", "h*=float64") == 0
    found = types(zshard.open(tmp_path / "out"))
    assert [found[name] for name in ("embed", "norm", "head")] == ["bfloat16", "float32", "float64"]
    assert run("bf16", "fp16") == 0 and zshard.open(tmp_path / "out")["norm"].dtype == "float16"
    assert run("norm=bf16", "norm=fp16") == run("nrm=bf16") == run("norm=") == 2
    assert "--dtype has patterns that match nothing" in capsys.readouterr().err
