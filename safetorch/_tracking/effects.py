"""What an in-place operation touches, and whether it would mean the same out of place."""

import re
from typing import Any

import torch
from torch import Tensor

from safetorch._compat import memory
from safetorch._compat.autograd import in_custom_forward, inputs_of_custom_forward
from safetorch._core.row import Args, Kwargs
from safetorch._core.tensors import Geometry, share_storage, tensors_in
from safetorch._source.inference import is_basic_index
from safetorch._tracking.escapes import overrides
from safetorch._tracking.journal import PROMOTES, READS_ITSELF, REFLECTS, UNSUPPORTED

_READS_AS_IT_WRITES = ("addmm_", "addbmm_", "baddbmm_", "addmv_", "addr_", "masked_scatter_")
_ARITHMETIC = (
    r"(__i)?(add|sub|mul|(true|floor)?_?div|mod|fmod|remainder|pow|atan2|hypot)[a-z]*__?"
    r"|__i(and|x?or|[lr]shift)__|bitwise_\w+|(copysign|xlogy|gcd|lcm|ldexp|nextafter|clamp\w*|clip)_"
)


def assigns_itself(target: Tensor, index: Any, value: Any) -> bool:
    """`y[2:] += 1` ends by assigning the slice to itself, which changes no value."""
    if type(value) is not Tensor or not is_basic_index(index) or not share_storage(target, value):
        return False
    if memory.root_of(value) is not memory.root_of(target):  # a detach() changes its history
        return False
    if (value.is_conj(), value.is_neg()) != (target.is_conj(), target.is_neg()):
        return False
    with memory.undispatched():
        return Geometry.of(target.detach()[index]) == Geometry.of(value)


def would_leave_the_graph(root: Tensor) -> bool:
    """Out of place, with grad mode off. A custom Function's result is tied to its inputs anyway."""
    if torch.is_grad_enabled() or not root.requires_grad:
        return False
    is_inside = in_custom_forward() and not torch.is_inference_mode_enabled()
    inputs = tensors_in(inputs_of_custom_forward(), 1) if is_inside else ()
    return not any(memory.root_of(one) is root for one in inputs)


def meaning_out_of_place(name: str, target: Tensor, operands: Any) -> str:
    """Why the out-of-place form would not mean the same, if it would not."""
    others = list(tensors_in(operands))
    if any(other.layout is not torch.strided for other in others):
        return UNSUPPORTED
    if name.startswith("__i") and any(overrides(type(one), "__r" + name[3:]) for one in others):
        return REFLECTS
    if name in _READS_AS_IT_WRITES and any(one is target for one in others):
        return READS_ITSELF
    wider = (torch.result_type(target, one) is not target.dtype for one in others)
    return PROMOTES if re.fullmatch(_ARITHMETIC, name) and any(wider) else ""


def written_part(name: str, target: Tensor, args: Args, kwargs: Kwargs) -> tuple[Geometry, Any]:
    """A region and an index into it, if only some elements will change: filling a buffer must
    stay linear."""
    index: Any = ...
    if name in ("__setitem__", "index_put_"):
        index = args[1] if len(args) > 1 else kwargs["indices"]
        index = index if name == "__setitem__" else tuple(index)
    elif name in ("index_copy_", "index_add_", "index_fill_") and len(args) > 2 and target.dim():
        index = (slice(None),) * (args[1] % target.dim()) + (args[2],)
    # Reading through a mask would wait for a GPU, and a uint8 one would warn a second time.
    parts = index if type(index) is tuple else (index,)
    is_positions = (
        type(part) is Tensor and part.dtype is torch.int64 and part.dim() or is_basic_index(part)
        for part in parts
    )
    if index is ... or not all(is_positions):
        return Geometry.of(target), None
    if is_basic_index(parts):
        return Geometry.of(target.detach()[parts]), None
    return Geometry.of(target), tuple(p.clone() if type(p) is Tensor else p for p in parts)
