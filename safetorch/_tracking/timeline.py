"""Finding the saved tensors that have been written to, and rebuilding their old values."""

from __future__ import annotations

import bisect
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple
from weakref import getweakrefcount

from torch import Tensor

from safetorch._compat import memory
from safetorch._compat.autograd import (
    Node,
    held_tensors,
    is_custom,
    raw_slots,
    saved_versions,
    sequence_number,
    unhooked_slots,
    unpack_error,
)
from safetorch._compat.bytecode import variables
from safetorch._core.place import MACHINERY, caller, outwards, owners
from safetorch._core.tensors import PLAIN, Geometry, bits, lies_in, live_tensors, span, tensors_in
from safetorch._tracking import graph, hidden
from safetorch._tracking.journal import UNSEEN, Journal, Write, journal_of, restorable
from safetorch._tracking.runs import Line
from safetorch._tracking.sweep import young_tensors

STRANGER = (
    "its memory is also held where the version check does not reach, as by .data, a saved-tensor"
    " hook, a view in a list, an extension or a graph that is out of sight"
)
_INEXACT = "the values that were saved cannot be rebuilt for certain"
_ALIGNMENT = 16  # elements
_MOST_BESIDE = 2000  # nodes of other graphs, which may be as long as the whole run


class Outdated(NamedTuple):
    """A saved tensor that has been written to since."""

    node: Node
    name: str
    slot: Any  # None if the tensor is hidden
    tensor: Tensor
    version: int  # the one it was saved at
    error: str  # what torch says on reading it
    root: int  # the address of the tensor that it is a view of, or its own
    address: int
    may_be_updated: bool = False  # by an operation that saved it, as batch norm's statistics are
    is_a_kept_view: bool = False  # one that requires grad, and that Python holds too

    @property
    def saver(self) -> str:
        return "an in-place operation" if self.slot is None else str(self.node.name())

    def versions(self) -> tuple[list[int], int, int]:
        return list(self.tensor.shape), memory.raw_version(self.tensor), self.version


def outdated_in(node: Node, among: Callable[[Tensor], object] = lambda _: True) -> list[Outdated]:
    """Only torch's own error tells which version was saved, and only of the first in a list."""
    groups = defaultdict(list)
    for name, slot, tensor in unhooked_slots(node):
        groups[name].append((slot, tensor))
    found = [
        Outdated(node, "", None, t, s.version, "", s.root, s.address)
        for t, s in hidden.outdated_in(node)
    ]
    for name, group in groups.items():
        if not any(among(tensor) for _, tensor in group):
            continue
        error = unpack_error(node, name)
        if (versions := saved_versions(error)) is None:
            continue
        size, now, then = versions
        alike = [(s, t) for s, t in group if memory.raw_version(t) == now and list(t.shape) == size]
        if len(alike) > 1:
            views = [t for _, t in group if _is_rebuilt_when_read(t)]
            alike = [(s, t) for s, t in alike if not any(memory.share_counter(t, v) for v in views)]
            alike = [(s, t) for s, t in alike if _is_named_first(node, name, t, then)]
        if alike:
            slot, tensor = alike[0]
            addresses = memory.address(memory.root_of(tensor)), memory.address(tensor)
            updates = _may_update(node, name)
            found.append(Outdated(node, name, slot, tensor, then, error, *addresses, updates))
    return found


def _is_rebuilt_when_read(tensor: Tensor) -> bool:
    """Unpacked at another version, a view gets a new node, which its earlier uses do not reach."""
    return memory.base_of(tensor) is not None and tensor.requires_grad


def _kept_views(items: list[Outdated]) -> set[int]:
    """The ids of those that Python holds elsewhere than in these items."""
    views: list[Any] = [item.tensor for item in items if _is_rebuilt_when_read(item.tensor)]
    listed = Counter(map(id, views))  # each is so often in that list, and in an item
    views.append(object())
    *counts, ours = map(sys.getrefcount, views)
    pairs = zip(map(id, views), counts, strict=False)
    return {key for key, n in pairs if n - ours + 1 > 2 * listed[key] + memory.KEEPS_OBJECTS}


