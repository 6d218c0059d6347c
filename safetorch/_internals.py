"""Every private torch API that safetorch reads. Each is optional and costs one feature.

The private functions that are guarded are named in the table; a missing one is skipped there.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from operator import attrgetter
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

Node = Any  # a node of the autograd graph; its classes are made at run time


def _find(path: str, fallback: Any = None) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return fallback


# Inside this context, __torch_function__ modes and subclasses do not see what we look at.
unobserved: Callable[[], Any] = _find("_C.DisableTorchFunction", contextlib.nullcontext)
undispatched: Callable[[], Any] = _find("_C._DisableTorchDispatch", contextlib.nullcontext)
RawTensor: Any = Tensor.__mro__[1]  # the methods that patch() does not replace

next_sequence_number: Callable[[], int] = _find("_C._autograd._get_sequence_nr", int)
_graph_task_id: Callable[[], int] = _find("_C._current_graph_task_id", lambda: -1)
_storage_use_count = _find("_C._storage_Use_Count")
_is_wrapped = _find("_C._functorch.is_functorch_wrapped_tensor", lambda tensor: False)
_is_functional = _find("_is_functional_tensor", lambda tensor: False)
_dispatch_mode = _find("_C._get_dispatch_mode", lambda key: None)
_TRACING_MODES = [
    key
    for name in ("FAKE", "PROXY")
    if (key := _find(f"_C._TorchDispatchModeKey.{name}")) is not None
]
_autocast_anywhere: Callable[[], bool] = _find("_C._is_any_autocast_enabled", bool)

# Whether a saved tensor can be looked at without running its unpack hook.
SEES_SAVED_TENSORS = all(
    _find(f"_C._autograd.SavedTensor.{name}") for name in ("data", "unpack_hook", "register_hooks")
)


def is_tracing() -> bool:
    """Is torch recording the program (compile, export, trace) instead of running it?"""
    return bool(
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
        or any(map(_dispatch_mode, _TRACING_MODES))
    )


def is_stand_in(tensor: Tensor) -> bool:
    """Fake and distributed tensors: reading one fails, or starts a collective on one rank."""
    kind = type(tensor)
    return hasattr(kind, "__tensor_flatten__") or kind.__name__ in (
        "FakeTensor",
        "FunctionalTensor",
    )


def has_own_memory(tensor: Tensor) -> bool:
    """Do this tensor's sizes and strides describe real bytes in its storage?"""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and (tensor.is_cpu or tensor.device.type in ("cuda", "xpu", "mps"))
        and not (tensor.is_nested or tensor.is_quantized or _is_wrapped(tensor))
        and not (_is_functional(tensor) or tensor._is_zerotensor())
    )


def in_backward() -> bool:
    return _graph_task_id() != -1


def in_autocast() -> bool:
    return _autocast_anywhere()


def in_forward_ad() -> bool:
    return getattr(torch.autograd.forward_ad, "_current_level", -1) >= 0


def is_capturing(tensor: Tensor) -> bool:
    """Is a CUDA graph being captured, so that a synchronisation would be an error?"""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, number: int) -> None:
    setter = torch._C._autograd._unsafe_set_version_counter
    try:
        setter((tensor,), (number,))
    except TypeError:  # older torch takes one tensor at a time
        setter(tensor, number)  # type: ignore[arg-type]


def storage_holders(tensor: Tensor) -> int:
    """How many tensors share this one's storage, itself included."""
    storage = tensor.untyped_storage()  # counts as one more for as long as it is held here
    return _storage_use_count(storage._cdata) - 1  # type: ignore[no-any-return]


def _counts_holders() -> bool:
    """Tried rather than assumed: a count that ran low would let a view's copy lose a write."""
    with contextlib.suppress(Exception), unobserved(), undispatched():
        one = torch.empty(1, device="cpu")
        alone, alias = storage_holders(one), one.detach()
        return (alone, storage_holders(alias), one._use_count()) == (1, 2, 1)  # type: ignore[attr-defined]
    return False


COUNTS_HOLDERS = _counts_holders()


def _frame_skipper() -> Callable[[CodeType], Any]:
    frames = _find("_C._dynamo.eval_frame")
    with contextlib.suppress(AttributeError, TypeError):
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        set_strategy = frames.set_code_exec_strategy
        return lambda code: set_strategy(code, strategy)
    return getattr(frames, "skip_code", id)


# After a graph break, dynamo runs such code as it is instead of compiling it.
hide_from_dynamo = _frame_skipper()


# The functions through which TorchScript and dynamo read a user's function, and their parameter.
SOURCE_READERS = {"get_jit_def": "fn", "InstructionTranslatorBase.__init__": "f_code"}


def forget_signature(function: object) -> None:
    """Dynamo remembers a function's parameters, and would bind them to its new code."""
    module = sys.modules.get("torch._dynamo.variables.functions")
    getattr(module, "_spec_cache", {}).pop(function, None)


def register_with_jit(guard: object, original: object) -> None:
    """Tell TorchScript, which knows operators by id(), that the guard is the same operator."""
    with contextlib.suppress(AttributeError):
        builtins = _find("jit._builtins")
        if operator := builtins._find_builtin(original):
            builtins._register_builtin(guard, operator)


def saving_through_hooks() -> bool:
    """Are saved-tensor hooks active, as they are inside a checkpoint?"""
    hooks = _find("_C._autograd")
    try:
        if hooks._saved_tensors_hooks_is_enabled():
            try:
                hooks._saved_tensors_hooks_disable("")  # refuses while any are active
            finally:
                hooks._saved_tensors_hooks_enable()
    except (RuntimeError, AttributeError):
        return True
    return False


# Weak, because every compiled graph and every local custom Function makes a class.
_slot_names: WeakKeyDictionary[type, tuple[str, ...]] = WeakKeyDictionary()


def slot_names(node: Node) -> tuple[str, ...]:
    """The names under which this kind of node saves tensors."""
    kind, prefix = type(node), "_raw_saved_"
    names = _slot_names.get(kind)
    if names is None:
        names = tuple(name.removeprefix(prefix) for name in dir(kind) if name.startswith(prefix))
        _slot_names[kind] = names
    return names


def raw_slots(node: Node, name: str) -> tuple[Any, ...]:
    """The SavedTensor objects under one name. Raises if they are a list that has been freed."""
    raw = getattr(node, "_raw_saved_" + name)
    return raw if isinstance(raw, tuple) else (raw,)


def unhooked_slots(node: Node) -> Iterator[tuple[str, Any, Tensor]]:
    """Name, slot and tensor for what a node has saved and still holds itself."""
    for name in slot_names(node):
        try:
            slots = raw_slots(node, name)
        except RuntimeError:
            continue
        for slot in slots:
            if slot.unpack_hook is None and (data := slot.data) is not None:
                yield name, slot, data


probing = ContextVar("safetorch_probing", default=False)  # tells our own hooks it is no backward


def unpack_error(node: Node, name: str) -> str:
    """What backward would say on reading these saved tensors. It runs their hooks, if any."""
    token = probing.set(True)
    try:
        getattr(node, "saved_tensors" if hasattr(node, "needs_input_grad") else "_saved_" + name)
    except RuntimeError as error:
        return str(error)
    finally:
        probing.reset(token)
    return ""


def saved_versions(error: str) -> tuple[list[int], int, int] | None:
    """The shape, present version and saved version in torch's error for an outdated tensor."""
    found = re.search(r"\[([\d, ]*)\]\].* is at version (\d+); expected version (\d+)", error)
    if found is None:
        return None
    return [int(size) for size in re.findall(r"\d+", found[1])], int(found[2]), int(found[3])
