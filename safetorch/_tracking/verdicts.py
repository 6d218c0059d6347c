"""Whether the fix for a writing line would change one run of it. `runs` keeps the verdicts."""

from types import FrameType
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, is_inference_mode_enabled

from safetorch._compat import memory
from safetorch._compat.autograd import in_forward_ad
from safetorch._compat.memory import address
from safetorch._compat.tracing import is_tracing
from safetorch._core.modes import mode_for, scopes
from safetorch._core.place import caller, outwards
from safetorch._core.row import Args, Kwargs
from safetorch._core.tensors import PLAIN, has_gaps, tensors_in
from safetorch._source.liveness import RESHAPING, augmented_before
from safetorch._source.sight import is_in_sight
from safetorch._source.telltales import assigns_a_gradient, reaches_a_base, watches_a_gradient
from safetorch._tracking.effects import (
    assigns_itself,
    meaning_out_of_place,
    would_leave_the_graph,
    written_part,
)
from safetorch._tracking.holders import (
    account_for,
    assignable,
    holding_calls,
    is_written_through_a_copy,
)
from safetorch._tracking.journal import (
    PROMOTES,
    RESTORES,
    STORAGE_KEPT,
    UNSUPPORTED,
    Write,
    is_lent_out,
    is_parameter,
)
from safetorch._tracking.runs import CROWDED, DONE, Line, Parting, recall, remember
from safetorch._tracking.sweep import Sweep

_OTHER_MEANINGS = {
    PROMOTES: "the result would have a wider dtype out of place",
    UNSUPPORTED: "with a sparse operand, the result may be sparse out of place",
}


def judge(name: str, args: Args, kwargs: Kwargs, counts: Any, guard: FrameType) -> bool:
    """For a write whose old values are not kept: would the fix change it, after a repair?"""
    objection = recall(counts, guard)
    if objection is DONE or is_tracing():
        return False
    # A run inside off() is never stopped, but it counts for the repairs outside.
    if is_off := mode_for("overwritten") == "off":
        counts = "off", counts
        if not scopes.get() or (objection := recall(counts, guard)) is DONE:
            return False
    target, last = args[0] if args else next(tensors_in(kwargs)), caller()
    line = Line(last)
    if objection is None:
        if target.is_meta:  # it has no values, and says nothing of a real run with these counts
            return line.note("") and not is_off
        objection, is_settled = "", True
        if RESTORES and line.is_open():
            with memory.undispatched():
                objection, is_settled, last = _verdict(line, name, target, args, kwargs)
        objection = objection or ("" if is_settled else line.spend_doubt())
        # Noting it once is enough, unless the same situation may bring another layer.
        is_done = not (line.layer and (objection or line.is_statement))
        if (objection or is_settled) and not line.is_repaired():
            remember(counts, guard, last, DONE if is_done else objection)
            line.note_sampled()
    return line.note(objection) and not is_off


def note_kept(write: Write) -> bool:
    """The same for a write whose holders have been counted. Backward accounts for the graph's."""
    account = write.account
    parted = write.line.note_parting(Parting.NEEDED if account.has_neighbour else write.parting)
    if not account.searched:
        write.line.note_parting(Parting.NEEDED)
    write.line.note_unsearched(not account.searched)
    is_crowded = write.outside_graph is not None and not account.searched
    objection = _seen_by(account.reader) or parted or CROWDED * is_crowded
    return write.line.note(objection or ("" if account.is_saved else write.line.spend_doubt()))


