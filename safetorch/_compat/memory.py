"""Who holds a tensor's memory, how often it was written, and how to look at it unseen."""

import contextlib
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from safetorch._compat.lookup import find

# Inside this context, __torch_function__ modes and subclasses do not see what we look at.
unobserved: Callable[[], Any] = find("_C.DisableTorchFunction", contextlib.nullcontext)
undispatched: Callable[[], Any] = find("_C._DisableTorchDispatch", contextlib.nullcontext)
without_subclasses: Callable[[], Any] = find("_C.DisableTorchFunctionSubclass", unobserved)
RawTensor: Any = Tensor.__mro__[1]  # the methods that patch() does not replace
storage_use_count = find("_C._storage_Use_Count")
_is_wrapped = find("_C._functorch.is_functorch_wrapped_tensor", lambda tensor: False)
_is_functional = find("_is_functional_tensor", lambda tensor: False)

# Builtins and not functions, since every in-place write pays for these.
base_of = attrgetter("_base")  # the tensor that one is a view of, or None
address = attrgetter("_cdata")  # of a tensor or a storage; it outlasts their Python objects
use_count = find("Tensor._use_count")  # 1 for Python, and 1 for each view and graph that holds it
raw_version = attrgetter("_version")  # raises for an inference tensor
# From a view, to elements that are not its own.
WAYS_TO_BASE = {"_base", "as_strided", "storage", "untyped_storage"}


def root_of(tensor: Tensor) -> Any:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def innermost(tensor: Tensor) -> Any:
    """What lies in a transform's wrappers, or a sparse tensor's values."""
    while _is_wrapped(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor._values() if tensor.layout is torch.sparse_coo else tensor


def is_learning_leaf(tensor: Tensor) -> bool:
    """Asking a view for is_leaf would rebuild its node, sooner than torch does."""
    base = tensor._base
    return tensor.requires_grad and (tensor.is_leaf if base is None else not base.requires_grad)


class OwnHook(partial[None]):
    """One of safetorch's, on a tensor of the user's."""

    __torch_unserializable__ = True  # or saving that tensor would warn


def has_hooks(tensor: Tensor) -> bool:
    hooks = tensor._backward_hooks
    is_hooked = hooks and any(type(one) is not OwnHook for one in hooks.values())
    return bool(tensor.retains_grad or is_hooked)


def has_gradient_state(leaf: Tensor) -> bool:
    """Has it a .grad, or something that would act on one, even if it needs none now?"""
    return bool(
        leaf.grad is not None
        or leaf._backward_hooks
        or leaf._post_accumulate_grad_hooks
        or getattr(leaf, "grad_dtype", leaf.dtype) is not leaf.dtype
    )


_QUIET: Any = ("ignore", None, UserWarning, re.compile(re.escape(__name__)), 0)


def has_assigned_gradient(inner: Tensor) -> bool:
    """For one that is no leaf, of which torch warns if it has no .grad.

    catch_warnings() would have Python show again every warning that it has shown once.
    """
    filters: Any = warnings.filters
    filters.insert(0, _QUIET)
    try:
        return inner.grad is not None
    finally:
        filters.remove(_QUIET)


def is_stand_in(tensor: Tensor) -> bool:
    """Fake and distributed tensors: reading one fails, or starts a collective on one rank."""
    kind = type(tensor)
    return hasattr(kind, "__tensor_flatten__") or kind.__name__ in (
        "FakeTensor",
        "FunctionalTensor",
    )


def has_own_memory(tensor: Tensor) -> bool:
    """Do this tensor's sizes and strides describe real bytes in its storage?"""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and (tensor.is_cpu or tensor.device.type in ("cuda", "xpu", "mps"))
        and not (tensor.is_nested or tensor.is_quantized or _is_wrapped(tensor))
        and not (_is_functional(tensor) or tensor._is_zerotensor())
    )


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, number: int) -> None:
    setter = torch._C._autograd._unsafe_set_version_counter
    try:
        setter((tensor,), (number,))
    except TypeError:  # older torch takes one tensor at a time
        setter(tensor, number)  # type: ignore[arg-type]


