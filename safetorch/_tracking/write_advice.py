"""What to say of a write that outdated a saved tensor, and the edit that mends it."""

import ast
import re
from inspect import CO_OPTIMIZED
from types import CodeType

from safetorch._compat.autograd import is_custom
from safetorch._compat.bytecode import by_identity
from safetorch._core.finding import Finding, Repair
from safetorch._core.tensors import has_gaps, shape
from safetorch._source.expressions import (
    OPERATOR_NAMES,
    Expression,
    act_at,
    is_opaque,
    program,
    spelling,
)
from safetorch._source.liveness import is_argument, written_through
from safetorch._tracking.journal import Write
from safetorch._tracking.runs import Line, Parting
from safetorch._tracking.timeline import Outdated

# Out of place these give bools, wider integers, under autocast another dtype, or other draws.
_DIFFERS_OUT_OF_PLACE = (
    r"([gl][te]|eq|ne|(not_)?equal|greater\w*|less\w*|logical_\w+|b?add(b?mm|mv|r)|cum(sum|prod)"
    r"|bernoulli)_"
)

# A GPU's autocast runs pow, exp, log and more in float32, but not their in-place forms.
_SAME_UNDER_AUTOCAST = r"(__i)?(add|sub|mul|(true)?div)__?"


def _is_used_earlier(code: CodeType, offset: int, through: Expression) -> bool:
    """As in `x.sin() + x.relu_()`, where a clone before the statement would be saved too."""
    steps = program(code)
    at, text = steps.listing.running(offset), spelling(code, through)
    line = steps.listing.steps[at].span[0]
    start = max(
        number
        for number, step in enumerate(steps.listing.steps[:at])
        if not number or (step.op.startswith(("STORE", "POP_")) and step.span[0] != line)
    )
    act = steps.acts[at]
    own = {
        id(part)
        for one in (act.callee, *act.operands, *act.keywords.values())
        if one
        for part in ast.walk(one)
    }
    slots = {id(stack[-1]): stack[-1] for stack in steps.stacks[start + 1 : at + 1] if stack}
    own.update(map(id, steps.stacks[start + 1]))  # such as the context of a `with`
    earlier = [slot for key, slot in slots.items() if key not in own]
    has_call = any(type(part) is ast.Call for slot in earlier for part in ast.walk(slot))
    return has_call or any(spelling(code, slot) == text for slot in earlier)


@by_identity
def _edit(code: CodeType, offset: int, through: Expression, has_twin: bool) -> str:
    """The out-of-place form of the user's own statement, which writes to the tensor `through`.

    `has_twin` tells if the operation gives the same out of place.
    """
    act = act_at(code, offset)
    if act is None:
        return "write it out of place"
    if "mark_dirty" in code.co_names:
        return "give this Function a .clone() of the tensor"
    subject = act.operands[0] if act.callee is None else getattr(act.callee, "value", None)
    parts = ast.walk(subject) if subject is not None else ()
    if any(type(one) is ast.Call and getattr(one.func, "attr", "").endswith("_") for one in parts):
        return (
            "give each step of this chain a statement of its own, and before this write assign the"
            " whole tensor's clone() to its name"
        )
    # Some operations draw, round or cast otherwise out of place, and some have no such form.
    if through is None:
        return "write to a clone() that is used from there on"
    name = spelling(code, through)
    is_outer = code.co_flags & CO_OPTIMIZED and name not in code.co_varnames + code.co_cellvars
    scope = ""
    if type(through) is ast.Name and is_outer:
        scope = f" (with `{'nonlocal' if name in code.co_freevars else 'global'} {name}`)"
    if act.name.startswith("__i") and through is subject and has_twin:
        kind = next(kind for kind, op in OPERATOR_NAMES.items() if op == "__" + act.name[3:])
        result = spelling(code, ast.BinOp(subject, kind(), act.operands[1]))
        if not any(getattr(part, "id", "") == "..." for part in ast.walk(act.operands[1])):
            return f"write it out of place: {name} = {result}"
    others = [*act.operands, *act.keywords.values()][act.callee is None :]
    # An attribute, an item or a global may be read under another name too.
    is_private = type(through) is ast.Name and name in {*code.co_varnames} - {*code.co_cellvars}
    # Any call may write to the tensor under another name, and a clone before it would miss that.
    reads = (ast.Call,) if is_private else (ast.Call, ast.Attribute, ast.Subscript)
    parts = (part for one in others for part in ast.walk(one))
    calls = any(type(part) in reads or is_opaque(part) for part in parts)
    if calls or any(through.names & one.names for one in others if one is not through):
        is_to_a_part = act.name == "__setitem__" or type(subject) is ast.Subscript
        other = "; or collect the parts in a list, and torch.stack them" * is_to_a_part
        return (
            f"work out the new value first, then put {name} = {name}.clone(){scope} just before the"
            f" write{other or ', or write it out of place' * has_twin}"
        )
    if _is_used_earlier(code, offset, through):
        return (
            f"give the write a statement of its own, after the other uses of {name} in this one,"
            f" and put {name} = {name}.clone(){scope} just before it"
        )
    return (
        f"put {name} = {name}.clone(){scope} before the write"
        + ", or write it out of place" * has_twin
    )


