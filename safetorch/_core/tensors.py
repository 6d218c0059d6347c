"""Small facts about tensors, and short ways to say them."""

from __future__ import annotations

import gc
import math
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safetorch._compat.memory import RawTensor

PLAIN = (Tensor, torch.nn.Parameter)
MOST_READ = 2**21  # elements, of a tensor that is looked at after the fact


def tensors_in(value: Any, depth: int = 3) -> Iterator[Tensor]:
    """The tensors in an argument, which may be a list, a state tuple or a packed sequence."""
    kind = type(value)
    if issubclass(kind, Tensor):
        yield value
    elif depth and issubclass(kind, (list, tuple, dict)):
        for item in items_of(value):
            yield from tensors_in(item, depth - 1)


def items_of(holder: Any) -> Iterable[Any]:
    """Those of a list, tuple or dict, whatever a subclass has overridden."""
    if issubclass(type(holder), dict):
        return dict.values(holder)
    return list.__iter__(holder) if issubclass(type(holder), list) else tuple.__iter__(holder)


class Geometry(NamedTuple):
    dtype: torch.dtype
    offset: int
    size: tuple[int, ...]
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> Geometry:
        return cls(tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    def over(self, storage: torch.UntypedStorage) -> Tensor:
        blank = torch.empty(0, dtype=self.dtype, device=storage.device)
        return RawTensor.set_(blank, storage, self.offset, self.size, self.stride)  # type: ignore[no-any-return]


def tensor_kinds() -> list[type[Tensor]]:
    """Tensor and its subclasses, wrappers apart."""
    kinds = [Tensor]
    for kind in kinds:
        subclasses = type.__subclasses__(kind)
        kinds += [s for s in subclasses if s.__torch_dispatch__ is Tensor.__torch_dispatch__]
    return kinds


def live_tensors() -> list[Tensor]:
    """Every one of those kinds that Python has seen. It searches the whole heap."""
    return [one for one in gc.get_referrers(*tensor_kinds()) if issubclass(type(one), Tensor)]


def span(size: Any, stride: Any) -> int:
    """How many elements of storage lie from a view's first element to its last."""
    if 0 in size:
        return 0
    return 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))


def bytes_needed(tensor: Tensor) -> int:
    reach = span(tensor.shape, tensor.stride())
    return reach and int(tensor.storage_offset() + reach) * tensor.element_size()


def share_storage(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage() is other.untyped_storage()


def lies_in(value: Any, storage: torch.UntypedStorage) -> bool:
    """Is this a plain tensor over that storage?"""
    try:
        return type(value) in PLAIN and value.untyped_storage() is storage
    except RuntimeError:  # sparse, batched and the like have none
        return False


def is_expanded(tensor: Tensor) -> bool:
    return any(n > 1 and step == 0 for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def overlaps_itself(tensor: Tensor) -> bool:
    """May two of its elements be one in memory, as after expand() or unfold()?"""
    reach = 1
    for step, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and step < reach:
            return True
        reach += (length - 1) * step
    return False


def has_default_strides(tensor: Tensor) -> bool:
    """Unlike is_contiguous(), this looks at dimensions of size 1 too."""
    return tensor.stride() == tuple(math.prod(tensor.shape[at + 1 :]) for at in range(tensor.dim()))


def has_gaps(tensor: Tensor) -> bool:
    return span(tensor.shape, tensor.stride()) > tensor.numel()


def without(size: tuple[int, ...], at: int) -> tuple[int, ...]:
    return size[:at] + size[at + 1 :]


def shape(tensor: Any) -> str:
    return str(tuple(tensor.shape))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def first_where(mask: Tensor, tensor: Tensor) -> str:
    """The first offending value and its position, as in "7 (at [2, 0])"."""
    position = mask.nonzero()[0].tolist()
    value = tensor[tuple(position)].item()
    text = f"{value:.9g}" if isinstance(value, float) else str(value)
    return f"{text} (at {position})" if position else text


def is_array(value: Any) -> bool:
    return "numpy" in sys.modules and type(value) is sys.modules["numpy"].ndarray


def is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


@lru_cache(maxsize=1024)
def overlap(one: Geometry, other: Geometry) -> bool:
    """Do two views of one storage share a byte? For very large ones, whether they might."""
    widths = [view.dtype.itemsize for view in (one, other)]
    starts = [view.offset * width for view, width in zip((one, other), widths, strict=True)]
    ends = [
        start + span(v.size, v.stride) * w
        for start, v, w in zip(starts, (one, other), widths, strict=True)
    ]
    if max(starts) >= min(ends):
        return False
    if (
        one == other
        or widths[0] != widths[1]
        or (reach := (max(ends) - min(starts)) // widths[0]) > 2**24
    ):
        return True
    marks, first = torch.zeros(reach, dtype=torch.bool, device="cpu"), min(one.offset, other.offset)
    RawTensor.fill_(RawTensor.as_strided(marks, one.size, one.stride, one.offset - first), True)
    return bool(RawTensor.as_strided(marks, other.size, other.stride, other.offset - first).any())


_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: Tensor) -> Tensor:
    """The same memory as integers, which unlike NaN equal themselves."""
    tensor = tensor.resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return RawTensor.view(tensor, _BITS[tensor.element_size()])  # type: ignore[no-any-return]


class Proxy(Tensor):
    """A tensor with no memory of its own, which stands for the one `behind` it."""

    behind: Tensor


def plain(value: Any) -> Any:
    return value.behind if issubclass(type(value), Proxy) else value


def in_autocast(tensor: Tensor) -> bool:
    """By device, since torch's "any autocast" leaves MPS out (torch/csrc/autograd/init.cpp)."""
    kind = tensor.device.type
    return bool(torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind))


# Device types without float64 (aten/src/ATen/mps/EmptyTensor.cpp), whose kernels may also abort the
# process on two float dtypes, which aten/src/ATen/native/mps/operations/Linear.mm does not check.
METAL = {"mps"}
