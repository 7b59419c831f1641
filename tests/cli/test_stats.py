"""zshard stats."""

import numpy as np
import pytest

import zshard
from tests.support import flip_bit


@pytest.fixture
def run(tmp_path):
    runs = zshard.CheckpointManager(tmp_path / "run")
    for step, value in [(10, 1), (20, 8), (30, np.nan)]:
        layers = {"h.0.w": np.ones(4), "h.1.w": np.full(4, value, "f4"), "h.2.w": np.ones(4)}
        runs.save(step, {"mask": np.array([0, -np.inf]), "freqs": np.array([1j]), **layers})
    return tmp_path / "run"


def test_a_run_names_the_first_nan_and_the_fastest_growth(command, run):
    text = command("stats run", 1)
    assert "from step 30" in text and "h.1.w" in text and "× 8" in text
    report = command("stats run --json", 1)
    assert report["first_nonfinite"] == {"step": 30, "name": "h.1.w"}
    assert report["infinite_from_the_start"] == ["mask"]
    assert [(g["name"], g["factor"]) for g in report["fastest_growing"]] == [("h.1.w", 8)]
    assert [step["tensors"]["h.1.w"]["norm"] for step in report["steps"].values()] == [2, 16, "nan"]
    assert command("stats run --all", 1).count("h.2.w") == 3
    assert "No NaN or infinity in 3 steps" in command("stats run --select h.* --exclude h.1.w")


def test_a_checkpoint_exits_with_1_only_if_something_is_not_finite(command, run):
    assert command("stats run/30 --json", 1)["first_nonfinite"] == "h.1.w"
    assert command("stats run/20 --json", 1)["first_nonfinite"] == "mask"
    assert command("stats run/20 --exclude mask --json")["first_nonfinite"] is None
    assert "h.{0,2}.w" in command("stats run/30", 1)
    assert "h.2.w" in command("stats run/30 --all", 1)
    assert "matches nothing" in command("stats run --select nothing", 2)


def test_damage_is_a_failure_and_the_other_steps_are_still_reported(command, run):
    flip_bit(run / "10/mask/c.0", 0)
    assert "from step 30" in command("stats run", 3)
    assert command("stats run --json", 3)["damaged_steps"] == [10]
    assert "mask" in command("stats run/10", 3)
