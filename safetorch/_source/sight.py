"""What the user's code may do that no guard sees, and that would tell a repair from its fix.

In sight are the running functions, what is defined inside them, and the user's functions that they
name, however deep. An installed package's functions are in sight only while they run.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

from safetorch._compat.bytecode import Step, by_identity, listing, parameters
from safetorch._compat.memory import WAYS_TO_BASE
from safetorch._core.operand import Unknown
from safetorch._core.place import MACHINERY, USER, owners
from safetorch._core.tensors import items_of
from safetorch._source.expressions import Act, Expression, opaque, program, spelling
from safetorch._source.liveness import REPLACING, RESHAPING, calls_builtin
from safetorch._source.models import functions_beside
from safetorch._source.values import Scope, torch_name

Test = Callable[[CodeType], bool]
_DIFFERENTIATE = ("grad", "jacobian", "hessian", "vjp", "jvp", "vhp", "hvp", "gradcheck")
_NO_STATE = r"\b(detach|clone|zeros|ones|rand|tensor)\w*\(|param|weight"
_LEGACY = r"(Float|Double|Half|BFloat16|Long|Int|Short|Char|Byte|Bool)Tensor"
_HARMLESS_BESIDE_TYPE = (
    r"[A-Z]\w*[a-z]\w*|GRU|LSTM|RNN|list|tuple|dict|set|str|int|float|bool|ndarray"
    r"|__name__|self|print"
)
_UNNAMED_CALLS = ("forward", "__call__")


def _reached(frame: FrameType) -> list[CodeType]:
    helpers = defaultdict(list)
    for function in functions_beside([frame]) if owners[frame.f_code.co_filename] is USER else ():
        if owners[function.__code__.co_filename] is USER:
            helpers[function.__name__].append(function.__code__)
    codes = [frame.f_code]
    for code in codes:
        codes += [one for one in code.co_consts if type(one) is CodeType]
        codes += [one for name in code.co_names + _UNNAMED_CALLS for one in helpers.pop(name, ())]
    return codes


def _differentiates(value: Any) -> bool:
    """As torch_grad does after `from torch.autograd import grad as torch_grad`."""
    return torch_name(value.func if type(value) is partial else value) in _DIFFERENTIATE


class _Sight:
    def __init__(self, frame: FrameType) -> None:
        self.codes = _reached(frame)
        self.answers: dict[Test, bool] = {}
        named = frame.f_globals.items() if owners[frame.f_code.co_filename] is USER else ()
        self.aliases = tuple(name for name, value in list(named) if _differentiates(value))


@by_identity
def _known(code: CodeType) -> list[_Sight]:
    return []


def _sights(frames: Iterable[FrameType]) -> Iterator[_Sight]:
    for frame in frames:
        if owners[frame.f_code.co_filename] is not MACHINERY:
            known = _known(frame.f_code)
            known += () if known else [_Sight(frame)]
            yield known[0]


def is_in_sight(frames: Iterable[FrameType], test: Test) -> bool:
    """Does any code in sight of these frames pass the test?"""
    for sight in _sights(frames):
        if test not in sight.answers:
            sight.answers[test] = any(map(test, sight.codes))
        if sight.answers[test]:
            return True
    return False


def _calls(code: CodeType, name: str) -> list[Act]:
    """Those of a function or a method of this name."""
    acts = program(code).acts.values() if name in code.co_names + code.co_varnames else ()
    return [act for act in acts if name in (getattr(act.callee, k, "") for k in ("attr", "id"))]


@by_identity
def _differentiated(code: CodeType, *aliases: str) -> list[Expression]:
    """What it asks a gradient for, where it does not ask for all."""
    steps = listing(code).steps if {*_DIFFERENTIATE} & {*code.co_names} else ()
    imports = (pair for pair in pairwise(steps) if pair[0].op == "IMPORT_FROM")
    aliases += tuple(store.value for load, store in imports if load.value in _DIFFERENTIATE)
    calls = [act for name in {*_DIFFERENTIATE, *aliases} for act in _calls(code, name)]
    given = [[*act.operands[1:2], act.keywords.get("inputs", opaque())][0] for act in calls]
    chosen = (act.keywords.get("inputs") for act in _calls(code, "backward"))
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
        for act in _calls(code, "requires_grad_")
        if type(act.callee) is ast.Attribute
        and all(getattr(one, "value", 1) for one in (*act.operands, *act.keywords.values()))
    ]
    nodes = [one for node in _differentiated(code, *aliases) for one in _items(node)] + switched_on
    return [node for node in nodes if not re.search(_NO_STATE, spelling(code, node))]


def wanted_values(frames: Sequence[FrameType]) -> Iterator[Any]:
    """Whatever a gradient may be wanted for. It is unknown, unless its function is running."""
    running = {id(frame.f_code): frame for frame in frames}
    for code, aliases in ((code, one.aliases) for one in _sights(frames) for code in one.codes):
        for node in _wanted(code, *aliases):
            value = Scope(running[id(code)])[node] if id(code) in running else Unknown()
            yield from items_of(value) if type(value) in (list, tuple) else [value]


def reads_frames(code: CodeType) -> bool:
    return not {"f_locals", "f_globals", "getargvalues"}.isdisjoint(code.co_names)


def reads_globals(code: CodeType) -> bool:
    """Other than by their names."""
    texts = (one for one in code.co_consts if type(one) is str)
    return (
        calls_builtin(code, "globals", "eval", "exec")
        or "__main__" in code.co_names
        or {"sys", "modules"} <= {*code.co_names}
        or any("from __main__" in text for text in texts)
    )


def reaches_a_base(code: CodeType) -> bool:
    return not WAYS_TO_BASE.isdisjoint(code.co_names)


def may_write_unseen(code: CodeType) -> bool:
    """Through an alias with no version counter in common."""
    return not {"data", "numpy", "data_ptr"}.isdisjoint(code.co_names)


def may_reshape(code: CodeType) -> bool:
    """Does it change a shape in place, which even a glance at an alias would show?"""
    has_out = any(type(names) is tuple and "out" in names for names in code.co_consts)
    named = {*RESHAPING, *REPLACING, "swap_tensors"}.intersection(code.co_names)
    steps = listing(code).steps if "data" in code.co_names else ()
    sets_data = any((step.op, step.value) == ("STORE_ATTR", "data") for step in steps)
    return has_out or bool(named) or sets_data


@by_identity
def addressed(code: CodeType) -> list[Expression]:
    """The expressions whose id() or data_ptr() it takes."""
    pointers = [act.callee.value for act in _calls(code, "data_ptr") if not act.operands]
    return pointers + [node for act in _calls(code, "id") for node in act.operands]


def takes_an_address(code: CodeType) -> bool:
    """That of an argument. A lambda that does is most often sorting parameters into groups."""
    names = (node.id for node in addressed(code) if type(node) is ast.Name)
    return code.co_name.isidentifier() and not {*names}.isdisjoint(parameters(code))


def tests_exact_type(code: CodeType) -> bool:
    """As type(v) is Tensor and isinstance(v, FloatTensor) do, which a subclass fails."""
    names = {*code.co_names}
    if any(re.fullmatch(_LEGACY, name) and not _calls(code, name) for name in names) and (
        "isinstance" in names or any(step.op == "MATCH_CLASS" for step in listing(code).steps)
    ):
        return True
    lines = listing(code).by_line.values() if {"type", "__class__"} & names else ()
    return any(map(_may_test_for_tensor, lines))


def _may_test_for_tensor(line: list[Step]) -> bool:
    """It takes a type, for more than its name or a comparison with other classes."""
    loads = [(step.op, str(step.value)) for step in line if step.op.startswith("LOAD")]
    types = loads.count(("LOAD", "type")) + loads.count(("LOAD_ATTR", "__class__"))
    names = [name for _, name in loads]
    if not types or types > 1 or any(name.endswith("Tensor") for name in names):
        return bool(types)
    is_shown = any(re.match("FORMAT|RAISE", step.op) for step in line)
    return not (is_shown or any(re.fullmatch(_HARMLESS_BESIDE_TYPE, name) for name in names))


def is_reset_in_sight(frames: Sequence[FrameType], attribute: str) -> bool:
    """Is None assigned to an attribute of this name, other than where its owner is built?"""
    codes = (
        code for sight in _sights(frames) for code in sight.codes if attribute in code.co_names
    )
    acts = (
        act for code in codes if code.co_name != "__init__" for act in program(code).acts.values()
    )
    stores = (act.operands[1:] for act in acts if act.name == "__setattr__")
    return any(
        name.value == attribute and getattr(new, "value", new) is None for name, new in stores
    )
