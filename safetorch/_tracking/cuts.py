"""A state that was detached for its layer alone, and the backwards that would show the difference.

The fix replaces the user's variable. The repair leaves it as it was, with its graph.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakSet

from torch import Tensor

from safetorch._compat import autograd
from safetorch._compat.autograd import Node
from safetorch._compat.layers import own_parameters
from safetorch._compat.memory import storage_address, unobserved
from safetorch._core.place import Place
from safetorch._core.switch import PATCH
from safetorch._core.tensors import Geometry, tensors_in
from safetorch._tracking import graph
from safetorch._tracking.history import clock, is_for_weights
from safetorch._tracking.marks import (
    CUT,
    Mark,
    back_to_layer,
    crossed_at,
    cut_at_steps,
    has_met_a_step,
    needed_at,
)
from safetorch._tracking.passes import MARK, Passes

_KEY = "safetorch.detached"
_Call = tuple[Node, Mark, Any]  # a node of a call's results, its mark and its layer


def _memory_of(tensor: Tensor) -> tuple[int, Geometry]:
    return storage_address(tensor), Geometry.of(tensor)


class Cut:
    """The detach for one call. It lives in the nodes of that call's results."""

    def __init__(self, place: Place) -> None:
        self.place, self.token = place, object()
        self.kept: list[Mark] = []  # the calls behind it whose graphs have not been freed
        self.kept_at = -1  # the tick of the last of them
        self.states: list[tuple[Tensor, tuple[int, Geometry]]] = []

    def detach(self, state: Tensor) -> Tensor:
        """This also marks its nodes, back to its layer's, as cut off from those made next."""
        clock.ticks += any(mark.tick == clock.ticks for mark in self.kept)  # the swap saw no step
        clock.has_cut = True
        for node in back_to_layer(state.grad_fn):
            node.metadata[CUT] = autograd.next_sequence_number(), self.place, self.token
        # Or each window would keep the one before it alive.
        for node in graph.walk([state.grad_fn]) if live else ():
            if (earlier := node.metadata.get(_KEY)) is not None:
                earlier.states.clear()
        with unobserved():
            self.states.append((state, _memory_of(state)))
        return state.detach()

    def attach(self, result: Any) -> list[Node]:
        """It returns the nodes of the call's results."""
        self.kept_at = max((mark.tick for mark in self.kept), default=-1)
        self.kept.clear()
        live.add(self)
        nodes = [node for node in graph.roots_of(tensors_in(result)) if MARK in node.metadata]
        for node in nodes:
            node.metadata[_KEY] = self
        return nodes

    def has_moved(self) -> bool:
        """After the fix the layer saves this very tensor, and meets whatever its .data becomes."""
        with unobserved():
            return any(_memory_of(state) != then for state, then in self.states)

    def withholds(self, inputs: Any) -> bool:
        """Could torch have gone on through the old graph, to just these inputs?"""
        roots = graph.roots_of(state for state, _ in self.states)
        behind = (child for node in graph.walk(roots) for child, _ in node.next_functions)
        keys = set(map(id, inputs))
        wanted = {one for one in behind if graph.is_leaf(one) and id(one.variable) in keys}
        return bool(wanted) and wanted <= graph.spared_leaves(roots, 0, graph.OUTDATED)


live: WeakSet[Cut] = WeakSet()


def _met_by(roots: list[Node], cuts: list[Cut]) -> Iterator[tuple[Cut, Mark]]:
    for node in graph.walk(roots) if cuts else ():
        if (cut := node.metadata.get(_KEY)) in cuts:
            yield cut, node.metadata[MARK]


def moved(outputs: Iterable[Any]) -> Place | None:
    """A detach in this graph whose state has been given other memory since."""
    with unobserved():
        met = _met_by(graph.roots_of(outputs), [cut for cut in live if cut.has_moved()])
        return next((cut.place for cut, _ in met), None)


def _cut_before(
    nodes: Iterable[Node], roots: list[Node], below: Iterable[Node]
) -> Iterator[tuple[Node, Place]]:
    """Those that were cut off before the roots were made. Another thread numbers its nodes apart,
    so a detach among the nodes `below` the roots counts too."""
    entries = [(node, *node.metadata[CUT]) for node in nodes if CUT in node.metadata]
    last = max(map(autograd.sequence_number, roots), default=0)
    met = {one.metadata[_KEY].token for one in (below if entries else ()) if _KEY in one.metadata}
    return ((node, place) for node, at, place, token in entries if at <= last or token in met)


