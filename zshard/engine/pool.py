"""The threads that run a graph in this process."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeVar

from zshard.engine.scratch import own_scratch
from zshard.storage import cancellation
from zshard.storage.cancellation import Cancellation

T = TypeVar("T")


class Pool:
    """Threads for Dask's local scheduler.

    Dask's own pool differs in two ways that matter. It lets tasks run on after one has failed,
    into buffers and folders that the caller is cleaning up. And like every ThreadPoolExecutor it
    refuses work once Python begins to exit, which would cut a background save short.
    """

    def __init__(self, size: int, advance: Callable[[int], None]) -> None:
        self._advance = advance
        self._cancellation = Cancellation()
        self._lock = threading.Lock()
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        with suppress(RuntimeError):  # Python 3.12.0 to 3.12.2 start no threads while exiting
            for _ in range(size):
                work = partial(self._cancellation.context().run, self._work)
                thread = threading.Thread(target=work, name="zshard-io", daemon=True)
                thread.start()
                self._threads.append(thread)
        self.size = len(self._threads)

    def advance(self, nbytes: int) -> None:
        cancellation.check()
        with self._lock:
            self._advance(nbytes)

    def submit(self, function: Callable[..., T], *args: object) -> Future[T]:
        future: Future[T] = Future()

        def call() -> None:
            try:
                cancellation.check()
                with own_scratch():
                    result = function(*args)
                future.set_result(result)
            except BaseException as error:
                future.set_exception(error)

        if self._threads:
            self._queue.put(call)
        else:
            call()
        return future

    def _work(self) -> None:
        while (call := self._queue.get()) is not None:
            call()

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cancellation.requested = True
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join()
