"""What a torch operation would return, worked out without computing it.

Views are simply made. The rest is done on shapes, because on meta tensors arithmetic imports
torch._dynamo, which takes seconds and replaces torch.manual_seed.
"""

import itertools
import re
from collections.abc import Sequence
from functools import reduce
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from safetorch._compat.layers import children, has_forward_hooks, members
from safetorch._compat.memory import RawTensor, has_own_memory, undispatched, unobserved
from safetorch._core.operand import Unknown, device_of, ghost
from safetorch._core.row import Args, Kwargs
from safetorch._core.tensors import MOST_READ, PLAIN, bytes_needed, is_array


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FACTS = _names("size dim numel")
VIEWS = _names(
    "t transpose permute squeeze unsqueeze view view_as expand expand_as detach movedim chunk"
    " split unbind unflatten narrow select"
)
RESHAPES = _names("reshape reshape_as flatten contiguous")
KEEP_SHAPE = _names(
    "relu gelu silu elu leaky_relu softplus tanh sigmoid exp log log1p sqrt rsqrt sin cos abs neg"
    " sign square round floor ceil clamp clip softmax log_softmax normalize dropout clone cumsum"
    " tril triu flip masked_fill __neg__ __invert__ zeros_like ones_like rand_like randn_like"
    " empty_like"
)
_REDUCTIONS = _names("sum mean amax amin std var prod logsumexp argmax argmin any all")
_COMPARISONS = _names("lt le eq ne gt ge")
_ARITHMETIC = _names("add sub mul truediv div floordiv mod pow and or xor maximum minimum")
_FACTORIES = _names("zeros ones rand randn empty")
CASTS = {
    "float": torch.float32,
    "double": torch.float64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "long": torch.int64,
    "int": torch.int32,
    "bool": torch.bool,
}
SAME_SHAPE_LAYERS = (
    r"(Leaky|P)?ReLU6?|[GS]?[Ei]LU|Tanh|Sigmoid|(Log)?Softmax|Dropout.*|Identity"
    r"|(?!Lazy)\w+Norm(\dd)?"
)


def broadcast(*sizes: Sequence[int]) -> tuple[int, ...] | None:
    columns = [
        set(column) - {1} for column in itertools.zip_longest(*map(reversed, sizes), fillvalue=1)
    ]
    if any(len(column) > 1 for column in columns):
        return None
    return tuple(max(column, default=1) for column in reversed(columns))


def is_basic_index(index: Any) -> bool:
    parts = index if type(index) is tuple else (index,)
    ends = [(p.start, p.stop, p.step) if type(p) is slice else (p,) for p in parts]
    return all(type(end) in (int, type(None), type(...)) for end in chain(*ends))


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list, torch.Size):
        return len(value) <= 64 and all(map(_is_plain, value))
    return (
        issubclass(type(value), Tensor)
        or value is None
        or type(value) in (int, float, bool, str, torch.dtype, torch.device)
    )


def _like(tensor: Tensor, size: Sequence[int] | None = None, dtype: Any = None) -> Tensor:
    return ghost(tensor.shape if size is None else size, dtype or tensor.dtype, device_of(tensor))


def _view(name: str, tensor: Tensor, args: Args, kwargs: Kwargs) -> Any:
    method = getattr(
        RawTensor, "split_with_sizes" if name == "split" and type(args[0]) is not int else name
    )
    if name not in RESHAPES and type(tensor) in PLAIN and has_own_memory(tensor):
        return method(tensor, *args, **kwargs)
    result = method(_like(tensor), *args, **kwargs)
    return (
        tuple(_like(tensor, p.shape) for p in result)
        if type(result) is tuple
        else _like(tensor, result.shape, result.dtype)
    )


def _joined(name: str, items: Sequence[Tensor], dim: int = 0) -> Tensor:
    size = list(items[0].shape)
    if name == "stack":
        size.insert(dim % (len(size) + 1), len(items))
    else:
        size[dim] = sum(item.shape[dim] for item in items)
    return _like(items[0], size, reduce(torch.promote_types, (item.dtype for item in items)))


