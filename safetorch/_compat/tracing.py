"""Whether torch is recording the program, and keeping safetorch out of the recording."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from safetorch._compat.bytecode import variables
from safetorch._compat.lookup import find

_dispatch_mode = find("_C._get_dispatch_mode", lambda key: None)
_TRACING_MODES = [
    key
    for name in ("FAKE", "PROXY")
    if (key := find(f"_C._TorchDispatchModeKey.{name}")) is not None
]


def is_tracing() -> bool:
    """Is torch recording the program (compile, export, trace) instead of running it?"""
    return bool(
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
        or any(map(_dispatch_mode, _TRACING_MODES))
    )


def has_users_mode() -> bool:
    """Is a function or dispatch mode active that is not torch's own, such as a default device?"""
    modes = find("overrides._get_current_function_mode_stack", list)()
    modes += find("utils._python_dispatch._get_current_dispatch_mode_stack", list)()
    return any(not type(mode).__module__.startswith("torch.") for mode in modes)


def has_dispatch_mode() -> bool:
    """Also one of torch's own, such as FlopCounterMode or a selective checkpoint's."""
    return bool(find("utils._python_dispatch._get_current_dispatch_mode_stack", list)())


def is_capturing(tensor: Tensor) -> bool:
    """Is a CUDA graph being captured, so that a synchronisation would be an error?"""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _frame_skipper() -> Callable[[CodeType], Any]:
    frames = find("_C._dynamo.eval_frame")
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
        builtins = find("jit._builtins")
        if operator := builtins._find_builtin(original):
            builtins._register_builtin(guard, operator)


def hide_package_from_dynamo() -> None:
    """Between two compiled graphs, dynamo would try to compile the rules that a guard runs."""
    for name, module in list(sys.modules.items()):
        if name.startswith("safetorch._") and module.__name__ == name:
            _hide_in(list(vars(module).values()), name)


def _hide_in(values: Iterable[Any], module: str) -> None:
    for value in values:
        kind = type(value)
        if kind is CodeType:
            hide_from_dynamo(value)
            _hide_in([one for one in value.co_consts if type(one) is CodeType], module)
        elif kind is FunctionType:
            if value.__module__ == module:
                _hide_in([value.__code__], module)
        elif kind in (property, classmethod, staticmethod):
            _hide_in([value.fget if kind is property else value.__func__], module)
        elif issubclass(kind, tuple) and hasattr(kind, "_fields"):  # a rule holds its function
            _hide_in(value, module)
        elif issubclass(kind, type) and value.__module__ == module:
            _hide_in(vars(value).values(), module)


def with_dropped_arguments(frame: Any, func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Some of torch's functions hand __torch_function__ only a part of their arguments, as l1_loss
    does without its weight. `frame` has called the handler."""
    if frame.f_code.co_name != "handle_torch_function":
        return kwargs or {}
    code = frame.f_back.f_code
    if code.co_name != getattr(func, "__name__", ""):
        return kwargs or {}
    first = (
        code.co_argcount if code.co_flags & inspect.CO_VARARGS else min(len(args), code.co_argcount)
    )
    names = code.co_varnames[first : code.co_argcount + code.co_kwonlyargcount]
    given = variables(frame.f_back)
    return {name: given[name] for name in names if name in given} | (kwargs or {})
