"""The value of an expression in a frame, as far as it can be read without running any code."""

import ast
import builtins
import inspect
import operator
import types
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cached_property
from types import (
    BuiltinFunctionType,
    FrameType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safetorch._compat.bytecode import Step, variables
from safetorch._compat.disguise import StandIn, unwrapped
from safetorch._compat.layers import REGISTRIES, children, has_buffer_hooks, members
from safetorch._compat.memory import unobserved
from safetorch._core.operand import Unknown, device_of
from safetorch._core.row import Args, Kwargs
from safetorch._source.expressions import OPERATOR_NAMES, Expression, is_opaque
from safetorch._source.inference import is_basic_index, result_of

_NUMBERS = (int, float, bool)
_TENSOR_FACTS = ("shape", "dtype", "ndim", "requires_grad")
# Descriptors of Python's own, which only read a field.
_FIELDS = (types.MemberDescriptorType, type(vars(Step)["op"]))


_module_dict = vars(ModuleType)["__dict__"].__get__


class Method(NamedTuple):
    """A method of a tensor, or of a value that is not known."""

    owner: Any
    name: str


def is_a(value: Any, kind: Any) -> bool:
    """isinstance() would ask the value for its __class__."""
    return issubclass(type(value), kind)


def is_immutable(container: Any) -> bool:
    options = vars(type(container)).get("__dataclass_params__")
    return is_a(container, tuple) or getattr(options, "frozen", False)


def has_setter(container: Any, attribute: str = "") -> bool:
    """Would an assignment to one of its attributes or items run code that is not torch's?

    One to a layer's parameter counts too, since torch refuses most of those.
    """
    kind = type(container)
    descriptor = type(inspect.getattr_static(kind, attribute, None))
    names: Any = ((kind, "__setattr__"), (kind, "__setitem__"), (descriptor, "__set__"))
    if attribute and is_a(container, nn.Module):
        weights, buffers = (vars(container).get(name, ()) for name in REGISTRIES[:2])
        if attribute in weights or (attribute in buffers and has_buffer_hooks()):
            return True
        names += ((kind, "register_buffer"),) * (attribute in buffers)
    setters = (inspect.getattr_static(owner, name, None) for owner, name in names)
    is_own = (type(one) is FunctionType and not torch_name(one) for one in setters)
    return any(is_own) and not is_immutable(container)


def takes_items(container: Any) -> bool:
    """Is an assignment to one of its attributes or items sure to be allowed?"""
    return not (is_immutable(container) or has_setter(container))


def inert(value: Any) -> Any:
    """The value, unless merely looking at it would run its code, as with a lazy proxy."""
    own = (kind for kind in type(value).__mro__[:-1] if not issubclass(kind, StandIn))
    is_live = any(
        type(vars(kind).get(name)) in (FunctionType, property)
        for kind in own
        for name in ("__getattribute__", "__class__")
    )
    return Unknown() if is_live else value


def torch_name(callee: Any) -> str:
    """The name of one of torch's functions, or nothing for any other value."""
    callee = unwrapped(callee)
    if type(callee) not in (FunctionType, BuiltinFunctionType):
        return ""
    return callee.__name__ if (callee.__module__ or "").partition(".")[0] == "torch" else ""


def attribute(owner: Any, name: str) -> Any:
    if is_a(owner, ModuleType):
        own = _module_dict(owner)  # the swap shows torch's names behind its own
        real = _module_dict(vars(type(owner)).get("__real__", owner))
        return own[name] if name in own else real.get(name, Unknown())
    if type(owner) is Unknown:
        return Method(owner, name) if callable(getattr(Tensor, name, None)) else Unknown()
    found = inspect.getattr_static(owner, name, missing := Unknown())
    if is_a(owner, Tensor) and found is inspect.getattr_static(Tensor, name, None):
        return _of_tensor(owner, name)
    if found is missing and is_a(owner, nn.Module):
        return members(owner).get(name, missing)
    if type(found) is staticmethod:
        return found.__func__
    getter = inspect.getattr_static(type(found), "__get__", None)
    if type(getter) is FunctionType and not is_a(found, StandIn):  # on a class too, it runs
        return missing
    if is_a(owner, type) or not hasattr(type(found), "__get__"):
        return found
    if type(found) in _FIELDS:
        return getattr(owner, name, missing)
    if type(found) is FunctionType:
        return (
            MethodType(found, owner)
            if found is inspect.getattr_static(type(owner), name, None)
            else found
        )
    return missing


def _of_tensor(tensor: Tensor, name: str) -> Any:
    with unobserved():
        if name in _TENSOR_FACTS:
            return getattr(tensor, name) if not tensor.is_nested else Unknown()
        if name == "grad":  # torch warns whoever asks any other tensor
            return tensor.grad if tensor.retains_grad or tensor.is_leaf else None
        if name == "device":
            return device_of(tensor)
        views = {
            "data": ("detach",),
            "mT": ("transpose", -1, -2),
            "T": ("permute", *reversed(range(tensor.dim()))),
        }
    if name in views:
        return result_of(str(views[name][0]), (tensor, *views[name][1:]), {})
    return Method(tensor, name) if callable(getattr(Tensor, name)) else Unknown()


def _item(owner: Any, key: Any) -> Any:
    if is_a(owner, Tensor):
        return result_of("__getitem__", (owner, key), {})
    if type(owner) in (nn.Sequential, nn.ModuleList) and type(key) is int:
        owner = list(children(owner).values())
    elif type(owner) is nn.ModuleDict:
        owner = children(owner)
    getter = inspect.getattr_static(type(owner), "__getitem__", None)
    if is_a(owner, dict) and getter is dict.__getitem__ and type(key) in (str, int):
        return dict.get(owner, key, Unknown())
    if (
        getter in (list.__getitem__, tuple.__getitem__) or type(owner) is torch.Size
    ) and is_basic_index(key):
        with suppress(IndexError, TypeError):
            return owner[key]
    return Unknown()


def _operated(name: str, *sides: Any) -> Any:
    if any(is_a(side, Tensor) for side in sides):
        return result_of(name, sides, {})
    kinds = set(map(type, sides))
    is_small = kinds <= {*_NUMBERS} and (
        name not in ("__pow__", "__lshift__") or abs(sides[1]) < 64
    )
    is_small |= name in ("__eq__", "__ne__") and kinds <= {str, type(None)}
    if is_small or (name == "__add__" and kinds <= {tuple, list, torch.Size}):
        with suppress(ArithmeticError, TypeError, ValueError):
            return getattr(operator, name)(*sides)
    return Unknown()


class Scope:
    """Evaluates expressions in one frame. Each only once, so its value keeps its identity."""

    def __init__(self, frame: FrameType, changed: Collection[str] = ()) -> None:
        self.frame, self.changed = frame, changed  # the names and attributes not to be trusted
        self.known: dict[Expression, Any] = {}

    @classmethod
    def ahead_of(cls, function: FunctionType, owner: Any) -> "Scope":
        """That of a function which is not running: its globals, its closure and its `self`."""
        code = function.__code__
        frame: Any = SimpleNamespace(
            f_code=code, f_globals=function.__globals__, f_builtins=vars(builtins)
        )
        scope = cls(frame)
        scope.variables = dict.fromkeys(code.co_varnames[: owner is not None], owner)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is empty
                scope.variables[name] = cell.cell_contents
        return scope

    @cached_property
    def variables(self) -> dict[str, Any]:
        return {
            name: value for name, value in variables(self.frame).items() if name not in self.changed
        }

    def __getitem__(self, node: Expression) -> Any:
        if node not in self.known:
            self.known[node] = Unknown() if is_opaque(node) else inert(self._evaluate(node))
        return self.known[node]

    def spread(self, nodes: Iterable[Expression]) -> list[Any] | None:
        """The values of a call's arguments or a display's items, if their number is known."""
        values: list[Any] = []
        for node in nodes:
            more = self[node.value] if type(node) is ast.Starred else [self[node]]
            if type(more) not in (list, tuple, torch.Size):
                return None
            values += more
        return values

    def _name(self, name: str) -> Any:
        code = self.frame.f_code
        is_local = name in code.co_varnames or name in code.co_cellvars or name in code.co_freevars
        is_function = code.co_flags & inspect.CO_OPTIMIZED
        if name in self.changed or is_local or (not is_function and name in self.variables):
            return self.variables.get(name, Unknown())
        return dict.get(self.frame.f_globals, name, self.frame.f_builtins.get(name, Unknown()))

    def _evaluate(self, node: Expression) -> Any:
        match node:
            case ast.Constant():
                return node.value
            case ast.Name():
                return self._name(node.id)
            case ast.Attribute() if "." + node.attr not in self.changed:
                return attribute(self[node.value], node.attr)
            case ast.Subscript():
                return _item(self[node.value], self[node.slice])
            case ast.Slice():
                return slice(*(end and self[end] for end in (node.lower, node.upper, node.step)))
            case ast.Tuple() | ast.List() if (items := self.spread(node.elts)) is not None:
                return tuple(items) if type(node) is ast.Tuple else items
            case ast.BinOp():
                return _operated(OPERATOR_NAMES[type(node.op)], self[node.left], self[node.right])
            case ast.Compare():
                return _operated(
                    OPERATOR_NAMES[type(node.ops[0])], self[node.left], self[node.comparators[0]]
                )
            case ast.UnaryOp():
                return _operated(OPERATOR_NAMES[type(node.op)], self[node.operand])
            case ast.Call() if (args := self.spread(node.args)) is not None:
                return self._called(
                    self[node.func],
                    tuple(args),
                    {k.arg or "**": self[k.value] for k in node.keywords},
                )
        return Unknown()

    def _called(self, callee: Any, args: Args, kwargs: Kwargs) -> Any:
        if type(callee) is Method:
            return result_of(callee.name, (callee.owner, *args), kwargs)
        if is_a(callee, nn.Module) or torch_name(callee):
            return result_of(torch_name(callee) or callee, args, kwargs)
        if callee is len and args and (type(args[0]) in (list, tuple) or is_a(args[0], Tensor)):
            return result_of("size", (args[0], 0), {}) if is_a(args[0], Tensor) else len(args[0])
        return Unknown()
