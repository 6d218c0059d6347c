"""The last few backward passes and optimizer steps, for later messages."""

import sys
import weakref
from collections import deque
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

from torch import is_grad_enabled, nn
from torch.overrides import has_torch_function_unary

from safetorch._compat.autograd import sequence_number
from safetorch._core.place import Place, user_place
from safetorch._core.row import Args, Kwargs

OPTIMIZERS = "torch.optim"


class Backward(NamedTuple):
    place: Place
    sequence_number: int  # nodes made before it have lower numbers
    root_number: int
    is_partial: bool  # it was for some inputs only, as autograd.grad is


class Step(NamedTuple):
    optimizer: weakref.ref[Any]
    place: Place
    tick: int


class _Clock:
    __slots__ = (
        "accumulated_at",
        "backward_at",
        "cut_at",
        "has_cut",
        "partial_at",
        "retained_at",
        "stepped_at",
        "ticks",
        "whole_at",
    )

    def __init__(self) -> None:
        self.ticks = 0  # while this stands still, under patch(), no graph has been spent
        self.backward_at = 0  # the sequence number at the last backward that freed its graph
        self.stepped_at = self.retained_at = 0  # the ticks of the last step and kept graph
        self.whole_at = self.partial_at = 0  # the tick of the last such backward of each kind
        self.accumulated_at = 0  # that of the last backward that wrote to .grad
        self.has_cut = False  # has any RNN state been detached?
        self.cut_at = -1  # the tick of the last RNN state that was detached with its graph kept


clock = _Clock()
_backwards: deque[Any] = deque(maxlen=32)  # only those that freed their graph, as bare tuples
_steps: dict[int, Any] = {}  # each optimizer's last step


def begin() -> None:
    clock.ticks += 1
    _backwards.clear()
    _steps.clear()


def is_for_weights(inputs: Any) -> bool:
    """Could a backward for these inputs belong to a training step?"""
    return not inputs or any(isinstance(one, nn.Parameter) for one in inputs)


def note_backward(first_output: Any, number: int, is_partial: bool) -> None:
    clock.backward_at = number
    if is_partial:
        clock.partial_at = clock.ticks
    else:
        clock.whole_at = clock.ticks
    node = getattr(first_output, "grad_fn", None)
    if node is not None:
        _backwards.append((user_place(sys._getframe()), number, sequence_number(node), is_partial))


def backwards() -> list[Backward]:
    return [Backward(*entry) for entry in list(_backwards)]


def note_step(args: Args, kwargs: Kwargs) -> None:
    clock.stepped_at = clock.ticks = clock.ticks + 1
    optimizer = args[0]
    _steps.pop(id(optimizer), None)  # so that the newest comes last
    _steps[id(optimizer)] = (weakref.ref(optimizer), user_place(sys._getframe()), clock.ticks)
    if len(_steps) > 32:
        _steps.pop(next(iter(_steps)), None)


def steps() -> list[Step]:
    """Each optimizer's last, newest first."""
    return [Step(*entry) for entry in reversed(list(_steps.values()))]


def outside_steps(original: Any, guard: Callable[..., Any]) -> Callable[..., Any]:
    """The __get__ of an in-place method, which hands torch's optimizers the unguarded one.

    Their writes are most of a program's, and `note_step` covers them all. Only a write to an
    expanded parameter fails in a way that a rule explains.
    """

    def bind(self: Any, tensor: Any, kind: Any = None) -> Any:
        if tensor is None:
            return self
        if not is_grad_enabled() and sys._getframe(1).f_globals.get("__package__") == OPTIMIZERS:
            try:
                if not has_torch_function_unary(tensor) and tensor.is_contiguous():
                    return original.__get__(tensor)
            except RuntimeError:
                pass  # some sparse layouts cannot tell
        return MethodType(guard, tensor)

    return bind
