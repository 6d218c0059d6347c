"""Asking the rules about an operation that has failed, or that a check suspects."""

import re
import traceback
from collections.abc import Iterable
from functools import lru_cache

from torch import Tensor

from safetorch._compat.memory import is_stand_in, unobserved, version
from safetorch._compat.tracing import is_tracing
from safetorch._core.failures import own_failure
from safetorch._core.finding import Finding, Repair, explanations
from safetorch._core.operation import Operation
from safetorch._core.place import MACHINERY, owners
from safetorch._core.row import Args, Kwargs, Rule, Trait
from safetorch._core.tensors import tensors_in
from safetorch._engine.call import Call, Guard, guards_by_code
from safetorch._engine.context import with_context
from safetorch._engine.outcome import Outcome, settle
from safetorch._errors import SafeTorchError


def has_words_of(errors: str, message: str) -> bool:
    """Has it the plain words of one of a regex's alternatives? This saves compiling hundreds."""
    bare = re.sub(r"\\.|\[[^]]*\]", ".", errors)
    while (outer := re.sub(r"\([^()]*\)", ".", bare)) != bare:
        bare = outer
    ways = (re.findall(r"[A-Za-z ]{4,}(?![?*{])", way) for way in bare.split("|"))
    return errors.startswith("(?i") or any(all(run in message for run in way) for way in ways)


@lru_cache(maxsize=256)
def _selects(errors: str, message: str) -> bool:
    """Remembered, since a call that is repaired at every step fails in the same words."""
    return has_words_of(errors, message) and bool(re.search(errors, message))


def diagnose(op: Operation, rules: Iterable[Rule]) -> tuple[Rule, Finding] | None:
    """The first of these rules that has something to say."""
    for rule in rules:
        if op.kind is None or (rule.errors and _selects(rule.errors, op.message)):
            finding = rule.diagnose(op)
            if finding is not None:
                if finding.repair is None:
                    return rule, with_context(rule.name, op, finding)
                return rule, _in_the_repairs_order(op, finding, finding.repair)
    return None


def before_call(guard: Guard, args: Args, kwargs: Kwargs, rule: Rule) -> Outcome:
    try:
        return _consult(Call(guard, args, kwargs, None), [rule], None)
    except Exception as ours:
        own_failure(ours)
    return None


def after_failure(guard: Guard, args: Args, kwargs: Kwargs, error: Exception) -> Outcome:
    if error.__traceback__ is not None:  # the traceback should read as it does on plain torch
        error.__traceback__ = error.__traceback__.tb_next
    try:
        if guard.switch.on and not isinstance(error, SafeTorchError) and not explanations(error):
            call = Call(guard, args, kwargs, error)
            return _consult(call, _rules_for(call, error), error)
    except Exception as ours:  # a diagnosis that fails must leave the user with torch's own error
        own_failure(ours)
    return None


def _consult(call: Call, rules: Iterable[Rule], error: Exception | None) -> Outcome:
    op = call.operation
    with unobserved():
        if is_tracing() or any(map(is_stand_in, tensors_in((call.args, call.kwargs)))):
            return None
        found = diagnose(op, rules)
        return found and settle(found[0].name, found[1], op.scene.place, error, call)


def _in_the_repairs_order(op: Operation, finding: Finding, repair: Repair) -> Finding:
    """Put in place, the fix would copy an operand before the line's later parts have run."""
    changes = repair.changes if repair.converts and not repair.finish else ()
    written = (one.old for one in changes if isinstance(one.old, Tensor) and version(one.old))
    if not any(map(op.scene.may_write_after, written)):
        return finding
    fix = f"move the line's other calls above it, in case they write to it; then {finding.fix}"
    return finding._replace(fix=fix, repair=repair._replace(is_more_than_changes=True))


def _rules_for(call: Call, error: Exception) -> Iterable[Rule]:
    """Inside a guarded layer, the layer's guard speaks: it sees the call that the user made."""
    row, outer = call.guard.row, set()
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    # An error from a hook or a layer of the user's is better explained by its traceback.
    general = row.general if all(owners[file] is MACHINERY for file in files) else ()
    for frame in call.operation.scene.inside:
        guard = guards_by_code.get(id(frame.f_code))
        if frame.f_code is Call.rerun.__code__ or (
            guard is call.guard and Trait.NESTS in row.traits
        ):
            break
        outer |= {rule.name for rule in guard.row.rules} if guard else set()
    return [rule for rule in row.rules if rule.name not in outer] if outer else row.rules + general
