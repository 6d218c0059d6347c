"""What the exception handlers around a step do: whether they own an error, and what they rebind."""

import ast
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from inspect import CO_OPTIMIZED
from types import CodeType, FrameType, FunctionType
from typing import Any

from safetorch._compat.bytecode import Listing, by_identity, listing, variables
from safetorch._core.modes import mode_for, test_runs
from safetorch._core.place import MACHINERY, PACKAGE, USER, outwards, owners
from safetorch._source.expressions import Expression, is_opaque, opaque, program
from safetorch._source.values import Scope, is_a

COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_ASSERTIONS = ("raises", "assertRaises", "assertRaisesRegex")
_EVERYTHING = ast.Constant(None)  # no class, so it owns every error


def is_handled(start: FrameType, kind: type[BaseException]) -> bool:
    """Does the calling function catch this error; or, if that is torch's, torch's caller?"""
    for frame in outwards(start):
        code = frame.f_code
        machinery = owners[code.co_filename] is MACHINERY
        # Further out, torch's handlers only clean up and raise again, as Module.__call__ does.
        if machinery and frame is not start:
            continue
        if code.co_exceptiontable and any(_catches(caught, kind) for caught in _caught_in(frame)):
            return True
        is_class_body = not code.co_flags & CO_OPTIMIZED and code.co_name != "<module>"
        if not (machinery or is_class_body or code.co_name in COMPREHENSIONS):
            break
    return (
        bool(test_runs)
        and mode_for("") == "repair"
        and any(_expects(f, kind) for f in outwards(start))
    )


def may_drop_a_refusal(start: FrameType) -> FrameType | None:
    """A frame that could catch an error of ours as one of torch's, and go on."""
    frames = [one for one in outwards(start) if not one.f_code.co_filename.startswith(PACKAGE)]
    while frames and owners[frames[-1].f_code.co_filename] is not USER:
        frames.pop()  # a test runner's or a shell's, which shows the error
    for frame in (one for one in frames if one.f_code.co_exceptiontable):
        steps = listing(frame.f_code)
        starts = steps.handlers(steps.running(frame.f_lasti))
        goes_on = any(
            steps.steps[at].op == "PUSH_EXC_INFO" and _can_be_left(steps, at) for at in starts
        )
        if goes_on and any(_catches(caught, RuntimeError) for caught in _caught_in(frame)):
            return frame
    return None


def _expects(frame: FrameType, kind: type[BaseException]) -> bool:
    """Is this a test that asserts the error, with pytest.raises or assertRaises?"""
    code = frame.f_code
    if code.co_name in _ASSERTIONS:  # given a function to call
        return _catches(variables(frame).get("expected_exception", ()), kind)
    calls = (
        (one for one in guarded_by(code, frame.f_lasti)[1] if type(one) is ast.Call and one.args)
        if code.co_exceptiontable
        else ()
    )
    return any(
        getattr(call.func, "attr", getattr(call.func, "id", "")) in _ASSERTIONS
        and _catches(Scope(frame)[call.args[0]], kind)
        for call in calls
    )


def _catches(caught: Any, kind: type[BaseException]) -> bool:
    """A handler that cannot be read owns its error."""
    if type(caught) is tuple:
        return any(_catches(one, kind) for one in caught)
    return not is_a(caught, type) or issubclass(kind, caught)


def _caught_in(frame: FrameType) -> Iterator[Any]:
    clauses, contexts = guarded_by(frame.f_code, frame.f_lasti)
    scope = Scope(frame)
    yield from (scope[clause] for clause in clauses)
    for context in contexts:  # `with suppress(...)` is a `try` in other words
        calls: Any = [(context.func, context.args)] if type(context) is ast.Call else []
        made = [] if calls else [context]
        is_stack = scope[calls[0][0]] is ExitStack if calls else is_a(scope[context], ExitStack)
        if is_stack or is_opaque(context):  # it may be any that the function makes or names
            acts = program(frame.f_code).acts.values()
            calls = [(act.callee, act.operands) for act in acts if act.callee]
            made = [ast.Name(name) for name in context.names]
        for callee, nodes in calls:
            maker: Any = scope[callee]
            given: Any = ()
            if type(maker) is partial:
                given, maker = maker.args, maker.func
            if maker is suppress:
                yield None if (kinds := scope.spread(nodes)) is None else (*given, *kinds)
        yield from (tuple(vars(scope[one]).values()) for one in made if is_a(scope[one], suppress))


