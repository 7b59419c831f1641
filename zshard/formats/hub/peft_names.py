"""From the names that a PEFT model's tensors have in memory to those of its adapter file.

In memory a name says which adapter it belongs to, as in `q_proj.lora_A.default.weight`. In the file
it does not, and PEFT only warns of names that it cannot place.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping

from zshard.errors import MismatchError, UnsupportedValueError, listing, warn
from zshard.spec.values import Json

ADAPTER_CONFIG = "adapter_config.json"
_WRAPPER = "base_model.model."
# The methods whose files are just their tensors, renamed. Others compute, prune or share some.
_RENAMED_ONLY = {"LORA", "IA3", "LOHA", "LOKR", "BOFT", "OFT", "HRA", "FOURIERFT", "LN_TUNING"}
_PREFIXES = {"ADALORA": "lora_", "LOHA": "hada_"}  # of the others' layers, it is their own name
_IN_A_FILE = re.compile(r"base_model\.|prompt_embeddings|prefix_task_")
_EMBEDDING = re.compile(r"(^|[./])(embed_tokens|lm_head)\.")
_ORIGINAL = re.compile(r"\.(original_module|token_adapter\.base_layer)\.")


def adapter_names(
    names: Collection[str], config: Mapping[str, Json], *, from_peft: bool
) -> dict[str, str] | None:
    """The name in the file of each tensor that goes there. None if these are not an adapter's.

    With `from_peft`, the tensors come from such a file already.
    """
    method = str(config["peft_type"])
    prefix = re.escape(_PREFIXES.get(method, f"{method.lower()}_"))
    layers = rf"{prefix}\w+|modules_to_save|trainable_tokens_delta|prompt_encoder"
    # The greedy start finds the last such level, since a model's own modules may be named alike.
    own = re.compile(rf"((?:.*\.)?)({layers})(?:\.(?!weight$|bias$)([^.]+))?((?:\..*)?)")
    local = {name: name.rpartition("/")[2] for name in names}
    found = {name: match for name in names if (match := own.fullmatch(local[name]))}
    if not found and not all(map(_IN_A_FILE.match, local.values())):
        return None
    _require_one_group(names)
    adapters = sorted({match[3] for match in found.values() if match[3]})
    if method not in _RENAMED_ONLY:
        named = len(adapters) == 1 and all(match[3] for match in found.values())
        if not from_peft and (named or "default" in adapters or _has_base(local.values())):
            raise UnsupportedValueError(
                f"zshard cannot make PEFT's file from the tensors that {method} has in memory; "
                "load the checkpoint into the model, and call its save_pretrained"
            )
        return local
    if len(adapters) > 1:
        raise MismatchError(
            f"these tensors are of the adapters {listing(adapters)}, and PEFT's file holds one; "
            "leave the others out with select="
        )
    if adapters:
        kept = _without_the_base(local, found, config)
        local = {name: _in_file(found[name]) if name in found else local[name] for name in kept}
    return _from_the_wrapper(local)


def _from_the_wrapper(local: dict[str, str]) -> dict[str, str]:
    """Names that start where PEFT's model does, even if it lay inside another module."""
    starts = {name: f".{new}".find(f".{_WRAPPER}") for name, new in local.items()}
    owners = {local[name][:start] if start >= 0 else None for name, start in starts.items()}
    if len(owners) == 1 and None not in owners:
        return {name: local[name][start:] for name, start in starts.items()}
    if any(owners):
        raise MismatchError(
            "an adapter's file holds only the tensors of one PEFT model, and these are not all "
            f"under {listing(sorted(filter(None, owners)))}; choose the model's with select="
        )
    # A model that was given its adapter in place has no wrapper, but PEFT expects one.
    return {name: _WRAPPER + new for name, new in local.items()}


def _require_one_group(names: Collection[str]) -> None:
    if len(groups := dict.fromkeys(name.rpartition("/")[0] for name in names)) > 1:
        shown = dict.fromkeys(name.partition("/")[0] for name in names)
        raise MismatchError(
            f"an adapter's file holds only the model's tensors, and these are from "
            f"{listing(shown if len(shown) > 1 else groups, 3)}; choose the model with select="
        )


def _in_file(match: re.Match[str]) -> str:
    module, layer, _, rest = match.groups()
    if layer == "modules_to_save":
        return module + rest[1:]
    return module + layer + ("" if layer == "lora_magnitude_vector" else rest)


def _has_base(names: Iterable[str]) -> bool:
    """Whether the adapted layers' own weights are there. Even PEFT saves those of embeddings."""
    frozen = (name for name in names if ".base_layer." in name and not name.endswith(".bias"))
    return not all(map(_EMBEDDING.search, frozen))


def _without_the_base(
    local: Mapping[str, str], own: Collection[str], config: Mapping[str, Json]
) -> list[str]:
    """A state without the frozen weights holds only what was trained, so all of that stays."""
    names = [name for name in local if not _ORIGINAL.search(local[name])]
    if not _has_base(names):
        return names
    biases = str(config.get("bias"))

    def is_kept(name: str) -> bool:
        if name in own or (".base_layer." in name and _EMBEDDING.search(name)):
            return True
        if biases.endswith("_only"):
            return name.endswith(".base_layer.bias")
        return biases == "all" and name.endswith("bias")

    if left_out := [name for name in names if not is_kept(name)]:
        warn(
            f"as in PEFT, the adapter's file leaves out the base model: {listing(left_out, 2)}. If "
            "you changed any of those, save zshard.Trainable(model), all of which is exported"
        )
    return list(filter(is_kept, names))
