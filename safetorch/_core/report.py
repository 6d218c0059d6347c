"""Counting what was found, and warning about it once."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from safetorch._core.finding import Finding, as_explanation, as_warning
from safetorch._core.place import Place
from safetorch._errors import RepairWarning

REPAIRED, RAISED, EXPLAINED = "repaired", "raised", "explained"

# Told of every finding as it is made: rule name, action, finding, place, and the call if any.
listeners: list[Callable[[str, str, Finding, Place, Any], None]] = []

_entries: dict[tuple[Any, ...], dict[str, Any]] = {}
_warned: set[tuple[Any, ...]] = set()
_unshown: set[tuple[Any, ...]] = set()
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a worker must not inherit a lock that another thread holds
    os.register_at_fork(
        before=_lock.acquire,
        after_in_parent=_lock.release,
        after_in_child=_lock._at_fork_reinit,  # type: ignore[attr-defined]
    )
    os.register_at_fork(after_in_child=_unshown.clear)


def key_of(entry: dict[str, Any]) -> tuple[Any, ...]:
    return entry["rule"], entry["action"], entry["file"], entry["line"], entry["library"]


def record(name: str, action: str, finding: Finding, place: Place, call: object) -> None:
    """Count a finding, and warn if it is the first repair by this rule on this line."""
    key = (
        name,
        action,
        place.file,
        place.line,
        place.library and (place.library.file, place.library.line),
    )
    with _lock:
        if key not in _entries:
            _entries[key] = describe(name, action, finding, place)
        entry = _entries[key]
        entry["count"] += 1
        # A line warns once, but may need two edits.
        if action == REPAIRED and finding.fix not in entry["fix"] and len(entry["fix"]) < 600:
            entry["fix"] += f"; also {finding.fix}"
        first_repair = action == REPAIRED and key not in _warned
        if first_repair:
            _warned.add(key)
    for listener in listeners:
        listener(name, action, finding, place, call)
    if first_repair:
        text = as_warning(name, finding, place)
        if not listeners and _is_ignored_unnamed(text, place):  # a listener sums up by itself
            _hold_for_exit(key)
        try:
            warnings.warn_explicit(text, RepairWarning, place.file, place.line)
        except RepairWarning:
            _warned.discard(key)  # a filter made it an error, and it must be one every time
            raise


def print_once(name: str, finding: Finding, place: Place, handler: Place) -> None:
    """For an error of ours that a handler may drop, as it would a warning made an error."""
    with _lock:
        is_new = (key := (name, RAISED, place.file, place.line)) not in _warned
        _warned.add(key)
    if is_new:
        note = (
            f"this error goes to the handler around {handler}; if that drops it, the program runs"
            " on otherwise than after the fix"
        )
        noted = finding._replace(notes=[*finding.notes, note])
        print(as_explanation(name, noted, place), file=sys.stderr)


def _is_ignored_unnamed(text: str, place: Place) -> bool:
    """Will a filter such as filterwarnings("ignore") hide this, though none names RepairWarning?"""

    def fits(pattern: Any, subject: str) -> bool:
        return pattern is None or (
            pattern == subject if type(pattern) is str else bool(pattern.match(subject))
        )

    applying = [
        (action, category)
        for action, message, category, module, line in warnings.filters
        if issubclass(RepairWarning, category)
        and fits(message, text)
        and fits(module, place.file.removesuffix(".py"))
        and line in (0, place.line)
    ]
    return (
        bool(applying) and applying[0][0] == "ignore" and ("ignore", RepairWarning) not in applying
    )


def _hold_for_exit(key: tuple[Any, ...]) -> None:
    if not _unshown and (helpers := sys.modules.get("multiprocessing.util")):
        helpers.Finalize(None, print_unshown, exitpriority=0)  # a forked worker skips atexit
    _unshown.add(key)


@atexit.register
def print_unshown() -> None:
    with _lock:
        found = Report(entry for key, entry in _entries.items() if key in _unshown)
        _unshown.clear()
    if found:
        advice = (
            "A filter hid these warnings. To do without this summary, ignore"
            " safetorch.RepairWarning by name."
        )
        print(f"\n{found}\n{advice}", file=sys.stderr)


def warn_anew() -> None:
    with _lock:
        _warned.clear()


def merged(entries: Iterable[dict[str, Any]]) -> Report:
    found: dict[tuple[Any, ...], dict[str, Any]] = {}
    for entry in entries:
        found.setdefault(key_of(entry), entry | {"count": 0})["count"] += entry["count"]
    return Report(found.values())


def describe(name: str, action: str, finding: Finding, place: Place) -> dict[str, Any]:
    return {
        "rule": name,
        "place": str(place),
        "file": place.file,
        "line": place.line,
        "library": place.library and str(place.library),
        "count": 0,
        "action": action,
        "message": finding.what,
        "fix": finding.fix,
    }


class Report(list[dict[str, Any]]):
    """A list of findings as plain dicts, which prints as text and displays as a table."""

    __module__ = "safetorch._report"

    def __repr__(self) -> str:
        if not self:
            return "safetorch found nothing"
        lines = [f"safetorch: {len(self)} finding{'s' * (len(self) > 1)}"]
        for entry in self:
            lines.append("{place}: [{rule}] {message} ({action} {count}x)".format_map(entry))
            details = {"in": entry.get("library"), "fix": entry["fix"]}
            lines += [f"  {label}: {text}" for label, text in details.items() if text]
        return "\n".join(lines)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        from html import escape

        columns: tuple[str, ...] = ("rule", "place", "action", "count", "message", "fix")
        columns += ("library",) * any(entry.get("library") for entry in self)
        rows = ["".join(f"<th>{column}</th>" for column in columns)]
        rows += ["".join(f"<td>{escape(str(e.get(c) or ''))}</td>" for c in columns) for e in self]
        return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def report(*, clear: bool = False) -> Report:
    """What has been found in this process: one dict for each rule, source line and action.

    With ``clear=True`` the findings are then forgotten, and each repair warns anew.
    """
    with _lock:
        found = Report(dict(entry) for entry in _entries.values())
        if clear:
            _entries.clear()
            _warned.clear()
            _unshown.clear()
    return found
