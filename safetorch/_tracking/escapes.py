"""The calls that would hand the memory of a view's copy to something that is not watched."""

from collections.abc import Iterable
from copy import deepcopy
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from safetorch._compat.layers import is_being_sent, is_collating
from safetorch._compat.lookup import is_from_torch
from safetorch._core.place import caller, outwards
from safetorch._core.tensors import Proxy

_HANDS_OUT_MEMORY = {
    "numpy",
    "__array__",
    "__dlpack__",
    "storage",
    "data_ptr",
    "const_data_ptr",
    "set_",
    "share_memory_",
    "quantize_per_channel",  # which keeps its scales
}


def is_only_compared() -> bool:
    """Two of NumPy's functions keep no array, and would turn a refusal into a plain False."""
    callers = ((str(f.f_globals.get("__name__")), f.f_code.co_name) for f in outwards(caller()))
    outer = (one for one in callers if not one[0].startswith(("torch.", "safetorch.")))
    module, name = next(outer, ("", ""))
    return module.startswith("numpy.") and name in ("array_equal", "array_equiv")


def overrides(kind: type, name: str) -> bool:
    """For another subclass of Tensor. torch's own Parameter only turns __torch_function__ off."""
    own = (one for one in kind.__mro__ if not issubclass(nn.Parameter, one))
    is_other = issubclass(kind, Tensor) and not issubclass(kind, Proxy)
    return is_other and any(name in vars(one) for one in own)


def foreign_handling(func: Any, asked_before: Iterable[type]) -> str:
    """Why a call cannot be made anew with the plain copy, if it cannot."""
    if type(func) is FunctionType and not is_from_torch(func):
        return f"{func.__name__}() would get the copy unwatched, in containers that are made anew"
    is_repeated = any(overrides(kind, "__torch_function__") for kind in asked_before)
    return "another subclass's __torch_function__ would run twice" * is_repeated


def hands_out_memory(func: Any, name: str, args: Any, source: Tensor | None) -> bool:
    if name == "__deepcopy__":  # as part of what may hold its source too
        return bool(args[1]) or sum(f.f_code is deepcopy.__code__ for f in outwards(caller())) > 1
    if name == "__reduce_ex__":  # another process would get this very memory, and no pickled copy
        is_shared = source is not None and source.is_cpu and source.is_shared()
        return is_shared or is_being_sent(outwards(caller()))
    if name == "__set__":
        return getattr(func.__self__, "__name__", "") != "requires_grad"
    if name == "untyped_storage":
        return not is_collating(caller())
    # A collective moves no version counter, and may write after it has returned.
    is_collective = "distributed" in (getattr(func, "__module__", "") or "")
    return is_collective or name.partition(".")[0] in _HANDS_OUT_MEMORY  # as set_.source_Tensor
