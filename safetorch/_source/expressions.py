"""The expressions that a code object evaluates, rebuilt from its instructions.

Each step is run on a stack of syntax trees in place of values. That needs no source, so it also
works at a prompt, and a file that has changed since cannot mislead it. What is not understood,
such as a comprehension or a conditional, becomes an opaque node.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple

from safetorch._compat.bytecode import ENDS, Step, by_identity, listing
from safetorch._core.place import source_line

Expression = Any  # an ast.expr, which also knows the `names` in it and its `depth`
NULL: Expression = ast.Constant(None)  # the filler beside a callable
NULL.names, NULL.depth = frozenset(), 0
_DEEPEST = 30
_OPERATORS: dict[str, tuple[str, Any]] = {
    "+": ("add", ast.Add), "-": ("sub", ast.Sub), "*": ("mul", ast.Mult), "/": ("truediv", ast.Div),
    "//": ("floordiv", ast.FloorDiv), "%": ("mod", ast.Mod), "**": ("pow", ast.Pow),
    "@": ("matmul", ast.MatMult), "&": ("and", ast.BitAnd), "|": ("or", ast.BitOr),
    "^": ("xor", ast.BitXor), "<<": ("lshift", ast.LShift), ">>": ("rshift", ast.RShift),
    "<": ("lt", ast.Lt), "<=": ("le", ast.LtE), "==": ("eq", ast.Eq), "!=": ("ne", ast.NotEq),
    ">": ("gt", ast.Gt), ">=": ("ge", ast.GtE),
    "UNARY_NEGATIVE": ("neg", ast.USub), "UNARY_INVERT": ("invert", ast.Invert),
}  # fmt: skip
OPERATOR_NAMES = {kind: f"__{name}__" for name, kind in _OPERATORS.values()}
# Steps that only take from the stack. Any other that shrinks it leaves a result.
_DISCARDS = (
    "STORE|POP_|DELETE|END_(FOR|ASYNC)|.*_(APPEND|ADD|UPDATE|MERGE|EXTEND)|JUMP|FOR_ITER|NOP"
    "|PRECALL|TEST|IMPORT_STAR|PRINT_EXPR"
)


class Act(NamedTuple):
    """What one step does: a call of `callee`, or the special method `name` on the first operand."""

    name: str
    operands: Sequence[Expression]
    keywords: dict[str, Expression] = {}
    callee: Expression = None
    is_starred: bool = False  # the call spreads a sequence or a dict


def _made(node: Any, parts: Sequence[Expression], span: Any = None) -> Expression:
    node.names = frozenset().union(*(part.names for part in parts))
    node.depth = 1 + max((part.depth for part in parts), default=0)
    return node if node.depth < _DEEPEST else opaque(parts, span)


def opaque(parts: Sequence[Expression] = (), span: Any = None) -> Expression:
    node: Any = ast.Name("...")
    node.names, node.depth, node.span = frozenset().union(*(p.names for p in parts)), 0, span
    return node


def _either(one: Expression, other: Expression) -> Expression:
    """Where two branches meet, as in a conditional expression."""
    if one is other:
        return one
    node = opaque([one, other])
    node.is_computed = not (may_be_variable(one) or may_be_variable(other))
    return node


def may_be_variable(node: Expression) -> bool:
    return type(node) is ast.Name and not getattr(node, "is_computed", False)


def is_opaque(node: Expression) -> bool:
    return hasattr(node, "span")


def _constant(value: Any) -> Expression:
    if type(value) is slice:
        return _slice([_constant(end) for end in (value.start, value.stop, value.step)])
    if type(value) is tuple and len(value) <= 16:
        items = [_constant(item) for item in value]
        return _made(ast.Tuple(items), items)
    return opaque() if type(value) is CodeType else _made(ast.Constant(value), ())


def _signed(node: Expression) -> Expression:
    """A negative number as a minus and a number, so that it is spelled (-1) ** k."""
    value = node.value if type(node) is ast.Constant else None
    is_negative = type(value) in (int, float) and str(value)[0] == "-"
    return _made(ast.UnaryOp(ast.USub(), _constant(-node.value)), ()) if is_negative else node


def _slice(ends: list[Expression]) -> Expression:
    given = [None if getattr(end, "value", end) is None else end for end in ends]
    return _made(ast.Slice(*(*given, None)[:3]), ends)


def _builtin(name: str, argument: Expression) -> Expression:
    """A call that the code does not spell, and that is never worked out."""
    return _made(ast.Call(_made(ast.Name(name), ()), [argument], []), ())


def _call(step: Step, stack: list[Expression]) -> Act:
    if step.op == "CALL_FUNCTION_EX":
        first, second, spread, *more = _take(stack, 1 - step.effect)
        args = spread.elts if type(spread) is ast.Tuple else [_made(ast.Starred(spread), [spread])]
        keywords = {"**": more[0]} if more and more[0] is not NULL else {}
        if keywords and is_opaque(more[0]):  # the merged dict has the span of the whole call
            keywords["**"] = opaque(more)
    else:
        names = [item.value for item in stack.pop().elts] if step.op == "CALL_KW" else step.value
        keywords = dict(zip(names, _take(stack, len(names)), strict=True))
        first, second, *args = _take(stack, 2 + step.arg - len(names))
    if first is not NULL and second is not NULL:  # a comprehension, a decorator or a `with`
        return Act("", [second, *args], keywords, opaque([first]))
    return Act("", args, keywords, second if first is NULL else first, step.op.endswith("_EX"))


def _take(stack: list[Expression], count: int) -> list[Expression]:
    taken = stack[max(len(stack) - count, 0) :]
    del stack[len(stack) - len(taken) :]
    return taken


def _run(step: Step, stack: list[Expression], effect: int) -> Act | None:
    """Change the stack as the step would."""
    op, act, parts = step.op, None, []
    node: Any = None
    if op == "LOAD":
        node = _made(ast.Name(step.value), ())
        node.names, node.is_borrowed = frozenset([step.value]), step.is_borrowed
        stack += [NULL] * (effect - 1) + [node]
    elif op == "LOAD_CLOSURE":  # a comprehension is made before what it loops over is worked out
        stack.append(node := opaque())
        node.names = frozenset([step.value])
    elif op in ("LOAD_CONST", "PUSH_NULL"):
        stack.append(NULL if op == "PUSH_NULL" else _constant(step.value))
    elif op in ("LOAD_ATTR", "LOAD_METHOD"):
        act = Act("__getattr__", [_signed(stack.pop()), _constant(step.value)])
        stack += [_made(ast.Attribute(act.operands[0], step.value), act.operands)] + [NULL] * effect
    elif op == "COPY":
        stack.append(stack[-step.arg])
    elif op == "SWAP":
        stack[-1], stack[-step.arg] = stack[-step.arg], stack[-1]
    elif op in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"):
        act = _call(step, stack)
        parts = [act.callee, *act.operands, *act.keywords.values()]
        keywords = [ast.keyword(None if k == "**" else k, v) for k, v in act.keywords.items()]
        node = ast.Call(act.callee, list(act.operands), keywords)
        stack.append(
            opaque(parts, step.span) if is_opaque(act.callee) else _made(node, parts, step.span)
        )
    elif op in ("BINARY_OP", "COMPARE_OP"):
        symbol = step.value if step.value in _OPERATORS else step.value[:-1]
        (name, kind), parts = _OPERATORS[symbol], _take(stack, 2)
        parts[0] = _signed(parts[0]) if symbol == "**" else parts[0]
        act = Act(f"__{'i' * (symbol != step.value)}{name}__", parts)
        node = (
            ast.BinOp(parts[0], kind(), parts[1])
            if op == "BINARY_OP"
            else ast.Compare(parts[0], [kind()], parts[1:])
        )
        stack.append(_made(node, parts, step.span))
        stack[-1].whole = step.span if symbol == step.value else None
    elif op in _OPERATORS:
        act = Act(f"__{_OPERATORS[op][0]}__", [stack.pop()])
        stack.append(_made(ast.UnaryOp(_OPERATORS[op][1](), act.operands[0]), act.operands))
    elif op in ("BINARY_SUBSCR", "BINARY_SLICE", "STORE_SUBSCR", "STORE_SLICE"):
        index = _slice(_take(stack, 2)) if op.endswith("SLICE") else stack.pop()
        parts = [stack.pop(), index]
        if op.startswith("STORE"):
            return Act("__setitem__", [*parts, stack.pop()])
        act = Act("__getitem__", parts)
        stack.append(_made(ast.Subscript(*parts), parts, step.span))
    elif op == "BUILD_SLICE":
        stack.append(_slice(_take(stack, step.arg)))
    elif op in ("BUILD_TUPLE", "BUILD_LIST"):
        parts = _take(stack, step.arg)
        stack.append(_made((ast.Tuple if op == "BUILD_TUPLE" else ast.List)(parts), parts))
        stack[-1].whole = step.span
    elif op in ("LIST_EXTEND", "LIST_APPEND") and step.arg == 1 and type(stack[-2]) is ast.List:
        display, more = _take(stack, 2)
        if op == "LIST_EXTEND" and type(more) is not ast.Tuple:
            more = _made(ast.Starred(more), [more])
        parts = display.elts + (
            more.elts if op == "LIST_EXTEND" and type(more) is ast.Tuple else [more]
        )
        stack.append(_made(ast.List(parts), parts) if len(parts) <= 64 else opaque(parts))
    elif op == "LIST_TO_TUPLE" and type(stack[-1]) is ast.List:
        stack[-1] = _made(ast.Tuple(stack[-1].elts), stack[-1].elts)
    elif op == "UNPACK_SEQUENCE":
        act = Act("unpack", [stack.pop(), _constant(step.arg)])
        for at in reversed(range(step.arg)):
            stack.append(_made(ast.Subscript(act.operands[0], _constant(at)), act.operands))
    else:
        return _run_other(step, stack, effect)
    return act


def _run_other(step: Step, stack: list[Expression], effect: int) -> Act | None:
    op, act = step.op, None
    if op in ("TEST", "UNARY_NOT") or re.search("IF_(TRUE|FALSE)", op):
        act = Act("__bool__", stack[-1:])
    elif op == "STORE_ATTR":
        act = Act("__setattr__", [stack[-1], _constant(step.value), stack[-2]])
    elif op == "GET_ITER":
        act, node = Act("__iter__", [stack.pop()]), opaque()
        node.iterates = act.operands[0]
        stack.append(node)
        return act
    elif op == "FOR_ITER":
        act = Act("__iter__", [getattr(stack[-1], "iterates", stack[-1])])
        # An empty list under the iterator is being filled by a comprehension.
        if len(stack) > 1 and type(stack[-2]) is ast.List:
            stack[-2] = opaque(span=getattr(stack[-2], "whole", None))
        if effect == 1 and not is_opaque(source := act.operands[0]):
            stack.append(_builtin("next", _builtin("iter", source)))
            return act
    stored = stack[-1] if op == "STORE" and stack else None
    if effect > 0:
        stack += [opaque() for _ in range(effect)]
    elif re.match(_DISCARDS, op):
        _take(stack, -effect)
    else:
        stack.append(opaque(_take(stack, 1 - effect), step.span))
    if op == "STORE":  # as with `:=`, after which the name no longer means what was loaded
        name = opaque()
        name.names = frozenset([step.value])
        for depth, slot in enumerate(stack):
            if step.value in slot.names or slot is stored:
                stack[depth] = opaque([slot, name])
                stack[depth].is_stored = slot is stored or getattr(slot, "is_stored", False)
    return act


class Program:
    """For each step of a code object, the stack before it and what it does."""

    def __init__(self, code: CodeType) -> None:
        self.listing = steps = listing(code)
        self.stacks: list[tuple[Expression, ...]] = [()] * len(steps.steps)
        self.acts: dict[int, Act] = {}
        self.stores: defaultdict[str, list[int]] = defaultdict(list)
        arriving: dict[int, list[Expression]] = {0: []}

        def arrive(at: int, stack: list[Expression]) -> None:
            other = arriving.setdefault(at, stack)
            if other is not stack:
                arriving[at] = [_either(a, b) for a, b in zip(stack, other, strict=False)]

        for at, step in enumerate(steps.steps):
            if (stack := arriving.pop(at, None)) is None:
                continue
            self.stacks[at] = tuple(stack)
            if (entry := steps.covers[at]) and steps.first_at(entry.target) not in arriving:
                error = [opaque() for _ in range(1 + entry.lasti)]
                arrive(steps.first_at(entry.target), stack[: entry.depth] + error)
            if step.target is not None:
                _run(step, jumping := list(stack), step.jump_effect)
                arrive(steps.first_at(step.target), jumping)
            if step.op == "STORE":
                self.stores[step.value].append(at)
            if step.op not in ENDS:
                if act := _run(step, stack, step.effect):
                    self.acts[at] = act
                arrive(at + 1, stack)

    def made_by(self, name: str, before: int) -> Expression:
        """What was last assigned to a variable above a step, going by the order of the text."""
        above = [at for at in self.stores.get(name, ()) if at < before and self.stacks[at]]
        return self.stacks[above[-1]][-1] if above else None


program = by_identity(Program)


def act_at(code: CodeType, offset: int) -> Act | None:
    """What a frame that stands at this offset is doing."""
    steps = program(code)
    return steps.acts.get(steps.listing.running(offset))


def way_to(node: Expression) -> list[Expression]:
    """An expression and those that it is made from, first one first: x, x.t, x.t(), x.t()[0]."""
    way = [node]
    while type(node) in (ast.Attribute, ast.Subscript, ast.Call, ast.Starred):
        way.append(node := node.func if type(node) is ast.Call else node.value)
    return way[::-1]


def _is_enclosed(text: str) -> bool:
    """Is it a comprehension, whose `in` binds nothing outside?"""
    return text[0] in "([{" and text[-1] in ")]}" and " for " in text


def _quoted(code: CodeType, span: Any) -> str:
    first, last, left, right = span or (0, 1, 0, 0)
    if not first or first != last or left is None:
        return ""
    return source_line(code, first).encode()[left:right].decode(errors="replace")


@by_identity
def spelling(code: CodeType, node: Expression) -> str:
    """An expression as text. An opaque part is quoted from the source, if that is to be had."""
    for part in ast.walk(node):
        if type(part) is ast.Name and (quoted := _quoted(code, getattr(part, "span", None))):
            part.id = quoted
            if (
                part is not node
                and re.search(r"\b(not|in|is)\b", part.id)
                and not _is_enclosed(part.id)
            ):
                part.id = f"({part.id})"
    if type(node) is ast.Tuple and any(type(item) is ast.Slice for item in node.elts):
        return ast.unparse(node)[1:-1]
    # A conditional has no span of its own, but the arithmetic around it has.
    sides = (node.left, node.right) if type(node) is ast.BinOp else ()
    is_lost = any(getattr(side, "id", "") == "..." for side in sides)
    return is_lost and _quoted(code, getattr(node, "whole", None)) or ast.unparse(node)
