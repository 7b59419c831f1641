"""What a hub model's config.json says about its quantization."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping

from zshard.errors import CorruptCheckpointError
from zshard.formats.hub.model_config import CONFIG, encode
from zshard.geometry.box import Shape

_KEY = "quantization_config"
_MODELOPT = "hf_quant_config.json"  # inference servers take a model with this for a quantized one


class QuantizationConfig:
    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._settings: list[object] = []  # a model of several parts may have them in each

        def without_settings(members: dict[str, object]) -> dict[str, object]:
            if settings := members.pop(_KEY, None):
                self._settings.append(settings)
            return members

        data = files.get(CONFIG, b"{}")
        try:
            self._rest = json.loads(data, object_hook=without_settings)
        except (ValueError, RecursionError) as error:
            raise CorruptCheckpointError(f"{CONFIG} is not valid JSON: {error}") from None

    def __bool__(self) -> bool:
        return bool(self._settings)

    def block_shapes(self) -> set[Shape]:
        return {shape for settings in self._settings for shape in _block_shapes(settings)}

    def removal(self) -> dict[str, bytes | None]:
        """The changes to the files that make them those of a plain model."""
        return {_MODELOPT: None, CONFIG: encode(self._rest)} if self else {_MODELOPT: None}


def _block_shapes(settings: object) -> Iterator[Shape]:
    for key, value in settings.items() if isinstance(settings, dict) else ():
        if key in ("weight_block_size", "block_structure"):
            if isinstance(value, list) and all(type(edge) is int and edge > 0 for edge in value):
                yield tuple(value)
        elif not key.endswith("activations"):
            yield from _block_shapes(value)
