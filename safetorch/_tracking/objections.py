"""Why a spent state must stay attached all the same."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import Any

from torch import Tensor

from safetorch._compat import autograd
from safetorch._compat.layers import own_parameters
from safetorch._compat.memory import has_hooks, raw_version
from safetorch._core.switch import PATCH
from safetorch._core.tensors import tensors_in
from safetorch._tracking import graph
from safetorch._tracking.history import clock
from safetorch._tracking.marks import (
    ACROSS,
    LONGEST_WALK,
    Mark,
    back_to_layer,
    cut_at_steps,
    gradient_of,
    is_frozen,
    is_stepped_since,
    is_wanted,
    is_written_since,
    may_span_steps,
    weight_versions,
)
from safetorch._tracking.passes import MARK, crossed_a_step

# What may lie between a state and its layer. Matrix products, attention and decompositions pick
# their kernel by whether an input requires grad, so they round otherwise after the fix's detach.
_PLAIN_STEPS = (
    r"(torch::autograd::)?(Add|Addmm|Addcmul|R?[Ss]ub|Mul|Div|Neg|Pow|Abs|Sqrt|Exp|Lerp|Clamp\w*|Where"
    r"|Tanh|Sigmoid|Relu|Gelu|Silu|Softmax|Mean|Sum|LinalgVectorNorm|Native(Dropout|LayerNorm)"
    r"|MaskedFill|Index|IndexSelect|IndexPut|Gather|Cat|Stack|Repeat\w*|Flip|Roll|Clone|ToCopy"
    r"|Copy|(Unsafe)?View|ReshapeAlias|Alias|AsStrided|T|Transpose|Permute|Expand|Select|Slice"
    r"|(Uns|S)queeze|Unbind|(Unsafe)?Split\w*)(Backwards?\d?|Slices)"
)


def objection(
    state: Tensor,
    origins: list[tuple[Mark, str]],
    learns: bool,
    values: Iterable[Any],
    asks_for_some: bool,
) -> str | None:
    """`values` are the program's variables; `asks_for_some` tells if it takes partial gradients."""
    node: autograd.Node = state.grad_fn
    if is_wanted(node):
        return "requires_grad_() asks for its own gradient: write .detach().requires_grad_()"
    if learns or has_hooks(state):
        return "it also depends on something else that learns, which a detach would starve"
    way = back_to_layer(node)
    if not all(re.fullmatch(_PLAIN_STEPS, one.name()) for one in way if MARK not in one.metadata):
        return "it has since been through a step that torch may compute otherwise after a detach"
    if autograd.in_backward():  # a reentrant checkpoint's first run was under no_grad, and unseen
        return "it is used inside a backward, as by a reentrant checkpoint, and may have been live"
    if autograd.in_forward_ad():
        return "a detach would drop its forward-mode tangent too"
    for mark, why in origins:
        if asks_for_some and is_frozen(mark.layer()):
            return "the layer is frozen, so after a detach its output might not require grad"
        ends = [one for one in way if one.metadata.get(MARK) is mark]
        if why == graph.FREED and (found := _objection_if_freed(mark, ends)):
            return found
        if why == graph.OUTDATED and (found := _objection_if_kept(mark, ends, asks_for_some)):
            return found
        if mark.uses > (mark.uses == 1 and _only_looked_ahead(mark, values)):
            return "the layer has continued from it once already, so it may be shared on purpose"
    return None


def _objection_if_freed(mark: Mark, ends: list[autograd.Node]) -> str:
    if not _has_trained(mark, mark.layer()):
        return (
            "if autograd.grad has freed its graph, and no training step, its gradient may"
            " still be needed: give that call retain_graph=True"
        )
    is_partial = bool(graph.spared_leaves(ends, mark.since, graph.FREED))
    return "a backward for some inputs has freed only a part of its graph" * is_partial


def _objection_if_kept(mark: Mark, ends: list[autograd.Node], asks_for_some: bool) -> str:
    layer = mark.layer()
    if mark.weights is ACROSS or id(layer) in crossed_a_step:
        return (
            "an earlier step has already sent gradients across an optimizer update or a zero_grad()"
        )
    if not (mark.has_had_a_backward() or is_stepped_since(mark, layer)):
        return "its weights were written in mid-sequence, and not by a training step"
    if id(layer) in may_span_steps and not is_stepped_since(mark, layer):
        return "earlier backwards have gone through it, and other weights may have been updated"
    if asks_for_some and not PATCH.on:  # the swap sees only the steps that move this layer
        return "the code takes partial gradients, so a step may have passed this layer by"
    if mark.is_frozen and mark.weights == weight_versions(layer):
        return "the layer is frozen and unchanged, so gradients could go on through it"
    if id(layer) in cut_at_steps:  # the program is known to need the fix
        return ""
    if is_frozen(layer):  # its result may have no graph, and then no backward would meet the cut
        return "the layer has been frozen since, so later steps could not be seen to cross"
    if _is_partly_stepped(mark, layer):
        return "only some of its weights were updated, and the others may need its graph"
    is_usable = asks_for_some and bool(graph.spared_leaves(ends, mark.since, graph.OUTDATED))
    return "a gradient for just some of its weights could still go through its graph" * is_usable


def _only_looked_ahead(earlier: Mark, values: Iterable[Any]) -> bool:
    """Is its one continuation, such as a bootstrap value, in sight and untouched by backward?"""
    nodes = [
        tensor.grad_fn
        for value in values
        for tensor in islice(tensors_in(value, 2), 8)
        if type(tensor) is Tensor and not tensor.retains_grad and tensor.grad_fn
    ]
    for node in islice(graph.walk(nodes, earlier.used_by), LONGEST_WALK):
        mark = node.metadata.get(MARK)
        if mark is not None and mark.since == earlier.used_by and not mark.opaque:
            return graph.FREED not in map(graph.condition, graph.walk([node], mark.since))
    return False


def _has_trained(mark: Mark, layer: Any) -> bool:
    """Was it a training step that spent this mark, and not a look at a gradient?"""
    if is_written_since(mark, layer):
        return True
    if PATCH.on and clock.partial_at <= mark.tick < clock.whole_at:
        return True
    if not (mark.passes.is_trained if mark.passes.needs_hook else mark.tick < clock.accumulated_at):
        return False
    now = gradient_of(layer)
    is_new = (
        not mark.gradient
        or now[:1]
        and (now[0] is not mark.gradient[0] or now[1] != mark.gradient[1])
    )
    if not (now and is_new) or (PATCH.on and mark.tick < min(clock.partial_at, clock.whole_at)):
        return False
    gradients = (
        one.grad for one in own_parameters(layer).values() if one is not None and one.is_leaf
    )
    return any(one is not None and one.any() for one in gradients)  # or it has only been zeroed


def _is_partly_stepped(mark: Mark, layer: Any) -> bool:
    """A backward for just some inputs may still find a way through its graph."""
    pairs = zip(own_parameters(layer).values(), mark.weights, strict=False)
    return any(w is not None and raw_version(w) == then for w, then in pairs)


def refusals(nodes: Iterable[autograd.Node]) -> list[str]:
    """For a backward that has failed: a spent state in its graph that was left attached."""
    for node in nodes:
        mark = node.metadata.get(MARK)
        if mark is not None and mark.refused is not None:
            place, why = mark.refused
            return [f"an old RNN state came in at {place.with_source()}", f"not detached: {why}"]
    return []
