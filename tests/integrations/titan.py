"""A training loop in the order of torchtitan's own, whose models need a GPU, on its components."""

import torch
import torch.distributed as dist
import torchtitan
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchtitan.components import checkpointer

from tests.integrations.training import weights_and_moments
from zshard.integrations.torchtitan import CheckpointManager

SAMPLES = torch.randn(120, 6, generator=torch.Generator().manual_seed(0))
BATCH = 6  # of all ranks
IS_OLDER = torchtitan.__version__.startswith("0.3.")


class Samples(torch.utils.data.IterableDataset):
    def __init__(self, rank, size, start):
        self.size, self.place = size, start * BATCH + rank

    def __iter__(self):
        while True:
            self.place += self.size
            yield SAMPLES[self.place - self.size]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Loader:
    """Keeps its place as 0.4's loader does, which needs grain."""

    def __init__(self, samples, rank, size):
        self.samples, self.key, self.size = samples, f"dp_rank_{rank}", size

    def __iter__(self):
        return map(torch.stack, zip(*[iter(self.samples)] * (BATCH // self.size), strict=True))

    def state_dict(self):
        return {"dp_world_size": self.size, self.key: self.samples.state_dict()}

    def load_state_dict(self, state):
        assert state["dp_world_size"] == self.size, "the data-parallel degree has changed"
        self.samples.load_state_dict(state[self.key])


def _older_parts(model, samples, rank, size, states):
    from torchtitan.components import optimizer
    from torchtitan.components.dataloader import ParallelAwareDataloader

    group = optimizer.ParamGroupConfig(
        pattern=".*", optimizer_name="AdamW", optimizer_kwargs={"lr": 0.05}
    )
    config = optimizer.OptimizersContainer.Config(param_groups=[group], implementation="for-loop")
    # On a GPU, the seed that a loader draws is not from the generator that dropout uses.
    options = {"batch_size": BATCH // size, "generator": torch.Generator()}
    loader = ParallelAwareDataloader(samples, rank, size, **options)
    arguments = {"dataloader": loader, "states": states}
    return config.build(model_parts=[model]), optimizer.LRSchedulersContainer, loader, arguments


def _newer_parts(model, samples, rank, size, states):
    from torchtitan.components import optim

    adamw = optim.AdamW.Config(pattern=".*", lr=0.05, fused=False)
    config = optim.OptimizersContainer.Config(optimizers=[adamw])
    loader = Loader(samples, rank, size)
    arguments = {"ema": None, "extra_states": states | {"dataloader": loader}}
    return config.build(model_parts=[model]), optim.LRSchedulersContainer, loader, arguments


class Run:
    """`stages` gives each rank a layer of its own, and `data_rank` its share of the data."""

    def __init__(
        self,
        folder,
        seed=0,
        dropout=0.0,
        ours=True,
        start=0,
        stages=False,
        data_rank=None,
        adapter=None,
        **config,
    ):
        rank, size = dist.get_rank(), dist.get_world_size()
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(6, 10), nn.Dropout(dropout), nn.Linear(10, 6))
        if stages:
            self.model = nn.Sequential()
            self.model.add_module(f"layer{rank}", nn.Linear(6, 6))
        else:
            fully_shard(self.model, mesh=init_device_mesh("cpu", (size,)))
        torch.manual_seed(seed + rank)
        self.step, place = 0, (rank if data_rank is None else data_rank, size)
        self.optimizers, schedulers, self.loader, arguments = (
            _older_parts if IS_OLDER else _newer_parts
        )(self.model, Samples(*place, start), *place, {"train_state": self})
        self.schedulers = schedulers.Config(warmup_steps=3).build(
            optimizers=self.optimizers, training_steps=10
        )
        manager = CheckpointManager if ours else checkpointer.CheckpointManager
        config = (
            {"interval": 2, "folder": str(folder)} | config | ({"enable": True} if IS_OLDER else {})
        )
        self.checkpointer = manager.Config(**config).build(
            model_parts=[self.model],
            optimizers=self.optimizers,
            lr_schedulers=self.schedulers,
            sd_adapter=adapter,
            **arguments,
        )

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]

    def values(self):
        return weights_and_moments(self.model, *self.optimizers)

    def train(self, steps=7, load_step=-1, ends=False, before_step=lambda step: None):
        try:
            self.checkpointer.load(step=load_step)
            self.first_step, self.at_start, batches = self.step, self.values(), iter(self.loader)
            while self.step < steps:
                self.step += 1
                before_step(self.step)
                self.optimizers.zero_grad()
                batch = next(batches)
                (self.model(batch) - batch).square().mean().backward()
                self.checkpointer.maybe_wait_for_staging()
                self.optimizers.step()
                self.schedulers.step()
                self.checkpointer.save(self.step, last_step=ends and self.step == steps)
        finally:
            self.checkpointer.close()
        dist.barrier()
        return self
