"""Which call of which RNN a state comes from, and whether a training step has spent it.

Each call marks the graph nodes of what it returns. An incoming state may be detached only if its
whole history leads to this layer's own spent marks, with nothing learnable on the way.
"""

from __future__ import annotations

import sys
import weakref
from itertools import islice
from typing import Any

from torch import Tensor, is_grad_enabled

from safetorch._compat import autograd
from safetorch._compat.autograd import is_custom
from safetorch._compat.layers import own_parameters
from safetorch._compat.memory import base_of, raw_version, root_of, version
from safetorch._core.place import Place, user_place
from safetorch._core.row import Args, Followup, Kwargs, Rule
from safetorch._core.switch import PATCH
from safetorch._core.tensors import tensors_in
from safetorch._tracking import graph
from safetorch._tracking.by_owner import ByOwner
from safetorch._tracking.history import clock, steps
from safetorch._tracking.journal import is_parameter
from safetorch._tracking.passes import MARK, Passes, crossed_a_step
from safetorch._tracking.timeline import outdated_in

CUT, _WANTED = "safetorch.cut", "safetorch.wanted"
ACROSS = (-1,)  # gradients flow across an update of the weights
# A state this far from its layer's output is not simply carried. The cap keeps unrolling linear.
LONGEST_WALK = 256
# The layers for which a backward has needed a detach from a kept graph, and where that was made.
cut_at_steps = ByOwner()
# The same by line; and a layer for each line at which a live state has gone on across a step.
needed_at: weakref.WeakValueDictionary[Place, Any] = weakref.WeakValueDictionary()
crossed_at: weakref.WeakValueDictionary[Place, Any] = weakref.WeakValueDictionary()
# The layers with a sequence that has gone on after a backward, or while they were frozen.
may_span_steps: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Mark:
    """One call of a layer, as stored in the metadata of the nodes that it returned."""

    layer: weakref.ref[Any]
    since: int  # its nodes have this sequence number or a higher one
    tick: int
    weights: tuple[int, ...]  # their versions, or ACROSS
    met: dict[int, int]  # the versions of the weights that the call itself had, by id
    opaque = False  # its nodes cannot be probed without running someone's hooks
    after: tuple[Mark, ...] = ()  # the live marks that it continues
    holds: tuple[autograd.Node, ...] = ()  # its arguments' nodes: see graph._SAFE_DEPTH
    uses = 0  # how many calls have continued it
    used_by = 0  # the `since` of the last of them
    gradient: tuple[Any, ...] = ()  # see gradient_of
    is_frozen = False
    passes: Any = None  # the backwards through its sequence
    passed = 0  # their count when it was made
    refused: tuple[Place, str] | None = None  # why it was spent but not detached

    def attach(self, result: Any) -> Any:
        """It returns the nodes that it has hooked."""
        parts: Any = (result,) if type(result) is Tensor else tuple(tensors_in(result))
        hooked = []
        if is_first := self.passes is None:
            self.passes = Passes(self.layer)
        elif self.passed:
            self.passes.is_continued = True
        for part in parts:
            if (node := part.grad_fn) is not None:
                node.metadata[MARK] = self
                if is_first and self.passes.needs_hook:
                    node.register_prehook(self.passes.hook)
                    hooked.append(node)
        for earlier in self.after:
            earlier.uses += 1
            earlier.used_by = self.since
        return hooked

    def has_had_a_backward(self) -> bool:
        return bool(self.passed < self.passes.for_weights)

    def __del__(self) -> None:
        # A continuation that is dropped before any backward was only a look ahead.
        if self.after and self.tick == clock.ticks and PATCH.on:
            for earlier in self.after:
                earlier.uses -= 1


def note_wanted(args: Args, kwargs: Kwargs) -> None:
    """The check on requires_grad_(). Here it does nothing, but after a detach it makes a leaf."""
    tensor = args[0]
    # A later write would give a view a new node, so its base is marked too.
    for one in (root_of(tensor), *[tensor] * (not _may_be_rebuilt(tensor))):
        if one.grad_fn is not None:
            graph.anchored(one.grad_fn).metadata[_WANTED] = True


def _may_be_rebuilt(tensor: Tensor) -> bool:
    """After a write, a view gets a new node when it is first looked at, and the order of those
    looks is the order in which the base sums their gradients."""
    return base_of(tensor) is not None and version(tensor) > 0


def is_wanted(node: autograd.Node) -> bool:
    """Without a batch, or for a subclass, a layer returns a view. Its base may have been noted."""
    way = [node]
    while way[-1].name().startswith(("Squeeze", "Alias", "AsStrided")) and not is_custom(way[-1]):
        way.append(way[-1].next_functions[0][0])
    return any(_WANTED in one.metadata for one in way)


