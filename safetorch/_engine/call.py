"""A guarded call: making it again, and whether that would repeat a side effect."""

import re
from collections.abc import Callable, Sequence
from traceback import walk_tb
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from safetorch._compat.autograd import has_users_pack_hook
from safetorch._compat.layers import (
    has_replaced_projections,
    has_stateful_parametrization,
    overrides_a_step,
    runs_own_code,
)
from safetorch._compat.tracing import has_dispatch_mode
from safetorch._core.finding import Change
from safetorch._core.operation import Operation
from safetorch._core.place import USER, caller, owners
from safetorch._core.row import Args, Kwargs, Row, Trait
from safetorch._core.switch import Switch
from safetorch._core.tensors import PLAIN, in_autocast, plain, tensors_in
from safetorch._source.expressions import act_at
from safetorch._source.scene import Scene
from safetorch._source.values import torch_name


class Guard(NamedTuple):
    row: Row
    original: Callable[..., Any]
    run: Callable[..., Any]
    switch: Switch


guards_by_code: dict[int, Guard] = {}


class Call:
    def __init__(self, guard: Guard, args: Args, kwargs: Kwargs, error: Exception | None) -> None:
        self.guard, self.args, self.kwargs = guard, args, kwargs
        self.caller = caller()
        scene = Scene.around(self.caller, args, kwargs)
        self.operation = Operation(guard.row, guard.row.bind(args, kwargs), scene, error)

    def rerun(self, changes: Sequence[Change]) -> Any:
        """Call again with converted copies of some arguments. The caller's stay as they are."""
        # One conversion per object, because attention takes another path when query is key.
        unique = {id(change.old): change for change in changes}
        given = {
            id(plain(t)): t for t in tensors_in((self.args, self.kwargs)) if type(t) not in PLAIN
        }
        olds = [(given.get(key, change.old), change) for key, change in unique.items()]
        new = {id(old): change.convert(old) for old, change in olds}
        args, kwargs = list(self.args), dict(self.kwargs)
        roles = self.guard.row.roles(self.args, self.kwargs)
        for role in {change.parameter for change in changes}:
            holder: Any = kwargs if isinstance(roles[role], str) else args
            holder[roles[role]] = _substitute(holder[roles[role]], new)
        # Through the guard, for a second fault; but the same call is tried only once more.
        return (self.guard.run if changes else self.guard.original)(*args, **kwargs)


def _substitute(value: Any, new: dict[int, Any]) -> Any:
    if id(value) in new:
        return new[id(value)]
    if isinstance(value, PackedSequence):
        return value._replace(data=_substitute(value.data, new))
    if isinstance(value, (list, tuple)):
        items = [new.get(id(item), item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _has_run_users_code(error: BaseException) -> bool:
    """Has a mode or a wrapper of the user's passed the call on? One that only refuses has not."""
    frames = (frame for frame, _ in walk_tb(error.__traceback__))
    users = [frame for frame in frames if owners[frame.f_code.co_filename] is USER]
    return any(act_at(frame.f_code, frame.f_lasti) for frame in users[-1:])


def obstacle(op: Operation, error: BaseException) -> str:
    """Why this call cannot be made again, if it cannot."""
    layer, indices = op.get("self"), op.tensor("input")
    if op.has(Trait.NO_RETRY) or _dropout_may_have_run(op):
        return "part of the layer has already run"
    # What has returned before the failure, as attention's projections have, is in no traceback.
    is_wrapped = isinstance(layer, nn.MultiheadAttention) and (
        has_replaced_projections() or not torch_name(nn.functional.linear)
    )
    if has_users_pack_hook() or has_dispatch_mode() or is_wrapped or _has_run_users_code(error):
        return "a hook, mode or wrapper of yours has run for it, and would run again"
    if isinstance(layer, nn.Module) and any(
        has_stateful_parametrization(part) or overrides_a_step(part) or runs_own_code(part)
        for part in layer.modules()
    ):
        return "the layer computes its weights, and a retry could repeat a random draw or an update"
    # aten/src/ATen/native/cuda/Normalization.cu updates them before it looks at the weight's dtype.
    statistics = op.tensor("running_mean")
    updates = (
        statistics is not None
        and not statistics.is_cpu
        and op.get("training", op.get("use_input_stats"))
    )
    if updates and not re.search("cudnn_batch_norm|same device", op.message):
        return "the running statistics may have been updated already, and a retry would do so again"
    is_valid = indices is not None and indices.dtype in (torch.int64, torch.int32)
    if op.get("max_norm") is not None and is_valid:
        return "max_norm may have rescaled the table already, and a retry would do so again"
    return ""


def _dropout_may_have_run(op: Operation) -> bool:
    """An LSTM reads c last. Over one time step, it can get as far as its second layer."""
    layer, sequence = op.get("self"), op.get("input")
    if not (isinstance(layer, nn.LSTM) and layer.training and layer.dropout and op.get("hx")):
        return False
    data, h, *_ = (tensor for _, tensor in op.tensors("input", "hx"))
    is_legal = in_autocast(data) or data.dtype == h.dtype == next(layer.parameters()).dtype
    if not is_legal or "type" not in op.message:
        return False
    if not isinstance(sequence, Tensor):
        return len(sequence.batch_sizes) == 1
    return sequence.size(1 if layer.batch_first and sequence.dim() == 3 else 0) == 1
