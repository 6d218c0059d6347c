"""What a rule finds, and how that is worded."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from safetorch._core.place import Place, printable


class Change(NamedTuple):
    """One value inside one argument, and what to pass in its place."""

    parameter: str
    old: Any
    convert: Callable[[Any], Any]
    code: str  # the same conversion as source text, with {} for the value


class Repair(NamedTuple):
    did: str
    changes: Sequence[Change] = ()  # the call is made again with these
    finish: Callable[[Any], Any] | None = None  # and its result is passed through this
    edit: str = ""  # which source edit makes it permanent, where the changes do not say
    retries: bool = True  # or it is made where the finding is, with no second call
    is_replay: bool = False  # a checkpoint runs the call again, and must get what it got then
    is_more_than_changes: bool = False  # converting the arguments in the source would not do

    @property
    def converts(self) -> bool:
        return bool(self.changes) and not self.is_more_than_changes


class Finding(NamedTuple):
    what: str
    fix: str
    notes: Sequence[str] = ()
    repair: Repair | None = None
    place: Place | None = None  # where the fault is, if not at the call
    # For a finding made beforehand: what torch would raise at this very call, if anything.
    kind: type[Exception] | None = None


def bounded(finding: Finding) -> Finding:
    """Findings quote names and values of the user's, which may be of any length and kind."""
    what, fix, *notes = (
        printable(text, 600) for text in (finding.what, finding.fix, *finding.notes[:8])
    )
    return Finding(what, fix, notes, *finding[3:])


def _details(finding: Finding, place: Place) -> list[str]:
    library = (
        [f"that leads to the line to edit, in {place.library.with_source()}"]
        if place.library
        else []
    )
    return [f"  note: {note}" for note in (*library, *finding.notes)]


def as_warning(name: str, finding: Finding, place: Place) -> str:
    # Python prints the warning's file and line, but a notebook cell's file name says nothing.
    cell = [f"  at {place}"] if place.cell else []
    did = [f"  repaired: {finding.repair.did}"] if finding.repair else []
    details = _details(finding, place)
    return "\n".join([f"[{name}] {finding.what}", *cell, *details, *did, f"  fix: {finding.fix}"])


def as_explanation(name: str, finding: Finding, place: Place) -> str:
    head = [f"safetorch [{name}] {finding.what}", f"  at {place.with_source()}"]
    fix = [f"  fix: {finding.fix}"] if finding.fix else []
    return "\n".join([*head, *_details(finding, place), *fix])


def explanations(error: BaseException) -> list[str]:
    return [note for note in getattr(error, "__notes__", ()) if note.startswith("safetorch [")]