def _may_update(node: Node, name: str) -> bool:
    return name.startswith("running_") or is_custom(node)


def _is_named_first(node: Node, name: str, tensor: Tensor, then: int) -> bool:
    """Is torch's error about this one of a list? Then it shows a change of its version."""
    with memory.marked_version(tensor) as number:
        versions = saved_versions(unpack_error(node, name))
    return versions is not None and versions[1:] == (number, then)


class _Operands:
    """The hidden operands themselves, of which there are only notes. New .data may move one."""

    @cached_property
    def _young(self) -> dict[int, Tensor]:
        return {memory.address(one): one for one in young_tensors()}

    @cached_property
    def _every(self) -> dict[int, Tensor]:
        return {memory.address(one): one for one in live_tensors()}

    def _find(self, item: Outdated) -> Any:
        return (self._young if item.address in self._young else self._every).get(item.address)

    def is_a_kept_view(self, item: Outdated) -> bool:
        found: list[Any] = [self._find(item), object()]  # which shows what is counted here
        theirs, ours = map(sys.getrefcount, found)
        listed = sum(item.address in tensors for tensors in vars(self).values())
        is_kept = theirs > ours + listed + memory.KEEPS_OBJECTS or getweakrefcount(found[0]) > 0
        return is_kept and _is_rebuilt_when_read(found[0])

    def is_as_noted(self, item: Outdated) -> bool:
        own = self._find(item)
        storage, layout = item.tensor.untyped_storage(), Geometry.of(item.tensor)
        return lies_in(own, storage) and Geometry.of(own) == layout


