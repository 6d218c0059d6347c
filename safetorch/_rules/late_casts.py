"""Whether a cast inside a layer comes to the same as the fix, which casts at the user's line."""

import inspect
import re
import sys
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safetorch._compat.autograd import in_backward, in_forward_ad
from safetorch._compat.bytecode import listing, received, variables
from safetorch._compat.layers import (
    CALL_ENTRY,
    REGISTRIES,
    has_backward_hooks,
    has_forward_hooks,
    has_hooks_with_keywords,
    is_torchs_own,
    last_hook_run,
    layers_in,
    leaves_in,
    members,
    users_hooks,
)
from safetorch._compat.memory import has_own_memory, raw_version
from safetorch._core.operation import Operation
from safetorch._core.tensors import (
    has_gaps,
    is_integer,
    overlaps_itself,
    plain,
    share_storage,
    tensors_in,
)
from safetorch._source.liveness import is_captured, is_read_after
from safetorch._source.values import is_a

_RESHAPERS = r"Identity|Flatten|Unflatten|Pixel\w+"
_PICKERS = r"ReLU|(Adaptive)?MaxPool\dd|\w+Pad\dd"  # rounding first would move some gradients
_VIEW_WORDS = {
    *("torch", "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute"),
    *("transpose", "contiguous", "size", "shape", "dim", "len"),
}
# Besides Python's own, the modules whose functions may lie between the user's line and a cast.
_HANDING_ON = (
    r"safetorch\..*|torch\.(nn\..*|_tensor|_jit_internal|overrides|amp\..*|distributions\.bernoulli"
    r"|utils\._(contextlib|device)|_dynamo\..*|_compile)"
)
_REUSING = ("multi_head", "triplet_margin_with")
# These only hand a tensor on; a Transformer's own input is cast before its call.
_CHAINS = (nn.Sequential, nn.DataParallel, nn.parallel.DistributedDataParallel)
_TRANSFORMERS = (
    *(nn.Transformer, nn.TransformerEncoder, nn.TransformerEncoderLayer),
    *(nn.TransformerDecoder, nn.TransformerDecoderLayer),
)
_WRAPPERS = (*_CHAINS, *_TRANSFORMERS)


class Way(NamedTuple):
    """How the user's line has reached a layer."""

    running: list[Any]  # from the outside in, the layers that torch runs for it
    earlier: list[Any]  # those that a Sequential has run before this one

    @classmethod
    def to(cls, op: Operation) -> "Way":
        selves = (variables(frame).get("self") for frame in reversed(op.scene.inside))
        running = list(
            {id(one): one for one in (*selves, op.layer) if is_a(one, nn.Module)}.values()
        )
        chain = next((one for one in running if is_a(one, nn.Sequential)), op.layer)
        layers = list(leaves_in(chain))  # one that stands there twice may be in its last place
        last = max((at for at, one in enumerate(layers) if one is op.layer), default=len(layers))
        # A finished Sequential counts itself, if it has a forward or hooks of its own.
        parts = (part for _, part in layers_in(chain)) if is_a(chain, nn.Sequential) else ()
        done = (
            one
            for one in parts
            if is_a(one, nn.Sequential)
            and (has_forward_hooks(one) or has_backward_hooks(one) or not is_torchs_own(one))
            and not any(one is other for other in running)
            and any(leaf is other for leaf in leaves_in(one) for other in layers[:last])
        )
        return cls(running, [*layers[:last], *done])

    def gives(self, op: Operation, dtype: torch.dtype) -> bool:
        """Has an earlier layer given its tensor this dtype, out of the user's reach?"""
        parts = (part for layer in self.earlier for _, part in layers_in(layer))
        own = (one for part in parts for one in members(part, REGISTRIES[:2]).values())
        if any(one is not None and one.dtype is dtype and not is_integer(one) for one in own):
            return True
        return bool(self.earlier) and not (_given_alike(op, dtype) or in_backward())

    def only_looks_up(self, tensor: Tensor, dtype: torch.dtype) -> bool:
        """Does it hold rows of a frozen table, as they were looked up?"""
        first, *rest = self.earlier
        is_table = type(first) is nn.Embedding and not (
            first.weight.requires_grad or first.max_norm
        )
        return is_table and all(_only_moves_values(one, tensor, dtype) for one in rest)


def _given_alike(op: Operation, dtype: torch.dtype) -> list[Tensor | None]:
    """What the user's line hands over that may have this dtype."""
    return [one.tensor for one in op.scene.given if one.tensor is None or one.tensor.dtype is dtype]


