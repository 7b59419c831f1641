"""Random generators."""

import copy
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from zshard.handlers import table
from zshard.handlers.base import Handler, T
from zshard.handlers.context import LoadContext, SaveContext
from zshard.handlers.finish import Constant, Finish, restoring
from zshard.handlers.reads import read_now
from zshard.tree.trees import Path


@dataclass
class GeneratorHandler(Handler[T]):
    get_state: Callable[[T], object]
    set_state: Callable[[T, Any], object]

    def expand(self, value: T, path: Path, context: SaveContext) -> object:
        return self.get_state(value)

    def bind(
        self, target: T, stored: object, path: Path, context: LoadContext, loose: bool
    ) -> Finish:
        state = read_now(context.take(stored, path))
        try:
            # Tried on a copy, since nothing may change until the whole state is known to fit.
            self.set_state(copy.deepcopy(target), state)
        except (TypeError, ValueError, RuntimeError, LookupError) as error:
            context.misfit(path, stored, f"the state of this kind of generator ({error})")
        return restoring(target, partial(self.set_state, target), Constant(state))


class _PythonGeneratorHandler(GeneratorHandler[random.Random]):
    def accepts(self, value: object) -> bool:
        # A subclass may have more state, or none, like SystemRandom.
        return type(value) is random.Random


# For any generator that has methods of these names.
GET_AND_SET_STATE = GeneratorHandler[Any](
    lambda generator: generator.get_state(), lambda generator, state: generator.set_state(state)
)

table.register(GET_AND_SET_STATE, np.random.RandomState)
table.register(
    GeneratorHandler[np.random.Generator](
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
    ),
    np.random.Generator,
)
table.register(
    _PythonGeneratorHandler(random.Random.getstate, random.Random.setstate), random.Random
)
