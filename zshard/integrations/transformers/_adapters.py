"""Which of a PEFT model's parameters a checkpoint can leave to the base model."""

from __future__ import annotations

from typing import Any

from zshard.handlers.torch import compat


def base_parameters(model: Any) -> dict[str, Any]:
    """The base model's frozen parameters. An adapter's are left out, since they may be random."""
    if not (adapters := getattr(model, "peft_config", None)):
        return {}
    return {
        compat.without_wrappers(name): parameter
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if not parameter.requires_grad and adapters.keys().isdisjoint(name.split("."))
    }


def unchanged_parameters(model: Any) -> list[str]:
    """The names of the frozen parameters that loading the base model again would restore."""
    if not (frozen := base_parameters(model)):
        return []
    resized = {id(p) for layer in _resized_embeddings(model) for p in layer.parameters()}
    return [name for name, parameter in frozen.items() if id(parameter) not in resized]


def _resized_embeddings(model: Any) -> list[Any]:
    """The embeddings, if the vocabulary has been resized, since new tokens' rows are random.

    If the base model's vocabulary cannot be found, it is taken to have been resized.
    """
    if not hasattr(model, "get_input_embeddings") or _has_its_first_vocabulary(model.config):
        return []
    try:
        layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    except NotImplementedError:
        return []
    return [layer for layer in layers if layer is not None]


def _has_its_first_vocabulary(config: Any) -> bool:
    if not config.name_or_path:
        return False
    try:
        base = type(config).from_pretrained(config.name_or_path, local_files_only=True)
    except (OSError, ValueError):
        return False
    return (
        len({getattr(each.get_text_config(), "vocab_size", None) for each in (base, config)}) == 1
    )
