"""The backwards that have gone through one sequence of an RNN's calls.

They tell a training step from a mere write, or a look at a gradient. The swap has no guard on
backward; but a gradient for the layer's weights reaches a sequence's first call, which gets a hook.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from safetorch._compat.autograd import Run, running_backward
from safetorch._compat.layers import own_parameters
from safetorch._compat.memory import has_own_memory, is_stand_in, undispatched, unobserved
from safetorch._core.failures import own_failure
from safetorch._core.switch import PATCH
from safetorch._core.tensors import bits
from safetorch._tracking import graph
from safetorch._tracking.history import clock, is_for_weights

MARK = "safetorch.state"  # the key of a call's `marks.Mark`, in its nodes' metadata
# The layers whose state has gone on across a training step, where the fix would have detached it.
crossed_a_step: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Passes:
    def __init__(self, layer: weakref.ref[Any]) -> None:
        self.layer = layer
        self.is_continued = False  # by a call, after one of them
        self._sums: list[int] = []  # of the bits of each weight
        self.needs_hook = not PATCH.on
        self.for_weights = 0  # it rises with each such backward; under patch(), each kept one
        self.is_freed = self.is_trained = False  # the second, if by one that wrote to .grad
        if PATCH.on:
            unhooked.add(self)

    def spans_a_reset(self) -> bool:
        """Ask before a backward. Gradients that are added up stay; if they have gone since the last
        one, a training step has ended unseen, or was skipped."""
        if not self.is_continued or (layer := self.layer()) is None:
            return False
        weights = (one for one in own_parameters(layer).values() if one is not None)
        with unobserved():
            gradients = (one.grad for one in weights if one.is_leaf and one.requires_grad)
            present = (one for one in gradients if one is not None)
            return not any(one.is_meta or is_stand_in(one) or one.any() for one in present)

    def meets_other_weights(self) -> bool:
        """Than when this was first asked. A fused kernel, or a write to .data, moves no version."""
        weights = own_parameters(self.layer()).values() if self.layer() is not None else ()
        with unobserved(), undispatched():
            present = (one for one in weights if one is not None and has_own_memory(one))
            sums = [int(bits(one.detach()).sum()) for one in present]
        self._sums = self._sums or sums
        return self.is_continued and self._sums != sums

    def count(self) -> None:
        if (layer := self.layer()) is not None and self.spans_a_reset():
            crossed_a_step[id(layer)] = layer
        self.for_weights += 1

    def hook(self, gradients: Any) -> None:
        if torch.compiler.is_compiling():  # compiled autograd then leaves it out of its graph
            return
        try:
            if (run := running_backward()) is not None:
                self._note(run)
        except Exception as ours:  # a backward that is not counted spends no state
            own_failure(ours)

    def _note(self, run: Run) -> None:
        if run.keeps_graph:
            clock.retained_at = clock.ticks or 1  # the swap has no other sign of it
        if is_for_weights(run.inputs):
            self.count()
        if not (run.keeps_graph or self.is_freed):
            self.is_freed, self.is_trained = True, run.accumulates and is_for_weights(run.inputs)


unhooked: weakref.WeakSet[Passes] = weakref.WeakSet()


def note_kept(outputs: Iterable[Any]) -> None:
    """For a backward for weights that keeps its graph, under patch()."""
    unmet = set(unhooked)
    with unobserved():
        for node in graph.walk(graph.roots_of(outputs)) if unmet else ():
            if (mark := node.metadata.get(MARK)) is not None and mark.passes in unmet:
                mark.passes.count()
                unmet.remove(mark.passes)
                if not unmet:
                    return
