"""`progress=`: a bar, or a function of the caller's."""

from __future__ import annotations

import html
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import TypeAlias

from dask.utils import format_bytes

from zshard.engine.scheduler import Advance, ignore
from zshard.errors import UnsupportedValueError

# None shows a bar only in a notebook, and only once the work has lasted a second.
Progress: TypeAlias = bool | Callable[[int, int], object] | None

_QUIET_SECONDS = 1.0
_REDRAW_SECONDS = 0.2


def check_progress(progress: object) -> None:
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise UnsupportedValueError(
            "progress= takes True, False, or a function of bytes done and bytes in all, "
            f"not {progress!r}"
        )


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


@contextmanager
def reporting(progress: Progress, label: str, total: int) -> Iterator[Advance]:
    check_progress(progress)
    if callable(progress):
        yield _counter(lambda done: progress(done, total), total)
    elif (progress or progress is None) and _in_notebook():
        with closing(_NotebookBar(label, total, was_asked_for=bool(progress))) as cell:
            yield _counter(cell.update, total)
    elif progress:
        from tqdm import tqdm

        with tqdm(desc=label, total=total, unit="B", unit_scale=True, unit_divisor=1024) as bar:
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


class _NotebookBar:
    """One output that is redrawn in place. A notebook shows stderr as an error.

    It needs no widgets. When the work ends it becomes one line, or nothing if nobody asked for it.
    """

    def __init__(self, label: str, total: int, was_asked_for: bool) -> None:
        self._label, self._total, self._was_asked_for = label, total, was_asked_for
        self._id, self._done, self._is_shown = secrets.token_hex(8), 0, False
        self._start = time.monotonic()
        self._due = self._start + (0 if was_asked_for else _QUIET_SECONDS)
        self.update(0)

    def update(self, done: int) -> None:
        self._done = done
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + _REDRAW_SECONDS
        text = f"{self._label}: {format_bytes(done)} of {format_bytes(self._total)}"
        if done and now > self._start:
            rate = done / (now - self._start)
            text += f", {format_bytes(int(rate))}/s, {(self._total - done) / rate:,.0f} s left"
        bar = f'<progress max="{self._total or 1}" value="{done}" style="width:20em"></progress>'
        self._show({"text/plain": text, "text/html": f"{bar}&ensp;{html.escape(text)}"})

    def close(self) -> None:
        if self._was_asked_for:
            seconds = time.monotonic() - self._start
            amount = format_bytes(self._done)
            if self._done < self._total:
                amount += f" of {format_bytes(self._total)}"
            self._show({"text/plain": f"{self._label}: {amount} in {seconds:,.1f} s"})
        elif self._is_shown:
            self._show({"text/plain": "", "text/html": ""})

    def _show(self, forms: dict[str, str]) -> None:
        display = sys.modules["IPython"].display.display
        display(forms, raw=True, display_id=self._id, update=self._is_shown)
        self._is_shown = True
