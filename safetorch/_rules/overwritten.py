"""A tensor written after autograd saved it: restored before backward, or explained after."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

from safetorch import _internals
from safetorch._call import FAILED, Args, Call, Followup, Kwargs
from safetorch._finding import Finding, rule
from safetorch._handlers import is_handled
from safetorch._mode import mode_for
from safetorch._place import Place, user_place
from safetorch._rules import graph, history, journal, state
from safetorch._rules.journal import Write
from safetorch._rules.restore import NAME, REPAIR, SECOND_ORDER, Restoration, finding_for
from safetorch._rules.timeline import Outdated, Timeline, outdated_in
from safetorch._tensors import root_of, share_storage

_ERROR = r"modified by an inplace operation"


def before_backward(args: Args, kwargs: Kwargs) -> Followup | None:
    """The check on the engine's entry: outputs, gradients, retain_graph, create_graph."""
    history.clock.ticks += 1
    frees = not (args[2] or _internals.in_backward())
    number = _internals.next_sequence_number()
    new_step = number != history.clock.backward_at
    if frees:
        history.note_backward(args[0][0], number, not kwargs.get("accumulate_grad"))
    if not journal.restorable:
        return None, _tick
    restoration = Restoration()
    # In any other case torch is left to fail, if it needs the values, and the rules below speak.
    if (
        not args[3]
        and mode_for(NAME) == "repair"
        and not is_handled(sys._getframe(2), RuntimeError)
    ):
        restoration.prepare(args[0])

    def finish(result: Any) -> None:
        _tick(result)
        restoration.close()
        if frees and result is not FAILED:
            journal.end_of_backward(restoration.finished_with(), new_step)

    return None, finish


def _tick(result: Any) -> None:
    history.clock.ticks += 1  # again, for the marks that other threads made meanwhile


def _culprit(call: Call) -> Outdated | None:
    """The saved tensor that torch's error is about."""
    if not _internals.SEES_SAVED_TENSORS:
        return None
    versions = _internals.saved_versions(call.message)
    nodes = graph.walk(graph.roots_of(call.args[0]))
    found = [item for node in nodes for item in outdated_in(node)]
    same = [item for item in found if item.versions() == versions]
    return max(same, key=lambda item: item.node._sequence_nr(), default=None)  # it ran first


def _first_write(item: Outdated | None, size: list[int], version: int) -> Write | None:
    if item is None:  # all there is to go by is the shape and version in torch's message
        every = (w for j in list(journal.journals.values()) for w in (*j.recent, *j.undoable))
        writes = [w for w in every if w.before == version]
        return max(writes, key=lambda w: (list(w.shape) == size, w.sequence_number), default=None)
    known = journal.journal_of(item.tensor)
    writes = [*known.recent, *known.undoable] if known else []
    exact = [write for write in writes if write.before == version]
    later = [write for write in writes if write.before > version]
    return exact[-1] if exact else later[0] if later else None


@rule("stepped-parameter", _ERROR)
def stepped(call: Call) -> Finding | None:
    versions = _internals.saved_versions(call.message)
    if versions is None:
        return None
    size, now, then = versions
    item = _culprit(call)
    write = _first_write(item, size, then)
    if write is not None and write.before == then and (item or list(write.shape) == size):
        return _stepped_at(write.place, call) if write.lost == journal.PARAMETER else None
    place = _step_that_changed(item, size, now)
    return _stepped_at(place, call) if place else None


def _step_that_changed(item: Outdated | None, size: list[int], version: int) -> Place | None:
    def is_it(weight: Tensor) -> bool:
        if item is None:  # a layer may have saved it transposed
            return weight._version == version and sorted(weight.shape) == sorted(size)
        return _internals.has_own_memory(weight) and share_storage(weight, item.tensor)

    steps: list[tuple[Any, Place]] = [
        (reference(), place) for reference, place in reversed(list(history.steps.values()))
    ]
    for optimizer, place in steps:
        if optimizer and any(is_it(w) for group in optimizer.param_groups for w in group["params"]):
            return place
    if item is not None and not journal.is_parameter(root_of(item.tensor)):
        return None
    return next((place for optimizer, place in steps if optimizer is None), None)


def _stepped_at(place: Place, call: Call) -> Finding:
    notes = [
        f"the backward that needed the old values is at {user_place(call.caller).with_source()}"
    ]
    notes += state.refusals(graph.walk(graph.roots_of(call.args[0])))
    return Finding(
        "this line changed a parameter between a forward pass and its backward",
        "run every backward before this step, or run the forward pass again after it; if the graph"
        " is an earlier batch's, detach the state that carries it and drop retain_graph=True",
        notes,
        place=place,
    )


@rule(NAME, _ERROR)
def not_restored(call: Call) -> Finding | None:
    versions = _internals.saved_versions(call.message)
    item = _culprit(call)
    write = _first_write(item, versions[0], versions[2]) if versions else None
    if write is None:
        is_weight = item is not None and journal.is_parameter(root_of(item.tensor))
        return Finding(
            f"a {'parameter' if is_weight else 'tensor'} that autograd had saved was overwritten"
            " where safetorch cannot see",
            "look for out=, a foreach, fused or compiled function, or a write made before patch();"
            " move it after backward, or clone() the tensor before it",
            [f"{item.saver} had saved it"] if item else [],
        )
    finding = finding_for(item, write)
    notes = [*finding.notes, f"the backward is at {user_place(call.caller).with_source()}"]
    if call.args[3]:
        notes.append(SECOND_ORDER)
    elif obstacle := _obstacle(item, write):
        notes.append(f"not repaired: {obstacle}")
        if obstacle == journal.UNTRACKED:
            fix = "write to a copy, as in x.detach().clone(), or do the write after backward()"
            finding = finding._replace(fix=fix)
    elif mode_for(NAME) == "strict":
        finding = finding._replace(repair=REPAIR)
    return finding._replace(notes=notes)


def _obstacle(item: Outdated | None, write: Write) -> str:
    """Why the old values cannot be restored, if they cannot."""
    known = journal.journal_of(item.tensor) if item else None
    if item is None or known is None:
        return write.lost or "the saved tensor is out of reach, as inside a checkpoint"
    if Timeline(known, item.tensor).position(item) is not None:
        return ""
    since = [w.lost for w in known.recent if w.sequence_number > item.node._sequence_nr()]
    if write.lost or since:
        return write.lost or since[-1]
    if write.outside_graph not in (None, item.root):
        return journal.UNTRACKED
    if journal.numpy_shares(item.tensor.untyped_storage()):
        return journal.SHARED
    if any(other.reshaped is not None for other in known.undoable):
        return "its shape was also changed in place, as with t_()"
    return "it was also written where safetorch cannot see, as with out="
