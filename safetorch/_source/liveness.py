"""Whether a function will read a variable again, after the step that it stands on."""

import ast
import math
import re
from inspect import CO_OPTIMIZED
from itertools import chain, islice, pairwise, takewhile
from types import CodeType

from safetorch._compat.bytecode import bundles, by_identity, listing, parameters
from safetorch._source.expressions import (
    Expression,
    Program,
    act_at,
    opaque,
    program,
    spelling,
    way_to,
)

RESHAPING = ("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_")
REPLACING = ("resize_", "resize_as_", "set_", "as_strided_")
# Looks at a tensor that read no values. A method that is not called at once would hold it.
_GLANCES = {
    "LOAD_ATTR": ("shape", "ndim", "dtype", "device"),
    "LOAD_METHOD": ("size", "dim", "numel"),
}
# From 3.12 on, a comprehension borrows a variable for its own name, and then stores it again.
_PUTS_ASIDE = ("LOAD_CLOSURE", "LOAD_FAST_AND_CLEAR")


@by_identity
def is_read_after(code: CodeType, offset: int, name: str, reshaped: bool) -> bool:
    """Can it be read before it is rebound? Every branch counts, and so does every `except`."""
    steps = listing(code)
    start = steps.running(offset)
    queue, seen = [start], set[int]()
    for at in queue:
        step = steps.steps[at]
        if at in seen and step.value == name and type(step.value) is str:
            after = steps.steps[at + 1]
            is_glance = after.value in _GLANCES.get(after.op, ())
            if step.op in _PUTS_ASIDE or (step.op == "LOAD" and (reshaped or not is_glance)):
                return True
            if step.op in ("STORE", "DELETE"):
                continue
        # A `with` block may swallow an error too, and an `async for` ends by one.
        following = {*steps.after(at), *steps.handlers(at)} - seen
        seen |= following
        queue += following
    return calls_builtin(code, "locals", "vars", "eval", "exec")


def calls_builtin(code: CodeType, *names: str) -> bool:
    """By its bare name, unlike model.eval()."""
    steps = listing(code).steps if {*names} & {*code.co_names} else ()
    return any(step.op == "LOAD" and step.value in names for step in steps)


@by_identity
def is_last_assigned_here(code: CodeType, offset: int, name: str) -> bool:
    """Is a step's line the last to assign a variable or an .attribute? "]" stands for any item."""
    steps = listing(code)
    stores = (step for step in steps.steps if step.op.startswith("STORE"))
    own = [one for one in stores if "." * (one.op == "STORE_ATTR") + (one.value or "]") == name]
    return bool(own) and own[-1].span[0] == steps.steps[steps.running(offset)].span[0]


@by_identity
def is_copied(code: CodeType, name: str) -> bool:
    """Is a variable assigned to another, which may be the one that is kept?"""
    steps = program(code)
    stacks = (steps.stacks[at] for at in chain(*steps.stores.values()))
    return any(stack and getattr(stack[-1], "id", "") == name for stack in stacks)


@by_identity
def is_reset_below(code: CodeType, offset: int, name: str) -> bool:
    """Is None assigned to this variable further down?"""
    steps = listing(code)
    pairs = pairwise(steps.steps[steps.running(offset) :])
    return any(
        (load.op, load.value, store.value) == ("LOAD_CONST", None, name) and "STORE" in store.op
        for load, store in pairs
    )


@by_identity
def called_on(code: CodeType, method: str) -> list[str]:
    """The expressions that a method of this name is called on."""
    named = (one for one in callees(code) if getattr(one, "attr", "") == method)
    return [spelling(code, one.value) for one in named]


@by_identity
def is_argument(code: CodeType, offset: int, name: str, always: bool) -> bool:
    """Does this name still hold what the caller passed: always, or in a loop's first round?"""
    steps = program(code)
    at, stores = steps.listing.running(offset), steps.stores.get(name, ())
    here, jumps = steps.listing.steps[at].offset, steps.listing.steps[at:] if always else ()
    end = max((one.offset for one in jumps if (one.target or math.inf) <= here), default=here)
    is_passed = name in parameters(code) + bundles(code)
    return is_passed and all(steps.listing.steps[one].offset > end for one in stores)


@by_identity
def augmented_before(code: CodeType, offset: int) -> int | None:
    """If this step is the assignment that ends `x[i] += 1`, the offset of the +=."""
    steps = listing(code)
    at = steps.running(offset)
    earlier = (step for step in reversed(steps.steps[:at]) if step.op != "SWAP")
    start = next(earlier).offset if steps.steps[at].op == "STORE_SUBSCR" else None
    return start if start and kept_for_assignment(code, start) else None


def kept_for_assignment(code: CodeType, offset: int) -> list[Expression]:
    """`x[i] += 1` keeps x and i on the stack, for the assignment that ends it."""
    act = act_at(code, offset)
    if act is None or not act.name.startswith("__i") or act.name in ("__iter__", "__invert__"):
        return []
    own = list(ast.iter_child_nodes(act.operands[0]))
    own += [end for part in own if type(part) is ast.Slice for end in ast.iter_child_nodes(part)]
    return [node for node in own if hasattr(node, "names")]