@by_identity
def guarded_by(code: CodeType, offset: int) -> tuple[list[Expression], list[Expression]]:
    """The expressions of the `except` clauses around a step, and those of the `with` blocks."""
    steps, contexts = listing(code), []
    clauses: list[Expression] = []
    for start in steps.handlers(steps.running(offset)):
        if steps.steps[start].op != "PUSH_EXC_INFO":
            continue
        stacks = program(code).stacks
        if steps.steps[start + 1].op == "WITH_EXCEPT_START":
            slots = stacks[start][-4:-2]
            contexts += [slot for slot in slots if not is_opaque(slot)][-1:] or [opaque(slots)]
            continue
        # The clauses of one `try` share the handler that cleans up after them.
        cleanup, tried = steps.covers[start].target, {start + 1}
        earlier = len(clauses)
        for at in range(start, steps.first_at(cleanup)):
            op = steps.steps[at].op
            if op in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH") and steps.covers[at].target == cleanup:
                clauses.append(stacks[at][-1])
                if op == "CHECK_EXC_MATCH":  # there is no bare `except*`
                    jump = next(one for one in steps.steps[at:] if one.target is not None)
                    tried.add(steps.first_at(jump.target or 0))
            elif op == "POP_TOP" and at in tried:  # a bare `except:`
                clauses.append(_EVERYTHING)
        if len(clauses) == earlier and _can_be_left(steps, start):  # a `finally` that drops it
            clauses.append(_EVERYTHING)
    return clauses, contexts


def _can_be_left(steps: Listing, start: int) -> bool:
    """Has a handler a way out that raises nothing, as return, break and continue are?"""
    queue = [start]
    for at in queue:
        ends = (one for one in steps.handlers(at) if steps.steps[one].op == "END_ASYNC_FOR")
        queue += {*steps.after(at), *ends}.difference(queue)
    return any(steps.steps[at].op == "POP_EXCEPT" for at in queue)


def may_survive_an_error(frame: FrameType) -> bool:
    """Could this frame run more code if its step raised? torch's `with` blocks only clean up."""
    code, scope = frame.f_code, Scope(frame)
    steps = listing(code)
    handlers = (steps.steps[at].op for at in steps.handlers(steps.running(frame.f_lasti)))
    contexts = guarded_by(code, frame.f_lasti)[1]
    kinds = (scope[one.func] if type(one) is ast.Call else type(scope[one]) for one in contexts)
    modules = (kind.__module__ for kind in kinds if type(kind) is FunctionType or is_a(kind, type))
    return [*handlers].count("PUSH_EXC_INFO") > sum(str(m).startswith("torch.") for m in modules)


def rebound_since(code: CodeType, offset: int, went_on: bool) -> set[str]:
    """The names and .attributes that may have been assigned since the step at `offset` raised.

    That is done by its handlers, and by all that follows them if the function `went_on`.
    """
    steps, names = listing(code), set()
    queue = list(steps.handlers(steps.running(offset)))
    seen = set(queue)
    for at in queue:
        step = steps.steps[at]
        if step.op in ("STORE", "DELETE", "STORE_ATTR"):
            names.add("." * (step.op == "STORE_ATTR") + step.value)
        elif (act := program(code).acts.get(at)) and act.name == "__setitem__":
            names |= act.operands[0].names - {"self"}
        if went_on or step.op != "POP_EXCEPT":
            queue += (following := set(steps.after(at)) - seen)
            seen |= following
    return names