class Timeline:
    """One storage's writes since some version, if every one of them can be undone."""

    def __init__(
        self, journal: Journal, tensor: Tensor, holders: list[Holder], operands: _Operands
    ) -> None:
        self.journal, self._operands = journal, operands
        self.storage: Any = tensor.untyped_storage()
        self.writes: list[Write] = []  # newest first
        self.obstacle = UNSEEN  # why it goes no further back
        self._position: dict[int, int] = {}
        self._only_for: list[frozenset[int]] = []
        self._always_named: list[frozenset[int]] = []  # by each write and all later ones
        self._unsearched = len(journal.undoable)  # the first write whose `account` is not searched
        version = self.now = memory.raw_version(tensor)
        only_for: frozenset[int] = frozenset()
        census = _Census(holders)
        for write in reversed(journal.undoable):
            if write.after != version:  # a write that no guard saw, such as out=
                break
            if not census.explains(write):
                self.obstacle = STRANGER
                break
            if write.outside_graph is not None and write.outside_graph not in only_for:
                only_for |= {write.outside_graph}
            if not write.account.searched:
                self._unsearched = min(self._unsearched, len(self.writes))
            version = write.before
            self._position[version] = len(self.writes)
            self.writes.append(write)
            self._only_for.append(only_for)
            named = self._always_named[-1] if self._always_named else write.account.named
            is_same = named <= write.account.named  # then one set serves, as for a long loop
            self._always_named.append(named if is_same else named & write.account.named)
        else:
            self.obstacle = _INEXACT
        self._reshapes = [(at, w) for at, w in enumerate(self.writes) if w.reshaped is not None]
        self._working: Any = None
        self._written: Any = None  # a storage that is 0 where no write has been
        self._undone = self._marked = 0

    @cached_property
    def _is_complete(self) -> bool:
        return self.journal.is_complete(self.storage)

    def position(self, item: Outdated) -> int | None:
        """Which write first outdated this tensor, if it can be restored."""
        tensor = item.tensor
        at = self._position.get(item.version)
        if (
            at is None
            or memory.raw_version(tensor) != self.now
            or tensor.is_conj()
            or tensor.is_neg()
        ):
            return None
        # Equal numbers may belong to two counters, as after an assignment to .data.
        if self.writes[at].line.objection or not memory.share_counter(
            self.writes[at].counter, tensor
        ):
            return None
        if not memory.has_own_memory(tensor) or (item.slot is None and self._reshapes):
            return None
        # Assigning to .data moves no version counter, and may lay the tensor out anew.
        then = self.writes[at].layouts.get(item.address)
        if then not in (None, self._geometry(item, at)) and item.slot is not None:
            return None
        if item.slot is None and item.address and not self._operands.is_as_noted(item):
            return None
        # What was not kept comes from the present memory.
        if not (self.writes[at].covers_storage or self._is_complete):
            return None
        # A write through .data moves no version counter, and its old values are not kept.
        if self.journal.lost_at > sequence_number(item.node):
            return None
        account = self.writes[at].account
        is_output = item.name.startswith("result") or not item.address
        is_output |= is_custom(item.node) and not tensor.requires_grad
        # Without any unnamed holder then, it has come to this memory since, as through .data.
        is_stranger = account.is_adopted or not account.unfound
        if is_stranger and item.root not in account.named and not is_output:
            return None
        # A write through detach() was probably meant for a copy, so it is not made to work.
        return at if self._only_for[at] <= {item.root} else None

    def would_rebuild(self, item: Outdated) -> bool:
        """Would lending it give a view a new node, where the program may yet ask about that?"""
        if item.slot is not None:
            return item.is_a_kept_view
        return bool(item.address) and self._operands.is_a_kept_view(item)

    def _geometry(self, item: Outdated, at: int) -> Geometry:
        """The tensor's, before the first of the writes that have reshaped it."""
        key = memory.address(item.tensor)
        own = (w.region for i, w in reversed(self._reshapes) if i <= at and w.reshaped == key)
        return next(own, None) or Geometry.of(item.tensor)

    def values(self, item: Outdated, at: int) -> Tensor:
        """The old tensor. Asked for from newest to oldest, the whole journal is undone once."""
        old = self._geometry(item, at).over(self.storage_before(at))
        return old if self.writes[at].covers_storage else copy_with_strides(old)

    def may_have_been_read(self, item: Outdated, at: int) -> bool:
        """A saved view that was written may also have been in a list, where nobody looked.

        Ask from newest to oldest: each write is marked once.
        """
        if (
            at < self._unsearched
            or item.address in self._always_named[at]
            or item.name.startswith("result")
        ):
            return False
        if self._written is None:
            self._written = self.storage.clone().fill_(0)
        for write in self.writes[self._marked : at + 1]:
            if write.old is not None:
                write.put(self._written, write.old.new_ones(()))
        self._marked = max(self._marked, at + 1)
        return bool(bits(Geometry.of(item.tensor).over(self._written)).any())

    def storage_before(self, at: int) -> Any:
        """The bytes from before one write. They are valid until the next call."""
        write = self.writes[at]
        if write.covers_storage and write.old is not None:
            return write.old.untyped_storage()
        if self._working is None or self._undone > at + 1:
            self._working, self._undone = self.storage.clone(), 0
        for write in self.writes[self._undone : at + 1]:
            if write.old is not None:
                write.put(self._working, write.old)
        self._undone = at + 1
        return self._working


class Holder(NamedTuple):
    """A place in the graph that holds some of a storage."""

    since: int  # the sequence number of its node
    addresses: tuple[int, ...]  # of the tensor and of its base
    is_checked: bool  # the version check covers it
    is_result: bool  # torch saves a node's result as an alias that Python never sees


