"""A hub folder loads as `from_pretrained` loads it, and `to_hub_names` gives that folder back."""

import copy
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

import zshard
from tests.integrations.families import class_of, config_of, tiny
from tests.ranks import run_ranks
from tests.support import assert_same, bytes_read_by, on_linux
from zshard import MismatchError, UnsupportedValueError, ZshardWarning
from zshard.engine.views.resizing import Zeros
from zshard.handlers.torch.hub_names import to_hub
from zshard.handlers.torch.view_tensors import NoViewError, ViewTensor
from zshard.integrations.transformers import to_hub_names

EXPERTS = """mixtral qwen2_moe qwen3_moe qwen3_next olmoe phimoe granitemoe deepseek_v3 glm4_moe
    jamba ernie4_5_moe minimax_m2 kimi_linear gpt_oss"""
MULTIMODAL = "llava qwen2_5_vl qwen3_vl_moe gemma3 paligemma mllama kimi_k25 qwen2_audio"
DENSE = "llama gpt2 gpt_neox bert t5 marian vit nomic_bert molmo2_text hrm_text lara_mini"


def fresh(model, device="cpu"):
    with torch.device(device):
        return type(model)(copy.deepcopy(model.config)).eval()


def tensors_of(model):
    found = dict(model.named_buffers()) | model.state_dict()
    return {n: t.full_tensor() if isinstance(t, DTensor) else t for n, t in sorted(found.items())}


def assert_as_from_pretrained(model, folder, kind=None):
    assert_same(tensors_of(model), tensors_of((kind or type(model)).from_pretrained(folder)))


def weights_in(folder):
    return dict(sorted(load_file(folder / "model.safetensors").items()))