def parting_of(target: Tensor, replaced: Tensor | None = None) -> Parting:
    """`replaced` is what `assignable` gives, if the caller has it."""
    root, whole = memory.root_of(target), target.untyped_storage().nbytes()
    if root is target and root.nbytes == whole and not has_gaps(root):
        return Parting.NOTHING
    replaced = assignable(caller(), target)[1] if replaced is None else replaced
    is_part = replaced.nbytes < whole  # as a slice is, and its detach()
    # The write may join a view to a graph, and a base's hooks outlast a write as a view's do not.
    is_view = replaced is not root and is_grad_enabled()
    if (
        has_gaps(replaced)
        or (is_part and is_in_sight(outwards(caller()), reaches_a_base))
        or (is_view and is_in_sight(outwards(caller()), watches_a_gradient))
    ):
        return Parting.NEEDED
    return Parting.BASE if is_part or is_view else Parting.NOTHING


def _seen_by(reader: str) -> str:
    return reader and f"the write is also seen by {reader}"


def _objection_in_itself(name: str, target: Tensor, operands: Args) -> str:
    """How the fix would change this run, whoever else holds the tensor."""
    root = memory.root_of(target)
    if would_leave_the_graph(root):
        return "it writes under no_grad, where a new tensor would leave the graph"
    if is_inference_mode_enabled() and not target.is_inference():
        return "it writes under inference_mode, where a new tensor could not be trained"
    if in_forward_ad():
        return "it may write to a forward-mode tangent too"
    if meaning := meaning_out_of_place(name, target, operands):
        return _OTHER_MEANINGS.get(meaning, meaning)
    if is_parameter(root) or is_lent_out(target.untyped_storage()):
        return "it writes to a parameter, or to memory that is shared with NumPy"
    if memory.is_storage_kept(target):
        return STORAGE_KEPT
    if is_written_through_a_copy(caller(), target):
        return "it writes to a copy that the line has just made, which the fix might keep or skip"
    sees_base = root is not target and is_in_sight(outwards(caller()), reaches_a_base)
    if sees_base and assignable(caller(), target)[1] is not root:
        return "it writes to a view, whose base the code may reach"
    return ""


def _verdict(
    line: Line, name: str, target: Tensor, args: Args, kwargs: Kwargs
) -> tuple[str, bool, FrameType]:
    """An objection; whether counts and callers leave room for none; the last caller to matter."""
    last, is_settled = holding_calls(target)
    root, operands = memory.root_of(target), (*args, *kwargs.values())[1:]
    if type(target) not in PLAIN or not all(map(memory.has_own_memory, (target, root))):
        return "it writes to a kind of tensor whose holders cannot be counted", True, last
    is_tail = name == "__setitem__" and augmented_before(caller().f_code, caller().f_lasti)
    if is_tail and assigns_itself(target, args[1], args[2]):
        return "", True, last
    if objection := _objection_in_itself(name, target, operands):
        return objection, True, last
    region, _ = written_part(name, target, args, kwargs)
    account = account_for(target, region, operands, Sweep(), name in RESHAPING, names_holder=False)
    is_held = account.unfound > 0 or account.uses > account.unnamed
    is_held &= mode_for("overwritten") != "off"  # then torch's own check speaks for its graphs
    held = "something of torch's, such as a graph or a tensor whose .grad it is" * is_held
    is_alone = not account.unnamed and account.named <= {address(target), address(root)}
    is_alone &= memory.storage_holders(target) == 1 + (root is not target)  # as .detach() is not
    # A hook on a view's node moves no count.
    is_settled &= root is target or not (root.requires_grad and is_grad_enabled())
    # Nor does a .grad, on a tensor that is no leaf.
    is_settled &= root.is_leaf or not is_in_sight(outwards(caller()), assigns_a_gradient)
    # A wider operand is harmless only while it is a single number.
    is_settled &= all(
        type(t) in PLAIN and (t.dim() or torch.promote_types(t.dtype, target.dtype) is target.dtype)
        for t in tensors_in(operands)
    )
    parting = Parting.NEEDED if account.has_neighbour else parting_of(target)
    is_settled &= not (parting and line.layer)  # the same situation may bring another layer
    parted = line.note_parting(parting)
    return _seen_by(account.reader or held) or parted, is_settled and is_alone, last
