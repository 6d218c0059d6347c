"""A record of in-place writes to tensors that autograd may have saved, with the old values.

`writes` fills it, `timeline` rebuilds a saved tensor from it, and `restore` hands that over.
A journal belongs to a storage and dies with it; a saved tensor keeps its storage alive.
"""

import copy
import threading
import weakref
from collections import deque
from itertools import takewhile
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from safetorch._compat import memory
from safetorch._compat.autograd import SEES_SAVED_TENSORS, next_sequence_number
from safetorch._compat.memory import address
from safetorch._core.tensors import Geometry, in_autocast
from safetorch._tracking import runs
from safetorch._tracking.history import clock
from safetorch._tracking.holders import Account
from safetorch._tracking.sweep import Sweep

RESTORES = memory.COUNTS_HOLDERS and SEES_SAVED_TENSORS  # can this torch undo a write at all?
_LIFETIME, _SHORT_LIFETIME = 16, 2  # in training steps: for activations, and for the rest

# Why a write's old values were not kept.
PARAMETER = "it changed a parameter"
UNTRACKED = "it was made under no_grad, or through an alias such as detach() or .data"
OVER_BUDGET = "the old values did not fit in the memory budget"
SHARED = "NumPy or another process shares its memory, and may read or write it unseen"
STORAGE_KEPT = "its storage object is kept, and shows the write to whatever reads that"
_LET_GO = "its old values were let go after an earlier backward"
UNSEEN = "it was also written where safetorch cannot see, as with out="
OTHER_READER = "something else sees the write"
PROMOTES = (
    "out of place, the result would have a wider dtype; to keep this one, clone() before the write"
)
ROUNDS = "out of place, torch rounds this operation's gradient differently"
READS_ITSELF = "the operation reads the tensor while it overwrites it"
HOOKED = "a view of it has a gradient hook, and the write changes what that is given"
HALF_DONE = "a write to it failed, perhaps half way"
REFLECTS = "out of place, Python would ask the operand's own class for the result"
UNSAVED = "nothing had saved it"
UNSUPPORTED = "its old values cannot be restored exactly on this tensor or release of torch"


class Write:
    """One write. It takes the tensor's version counter from `before` to `after`."""

    after: int
    counter: Tensor  # shares the one that it moves
    region: Geometry
    index: Any = None  # which elements of the region, if not all
    old: Tensor | None = None
    covers_storage = False
    reshaped: int | None = None  # the tensor whose shape it changed, in place of any values
    outside_graph: int | None = None  # the tensor written, if it needs no gradient
    account = Account()  # who else held the memory
    is_accounted_for = False
    is_explained = False  # a backward has found all those holders in its graph
    through: Any = None  # the user's expression for the tensor, if a fix can assign to it
    is_entangled = False  # out of place, it would get another layout
    parting = runs.Parting.NOTHING
    rounds_otherwise = False  # out of place
    is_to_a_part = False  # of a larger tensor, or to one in another order
    layouts: dict[int, Geometry] = {}  # of the tensor and its base, by address
    lost = ""  # why it cannot be undone
    cost = 0

    def __init__(self, name: str, target: Tensor, writer: FrameType) -> None:
        self.name, self.line = name, runs.Line(writer)
        self.layer, self.place = self.line.layer, self.line.place
        self.before, self.shape = memory.raw_version(target), target.shape
        self.is_autocast = target.dtype.itemsize < 4 and in_autocast(target)
        self.sequence_number, self.step = next_sequence_number(), tally.steps
        self.tick = clock.ticks

    def part_of(self, storage: torch.UntypedStorage) -> Tensor:
        """The elements that it writes, in this storage or in a copy of it."""
        region = self.region.over(storage)
        return region if self.index is None else region[self.index]

    def put(self, storage: torch.UntypedStorage, values: Tensor) -> None:
        if self.index is None:
            memory.RawTensor.copy_(self.region.over(storage), values)
        else:
            memory.RawTensor.__setitem__(self.region.over(storage), self.index, values)

    def has_expired(self) -> bool:
        lifetime = _LIFETIME if self.outside_graph is None else _SHORT_LIFETIME
        return self.step + lifetime <= tally.steps


class _Tally:
    kept_bytes = 0
    steps = 0
    lock = threading.RLock()


tally = _Tally()


class Journal:
    def __init__(self, storage: torch.UntypedStorage) -> None:
        key = address(storage)
        self.storage = weakref.ref(storage, lambda _: _forget(key))
        self.undoable: list[Write] = []
        self.recent: deque[Write] = deque(maxlen=16)  # those that cannot be undone
        self.obstacle = ""  # what stopped the last backward from undoing more
        self.sweep = Sweep()
        self.has_hooked_view = False
        self.lost_at = -1  # the sequence number at the last of those
        # Undoing a partial write takes the rest from the present memory, which out=, .data or a
        # foreach call may have changed unseen. So a shadow follows the writes that were seen.
        self.shadow: Any = None
        # Has the memory differed from it? A tensor, so that nothing waits for a GPU.
        self.drift: Any = False

    def is_complete(self, storage: torch.UntypedStorage) -> bool:
        """Has every write since the shadow was made been seen?"""
        if self.shadow is None or self.shadow.nbytes() != storage.nbytes():
            return False
        whole = Geometry(torch.uint8, 0, (storage.nbytes(),), (1,))
        return not self.drift and torch.equal(whole.over(self.shadow), whole.over(storage))

    def drop_values(self, count: int | None = None, why: str = _LET_GO) -> None:
        with tally.lock:
            dropped = self.undoable[:count]
            del self.undoable[:count]
            tally.kept_bytes -= sum(write.cost for write in dropped)
            if not self.undoable:
                restorable.discard(self)
                tally.kept_bytes -= 0 if self.shadow is None else self.shadow.nbytes()
                self.shadow, self.drift = None, False
        # Its line can still be named. A copy, because a running backward may need the values.
        for write in map(copy.copy, dropped[-16:] if self.storage() is not None else ()):
            write.old, write.index, write.lost = None, None, why
            self.recent.append(write)


journals: dict[int, Journal] = {}  # by storage address
restorable: set[Journal] = set()


def _forget(key: int) -> None:
    if (journal := journals.pop(key, None)) is not None:
        journal.drop_values()


def forget_all() -> None:
    runs.forget_all()
    for key in list(journals):
        _forget(key)


def journal_for(storage: torch.UntypedStorage) -> Journal:
    with tally.lock:
        journal = journals.get(address(storage))
        if journal is None:
            journal = journals[address(storage)] = Journal(storage)
    return journal


def journal_of(tensor: Tensor) -> Journal | None:
    return journals.get(memory.storage_address(tensor))


def end_of_backward(used: list[Journal], new_step: bool) -> None:
    """Let go of values that a freed graph has used, and of those too old to be needed."""
    tally.steps += new_step
    for journal in used:
        journal.drop_values()
    for journal in list(restorable):
        if expired := len(list(takewhile(Write.has_expired, journal.undoable))):
            journal.drop_values(expired)


def is_parameter(root: Tensor) -> bool:
    return root.is_leaf and (root.requires_grad or isinstance(root, torch.nn.Parameter))


def is_lent_out(storage: torch.UntypedStorage) -> bool:
    """from_numpy() and numpy() both leave a storage that cannot be resized."""
    return not storage.resizable() or (storage.device.type == "cpu" and storage.is_shared())
