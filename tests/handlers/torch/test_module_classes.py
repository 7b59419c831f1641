"""Every module class of torch loads as its own `load_state_dict` loads it."""

import inspect
from functools import partial

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn import qat, quantized
from torch.ao.nn.quantized import dynamic
from torch.nn.utils import parametrizations, prune

import zshard
from tests.handlers.torch.oracle import FORMATS, assert_loads_as_torch_does, seeded
from zshard.tree import trees

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:torch", "ignore::DeprecationWarning", "ignore::FutureWarning"
)

# A value for each argument that some constructor requires.
ARGUMENTS = {
    **dict.fromkeys(["in_features", "in1_features", "in2_features", "out_features"], 4),
    **dict.fromkeys(["in_channels", "out_channels", "num_channels", "num_features"], 4),
    **dict.fromkeys(["input_size", "hidden_size", "embed_dim", "embedding_dim", "d_model"], 4),
    **dict.fromkeys(["normalized_shape", "num_embeddings", "dim_feedforward", "n_classes"], 4),
    **dict.fromkeys(["kernel_size", "num_groups", "num_heads", "nhead", "output_size"], 2),
    **dict.fromkeys(["padding", "size", "groups", "upscale_factor", "downscale_factor"], 1),
    **dict.fromkeys(["threshold", "value", "norm_type", "negative_slope"], 1.0),
    "num_classes": 4,
    "obs_or_fqs": [],
    "derive_qparams_fn": print,
    "scale": 0.25,
    "output_scale": 0.25,
    "zero_point": 3,
    "output_zero_point": 3,
    "cutoffs": [2],
    "dim": 1,
    "unflattened_size": (2, 2),
    "dtype": torch.quint8,
    "weight": lambda: nn.Parameter(torch.randn(4)),
    "bias": lambda: nn.Parameter(torch.randn(4)),
    "encoder_layer": lambda: nn.TransformerEncoderLayer(4, 2, 4),
    "decoder_layer": lambda: nn.TransformerDecoderLayer(4, 2, 4),
    "num_layers": 2,
}
QCONFIG = {"qconfig": quantization.get_default_qat_qconfig("qnnpack")}
EMBEDDING_QCONFIG = {"qconfig": quantization.default_embedding_qat_qconfig}
# Optional arguments, without which a class has no state or is large.
OPTIONS = {
    nn.Transformer: {
        "d_model": 4,
        "nhead": 2,
        "dim_feedforward": 4,
        "num_encoder_layers": 1,
        "num_decoder_layers": 1,
    },
    nn.TransformerEncoderLayer: {"dim_feedforward": 4},
    nn.TransformerDecoderLayer: {"dim_feedforward": 4},
    nn.AdaptiveLogSoftmaxWithLoss: {"div_value": 2.0},
    nn.FractionalMaxPool2d: {"output_size": 1},
    nn.FractionalMaxPool3d: {"output_size": 1},
    **{
        getattr(nn, f"InstanceNorm{n}d"): {"affine": True, "track_running_stats": True}
        for n in "123"
    },
    **dict.fromkeys([qat.Conv1d, qat.Conv2d, qat.Conv3d, qat.Linear], QCONFIG),
    **dict.fromkeys([qat.Embedding, qat.EmbeddingBag], EMBEDDING_QCONFIG),
}
RECURRENT = ("RNN", "LSTM", "GRU", "RNNCell", "LSTMCell", "GRUCell")
NOT_COVERED = {
    **dict.fromkeys(
        [nn.Module, nn.RNNBase, nn.RNNCellBase, quantization.ObserverBase],
        "only a base class",
    ),
    quantization.FakeQuantizeBase: "only a base class",
    quantization.UniformQuantizationObserverBase: "only a base class",
    nn.DataParallel: "a wrapper, whose prefix zshard leaves out on purpose",
    **dict.fromkeys(
        [quantized.Embedding, quantized.EmbeddingBag],
        "its weight is quantized by channel, which zshard refuses",
    ),
    **dict.fromkeys(
        [getattr(dynamic, name) for name in RECURRENT[1:]],
        "its state dict holds TorchScript objects, which only a pickle can store",
    ),
    **dict.fromkeys(
        [quantized.LSTM, quantized.MultiheadAttention],
        "only conversion makes one, out of the layers that are covered",
    ),
}


