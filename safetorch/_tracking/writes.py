"""The check before each in-place write, which keeps the old values where they may be needed.

That is when a graph may hold the tensor and nothing else would see the write (`holders`), and
only for the part written.
"""

import math
from functools import partial
from sys import _getframe, getrefcount
from typing import Any
from weakref import getweakrefcount

import torch
from torch import Tensor, is_grad_enabled, is_inference_mode_enabled

from safetorch._compat import memory
from safetorch._compat.autograd import in_forward_ad, next_sequence_number
from safetorch._compat.memory import COUNTS_HOLDERS, address, storage_use_count, use_count
from safetorch._compat.tracing import is_capturing, is_tracing
from safetorch._core.failures import is_device_error
from safetorch._core.modes import mode_for
from safetorch._core.place import caller
from safetorch._core.row import FAILED, Args, Check, Followup, Kwargs, Rule
from safetorch._core.tensors import (
    PLAIN,
    Geometry,
    bits,
    bytes_needed,
    has_default_strides,
    is_expanded,
    tensors_in,
)
from safetorch._source.liveness import REPLACING, RESHAPING
from safetorch._tracking import hidden
from safetorch._tracking.effects import (
    assigns_itself,
    meaning_out_of_place,
    would_leave_the_graph,
    written_part,
)
from safetorch._tracking.history import OPTIMIZERS, clock
from safetorch._tracking.holders import account_for, assignable
from safetorch._tracking.journal import (
    HALF_DONE,
    HOOKED,
    OTHER_READER,
    OVER_BUDGET,
    PARAMETER,
    RESTORES,
    ROUNDS,
    SHARED,
    STORAGE_KEPT,
    UNSAVED,
    UNSEEN,
    UNSUPPORTED,
    UNTRACKED,
    Journal,
    Write,
    is_lent_out,
    is_parameter,
    journal_for,
    journal_of,
    journals,
    restorable,
    tally,
)
from safetorch._tracking.runs import Line, Parting
from safetorch._tracking.verdicts import judge, note_kept, parting_of

BUDGET = 2**30  # bytes of old values, for the whole process
SMALL_BUDGET = 2**26  # masks, indices and inputs are kept only while the total is below this
_ENTRY_BYTES = 1024  # charged for each write, so that many tiny ones are bounded too
_UNJUDGED = "what else would see the write could not be worked out"
_BY_RESULT = ("elu_", "celu_", "selu_")  # out of place, their gradient comes from the input


def watcher(name: str, objection: Rule) -> Check:
    """The check for the in-place operation of this name."""

    refusal = objection, None

    # Every in-place call pays for the first few lines.
    def check(args: Args, kwargs: Kwargs) -> Followup | None:
        target = args[0] if args else next(tensors_in(kwargs))
        try:
            storage: Any = target.untyped_storage() if type(target) in PLAIN else None
        except RuntimeError:  # sparse, batched and the like have none
            storage = None
        if storage is None:
            is_tensor = isinstance(target, Tensor)
            return refusal if is_tensor and judge(name, args, kwargs, name, _getframe(1)) else None
        key, sharing = address(storage), storage.resizable() and getrefcount(storage)  # or NumPy's
        del storage  # whose other holders are counted
        operands = (*args, *kwargs.values())[1:] if kwargs else args[1:]
        holders = 0  # if anything else may hold the tensor itself
        if COUNTS_HOLDERS and use_count(target) == 1:
            for operand in operands:  # in `y *= y` the operation itself saves what it overwrites
                if operand is target:
                    break
            else:
                holders = storage_use_count(key) - 1  # less the storage's Python object
        base = write = None
        try:
            if holders != 1:
                base = memory.base_of(target)  # which Python holds, and the view
                is_alone = base is not None and holders == 2 == use_count(base)
                write = (
                    None if is_alone or _adds_nothing(key) else _record(name, target, args, kwargs)
                )
            if write is not None and write.is_accounted_for:
                refuses = note_kept(write)
            else:
                # All that a verdict depends on, other than the callers.
                first: Any = operands[0] if operands else None
                counts = (
                    name,
                    getrefcount(target),
                    base is None or (getrefcount(base), use_count(base), _view_facts(target)),
                    holders if holders < 4 else 4,
                    target.requires_grad,
                    is_grad_enabled() or (is_inference_mode_enabled(), target.is_inference()),
                    in_forward_ad(),
                    name == "__setitem__" and assigns_itself(target, args[1], args[2]),
                    target.dtype,
                    not _is_marked(target) and sharing,
                    (first.dtype, first.layout) if type(first) in PLAIN else type(first),
                    len(operands) > 1 and (*[t.dtype for t in operands if type(t) in PLAIN],),
                )
                refuses = judge(name, args, kwargs, counts, _getframe(1))
        except (IndexError, TypeError, ValueError):  # torch refuses such arguments too
            raise
        except Exception as ours:  # a run that cannot be judged must not pass for a harmless one
            if not is_device_error(ours) and Line(caller()).note(_UNJUDGED):
                return refusal
            raise
        if base is None and write is None:
            return refusal if refuses else None
        note_write = None if write is None else partial(_commit, journals[key], write, target)
        if base is None or not (COUNTS_HOLDERS and is_grad_enabled()):
            return objection if refuses else None, note_write
        note_saved = hidden.watch(target, operands)

        def finish(result: Any) -> None:
            if note_write is not None:
                note_write(result)
            note_saved(result)

        return objection if refuses else None, finish

    return check


