"""Finding the ranks of the next save."""

import hashlib
import os
from numbers import Real
from typing import cast

from zshard.coordination.coordinator import Coordinator
from zshard.coordination.key_value_store import KeyValueStore
from zshard.coordination.store_coordinator import StoreCoordinator, in_contact
from zshard.errors import UnsupportedValueError
from zshard.handlers.process_group import process_place


def next_coordinator(label: str, group: object, collective: bool, timeout: object) -> Coordinator:
    """The coordinator for the next save. Its ranks must all call this, in the same order.

    `label` tells this save from one that other ranks began earlier, and gave up.
    """
    seconds = timeout.total_seconds() if hasattr(timeout, "total_seconds") else timeout
    if not isinstance(seconds, Real) or not float(seconds) > 0:
        raise UnsupportedValueError(f"timeout= takes a positive number of seconds, not {timeout!r}")
    members, rank = process_place(group)
    if not collective or len(members) == 1:
        return Coordinator([members[rank]])
    from zshard.handlers.torch import groups

    # A store can outlive a restart of the job, whose count of saves must start afresh.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    prefix = f"zshard/{attempt}/{hashlib.sha256(repr(members).encode()).hexdigest()[:16]}"
    with in_contact():
        while True:
            number = groups.key_value_store(prefix).add(f"saves/{rank}", 1)
            # torch's stubs say that `set` takes only text, but it takes bytes too.
            store = cast(KeyValueStore, groups.key_value_store(f"{prefix}/{number}"))
            coordinator = StoreCoordinator(store, members, rank, float(seconds), label)
            if not coordinator.is_for_an_abandoned_save():
                return coordinator
