"""What all the runs of one writing line have in common.

The fix for an overwritten tensor edits a line, and so changes its other runs too: those on
tensors that nothing had saved, or under no_grad. If it would change what one of them gives, the
repair is not the fix. So every run is judged; where counts and callers settle that, only once.
"""

from collections import defaultdict
from enum import IntEnum
from itertools import takewhile
from types import FrameType
from typing import Any

import torch

from safetorch._compat.autograd import in_backward
from safetorch._compat.bytecode import listing, variables
from safetorch._core.place import MACHINERY, outwards, owners, user_place
from safetorch._source.liveness import augmented_before, written_through
from safetorch._tracking.by_owner import ByOwner

DONE = object()  # the verdict on a run that needs no more attention
CROWDED = "the write may be seen by one of its many views"
_MOST_SITUATIONS = 4096
_MOST_DOUBTFUL = 256  # runs of one line, each of which must be judged on its own


class Parting(IntEnum):
    """What a new tensor would leave behind, in place of the one that a run writes to."""

    NOTHING = 0
    BASE = 1  # of a view. A hook or as_strided() anywhere could tell, so the advice warns of it.
    NEEDED = 2  # memory or history that the program is seen to use, so --diff makes no edit


class _Runs:
    def __init__(self) -> None:
        self.objection = ""  # how the fix would change one of them
        self.is_repaired = False
        self.doubtful = 0
        self.is_sampled = False  # a verdict has been remembered, and may have stood for other runs
        self.unsearched = 0  # those with too many views to look for, until a backward finds them
        self.parting = Parting.NOTHING  # the most, in any of them
        self.statements: dict[_Runs, str] = {}  # lines that call a layer just for its write


_known = ByOwner()  # by layer, or by code and then step
# A tree: from reference counts, through the step that each frame stands on, to a verdict.
_situations: dict[Any, Any] = {}
_codes: list[Any] = []  # so that their ids stay theirs


def forget_all() -> None:
    for known in (_known, _situations, _codes):
        known.clear()


class Line:
    """The source of a write. The fix for a layer with inplace=True changes all its calls too."""

    def __init__(self, writer: FrameType) -> None:
        self.place, self.layer, of_layer = user_place(writer), "", None
        own, self.is_statement = self.place.library or self.place, False
        self.is_function = False  # such as F.relu, with no layer around it
        if writer.f_globals is vars(torch.nn.functional) and "inplace" in writer.f_code.co_varnames:
            self.layer, self.is_function = "F." + writer.f_code.co_name, True
            inside = takewhile(
                lambda f: owners[f.f_code.co_filename] is MACHINERY, outwards(writer)
            )
            if outer := next((f for f in inside if f.f_code.co_name == "forward"), None):
                self.layer = outer.f_code.co_qualname.removesuffix(".forward")
                self.is_function = False
                of_layer = _known.note(variables(outer)["self"], _Runs())
                # In a checkpoint's recomputation, the user's line may be the backward.
                self.is_statement = not in_backward() and bool(
                    written_through(own.code, own.offset, False)
                )
        # By its place in the source, since a `finally` is compiled once for each way out.
        # `y[i] += 1` writes in its += or in its assignment, by the kind of index.
        steps, offset = listing(own.code), augmented_before(own.code, own.offset) or own.offset
        key = steps.steps[steps.running(offset)].span, "" if self.is_function else self.layer
        self._own: _Runs = _known.note(own.code, defaultdict(_Runs))[key]
        self._of_layer: _Runs = of_layer or self._own
        self._is_torchs = not self.layer and owners[writer.f_code.co_filename] is MACHINERY

    @property
    def objection(self) -> str:
        others = (text for runs, text in self._of_layer.statements.items() if runs is not self._own)
        return self._own.objection or self._of_layer.objection or next(others, "")

    @property
    def parting(self) -> Parting:
        return max(self._own.parting, self._of_layer.parting)

    def note_parting(self, parting: Parting) -> str:
        """An objection, if an edit has been advised that takes no account of it."""
        both = self._own, self._of_layer
        is_late = any(runs.is_repaired and runs.parting < parting for runs in both)
        for runs in both:
            runs.parting = max(runs.parting, parting)
        return "it is a view, and a new tensor would be parted from its base" * is_late

    def is_sampled(self) -> bool:
        return self._own.is_sampled or self._of_layer.is_sampled

    def note_sampled(self) -> None:
        self._own.is_sampled = self._of_layer.is_sampled = True

    def note_unsearched(self, change: int) -> None:
        self._own.unsearched += change
        self._of_layer.unsearched += change

    def object_if_unsearched(self) -> None:
        if self._own.unsearched or self._of_layer.unsearched:
            self.note(CROWDED)

    def is_repaired(self) -> bool:
        return self._own.is_repaired or self._of_layer.is_repaired

    def is_open(self) -> bool:
        """Could the verdict on another run change anything?"""
        return not self._is_torchs and bool(self.layer or not self.objection or self.is_repaired())

    def spend_doubt(self) -> str:
        """An objection, once a line that has needed no repair has been too dear to judge."""
        self._own.doubtful += not self.is_repaired()
        doubt = "the write may be seen by a view or a variable that was not looked at"
        return doubt * self.is_doubted()

    def is_doubted(self) -> bool:
        return self._own.doubtful > _MOST_DOUBTFUL

    def note(self, objection: str) -> bool:
        """Whether this run comes too late to stop a repair."""
        if objection:
            self._own.objection = self._of_layer.objection = objection
        if self.is_statement:
            self._of_layer.statements[self._own] = f"{self.place} calls the layer for its write"
            if self._of_layer.is_repaired and not self._own.is_repaired:
                self._own.objection = objection = self._of_layer.statements[self._own]
        return bool(objection) and self.is_repaired()

    def note_repair(self, result: Any) -> None:
        if not self._own.is_repaired:
            _situations.clear()  # from here on, each of its runs is judged
        if not self.is_repaired():  # the advice takes account of it
            self._own.parting = self._of_layer.parting = self.parting
        self._own.is_repaired = self._of_layer.is_repaired = True


def recall(counts: Any, frame: Any) -> Any:
    """The verdict on an earlier run with these counts and callers; None if it is new."""
    found = _situations.get(counts)
    while type(found) is dict:
        frame = frame.f_back
        # A code object holds its instructions, so the sum is one step's alone.
        found = frame and found.get(id(frame.f_code) + frame.f_lasti)
    return found


def remember(counts: Any, start: Any, last: FrameType, verdict: Any) -> None:
    if len(_codes) > _MOST_SITUATIONS:
        _situations.clear()
        _codes.clear()
    frames = list(outwards(start))
    frames = frames[1 : frames.index(last) + 1]
    _codes.append([frame.f_code for frame in frames])
    *path, end = counts, *(id(frame.f_code) + frame.f_lasti for frame in frames)
    tree = _situations
    for key in path:
        if type(tree.get(key)) is not dict:
            tree[key] = {}
        tree = tree[key]
    tree[end] = verdict