def rewrite(folder, change):
    weights = {name: tensor.clone() for name, tensor in change(weights_in(folder)).items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("family", f"{EXPERTS} {MULTIMODAL} {DENSE}".split())
def test_a_family_loads_and_exports(family, tmp_path):
    hub, saved, out = tmp_path / "hub", tmp_path / "saved", tmp_path / "out"
    (model := tiny(family)).save_pretrained(hub)
    expected = tensors_of(type(model).from_pretrained(hub))
    for device in ("meta", "cpu"):
        assert_same(tensors_of(loaded := zshard.load_sharded(hub, fresh(model, device))), expected)

    zshard.save_sharded(saved, {"model": loaded, "step": 1}, layout="packed")
    again = zshard.load_sharded(saved, {"model": fresh(model)})["model"]
    assert_same(tensors_of(again), expected)
    zshard.export(to_hub_names(zshard.open(saved), model.config), out)
    assert_same(weights_in(out), weights_in(hub))
    assert transformers.AutoConfig.from_pretrained(out).architectures == [type(model).__name__]


def under_fsdp2(model, mesh):
    for module in (*model.get_decoder().layers, model.model, model):
        fully_shard(module, mesh=mesh)


def under_tensor_parallelism(model, mesh):
    plan = dict.fromkeys(["self_attn.q_proj", "self_attn.k_proj"], ColwiseParallel())
    for layer in model.get_decoder().layers:
        parallelize_module(layer, mesh, plan | {"self_attn.o_proj": RowwiseParallel()})
    split_experts(model, mesh, {"gate_up_proj": 1, "down_proj": 2})


def split_experts(model, mesh, dims=None):
    for module in (module for name, module in model.named_modules() if name.endswith("experts")):
        for name, weight in list(module.named_parameters()):
            placement = Shard(dims[name] if dims else 0)
            setattr(module, name, torch.nn.Parameter(distribute_tensor(weight, mesh, [placement])))


def load_sharded_models(rank, folders):
    mesh = init_device_mesh("cpu", (3,))
    for folder in folders:
        config = transformers.AutoConfig.from_pretrained(folder)
        whole = getattr(transformers, config.architectures[0]).from_pretrained(folder)
        for shard, device, collective in [
            (under_fsdp2, "meta", False),
            (under_tensor_parallelism, "cpu", True),
            (split_experts, "cpu", False),
        ]:
            shard(model := fresh(whole, device), mesh)
            zshard.load_sharded(folder, model, collective=collective)
            assert_same(tensors_of(model), tensors_of(whole))
    experts = {n: w for n, w in zshard.open(folders[0]).items() if ".experts." in n}
    whole = transformers.AutoModelForCausalLM.from_pretrained(folders[0])
    split_experts(model := fresh(whole), mesh)
    own = bytes_read_by(lambda: zshard.load_sharded(folders[0], model, select=list(experts)))
    model = fresh(whole)
    shared = bytes_read_by(lambda: zshard.load_sharded(folders[0], model, collective=True))
    assert_same(tensors_of(model), tensors_of(whole))
    return own / sum(w.nbytes for w in experts.values()), shared / zshard.open(folders[0]).nbytes


@on_linux
def test_three_ranks_read_their_own_parts_of_a_hub_folder(tmp_path):
    families = {"mixtral": {"intermediate_size": 768}, "qwen3_vl_moe": {}, "llava": {}}
    for family, settings in families.items():
        tiny(family, **settings).save_pretrained(tmp_path / family)
    own, shared = zip(
        *run_ranks(3, load_sharded_models, [tmp_path / f for f in families]), strict=True
    )
    assert own == pytest.approx([1 / 3] * 3, rel=0.05)
    assert sum(shared) < 1.1


@pytest.fixture
def mixtral(path):
    (model := tiny("mixtral")).save_pretrained(path, max_shard_size="10GB")
    return model


def test_hub_names_are_known_in_any_format_and_under_any_wrapper(mixtral, path, tmp_path):
    copied = zshard.reshard(path, tmp_path / "copy", rename={"": "model/"})
    zshard.load_sharded(copied, {"model": torch.compile(model := fresh(mixtral))})
    assert_as_from_pretrained(model, path)


def test_a_base_model_and_its_head_load_from_each_other(mixtral, path, tmp_path):
    base = zshard.load_sharded(path, fresh(mixtral).model, select="model.*")
    assert_as_from_pretrained(base, path)
    base.save_pretrained(tmp_path / "base")
    with pytest.warns(ZshardWarning, match="lacks 'lm_head.weight'"):
        model = zshard.load_sharded(tmp_path / "base", fresh(mixtral), strict=False)
    assert_as_from_pretrained(model.model, path)


def test_select_goes_by_the_stored_names(mixtral, path):
    model = fresh(mixtral)
    before = copy.deepcopy(model.state_dict())
    zshard.load_sharded(path, model, select="*layers.1.*")
    for name, tensor in model.state_dict().items():
        assert_same(tensor, (mixtral.state_dict() if "layers.1." in name else before)[name])


@pytest.mark.parametrize(
    ("lost", "match"),
    [("experts.11.w1", "Concatenate.*do not fit"), ("experts.11.", "stored as a tensor of shape")],
)
def test_a_missing_expert_is_an_error(mixtral, path, lost, match):
    rewrite(path, lambda weights: {n: t for n, t in weights.items() if lost not in n})
    with pytest.raises(MismatchError, match=match):
        zshard.load_sharded(path, fresh(mixtral), strict=False)


@pytest.mark.parametrize(("old", "new"), [("experts.3.", "experts.12."), ("3.w3", "13.w3")])
def test_a_gap_in_the_experts_numbers_is_an_error(mixtral, path, old, new):
    rewrite(path, lambda weights: {n.replace(old, new): t for n, t in weights.items()})
    with pytest.raises(MismatchError, match="numbered"):
        zshard.load_sharded(path, fresh(mixtral))


def test_float8_experts_load_only_with_their_scales(mixtral, path):
    def quantized(weights):
        for name in [name for name in weights if ".experts." in name]:
            weights[name] = (weights[name] * 4).to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = torch.full((1, 1), 0.25)
        return weights

    rewrite(path, quantized)
    with pytest.raises(MismatchError, match="dequantize"):
        zshard.load_sharded(path, fresh(mixtral), strict=False)
    model = zshard.load_sharded(zshard.open(path).dequantize("float32"), fresh(mixtral))
    found, plain = (each.model.layers[1].mlp.experts.gate_up_proj for each in (model, mixtral))
    assert torch.equal(found, (plain * 4).to(torch.float8_e4m3fn).float() / 4)


def test_buffers_that_a_model_no_longer_has_are_skipped(path):
    (model := tiny("gpt2")).save_pretrained(path)
    rewrite(path, lambda weights: weights | {"transformer.h.0.attn.bias": torch.ones(4, 4)})
    assert_as_from_pretrained(zshard.load_sharded(path, fresh(model)), path)
    rewrite(path, lambda weights: weights | {"transformer.h.0.attn.more": torch.ones(4, 4)})
    with pytest.raises(MismatchError, match="attn.more"):
        zshard.load_sharded(path, fresh(model))


def test_old_names_load_unless_the_new_ones_are_there_too(path):
    (model := tiny("bert")).save_pretrained(path)
    rewrite(path, lambda w: {n.replace("Norm.weight", "Norm.gamma"): t for n, t in w.items()})
    assert_as_from_pretrained(zshard.load_sharded(path, fresh(model)), path)
    rewrite(path, lambda w: w | {n.replace("gamma", "weight"): t for n, t in w.items()})
    with pytest.raises(MismatchError, match="both"):
        zshard.load_sharded(path, fresh(model))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_head_that_only_the_config_ties_is_untied(path, tmp_path, device):
    (model := tiny("t5")).save_pretrained(path)
    rewrite(path, lambda weights: weights | {"lm_head.weight": weights["shared.weight"] + 1})
    with pytest.warns(ZshardWarning, match="'lm_head.weight' is tied by the config"):
        loaded = zshard.load_sharded(path, fresh(model, device))
    assert_as_from_pretrained(loaded, path)
    assert loaded.encoder.embed_tokens.weight is loaded.shared.weight
    zshard.save_sharded(tmp_path / "saved", loaded)
    zshard.export(to_hub_names(tmp_path / "saved", loaded.config), tmp_path / "out")
    assert_same(weights_in(tmp_path / "out"), weights_in(path))

    rewrite(path, lambda weights: weights | {"spare": torch.ones(1)})
    with pytest.raises(MismatchError, match="spare"):
        zshard.load_sharded(path, model)
    assert model.lm_head.weight is model.shared.weight
    state = {"model": model, "optim": torch.optim.SGD(model.parameters())}
    with pytest.raises(MismatchError, match="tied here"):
        zshard.load_sharded(path, state, rename={"": "model/"}, strict=False)


def test_to_hub_names_finds_the_class_and_the_model_or_says_why_not(mixtral, tmp_path):
    zshard.save_sharded(tmp_path / "saved", {"model": mixtral, "ema": fresh(mixtral)})
    stored, config = zshard.open(tmp_path / "saved"), copy.deepcopy(mixtral.config)
    with pytest.raises(MismatchError, match="'model', 'ema' each hold"):
        to_hub_names(stored, config)
    config.architectures, stored = None, stored.assign({"ema": None})
    zshard.export(to_hub_names(stored, config), tmp_path / "out")
    assert_as_from_pretrained(mixtral, tmp_path / "out", transformers.AutoModelForCausalLM)
    config.vocab_size += 1
    with pytest.raises(MismatchError, match=r"has shape \(100, 32\), not \(101, 32\)"):
        to_hub_names(stored, config)
    with pytest.raises(UnsupportedValueError, match="takes a config"):
        to_hub_names(stored, "config.json")


class Doubling(loading.ConversionOps):
    def convert(self, input_dict, target_patterns, **_):
        ((tensor,),) = input_dict.values()
        return {target_patterns[0]: tensor * 2}


def test_an_operation_that_is_no_view_is_refused_by_name(mixtral, path, monkeypatch):
    table = [loading.WeightConverter("half_head", "lm_head", [Doubling()])]
    monkeypatch.setattr(
        "zshard.handlers.torch.hub_names.get_model_conversion_mapping", lambda _: table
    )
    rewrite(path, lambda w: {n.replace("lm_head", "half_head"): t for n, t in w.items()})
    with pytest.raises(UnsupportedValueError, match="'lm_head.weight' with Doubling, whose 'mul'"):
        zshard.load_sharded(path, fresh(mixtral))


@pytest.fixture
def tensor_and_stand_in(path):
    zshard.save_sharded(path, {"w": (tensor := torch.randn(4, 1, 6, 4))})
    return tensor, ViewTensor.of(zshard.open(path)["w"]._array)


@pytest.mark.parametrize(
    "function",
    [
        lambda t: t.transpose(0, 3).contiguous(),
        lambda t: t.mT.reshape(-1, 2, 3).permute(2, 0, 1).flatten(1),
        lambda t: torch.cat(t.chunk(4, dim=-2)[::-1], -2),
        lambda t: torch.stack(t.unbind(2), -1).squeeze(1).unflatten(-1, (2, -1)),
        lambda t: t[1:3, 0, -2, None, 1:],
        lambda t: t[3, 0, 5, 2],
        lambda t: t[2:2].clone(),
        lambda t: torch.cat([t.to(torch.bfloat16), t.new_zeros(2, *t.shape[1:])]),
        lambda t: loading.Interleave(2).convert({"a": [t]}, ["a"], ["b"])["b"],
    ],
)
def test_torchs_functions_become_views(tensor_and_stand_in, function):
    tensor, stand_in = tensor_and_stand_in
    found = zshard.LazyArray("w", function(stand_in).array)[...]
    assert_same(torch.as_tensor(found), function(tensor))


@pytest.mark.parametrize(
    "function",
    [
        lambda t: t.mul_(2),
        lambda t: t[::2],
        lambda t: t[:, :, ::4],
        lambda t: t[:, :, [0, 3]],
        lambda t: t.view(torch.int32),
        lambda t: t.flip(0),
        lambda t: torch.cat([t, torch.ones(t.shape)]),
    ],
)
def test_a_function_that_is_no_view_is_never_taken_for_one(tensor_and_stand_in, function):
    with pytest.raises(NoViewError):
        function(tensor_and_stand_in[1])


def test_the_refusals_that_the_manual_lists(path):
    kind = "inkling2_loop_text"
    with torch.device("meta"):
        model = class_of(kind)(config_of(kind, unpadded_vocab_size=90))
    zshard.save_sharded(path, {"w": torch.zeros(1)})
    like = zshard.open(path)["w"]._array
    arrays = {name: Zeros(like, tuple(each.shape)) for name, each in model.state_dict().items()}
    with pytest.raises(UnsupportedValueError, match="Inkling2LoopMergeMessageQueries"):
        to_hub(model, arrays)
    experts = next(
        r
        for r in get_model_conversion_mapping(model)
        if "Dequantize" in str(getattr(r, "operations", ""))
    )
    for pattern in experts.source_patterns:
        experts.add_tensor("w", pattern, pattern, ViewTensor.of(Zeros(like, (2, 4, 32))))
    with pytest.raises(NoViewError):
        experts.convert("w", model=model)


@pytest.mark.parametrize(
    ("family", "stored", "own"),
    [("mixtral", "block_sparse_moe", "mlp"), ("nomic_bert", "Wqkv", "[qkv]_proj")],
)
def test_select_leaves_out_what_the_model_names_otherwise(path, family, stored, own):
    (saved := tiny(family)).save_pretrained(path)
    before = copy.deepcopy((model := fresh(saved)).state_dict())
    zshard.load_sharded(path, model, select=lambda name: stored not in name)
    for name, tensor in model.state_dict().items():
        assert_same(tensor, (before if re.search(own, name) else saved.state_dict())[name])


def test_resize_never_takes_a_tensor_for_a_transposed_one(path):
    zshard.save_sharded(path, saved := tiny("qwen3_vl_moe"))
    config = copy.deepcopy(saved.config)
    config.text_config.num_experts = config.text_config.num_local_experts = 16
    model, stored = type(saved)(config), zshard.open(path)
    with pytest.raises(MismatchError, match="resize= cannot load it"):
        zshard.load_sharded(stored, model, resize="*mlp*")
    experts = {name: w for name, w in stored.items() if ".experts." in name}
    grown = {name: zshard.concatenate([w, w.narrow(0, 0, 4)]) for name, w in experts.items()}
    zshard.load_sharded(stored.assign(grown), model, resize="*mlp*")
    for name in experts:
        assert_same(model.state_dict()[name][:12], saved.state_dict()[name])

    transposed = stored.assign({name: w.transpose(0, 2, 1) for name, w in experts.items()})
    assert_same(tensors_of(zshard.load_sharded(transposed, fresh(saved))), tensors_of(saved))


def test_buffers_that_to_empty_left_unset_are_warned_of(mixtral, path):
    model = fresh(mixtral, "meta").to_empty(device="cpu")
    model.model.rotary_emb.inv_freq.zero_()
    with pytest.warns(ZshardWarning, match="rotary_emb.inv_freq.*to_empty"):
        zshard.load_sharded(path, model)
    zshard.load_sharded(path, fresh(mixtral).bfloat16().float())


def test_a_models_own_initialisation_cannot_reach_what_was_loaded(mixtral, path):
    class ZeroHead(transformers.MixtralForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.gain = torch.nn.Module()
            self.gain.register_buffer("value", torch.full((), 3.0), persistent=False)

        def _init_weights(self, module):
            self.lm_head.weight.data.zero_()
            if hasattr(module, "value"):
                module.value.fill_(3)

    with torch.device("meta"):
        model = ZeroHead(mixtral.config)
    zshard.load_sharded(path, model)
    assert model.gain.value == 3
    assert_same(model.lm_head.weight, mixtral.lm_head.weight)


def test_a_plain_model_is_not_exported_as_a_quantized_one(mixtral, tmp_path):
    zshard.save_sharded(tmp_path / "saved", mixtral)
    mixtral.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    zshard.export(to_hub_names(tmp_path / "saved", mixtral.config), tmp_path / "out")
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()
    assert_as_from_pretrained(mixtral, tmp_path / "out")
