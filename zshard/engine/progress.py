"""`progress=`: a bar, or a function of the caller's."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Protocol, TypeAlias

from zshard.engine.scheduler import Advance, ignore
from zshard.errors import UnsupportedValueError

# None shows a bar only in a notebook, and only once the work has lasted a second.
Progress: TypeAlias = bool | Callable[[int, int], object] | None


def check_progress(progress: object) -> None:
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise UnsupportedValueError(
            "progress= takes True, False, or a function of bytes done and bytes in all, "
            f"not {progress!r}"
        )


class _Bar(Protocol):
    """What we use of tqdm, which has no types."""

    n: int

    def update(self, n: int) -> object: ...

    def close(self) -> None: ...


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


@contextmanager
def reporting(progress: Progress, label: str, total: int) -> Iterator[Advance]:
    check_progress(progress)
    if callable(progress):
        yield _counter(lambda done: progress(done, total), total)
    elif progress or (progress is None and _in_notebook()):
        with closing(_bar(label, total, delay=0 if progress else 1)) as bar:
            yield _counter(lambda done: bar.update(done - bar.n), total)
    else:
        yield ignore


def _counter(report: Callable[[int], object], total: int) -> Advance:
    done = 0

    def advance(nbytes: int) -> None:
        nonlocal done
        done = min(done + nbytes, total)  # a retried upload counts twice
        report(done)

    return advance


def _bar(label: str, total: int, delay: float) -> _Bar:
    if _in_notebook() and importlib.util.find_spec("ipywidgets"):
        from tqdm.notebook import tqdm
    else:
        from tqdm import tqdm
    bar: _Bar = tqdm(
        desc=label, total=total, unit="B", unit_scale=True, unit_divisor=1024, delay=delay
    )
    return bar
