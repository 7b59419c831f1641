"""For Hugging Face transformers: a `Trainer` in place of its own, and the hub's names."""

from zshard.integrations.transformers._hub_names import to_hub_names
from zshard.integrations.transformers._trainer import Trainer

__all__ = ["Trainer", "to_hub_names"]
