"""What `metrics=` takes, and that no value is stored as another."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate

import zshard
from tests.ranks import run_ranks
from zshard.spec.builder import encode_metrics


def test_any_one_real_number_is_stored_as_a_float():
    given = [2, Fraction(1, 4), np.float16(3), torch.ones(1, 1, requires_grad=True), np.ma.masked]
    for value, stored in zip(given, [2.0, 0.25, 3.0, 1.0, float("nan")], strict=True):
        assert encode_metrics({"loss": value}) == encode_metrics({"loss": stored})


def test_anything_else_is_refused():
    for value in ("1", None, 1j, 10**400, torch.ones(2), torch.ones(1, device="meta")):
        with pytest.raises(zshard.UnsupportedValueError, match="'loss' is a"):
            encode_metrics({"loss": value})
    with pytest.raises(zshard.UnsupportedValueError, match="must be strings"):
        encode_metrics({1: 2.0})


def _save_dtensors(rank, folder):
    mesh, runs = init_device_mesh("cpu", (2,)), zshard.CheckpointManager(folder)
    part, whole = (DTensor.from_local(torch.ones(()), mesh, [p]) for p in (Partial(), Replicate()))
    with pytest.raises(zshard.UnsupportedValueError, match="full_tensor"):
        runs.save(0, {}, metrics={"loss": part})
    runs.save(0, {}, metrics={"loss": whole})


def test_one_ranks_part_of_a_sum_is_not_taken_for_the_sum(tmp_path):
    run_ranks(2, _save_dtensors, tmp_path)
