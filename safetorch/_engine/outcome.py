"""From a finding to its outcome: warn and retry, raise, or add a note."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from safetorch._core.finding import Finding, as_explanation, bounded, explanations
from safetorch._core.modes import mode_for
from safetorch._core.place import Place, caller
from safetorch._core.report import EXPLAINED, RAISED, REPAIRED, print_once, record
from safetorch._engine.call import Call, obstacle
from safetorch._errors import also_a
from safetorch._source.handlers import is_handled, may_drop_a_refusal

Outcome = Callable[[], Any] | None  # what to run in place of torch; None leaves it to torch

__tracebackhide__ = True  # pytest then ends a traceback at the user's line


def settle(
    name: str,
    finding: Finding,
    place: Place,
    error: Exception | None = None,
    call: Call | None = None,
) -> Outcome:
    """Decide what becomes of one rule's finding, given torch's error if there has been one.

    The outcome is returned and not run, so that it can run outside the guard's `except`.
    """
    if call and finding.repair and finding.repair.is_replay:
        return partial(call.rerun, finding.repair.changes)
    mode, place = mode_for(name), finding.place or place
    if mode == "off":
        return None
    kind: Any = finding.kind if error is None else type(error)
    handled = bool(call and kind and is_handled(call.caller, kind))
    retries = error is not None and finding.repair is not None and finding.repair.retries
    if call and error is not None and retries and (why := obstacle(call.operation, error)):
        finding = finding._replace(notes=[*finding.notes, f"not repaired: {why}"], repair=None)
    finding, repair = bounded(finding), finding.repair

    def refuse() -> NoReturn:
        record(name, RAISED, finding, place, call)
        # Where torch has no error, no handler was written for this one.
        if kind is None and repair is None and (frame := may_drop_a_refusal(caller())):
            print_once(name, finding, place, Place(frame.f_code, frame.f_lasti))
        theirs = "" if error is None else f"\n  torch's error: {error}"
        raise also_a(kind or RuntimeError)(as_explanation(name, finding, place) + theirs)

    def retry() -> Any:
        assert repair is not None
        try:
            result = call and call.rerun(repair.changes)
        except Exception as second:
            if error is None or not explanations(second):
                raise
            # Two faults in one call: nothing was repaired, so torch's first error stands.
            notes = [*finding.notes, f"with that mended, torch says: {second}"]
            settle(name, finding._replace(notes=notes, repair=None), place, error, call)
            error.__notes__ += explanations(second)
            raise error from None
        record(name, REPAIRED, finding, place, call)
        return repair.finish(result) if repair.finish else result

    if error is not None and (handled or repair is None):
        error.add_note(as_explanation(name, finding, place))
        if not handled:
            record(name, EXPLAINED, finding, place, call)
        return None
    if repair is not None and handled:
        return None
    if error is not None:  # without its traceback it holds no frame, and so makes no cycle
        error.__traceback__ = None
    return retry if repair is not None and mode == "repair" else refuse
