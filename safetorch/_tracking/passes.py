"""The backwards that have gone through one sequence of an RNN's calls.

The swap has no guard on backward. A gradient for the layer's weights reaches the first call of a
sequence, so a hook there tells a training step from a mere write or a look at a gradient.
"""

from typing import Any

import torch

from safetorch._compat.autograd import running_backward
from safetorch._tracking.history import is_for_weights


class Passes:
    def __init__(self) -> None:
        self.for_weights = 0  # it rises with each such backward
        self.is_freed = self.is_trained = False  # the second, if by one that wrote to .grad

    def note(self, gradients: Any) -> None:
        if torch.compiler.is_compiling() or (run := running_backward()) is None:
            return
        self.for_weights += is_for_weights(run.inputs)
        if not (run.keeps_graph or self.is_freed):
            self.is_freed, self.is_trained = True, run.accumulates and is_for_weights(run.inputs)
