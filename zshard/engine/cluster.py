"""Making sure that a Dask cluster runs the same zshard as its client.

A worker exits when it cannot unpickle a task, and the job then waits for ever.
"""

from __future__ import annotations

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from zshard.errors import UnsupportedValueError, listing

if TYPE_CHECKING:
    from distributed import Client

# The question goes to a function of the standard library, which any Python can unpickle.
_VERSION = "zshard:__version__"


def own_version() -> str:
    return str(resolve_name(_VERSION))


def require_same_zshard(client: Client) -> None:
    """Ask the scheduler and each worker for its version."""
    try:
        answer = client.run_on_scheduler(resolve_name, _VERSION)
    except Exception as error:  # a broken install can raise anything
        answer = error
    if fault := _fault(answer):
        address = client.scheduler_info()["address"]
        raise _refusal(f"the Dask scheduler {address!r} {fault}")
    answers = client.run(resolve_name, _VERSION, on_error="return")
    if faults := {at: fault for at, answer in answers.items() if (fault := _fault(answer))}:
        workers = client.scheduler_info(n_workers=-1)["workers"]
        name, *others = (workers[at]["name"] if at in workers else at for at in faults)
        address, fault = next(iter(faults.items()))
        rest = f". Nor can {listing(others)} be used" if others else ""
        raise _refusal(f"the Dask worker {name!r} at {address} {fault}{rest}")


def _fault(answer: object) -> str | None:
    if isinstance(answer, OSError):
        return None  # a worker that cannot be reached is the scheduler's to replace
    if isinstance(answer, Exception):
        return f"cannot import zshard ({answer})"
    return None if answer == own_version() else f"has zshard {answer}"


def _refusal(reason: str) -> UnsupportedValueError:
    return UnsupportedValueError(
        f"{reason}. Install zshard {own_version()}, which this process has, on the "
        "scheduler and on every worker, and restart them"
    )