def crossed(outputs: Iterable[Any], inputs: Iterable[Any]) -> Place | None:
    """A detach that a gradient of these outputs, asked for one of these tensors, would cross."""
    with unobserved():
        roots = graph.roots_of(outputs)
        found = _cut_before(graph.roots_of(inputs), roots, graph.walk(roots))
    return next((place for _, place in found), None)


def needless(outputs: Iterable[Any], inputs: Any) -> Place | None:
    """A detach that this backward, for just some weights, would have done without."""
    with unobserved():
        for cut, mark in _met_by(
            graph.roots_of(outputs), [cut for cut in live if cut.kept_at >= 0]
        ):
            if id(mark.layer()) not in cut_at_steps and cut.withholds(inputs):
                return cut.place
    return None


def _is_for(layer: Any, inputs: Any) -> bool:
    """Does a backward for these inputs go into the layer?"""
    return not inputs or not {*map(id, inputs)}.isdisjoint(map(id, own_parameters(layer).values()))


def _note_needed(calls: list[_Call], inputs: Any) -> None:
    """A backward into a layer shows that it needs the fix; a state that is only carried, as for
    acting, does not."""
    for node, _, layer in calls:
        cut = node.metadata.get(_KEY)
        if cut and cut.kept_at >= 0 and _is_for(layer, inputs):
            cut_at_steps.note(layer, cut.place)
            needed_at[cut.place] = layer
            clock.cut_at = max(clock.cut_at, cut.kept_at)


def _crossed_beside(calls: list[_Call], inputs: Any) -> Place | None:
    """The fix detaches every state of its line, also one that has a backward of its own."""
    for place, needy in list(needed_at.items()):
        if (other := crossed_at.get(place)) is not None:
            layers = (layer for *_, layer in calls if layer is needy or layer is other)
            if any(_is_for(layer, inputs) for layer in layers):
                return place
    return None


def _cut_by_the_fix(calls: list[_Call], sequences: Iterable[Passes]) -> dict[Node, Place]:
    """The fix detaches after every step: also a state that no later call has met, and those of
    the other layers that its line calls."""
    repaired = next(filter(None, (cut_at_steps.of(layer) for *_, layer in calls)), None)
    if repaired is None:
        return {}
    spanning = {one for one in sequences if one.meets_other_weights() or one.spans_a_reset()}
    # By the graph and not by the marks' own chain, which something learned in between may break.
    stepped = {id(layer) for _, mark, layer in calls if mark.tick >= clock.stepped_at}
    return {
        node: repaired
        for node, mark, layer in calls
        if (mark.uses and (mark.tick <= clock.cut_at or mark.passes in spanning))
        or (mark.tick < clock.stepped_at and id(layer) in stepped)
        or has_met_a_step(mark, layer)
    }


def passed_by(outputs: Iterable[Any], inputs: Any) -> Place | None:
    """A detach that this backward goes around, into a kept graph where torch would not stop it."""
    if not (cut_at_steps or any(cut.kept_at >= 0 for cut in live)):
        return None
    with unobserved():
        roots = graph.roots_of(outputs)
        nodes = list(graph.walk(roots))
        marks = {node: node.metadata[MARK] for node in nodes if MARK in node.metadata}
        calls = [
            (n, mark, layer) for n, mark in marks.items() if (layer := mark.layer()) is not None
        ]
        _note_needed(calls, inputs)
        if place := _crossed_beside(calls, inputs):
            return place
        sequences = {mark.passes for mark in marks.values()} if is_for_weights(inputs) else ()
        behind = dict(_cut_before(nodes, roots, nodes)) | _cut_by_the_fix(calls, sequences)
        if (first := next((node for node in nodes if node in behind), None)) is None:
            return None
        # Under the swap this runs in mid-backward, which has freed the nodes that it has passed.
        running = None if PATCH.on else autograd.running_node()
        now = math.inf if running is None else autograd.sequence_number(running)
        ahead = (node for node in graph.walk([first]) if autograd.sequence_number(node) <= now)
        conditions = set(map(graph.condition, ahead))
        return None if conditions & {graph.FREED, graph.OUTDATED} else behind[first]