@by_identity
def assigned_with(code: CodeType, offset: int) -> list[Expression] | None:
    """What else the statement assigns items of, or has yet to assign: b and y in
    `a[0], b[0] = x, y`. None if this very value goes elsewhere too, as in `a[0] = b = x`."""
    steps = program(code)
    at = steps.listing.running(offset)
    if (act := steps.acts.get(at)) is None or act.name != "__setitem__":
        return []
    values = {act.operands[2], *waiting(code, offset)}
    during = [number for number, stack in enumerate(steps.stacks) if values & {*stack}]
    is_doubled = any(steps.stacks[number].count(act.operands[2]) > 1 for number in during)
    if is_doubled or getattr(act.operands[2], "is_stored", False):
        return None
    others = filter(None, (steps.acts.get(number) for number in during if number != at))
    targets = [one.operands[0] for one in others if one.name == "__setitem__"]
    return targets + waiting(code, offset)


@by_identity
def waiting(code: CodeType, offset: int) -> list[Expression]:
    """The values that wait on the stack for this step to end, as `x` does in `x + layer(x)`."""
    steps = program(code)
    at = steps.listing.running(offset)
    before, after = steps.stacks[at], steps.stacks[min(at + 1, len(steps.stacks) - 1)]
    slots = [slot for slot, later in zip(before, after, strict=False) if slot is later]
    act = steps.acts.get(at)
    if act and act.name == "unpack":  # the items that a generator has given so far
        slots.append(opaque())
    slots = [slot for slot in slots if slot not in kept_for_assignment(code, offset)]
    # What lies below the innermost loop or `with` is theirs, and arithmetic has made a new tensor.
    loops = [depth + 1 for depth, slot in enumerate(before) if _is_iterator(slot)]
    handlers = [
        steps.stacks[start]
        for start in steps.listing.handlers(at)
        if steps.listing.steps[start].op == "PUSH_EXC_INFO"
    ]
    blocks = {slot for stack in (before[: max(loops, default=0)], *handlers) for slot in stack}
    # Unless the loop is a comprehension, which from 3.12 on runs in the middle of an expression.
    blocks -= {
        slot
        for slot in before[: max(loops, default=0)]
        if slot.names and not any(slot in stack for stack in handlers)
    }
    made_new = (ast.BinOp, ast.Compare, ast.UnaryOp, ast.Constant, ast.Slice)
    return [slot for slot in slots if type(slot) not in made_new and slot not in blocks]


@by_identity
def callees(code: CodeType) -> set[Expression]:
    return {act.callee for act in program(code).acts.values()}


def _is_iterator(slot: Expression) -> bool:
    """A comprehension that is a function of its own is handed its iterator as `.0`."""
    return hasattr(slot, "iterates") or getattr(slot, "id", "") == ".0"


@by_identity
def is_captured(code: CodeType, name: str) -> bool:
    """Can a closure read this variable at any time? A comprehension has finished with it."""
    inner = (one for one in code.co_consts if type(one) is CodeType and name in one.co_freevars)
    lasting = (
        one.co_name not in ("<listcomp>", "<setcomp>", "<dictcomp>")
        or any(type(c) is CodeType for c in one.co_consts)
        for one in inner
    )
    return name in code.co_freevars or any(lasting)


@by_identity
def rebinds(code: CodeType, offset: int) -> set[str]:
    """The names that the step's own result is assigned to."""
    steps = listing(code)
    if steps.steps[steps.running(offset)].op == "FOR_ITER":  # the last round assigns nothing
        return set()
    following = (
        step
        for step in islice(steps.steps, steps.running(offset) + 1, None)
        if step.op not in ("NOP", "UNPACK_SEQUENCE")
    )
    first = next(following)
    if first.op == "JUMP":  # out of a conditional expression
        first = steps.steps[steps.after(steps.running(first.offset))[0]]
    return {
        step.value for step in takewhile(lambda step: step.op == "STORE", chain([first], following))
    }


def _end_of_chain(steps: Program, at: int) -> int:
    """The last call of `x.mul_(2).add_(1)`, from any of them."""
    for later, act in sorted(steps.acts.items()):
        is_in_place = re.fullmatch(r"\w*[^_]_", getattr(act.callee, "attr", ""))
        if later > at and is_in_place and act.callee.value in steps.stacks[at + 1][-1:]:
            at = later
    return at


@by_identity
def written_through(code: CodeType, offset: int, may_chain: bool) -> list[Expression]:
    """If the step is a write that stands as a statement, the expressions it may be written on.

    They run from the outside in: `self`, `self.h` and `self.h[0]` for `self.h[0].add_(1)`.
    """
    steps = program(code)
    at = steps.listing.running(offset)
    act, end = steps.acts.get(at), _end_of_chain(steps, at) if may_chain else at
    if act is None or (act.callee is not None and steps.listing.steps[end + 1].op != "POP_TOP"):
        return []
    subjects = filter(None, [act.callee, *[*act.operands, *act.keywords.values()][:1]])
    return [part for node in subjects for part in way_to(node)]


@by_identity
def read_in_functions(code: CodeType) -> frozenset[str]:
    """The global names that the functions of a module may read."""
    inner = [constant for constant in code.co_consts if type(constant) is CodeType]
    return frozenset().union(*(read_in_functions(one) | {*one.co_names} for one in inner))


@by_identity
def is_assigned_inside(code: CodeType, name: str) -> bool:
    """Does a function within this code assign the name, as a global or a nonlocal?"""
    inner = [constant for constant in code.co_consts if type(constant) is CodeType]
    outer = (
        one
        for one in inner
        if one.co_flags & CO_OPTIMIZED and name in one.co_names + one.co_freevars
    )
    return any(name in program(one).stores and name not in one.co_varnames for one in outer) or any(
        is_assigned_inside(one, name) for one in inner if name not in one.co_cellvars
    )
