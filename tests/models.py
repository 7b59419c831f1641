"""A small transformer with uneven sizes, and every way to parallelise it."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import zshard
from tests.torch_versions import FSDP2_OPTIONS

VOCABULARY, WIDTH, HIDDEN = 23, 10, 14


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(0.2)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return x + self.drop(self.down(self.up(self.norm(x)).relu()))


class Model(nn.Module):
    def __init__(self, seed=0, tied=False):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleDict({"0": Block(), "1": Block()})
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens) if self.embed else torch.randn(*tokens.shape, WIDTH)
        for layer in self.layers.values():
            x = layer(x)
        return self.head(x) if self.head else x

    def as_stage(self, stage):
        del self.layers[str(1 - stage)]
        setattr(self, "embed" if stage else "head", None)
        return self


def parallelise(model, layout, rank=0, size=1):
    """Layouts that are two-dimensional take 2 ranks on their inner axis."""
    if layout == "single":
        return model
    if layout == "pipeline":
        return model.as_stage(rank)
    if layout == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if layout.startswith("fsdp1"):
        from torch.distributed.fsdp import FullyShardedDataParallel
        from torch.distributed.fsdp.wrap import ModuleWrapPolicy

        options = {
            "auto_wrap_policy": ModuleWrapPolicy([Block]),
            "use_orig_params": "orig" in layout,
        }
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)
    shape = {"fsdp2": (size,), "tp": (1, size)}.get(layout, (size // 2, 2))
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])
    if "tp" in layout:
        plan = {"layers.*.up": ColwiseParallel(), "layers.*.down": RowwiseParallel()}
        parallelize_module(
            model,
            mesh["inner"],
            {**plan, "head": ColwiseParallel(output_layouts=Replicate(), use_local_output=True)},
        )
        mesh = mesh["outer"]
    for module in () if layout == "tp" else (*model.layers.values(), model):
        fully_shard(module, mesh=mesh, **FSDP2_OPTIONS)
    return model


def training_state(model):
    """Two groups, so that stages and wrappers have something to get wrong."""
    matrices = [
        p for name, p in model.named_parameters() if "norm" not in name and "bias" not in name
    ]
    others = [p for p in model.parameters() if all(p is not q for q in matrices)]
    groups = [{"params": matrices}, {"params": others, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr=0.01, foreach=False)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)
    rng = zshard.PerRank(torch.default_generator)
    return {"model": model, "optim": optimizer, "sched": schedule, "step": 0, "rng": rng}


def train(state, steps):
    losses = []
    for _ in range(steps):
        tokens = torch.randint(
            VOCABULARY, (4, 6), generator=torch.Generator().manual_seed(state["step"])
        )
        loss = state["model"](tokens).square().mean()
        loss.backward()
        state["optim"].step()
        state["optim"].zero_grad()
        state["sched"].step()
        state["step"] += 1
        losses.append(loss.item())
    return losses


def whole(tensor):
    """The global value by torch's own collectives, which know nothing of zshard's geometry."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def gathered(state):
    """Weights, moments and hyperparameters by parameter name."""
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP1

    model, optimizer = state["model"], state["optim"]
    if isinstance(model, FSDP1):
        config = torch.distributed.fsdp.FullOptimStateDictConfig(offload_to_cpu=False)
        with FSDP1.state_dict_type(
            model, torch.distributed.fsdp.StateDictType.FULL_STATE_DICT, None, config
        ):
            weights, moments = model.state_dict(), FSDP1.optim_state_dict(model, optimizer)
    else:
        assert optimizer.state, "get_state_dict would take a dummy step"
        weights, moments = get_state_dict(model, optimizer)
    found = {name: whole(tensor) for name, tensor in weights.items()}
    for name, fields in moments["state"].items():
        found |= {f"{name}/{field}": whole(value) for field, value in fields.items()}
    for group in moments["param_groups"]:
        found |= {f"{name}/lr": group["lr"] for name in group["params"]}
    return found