def too_late(op: Operation, way: Way, tensor: Tensor, dtype: torch.dtype) -> str:
    """What has this tensor in its old dtype, where the fix would give it the new one."""
    hooks = [hook for layer in way.running for hook in users_hooks(layer)]
    hooks += filter(None, map(last_hook_run, op.scene.inside))  # it may have removed itself
    if any(map(_reads_input, hooks)) or any(map(has_hooks_with_keywords, way.running)):
        return "a hook on the layer reads its input, and would not see the cast"
    if any(map(users_hooks, way.earlier)):
        return "a hook on an earlier layer has seen it in the other dtype"
    if tensor.requires_grad and any(map(has_backward_hooks, way.running + way.earlier)):
        return "a backward hook would get its gradient in the other dtype"
    if any(_works_on_its_arguments(frame) for frame in op.scene.inside):
        return "the function of torch's that calls this works with it too"
    if way.gives(op, tensor.dtype):
        return "" if way.only_looks_up(tensor, dtype) else "an earlier layer gives it that dtype"
    alike = _given_alike(op, tensor.dtype)
    around = [one for one in way.running if one is not op.layer]
    if way.earlier and not alike:
        return "a checkpoint is running this layer again, out of sight of the line that called it"
    if is_inside_a_transformer(op, tensor):
        return "it was computed inside the Transformer, where no line of yours could cast it"
    # Each layer of a Transformer would cast a learned mask for itself.
    if not all(is_a(one, _CHAINS if tensor.requires_grad else _WRAPPERS) for one in around):
        return "the layer around this one may use the tensor too"
    if not alike or not around:
        return ""
    if way.earlier and any(one is not None and _is_loose(one) for one in (tensor, *alike)):
        return "cast here, it would get another layout, on which torch rounds otherwise"
    draws = any(type(one) is nn.Dropout and one.training and one.p for one in way.earlier)
    if draws and any(one is None for one in alike):  # a mask is drawn in memory's order
        return "a dropout before this layer may draw another mask for the cast input"
    computing = [one for one in way.earlier if not _only_moves_values(one, tensor, dtype)]
    is_unwritten = not tensor.is_inference() and raw_version(tensor) == 0
    is_alias = is_unwritten and any(_is_alias(one, tensor) for one in alike)
    if not computing or (is_alias and all(map(_only_reshapes, computing))):
        return ""
    return "the layers before this one have already worked in the other dtype"


def is_inside_a_transformer(op: Operation, tensor: Tensor) -> bool:
    """Is this one of its own values, and none of those that it was called with?"""
    entries = (received(f) for f in reversed(op.scene.inside) if f.f_code.co_name == CALL_ENTRY)
    call = next((one for one in entries if is_a(one[0][0], _TRANSFORMERS)), None)
    return call is not None and not any(plain(one) is tensor for one in tensors_in(call))


def _reads_input(hook: Any) -> bool:
    code = getattr(hook, "__code__", None)
    if code is None:
        return True
    at = 1 + inspect.ismethod(hook)
    name = code.co_varnames[at] if at < code.co_argcount else inspect.getargs(code).varargs
    return name is None or is_captured(code, name) or is_read_after(code, 0, name, True)


def _is_loose(tensor: Tensor) -> bool:
    return has_own_memory(tensor) and (has_gaps(tensor) or overlaps_itself(tensor))


def _works_on_its_arguments(frame: FrameType) -> bool:
    """Such as jacrev, an fx graph, or a checkpoint, which would cast the tensor again later."""
    module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_qualname
    hands_on = re.fullmatch(_HANDING_ON, module) or module.split(".")[0] in sys.stdlib_module_names
    # Given options, it has picked its algorithm by the target's dtype.
    has_picked = name == "linear_cross_entropy" and variables(frame).get("options") is not None
    return not hands_on or name.startswith(_REUSING) or has_picked


def _only_reshapes(layer: Any) -> bool:
    """A layer of the user's whose forward names nothing but views and its own settings."""
    code = getattr(type(layer).forward, "__code__", None)
    if code is None or any(step.op.startswith("STORE_") for step in listing(code).steps):
        return False
    settings = {name for name, value in vars(layer).items() if type(value) in (int, tuple, list)}
    return "forward" not in vars(layer) and {*code.co_names} <= _VIEW_WORDS | settings


def _is_alias(one: Tensor | None, tensor: Tensor) -> bool:
    if one is None or not (has_own_memory(one) and has_own_memory(tensor)):
        return one is tensor
    return share_storage(one, tensor) and one.numel() == tensor.numel()


def _only_moves_values(layer: Any, tensor: Tensor, dtype: torch.dtype) -> bool:
    if not (is_a(layer, nn.Module) and is_torchs_own(layer)) or has_forward_hooks(layer):
        return False
    # In place it writes to the user's tensor, where the fix has it write to the cast.
    if vars(layer).get("inplace") or vars(layer).get("value"):  # and integers drop a pad's fraction
        return False
    if vars(layer).get("dilation", 1) != 1:  # a window may hold only the dtype's lowest value
        return False
    if type(layer) is nn.Dropout:  # doubling is exact, far from the ends of a type's range
        is_wide = (tensor.dtype, dtype) == (torch.float64, torch.float32)
        is_wide = is_wide and not ((tensor != 0) & (tensor.abs() < 1e-37)).any()
        return not layer.training or layer.p in (0, 0.5 * is_wide)
    is_derived = tensor.requires_grad or in_forward_ad()
    kinds = _RESHAPERS if is_derived or dtype.is_complex else f"{_RESHAPERS}|{_PICKERS}"
    return bool(re.fullmatch(kinds, type(layer).__name__))
