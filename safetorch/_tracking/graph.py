"""Reading the autograd graph, without recursion and without running anyone's hooks."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from safetorch._compat import autograd
from safetorch._compat.autograd import Node, slot_names, unhooked_slots
from safetorch._compat.memory import base_of, root_of
from safetorch._core.tensors import share_storage

FREED, OUTDATED, LIVE = "freed", "outdated", "live"

# Newer torch frees nodes that Python has seen by recursion, and some 25,000 in a chain overflow
# the C stack. Where a node's metadata holds its children too, Python drops the last reference to
# them, and Python unwinds nested containers without recursing deeply.
_SAFE_DEPTH = 1000


def roots_of(outputs: Iterable[Any]) -> list[autograd.Node]:
    """The nodes of tensors, or of gradient edges."""
    nodes = (out.grad_fn if isinstance(out, Tensor) else out.node for out in outputs)
    return [node for node in nodes if node is not None]


def anchored(node: Node) -> Node:
    """Call this on a node that is looked at while the program runs, and may be one of a chain."""
    node.metadata["safetorch.edges"] = node.next_functions
    return node


def saved_results(tensor: Tensor) -> int:
    """1 if the operation that made this tensor has saved it, as relu and exp do."""
    node = tensor.grad_fn
    if node is None or "result" not in slot_names(anchored(node)):
        return 0
    return sum(
        name == "result" and share_storage(data, tensor) for name, _, data in unhooked_slots(node)
    )


def is_hooked_view(tensor: Tensor) -> bool:
    """Has one of the nodes between a view and its base a hook? A write takes them out."""
    node: Node = tensor.grad_fn if base_of(tensor) is not None else None
    end = root_of(tensor).grad_fn
    while node is not None and node is not end and not is_leaf(node):
        if autograd.has_node_hooks(anchored(node)):
            return True
        node = node.next_functions[0][0]
    return False


def is_leaf(node: autograd.Node) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def walk(roots: Iterable[autograd.Node], since: int = 0) -> Iterator[autograd.Node]:
    """Each node once, nearest first, leaving out leaves and nodes numbered below `since`."""
    queue = list(roots)
    seen = set(queue)
    for count, node in enumerate(queue):
        if since and autograd.sequence_number(node) < since:
            continue
        yield node
        edges = node.next_functions
        if count > _SAFE_DEPTH:
            anchored(node)
        for child, _ in edges:
            if child is not None and child not in seen:
                seen.add(child)
                if not is_leaf(child):
                    queue.append(child)


def holds_saved(node: Node, since: int) -> bool:
    """Has this node, or a child made with it, still a tensor? The swap asks at each RNN call."""
    for one, _ in ((node, 0), *node.next_functions) if autograd.SEES_SAVED_TENSORS else ():
        if one is not None and not is_leaf(one) and autograd.sequence_number(one) >= since:
            for _ in unhooked_slots(one):
                return True
    return False


def spared_leaves(roots: list[Node], since: int, state: str) -> set[Node]:
    """Those with no node in this state between them and the roots: their gradients can be had."""
    queue, blocked, leaves = list(roots), [], set()
    seen = set(queue)
    for node in queue:
        if is_leaf(node):
            leaves.add(node)
        elif autograd.sequence_number(node) < since:
            continue
        elif condition(node) == state:
            blocked.append(node)
        else:
            children = {child for child, _ in anchored(node).next_functions} - seen - {None}
            seen |= children
            queue += children
    for node in walk(blocked, since) if leaves else ():
        leaves.difference_update(child for child, _ in node.next_functions)
    return leaves


def condition(node: autograd.Node) -> str | None:
    """The state of what a node has saved, or None if it saved nothing.

    Without SEES_SAVED_TENSORS this runs unpack hooks, so the caller must know there are none.
    """
    state = None
    for name in autograd.slot_names(node):
        try:
            slots = autograd.raw_slots(node, name)
        except RuntimeError:
            return FREED
        if autograd.SEES_SAVED_TENSORS and any(slot.unpack_hook is not None for slot in slots):
            state = LIVE
        elif error := autograd.unpack_error(node, name):
            return OUTDATED if "inplace operation" in error else FREED
        elif autograd.SEES_SAVED_TENSORS:
            state = LIVE if any(slot.data is not None for slot in slots) else state
        elif not autograd.is_unset(node, name):
            state = LIVE
    return state
