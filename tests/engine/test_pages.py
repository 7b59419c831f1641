"""Buffers go back to the kernel, and huge pages are asked for only in zshard's own memory."""

import os

import pytest
import torch

import zshard
from tests.support import assert_same, on_linux
from zshard.engine import pages

MIB = 1 << 20
pytestmark = on_linux


@pytest.fixture
def advice(monkeypatch):
    calls, madvise = [], pages._madvise
    monkeypatch.setattr(pages, "_are_allowed", lambda: True)
    monkeypatch.setattr(pages, "_madvise", lambda *call: calls.append(call) or madvise(*call))
    return calls


def test_neighbours_share_huge_pages_and_strangers_get_none(advice, monkeypatch):
    monkeypatch.setattr(pages, "_madvise", lambda *call: advice.append(call))
    neighbours = [(3 * MIB + 64, 7 * MIB), (MIB, 3 * MIB)]
    specks = [(at, at + 4) for at in range(20 * MIB, 30 * MIB, 4096)]
    pages.prefer_huge_pages([*neighbours, (9 * MIB, 11 * MIB), (12 * MIB, 13 * MIB), *specks])
    assert advice == [
        (2 * MIB, 4 * MIB, pages._MADV_HUGEPAGE),
        (2 * MIB, 2 * MIB, pages._MADV_COLLAPSE),
    ]


def test_only_new_tensors_are_advised(path, advice):
    model = torch.nn.Linear(2048, 1024)
    zshard.save_sharded(path, model)
    zshard.load_sharded(path, torch.nn.Linear(2048, 1024))
    assert advice == []
    for target in (None, torch.nn.Linear(2048, 1024, device="meta")):
        advice.clear()
        loaded = zshard.load_sharded(path, target)
        assert advice
        found = loaded if target is None else loaded.state_dict()
        assert_same(dict(found), dict(model.state_dict()))


def test_a_fresh_optimizers_moments_are_advised(path, advice):
    model = torch.nn.Linear(2048, 1024)
    model(torch.ones(2048)).sum().backward()
    (trained := torch.optim.Adam(model.parameters())).step()
    zshard.save_sharded(path, {"model": model, "optim": trained})
    zshard.load_sharded(path, {"model": model, "optim": torch.optim.Adam(model.parameters())})
    assert advice


def test_a_forked_child_cannot_change_its_parents_buffer():
    buffer = pages.own_pages(MIB)
    buffer[:] = 1
    if not (child := os.fork()):
        buffer[:] = 2
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert (buffer == 1).all()