def _must_not_look(data: Any, state: Any) -> bool:
    given = {id(one): one for one in tensors_in((data, state))}.values()
    roots = [id(root_of(one)) for one in given]
    return any(_may_be_rebuilt(one) and roots.count(id(root_of(one))) > 1 for one in given)


def back_to_layer(start: autograd.Node) -> list[autograd.Node]:
    queue = [start]
    for node in queue:
        children = (child for child, _ in node.next_functions if MARK not in node.metadata)
        queue += [child for child in children if child is not None and child not in queue]
    return queue


def was_cut(node: autograd.Node, layer: Any) -> bool:
    """Did a checkpoint's first run detach this state? It may have been computed anew since."""
    _, learns, live = trace(node, layer)
    if (learns or live is not None) and CUT not in node.metadata:
        return False
    ends = [one for one in back_to_layer(node) if MARK in one.metadata]
    return bool(ends) and all(CUT in one.metadata for one in ends)


def weight_versions(layer: Any) -> tuple[int, ...]:
    return tuple([0 if one is None else raw_version(one) for one in own_parameters(layer).values()])


def _versions_by_id(layer: Any) -> dict[int, int]:
    return {id(one): raw_version(one) for one in own_parameters(layer).values() if one is not None}


def is_written_since(mark: Mark, layer: Any) -> bool:
    """Other weights in their place, as under functional_call, are no sign of a step."""
    return any(mark.met.get(key, now) != now for key, now in _versions_by_id(layer).items())


def gradient_of(layer: Any) -> tuple[Any, ...]:
    """Something that changes when a backward adds to this layer's gradients."""
    for weight in own_parameters(layer).values():
        if weight is not None and weight.is_leaf and (gradient := weight.grad) is not None:
            memory = weakref.ref(gradient.untyped_storage()) if type(gradient) is Tensor else None
            return memory, raw_version(gradient)
    return ()


def check(stale: Rule, args: Args, kwargs: Kwargs) -> Followup | None:
    if not is_grad_enabled():
        return None
    layer = args[0]
    data: Any = args[1] if len(args) > 1 else kwargs["input"]
    state: Any = args[2] if len(args) > 2 else kwargs.get("hx")
    parts = (state,) if isinstance(state, Tensor) else state or ()
    for part in parts:  # an ordinary state pays for just this line
        if type(part) is Tensor and base_of(part) is not None and _must_not_look(data, parts):
            return None
    mark, suspect, weights, is_unrolled = Mark(), None, None, False
    mark.layer, mark.tick = weakref.ref(layer), clock.ticks
    mark.since = autograd.next_sequence_number()
    if not autograd.SEES_SAVED_TENSORS:
        mark.opaque = autograd.saving_through_hooks()
    if (node := (data if isinstance(data, Tensor) else data.data).grad_fn) is not None:
        mark.holds = (graph.anchored(node),)
    for part in parts:
        if (node := getattr(part, "grad_fn", None)) is None:
            continue
        mark.holds += (graph.anchored(node),)
        live = node.metadata.get(MARK)
        # The common case, in an unrolled loop: nothing has happened since the last call.
        if live is None or live.tick != mark.tick or live.layer is not mark.layer or not PATCH.on:
            is_spent, live = _follow(node, layer)
            suspect = stale if is_spent else suspect
            if live is not None and live.weights != weight_versions(layer):
                weights = ACROSS
            if live is not None and (weights is ACROSS or live.tick < clock.stepped_at):
                _note_crossing(layer)
        else:
            is_unrolled = True
        if live is not None and live not in mark.after:
            mark.after += (live,)
            weights = weights or live.weights
    mark.weights = weight_versions(layer) if weights is None else weights
    mark.met = mark.after[0].met if is_unrolled else _versions_by_id(layer)
    mark.gradient = mark.after[0].gradient if is_unrolled else gradient_of(layer)
    for live in () if is_unrolled else mark.after:
        if live.is_frozen or live.gradient != mark.gradient or live.has_had_a_backward():
            may_span_steps[id(layer)] = layer
    if mark.after and (passes := mark.after[0].passes) is mark.after[-1].passes:
        mark.passes, mark.passed = passes, passes.for_weights
    mark.is_frozen = mark.after[0].is_frozen if is_unrolled else is_frozen(layer)
    return suspect, mark.attach


def is_frozen(layer: Any) -> bool:
    return not any(one is not None and one.requires_grad for one in own_parameters(layer).values())


