"""A tensor written after autograd saved it, which backward has met and not been given back."""

from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from safetorch._compat.autograd import (
    SEES_SAVED_TENSORS,
    Node,
    next_sequence_number,
    saved_versions,
    sequence_number,
)
from safetorch._compat.memory import has_own_memory, raw_version, root_of
from safetorch._core.finding import Finding
from safetorch._core.modes import mode_for
from safetorch._core.operation import Operation
from safetorch._core.place import Place, caller
from safetorch._core.row import rule
from safetorch._core.switch import PATCH
from safetorch._core.tensors import lies_in, shape, share_storage
from safetorch._rules.backward import carriers_of
from safetorch._source.handlers import is_handled
from safetorch._source.values import is_a
from safetorch._tracking import graph, history, journal, runs
from safetorch._tracking.journal import Write
from safetorch._tracking.objections import refusals
from safetorch._tracking.restore import NAME, REPAIR, SECOND_ORDER, SEEN_WHILE_LENT
from safetorch._tracking.timeline import STRANGER, Outdated, Timelines, outdated_in
from safetorch._tracking.write_advice import changed_by_its_fix, copy_for_saver, finding_for

_ERROR = r"modified by an inplace operation"


def _culprit(op: Operation) -> Outdated | None:
    """The saved tensor that torch's error is about."""
    if not SEES_SAVED_TENSORS:
        return None
    versions = saved_versions(op.message)
    nodes = graph.walk(graph.roots_of(op.get("outputs")))
    found = [item for node in nodes for item in outdated_in(node)]
    same = [item for item in found if item.versions() == versions]
    return max(same, key=lambda item: sequence_number(item.node), default=None)  # it ran first


def _first_write(
    op: Operation, item: Outdated | None, size: list[int], version: int
) -> Write | None:
    if item is None:  # all there is to go by is the shape and version in torch's message
        every = (w for j in list(journal.journals.values()) for w in (*j.recent, *j.undoable))
        numbers = map(sequence_number, graph.walk(graph.roots_of(op.get("outputs"))))
        start = min(numbers, default=0)  # an earlier write, such as a layer's init, spoiled nothing
        start = start if next_sequence_number() else -1  # this torch does not number them
        writes = [w for w in every if w.before == version and w.sequence_number > start]
        return max(writes, key=lambda w: (list(w.shape) == size, w.sequence_number), default=None)
    known = journal.journal_of(item.tensor)
    writes = [*known.recent, *known.undoable] if known else []
    exact = [write for write in writes if write.before == version]
    later = [write for write in writes if write.before > version]
    return exact[-1] if exact else later[0] if later else None


@rule("stepped-parameter", _ERROR)
def stepped(op: Operation) -> Finding | None:
    versions = saved_versions(op.message)
    if versions is None:
        return None
    size, now, then = versions
    item = _culprit(op)
    write = _first_write(op, item, size, then)
    if write is not None and write.name == "embedding_renorm_":
        return Finding(
            "an Embedding with max_norm rescales its weight here, after an earlier step used that",
            "give the earlier step weight.clone()",
            place=write.place,
        )
    if write is not None and write.before == then and (item or list(write.shape) == size):
        return _stepped_at(write.place, op) if write.lost == journal.PARAMETER else None
    if not PATCH.on:
        return (
            _without_history(op, item)
            if item and journal.is_parameter(root_of(item.tensor))
            else None
        )
    step = _step_that_changed(item, size, now)
    finding = step and _stepped_at(step.place, op)
    optimizer = step and step.optimizer()
    if finding and optimizer and any(group.get("fused") for group in optimizer.param_groups):
        silent = (
            "a fused optimizer does this unnoticed, so plain torch would run on with wrong"
            " gradients"
        )
        return finding._replace(notes=[*finding.notes, silent])
    return finding


_NO_HISTORY = "run with `python -m safetorch` to learn which line wrote to it"
_FORWARD_AGAIN = (
    "run the forward pass again after the step, and call backward on that new loss; if the graph is"
    " an earlier batch's, detach the state that carries it and drop retain_graph=True; if it is"
    " derived from the weights once, as in __init__, compute it anew in each forward pass"
)
_NOT_LATER = (
    "with two optimizers, moving the step below this backward would leak one loss into the other's"
    " update"
)


def _holder(op: Operation, tensor: Tensor) -> str:
    """The user's name for the saved tensor's memory, if one is in sight."""
    named = chain(op.weights_in_sight(), op.scene.variables())
    return next((f" `{name}`" for name, one in named if lies_in(one, tensor.untyped_storage())), "")


def _without_history(op: Operation, item: Outdated) -> Finding:
    what = (
        f"the parameter{_holder(op, item.tensor)} was changed, as by optimizer.step(), between a"
        " forward pass and this backward"
    )
    refused = refusals(graph.walk(graph.roots_of(op.get("outputs"))))
    return Finding(what, _FORWARD_AGAIN, [*(refused or [_NOT_LATER]), _NO_HISTORY])


def _step_that_changed(item: Outdated | None, size: list[int], version: int) -> history.Step | None:
    def is_it(weight: Tensor) -> bool:
        if item is None:  # a layer may have saved it transposed
            return raw_version(weight) == version and sorted(weight.shape) == sorted(size)
        return has_own_memory(weight) and share_storage(weight, item.tensor)

    steps: list[tuple[Any, history.Step]] = [(step.optimizer(), step) for step in history.steps()]
    for optimizer, step in steps:
        if optimizer and any(is_it(w) for group in optimizer.param_groups for w in group["params"]):
            return step
    if item is not None and not journal.is_parameter(root_of(item.tensor)):
        return None
    return next((step for optimizer, step in steps if optimizer is None), None)