@contextlib.contextmanager
def marked_version(tensor: Tensor) -> Iterator[int]:
    """Meanwhile its counter stands at a number that no other has."""
    own = tensor._version
    set_version(tensor, own + 2**24)
    try:
        yield own + 2**24
    finally:
        set_version(tensor, own)


def counter_of(tensor: Tensor) -> Tensor:
    """A tensor that shares its version counter and no memory, and so keeps nothing alive."""
    counter = tensor.detach()
    counter.data = tensor.new_empty(0)
    return counter


def share_counter(one: Tensor, other: Tensor) -> bool:
    with marked_version(one) as number:
        return other._version == number


def storage_address(tensor: Tensor) -> int:
    """0 for sparse, batched and the like, which have no storage."""
    try:
        return tensor.untyped_storage()._cdata  # type: ignore[no-any-return]
    except RuntimeError:
        return 0


def storage_holders(tensor: Tensor) -> int:
    """How many tensors share this one's storage, itself included."""
    storage = tensor.untyped_storage()  # counts as one more for as long as it is held here
    return storage_use_count(storage._cdata) - 1  # type: ignore[no-any-return]


def _counts_holders() -> bool:
    """Tried rather than assumed: a count that ran low would let a view's copy lose a write."""
    with contextlib.suppress(AttributeError, TypeError), unobserved(), undispatched():
        one = torch.empty(1, device="cpu")
        alone, alias = storage_holders(one), one.detach()
        return (alone, storage_holders(alias), one._use_count()) == (1, 2, 1)  # type: ignore[attr-defined]
    return False


COUNTS_HOLDERS = _counts_holders()


def count_writes(tensors: list[Tensor]) -> None:
    """Move version counters, as an in-place operation would have."""
    for tensor in tensors:  # torch 2.4 takes only one at a time
        torch.autograd.graph.increment_version(tensor)


def hollow(kind: type, like: Tensor) -> Any:
    """A tensor of this subclass with no memory, so that nothing can take hold of it unseen.

    As in a FakeTensor, it is on the meta device for C++, where `p.data = ...` then refuses it,
    and its __torch_dispatch__ must answer ASKS_DEVICE.
    """
    made: Any = Tensor._make_wrapper_subclass(
        kind,
        like.shape,
        like.stride(),
        dtype=like.dtype,
        device=torch.device("meta"),
        dispatch_device=True,
    )
    _forbid_data_pointer(made)
    return made


_forbid_data_pointer = find("_C._set_throw_on_mutable_data_ptr", id)
ASKS_DEVICE = "prim.device.default"
exchange = find("_C._swap_tensor_impl")  # gives each of two Python objects the other's tensor


def as_reshaped(copy: Tensor, size: torch.Size) -> Any:
    """What reshape() makes of its copy: no view to autograd, so a later write keeps its hooks."""
    return torch.ops.aten._unsafe_view.default(copy, size)


PARAMETER_FLAG = "_is_param"  # all that nn.Parameter() does to a tensor subclass is to set this


PLAIN_READS = ("detach.default", "_to_copy.default", "clone.default")  # operators' names


def _keeps_objects() -> bool:
    """Does a tensor that C++ holds count as one more reference to its Python object?"""
    with unobserved(), undispatched(), torch.inference_mode(False):
        base = torch.empty(1, device="cpu")
        alone, view = sys.getrefcount(base), RawTensor.view(base, 1)
        return view is not None and sys.getrefcount(base) > alone


KEEPS_OBJECTS = _keeps_objects()


def _storage_references(tensor: Tensor) -> int:
    return sys.getrefcount(tensor.untyped_storage())


with unobserved(), undispatched():
    _UNKEPT = _storage_references(torch.empty(1, device="cpu"))


def is_storage_kept(tensor: Tensor) -> bool:
    """Does anything hold the Python object of its storage? The caller must not."""
    return _storage_references(tensor) > _UNKEPT
