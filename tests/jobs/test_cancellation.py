"""Work on a cluster ends when the thread that waits for it is cancelled."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import Event

from zshard.engine.scheduler import Work, run
from zshard.storage.cancellation import Cancellation, Cancelled


def test_a_cancelled_wait_ends_at_once_and_withdraws_its_tasks(client):
    started, release = Event("started", client), Event("release", client)

    def stall(advance):
        started.set()
        release.wait(60)

    def tasks_left(dask_scheduler):
        return sum("zshard-stall" in str(key) for key in dask_scheduler.tasks)

    flag = Cancellation()
    with ThreadPoolExecutor(1) as thread:
        try:
            work = [Work(stall, 0)] * 2
            outcome = thread.submit(
                flag.context().run, run, "stall", work, threads=1, client=client
            )
            assert started.wait(60)
            flag.requested = True
            with pytest.raises(Cancelled):
                outcome.result(timeout=2)
            deadline = time.monotonic() + 10
            while client.run_on_scheduler(tasks_left):
                assert time.monotonic() < deadline
        finally:
            release.set()
