"""Finding torch's private API. Each name is optional, and a missing one costs one feature."""

import os
from operator import attrgetter
from typing import Any

import torch


def find(path: str, fallback: Any = None) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return fallback


def is_from_torch(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("torch.")


def is_torchs_code(function: Any) -> bool:
    """Unlike its __module__, this shows through functools.wraps."""
    code = getattr(function, "__code__", None)
    return code is not None and code.co_filename.startswith(torch.__path__[0] + os.sep)


def is_operator(function: Any) -> bool:
    """Is it from torch.ops, where extensions register theirs?"""
    return type(function).__module__ == "torch._ops"


# The private callables that the table guards. One that this release lacks is skipped there.
MAKE_GRADS = "torch.autograd:_make_grads"
RUN_BACKWARD = "torch.autograd:_engine_run_backward"
AFTER_STEP = "torch.optim:Optimizer._optimizer_step_code"
FUSED_STEPS = "_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_"
NORM_BASES = "modules.batchnorm._BatchNorm modules.instancenorm._InstanceNorm"
NATIVE_FUNCTIONALS = "torch._C._nn"
# torch keeps one builtin under several of these, and compares them with `is`.
NAMESPACES = (torch, torch.nn.functional, find("_C._nn", torch))
VARIABLE_FUNCTIONS = find("_VF")  # where F.dropout(inplace=True) finds its in-place function


WORKER_MODULE = "torch.utils.data._utils.worker"  # its ExceptionWrapper turns errors into text
COLLATE_MODULE = "torch.utils.data._utils.collate"


COMPILER = "torch._dynamo"


# On half input with float32 statistics: pytorch/pytorch#154887, mended in November 2025.
MPS_NORM_ABORTS = torch.__version__ < "2.10"
