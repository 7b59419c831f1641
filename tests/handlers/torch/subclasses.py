"""Small tensor subclasses, laid out as quantized tensors are."""

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


class Wrapper(torch.Tensor):
    """`inner` are its tensors, and `settings` its context. `value` says what they stand for."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, shape, inner, settings=None):
        device = next(iter(inner.values())).device
        return cls._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=device)

    def __init__(self, shape, inner, settings=None):
        vars(self).update(inner)
        self.inner_names, self.settings = list(inner), settings

    def __tensor_flatten__(self):
        return self.inner_names, self.settings

    @classmethod
    def __tensor_unflatten__(cls, inner, settings, shape, strides):
        return cls(shape, inner, settings)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        first = args[0]
        if func in (aten.detach.default, aten.clone.default):
            inner = {name: func(getattr(first, name)) for name in first.inner_names}
            return cls(first.shape, inner, first.settings)
        if func is aten.copy_.default and isinstance(first, cls):
            other = args[1] if isinstance(args[1], cls) else cls.of(args[1])
            for name in first.inner_names:
                getattr(first, name).copy_(getattr(other, name))
            return first
        return func(*tree_map_only(Wrapper, lambda each: each.value(), args), **kwargs or {})

    def __repr__(self):
        return f"{type(self).__name__}{tuple(self.shape)}"


class Thin(Wrapper):
    @classmethod
    def of(cls, values):
        return cls(values.shape, {"held": values.clone()})

    def value(self):
        return self.held


class Halved(Wrapper):
    """It looks thin, but its one tensor does not hold its values."""

    @classmethod
    def of(cls, values):
        return cls(values.shape, {"held": values / 2})

    def value(self):
        return self.held * 2


class Tiled(Wrapper):
    """Codes with a scale for each tile. A tile's edge of None spans the tensor."""

    @classmethod
    def of(cls, values, tile=(1, None), signed=True):
        rows, columns = (edge or n or 1 for edge, n in zip(tile, values.shape, strict=True))
        tiles = values.view(len(values) // rows, rows, values.shape[1] // columns, columns)
        scale = tiles.abs().amax((1, 3), keepdim=True) / 127
        codes = (tiles / scale).round().to(torch.int8).view(values.shape)
        return cls(values.shape, {"codes": codes, "scale": scale[:, 0, :, 0]}, {"signed": signed})

    def value(self):
        scale = self.scale
        for dim, length in enumerate(self.shape):
            scale = scale.repeat_interleave(length // max(scale.shape[dim], 1), dim)
        return self.codes * scale


class Transposed(Tiled):
    @classmethod
    def of(cls, values):
        made = Tiled.of(values, (1, 2))
        return cls(values.shape, {"codes": made.codes, "scale": made.scale.T.contiguous()})

    def value(self):
        return self.codes * self.scale.T.repeat_interleave(2, 1)


class Interleaved(Tiled):
    """It keeps the codes of even rows before those of odd ones, and does not say so."""

    @classmethod
    def of(cls, values):
        made = Tiled.of(values, (1, 2))
        codes = torch.cat([made.codes[::2], made.codes[1::2]])
        return cls(values.shape, {"codes": codes, "scale": made.scale})

    def value(self):
        codes = torch.stack(self.codes.chunk(2), 1).view(self.shape)
        return codes * self.scale.repeat_interleave(2, 1)


class Shuffled(Wrapper):
    """The same order, with no scale. On two rows it looks thin."""

    @classmethod
    def of(cls, values):
        return cls(values.shape, {"held": torch.cat([values[::2], values[1::2]])})

    def value(self):
        return torch.stack(self.held.chunk(2), 1).view(self.shape)


class Opaque(Tiled):
    """Only a kernel of its own can read it."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is not aten.detach.default:
            raise NotImplementedError(func)
        return super().__torch_dispatch__(func, types, args, kwargs)


class Packed(Wrapper):
    """Flat 4-bit codes, two in a byte, with a table and a scale for each run of elements."""

    @classmethod
    def of(cls, values, block=4):
        scale = values.reshape(-1, block).abs().amax(1)
        scaled = values.reshape(-1, block) / scale[:, None]
        codes = ((scaled + 1) * 7.5).round().to(torch.uint8).view(-1)
        inner = {"codes": codes[::2] << 4 | codes[1::2], "scale": scale}
        return cls(values.shape, inner | {"qmap": torch.linspace(-1, 1, 16, device=values.device)})

    def value(self):
        codes = torch.stack([self.codes >> 4, self.codes & 15], -1).long()
        return (self.qmap[codes].view(len(self.scale), -1) * self.scale[:, None]).view(self.shape)


class Blocked(Packed):
    """The same, but it says that its flat tensors hold blocks."""

    @property
    def block_size(self):
        return self.numel() // len(self.scale)


class Scaled(Wrapper):
    """Integers with one scale, and a factor for each column."""

    @classmethod
    def of(cls, values, scale=0.25):
        factors = torch.arange(1.0, values.shape[1] + 1)
        codes = (values / scale / factors).round().int()
        return cls(values.shape, {"codes": codes, "scale": torch.tensor(scale), "by": factors})

    def value(self):
        return self.codes * self.scale * self.by


class Nested(Wrapper):
    @classmethod
    def of(cls, values, signed=True):
        first = Tiled.of(values, signed=signed)
        return cls(values.shape, {"first": first, "rest": Thin.of(values - first.value())})

    def value(self):
        return self.first.value() + self.rest.value()
