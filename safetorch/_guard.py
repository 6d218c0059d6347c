"""The one mechanism: check, call torch, and on failure consult the rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.overrides import has_torch_function

from safetorch import _internals, _policy
from safetorch._call import FAILED, Args, Check, Followup, Guard, Kwargs, Row
from safetorch._rules import storage
from safetorch._switch import Switch

__tracebackhide__ = True  # pytest then ends a traceback at the user's line
_MODES_ONLY = (None,)  # with nothing to look at, has_torch_function overlooks active modes


def guard(row: Row, original: Callable[..., Any], switch: Switch) -> Callable[..., Any]:
    """A function that stands in for `original` while `switch` is on."""
    check, reads, takes_self = row.check, row.reads, row.takes_self
    outruns = storage.layer_outruns if takes_self else storage.any_outruns

    # Two bodies, because most rows have nothing to check and every bytecode here is paid for
    # by each healthy call. Repairs run outside `except`, so they have no __context__.
    def unchecked(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs) if kwargs else original(*args)
        except Exception as error:
            repair = _policy.after_failure(this, args, kwargs, error)
            if repair is None:
                raise
        return repair()

    def checked(*args: Any, **kwargs: Any) -> Any:
        followup = None
        try:
            if reads and switch.storage_at_risk and outruns(args, kwargs):
                followup = storage.SUSPECT
            elif check and switch.on:
                # Asking a layer for __torch_function__ raises and clears an error, which is slow.
                observed = has_torch_function((args[1:] if takes_self else args) or _MODES_ONLY)
                followup = _unobserved(check, args, kwargs) if observed else check(args, kwargs)
        except Exception:
            pass  # arguments that a check cannot read are torch's to judge
        if followup and followup[0]:
            repair = _policy.before_call(this, args, kwargs, followup[0])
            if repair is not None:
                return repair()
        result = FAILED
        try:
            try:
                result = original(*args, **kwargs) if kwargs else original(*args)
                return result
            finally:
                if followup and followup[1]:
                    try:  # noqa: SIM105  (contextlib.suppress costs half a microsecond)
                        followup[1](result)
                    except Exception:
                        pass  # our bookkeeping must not cost the user a result
        except Exception as error:
            repair = _policy.after_failure(this, args, kwargs, error)
            if repair is None:
                raise
        return repair()

    run: Any = checked if check or reads else unchecked
    # A code object of its own lets the stack, and a profile, tell one guard from another.
    run.__code__ = code = run.__code__.replace(co_name="guard", co_qualname=row.name)
    _internals.hide_from_dynamo(code)
    this = _policy.guards_by_code[id(code)] = Guard(row, original, run, switch)
    return this.run


def _unobserved(check: Check, args: Args, kwargs: Kwargs) -> Followup | None:
    """Run a check, and what follows it, where no __torch_function__ can see them."""
    with _internals.unobserved():
        rule, finish = check(args, kwargs) or (None, None)

    def finish_unobserved(result: Any) -> None:
        if finish is not None:
            with _internals.unobserved():
                finish(result)

    return rule, finish_unobserved
