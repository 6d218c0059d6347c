"""The autograd graph's nodes, and the tensors that they have saved."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from itertools import takewhile
from operator import methodcaller
from types import CodeType, FunctionType, ModuleType, NoneType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from safetorch._compat.bytecode import listing, received
from safetorch._compat.lookup import RUN_BACKWARD, find, is_from_torch, is_torchs_code

Node = Any  # a node of the autograd graph; its classes are made at run time
sequence_number = methodcaller("_sequence_nr")  # older nodes have lower ones
next_sequence_number: Callable[[], int] = find("_C._autograd._get_sequence_nr", int)
_graph_task_id: Callable[[], int] = find("_C._current_graph_task_id", lambda: -1)
running_node: Callable[[], Node] = find("_C._current_autograd_node", lambda: None)

# Whether a saved tensor can be looked at without running its unpack hook.
SEES_SAVED_TENSORS = all(
    find(f"_C._autograd.SavedTensor.{name}") for name in ("data", "unpack_hook", "register_hooks")
)


def in_backward() -> bool:
    return _graph_task_id() != -1


class Run(NamedTuple):
    outputs: Any
    inputs: Any
    keeps_graph: bool
    accumulates: bool  # into .grad, as autograd.grad does not


def _running(name: str, frame: Any) -> Any:
    """The innermost frame of torch's function of this name, from `frame` outwards."""
    while frame is not None and frame.f_code.co_qualname != name:
        frame = frame.f_back
    return frame


def _run_around(start: Any) -> Run | None:
    if (frame := _running(RUN_BACKWARD.partition(":")[2], start)) is None:
        return None
    args, kwargs = received(frame)
    return Run(args[0], args[4], args[2], bool(kwargs.get("accumulate_grad")))


def running_backward() -> Run | None:
    """For a hook: the call that has started it. A device's nodes run on another thread."""
    return _run_around(sys._getframe()) or next(
        filter(None, map(_run_around, sys._current_frames().values())), None
    )


def in_custom_forward() -> bool:
    """An autograd.Function's forward runs with both grad modes off, and no_grad ends only one."""
    return not find("_C._is_fwd_grad_enabled", lambda: True)()


def inputs_of_custom_forward() -> Any:
    """What the innermost running autograd.Function was applied to."""
    frame = _running("Function.apply", sys._getframe())
    return received(frame)[0] if frame is not None else ()


def in_forward_ad() -> bool:
    return getattr(torch.autograd.forward_ad, "_current_level", -1) >= 0


def saving_through_hooks() -> bool:
    """Are saved-tensor hooks active, as they are inside a checkpoint?"""
    hooks = find("_C._autograd")
    try:
        if hooks._saved_tensors_hooks_is_enabled():
            try:
                hooks._saved_tensors_hooks_disable("")  # refuses while any are active
            finally:
                hooks._saved_tensors_hooks_enable()
    except (RuntimeError, AttributeError):
        return True
    return False


def has_users_pack_hook() -> bool:
    top = find("_C._autograd._top_saved_tensors_default_hooks")
    if top is None:  # older torch does not tell whose they are
        return saving_through_hooks()
    hooks = top(True)
    return bool(hooks) and not is_from_torch(hooks[0])


def in_recomputation() -> bool:
    """Is a non-reentrant checkpoint running its function again, to refill the first run's graph?"""
    return in_backward() and saving_through_hooks()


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


def _slots(node: Node) -> Iterator[tuple[str, Any]]:
    for name in slot_names(node):
        try:
            slots = raw_slots(node, name)
        except RuntimeError:
            continue
        for slot in slots:
            yield name, slot


def unhooked_slots(node: Node) -> Iterator[tuple[str, Any, Tensor]]:
    """Name, slot and tensor for what a node has saved and still holds itself."""
    for name, slot in _slots(node):
        if slot.unpack_hook is None and (data := slot.data) is not None:
            yield name, slot, data


