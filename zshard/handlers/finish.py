"""The last step of loading a leaf, which runs only after every check and every read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# Gives the value that takes the target's place in the state, which is often the target itself.
Finish = Callable[[], object]


@dataclass(slots=True)
class Constant:
    """A `Finish` that only returns a value. A closure would be three objects for each tensor."""

    value: object

    def __call__(self) -> object:
        return self.value


def restoring(target: object, restore: Callable[[Any], object], loaded: Finish) -> Finish:
    """A `Finish` that passes the loaded value to `restore`, and keeps the target."""

    def finish() -> object:
        restore(loaded())
        return target

    return finish
