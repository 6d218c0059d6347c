"""What a failed call may have done already, and a retry would do a second time."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from safetorch._call import Call

_PURE = ("_WeightNorm", "_Orthogonal")  # torch's parametrizations that keep no state


def obstacle(call: Call) -> str:
    """Why this call cannot be made again, if it cannot."""
    layer = call.get("self")
    if isinstance(layer, nn.Module) and any(map(_computes_weights, layer.modules())):
        return "the layer computes its weights, and a retry could repeat a random draw or an update"
    indices = call.tensor("input")
    is_valid = indices is not None and indices.dtype in (torch.int64, torch.int32)
    if call.get("max_norm") is not None and is_valid:
        return "max_norm may have rescaled the table already, and a retry would do so again"
    return ""


def _computes_weights(layer: Any) -> bool:
    for chain in layer._modules.get("parametrizations", {}).values():
        for step in chain:
            name = type(step).__name__
            if name not in _PURE and not (name == "_SpectralNorm" and not step.training):
                return True
    own = (kind for kind in type(layer).__mro__ if not kind.__module__.startswith("torch."))
    return any(
        name == "_conv_forward" or (isinstance(member, property) and "weight" in name)
        for kind in own
        for name, member in vars(kind).items()
    )
