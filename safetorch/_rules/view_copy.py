"""A view that the memory's layout forbids."""

from typing import Any

import torch
from torch import Tensor

from safetorch._compat.autograd import in_forward_ad
from safetorch._compat.memory import as_reshaped, has_own_memory, unobserved
from safetorch._compat.tracing import is_capturing
from safetorch._core.finding import Change, Finding, Repair
from safetorch._core.operation import Operation
from safetorch._core.place import USER, owners
from safetorch._core.row import Args, Followup, Kwargs, rule
from safetorch._core.tensors import PLAIN, Proxy, shape
from safetorch._source.sight import is_in_sight
from safetorch._source.telltales import tests_exact_type
from safetorch._source.values import is_a
from safetorch._tracking import copies, marks, meetings


@rule("view-copy", r"view size is not compatible|must be 1 to view|with stride 1|divisible by")
def forbidden_view(op: Operation) -> Finding | None:
    source = op.get("input")
    name = op.title
    if not isinstance(source, Tensor) or source.is_contiguous() and not source.storage_offset():
        return None
    by_shape = "view size" in op.message and "size" not in op.arguments  # reshape says shape=
    what = f"{name} cannot reinterpret {op.data:name}, because its memory is not laid out in order"
    notes = [f"its shape is {shape(source)} and its strides are {source.stride()}"]
    fix = "call .contiguous() on it first"
    if source.is_contiguous():  # by torch's account, which ignores offsets and sizes of 1
        fix = "clone(memory_format=torch.contiguous_format) it first"
    if by_shape:
        fix = f"write .{name.replace('view', 'reshape')}(...), or {fix}"
    if op.scene.inside and not op.data.text:
        fix = (
            f"this view is in torch's {op.scene.inside[0].f_code.co_qualname}: make what that works"
            " on .contiguous(); for weights, do without channels_last, which may round otherwise"
        )
    watchable = type(source) in PLAIN and has_own_memory(source) and not in_forward_ad()
    if not watchable or is_capturing(source):
        return Finding(what, fix, notes)
    own = [one for one in op.scene.frames if owners[one.f_code.co_filename] is USER]
    if is_in_sight(own, tests_exact_type):
        why = "not repaired: the code tests a tensor's exact type, and a watched copy is a subclass"
        return Finding(what, fix, [*notes, why])
    place, made, parents = op.scene.place, [], []

    def copy(old: Tensor) -> Tensor:
        made.append(old.clone(memory_format=torch.contiguous_format))
        if type(old) is copies.WatchedCopy:  # a function's guard is outside __torch_function__
            parents.append(old.source_link)
        return made[0]

    def watched(result: Tensor) -> Any:
        with unobserved():
            result = as_reshaped(made[0], result.shape) if by_shape else result
            copies.hand_on_plain_gradients()
            link = copies.Link(source, made[0], place, next(iter(parents), None))
            return copies.watch(result, link)

    change = Change("input", source, copy, "")
    edit = "reshape" if by_shape else ""
    repair = Repair("viewed a contiguous copy", [change], watched, edit, is_more_than_changes=True)
    return Finding(what, fix, notes, repair)


_NO_MEMORY = r"set_data.*incompatible tensor type|Cannot access data pointer|is not allocated yet"


@rule("view-copy", _NO_MEMORY)
def handed_on(op: Operation) -> Finding | None:
    """torch itself refuses to take the memory of a watched copy."""
    given = op.scene.given
    if not any(is_a(one.value, Proxy) or (one.is_unknown and ".view" in one.text) for one in given):
        return None
    return copies.needs_sharing("its memory was to be handed on, where a write could not be seen")


@rule("view-copy", None)
def gradients_meet(op: Operation) -> Finding | None:
    place = meetings.reordered(op.get("outputs"))
    return place and Finding(
        "this view had to be a copy, which custom Functions and other operations both use",
        "write .reshape(...), or call .contiguous() first",
        ["not repaired: its gradients would be summed in another order, and round otherwise"],
        place=place,
    )


@rule("view-copy", None)
def flag_cleared(op: Operation) -> Finding | None:
    copy = op.tensor("obj")
    if copy is None or not (copy.is_leaf and copy.requires_grad) or op.get("requires_grad"):
        return None
    return copies.needs_sharing("asarray may clear its requires_grad, where that cannot be seen")


def check_converted(args: Args, kwargs: Kwargs) -> Followup | None:
    """asarray() sets requires_grad from C++, on the very tensor that it is given."""
    given = args[0] if args else kwargs["obj"]
    if kwargs.get("requires_grad") and is_a(given, Tensor):
        marks.note_wanted((given,), {})
    return (flag_cleared, None) if type(given) is copies.WatchedCopy else None
