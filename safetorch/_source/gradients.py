"""Which tensors the code in sight may ask a gradient for."""

import ast
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

from safetorch._compat.bytecode import by_identity, listing
from safetorch._core.operand import Unknown
from safetorch._core.place import USER, owners
from safetorch._core.tensors import items_of
from safetorch._source.expressions import Expression, opaque, spelling
from safetorch._source.sight import calls_in, sights
from safetorch._source.values import Scope, torch_name

_DIFFERENTIATE = ("grad", "jacobian", "hessian", "vjp", "jvp", "vhp", "hvp", "gradcheck")
_MAKERS = r"(detach|zeros|ones|rand|tensor)\w*"
_WEIGHTS = r"(\b|named_)(param(eter)?|weight)s?(\b|_(ih|hh|hr|g|v|orig))"


def _aliases(frame: FrameType) -> Iterator[str]:
    """Such as torch_grad, after `from torch.autograd import grad as torch_grad`."""
    is_users = owners[frame.f_code.co_filename] is USER
    for name, value in list(dict.items(frame.f_globals)) if is_users else ():
        if torch_name(value.func if type(value) is partial else value) in _DIFFERENTIATE:
            yield name


@by_identity
def _differentiated(code: CodeType, *aliases: str) -> list[Expression]:
    """What it asks a gradient for, where it does not ask for all."""
    steps = listing(code).steps if {*_DIFFERENTIATE} & {*code.co_names} else ()
    imports = (pair for pair in pairwise(steps) if pair[0].op == "IMPORT_FROM")
    aliases += tuple(store.value for load, store in imports if load.value in _DIFFERENTIATE)
    calls = [act for name in {*_DIFFERENTIATE, *aliases} for act in calls_in(code, name)]
    given = [[*act.operands[1:2], act.keywords.get("inputs", opaque())][0] for act in calls]
    chosen = (act.keywords.get("inputs") for act in calls_in(code, "backward"))
    return given + list(filter(None, chosen))


def asks_for_some_gradients(code: CodeType) -> bool:
    return bool(_differentiated(code))


def _items(node: Expression) -> list[Expression]:
    """Each is judged alone: [h, *model.parameters()] holds more than weights."""
    parts = [node.left, node.right] if type(node) is ast.BinOp else getattr(node, "elts", None)
    return [node] if parts is None else [one for part in parts for one in _items(part)]


@by_identity
def _wanted(code: CodeType, *aliases: str) -> list[Expression]:
    """That, and what it calls requires_grad_() on, unless those are weights or just made."""
    switched_on = [
        act.callee.value
        for act in calls_in(code, "requires_grad_")
        if type(act.callee) is ast.Attribute
        and all(getattr(one, "value", 1) for one in (*act.operands, *act.keywords.values()))
    ]
    nodes = [one for node in _differentiated(code, *aliases) for one in _items(node)] + switched_on
    others = (one for one in nodes if not re.search(_WEIGHTS, spelling(code, one)))
    return [_uncloned(one) for one in others if not _is_just_made(one)]


def _is_just_made(node: Any) -> bool:
    """As by `x.detach().clone()` or `torch.randn(3).to(device)`, but not `h + torch.randn(3)`."""
    while type(node) is ast.Call:
        if re.fullmatch(_MAKERS, getattr(node.func, "attr", getattr(node.func, "id", ""))):
            return True
        node = getattr(node.func, "value", None)
    return False


def _uncloned(node: Any) -> Expression:
    """A clone keeps its source's graph."""
    is_clone = type(node) is ast.Call and getattr(node.func, "attr", "") == "clone"
    return node.func.value if is_clone and not node.args else node


def wanted_values(frames: Sequence[FrameType]) -> Iterator[Any]:
    """Whatever a gradient may be wanted for. It is unknown, unless its function is running."""
    running = {id(frame.f_code): frame for frame in frames}
    files = {id(frame.f_globals): frame for frame in frames}
    aliases = [name for frame in files.values() for name in _aliases(frame)]
    for code in (code for sight in sights(frames) for code in sight.codes):
        for node in _wanted(code, *aliases):
            value = Scope(running[id(code)])[node] if id(code) in running else Unknown()
            yield from items_of(value) if type(value) in (list, tuple) else [value]
