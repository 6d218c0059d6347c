"""A tensor written after autograd saved it: restored before backward, or explained after."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from safetorch import _internals
from safetorch._call import FAILED, Args, Call, Followup, Kwargs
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
from safetorch._tensors import root_of, shape, share_storage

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
    frees = not (args[2] or _internals.in_backward())
    new_step = _internals.next_sequence_number() != history.clock.backward_at
    if frees:
        history.note_backward(args[0][0])
    if not journal.restorable:
        return None, _tick
    restoration = _Restoration()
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
            journal.end_of_backward(restoration.journals, new_step)

    return None, finish


def _tick(result: Any) -> None:
    history.clock.ticks += 1  # again, for the marks that other threads made meanwhile


class _Restoration:
    """The old values that one backward pass is given."""

    def __init__(self) -> None:
        self.journals: set[Journal] = set()
        self._announced: set[tuple[int, int]] = set()
        self._handles: list[Any] = []
        self._lent: list[tuple[Tensor, Tensor, int]] = []

    def prepare(self, outputs: Any) -> None:
        # A tensor that cannot be given its values still makes torch fail, as it would have.
        with suppress(Exception), _internals.undispatched():
            for item, write, values in restore(graph.roots_of(outputs), set(journal.restorable)):
                self.journals.update(filter(None, [journal.journal_of(item.tensor)]))
                finding = _finding(item, write, _REPAIR)
                is_custom = hasattr(item.node, "needs_input_grad")  # it may write to what it gets
                try:
                    hooks = _hooks(
                        values.clone() if is_custom else values,
                        finding,
                        item.error,
                        self._announced,
                    )
                    item.slot.register_hooks(*hooks)
                except RuntimeError:
                    if not is_custom:
                        self._lend_during(item, values, finding)

    def _lend_during(self, item: Outdated, values: Tensor, finding: Finding) -> None:
        """torch refuses hooks on a tensor that joined the graph after it was saved, as `h` does
        in `h = zeros(); h += layer(h)`. It points at its old values while that one node runs."""
        tensor, saved_at = item.tensor, item.version

        def lend(gradients: Any) -> None:
            _announce(finding, self._announced)
            with _internals.unobserved(), _internals.undispatched():
                self._lent.append((tensor, tensor.data, tensor._version))
                tensor.data = values
                _internals.set_version(tensor, saved_at)

        self._handles += item.node.register_prehook(lend), item.node.register_hook(self._take_back)

    def _take_back(self, *gradients: Any) -> None:
        with _internals.unobserved():
            while self._lent:
                tensor, own_data, version = self._lent.pop()
                tensor.data = own_data
                _internals.set_version(tensor, version)

    def close(self) -> None:
        self._take_back()
        while self._handles:
            self._handles.pop().remove()


def _announce(finding: Finding, announced: set[tuple[int, int]]) -> None:
    """Once for each write's line and backward pass."""
    place = finding.place
    if place is not None and (key := (id(place.code), place.offset)) not in announced:
        announced.add(key)
        record(NAME, REPAIRED, finding, place, None)


def _hooks(values: Tensor, finding: Finding, error: str, announced: set[tuple[int, int]]) -> Any:
    def unpack(old: Tensor) -> Tensor:
        if _internals.probing.get():
            return old
        # Only now is it certain that a backward needs the values. A retained graph can get here
        # again later, in another mode or with create_graph=True, which turns grad mode on.
        mode = mode_for(NAME) if PATCH.on else "off"
        if mode != "repair" or torch.is_grad_enabled():
            raise _late_refusal(mode, finding, error)
        _announce(finding, announced)
        return old

    return lambda _: values, unpack


def _late_refusal(mode: str, finding: Finding, error: str) -> RuntimeError:
    failure, place = RuntimeError(error), finding.place
    if mode == "off" or place is None:
        return failure
    if torch.is_grad_enabled():
        finding = finding._replace(notes=[*finding.notes, _SECOND_ORDER], repair=None)
        record(NAME, EXPLAINED, finding, place, None)
        failure.add_note(as_explanation(NAME, finding, place))
        return failure
    record(NAME, RAISED, finding, place, None)
    return SafeTorchError(f"{as_explanation(NAME, finding, place)}\n  torch's error: {error}")


def _finding(item: Outdated | None, write: Write, repair: Repair | None = None) -> Finding:
    notes = [f"{item.node.name()} had saved it, with shape {shape(item.tensor)}"] if item else []
    return Finding(_WHAT, _FIX, notes, repair, write.place)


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
