"""A tensor written after autograd saved it: restored before backward, or explained after."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from safetorch import _internals
from safetorch._call import Args, Call, Followup, Kwargs
from safetorch._errors import SafeTorchError
from safetorch._finding import Finding, Repair, as_explanation, rule
from safetorch._handlers import is_handled
from safetorch._mode import mode_for
from safetorch._place import Place, user_place
from safetorch._report import EXPLAINED, RAISED, REPAIRED, record
from safetorch._rules import graph, history, journal, state
from safetorch._rules.journal import Journal, Write
from safetorch._rules.restore import Outdated, Timeline, outdated_in, restore
from safetorch._switch import PATCH

NAME = "overwritten"
_ERROR = r"modified by an inplace operation"
_WHAT = "this line overwrote a tensor that autograd had saved for the backward pass"
_FIX = "write it out of place (y = y + x, inplace=False), or put y = y.clone() before the write"
_SECOND_ORDER = "not repaired: with create_graph=True, the second derivatives would be wrong"
_UNSEEN = "it was also written where safetorch cannot see, as with out="
_REPAIR = Repair("gave backward the values from before the write", edit="unshare")


def before_backward(args: Args, kwargs: Kwargs) -> Followup | None:
    """The check on the engine's entry: outputs, gradients, retain_graph, create_graph."""
    history.clock.ticks += 1
    used: list[Journal] = []
    # In any other case torch is left to fail, if it needs the values, and the rules below speak.
    may_repair = journal.restorable and not args[3] and mode_for(NAME) == "repair"
    if may_repair and not is_handled(sys._getframe(2), RuntimeError):
        used = _hook_old_values(args[0])
    if args[2] or _internals.in_backward():
        return None, _tick
    new_step = _internals.next_sequence_number() != history.clock.backward_at
    history.note_backward(args[0][0])

    def finish(result: Any) -> None:
        _tick(result)
        journal.end_of_backward(used, new_step)

    return None, finish if journal.restorable else _tick


def _tick(result: Any) -> None:
    history.clock.ticks += 1  # again, for the marks that other threads made meanwhile


def _hook_old_values(outputs: Any) -> list[Journal]:
    used, announced = [], set[Place]()
    with _internals.undispatched():
        for item, write, values in restore(graph.roots_of(outputs), set(journal.restorable)):
            if hasattr(item.node, "needs_input_grad"):  # a custom backward may write to it
                values = values.clone()
            finding = _finding(item, write)._replace(repair=_REPAIR)
            item.slot.register_hooks(*_hooks(values, finding, item.error, announced))
            used.append(journal.journal_of(item.tensor))
    return list(filter(None, dict.fromkeys(used)))


def _hooks(values: Tensor, finding: Finding, error: str, announced: set[Place]) -> Any:
    place = finding.place
    assert place is not None

    def unpack(old: Tensor) -> Tensor:
        # Only now is it certain that a backward needs the values. A retained graph can get here
        # again later, in another mode or with create_graph=True, which turns grad mode on.
        mode = mode_for(NAME) if PATCH.on else "off"
        if mode == "strict":
            record(NAME, RAISED, finding, place, None)
            raise SafeTorchError(
                f"{as_explanation(NAME, finding, place)}\n  torch's error: {error}"
            )
        if mode == "off":
            raise RuntimeError(error)
        if torch.is_grad_enabled():
            refused = finding._replace(notes=[*finding.notes, _SECOND_ORDER], repair=None)
            record(NAME, EXPLAINED, refused, place, None)
            failure = RuntimeError(error)
            failure.add_note(as_explanation(NAME, refused, place))
            raise failure
        if place not in announced:
            announced.add(place)
            record(NAME, REPAIRED, finding, place, None)
        return old

    return lambda _: values, unpack


def _finding(item: Outdated | None, write: Write) -> Finding:
    saver = (
        f"{item.node.name()} had saved it, with shape {tuple(item.tensor.shape)}" if item else ""
    )
    return Finding(_WHAT, _FIX, [saver] if saver else [], place=write.place)


def _culprit(call: Call) -> Outdated | None:
    """The saved tensor that torch's error is about."""
    if not _internals.SEES_SAVED_TENSORS:
        return None
    versions = _internals.saved_versions(call.message)
    nodes = graph.walk(graph.roots_of(call.args[0]))
    found = [item for node in nodes for item in outdated_in(node)]
    same = [item for item in found if _internals.saved_versions(item.error) == versions]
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
    for reference, place in list(history.steps.values()):
        for group in getattr(reference(), "param_groups", ()):
            for weight in group["params"]:
                if item is not None:
                    found = weight.untyped_storage() is item.tensor.untyped_storage()
                else:
                    found = weight._version == now and sorted(weight.shape) == sorted(size)
                if found:
                    return _stepped_at(place, call)
    return None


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
        return Finding(
            "a tensor that autograd had saved was overwritten where safetorch cannot see",
            "look for out=, a compiled or fused function, or a write made before patch(); clone()"
            " the tensor before it",
            [f"{item.node.name()} had saved it"] if item else [],
        )
    finding = _finding(item, write)
    known = journal.journal_of(item.tensor) if item else None
    restorable = item and known and Timeline(known, item.tensor).position(item) is not None
    why = _SECOND_ORDER if call.args[3] else ""
    if restorable and not why:
        if mode_for(NAME) == "strict":
            finding = finding._replace(repair=_REPAIR)
    elif not why:
        lost = write.lost or next((w.lost for w in reversed(known.recent if known else ())), "")
        why = f"not repaired: {lost or (journal.UNTRACKED if write.outside_graph else _UNSEEN)}"
    notes = [*finding.notes, f"the backward is at {user_place(call.caller).with_source()}"]
    if write.lost == journal.UNTRACKED or write.outside_graph:
        fix = "write to a copy, as in x.detach().clone(), or do the write after backward()"
        finding = finding._replace(fix=fix)
    return finding._replace(notes=[*notes, why] if why else notes)