def _reduced(name: str, tensor: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    dims = range(tensor.dim()) if dim is None else [dim] if type(dim) is int else dim
    gone = {at % tensor.dim() for at in dims}
    size = [
        1 if at in gone else n for at, n in enumerate(tensor.shape) if keepdim or at not in gone
    ]
    dtype = (
        tensor.dtype if tensor.is_floating_point() and not name.startswith("arg") else torch.int64
    )
    return _like(tensor, size, torch.bool if name in ("any", "all") else dtype)


def _combined(name: str, left: Any, right: Any) -> Tensor | None:
    tensors = [side for side in (left, right) if isinstance(side, Tensor)]
    if name in ("matmul", "mm", "bmm") and min(left.dim(), right.dim()) > 1:
        batch = broadcast(left.shape[:-2], right.shape[:-2])
        return None if batch is None else _like(left, (*batch, left.shape[-2], right.shape[-1]))
    size, dtype = broadcast(*(side.shape for side in tensors)), torch.result_type(left, right)
    if name in ("truediv", "div") and not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.get_default_dtype()
    if size is None or name not in _ARITHMETIC | _COMPARISONS:
        return None
    return _like(max(tensors, key=Tensor.dim), size, torch.bool if name in _COMPARISONS else dtype)


def _is_countable_mask(index: Any) -> bool:
    is_mask = type(index) is Tensor and index.dtype is torch.bool and has_own_memory(index)
    return (
        is_mask
        and index.is_cpu
        and bytes_needed(index) <= min(MOST_READ, len(index.untyped_storage()))
    )


def _of_function(name: str, args: Args, kwargs: Kwargs) -> Any:
    first, rest = args[0], args[1:]
    if name == "__getitem__":
        if is_basic_index(rest[0]):
            return _view(name, first, rest, {})
        if isinstance(rest[0], Tensor) and rest[0].dtype is torch.int64:
            return _like(first, rest[0].shape + first.shape[1:])
        if _is_countable_mask(rest[0]) and first.shape[: rest[0].dim()] == rest[0].shape:
            return _like(first, (int(rest[0].count_nonzero()), *first.shape[rest[0].dim() :]))
    if name in ("from_numpy", "as_tensor", "tensor") and is_array(first) and not rest:
        dtype = kwargs.get("dtype") or getattr(torch, first.dtype.name)
        return ghost(first.shape, dtype, torch.device(kwargs.get("device") or "cpu"))
    if not _is_plain((args, tuple(kwargs.values()))):
        return None
    if (name in _FACTORIES and not isinstance(first, Tensor)) or (
        name == "arange" and type(first) is int and not rest
    ):
        dtype = kwargs.get("dtype") or (
            torch.int64 if name == "arange" else torch.get_default_dtype()
        )
        size: Any = args if type(first) is int else first
        return ghost(size, dtype, torch.device(kwargs.get("device") or torch.get_default_device()))
    if name in ("cat", "stack"):
        return _joined(name, *args, **kwargs)
    if name.strip("_") in _ARITHMETIC | _COMPARISONS | {"matmul", "mm", "bmm"}:
        return _combined(name.strip("_"), *args, **kwargs)
    if not isinstance(first, Tensor):
        return None
    if name.removeprefix("new_") in _FACTORIES and not kwargs:
        return _like(first, rest if type(rest[0]) is int else rest[0])
    if name == "repeat":
        counts = rest if type(rest[0]) is int else rest[0]
        size = (1,) * (len(counts) - first.dim()) + first.shape
        return _like(first, [n * count for n, count in zip(size, counts, strict=True)])
    if name in _FACTS:
        return getattr(RawTensor, name)(*args, **kwargs)
    if name in VIEWS or name in RESHAPES:
        return _view(name, first, rest, kwargs)
    if name in _REDUCTIONS:
        return _reduced(name, *args, **kwargs)
    if name == "norm":  # whose order comes before the dimension
        return _reduced(name, first, *rest[1:], **{k: v for k, v in kwargs.items() if k != "p"})
    if name in ("max", "min") and type([*rest, kwargs.get("dim")][0]) is int:
        values = _like(first, _reduced(name, *args, **kwargs).shape)
        return getattr(torch.return_types, name)((values, _like(values, dtype=torch.int64)))
    if name == "gather":
        return _like(first, (kwargs["index"] if "index" in kwargs else rest[-1]).shape)
    if name == "one_hot" and (count := [*rest, *kwargs.values(), -1][0]) > 0:
        return _like(first, (*first.shape, count))
    if name in ("to", "cpu", *CASTS):
        given = [*rest, *kwargs.values()]
        if any(isinstance(one, Tensor) for one in given):
            return None
        dtype = CASTS.get(name) or next(
            (one for one in given if type(one) is torch.dtype), first.dtype
        )
        device = next(
            (one for one in given if type(one) in (str, torch.device)),
            "cpu" if name == "cpu" else device_of(first),
        )
        is_same = (dtype, torch.device(device).type) == (first.dtype, device_of(first).type)
        return (
            first
            if is_same and not torch.device(device).index
            else ghost(first.shape, dtype, torch.device(device))
        )
    return (
        _like(first)
        if name in KEEP_SHAPE
        and first.is_floating_point()
        and not kwargs.keys() & {"dtype", "device"}
        else None
    )


def _of_layer(layer: Any, data: Tensor) -> Tensor | None:
    kind, own, size = type(layer), vars(layer), list(data.shape)
    if (
        not kind.__module__.startswith("torch.nn.modules")
        or has_forward_hooks(layer)
        or "forward" in own
    ):
        return None
    if kind is nn.Sequential:
        result: Any = data
        for part in children(layer).values():
            result = None if result is None else _of_layer(part, result)
        return result  # type: ignore[no-any-return]
    if kind is nn.Linear:
        return _like(data, [*size[:-1], own["out_features"]])
    if kind is nn.Embedding:
        return _like(members(layer)["weight"], [*size, own["embedding_dim"]])
    if kind is nn.Flatten:
        return _like(data, _view("flatten", data, (own["start_dim"], own["end_dim"]), {}).shape)
    if adaptive := re.fullmatch(r"Adaptive\w+Pool(\d)d", kind.__name__):
        ends = own["output_size"]
        ends = [ends] * int(adaptive[1]) if type(ends) is int else ends
        return None if own.get("return_indices") else _like(data, [*size[: -len(ends)], *ends])
    window = re.fullmatch(r"(Conv|ConvTranspose|MaxPool|AvgPool)(\d)d", kind.__name__)
    if not window or own.get("ceil_mode") or own.get("return_indices"):
        return _like(data) if re.fullmatch(SAME_SHAPE_LAYERS, kind.__name__) else None
    rank = int(window[2])
    settings = (
        own.get(key, 1)
        for key in ("kernel_size", "stride", "padding", "dilation", "output_padding")
    )
    columns = zip(
        *((one,) * rank if type(one) in (int, str) else one for one in settings), strict=True
    )
    for at, (kernel, stride, pad, dilation, extra) in enumerate(columns, -rank):
        reach = dilation * (kernel - 1) + 1
        if own.get("transposed"):
            size[at] = (size[at] - 1) * stride - 2 * pad + reach + extra
        elif pad != "same":
            size[at] = (size[at] + 2 * (0 if pad == "valid" else pad) - reach) // stride + 1
    size[-rank - 1] = own.get("out_channels", size[-rank - 1])
    return _like(data, size)


def result_of(what: str | nn.Module, args: Args, kwargs: Kwargs) -> Any:
    """The result of a torch function or method of this name, or of a layer; or an Unknown."""
    try:
        with torch.no_grad(), unobserved(), undispatched():
            result = (
                _of_function(what, args, kwargs)
                if isinstance(what, str)
                else _of_layer(what, *args, **kwargs)
            )
    except (RuntimeError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError):
        result = None  # an overload that is not modelled here, or variables that have changed
    return Unknown() if result is None else result
