"""Code that could tell a repair from its fix, and that no guard or reference count shows.

Each test is for `sight.is_in_sight`.
"""

import ast
import re
from itertools import pairwise
from types import CodeType

from safetorch._compat.bytecode import Step, by_identity, listing, parameters
from safetorch._compat.memory import WAYS_TO_BASE
from safetorch._source.expressions import Expression
from safetorch._source.liveness import REPLACING, RESHAPING, calls_builtin
from safetorch._source.sight import assigned_to, calls_in, is_none

_LEGACY = r"(Float|Double|Half|BFloat16|Long|Int|Short|Char|Byte|Bool)Tensor"
_HARMLESS_BESIDE_TYPE = (
    r"[A-Z]\w*[a-z]\w*|GRU|LSTM|RNN|list|tuple|dict|set|str|int|float|bool|ndarray"
    r"|__name__|self|print"
)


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


def reads_a_layout(code: CodeType) -> bool:
    return bool(calls_in(code, "stride") or calls_in(code, "storage_offset"))


def may_write_unseen(code: CodeType) -> bool:
    """Through an alias with no version counter in common."""
    return not {"data", "numpy", "data_ptr"}.isdisjoint(code.co_names)


def marks_a_tensor(code: CodeType) -> bool:
    """With a hook or an attribute, which a saved tensor's copy would keep to itself."""
    steps = listing(code).steps
    owners = (one.value for one, then in pairwise(steps) if then.op == "STORE_ATTR")
    is_stored = any(owner not in code.co_varnames[:1] for owner in owners)  # ctx or self
    return is_stored or not {"register_hook", "retain_grad", "setattr"}.isdisjoint(code.co_names)


def detaches_in_place(code: CodeType) -> bool:
    return "detach_" in code.co_names


def watches_a_gradient(code: CodeType) -> bool:
    """Which, for a view, a later write changes."""
    hooks = {"register_hook", "register_prehook", "retain_grad", "get_gradient_edge"}
    hooks |= {"register_backward_hook", "register_module_backward_hook", "register_multi_grad_hook"}
    asks = any("inputs" in act.keywords for act in calls_in(code, "backward"))
    return not hooks.isdisjoint(code.co_names) or bool(calls_in(code, "grad")) or asks


def assigns_a_gradient(code: CodeType) -> bool:
    return any(not is_none(value) for value in assigned_to(code, "grad"))


def may_reshape(code: CodeType) -> bool:
    """Does it change a shape in place, which even a glance at an alias would show?"""
    has_out = any(type(names) is tuple and "out" in names for names in code.co_consts)
    named = {*RESHAPING, *REPLACING, "swap_tensors"}.intersection(code.co_names)
    steps = listing(code).steps if "data" in code.co_names else ()
    sets_data = any((step.op, step.value) == ("STORE_ATTR", "data") for step in steps)
    return has_out or bool(named) or sets_data


@by_identity
def addressed(code: CodeType) -> list[Expression]:
    """The expressions whose id(), hash() or data_ptr() it takes, or their storage's."""
    pointers = [act.callee.value for act in calls_in(code, "data_ptr") if not act.operands]
    calls = calls_in(code, "id") + calls_in(code, "hash")
    nodes = pointers + [node for act in calls for node in act.operands]
    methods = ((node, getattr(getattr(node, "func", None), "attr", "")) for node in nodes)
    return [node.func.value if name.endswith("storage") else node for node, name in methods]


def takes_an_address(code: CodeType) -> bool:
    """That of an argument. A lambda that does is most often sorting parameters into groups."""
    names = (node.id for node in addressed(code) if type(node) is ast.Name)
    return code.co_name.isidentifier() and not {*names}.isdisjoint(parameters(code))


def tests_exact_type(code: CodeType) -> bool:
    """As type(v) is Tensor and isinstance(v, FloatTensor) do, which a subclass fails."""
    names = {*code.co_names}
    if any(re.fullmatch(_LEGACY, name) and not calls_in(code, name) for name in names) and (
        "isinstance" in names or any(step.op == "MATCH_CLASS" for step in listing(code).steps)
    ):
        return True
    lines = listing(code).by_line.values() if {"type", "__class__"} & names else ()
    return any(_may_test_for_tensor(line, "Tensor" in names) for line in lines)


def _may_test_for_tensor(line: list[Step], is_named_nearby: bool) -> bool:
    """It takes a type beside Tensor, or compares one with what is not plainly another class."""
    loads = [(step.op, str(step.value)) for step in line if step.op.startswith("LOAD")]
    types = loads.count(("LOAD", "type")) + loads.count(("LOAD_ATTR", "__class__"))
    names = [name for _, name in loads]
    if not types or any(name.endswith("Tensor") for name in names):
        return bool(types)
    is_shown = any(re.match("FORMAT|RAISE", step.op) for step in line)
    is_other = types == 1 and any(re.fullmatch(_HARMLESS_BESIDE_TYPE, name) for name in names)
    compares = any(step.op in ("IS_OP", "COMPARE_OP", "CONTAINS_OP") for step in line)
    return (compares or is_named_nearby) and not (is_shown or is_other)
