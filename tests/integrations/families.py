"""Tiny random models of transformers' families, made by shrinking their default configs."""

import torch
import transformers
from transformers.models.auto import modeling_auto

_SIZES = {
    32: "hidden_size d_model n_embd embed_dim embedding_size out_hidden_size projection_dim",
    48: "intermediate_size ffn_dim ffn_hidden_size encoder_ffn_dim decoder_ffn_dim d_ff "
    "intermediate_size_mlp dense_intermediate_size",
    24: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size",
    2: "num_hidden_layers num_layers n_layer depth encoder_layers decoder_layers "
    "num_decoder_layers num_experts_per_tok",
    4: "num_attention_heads num_heads n_head num_key_value_heads encoder_attention_heads "
    "decoder_attention_heads linear_num_key_heads linear_num_value_heads",
    8: "head_dim d_kv kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim "
    "linear_key_head_dim linear_value_head_dim",
    12: "num_experts num_local_experts n_routed_experts",  # so that 10 must sort after 9
    1: "n_group topk_group first_k_dense_replace",
    100: "vocab_size",
}
_TINY = {name: size for size, names in _SIZES.items() for name in names.split()}
_HEADS = ["IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM"]


def _shrunk(config):
    settings = {}
    for name, value in config.to_dict().items():
        if isinstance(part := getattr(config, name, None), transformers.PreTrainedConfig):
            settings[name] = _shrunk(part)
        elif name in _TINY and type(value) is int and value:
            settings[name] = _TINY[name]
        elif name.endswith("token_id") and type(value) is int and value >= _TINY["vocab_size"]:
            settings[name] = 3
        elif name.endswith("layer_types") and value:
            settings[name] = [value[0], value[-1]]
        else:
            settings[name] = value
    return settings


def class_of(family):
    tables = [*(f"MODEL_FOR_{head}_MAPPING_NAMES" for head in _HEADS), "MODEL_MAPPING_NAMES"]
    found = (getattr(modeling_auto, table).get(family) for table in tables)
    return getattr(transformers, next(name for name in found if name))


def config_of(family, **settings):
    default = transformers.AutoConfig.for_model(family)
    return type(default).from_dict(_shrunk(default) | settings)


def tiny(family, seed=0, **settings):
    """No two of its tensors are equal, so none can be taken for another."""
    torch.manual_seed(seed)
    model = class_of(family)(config_of(family, **settings)).eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_(std=0.1)
    return model
