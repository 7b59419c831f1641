"""Retrying an object store's requests. obstore could, but nothing can interrupt its waits."""

from __future__ import annotations

import math
import operator
import random
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from zshard.errors import listing
from zshard.storage import cancellation, waiting
from zshard.storage.faults import Fault, fault_of, is_from_obstore

if TYPE_CHECKING:
    from obstore.store import RetryConfig

T = TypeVar("T")

# A store that has never answered is more likely to be misspelled than down.
FIRST_CONTACT_SECONDS = 2.0
# Trouble that lasts this long has probably silenced other jobs' heartbeats too.
OUTAGE_SECONDS = 10.0
_QUICK_RETRIES = 6
# Not the module's own generator, which training seeds and which is often part of a checkpoint.
_jitter = random.SystemRandom()
_LIMITS = {"max_retries": None, "retry_timeout": timedelta(minutes=5), "backoff": None}
_BACKOFF = {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=5), "base": 2}


def _with_defaults(
    given: Mapping[str, Any] | None, defaults: Mapping[str, object]
) -> dict[str, Any]:
    merged = {**defaults, **(given or {})}
    if len(merged) > len(defaults):
        raise ValueError("an unknown key")
    return merged


class Policy(NamedTuple):
    """The option `retry_config`, in seconds."""

    max_retries: int | None
    timeout: float
    first_wait: float
    longest_wait: float
    base: float

    @classmethod
    def of(cls, config: Mapping[str, Any] | None) -> Policy:
        try:
            limits = _with_defaults(config, _LIMITS)
            backoff = _with_defaults(limits["backoff"], _BACKOFF)
            most = limits["max_retries"]
            policy = cls(
                max_retries=None if most is None else operator.index(most),
                timeout=limits["retry_timeout"].total_seconds(),
                first_wait=backoff["init_backoff"].total_seconds(),
                longest_wait=backoff["max_backoff"].total_seconds(),
                base=float(backoff["base"]),
            )
        except (AttributeError, TypeError, ValueError):
            policy = None
        if policy is None or any(value is not None and value < 0 for value in policy):
            raise ValueError(
                f"retry_config takes a dict of {listing(_LIMITS)}, and its backoff one of "
                f"{listing(_BACKOFF)}. Times are timedeltas, and nothing is negative"
            )
        return policy

    def waits(self) -> Iterator[float]:
        """Spread out, so that ranks which failed together do not come back together."""
        ceiling = min(self.first_wait, self.longest_wait)
        while True:
            yield _jitter.uniform(min(self.first_wait, ceiling), ceiling)
            ceiling = min(ceiling * self.base, self.longest_wait)

    def for_obstore(self, *, quick: bool) -> RetryConfig:
        """No retries, or with `quick` half a second's worth, which count towards ours."""
        most = _QUICK_RETRIES if self.max_retries is None else self.max_retries // 2
        return {
            "max_retries": min(most, _QUICK_RETRIES) if quick else 0,
            "retry_timeout": timedelta(seconds=min(self.timeout, OUTAGE_SECONDS)),
            "backoff": {
                "init_backoff": timedelta(seconds=0.02),
                "max_backoff": timedelta(seconds=0.1),
                "base": 2,
            },
        }


@dataclass
class History:
    """What this process has seen of one bucket."""

    answered: bool = False
    last_outage: float = -math.inf  # by time.monotonic()
    last_warning: float = -math.inf
    region: str | None = None

    def note_trouble(self, began: float, until: float) -> None:
        if until - began >= OUTAGE_SECONDS:
            self.last_outage = max(self.last_outage, until)


def _patience(policy: Policy, history: History) -> float:
    doubtful = not history.answered and policy.max_retries is None
    return min(policy.timeout, waiting.patience(), FIRST_CONTACT_SECONDS if doubtful else math.inf)


def with_retries(attempt: Callable[[Fault | None], T], policy: Policy, history: History) -> T:
    """Call `attempt` with the fault of the try before. Cancelled work still gets its first try."""
    fault, trouble_began, retries, waits = None, None, 0, policy.waits()
    while True:
        began = time.monotonic()
        try:
            result = attempt(fault)
        except Exception as error:
            if not is_from_obstore(error):
                raise
            fault, now = fault_of(error), time.monotonic()
            history.answered |= fault.answered
            if not fault.passing:
                raise
            if trouble_began is None:  # not from the try's start, since an upload may be long
                trouble_began = began if fault.seconds is None else now - fault.seconds
            history.note_trouble(trouble_began, now)
            retries += fault.retries + 1
            left = trouble_began + _patience(policy, history) - now
            spent = policy.max_retries is not None and retries > policy.max_retries
            if (spent or left <= 0) and not cancellation.is_requested():
                raise
        else:
            history.answered = True
            if trouble_began is not None:  # it may have gone on for all of the last wait
                history.note_trouble(trouble_began, began)
            return result
        # Outside the handler, so that an interrupt carries no error with secrets in it.
        waiting.wait(min(next(waits), left))
