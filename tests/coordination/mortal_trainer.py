"""Trains for 60 steps under torchrun, while workers are killed at random moments."""

import os
import random
import signal
import sys
import threading
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

import zshard
from tests.models import Model, parallelise, train, training_state

STEPS = 60


def main(folder, kills):
    deaths = len(list(folder.glob("killed-*")))
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    state = training_state(parallelise(Model(), "fsdp2", dist.get_rank(), 2))
    runs = zshard.CheckpointManager(folder / "run", keep_last=2)
    if runs.latest() is not None:
        runs.load(state)
    dice = random.Random(deaths)
    victim, last_step = dice.randrange(2), state["step"] + dice.randint(1, 3)

    def die():
        (folder / f"killed-{deaths}").touch()
        os.kill(os.getpid(), signal.SIGKILL)

    killer = threading.Timer(dice.uniform(0, 0.1), die)
    while state["step"] < STEPS:
        train(state, 1)
        if deaths < kills and (dist.get_rank(), state["step"]) == (victim, last_step):
            killer.start()
        if killer.is_alive() and state["step"] == last_step + 2:
            killer.join()  # on a fast machine, the run could otherwise end first
        runs.save_async(state["step"], state, timeout=60)
    runs.wait()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
