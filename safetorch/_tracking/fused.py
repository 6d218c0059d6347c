"""The kernels of fused optimizers, which move no version counter.

With that done here, torch's own check stops a backward that needs the old weights, as it does after
any other step. A weight of which the program keeps a view is given its new version only while an
older node runs.
"""

import gc
import weakref
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from safetorch._compat import memory
from safetorch._compat.autograd import (
    SEES_SAVED_TENSORS,
    Node,
    in_custom_forward,
    is_custom,
    next_sequence_number,
    sequence_number,
    slot_names,
    unhooked_slots,
)
from safetorch._compat.memory import (
    address,
    base_of,
    root_of,
    storage_address,
    storage_holders,
    use_count,
)
from safetorch._compat.tracing import is_tracing
from safetorch._core.modes import mode_for
from safetorch._core.row import FAILED, Args, Followup, Kwargs
from safetorch._core.tensors import live_tensors
from safetorch._tracking import graph, hidden
from safetorch._tracking.holders import FROZEN_AT_START
from safetorch._tracking.journal import journal_for, journal_of
from safetorch._tracking.sweep import collections_so_far, young_tensors

# In older torch, a view that only a graph holds looks like one that only Python holds.
_FINDS_VIEWS = memory.COUNTS_HOLDERS and memory.KEEPS_OBJECTS
Counts = dict[int, int]  # for the address of a weight's storage, how many other tensors share it


class _Search(NamedTuple):
    """What the whole heap has shown of the storages of some weights."""

    collections: int  # no tensor has grown old while this count stands
    weights: Counter[int]
    aliases: list[weakref.ref[Tensor]]


_searches: dict[tuple[Any, ...], _Search] = {}  # by counts


class _Unmoved(NamedTuple):
    """A stepped weight that has kept its version, though a graph may have saved it."""

    counter: Tensor
    stepped_at: int  # the sequence number
    storage: weakref.ref[Any]  # whose end is the entry's
    is_inside: bool  # a Function's forward, whose node is older than what it saves afterwards


unmoved: dict[int, _Unmoved] = {}  # by the weight's address


def check(args: Args, kwargs: Kwargs) -> Followup | None:
    # A GradScaler's flag stops the kernel. On a GPU, reading it would synchronise.
    flag = kwargs.get("found_inf")
    if mode_for("stepped-parameter") == "off" or is_tracing():
        return None
    is_skipped = type(flag) is Tensor and flag.is_cpu and bool(flag)
    return None if is_skipped else (None, partial(_count, args[0]))


def _count(weights: list[Tensor], result: Any) -> None:
    if result is FAILED:
        return
    with memory.unobserved(), memory.undispatched():
        viewed = _viewed(weights)
        for one in weights if viewed or unmoved else ():
            unmoved.pop(address(one), None)
            if viewed.get(storage_address(one)):
                _note_unmoved(one)
                # As for a write through .data: no older node may be given these as its old values.
                journal_for(one.untyped_storage()).lost_at = next_sequence_number()
        memory.count_writes([w for w in weights if not (viewed and storage_address(w) in viewed)])


def _viewed(weights: list[Tensor]) -> dict[int, bool]:
    """The storages of which the program keeps a view, and whether a graph may hold each too.

    A new version would rebuild the view's node without its hooks, or make torch refuse the view.
    """
    counts, viewed = {}, {}
    for one in filter(memory.has_own_memory, weights):
        is_hooked = (journal := journal_of(one)) is not None and journal.has_hooked_view
        if is_hooked or base_of(one) is not None:  # a weight may be such a view itself
            viewed[storage_address(one)] = True
        elif _FINDS_VIEWS and (others := storage_holders(one) - 1):
            counts[storage_address(one)] = others
    if not counts or gc.get_freeze_count() > FROZEN_AT_START:  # then no view could be found
        return viewed | dict.fromkeys(counts, True)
    for at, views in _views_of(counts, weights).items():
        # Besides its views, Python holds a weight. The node that adds to its .grad may not exist.
        is_saved = any(use_count(t) > 1 or use_count(root_of(t)) > len(views) + 1 for t in views)
        viewed[at] = is_saved or counts[at] > len(views)
    return viewed


def _views_of(counts: Counts, weights: list[Tensor]) -> dict[int, list[Tensor]]:
    """For each storage that has some. The whole heap is searched only if one may have grown old."""
    if len(_searches) > 256:
        _searches.clear()
    last, collections = _searches.get(key := (*counts.items(),)), collections_so_far()
    remembered = (alias() for alias in (last.aliases if last else ()))
    found, _ = _aliases_among([*young_tensors(), *remembered], counts, weights)
    # Equal counts may be other tensors', as when a view has taken the place of a detach().
    is_whole = last and all(len(found[at]) + last.weights[at] > n for at, n in counts.items())
    if last is None or not (is_whole or last.collections == collections):
        found, learned = _aliases_among(live_tensors(), counts, weights)
        last = _Search(collections, learned, [])
    aliases = [weakref.ref(one) for some in found.values() for one in some]
    _searches[key] = last._replace(aliases=aliases)
    views = {at: [one for one in some if base_of(one) is not None] for at, some in found.items()}
    return {at: some for at, some in views.items() if some}


def _aliases_among(
    tensors: list[Any], counts: Counts, weights: list[Tensor]
) -> tuple[dict[int, list[Tensor]], Counter[int]]:
    """By storage. Weights are only counted, since a weak reference would break swap_tensors."""
    aliases: dict[int, list[Tensor]] = {at: [] for at in counts}
    learned, own = Counter[int](), set(map(id, weights))
    for one in {id(one): one for one in tensors if one is not None}.values():
        if (at := storage_address(one)) not in counts:
            continue
        if id(one) in own or (isinstance(one, nn.Parameter) and base_of(one) is None):
            learned[at] += 1
        else:
            aliases[at].append(one)
    return aliases, learned


def _note_unmoved(weight: Tensor) -> None:
    key = address(weight)
    storage = weakref.ref(weight.untyped_storage(), lambda _: unmoved.pop(key, None))
    counter = memory.counter_of(weight)
    unmoved[key] = _Unmoved(counter, next_sequence_number(), storage, in_custom_forward())


def move_for_older_nodes(outputs: Iterable[Any]) -> list[Any]:
    """Move those counters just while a node from before their step runs. It returns handles.

    After a failure they stay moved, as the explanation expects.
    """
    entries, handles = list(unmoved.values()), []
    last = max((one.stepped_at for one in entries), default=0)
    with memory.unobserved():
        for node in graph.walk(graph.roots_of(outputs)):
            if sequence_number(node) >= last:
                continue
            older = (one for one in entries if sequence_number(node) < one.stepped_at)
            older = (one for one in older if not (one.is_inside and is_custom(node)))
            if counters := [one.counter for one in older if _may_have_saved(node, one.counter)]:
                handles.append(node.register_prehook(partial(_move, counters, 1)))
                handles.append(node.register_hook(partial(_move, counters, -1)))
    return handles


def _may_have_saved(node: Node, counter: Tensor) -> bool:
    if hidden.is_wrapper(node) or not SEES_SAVED_TENSORS:
        return hidden.is_wrapper(node) or bool(slot_names(node))
    saved = (data for _, _, data in unhooked_slots(node) if not data.is_inference())
    return any(memory.share_counter(counter, data) for data in saved)


def _move(counters: list[Tensor], by: int, *gradients: Any) -> None:
    with memory.unobserved():
        for one in counters:
            memory.set_version(one, memory.raw_version(one) + by)
