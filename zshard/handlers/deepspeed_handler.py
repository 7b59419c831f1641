"""DeepSpeed's optimizers, which are refused: their state is flat partitions of many parameters."""

from zshard.errors import UnsupportedValueError
from zshard.handlers import table
from zshard.handlers.base import Handler
from zshard.handlers.context import LoadContext, SaveContext
from zshard.handlers.finish import Finish
from zshard.handlers.optional import is_a
from zshard.tree.trees import Path

# The base class of ZeRO's optimizers, and of those for bfloat16 and float16.
WRAPPER = table.TypeName("deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer")


def refusal(optimizer: object) -> UnsupportedValueError:
    return UnsupportedValueError(
        f"DeepSpeed keeps the state of this {type(optimizer).__name__} with its own master "
        "weights, and not by parameter. Take the optimizer out of the state, and use "
        "engine.save_checkpoint and engine.load_checkpoint for it"
    )


def refuse_if_wrapper(optimizer: object) -> None:
    if is_a(optimizer, *WRAPPER):
        raise refusal(optimizer)


class DeepSpeedOptimizerHandler(Handler[object]):
    def expand(self, value: object, path: Path, context: SaveContext) -> object:
        raise refusal(value)

    def bind(
        self, target: object, stored: object, path: Path, context: LoadContext, loose: bool
    ) -> Finish:
        raise refusal(target)


table.register(DeepSpeedOptimizerHandler(), WRAPPER)