def _view_facts(view: Tensor) -> tuple[object, ...]:
    """Not its node: a long chain of nodes that Python has seen is freed by recursion."""
    return view.is_nested or view.stride(), _is_marked(memory.base_of(view)), memory.has_hooks(view)


def _is_marked(tensor: Tensor) -> bool:
    """Has it anything that a new tensor would lack?"""
    has_grad = tensor.retains_grad if tensor.requires_grad else memory.has_gradient_state(tensor)
    return bool(has_grad or tensor.__dict__ or getweakrefcount(tensor))


def watch_hook(args: Args, kwargs: Kwargs) -> None:
    """Views of one base share their later history, where the hand fix's clone() parts them."""
    tensor = args[0]
    if type(tensor) not in PLAIN or not memory.has_own_memory(tensor):
        return
    if memory.base_of(tensor) is not None:  # its hook outlives it, and a write would bypass that
        journal_for(tensor.untyped_storage()).has_hooked_view = True
    if restorable and (journal := journal_of(tensor)) is not None:
        has_views = any(len(write.account.named) > 1 for write in journal.undoable)
        if has_views or memory.base_of(tensor) is not None:
            journal.drop_values(why=HOOKED)


def _adds_nothing(key: int) -> bool:
    """With no graph built since the last write, whatever this one spoils was spoiled by that."""
    journal = journals.get(key)
    if journal is not None and journal.lost_at == next_sequence_number() and not journal.undoable:
        return True
    # Steps are noted whole, by `history`.
    return not is_grad_enabled() and caller().f_globals.get("__package__") == OPTIMIZERS


def _reason_not_to_keep(name: str, target: Any, root: Any) -> str:
    if is_parameter(root):
        return PARAMETER
    if would_leave_the_graph(root):
        return UNTRACKED
    if not root.requires_grad:
        # Worth a copy only if a graph has been built lately and may hold this very tensor.
        views = 0 if root is target else 1
        held = not COUNTS_HOLDERS or use_count(root) > 1 + views or use_count(target) > 1
        if not (held and is_grad_enabled() and next_sequence_number() != clock.backward_at):
            return UNTRACKED
    if is_lent_out(target.untyped_storage()):
        return SHARED
    if memory.is_storage_kept(target):
        return STORAGE_KEPT
    if name in _BY_RESULT:
        return ROUNDS
    if not RESTORES or name in REPLACING:
        return UNSUPPORTED
    if is_expanded(target) or target.is_conj() or target.is_neg() or in_forward_ad():
        return UNSUPPORTED
    if is_capturing(target) or bytes_needed(target) > target.untyped_storage().nbytes():
        return UNSUPPORTED
    return ""


def _record(name: str, target: Tensor, args: Args, kwargs: Kwargs) -> Write | None:
    if target.is_inference() or not all(
        map(memory.has_own_memory, (target, memory.root_of(target)))
    ):
        return None
    if mode_for("overwritten") == "off" or is_tracing():
        return None
    if name == "__setitem__" and assigns_itself(target, args[1], args[2]):
        name = "nothing"
    write = Write(name, target, caller())
    root, journal = memory.root_of(target), journal_for(target.untyped_storage())
    write.lost = _reason_not_to_keep(name, target, root) or HOOKED * journal.has_hooked_view
    write.lost = write.lost or meaning_out_of_place(name, target, (args[1:], kwargs))
    if not write.lost:
        write.outside_graph = None if root.requires_grad else address(root)
        with memory.undispatched():
            try:
                _keep(journal, write, target, args, kwargs)
            except torch.cuda.OutOfMemoryError:
                write.lost = OVER_BUDGET
            except IndexError:  # torch may write some elements before it meets that index
                write.lost = HALF_DONE
    if write.lost == UNSAVED:  # `note_kept` judges this run too
        write.parting = parting_of(target)
    elif write.lost not in (PARAMETER, UNTRACKED):
        write.through, replaced = assignable(caller(), target)
        is_turned = target is not root and not target.is_contiguous()
        write.is_to_a_part = target.numel() < root.numel() or is_turned
        write.parting = parting_of(target, replaced)
        write.is_entangled = write.parting is Parting.NEEDED
        # Through a write to a view, gradients meet in the base, in its layout and another order.
        write.rounds_otherwise = target.is_complex() or replaced is not root
        # A new tensor may get another stride in a dimension of size 1, and so another format.
        if not write.lost and 1 in target.shape:
            write.is_entangled |= not all(map(has_default_strides, tensors_in((args, kwargs))))
    return write


