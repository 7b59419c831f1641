"""Running tasks as a Dask graph: on this process's threads, or on a cluster."""

from __future__ import annotations

import logging
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import dask.local
from dask.task_spec import Task, TaskRef
from dask.typing import Key

from zshard.engine.cluster import require_same_zshard
from zshard.engine.pool import Pool
from zshard.errors import StorageError, UnsupportedValueError
from zshard.storage import cancellation

if TYPE_CHECKING:
    from distributed import Client, Future
T = TypeVar("T")

# Told how many more bytes are done. It may raise, to stop the work.
Advance = Callable[[int], None]

# Opening a file costs about as much as moving this many bytes.
ITEM_BYTES = 256 << 10
_POLL_SECONDS = 0.005
_QUIET_SECONDS = 5.0  # how long no task may finish before we ask whether any worker is left
_SCHEDULER_LOST = ("scheduler-connection-lost", "scheduler-restart")  # why distributed cancels
_log = logging.getLogger("zshard")


def ignore(nbytes: int) -> None:
    """Progress that nobody watches."""


class Work(NamedTuple, Generic[T]):
    """One task. `call` gets an `Advance`, and then the results of the keys that it `needs`."""

    call: Callable[..., T]
    nbytes: int
    needs: tuple[Key, ...] = ()


def batched(items: Iterable[T], nbytes: Callable[[T], int], most: int) -> Iterator[list[T]]:
    batch: list[T] = []
    total = 0
    for item in items:
        batch.append(item)
        total += nbytes(item) + ITEM_BYTES
        if total >= most:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def check_client(client: Client | None) -> None:
    """Refuse a client that could not run zshard's tasks. One that has no workers yet passes."""
    if client is None:
        return
    if not hasattr(client, "scheduler_info"):
        raise UnsupportedValueError(
            f"client= takes a distributed.Client, not a {type(client).__name__}; "
            "for an address, pass distributed.Client(address)"
        )
    if client.status == "closed":
        raise UnsupportedValueError("client= is closed; make a new distributed.Client")
    if not client.asynchronous:  # on its own event loop, nothing can wait for an answer
        require_same_zshard(client)


def run(
    label: str,
    work: Sequence[Work[T]],
    *,
    threads: int,
    client: Client | None = None,
    advance: Advance = ignore,
    inputs: Mapping[Key, object] | None = None,
) -> list[T]:
    """Run tasks and return their results. `inputs` is the graph of whatever they need."""
    check_client(client)
    # Keys are new each time, or a cluster would answer with the results of an earlier run.
    name = f"zshard-{label}-{secrets.token_hex(8)}"
    keys = [(name, index) for index in range(len(work))]

    def graph(advance: Advance) -> dict[Key, object]:
        tasks: dict[Key, object] = {
            key: Task(key, task.call, advance, *map(TaskRef, task.needs))
            for key, task in zip(keys, work, strict=True)
        }
        return {**(inputs or {}), **tasks}

    if not work:
        return []
    if client is not None:
        wait_for_a_worker(client)
        futures = client.get(graph(ignore), keys, sync=False)
        wait_for(futures, [task.nbytes for task in work], client, advance)
        return list(client.gather(futures))
    alone = threads == 1 or (len(work) == 1 and not inputs)
    with Pool(0 if alone else threads, advance) as pool:
        results = dask.local.get_async(
            pool.submit, max(pool.size, 1), graph(pool.advance), keys, callbacks=(), chunksize=1
        )
    return list(results)


def wait_for_a_worker(client: Client) -> None:
    """If the cluster has no workers, say so, wait for the first, and check it."""
    if client.asynchronous or client.nthreads():
        return
    _say_waiting(client)
    # A task, and not `wait_for_workers`, since an adaptive cluster grows only for tasks.
    first = client.submit(str, "any worker", pure=False)
    wait_for([first], [0], client, ignore, has_said=True)
    check_client(client)


def _say_waiting(client: Client) -> None:
    address = client.scheduler_info()["address"]
    _log.warning("waiting for workers: the Dask scheduler %r has none", address)


def wait_for(
    futures: Sequence[Future[T]],
    sizes: Sequence[int],
    client: Client,
    advance: Advance,
    *,
    has_said: bool = False,
) -> None:
    """Wait for a cluster's futures. A failure or a cancellation ends them all, and is raised.

    If the cluster loses all its workers meanwhile, this says so once, unless it `has_said` that.
    """
    from distributed import as_completed

    nbytes = {future.key: size for future, size in zip(futures, sizes, strict=True)}
    looked = time.monotonic()
    try:
        pending = as_completed(futures, loop=client.loop)
        while not pending.is_empty():
            if not pending.has_ready():
                cancellation.pause(_POLL_SECONDS)
            cancellation.check()
            for future in pending.next_batch(block=False):
                if future.status in ("error", "cancelled"):
                    future.result()
                advance(nbytes[future.key])
                looked = time.monotonic()
            if not has_said and time.monotonic() - looked > _QUIET_SECONDS:
                looked = time.monotonic()
                with suppress(OSError):  # if the scheduler is lost, the futures will say so
                    if has_said := client.status == "running" and not client.nthreads():
                        _say_waiting(client)
    except BaseException as error:
        with suppress(Exception):
            client.cancel(futures)
        if isinstance(error, CancelledError) and getattr(error, "reason", None) in _SCHEDULER_LOST:
            raise StorageError(
                "the Dask scheduler was lost or restarted before the job had finished; connect to "
                "a cluster and run the job again"
            ) from error
        raise
