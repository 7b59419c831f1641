"""to_hub_names."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from zshard.browse.checkpoint import Checkpoint, Source, contents_of
from zshard.engine import views
from zshard.engine.array import Array, arrays_in, located_arrays
from zshard.engine.compare import are_equal
from zshard.errors import MismatchError, UnsupportedValueError, listing
from zshard.formats.hub.model_config import CONFIG
from zshard.formats.hub.quantization_config import QuantizationConfig
from zshard.handlers.torch.hub_names import to_hub
from zshard.tree import trees
from zshard.tree.trees import Tree

# Models with different heads may have the same tensors, so the usual heads are tried first.
_USUAL_HEADS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM")


def to_hub_names(ckpt: Source, config: PreTrainedConfig) -> Checkpoint:
    """A model's tensors as `save_pretrained` names and divides them, as views, ready for `export`.

    Args:
        ckpt: A checkpoint, or its path, that holds the model's state dict at any level. All else in
            it, such as an optimizer, is left out.
        config: The model's config, which becomes the result's `config.json`. Its `architectures`
            names the class; without that, the class is the first whose tensors are all there.
    """
    if not isinstance(config, PreTrainedConfig):
        raise UnsupportedValueError(
            f"to_hub_names takes a config, such as model.config, not a {type(config).__name__}"
        )
    contents = contents_of(ckpt, None)
    model, arrays = _find_model(contents.tree, config)
    for name, source in model.all_tied_weights_keys.items():
        if name in arrays and source in arrays and are_equal(arrays[name], arrays[source]):
            del arrays[name]
    for name in model._keys_to_ignore_on_save or ():
        arrays.pop(name, None)
    stored = set(arrays.values())
    tree = {
        name: array if array in stored else views.named(array, name)
        for name, array in to_hub(model, arrays).items()
    }
    model.config.architectures = [type(model).__name__]
    own = {CONFIG: model.config.to_json_string().encode()}
    # The tensors are a plain model's, though its config may have come from a quantized folder.
    files = {**own, **QuantizationConfig(own).removal()}
    return Checkpoint(contents.derived(tree).with_files(files))


def _find_model(tree: Tree, config: PreTrainedConfig) -> tuple[PreTrainedModel, dict[str, Array]]:
    groups = dict.fromkeys(path[:-1] for path, _ in located_arrays(tree).values())
    dicts = {trees.name_of(path): arrays_in(trees.at(tree, path)) for path in groups}
    nearest: tuple[int, str] | None = None
    for kind in _classes_for(config):
        with torch.device("meta"):
            model = kind(copy.deepcopy(config))
        shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        faults = {group: _faults(model, shapes, arrays) for group, arrays in dicts.items()}
        fitting = [group for group, found in faults.items() if not found]
        if len(fitting) > 1:
            raise MismatchError(
                f"{listing(fitting)} each hold this model; drop all but one with assign()"
            )
        if fitting:
            return model, dicts[fitting[0]]
        for group, found in faults.items():
            where = f"{group!r} is not" if group else "it is not"
            why = len(found), f"{where} a {kind.__name__}: {'; '.join(found[:3])}"
            nearest = min(nearest or why, why)
    raise MismatchError(
        f"the checkpoint has no {config.model_type!r} model under that model's own names"
        + (f"; {nearest[1]}" if nearest else "")
    )


def _faults(
    model: PreTrainedModel, shapes: Mapping[str, object], arrays: Mapping[str, Array]
) -> list[str]:
    optional = {*model.all_tied_weights_keys, *(model._keys_to_ignore_on_save or ())}
    faults = [f"it lacks {n!r}" for n in shapes if n not in arrays and n not in optional]
    for name, array in arrays.items():
        if name not in shapes:
            faults.append(f"the model has no {name!r}")
        elif array.shape != shapes[name]:
            faults.append(f"{name!r} has shape {array.shape}, not {shapes[name]}")
    return faults


def _classes_for(config: PreTrainedConfig) -> Iterator[type[PreTrainedModel]]:
    """The model classes to try, beginning with those that the config names.

    Others follow, since the model may have been given another head after its config was written.
    """
    tables = [name for name in dir(modeling_auto) if name.endswith("MAPPING_NAMES")]
    usual = [f"MODEL_FOR_{head}_MAPPING_NAMES" for head in _USUAL_HEADS]
    names = list(config.architectures or ())
    for table in (*usual, *(name for name in tables if name.startswith("MODEL_"))):
        listed = getattr(modeling_auto, table).get(config.model_type, ())
        names += [listed] if isinstance(listed, str) else listed
    parts = {type(getattr(config, name, None)) for name in config.sub_configs}
    for name in dict.fromkeys(names):
        kind = getattr(transformers, name, None)
        # A multimodal family also lists the class of its text part, which takes a part's config.
        if isinstance(kind, type) and getattr(kind, "config_class", None) not in parts:
            yield kind
