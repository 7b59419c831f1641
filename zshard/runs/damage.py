"""Remembering which steps are damaged."""

from __future__ import annotations

from zshard.runs.folder import RunFolder, Step


class Damage:
    """The steps in which a manager's loads have met damage."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._steps: dict[int, Step] = {}
        self._agreed: set[int] = set()
        # The labels of chunks that a fallback found damaged. A check of any step tries them first.
        self.suspects: set[str] = set()

    def note(self, step: Step | None, *, agreed: bool) -> None:
        """Record a damaged step. `agreed` says that every rank records it."""
        if step is not None:
            if agreed:
                self._agreed.add(step.number)
            self._steps[step.number] = step

    def forget(self, number: int) -> None:
        self._steps.pop(number, None)
        self._agreed.discard(number)

    def is_known(self, number: int) -> bool:
        """Whether it was found damaged, and nobody has saved it again since."""
        return (step := self._steps.get(number)) is not None and self._run.committed(number) == step

    def is_agreed(self, number: int) -> bool:
        """Like `is_known`, but only for damage that all ranks know of, so that they agree."""
        return number in self._agreed and self.is_known(number)
