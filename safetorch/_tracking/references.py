"""Counting every reference to an object, so that no holder can hide.

A frame shows its variables, and what CPython holds for each running call is worked out here. Any
difference from the reference count is another holder, whether or not it can be found: a list, the
`skips.pop()` that waits in `cat([skips.pop(), up(x)])`, another thread or an extension. On a
release of Python that counts otherwise the sums do not come out, and nothing is repaired.
"""

import ast
import sys
from collections import Counter
from collections.abc import Collection, Iterable
from functools import partial
from inspect import CO_OPTIMIZED
from itertools import chain, takewhile
from types import FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from safetorch._compat.bytecode import INLINES_STAR_CALLS, bundles, listing, variables
from safetorch._compat.disguise import StandIn
from safetorch._compat.layers import CALL_ENTRY
from safetorch._compat.memory import KEEPS_OBJECTS, base_of, use_count
from safetorch._core.operand import Unknown
from safetorch._core.place import MACHINERY, PACKAGE, caller, outwards, owners
from safetorch._core.tensors import PLAIN, Geometry, items_of
from safetorch._engine.call import guards_by_code
from safetorch._source.expressions import Act, Expression, act_at, may_be_variable, program
from safetorch._source.liveness import is_argument, is_assigned_inside, kept_for_assignment
from safetorch._source.sight import is_assigned_in_sight
from safetorch._source.values import Method, Scope, is_a

Counts = Counter[int]  # by id
_FUNCTIONS = (FunctionType, MethodType, Method, classmethod)


class Variable(NamedTuple):
    frame: FrameType
    name: str
    tensor: Tensor
    bundle: Any = None  # the *args or **kwargs that holds it


def uncounted(objects: list[Any], own: int) -> list[int]:
    """For each, its references beyond those of variables and running calls.

    The caller must hold `objects` in a variable. `own` is the id of a container of the user's.
    """
    counts = _from_frames(sys._getframe(1), objects, own)
    spare = [object()]  # it shows what this release of Python counts for the next line
    *totals, ours = map(sys.getrefcount, objects + spare)
    return [
        total - ours + 1 - counts[id(one)] - (KEEPS_OBJECTS and _is_held_by_torch(one))
        for one, total in zip(objects, totals, strict=True)
    ]


def counts_vary(frame: FrameType) -> bool:
    """May this step hold fewer references another time, and so leave room for a holder?"""
    act = act_at(frame.f_code, frame.f_lasti)
    if act is None or act.callee is None or owners[frame.f_code.co_filename] is MACHINERY:
        return False
    return act.is_starred or type(Scope(frame)[act.callee]) is partial


def _is_held_by_torch(one: Any) -> bool:
    return type(one) in PLAIN and use_count(one) > 1


def _ids(values: Iterable[Any]) -> Counts:
    return Counter(map(id, values))


def _from_frames(start: FrameType | None, objects: list[Any], own: int) -> Counts:
    frames = list(outwards(start))[::-1]
    counts, lent = Counts(), Counts()
    cells: set[tuple[str, int]] = set()  # a closure shares these with its maker
    containers: dict[int, Any] = {}
    for frame, inner in zip(frames, [*frames[1:], None], strict=True):
        code, scope = frame.f_code, Scope(frame)
        named, borrowed = scope.variables, _borrowed(frame, lent)
        if code.co_flags & CO_OPTIMIZED:
            for name, key in ((name, id(named[name])) for name in named.keys() - borrowed):
                counts[key] += name not in code.co_freevars or (name, key) not in cells
                cells.update([(name, key)] * (name in code.co_cellvars + code.co_freevars))
        # Under a debugger, a function keeps a snapshot too: see variables().
        if frame.f_trace is not None or not code.co_flags & CO_OPTIMIZED:
            containers |= {id(one): one for one in [frame.f_locals] if type(one) is dict}
        containers |= {id(one): one for one in _containers(frame, named) if id(one) != own}
        act = inner and act_at(code, frame.f_lasti)
        held, lent = _Call(act, scope, inner, borrowed).counts(objects) if act else ({}, Counts())
        counts.update(held)
    return counts + _ids(chain.from_iterable(map(items_of, containers.values())))


def _containers(frame: FrameType, named: dict[str, Any]) -> list[Any]:
    """A frame's *args and **kwargs; and, in safetorch's own, whatever it is working on."""
    if not frame.f_code.co_filename.startswith(PACKAGE):
        return [one for one in map(named.get, bundles(frame.f_code)) if type(one) in (tuple, dict)]
    found = [one for one in named.values() if type(one) in (list, tuple, dict, Variable)]
    lists = (one for one in found if type(one) is list)
    return found + [one for one in chain(*lists) if type(one) is Variable]


