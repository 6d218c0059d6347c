"""A slip in the very expression that made an operand: a cat, reduction or mask that is misplaced.

Each function gives advice, or nothing. Resizing the layer or the other side would hide these.
"""

import re

import torch

from safetorch._core.operand import Operand
from safetorch._core.operation import Operation
from safetorch._core.tensors import without
from safetorch._rules.upstream import fixed_batch

_REDUCES = r"\b(?:sum|mean|std|var|norm|prod|logsumexp|a?max|a?min|argmax|argmin)"
_BATCHES = (
    "both must cover the same items: if these are batch sizes, take the size from the batch itself"
    " (the last one is often smaller), and check any view(-1, ...) before this line"
)


def _join_dimension(one: Operand, function: str = "cat|concat|concatenate") -> int | None:
    """The dimension along which a call of this function has made it."""
    call = rf"torch\.(?:{function})\(.*[])](?:, (?:dim=|axis=)?(-?\d))?\)"
    found = re.fullmatch(call, one.origin)
    return int(found[1] or 0) % len(one.shape) if found and one.shape else None


def joined_elsewhere(one: Operand, at: int, wanted: int) -> str:
    """For a layer that wants a larger size in one dimension. It ends so that more can follow."""
    if (dim := _join_dimension(one)) is None or dim == at % len(one.shape):
        return ""
    if not 0 < one.shape[at] < wanted or wanted % one.shape[at]:
        return ""
    joins = "batches" if dim == 0 else f"along dimension {dim}"
    parts = "features" if at < 0 else "channels"
    return f"that cat joins {joins}: to join {parts}, pass dim={at}; otherwise "


def stacked(one: Operand, at: int, wanted: int) -> str:
    """The same, if a stack has made a dimension where a cat would have given that size."""
    if (new := _join_dimension(one, "stack")) is None or len(one.shape) < 3:
        return ""
    is_wanted = one.shape[new] * without(one.shape, new)[at] == wanted
    return is_wanted * f"stack adds a dimension: to join, use torch.cat with dim={at}; otherwise "


def unsqueezed_elsewhere(one: Operand, channels: int) -> str:
    """For a layer that wants `channels` in dimension 1. It too ends so that more can follow."""
    found = re.search(r"\.unsqueeze\(([01])\)(\.(?:float|to)\([^()]*\))?$", one.origin)
    if not found or len(one.shape) < 3 or one.shape[at := int(found[1])] != 1:
        return ""
    rest = without(one.shape, at)
    if at == 1 and rest[0] == channels:
        return f"if {rest} is one sample, write unsqueeze(0) in place of unsqueeze(1); otherwise "
    if at == 0 and channels in (1, rest[1]):
        other = 1 if channels == 1 else -1
        return (
            f"if {rest} is a batch, write unsqueeze({other}) in place of unsqueeze(0); otherwise "
        )
    return ""


def dropped_dimension(one: Operand) -> str:
    """The reduction without keepdim that has made it."""
    made = rf".*{_REDUCES}\(([^()]*, )?(dim=|axis=)?-?\d\)(\.values|\[0\])?"
    return one.origin if re.fullmatch(made, one.origin) else ""


def along_the_batch(one: Operand) -> str:
    found = re.search(rf"(?:{_REDUCES}|topk)\((?:[^()]*, )?(?:dim=|axis=)?0\)[^()]*$", one.origin)
    return bool(found) * (
        f"`{one.origin}` works along dimension 0: if that is the batch, pass the dimension that"
        " holds the classes or steps, such as 1"
    )


def _selected_alone(op: Operation, short: Operand, long: Operand) -> str:
    found = re.search(r"\[([\w.]+)\]$", short.origin)
    mask = op.scene.part(found[1] if found else "")
    is_mask = mask.tensor is not None and mask.tensor.dtype is torch.bool
    if not (is_mask and mask.shape == long.shape[:1]):
        return ""
    return f"only one side is selected with {mask:name}: write {long}[{mask}]"


def batches_differ(op: Operation, a: Operand, b: Operand, otherwise: str = _BATCHES) -> str:
    """For two operands of different sizes in dimension 0."""
    short, long = sorted((a, b), key=lambda one: one.shape[:1])
    if not short.shape:
        return otherwise
    few, many = short.shape[0], long.shape[0]
    if fix := fixed_batch(op, many, few) or _selected_alone(op, short, long):
        return fix
    if not few:
        return f"{short:name} is empty: see why no items were loaded, or left by a mask or slice"
    if _join_dimension(long) == 0 and len(long.shape) > 1 and many % few == 0:
        return (
            f"the cat that made {long:name} joins batches: to join features, pass dim=1; if each"
            " part is a batch of its own, cat the other side too"
        )
    slip = along_the_batch(a) or along_the_batch(b)
    return f"{slip}; otherwise {otherwise}" if slip else otherwise