class _Census:
    """Compares the holders that a write counted with those that the graph shows."""

    def __init__(self, holders: list[Holder]) -> None:
        self._first: dict[int, int] = {}
        for holder in sorted(holders, reverse=True):
            self._first |= dict.fromkeys(
                holder.addresses if holder.is_checked else (), holder.since
            )
        self._numbers = sorted(self._first.values())
        # Each slot holds its tensor once, and each view holds its base once.
        self._uses: defaultdict[int, list[int]] = defaultdict(list)
        self._views: dict[int, int] = {}
        for holder in sorted(holders):
            own, root = holder.addresses[0], holder.addresses[-1]
            self._uses[own].append(holder.since)
            if own != root and own not in self._views:
                self._views[own] = holder.since
                self._uses[root].append(holder.since)
        self._unchecked = min(
            (one.since for one in holders if not one.is_checked), default=math.inf
        )

    def explains(self, write: Write) -> bool:
        account, now = write.account, write.sequence_number
        if self._unchecked < now:
            return False
        if any(bisect.bisect_left(self._uses[one], now) < uses for one, uses in account.shared):
            return False
        named = sum(self._first.get(address, now) < now for address in account.named)
        if bisect.bisect_left(self._numbers, now) - named < account.unnamed:
            return False
        uses = 0
        for address in account.named:
            uses += bisect.bisect_left(self._uses[address], now)
            uses -= self._views.get(address, now) < now
        if uses < account.uses:
            return False
        write.line.note_unsearched(-(not (account.searched or write.is_explained)))
        write.is_explained = True
        # A second backward finds those slots hooked or freed.
        write.account = account._replace(unnamed=0, uses=0, shared=())
        return True


def holders_in(nodes: Iterable[Node], outdated: Iterable[Outdated]) -> dict[Journal, list[Holder]]:
    """Where a graph holds storages that have old values."""
    found: dict[Any, list[Holder]] = defaultdict(list)
    checked = set()
    for item in outdated:
        # The first of a list that is outdated hides the rest, which are looked at in their turn.
        checked.add((item.node, item.name))
        if item.slot is not None:
            continue
        journal = journal_of(item.tensor)
        last = journal.undoable[-1].tick if journal and journal.undoable else 0
        if not hidden.may_have_been_freed(item.node, last):
            addresses = (item.address, item.root) if item.address else (id(item),) * 2
            found[journal].append(
                Holder(sequence_number(item.node), addresses, True, not item.address)
            )
    for node in nodes:
        for name, tensor, is_hooked in held_tensors(node):
            if (journal := journal_of(tensor)) in restorable:
                pair = tensor, memory.root_of(tensor)
                is_checked = not is_hooked and type(tensor) in PLAIN and (node, name) in checked
                is_checked = is_checked and _shares_counter(tensor, journal)
                found[journal].append(
                    Holder(
                        sequence_number(node),
                        tuple(map(memory.address, pair)),
                        is_checked,
                        name.startswith("result"),
                    )
                )
    return found


def _shares_counter(tensor: Tensor, journal: Journal) -> bool:
    return not tensor.is_inference() and memory.raw_version(tensor) == journal.undoable[-1].after


def copy_with_strides(view: Tensor) -> Tensor:
    """Kernels round differently on other strides. So each gap stays one, and keeps its alignment;
    only its length is cut, lest a thin slice of a buffer cost as much as the buffer."""
    sizes = [1 if step == 0 else n for n, step in zip(view.shape, view.stride(), strict=True)]
    strides, old, new = list(view.stride()), 1, 1
    for step, at in sorted((step, at) for at, step in enumerate(strides) if sizes[at] > 1):
        if step < old:  # its rows overlap or interleave
            strides = list(view.stride())
            break
        strides[at] = new + (step - old and (step - old - 1) % _ALIGNMENT + 1)
        old, new = step * sizes[at], strides[at] * sizes[at]
    strided, start = memory.RawTensor.as_strided, view.storage_offset() % _ALIGNMENT
    room = view.new_empty(start + span(sizes, strides))
    if strides == list(view.stride()):
        sizes, steps = [span(sizes, strides)], [1]
        memory.RawTensor.copy_(strided(room, sizes, steps, start), strided(view, sizes, steps))
    else:
        source = strided(view, sizes, view.stride())
        memory.RawTensor.copy_(strided(room, sizes, strides, start), source)
    return strided(room, view.shape, strides, start)  # type: ignore[no-any-return]


def _has_old_values(tensor: Tensor) -> bool:
    return journal_of(tensor) in restorable


def _may_hold_written(node: Node) -> bool:
    return hidden.is_wrapper(node) or any(_has_old_values(t) for _, t, _ in held_tensors(node))


