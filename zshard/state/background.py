"""Saving in the background: one save at a time, from a snapshot in reused memory."""

from __future__ import annotations

import atexit
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np

from zshard.engine.buffers import HostBuffer, Source
from zshard.engine.graph import Advance, Job, batched, run
from zshard.engine.held import Held, Placed
from zshard.engine.scratch import WINDOW, NDArray, aligned_bytes
from zshard.geometry.box import Box
from zshard.state.capture import held_in
from zshard.storage.local import cores_per_rank

_ALIGNMENT = 64
_log = logging.getLogger("zshard")


class SaveFuture(Future[None]):
    """Remembers whether anyone has looked at its outcome."""

    seen = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error


class _Background:
    def __init__(self) -> None:
        self.turn = threading.RLock()  # held from waiting for one save until the next has begun
        self._latest: tuple[SaveFuture, int, str] | None = None
        self._memory: NDArray | None = None

    def settle(self) -> None:
        """Wait for the save in flight, whatever its outcome."""
        if self._latest is not None and self._latest[1] == os.getpid():
            Future.exception(self._latest[0])

    def wait(self) -> None:
        """Wait for the save in flight. Raise its failure, unless someone has seen it."""
        self.settle()
        if self._latest is not None:
            (future, process, where), self._latest = self._latest, None
            if process == os.getpid() and not future.seen and (error := future.exception()):
                error.add_note(f"This is the failure of the earlier background save to {where}.")
                raise error

    def snapshot(self, tree: Any) -> None:
        """Copy every tensor of a captured tree to host memory, and point the tree at the copies."""
        tensors = [held for held in held_in(tree) if held.pieces]
        originals = {held.memory: held for held in reversed(tensors)}
        sizes = (_padded(held, piece) for held in originals.values() for piece in held.pieces)
        needed, at = sum(sizes), 0
        if self._memory is None or len(self._memory) < needed:
            self._memory = None  # freed first, so that there are never two
            self._memory = aligned_bytes(needed)
        copies: list[tuple[Source, Box, NDArray]] = []
        for held in originals.values():
            assert held.dtype is not None
            pieces = []
            for piece in held.pieces:
                out = np.ndarray(piece.box.size, held.dtype.carrier, self._memory, at)
                at += _padded(held, piece)
                windows = Box.whole(out.shape).split(WINDOW // out.itemsize)
                copies += [
                    (piece.buffer, box.shift(piece.start), out[box.slices]) for box in windows
                ]
                pieces.append(Placed(piece.box, HostBuffer(out, held.dtype), (0,) * out.ndim))
            held.pieces = pieces
        for held in tensors:
            held.pieces = originals[held.memory].pieces
        batches = batched(copies, lambda copy: copy[2].nbytes, 8 * WINDOW)
        jobs = [Job(partial(_copy, batch), 0) for batch in batches]
        run("snapshot", jobs, threads=min(cores_per_rank(), 8))

    def start(self, save: Callable[[], None], where: str) -> Future[None]:
        future = SaveFuture()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                save()
            except BaseException as error:
                _log.error("the background save to %s failed: %s", where, error)
                future.set_exception(error)
            else:
                future.set_result(None)

        # Not a daemon, so Python waits for it before it exits.
        threading.Thread(target=work, name="zshard-save", daemon=False).start()
        self._latest = future, os.getpid(), where
        return future


def _padded(held: Held, piece: Placed) -> int:
    assert held.dtype is not None
    return -(-piece.box.volume * held.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def _copy(copies: list[tuple[Source, Box, NDArray]], advance: Advance) -> None:
    for source, box, out in copies:
        if out.dtype.kind == "u":
            np.positive(source.fetch(box), out=out)  # vector stores: a tenth faster than memcpy
        else:
            out[...] = source.fetch(box)


background = _Background()
atexit.register(background.wait)  # prints a failure that nobody asked for
