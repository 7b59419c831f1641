"""Every private name of torch that zshard uses, for torch 2.6 to 2.14.

Any release may change these, so the rest of the package reaches them only through this file.
The private names of the training libraries that wrap torch's objects are here too.
"""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeGuard

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim import Optimizer
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from zshard.geometry.box import Shape
from zshard.handlers.optional import is_a

if TYPE_CHECKING:  # torch.distributed is slow to import, and some builds lack it
    from torch._C._distributed_c10d import Store as Store
    from torch.distributed._shard.sharded_tensor.api import ShardedTensor as ShardedTensor
    from torch.distributed.fsdp._flat_param import FlatParamHandle as FlatParamHandle
    from torch.distributed.tensor import DTensor, Placement
    from torch.distributed.tensor._dtensor_spec import DTensorSpec
    from torch.distributed.tensor.placement_types import _StridedShard


# Tensors


def is_dtensor(value: object) -> TypeGuard[DTensor]:
    return is_a(value, "torch.distributed.tensor", "DTensor")


def is_sharded_tensor(value: object) -> TypeGuard[ShardedTensor]:
    return is_a(value, "torch.distributed._shard.sharded_tensor.api", "ShardedTensor")


def is_collective(tensor: torch.Tensor) -> bool:
    return is_a(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor")


def collective_result(tensor: torch.Tensor) -> torch.Tensor | None:
    """Wait for a tensor that stands for a running collective. None for any other tensor."""
    if is_collective(tensor):
        result: torch.Tensor = tensor.wait()  # type: ignore[attr-defined]
        return result
    return None


def wraps_tensors(tensor: torch.Tensor) -> bool:
    """Whether a subclass declares that its data is in other tensors."""
    return is_traceable_wrapper_subclass(tensor)


def _caches(wrapper: torch.Tensor) -> tuple[str, ...]:
    """The attributes that are only caches. torchao may cache a scale for the next all-gather."""
    name, homes = "_precomputed_scale", (kind.__module__ for kind in type(wrapper).__mro__)
    is_cached = hasattr(wrapper, name) and any(home.startswith("torchao.") for home in homes)
    return (name,) if is_cached else ()


def flatten(tensor: torch.Tensor) -> tuple[dict[str, torch.Tensor], object]:
    """A wrapper's inner tensors by name, without those that are caches, and its context."""
    names, context = tensor.__tensor_flatten__()  # type: ignore[attr-defined]
    members = {name: getattr(tensor, name) for name in names if name not in _caches(tensor)}
    return {name: each for name, each in members.items() if each is not None}, context


def unflatten(
    wrapper: torch.Tensor, inner: Mapping[str, torch.Tensor], context: object, like: torch.Tensor
) -> torch.Tensor:
    """A new tensor of the wrapper's class, with the shape and strides of `like`."""
    make = type(wrapper).__tensor_unflatten__  # type: ignore[attr-defined]
    made: torch.Tensor = make(inner, context, like.size(), like.stride())
    return made


def drop_caches(wrapper: torch.Tensor) -> None:
    for name in _caches(wrapper):
        setattr(wrapper, name, None)


def has_storage(tensor: torch.Tensor) -> bool:
    """False for a sparse tensor, a ShardedTensor, and a lazy module's parameter."""
    is_placeholder = is_sharded_tensor(tensor) or torch.nn.parameter.is_lazy(tensor)
    return not is_placeholder and torch._C._has_storage(tensor)


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that share a storage, even one that has no memory."""
    identity: int = tensor.untyped_storage()._cdata
    return identity


def without_transforms(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that `vmap` or `grad` has wrapped, or else the tensor itself."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def is_view_of_parameter(value: object) -> TypeGuard[torch.Tensor]:
    return type(value) is torch.Tensor and isinstance(value._base, nn.Parameter)


def empty_quantized(
    shape: Shape, dtype: torch.dtype, device: torch.device | str, scale: float, zero_point: int
) -> torch.Tensor:
    return torch._empty_affine_quantized(
        shape, scale=scale, zero_point=zero_point, dtype=dtype, device=device
    )


# DTensors


class SplitOrder(Hashable, Protocol):
    """The mesh axes that split one dim of a tensor, in the order that they split it."""

    @property
    def tensor_dim(self) -> int: ...

    @property
    def mesh_dims(self) -> tuple[int, ...]: ...


def local_tensor(tensor: DTensor) -> torch.Tensor:
    """Unlike `to_local`, this is the very tensor, and autograd records nothing."""
    return tensor._local_tensor


def dtensor_spec(tensor: DTensor) -> DTensorSpec:
    """The mesh, the placements and the global shape."""
    return tensor._spec


def split_orders(spec: DTensorSpec) -> tuple[SplitOrder, ...]:
    """The split orders that the placements do not already express. Older torch records none."""
    orders: tuple[SplitOrder, ...] = getattr(spec, "shard_order", None) or ()
    # torch 2.10 also records the order that a strided shard stands for, which must not apply twice.
    may_repeat = orders and getattr(spec, "use_strided_shard_as_shard_order", True)
    return () if may_repeat and any(map(is_strided_shard, spec.placements)) else orders


def is_strided_shard(placement: Placement) -> TypeGuard[_StridedShard]:
    """It is a subclass of Shard only in older torch."""
    return is_a(placement, "torch.distributed.tensor.placement_types", "_StridedShard")


def dtensor_like(like: DTensor, local: torch.Tensor) -> DTensor:
    """A DTensor around `local`. Unlike `from_local`, this keeps all of the layout of `like`."""
    from torch.distributed.tensor import DTensor

    spec = copy.copy(like._spec)
    assert spec.tensor_meta is not None
    spec.tensor_meta = spec.tensor_meta._replace(dtype=local.dtype)
    return DTensor(local, spec, requires_grad=False)


# Modules


class _Wrapper(NamedTuple):
    """A class that wraps another object, and the attribute that holds that object."""

    module: str
    name: str
    attribute: str


EXTRA_STATE = "_extra_state"

# Wrappers are recognised by type, because a model may have a real child named `module`.
_MODULE_WRAPPERS = (
    _Wrapper("torch.nn.parallel", "DistributedDataParallel", "module"),
    _Wrapper("torch.nn.parallel", "DataParallel", "module"),
    _Wrapper("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    _Wrapper(
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
    _Wrapper("torch.distributed.fsdp", "FullyShardedDataParallel", "_fsdp_wrapped_module"),
    _Wrapper("lightning.fabric.wrappers", "_FabricModule", "_forward_module"),
    _Wrapper("lightning_fabric.wrappers", "_FabricModule", "_forward_module"),
)
_WRAPPED_CHILDREN = frozenset(wrapper.attribute for wrapper in _MODULE_WRAPPERS)


def _wrapped_attribute(value: object, wrappers: tuple[_Wrapper, ...]) -> str | None:
    return next((each.attribute for each in wrappers if is_a(value, each.module, each.name)), None)


def wrapped_child(module: nn.Module) -> str | None:
    """The name of the child that a wrapper such as DDP wraps. None for any other module."""
    if _WRAPPED_CHILDREN.isdisjoint(children(module)):
        return None
    return _wrapped_attribute(module, _MODULE_WRAPPERS)


def children(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Unlike `named_children`, this lists a shared child under each of its names."""
    members = module._modules  # TorchScript's is no Mapping
    return members if isinstance(members, dict) else dict(members.items())


def direct_tensors(module: nn.Module) -> tuple[tuple[str, torch.Tensor | None], ...]:
    """The parameters and buffers of a module, without those of its children."""
    return (*module._parameters.items(), *module._buffers.items())


def is_in_state_dict(module: nn.Module, name: str) -> bool:
    """False for a buffer that is not persistent, and for FSDP1's flat parameter."""
    return name != "_flat_param" and name not in module._non_persistent_buffers_set


def unsaved_buffers(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """The module's own buffers that are not persistent."""
    names = module._non_persistent_buffers_set
    return (
        [(n, t) for n, t in module._buffers.items() if n in names and t is not None]
        if names
        else []
    )


def is_hidden_level(level: str) -> bool:
    """Whether a wrapper leaves this level in a state dict's metadata, but not in its keys."""
    return level in ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def is_norm_layer(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._NormBase)


def state_dict_prefix(wrapper: nn.Module) -> str:
    """The level that a wrapper adds to its child's keys. Most wrappers take it out again."""
    child = wrapped_child(wrapper)
    return f"{child}." if child in ("module", "_orig_mod") else ""


def without_fabric(module: nn.Module) -> nn.Module:
    """The module to which Fabric's wrapper passes `state_dict` and `load_state_dict`."""
    if wrapped_child(module) == "_forward_module":
        return module._original_module  # type: ignore[return-value]
    return module


# Loading code. The code of wrappers, sharding, lazy layers and norm layers changes no stored value,
# and so does not count as custom.

_PLAIN_LOADERS = frozenset(
    kind._load_from_state_dict
    for kind in (nn.Module, nn.modules.batchnorm._NormBase, nn.modules.instancenorm._InstanceNorm)
)
_PLAIN_SAVERS = frozenset(
    kind._save_to_state_dict for kind in (nn.Module, nn.modules.lazy.LazyModuleMixin)
)


def _home(code: object) -> str:
    return str(getattr(getattr(code, "hook", code), "__module__", None))


def _is_plumbing(hook: object) -> bool:
    return _home(hook).startswith(("torch.distributed.", "torch.nn.modules.lazy"))


def _function(method: object) -> object:
    """The function behind a method. Callers take it from the instance, which may be patched."""
    return getattr(method, "__func__", method)


def has_load_hooks(module: nn.Module) -> bool:
    return bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


def has_custom_loader(module: nn.Module) -> bool:
    if _function(module._load_from_state_dict) not in _PLAIN_LOADERS:
        return True
    pre, post = module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks
    return bool(pre or post) and not all(map(_is_plumbing, (*pre.values(), *post.values())))


def has_torchs_loader(module: nn.Module) -> bool:
    """Whether all of the module's loading code is part of torch."""
    hooks = (
        *module._load_state_dict_pre_hooks.values(),
        *module._load_state_dict_post_hooks.values(),
    )
    return all(_home(code).startswith("torch.") for code in (module._load_from_state_dict, *hooks))


def has_custom_saver(module: nn.Module) -> bool:
    hooks = module._state_dict_hooks
    return (
        _function(module._save_to_state_dict) not in _PLAIN_SAVERS
        or _function(module.state_dict) is not nn.Module.state_dict
        or (bool(hooks) and not all(map(_is_plumbing, hooks.values())))
    )


def overrides_load_state_dict(module: nn.Module) -> bool:
    return _function(module.load_state_dict) is not nn.Module.load_state_dict


class Keys(Protocol):
    """What torch shows to a load post-hook, which may change both lists."""

    @property
    def missing_keys(self) -> list[str]: ...

    @property
    def unexpected_keys(self) -> list[str]: ...


PostHook = Callable[[nn.Module, Keys], None]


@contextmanager
def before_post_hooks(module: nn.Module, first: PostHook) -> Iterator[list[Callable[[], None]]]:
    """Put `first` ahead of the module's own load post-hooks, if it has any.

    FSDP2's post-hooks need the loaded shards, so they are held back, and given to the caller.
    """
    hooks = module._load_state_dict_post_hooks
    held = {key: hook for key, hook in hooks.items() if _is_plumbing(hook)}
    with ExitStack() as stack:
        if len(held) < len(hooks):
            handle = stack.enter_context(module.register_load_state_dict_post_hook(first))
            hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
        stack.callback(hooks.update, held)
        hooks.update(dict.fromkeys(held, lambda *_: None))
        no_keys = nn.modules.module._IncompatibleKeys([], [])
        yield [partial(hook, module, no_keys) for hook in held.values()]


# For each module by name, what its loader is told about the state dict, chiefly its version.
Metadata = dict[str, dict[str, object]]


def metadata_of(state_dict: object) -> Metadata:
    found = getattr(state_dict, "_metadata", None)
    return found if isinstance(found, dict) else {}


def with_metadata(entries: Mapping[str, object], metadata: Metadata) -> OrderedDict[str, object]:
    state_dict = OrderedDict(entries)
    state_dict._metadata = metadata  # type: ignore[attr-defined]
    return state_dict


def release_unless_shared(tensor: torch.Tensor) -> bool:
    """Empty a tensor, unless something else uses its storage. Returns whether it was emptied."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    reference = StorageWeakRef(tensor.untyped_storage())
    tensor.set_()  # type: ignore[call-overload]
    storage = torch.UntypedStorage._new_with_weak_ptr(reference.cdata)
    if storage is not None:
        tensor.set_(storage, *layout)
    return storage is None


def unobserved() -> AbstractContextManager[None]:
    """Within this, no mode or subclass sees torch's functions."""
    return torch._C.DisableTorchFunction()


def drop_weak_references(layer: nn.RNNBase) -> Callable[[], None]:
    """Drop a recurrent layer's weak references to its weights, which make `swap_tensors` fail.

    Returns a function that makes them again.
    """
    layer._flat_weight_refs = []
    return layer._init_flat_weights


def accelerate_hooks(module: nn.Module) -> Sequence[object]:
    """The hooks that Accelerate runs around the module's forward."""
    hook = vars(module).get("_hf_hook")
    return () if hook is None else getattr(hook, "hooks", (hook,))


# FSDP1


class Owner(NamedTuple):
    """A module, and its name for a parameter."""

    module: nn.Module
    name: str


class FlatMember(NamedTuple):
    """One parameter of a flat parameter, and the run of its elements that this rank holds."""

    owners: list[Owner]  # several if it is tied
    shape: Shape
    original: torch.Tensor | None  # under use_orig_params: the run, as a parameter of its own
    start_in_shard: int
    start_in_parameter: int
    length: int


def flat_handle(module: nn.Module) -> FlatParamHandle | None:
    """The handle of an FSDP1 wrapper's flat parameter, or None if the module has none."""
    if is_a(module, "torch.distributed.fsdp", "FullyShardedDataParallel"):
        return module._handle  # type: ignore[return-value]
    return None


def flat_members(handle: FlatParamHandle) -> Iterator[FlatMember]:
    flat = handle.flat_param
    pairs = zip(flat._param_infos, flat._shard_param_infos, strict=True)
    for index, (info, run) in enumerate(pairs):
        tied = [
            Owner(shared.module, shared.param_name)
            for shared in flat._shared_param_infos
            if shared.prim_module is info.module and shared.prim_param_name == info.param_name
        ]
        yield FlatMember(
            [Owner(info.module, info.param_name), *tied],
            tuple(flat._shapes[index]),
            flat._params[index] if flat._params else None,
            # torch has None for these where this rank holds nothing of the parameter.
            run.offset_in_shard or 0,
            run.intra_param_start_idx or 0,
            run.numel_in_shard or 0,
        )


def flat_parameter(handle: FlatParamHandle) -> torch.Tensor:
    return handle.flat_param


def flat_shard(handle: FlatParamHandle) -> torch.Tensor:
    """The memory of this rank's shard. Until the first forward, only the parameter holds it."""
    return getattr(handle.flat_param, "_local_shard", handle.flat_param)


def free_gathered(handle: FlatParamHandle) -> None:
    if handle.uses_sharded_strategy and not handle.is_sharded(handle.flat_param):
        handle.reshard(True)
        handle.post_reshard()


# Optimizers

_OPTIMIZER_WRAPPERS = (
    _Wrapper("accelerate.optimizer", "AcceleratedOptimizer", "optimizer"),
    _Wrapper("lightning.fabric.wrappers", "_FabricOptimizer", "_optimizer"),
    _Wrapper("lightning_fabric.wrappers", "_FabricOptimizer", "_optimizer"),
    _Wrapper("lightning.pytorch.core.optimizer", "LightningOptimizer", "_optimizer"),
    _Wrapper("pytorch_lightning.core.optimizer", "LightningOptimizer", "_optimizer"),
)
_SHARDING_OPTIMIZERS = (
    _Wrapper("torch.distributed.optim", "ZeroRedundancyOptimizer", "optim"),
    _Wrapper("torch.distributed._shard.sharded_optim", "ShardedOptimizer", "_optim"),
)


def unwrapped_optimizer(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside the wrappers of Accelerate and Lightning."""
    while attribute := _wrapped_attribute(optimizer, _OPTIMIZER_WRAPPERS):
        optimizer = getattr(optimizer, attribute)
    return optimizer


def local_optimizer(optimizer: Optimizer) -> Optimizer:
    """The optimizer that holds this rank's state, which a sharding optimizer keeps inside it."""
    optimizer = unwrapped_optimizer(optimizer)
    attribute = _wrapped_attribute(optimizer, _SHARDING_OPTIMIZERS)
    return getattr(optimizer, attribute) if attribute else optimizer


def has_state_dict_hooks(optimizer: Optimizer) -> bool:
    # A subclass that never calls Optimizer.__init__ has none of these attributes.
    return any(
        getattr(optimizer, f"_optimizer_{method}_{when}_hooks", None)
        for method in ("state_dict", "load_state_dict")
        for when in ("pre", "post")
    )


def has_load_pre_hooks(optimizer: Optimizer) -> bool:
    return bool(getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None))


def takes_hooks(optimizer: Optimizer) -> bool:
    """False for a subclass that never calls Optimizer.__init__."""
    return hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks")


def is_optimizer_hooks(attribute: str) -> bool:
    return attribute.startswith("_optimizer_") and attribute.endswith("_hooks")


class LowBit:
    """How one of torchao's low-bit optimizers makes its moments."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self.block_size: int = self._optimizer.block_size

    def quantizes(self, shape: Shape) -> bool:
        """Whether its step would quantize a new moment of this local shape."""
        return wraps_tensors(self._optimizer._new_buffer(torch.empty(shape, device="meta"), True))

    def zeros(
        self, shape: Shape, dtype: torch.dtype, device: torch.device, is_signed: bool
    ) -> torch.Tensor:
        like = torch.empty((), dtype=dtype, device=device).expand(shape)
        made: torch.Tensor = self._optimizer._subclass_zeros(like, is_signed, self.block_size)
        return made


def is_low_bit_moment(tensor: torch.Tensor) -> bool:
    return type(tensor).__module__.startswith("torchao.optim.")


def low_bit(optimizer: Optimizer) -> LowBit | None:
    """None for any other optimizer, such as torchao's own Adam with plain moments."""
    is_adam = is_a(optimizer, "torchao.optim.adam", "_AdamBase")
    has_blocks = is_adam and type(getattr(optimizer, "block_size", None)) is int
    return LowBit(optimizer) if has_blocks else None


def without_wrappers(name: str) -> str:
    """A parameter's name without the levels that may be those of wrappers such as DDP."""
    return ".".join(level for level in name.split(".") if level not in _WRAPPED_CHILDREN)


# Process groups


def default_store() -> Store:
    """The key-value store that the default process group's ranks met through."""
    return torch.distributed.distributed_c10d._get_default_store()