def copy_for_saver(item: Outdated | None) -> str:
    """The edit that leaves the forward pass exactly as it is."""
    if item is not None and item.name.startswith("running_"):  # which the call itself updates
        return "give the norm a .clone() of it, and copy_() that clone back after the call"
    is_updated = item is not None and item.may_be_updated
    return _clone_for(item) + ", and copy_() the clone back after one that updates it" * is_updated


def _clone_for(item: Outdated | None) -> str:
    each = "give each operation that saved it a .clone() (of its result, if it saved that)"
    if item is None:
        return each
    if not item.address or (item.name.startswith("result") and item.version):
        return "run the in-place step that saved it on a .clone(), and copy_() its result back"
    if item.name.startswith("result"):
        return (
            "add .clone() after the operation whose result it is, and for any other that saved it"
        )
    if has_gaps(item.tensor):  # its own clone would be dense
        return "give each operation that saved it the same slice of a .clone() of the whole tensor"
    return each + ", and go on with the original if one hands that back" * is_custom(item.node)


def finding_for(item: Outdated | None, write: Write, repair: Repair | None = None) -> Finding:
    notes = [f"{item.saver} had saved it, with shape {shape(item.tensor)}"] if item else []
    if write.layer:
        notes.append(f"the write is {write.name}, inside {write.layer} with inplace=True")
    what = "this line overwrote a tensor that autograd had saved for the backward pass"
    code, offset = (write.place.library or write.place)[:2]
    if write.layer:
        is_function = write.line.is_function
        is_statement = (
            write.line.is_statement or is_function and bool(written_through(code, offset, False))
        )
        fix = (
            "pass inplace=False"
            + " to this one layer" * (not is_function)
            + ", and assign the result" * is_statement
        )
        is_reshaped = ast.Call in map(type, written_through(code, offset, False))
        is_to_a_part = write.is_to_a_part or is_reshaped
        fix += " into a clone() of the whole tensor" * (is_statement and is_to_a_part)
    else:
        has_twin = not re.fullmatch(_DIFFERS_OUT_OF_PLACE, write.name)
        has_twin &= not write.is_autocast or bool(re.fullmatch(_SAME_UNDER_AUTOCAST, write.name))
        fix = _edit(code, offset, write.through, has_twin)
    if repair and (write.is_entangled or write.line.parting is Parting.NEEDED):
        fix = f"{copy_for_saver(item)}; or, if no other view or later step needs its memory, {fix}"
        repair = repair._replace(edit="")
    elif repair and (write.rounds_otherwise or write.line.parting):
        parts = " and parts a view from its base's memory and hooks" * bool(write.line.parting)
        fix = f"{copy_for_saver(item)}; or, which may round otherwise{parts}, {fix}"
    if type(write.through) is ast.Name and is_argument(code, offset, write.through.id, False):
        notes.append(
            f"`{write.through.id}` is an argument: if another caller relies on a write to it,"
            f" {copy_for_saver(item)} instead"
        )
    elif write.line.is_sampled():
        notes.append(
            "other runs of it were only sampled: if one relies on this write,"
            f" {copy_for_saver(item)} instead"
        )
    return Finding(what, fix, notes, repair, write.place)


def changed_by_its_fix(line: Line) -> Finding:
    return Finding(
        "this write was undone for an earlier backward, and writing it out of place would change"
        " this run of it",
        "if this run should be out of place too, write it so (for a layer, inplace=False); if not,"
        f" mend the tensor that was saved: {copy_for_saver(None)}",
        [f"in this run, {line.objection}"],
    )
