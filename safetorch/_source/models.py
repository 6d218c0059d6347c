"""Where a model's own code does something, for errors that another line has surfaced."""

import ast
import inspect
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from types import CodeType, FrameType, FunctionType, NoneType
from typing import Any

from torch import nn

from safetorch._compat.bytecode import listing
from safetorch._core.operand import Unknown
from safetorch._core.place import MACHINERY, USER, Place, owners
from safetorch._source.expressions import Expression, program
from safetorch._source.flow import Flow
from safetorch._source.values import Scope, attribute, is_a

_REGISTERS = ("register_buffer", "register_parameter", "add_module")


def _functions(kinds: Iterable[type]) -> Iterator[FunctionType]:
    """The methods that are not torch's."""
    for kind in kinds:
        for member in vars(kind).values():
            member = inspect.unwrap(member) if type(member) is FunctionType else None
            if (
                type(member) is FunctionType
                and owners[member.__code__.co_filename] is not MACHINERY
            ):
                yield member


def _methods(model: Any) -> Iterator[CodeType]:
    return (function.__code__ for function in _functions(type(model).__mro__))


def carries(model: Any, name: str) -> Place | None:
    """The line that stores this attribute, if the model also reads it and so carries it along."""
    uses = [
        (code, step)
        for code in _methods(model)
        if name in code.co_names and code.co_name != "__init__"
        for step in listing(code).steps
        if step.value == name
    ]
    reading = {code for code, step in uses if step.op in ("LOAD_ATTR", "LOAD_METHOD")}
    stores = [(code, step) for code, step in uses if step.op == "STORE_ATTR"]
    # A line that resets it to a constant is not the one.
    stores = [
        (code, step)
        for code, step in stores
        if type(program(code).acts[listing(code).running(step.offset)].operands[2])
        is not ast.Constant
    ]
    found = [pair for pair in stores if pair[0] in reading] or stores or uses
    return Place(found[0][0], found[0][1].offset) if found and reading else None


def computes_loss(model: Any) -> Place | None:
    named = {code.co_name: code for code in reversed(list(_methods(model)))}
    mine = (named[name] for name in ("training_step", "forward") if name in named)
    return next((Place(code, 0) for code in mine), None)


def uses_in_forward(layers: Iterable[Any], attributes: Collection[str]) -> Iterator[Place]:
    """The lines of these layers' own forward methods that read one of the attributes."""
    for layer in {type(one): one for one in layers}.values():
        for code in (one for one in _methods(layer) if one.co_name == "forward"):
            steps = (s for s in listing(code).steps if s.op in ("LOAD_ATTR", "LOAD_METHOD"))
            lines = {step.span[0]: step.offset for step in steps if step.value in attributes}
            yield from (Place(code, offset) for offset in lines.values())


def calls_on_tensors(
    frames: Iterable[FrameType], models: Iterable[Any], names: Collection[str]
) -> Iterator[Place]:
    """The user's lines, in running functions and in models, that call torch's of these names."""
    codes = [frame.f_code for frame in frames]
    codes += [code for one in {type(one): one for one in models}.values() for code in _methods(one)]
    for code in {id(one): one for one in codes if owners[one.co_filename] is USER}.values():
        acts = program(code).acts.items() if {*code.co_names} & {*names} else ()
        steps = [
            listing(code).steps[at]
            for at, act in acts
            if getattr(act.callee, "attr", "") in names
            # A method takes none or a dimension, unlike math.log(x) and logger.log(text).
            if getattr(act.callee.value, "id", "") == "torch"
            or all(type(one) is ast.Constant and type(one.value) is int for one in act.operands)
        ]
        yield from {step.span[0]: Place(code, step.offset) for step in steps}.values()


def functions_beside(frames: Iterable[FrameType]) -> list[FunctionType]:
    """Those that the files of these frames define or import, methods too."""
    files = {id(frame.f_globals): frame.f_globals for frame in frames}
    nearby = [one for names in files.values() for one in islice(dict.values(names), 500)]
    kinds = [one for one in nearby if is_a(one, type)]
    return [one for one in (*nearby, *_functions(kinds)) if type(one) is FunctionType]


def _writers(owner: Any, name: str, running: Sequence[Scope]) -> Iterable[Flow]:
    """The user's functions that name an attribute: running ones, their files', and its owner's."""
    own = (one.frame for one in running if owners[one.frame.f_code.co_filename] is USER)
    bound = [(one, None) for one in functions_beside(own)]
    bound += [(one, owner) for one in _functions(type(owner).__mro__)]

    def names_it(code: CodeType) -> bool:
        is_named = name in code.co_names or name in code.co_consts
        return is_named and owners[code.co_filename] is USER

    ahead = [Scope.ahead_of(one, self) for one, self in bound if names_it(one.__code__)]
    scopes = {id(one.frame.f_code): one for one in (*running, *ahead) if names_it(one.frame.f_code)}
    return map(Flow, scopes.values())


def assignments(
    owner: Any, name: str, running: Sequence[Scope]
) -> list[tuple[Flow, int, Expression]]:
    """The steps that may have set an object's attribute, each with the value that it gave."""
    found = []
    for flow in _writers(owner, name, running) if type(owner) not in (Unknown, NoneType) else ():
        for at, act in flow.program.acts.items():
            parts = [getattr(act.callee, "value", None), *act.operands][act.callee is None :]
            sets = act.name == "__setattr__" or getattr(act.callee, "attr", "") in _REGISTERS
            if act.name == "__setitem__" and is_a(attribute(owner, name), nn.Module):
                found += [(flow, at, parts[2])] * (getattr(parts[0], "attr", "") == name)
            elif sets and len(parts) == 3 and getattr(parts[1], "value", None) == name:
                target = flow.scope[parts[0]]
                may_be_it = type(target) is Unknown and getattr(parts[0], "id", "") != "self"
                found += [(flow, at, parts[2])] * (
                    (target is owner or may_be_it) and at in flow.before
                )
    return sorted(
        found, key=lambda one: (one[0].code.co_filename, one[0].steps[one[1]].span[0] or 0)
    )
