"""The backwards that have gone through one sequence of an RNN's calls.

They tell a training step from a mere write, or a look at a gradient. The swap has no guard on
backward; but a gradient for the layer's weights reaches a sequence's first call, which gets a hook.
"""

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import torch

from safetorch._compat.autograd import running_backward
from safetorch._compat.memory import unobserved
from safetorch._core.switch import PATCH
from safetorch._tracking import graph
from safetorch._tracking.history import is_for_weights

MARK = "safetorch.state"  # the key of a call's `marks.Mark`, in its nodes' metadata


class Passes:
    def __init__(self) -> None:
        self.needs_hook = not PATCH.on
        self.for_weights = 0  # it rises with each such backward; under patch(), each kept one
        self.is_freed = self.is_trained = False  # the second, if by one that wrote to .grad
        if PATCH.on:
            unhooked.add(self)

    def hook(self, gradients: Any) -> None:
        if torch.compiler.is_compiling() or (run := running_backward()) is None:
            return
        self.for_weights += is_for_weights(run.inputs)
        if not (run.keeps_graph or self.is_freed):
            self.is_freed, self.is_trained = True, run.accumulates and is_for_weights(run.inputs)


unhooked: WeakSet[Passes] = WeakSet()


def note_kept(outputs: Iterable[Any]) -> None:
    """For a backward for weights that keeps its graph, under patch()."""
    unmet = set(unhooked)
    with unobserved():
        for node in graph.walk(graph.roots_of(outputs)) if unmet else ():
            if (mark := node.metadata.get(MARK)) is not None and mark.passes in unmet:
                mark.passes.for_weights += 1
                unmet.remove(mark.passes)
                if not unmet:
                    return