def _room_on(tensor: Tensor) -> float:
    """Old values must not be what fills a GPU. They get a quarter of what its peak left free."""
    if not tensor.is_cuda:
        return math.inf
    free, _ = torch.cuda.mem_get_info(tensor.device)
    available = free + torch.cuda.memory_reserved(tensor.device)
    return (available - torch.cuda.max_memory_allocated(tensor.device)) / 4


def _keep(journal: Journal, write: Write, target: Tensor, args: Args, kwargs: Kwargs) -> None:
    write.region, write.cost, storage = Geometry.of(target), _ENTRY_BYTES, target.untyped_storage()
    if journal.undoable and journal.undoable[-1].after != write.before:
        journal.drop_values(why=UNSEEN)
    write.counter = memory.counter_of(target)
    if write.name == "nothing":
        return
    write.region, write.index = written_part(write.name, target, args, kwargs)
    if reshapes := write.name in RESHAPING:
        write.reshaped = address(target)
    operands = (*args, *kwargs.values())[1:]
    is_closed = not write.line.is_open() or write.line.is_doubted()
    write.account = account_for(
        target, write.region, operands, journal.sweep, reshapes, only_if_saved=is_closed
    )
    write.is_accounted_for = True
    if write.account.reader or not write.account.is_saved:
        write.lost = OTHER_READER if write.account.is_saved else UNSAVED
        return
    write.layouts = {address(one): Geometry.of(one) for one in (target, memory.root_of(target))}
    part = write.part_of(storage)
    is_whole = write.index is None and part.nbytes == storage.nbytes() == bytes_needed(part)
    write.covers_storage = is_whole and write.reshaped is None and not is_expanded(part)
    shadow = 0 if write.covers_storage or journal.shadow is not None else storage.nbytes()
    write.cost += 0 if write.reshaped else part.nbytes
    budget = BUDGET if write.outside_graph is None else SMALL_BUDGET
    if tally.kept_bytes + write.cost + shadow > min(budget, _room_on(target)):
        write.lost = OVER_BUDGET
        return
    if write.reshaped is None:
        write.old = part.clone() if write.index is None else part
        write.covers_storage &= write.old.stride() == part.stride()
    if journal.shadow is None and not write.covers_storage:
        with tally.lock:
            journal.shadow = storage.clone()
            tally.kept_bytes += storage.nbytes()
    elif journal.shadow is not None and write.old is not None:
        differs = bits(write.old) != bits(write.part_of(journal.shadow))
        journal.drift = differs.any() | journal.drift


def _may_have_begun(write: Write, target: Tensor) -> bool:
    """A write that fails half way has changed values, and no version."""
    if write.old is None:
        return bool(write.lost)
    with memory.undispatched():
        return not torch.equal(bits(write.old), bits(write.part_of(target.untyped_storage())))


def _commit(journal: Journal, write: Write, target: Tensor, result: Any) -> None:
    write.after = memory.raw_version(target)
    with tally.lock:
        last = journal.undoable[-1] if journal.undoable else None
        is_half_done = result is FAILED and _may_have_begun(write, target)
        write.lost = write.lost or HALF_DONE * is_half_done
        if write.after == write.before and not is_half_done:
            journal.drop_values(0)  # nothing was written, and a new shadow goes again
        elif write.lost:
            journal.drop_values(why=write.lost)
            journal.recent.append(write)
            journal.lost_at = write.sequence_number
        # Under a __torch_function__ mode, one write passes its guard twice.
        elif last is None or (last.before, last.after) != (write.before, write.after):
            journal.undoable.append(write)
            tally.kept_bytes += write.cost
            restorable.add(journal)
            if journal.shadow is not None and write.old is not None:
                with memory.undispatched():
                    write.put(journal.shadow, write.part_of(target.untyped_storage()))