def _made_by(frame: FrameType, name: str) -> Expression:
    steps = program(frame.f_code)
    return steps.made_by(name, steps.listing.running(frame.f_lasti))


def _is_as_passed(frame: FrameType, name: str) -> bool:
    """Does a parameter still hold what the call gave it? A ** may have been changed in place."""
    code = frame.f_code
    if owners[code.co_filename] is MACHINERY:
        return _made_by(frame, name) is None
    if name in bundles(code) and type(variables(frame).get(name)) is dict:
        acts = program(code).acts.values()
        subjects = [getattr(act.callee, "value", None) for act in acts]
        subjects += [act.operands[0] for act in acts if act.name in ("__setitem__", "__ior__")]
        if any(getattr(one, "id", "") == name for one in subjects):
            return False
    is_shared = name in code.co_cellvars and is_assigned_inside(code, name)
    return is_argument(code, frame.f_lasti, name, True) and not is_shared


def _borrowed(frame: FrameType, lent: Collection[int]) -> set[str]:
    """The variables that count no reference: a borrowed argument, and its plain copies."""
    code = frame.f_code
    return {
        name
        for name, value in (variables(frame).items() if lent else ())
        if id(value) in lent
        and name not in code.co_cellvars + code.co_freevars
        and ((made := _made_by(frame, name)) is None or may_be_variable(made))
    }