def build(kind):
    def value(name):
        return ARGUMENTS[name]() if inspect.isfunction(ARGUMENTS[name]) else ARGUMENTS[name]

    parameters = inspect.signature(kind.__init__).parameters.values()
    required = [
        p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    if kind.__name__ in RECURRENT:
        return kind(4, 4)
    if kind.__name__ == "BatchNorm2d" and kind.__module__.startswith("torch.ao"):
        return kind(4)
    return kind(**{name: value(name) for name in required[1:]} | OPTIONS.get(kind, {}))


def layer():
    return nn.Linear(4, 4)


def tied():
    model = nn.Sequential(layer(), layer())
    model[1].weight = model[0].weight
    return model


def observed():
    model = nn.Sequential(quantization.QuantStub(), layer(), quantization.DeQuantStub())
    model.qconfig = quantization.default_qat_qconfig._replace(
        weight=quantization.default_weight_fake_quant
    )
    return quantization.prepare_qat(model)


def converted():
    (model := observed())(torch.randn(4, 4))
    return quantization.convert(model.eval())


def fixed_observer():
    return quantization.FixedQParamsObserver.with_args(scale=0.5, zero_point=1)


BY_HAND = {
    nn.Sequential: lambda: nn.Sequential(layer(), nn.BatchNorm1d(4)),
    nn.ModuleList: lambda: nn.ModuleList([layer()]),
    nn.ModuleDict: lambda: nn.ModuleDict({"a": layer()}),
    nn.ParameterList: lambda: nn.ParameterList([torch.randn(2)]),
    nn.ParameterDict: lambda: nn.ParameterDict({"a": torch.randn(2)}),
    nn.CrossEntropyLoss: lambda: nn.CrossEntropyLoss(torch.rand(4)),
    nn.NLLLoss: lambda: nn.NLLLoss(torch.rand(4)),
    quantization.QuantWrapper: lambda: quantization.QuantWrapper(layer()),
    quantization.FixedQParamsFakeQuantize: lambda: quantization.FixedQParamsFakeQuantize(
        fixed_observer()
    ),
}
RECIPES = {
    "weight_norm": lambda: nn.utils.weight_norm(layer()),
    "spectral_norm": lambda: nn.utils.spectral_norm(layer()),
    **{
        f"parametrizations.{name}": lambda name=name: getattr(parametrizations, name)(layer())
        for name in ("weight_norm", "spectral_norm", "orthogonal")
    },
    "pruned": lambda: prune.random_unstructured(layer(), "weight", 0.5),
    "tied": tied,
    "averaged": lambda: torch.optim.swa_utils.AveragedModel(layer()),
    "traced by fx": lambda: torch.fx.symbolic_trace(nn.Sequential(layer())),
    "scripted": lambda: torch.jit.script(nn.Sequential(layer())),
    "observed": observed,
    "converted": converted,
    "dynamic": lambda: quantization.quantize_dynamic(nn.Sequential(layer())),
}

CLASSES = {
    f"{namespace.__name__.removeprefix('torch.')}.{name}": kind
    for namespace in (nn, quantized, dynamic, qat, quantization)
    for name, kind in vars(namespace).items()
    if inspect.isclass(kind) and issubclass(kind, nn.Module)
}
MAKERS = RECIPES | {
    name: BY_HAND.get(kind, partial(build, kind))
    for name, kind in CLASSES.items()
    if kind not in NOT_COVERED and not inspect.isabstract(kind)
}
NEVER_CALLED = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def inputs_for(make):
    """The first of some likely inputs that the module takes."""
    floats = [seeded(lambda n=n: torch.randn([4] * n), 0) for n in range(2, 6)]
    indices = torch.arange(4)
    for inputs in (
        *((x,) for x in floats),
        *((torch.quantize_per_tensor(x, 0.1, 64, torch.quint8),) for x in floats),
        (floats[0],) * 2,
        (floats[0],) * 3,
        (indices.view(2, 2),),
        (floats[0], indices),
    ):
        try:
            make()(*inputs)
        except (RuntimeError, ValueError, TypeError, AssertionError, IndexError):
            continue
        return inputs
    return None


def trained(make, inputs):
    module = seeded(make, 0)
    if inputs is not None:
        module(*inputs)
    for parameter in module.parameters():
        parameter.data.normal_()
    if type(module).__module__.startswith("torch.ao.nn.quantized"):
        if hasattr(module, "set_weight_bias") and hasattr(module, "weight"):
            weight = torch.quantize_per_tensor(
                torch.randn(module.weight().shape), 0.1, 0, torch.qint8
            )
            module.set_weight_bias(weight, torch.randn(4))
        if isinstance(getattr(module, "scale", None), float):
            module.scale = 0.125
    return module


def forms_for(state_dict):
    """Only zshard's own format is read with quantized tensors, and safetensors has only tensors."""
    leaves = [leaf for _, leaf in trees.leaves(state_dict)]
    if any(torch.is_tensor(leaf) and leaf.is_quantized for leaf in leaves):
        return FORMATS[:1]
    return FORMATS if all(map(torch.is_tensor, state_dict.values())) else FORMATS[:2]


@pytest.mark.parametrize("name", MAKERS)
def test_a_class_loads_as_in_torch(tmp_path, name):
    """A class that is new in torch fails here until it can be built, or is listed with a reason."""
    make = MAKERS[name]
    if not (module := make()).state_dict():
        assert not [*module.parameters(), *module.buffers()]
        return
    inputs = inputs_for(make)
    assert inputs or isinstance(module, (*NEVER_CALLED, quantized.QFunctional))
    saved = trained(make, inputs)
    if "LazyInstanceNorm" in name:
        inputs = None  # after torch's own load, its forward still expects no features
    for form in forms_for(saved.state_dict()):
        assert_loads_as_torch_does(saved, make, tmp_path / form, form, inputs)


@pytest.mark.parametrize("make", [partial(quantized.Embedding, 4, 4), partial(dynamic.LSTM, 4, 4)])
def test_the_classes_that_cannot_be_stored_are_refused(path, make):
    with pytest.raises(zshard.UnsupportedValueError, match="by channel|ScriptObject"):
        zshard.save_sharded(path, make())


def test_a_quantized_layer_in_a_torch_save_file_is_refused(path):
    torch.save(quantized.Conv1d(4, 4, 2).state_dict(), path)
    with pytest.raises(zshard.UnsupportedValueError, match="qtensor.*load it with torch"):
        zshard.load_sharded(path, quantized.Conv1d(4, 4, 2))
