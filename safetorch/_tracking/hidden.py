"""Tensors saved by an in-place operation on a view, as by ReLU(inplace=True) on a 3-D Linear.

torch wraps that operation's node in a CopySlices, which shows no saved tensors. So what was saved
is worked out from the reference counts before and after the call, and noted on the wrapper.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safetorch._compat import memory
from safetorch._compat.autograd import Node, saving_through_hooks
from safetorch._compat.tracing import is_tracing
from safetorch._core.tensors import PLAIN, Geometry
from safetorch._tracking.graph import anchored
from safetorch._tracking.history import clock

_KEY = "safetorch.saved"


class Saved(NamedTuple):
    counter: Tensor
    storage: weakref.ref[torch.UntypedStorage]
    geometry: Geometry
    version: int
    root: int
    address: int  # 0 for the write's own result, of which torch saves a copy
    tick: int


def watch(view: Tensor, operands: Any) -> Callable[[Any], None]:
    """Call this before the write, and what it returns after."""
    holders = memory.storage_holders(view)
    # A leaf's count also rises when the graph first takes it in.
    once = {id(t): t for t in operands}.values()
    tensors = (t for t in once if type(t) in PLAIN and not memory.is_learning_leaf(t))
    before = [(t, memory.use_count(t), memory.version(t)) for t in tensors]

    def finish(result: Any) -> None:
        saved = [
            (t, version, memory.address(t))
            for t, uses, version in before
            for _ in range(memory.use_count(t) - uses)
        ]
        if memory.storage_holders(view) > holders:
            saved.append((view, memory.raw_version(view), 0))
        # With hooks active, as in a checkpoint, torch compares no versions and needs no help.
        if saved and not (saving_through_hooks() or is_tracing()):
            with memory.undispatched():
                notes = [_note(*entry) for entry in saved if memory.has_own_memory(entry[0])]
            anchored(memory.root_of(view).grad_fn).metadata[_KEY] = notes

    return finish


def _note(tensor: Tensor, version: int, address: int) -> Saved:
    storage, root = weakref.ref(tensor.untyped_storage()), memory.address(memory.root_of(tensor))
    counter = memory.counter_of(tensor)
    return Saved(counter, storage, Geometry.of(tensor), version, root, address, clock.ticks)


def is_wrapper(node: Node) -> bool:
    return type(node).__name__ == "CopySlices"


def may_have_been_freed(node: Node, tick: int) -> bool:
    """By a backward before this tick. The notes outlast the node's hold on its tensors."""
    return any(saved.tick < tick for saved in node.metadata[_KEY])


def outdated_in(node: Node) -> Iterator[tuple[Tensor, Saved]]:
    """For each tensor written since: an alias of it, and what was noted."""
    if is_wrapper(node):
        for saved in node.metadata.get(_KEY, ()):
            storage = saved.storage()
            if storage is not None and memory.raw_version(saved.counter) != saved.version:
                alias = saved.counter.detach()
                alias.data = saved.geometry.over(storage)
                yield alias, saved