class _Call(NamedTuple):
    """The step of one frame that has led to the frame `inner`."""

    act: Act
    scope: Scope
    inner: Any
    borrowed: set[str]  # among the outer frame's variables

    def counts(self, objects: list[Any]) -> tuple[Counts, Counts]:
        """What CPython holds for it, and what it has lent to `inner` without counting."""
        act, is_guard = self.act, id(self.inner.f_code) in guards_by_code
        if act.callee is None:
            return self._of_operator(objects) if is_guard else Counts(), Counts()
        callee, nodes = self.scope[act.callee], [*act.operands, *act.keywords.values()]
        if not self._enters(callee) or (type(callee) is partial and self._is_late(act.callee)):
            return Counts(), Counts()
        is_entry = is_guard or self.inner.f_code.co_name in ("__call__", CALL_ENTRY)
        if type(callee) is Unknown:  # it may be a bound method, for which less is held
            made = self.scope[act.callee.func] if type(act.callee) is ast.Call else None
            is_entry &= made is type(self._entered())
        is_object = type(callee) is partial or (is_entry and type(callee) not in _FUNCTIONS)
        if not (is_object or act.is_starred):  # a function takes its arguments off the stack
            owners = [act.callee.value] if type(act.callee) is ast.Attribute else []
            return Counts(), self._lent([*owners, *nodes])
        passed, keywords = self._passed(callee), self._keywords()
        held = self._of_stars(passed, keywords) if act.is_starred else passed - self._lent(nodes)
        if act.is_starred and INLINES_STAR_CALLS and type(callee) is FunctionType:
            return Counts(), Counts()
        is_plain = type(callee) is partial and not (callee.keywords or act.is_starred)
        if is_plain and not is_a(callee.func, nn.Module):
            return held, Counts()  # it hands its arguments on as they are
        if not act.is_starred:
            held += passed  # packed into a tuple and a dict
        if keywords or (type(callee) is partial and callee.keywords):
            held += passed  # unpacked again, by _PyStack_UnpackDict
        return held, Counts()

    def _is_late(self, node: Expression) -> bool:
        """An expression is worked out now. Could the call itself have given it this value?"""
        parts = list(ast.walk(node))
        names = {part.attr for part in parts if type(part) is ast.Attribute} | node.names
        inside = takewhile(lambda frame: frame is not self.scope.frame, outwards(caller()))
        return ast.Subscript in map(type, parts) or is_assigned_in_sight(inside, names)

    def _entered(self) -> Any:
        """The object whose __call__ `inner` runs, if it runs one."""
        return variables(self.inner).get("".join(self.inner.f_code.co_varnames[:1]))

    def _enters(self, callee: Any) -> bool:
        """Or does C code lie between, as in reduce(), which holds what it likes?"""
        callee = callee.func if type(callee) is partial else callee
        is_direct = type(callee) in (*_FUNCTIONS, Unknown) or is_a(callee, StandIn)
        return is_direct or callee is self._entered()

    def _is_borrowed(self, node: Expression) -> bool:
        return type(node) is ast.Name and (
            getattr(node, "is_borrowed", False) or node.id in self.borrowed
        )

    def _lent(self, nodes: Iterable[Expression]) -> Counts:
        return _ids(self.scope[node] for node in nodes if self._is_borrowed(node))

    def _received(self) -> Counts:
        """What `inner` still has of the call's positional arguments. A default is none of them."""
        code, named = self.inner.f_code, variables(self.inner)
        is_method = code.co_name == "__call__" and not self.act.is_starred
        count = is_method * min(code.co_argcount, 1 + len(self.act.operands))
        names = [name for name in code.co_varnames[1:count] if _is_as_passed(self.inner, name)]
        kept = (name for name in bundles(code) if _is_as_passed(self.inner, name))
        rest = (one for one in map(named.get, kept) if type(one) is tuple)
        return _ids(chain(map(named.get, names), *rest))

    def _passed(self, callee: Any) -> Counts:
        """Unlike an attribute or an item, a variable still holds what the call was given."""
        bare = (n.value if type(n) is ast.Starred else n for n in self.act.operands)
        pairs = zip(self.act.operands, bare, strict=True)
        nodes = (n for n, one in pairs if type(one) is ast.Name and self._is_steady(n, one.id))
        may_be_partial = type(callee) is Unknown and self.act.is_starred
        adds_own = may_be_partial or (type(callee) is partial and callee.args)
        received = Counts() if adds_own else self._received()
        return (received | _ids(self.scope.spread(nodes) or ())) + self._keywords()

    def _is_steady(self, node: Expression, name: str) -> bool:
        """The callee may have changed a list that was spread, or assigned to a shared variable."""
        code = self.scope.frame.f_code
        if type(node) is ast.Starred and type(self.scope[node.value]) is list:
            return False
        is_outer = code.co_flags & CO_OPTIMIZED and name not in code.co_varnames + code.co_cellvars
        is_torchs = owners[code.co_filename] is MACHINERY  # which assigns only before its calls
        return is_torchs or not (is_outer or is_assigned_inside(code, name))

    def _keywords(self) -> Counts:
        """Of a `**`, the values are known only where it hands on the caller's own, and no more."""
        frame = self.scope.frame if self.act.is_starred else self.inner
        named = variables(frame) if self.act.keywords else {}
        name = next((one for one in bundles(frame.f_code) if type(named.get(one)) is dict), "")
        if not self.act.is_starred:
            wanted = named.keys() & {name, *self.act.keywords}
            named = {one: named[one] for one in wanted if _is_as_passed(frame, one)}
            return _ids(map((named | named.get(name, {})).get, self.act.keywords))
        steps = listing(frame.f_code)
        at = steps.running(frame.f_lasti)
        last = [(step.op, step.value) for step in steps.steps[max(at - 3, 0) : at - 1]]
        return _ids(named[name].values() if last == [("BUILD_MAP", 0), ("LOAD", name)] else ())

    def _of_stars(self, passed: Counts, keywords: Counts) -> Counts:
        """The keywords are merged into a new dict. A tuple that is spread alone is not copied."""
        first, *more = self.act.operands or [None]
        if type(first) is not ast.Starred or more:
            return passed
        spread = self.scope[first.value]
        if type(spread) in (tuple, Unknown):
            return keywords + _ids([spread])
        # It may have been a tuple then, which others hold too.
        return (
            keywords if type(first.value) is not ast.List and self._is_late(first.value) else passed
        )

    def _of_operator(self, objects: list[Any]) -> Counts:
        """Its operands stay on the stack, and the guard is bound to the first."""
        frame, arguments = self.scope.frame, variables(self.inner)["args"]
        held = _ids([arguments[0], *arguments]) - self._lent(self.act.operands)
        slots = kept_for_assignment(frame.f_code, frame.f_lasti)
        for value in (self.scope[slot] for slot in slots if not self._is_borrowed(slot)):
            # In `y[0][1] += 1` the view `y[0]` waits. Worked out again, it is another object.
            if type(value) in PLAIN and id(value) not in map(id, objects):
                views = (one for one in objects if type(one) in PLAIN and base_of(one) is not None)
                value = {Geometry.of(one): one for one in views}.get(Geometry.of(value))
            held[id(value)] += 1
        return held
