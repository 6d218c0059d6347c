"""A state that was detached for its layer alone, and the backwards that would show the difference.

The fix replaces the user's variable. The repair leaves it as it was, with its graph.
"""

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

from torch import Tensor

from safetorch._compat import autograd
from safetorch._compat.autograd import Node
from safetorch._compat.memory import address, unobserved
from safetorch._core.place import Place
from safetorch._core.tensors import Geometry, tensors_in
from safetorch._tracking import graph
from safetorch._tracking.history import clock, is_for_weights
from safetorch._tracking.marks import CUT, Mark, back_to_layer, cut_at_steps, has_met_a_step
from safetorch._tracking.passes import MARK

_KEY = "safetorch.detached"


def _memory_of(tensor: Tensor) -> tuple[int, Geometry]:
    return address(tensor.untyped_storage()), Geometry.of(tensor)


class Cut:
    """The detach for one call. It lives in the nodes of that call's results."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.kept: list[Mark] = []  # the calls behind it whose graphs have not been freed
        self.kept_at = -1  # the tick of the last of them
        self.states: list[tuple[Tensor, tuple[int, Geometry]]] = []

    def detach(self, state: Tensor) -> Tensor:
        """This also marks its nodes, back to its layer's, as cut off from those made next."""
        clock.ticks += any(mark.tick == clock.ticks for mark in self.kept)  # the swap saw no step
        for node in back_to_layer(state.grad_fn):
            node.metadata[CUT] = autograd.next_sequence_number(), self.place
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


def _met_by(outputs: Iterable[Any], cuts: list[Cut]) -> Iterable[tuple[Cut, Mark]]:
    for node in graph.walk(graph.roots_of(outputs)) if cuts else ():
        if (cut := node.metadata.get(_KEY)) in cuts:
            yield cut, node.metadata[MARK]


def moved(outputs: Iterable[Any]) -> Place | None:
    """A detach in this graph whose state has been given other memory since."""
    with unobserved():
        met = _met_by(outputs, [cut for cut in live if cut.has_moved()])
        return next((cut.place for cut, _ in met), None)


def crossed(outputs: Iterable[Any], inputs: Iterable[Any]) -> Place | None:
    """A detach that a gradient of these outputs, asked for one of these tensors, would cross."""
    with unobserved():
        last = max(map(autograd.sequence_number, graph.roots_of(outputs)), default=0)
        cuts = [node.metadata.get(CUT) for node in graph.roots_of(inputs)]
    return next((place for at, place in filter(None, cuts) if at <= last), None)


def needless(outputs: Iterable[Any], inputs: Any) -> Place | None:
    """A detach that this backward, for just some weights, would have done without."""
    with unobserved():
        for cut, mark in _met_by(outputs, [cut for cut in live if cut.kept_at >= 0]):
            if id(mark.layer()) not in cut_at_steps and cut.withholds(inputs):
                return cut.place
    return None


def passed_by(outputs: Iterable[Any], inputs: Any) -> Place | None:
    """A detach that this backward goes around, into a kept graph where torch would not stop it."""
    if not (cut_at_steps or any(cut.kept_at >= 0 for cut in live)):
        return None
    with unobserved():
        roots = graph.roots_of(outputs)
        last = max(map(autograd.sequence_number, roots), default=0)
        nodes = {node: node.metadata.get(MARK) for node in graph.walk(roots)}
        # A state that is only carried along, as for acting, shows no need of the fix.
        for node, mark in nodes.items() if is_for_weights(inputs) else ():
            cut = mark and node.metadata.get(_KEY)
            if cut and cut.kept_at >= 0 and (layer := mark.layer()) is not None:
                cut_at_steps.note(layer, cut.place)
                clock.cut_at = max(clock.cut_at, cut.kept_at)
        layers = [layer for mark in nodes.values() if mark and (layer := mark.layer()) is not None]
        repaired = next(filter(None, map(cut_at_steps.of, layers)), None)
        for node, mark in nodes.items():
            at, place = node.metadata.get(CUT, (last + 1, None))
            # The fix detaches after every step: also a state that no later call has met, and
            # those of the other layers that its line calls.
            layer = mark and mark.layer()
            is_carried = layer is not None and mark.uses and mark.tick <= clock.cut_at
            if repaired and (is_carried or layer is not None and has_met_a_step(mark, layer)):
                at, place = last, repaired
            if at <= last:
                conditions = set(map(graph.condition, graph.walk([node])))
                return None if conditions & {graph.FREED, graph.OUTDATED} else place
    return None
