"""Handing old values to one backward pass, in whichever way torch allows for each tensor."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from safetorch import _internals
from safetorch._errors import SafeTorchError
from safetorch._finding import Finding, Repair, as_explanation
from safetorch._mode import mode_for
from safetorch._report import EXPLAINED, RAISED, REPAIRED, record
from safetorch._rules import graph
from safetorch._rules.journal import Journal, Write
from safetorch._rules.timeline import Outdated, Timeline, restorable_in
from safetorch._switch import PATCH
from safetorch._tensors import shape, share_storage

NAME = "overwritten"
REPAIR = Repair("gave backward the values from before the write", edit="unshare")
SECOND_ORDER = "not repaired: with create_graph=True, the second derivatives would be wrong"


def finding_for(item: Outdated | None, write: Write, repair: Repair | None = None) -> Finding:
    notes = [f"{item.saver} had saved it, with shape {shape(item.tensor)}"] if item else []
    if write.in_layer:
        notes.append(f"the write is {write.name}, inside a layer or function with inplace=True")
    return Finding(
        "this line overwrote a tensor that autograd had saved for the backward pass",
        "write it out of place (y = y + x, inplace=False), or put y = y.clone() before the write",
        notes,
        repair,
        write.place,
    )


class Restoration:
    """Warnings wait until a node reads the old values: only then is it certain they are needed."""

    def __init__(self) -> None:
        self._used: dict[Journal, list[weakref.ref[Tensor]]] = {}
        self._announced: set[tuple[int, int]] = set()
        self._handles: list[Any] = []
        self._take_backs: list[Callable[[], None]] = []

    def prepare(self, outputs: Any) -> None:
        # A tensor that cannot be given its values still makes torch fail, as it would have.
        with suppress(Exception), _internals.unobserved(), _internals.undispatched():
            for item, timeline, at in restorable_in(graph.roots_of(outputs)):
                self._used.setdefault(timeline.journal, []).append(weakref.ref(item.tensor))
                finding = finding_for(item, timeline.writes[at], REPAIR)
                if item.slot is None:
                    self._lend_memory(item, timeline, at, finding)
                    continue
                values = timeline.values(item, at)
                is_custom = hasattr(item.node, "needs_input_grad")  # it may write to what it gets
                values = values.clone() if is_custom else values
                try:
                    item.slot.register_hooks(*_hooks(values, finding, item.error, self._announced))
                except RuntimeError:
                    self._lend_values(item, values, finding)

    def _lend_values(self, item: Outdated, values: Tensor, finding: Finding) -> None:
        """torch refuses hooks on a tensor that joined the graph after it was saved, as `h` does
        in `h = zeros(); h += layer(h)`. So it points at its old values while its node runs."""
        tensor = item.tensor

        def lend(gradients: Any) -> bool:
            own = tensor.data
            self._take_backs.append(lambda: setattr(tensor, "data", own))
            tensor.data = values
            return True

        def keep_lent_values(gradients: Any, _: Any) -> Any:
            # A custom Function may return the saved tensor itself as a gradient.
            return tuple(g.detach() if g is tensor else g for g in gradients)

        self._handles.append(item.node.register_hook(keep_lent_values))
        self._during(item, lend, finding)

    def _lend_memory(self, item: Outdated, timeline: Timeline, at: int, finding: Finding) -> None:
        """A hidden tensor cannot be reached, so its storage holds the old bytes meanwhile."""
        tensor, storage = item.tensor, timeline.storage

        def lend(gradients: Any) -> bool:
            given = [gradient for gradient in gradients if gradient is not None]
            if tensor._version != timeline.now or not given or share_storage(given[0], tensor):
                return False
            old, own = timeline.storage_before(at), storage.clone()
            self._take_backs.append(lambda: storage.copy_(own))
            storage.copy_(old)
            return True

        self._during(item, lend, finding)

    def _during(self, item: Outdated, lend: Callable[[Any], bool], finding: Finding) -> None:
        tensor, saved_at = item.tensor, item.version

        def before_node(gradients: Any) -> None:
            with _internals.unobserved(), _internals.undispatched():
                version = tensor._version
                if lend(gradients):
                    self._take_backs.append(lambda: _internals.set_version(tensor, version))
                    _internals.set_version(tensor, saved_at)
                    _announce(finding, self._announced)

        node = item.node
        self._handles += node.register_prehook(before_node), node.register_hook(self._take_back)

    def _take_back(self, *gradients: Any) -> None:
        with _internals.unobserved(), _internals.undispatched():
            while self._take_backs:
                self._take_backs.pop()()

    def close(self) -> None:
        """Also after a failure: no tensor may be left holding what it was lent."""
        self._take_back()
        while self._handles:
            self._handles.pop().remove()

    def finished_with(self) -> list[Journal]:
        """After the graph is freed: the journals used, unless a second graph holds their tensor."""
        with _internals.unobserved():
            held = {j for j, tensors in self._used.items() if any(_is_held(t()) for t in tensors)}
        return [used for used in self._used if used not in held]


def _is_held(tensor: Any) -> bool:
    return tensor is not None and tensor._use_count() > 1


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
        # A retained graph can get here again later, in another mode or with create_graph=True,
        # which turns grad mode on.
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
        finding = finding._replace(notes=[*finding.notes, SECOND_ORDER], repair=None)
        record(NAME, EXPLAINED, finding, place, None)
        failure.add_note(as_explanation(NAME, finding, place))
        return failure
    record(NAME, RAISED, finding, place, None)
    return SafeTorchError(f"{as_explanation(NAME, finding, place)}\n  torch's error: {error}")
