"""Making sure that a Dask cluster runs the same zshard as its client.

A worker exits when it cannot unpickle a task, and the job then waits for ever.
"""

from __future__ import annotations

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from zshard.errors import UnsupportedValueError, listing

if TYPE_CHECKING:
    from distributed import Client

# The questions go to a function of the standard library, which any Python can unpickle.
_VERSION = "zshard:__version__"
_IMPORTED = "zshard:open.__name__"  # `import zshard` alone imports none of its dependencies


def own_version() -> str:
    return str(resolve_name(_VERSION))


def require_same_zshard(client: Client) -> None:
    """Ask the scheduler and each worker for its version, and then to import the rest."""
    _require(client, _VERSION)
    _require(client, _IMPORTED)


def _require(client: Client, question: str) -> None:
    try:
        answer = client.run_on_scheduler(resolve_name, question)
    except Exception as error:  # a broken install can raise anything
        answer = error
    if fault := _fault(question, answer):
        address = client.scheduler_info()["address"]
        raise _refusal(f"the Dask scheduler {address!r} {fault}")
    answers = client.run(resolve_name, question, on_error="return")
    if faults := {at: fault for at, each in answers.items() if (fault := _fault(question, each))}:
        workers = client.scheduler_info(n_workers=-1)["workers"]
        name, *others = (workers[at]["name"] if at in workers else at for at in faults)
        address, fault = next(iter(faults.items()))
        rest = f". Nor can {listing(others)} be used" if others else ""
        raise _refusal(f"the Dask worker {name!r} at {address} {fault}{rest}")


def _fault(question: str, answer: object) -> str | None:
    if isinstance(answer, OSError):
        return None  # a worker that cannot be reached is the scheduler's to replace
    if isinstance(answer, Exception):
        return f"cannot import zshard ({answer})"
    return None if answer == resolve_name(question) else f"has zshard {answer}"


def _refusal(reason: str) -> UnsupportedValueError:
    return UnsupportedValueError(
        f"{reason}. Install zshard {own_version()}, which this process has, on the "
        "scheduler and on every worker, and restart them"
    )
