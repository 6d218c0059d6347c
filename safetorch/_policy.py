"""From a suspect or failed call to its outcome: repair and warn, raise, or add a note."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any

from safetorch import _internals
from safetorch._call import Args, Call, Guard, Kwargs
from safetorch._errors import SafeTorchError, also_a
from safetorch._finding import Finding, Rule, as_explanation
from safetorch._handlers import is_handled
from safetorch._mode import mode_for
from safetorch._place import Place, user_place
from safetorch._report import EXPLAINED, RAISED, REPAIRED, record
from safetorch._rules import side_effects
from safetorch._table import with_common_rules
from safetorch._tensors import tensors_in

Outcome = Callable[[], Any] | None  # what the guard runs instead; None leaves it to torch

__tracebackhide__ = True  # pytest then ends a traceback at the user's line
guards_by_code: dict[int, Guard] = {}


def before_call(guard: Guard, args: Args, kwargs: Kwargs, rule: Rule) -> Outcome:
    try:
        call = Call(guard, args, kwargs, sys._getframe(1).f_back or sys._getframe(1), None)
        found = _diagnose(call, [rule])
    except Exception:
        return None  # arguments that a rule cannot read are torch's to judge
    if found is None:
        return None
    _, finding, place, handled = found
    if handled and finding.repair is not None:
        return None
    if finding.repair is None or mode_for(rule.name) == "strict":
        return partial(_raise, call, rule, finding, place)
    return partial(_repair, call, rule, finding, place, None)


def after_failure(guard: Guard, args: Args, kwargs: Kwargs, error: Exception) -> Outcome:
    if error.__traceback__ is not None:  # the traceback should read as it does on plain torch
        error.__traceback__ = error.__traceback__.tb_next
    if not guard.switch.on or isinstance(error, SafeTorchError):
        return None
    try:
        call = Call(guard, args, kwargs, sys._getframe(1).f_back or sys._getframe(1), error)
        return None if _explanations(error) else _answer(call, error)
    except Exception:
        return None  # a diagnosis that fails must leave the user with torch's own error


def _answer(call: Call, error: Exception) -> Outcome:
    found = _diagnose(call, _interested(call.row.rules, call.message))
    if found is None:
        return None
    rule, finding, place, handled = found
    if finding.repair is not None and (why := side_effects.obstacle(call)):
        finding = finding._replace(notes=[*finding.notes, f"not repaired: {why}"], repair=None)
    if finding.repair is None or handled:
        error.add_note(as_explanation(rule.name, finding, place))
        if not handled:
            record(rule.name, EXPLAINED, finding, place, call)
        return None
    if mode_for(rule.name) == "strict":
        return partial(_raise, call, rule, finding, place)
    # Without its traceback the error holds no frame, and so no cycle through the guard's.
    return partial(_repair, call, rule, finding, place, error.with_traceback(None))


@lru_cache(maxsize=256)
def _interested(rules: tuple[Rule, ...], message: str) -> list[Rule]:
    return [r for r in with_common_rules(rules) if r.errors and re.search(r.errors, message)]


def _diagnose(call: Call, rules: Iterable[Rule]) -> tuple[Rule, Finding, Place, bool] | None:
    """The first finding, its place, and whether the caller's own `try` handles the error."""
    with _internals.unobserved():
        tensors = tensors_in((call.args, call.kwargs))
        if not rules or _internals.is_tracing() or any(map(_internals.is_stand_in, tensors)):
            return None
        for rule in rules:
            finding = rule.diagnose(call)
            if finding is None:
                continue
            if mode_for(rule.name) == "off" or (call.kind and _outer_guard_has(rule, call)):
                return None
            kind = call.kind or finding.kind
            handled = kind is not None and is_handled(call.caller, kind)
            return rule, finding, finding.place or user_place(call.caller), handled
    return None


def _outer_guard_has(rule: Rule, call: Call) -> bool:
    """Inside a guarded layer, the layer's guard speaks: it sees the call that the user made."""
    for frame in call.torch_frames():
        if frame.f_code is _repair.__code__:
            break
        outer = guards_by_code.get(id(frame.f_code))
        if outer is call.guard and call.row.name.endswith("backward"):
            break  # a backward inside a checkpoint has a graph that the outer one cannot see
        if outer is not None and any(other.name == rule.name for other in outer.row.rules):
            return True
    return False


def _explanations(error: BaseException) -> list[str]:
    return [note for note in getattr(error, "__notes__", ()) if note.startswith("safetorch [")]


def _raise(call: Call, rule: Rule, finding: Finding, place: Place) -> None:
    record(rule.name, RAISED, finding, place, call)
    text = as_explanation(rule.name, finding, place)
    if call.message:
        text += f"\n  torch's error: {call.message}"
    kind: Any = call.kind or finding.kind or RuntimeError
    raise also_a(kind)(text)


def _repair(call: Call, rule: Rule, finding: Finding, place: Place, error: Exception | None) -> Any:
    repair = finding.repair
    assert repair is not None
    try:
        result = repair.run() if repair.run else call.rerun(repair.changes)
    except Exception as second:
        if error is None or not _explanations(second):
            raise
        # Two faults in one call: nothing was repaired, so torch's first error stands.
        also = f"with that mended, torch says: {second}"
        finding = finding._replace(notes=[*finding.notes, also], repair=None)
        for note in (as_explanation(rule.name, finding, place), *_explanations(second)):
            error.add_note(note)
        record(rule.name, EXPLAINED, finding, place, call)
        raise error from None
    record(rule.name, REPAIRED, finding, place, call)
    return result