def has_saved(node: Node) -> bool:
    """May it hold any tensor? A pack hook may be asking, before the slots are filled."""
    return saving_through_hooks() or any(_slots(node))


def held_tensors(node: Node) -> Iterator[tuple[str, Tensor, bool]]:
    """The same with what pack hooks have returned, and whether each is one of those."""
    for name, slot in _slots(node):
        data = slot.data
        for item in data if type(data) in (tuple, list) else (data,):
            if issubclass(type(item), Tensor):
                yield name, item, slot.unpack_hook is not None


probing = ContextVar("safetorch_probing", default=False)  # tells our own hooks it is no backward


def unpack_error(node: Node, name: str) -> str:
    """What backward would say on reading these saved tensors. It runs their hooks, if any."""
    if is_custom(node) and getattr(node._forward_cls, "clear_saved_tensors_on_access", False):
        return ""  # a look would use them up
    token = probing.set(True)
    try:
        getattr(node, "saved_tensors" if is_custom(node) else "_saved_" + name)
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


def is_custom(node: Node) -> bool:
    """Is this the node of someone's autograd.Function?"""
    return hasattr(node, "needs_input_grad")


_VALUES = (int, float, bool, str, NoneType, torch.Size, torch.dtype, torch.device)


def own_backward(node: Any) -> Any:
    """A custom Function's backward, inside any of torch's decorators."""
    kind = node._forward_cls
    function = kind.backward if kind.vjp is torch.autograd.Function.vjp else kind.vjp
    return inspect.unwrap(function, stop=lambda one: not is_torchs_code(one))


def reads_just_its_own(node: Any) -> bool:
    """Does this custom Function's backward ask for its saved tensors, before any branch and in no
    `try`, and has it no way to other objects of the program's?"""
    function: Any = own_backward(node)
    if type(function) is not FunctionType or function.__closure__ or function.__defaults__:
        return False
    code, names = function.__code__, function.__globals__
    outer = [names[name] for name in code.co_names if name in names]
    is_closed = all(type(one) in _VALUES for one in vars(node).values()) and all(
        type(one) in _VALUES
        or (type(one) is ModuleType and one.__name__.startswith(("torch", "math")))
        for one in outer
    )
    is_plain = not code.co_exceptiontable and CodeType not in map(type, code.co_consts)
    # These are the tensor's present ones.
    is_plain &= {"requires_grad", "is_leaf", "grad_fn", "retains_grad"}.isdisjoint(code.co_names)
    straight = takewhile(lambda step: step.target is None, listing(code).steps)
    return is_closed and is_plain and any(step.value == "saved_tensors" for step in straight)


def has_node_hooks(node: Node) -> bool:
    """A node lists no hooks, but a new one's handle leads to the dict that holds them all."""
    for register in (node.register_hook, node.register_prehook):
        with register(print) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


def is_unset(node: Node, name: str) -> bool:
    return getattr(node, "_saved_" + name, None) is None


SEES_RESULT_SHAPES = hasattr(torch.autograd.graph.Node, "_input_metadata")


def viewed_shapes(node: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes before and after a view or reshape, and two empty ones for any other node."""
    is_view = re.match("(Unsafe)?View|ReshapeAlias", node.name()) and not is_custom(node)
    if not (is_view and SEES_RESULT_SHAPES):
        return (), ()
    return tuple(node._saved_self_sym_sizes), tuple(node._input_metadata[0].shape)


def squeezed_shape(node: Any) -> tuple[int, ...]:
    """The shape that a squeeze() without an argument was called on; empty for any other node."""
    return tuple(node._saved_self_sym_sizes) if node.name() == "SqueezeBackward0" else ()


def reads_saved_slots(code: CodeType) -> bool:
    """A node's _raw_saved_* attributes pass torch's version check by, as does a _saved_*.data."""
    prefixes = ("_raw_saved_", "_saved_") if "data" in code.co_names else "_raw_saved_"
    return any(name.startswith(prefixes) for name in code.co_names)