def _note_crossing(layer: Any) -> None:
    crossed_a_step[id(layer)] = crossed_at[user_place(sys._getframe())] = layer


def _follow(node: autograd.Node, layer: Any) -> tuple[bool, Mark | None]:
    """Whether a state is spent, and the live call that it continues."""
    origins, learns, live = trace(node, layer)
    if learns and clock.retained_at:  # `trace` has looked no further, but a kept graph goes on
        behind = list(islice(graph.walk([node]), LONGEST_WALK))
        marks = (one.metadata.get(MARK) for one in behind)
        own = next((mark for mark in marks if mark is not None and mark.layer() is layer), None)
        is_lost = own is None and len(behind) == LONGEST_WALK
        if is_lost or (own is not None and own.weights != weight_versions(layer)):
            _note_crossing(layer)
        if own is not None and live is None and not origins and own.has_had_a_backward():
            live = own
    return was_cut(node, layer) if autograd.in_recomputation() else bool(origins), live


def trace(start: autograd.Node, layer: Any) -> tuple[list[tuple[Mark, str]], bool, Mark | None]:
    """The spent marks behind a state; whether more lies behind it; and a live mark, if any."""
    spent: list[tuple[Mark, str]] = []
    learns = False
    queue, seen = [start], {start}
    for node in queue:
        if len(seen) > LONGEST_WALK:
            return spent, True, None
        if graph.is_leaf(node):
            learns = True
            continue
        learns |= is_wanted(node)
        mark = node.metadata.get(MARK)
        if mark is not None and mark.layer() is layer:
            if (why := _why_spent(node, mark, layer)) is None:
                return [], learns, mark
            spent.append((mark, why))
        elif mark is not None or is_custom(node):  # a checkpoint, for one, hides what it uses
            learns = True
        elif not learns:  # past a leaf the answer is settled, but for the marks already in sight
            children = {child for child, _ in node.next_functions if child is not None} - seen
            seen |= children
            queue += children
    return spent, learns, None


def is_stepped_since(mark: Mark, layer: Any) -> bool:
    own = set(map(id, own_parameters(layer).values()))
    optimizers = (step.optimizer() for step in steps() if step.tick > mark.tick)
    groups = (group for one in filter(None, optimizers) for group in one.param_groups)
    return any(id(weight) in own for group in groups for weight in group["params"])


def has_met_a_step(mark: Mark, layer: Any) -> bool:
    return mark.weights != weight_versions(layer) or is_stepped_since(mark, layer)


def _needs_old_weights(node: autograd.Node, layer: Any) -> bool:
    """A layer that computes its weights saves the results. A custom Function may read nothing."""
    if is_custom(node):
        return False
    if autograd.SEES_SAVED_TENSORS:
        return any(is_parameter(root_of(item.tensor)) for item in outdated_in(node))
    # There is only torch's error to go by. A weight may have been saved transposed.
    weights = (one for one in own_parameters(layer).values() if one is not None)
    own = [(sorted(one.shape), raw_version(one)) for one in weights]
    errors = (autograd.unpack_error(node, name) for name in autograd.slot_names(node))
    told = filter(None, map(autograd.saved_versions, errors))
    return any((sorted(size), now) in own for size, now, _ in told)


def _why_spent(node: autograd.Node, mark: Mark, layer: Any) -> str | None:
    if mark.opaque or (PATCH.on and mark.tick == clock.ticks):
        return None
    updated = mark.weights != weight_versions(layer)
    # The fix detaches after every step, also one that has outdated nothing in this graph.
    is_trained = updated or mark.passes.for_weights  # or the step may be another loop's
    place = cut_at_steps.of(layer)  # another line may be another loop's, which the fix leaves alone
    is_here = place is not None and place == user_place(sys._getframe())
    if is_here and is_trained and has_met_a_step(mark, layer):
        conditions = map(graph.condition, graph.walk([node], mark.since))
        return graph.FREED if graph.FREED in conditions else graph.OUTDATED
    if not updated and graph.holds_saved(node, mark.since):
        return None  # not freed, which is far cheaper to see than its whole condition
    for inner in graph.walk([node], mark.since):
        condition = graph.condition(inner)
        # A graph outdated by a write to an activation is still needed, and is restored instead.
        is_outdated = condition == graph.OUTDATED and updated
        if condition == graph.FREED or (is_outdated and _needs_old_weights(inner, layer)):
            return condition
        if condition == graph.LIVE and not updated:
            break
    return None


def is_made_by(tensor: Tensor, layer: Any) -> bool:
    node: autograd.Node = tensor.grad_fn
    mark = node and node.metadata.get(MARK)
    return mark is not None and mark.layer() is layer