def _holders_beside(known: Iterable[Node]) -> dict[Journal, list[Holder]]:
    """Those in other graphs that the program's variables lead to, such as a second loss's."""
    frames = (f for f in outwards(caller()) if owners[f.f_code.co_filename] is not MACHINERY)
    values = (value for frame in frames for value in variables(frame).values())
    tensors = (one for value in values for one in islice(tensors_in(value, 1), 16))
    # A view's own nodes save nothing, and a look would rebuild them, sooner than torch does.
    roots = graph.roots_of(memory.root_of(one) for one in tensors if type(one) is Tensor)
    known = set(known)
    others = (node for node in islice(graph.walk(roots), _MOST_BESIDE) if node not in known)
    nodes = list(filter(_may_hold_written, others))
    return holders_in(nodes, [one for node in nodes for one in outdated_in(node, _has_old_values)])


class Timelines(dict[Journal, Timeline]):
    """The timeline of each storage that one graph holds, made when it is first needed."""

    def __init__(self, nodes: list[Node], outdated: list[Outdated]) -> None:
        self._nodes, self._holders = nodes, holders_in(nodes, outdated)
        self._operands = _Operands()

    def object_to_unchecked_writes(self, too_late: Callable[[Line], None]) -> None:
        """Such a write outdates nothing, but the fix for another run of its line would alter it."""
        for journal, holders in self._holders.items():
            first = min((one.since for one in holders if not one.is_checked), default=math.inf)
            for write in journal.undoable if journal is not None else ():
                is_new = write.sequence_number > first and not write.is_explained
                if is_new and write.line.note(STRANGER):
                    too_late(write.line)

    @cached_property
    def _beside(self) -> dict[Journal, list[Holder]]:
        return _holders_beside(self._nodes)

    def _harmless_beside(self, journal: Journal) -> list[Holder]:
        """Nothing checks the others: Python may hold them too, where no search has reached."""
        accounts = [write.account for write in journal.undoable]
        named = frozenset().union(*(one.named for one in accounts))
        beside = self._beside[journal] if all(one.searched for one in accounts) else []
        return [one for one in beside if one.is_result or one.addresses[-1] in named]

    def of(self, journal: Journal, tensor: Tensor) -> Timeline:
        if journal not in self:
            holders = self._holders[journal]
            timeline = Timeline(journal, tensor, holders, self._operands)
            if timeline.obstacle == STRANGER and (beside := self._harmless_beside(journal)):
                timeline = Timeline(journal, tensor, holders + beside, self._operands)
            self[journal], journal.obstacle = timeline, timeline.obstacle
        return self[journal]


def restorable_in(
    roots: Iterable[Node], too_late: Callable[[Line], None]
) -> Iterator[tuple[Outdated, Timeline, int]]:
    """Each outdated tensor that can be restored, and where its first write is in its timeline.

    The caller must hook each slot before it asks for the next: that uncovers the rest of a list.
    """
    nodes, timelines = list(filter(_may_hold_written, graph.walk(roots))), None
    while nodes:
        items = [item for node in nodes for item in outdated_in(node, _has_old_values)]
        found, kept = [], _kept_views(items)
        if timelines is None:
            timelines = Timelines(nodes, items)
            timelines.object_to_unchecked_writes(too_late)
        updated = {journal_of(item.tensor) for item in items if item.may_be_updated}
        for item in items:
            if (journal := journal_of(item.tensor)) is not None and journal in restorable:
                is_updated, is_kept = journal in updated, id(item.tensor) in kept
                if is_updated or is_kept:  # a long loop should not hold each item twice
                    item = item._replace(may_be_updated=is_updated, is_a_kept_view=is_kept)
                found.append((item, timelines.of(journal, item.tensor)))
        for timeline in {timeline for _, timeline in found}:
            for write in timeline.writes:
                write.line.object_if_unsearched()
        ready = [(item, one, at) for item, one in found if (at := one.position(item)) is not None]
        yield from sorted(ready, key=lambda entry: entry[2])
        hooked = (item for item, _, _ in ready if item.slot and item.slot.unpack_hook is not None)
        nodes = list(dict.fromkeys(i.node for i in hooked if len(raw_slots(i.node, i.name)) > 1))