def _stepped_at(place: Place, op: Operation) -> Finding:
    notes = [f"the backward that needed the old values is at {op.scene.place.with_source()}"]
    notes += (
        [_NOT_LATER]
        if len(history.steps()) > 1
        or sum(is_a(v, torch.optim.Optimizer) for _, v in op.scene.variables()) > 1
        else []
    )
    roots = graph.roots_of(op.get("outputs"))
    nodes = list(graph.walk(roots))
    kept = (path for path, _, layer in carriers_of(op, {*nodes} - {*roots}) if layer is not None)
    notes += [f"its graph runs through `{path}`, which the model keeps" for path in islice(kept, 2)]
    notes += refusals(nodes)
    joint = (
        "; if both losses should train these weights in one update, drop this step, and take one"
        " after the last backward"
    )
    return Finding(
        "this line changed a parameter between a forward pass and its backward",
        _FORWARD_AGAIN + joint * (_NOT_LATER not in notes),
        notes,
        place=place,
    )


@rule(NAME, None)
def recomputed(op: Operation) -> Finding:
    return Finding(
        "a custom Function differentiates through a saved tensor that has since been overwritten",
        "give the Function a .clone() of that tensor, or write to it out of place",
    )


@rule(NAME, None)
def seen_after_repair(op: Operation) -> Finding:
    return changed_by_its_fix(runs.Line(caller()))


@rule(
    NAME, r"match the broadcast shape|cast to the desired output|is a view and|to inference tensor"
)
def failed_in_place(op: Operation) -> None:
    """A handler may go on from here, where after the fix this run would not have failed."""
    runs.Line(caller()).note("it fails in place, and might not out of place")


@rule(NAME, _ERROR)
def not_restored(op: Operation) -> Finding | None:
    versions = saved_versions(op.message)
    item = _culprit(op)
    write = _first_write(op, item, versions[0], versions[2]) if versions else None
    if not PATCH.on:
        what = (
            f"a tensor{_holder(op, item.tensor) if item else ''} was written in place after"
            " autograd had saved it"
        )
        fix = (
            "look for +=, x[i] = ..., a method that ends in _ or inplace=True, and write it out of"
            " place; if it is a weight, run the forward pass again after the optimizer's step"
        )
        return Finding(
            what,
            fix,
            [f"{item.saver} had saved it, with shape {shape(item.tensor)}", _NO_HISTORY]
            if item
            else [_NO_HISTORY],
        )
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
    notes = [*finding.notes, f"the backward is at {op.scene.place.with_source()}"]
    if op.get("create_graph"):
        notes.append(SECOND_ORDER)
    elif (
        obstacle := _obstacle(item, write, graph.roots_of(op.get("outputs")))
    ) == journal.OTHER_READER:
        return _with_both_edits(finding._replace(notes=notes), item, write)
    elif obstacle:
        notes.append(f"not repaired: {obstacle}")
        if obstacle == journal.UNTRACKED:
            fix = "write to a copy, as in x.detach().clone(), or do the write after backward()"
            finding = finding._replace(fix=fix)
    elif mode_for(NAME) == "repair" and is_handled(caller(), RuntimeError):
        notes.append(
            "not repaired: the `try` around this backward handles a RuntimeError, and owns it"
        )
    elif mode_for(NAME) == "strict":
        finding = finding._replace(repair=REPAIR)
    return finding._replace(notes=notes)


def _obstacle(item: Outdated | None, write: Write, roots: list[Node]) -> str:
    """Why the old values cannot be restored, if they cannot."""
    known = journal.journal_of(item.tensor) if item else None
    if item is None or known is None:
        return write.lost or "the saved tensor is out of reach, as inside a checkpoint"
    if journal.is_lent_out(item.tensor.untyped_storage()):
        return journal.SHARED
    if write.line.objection and not write.lost:
        return journal.OTHER_READER
    if known.obstacle in (STRANGER, SEEN_WHILE_LENT):
        return known.obstacle
    nodes = list(graph.walk(roots))
    outdated = [one for node in nodes for one in outdated_in(node)]
    timeline = Timelines(nodes, outdated).of(known, item.tensor)
    if timeline.position(item) is not None:
        return ""
    since = [w.lost for w in known.recent if w.sequence_number > sequence_number(item.node)]
    if write.lost or since:
        return write.lost or since[-1]
    if write.outside_graph not in (None, item.root):
        return journal.UNTRACKED
    if any(other.reshaped is not None for other in known.undoable):
        return "its shape was also changed in place, as with t_()"
    return timeline.obstacle


def _with_both_edits(finding: Finding, item: Outdated | None, write: Write) -> Finding:
    known = item and journal.journal_of(item.tensor)
    readers = (w.account.reader for w in (write, *reversed(known.recent if known else ())))
    reader = next(filter(None, readers), "")
    run = "this or another" if write.line.objection == STRANGER else "another"
    why = f"in {run} run of this line or layer, {write.line.objection}"
    why = f"the write is also seen by {reader}" if reader else why
    copy = copy_for_saver(item)
    fix = f"if that should keep the old values, {finding.fix}; if it should see the write, {copy}"
    note = f"not repaired: {why}, so the two fixes may differ"
    return finding._replace(fix=fix, notes=[*finding.notes, note])
