"""How many cores a rank takes to be its own."""

import os

import pytest

from zshard.storage.posix import cores_per_rank


@pytest.mark.parametrize(
    ("own", "launchers", "ranks", "expected"),
    [
        pytest.param(96, 96, "8", 12, id="all share the machine"),
        pytest.param(12, 96, "8", 12, id="each is bound to its own cores"),
        pytest.param(48, 96, "8", 12, id="four are bound to each socket"),
        pytest.param(4, 96, "8", 4, id="each is bound to less than its share"),
        pytest.param(16, 16, "8", 2, id="all share a container"),
        pytest.param(16, None, "8", 2, id="the launcher has ended"),
        pytest.param(2, 2, "8", 1, id="more ranks than cores"),
        pytest.param(4, 96, "", 4, id="no launcher of ranks"),
    ],
)
def test_a_rank_gets_its_share_of_the_cores(monkeypatch, own, launchers, ranks, expected):
    def affinity(process):
        if (count := own if process == os.getpid() else launchers) is None:
            raise ProcessLookupError
        return set(range(count))

    monkeypatch.setattr(os, "sched_getaffinity", affinity, raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert cores_per_rank() == expected
